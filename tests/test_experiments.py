"""The quick mode of each experiment, the experiments' metrics, and their results cache."""

import importlib
import itertools
import shutil

import keras
import numpy as np
import pytest
from helpers import ROOT

from experiments import benefits, common, estimators, moving_average, report
from mine_ib import synthetic
from mine_ib.saving import atomic_io
from mine_ib.training import execution

COMMANDS = [
    file.stem for file in sorted(ROOT.glob("experiments/*.py")) if "argv" in file.read_text("utf-8")
]


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_quick_mode_writes_results_and_resumes(name, tmp_path, monkeypatch, capsys):
    if keras.backend.backend() == "tensorflow":  # XLA compilation would dominate the run time.
        monkeypatch.setattr(execution, "is_xla_beneficial", lambda *_: False)
    main = importlib.import_module(f"experiments.{name}").main
    main(["--quick", "--out", str(tmp_path)])
    (file,) = tmp_path.glob("*.json")
    rows = atomic_io.read_json(file)["rows"]
    assert np.isfinite([v for row in rows for v in row.values() if isinstance(v, float)]).all()
    assert "run_seconds" in capsys.readouterr().out
    main(["--quick", "--out", str(tmp_path)])
    assert "run_seconds" not in capsys.readouterr().out
    assert atomic_io.read_json(file)["rows"] == rows


def test_ksg_estimate_and_integrated_mi_match_closed_forms():
    x, y, nats = synthetic.gaussian(4000, 0.8)
    assert estimators.estimate_ksg(x, y) == pytest.approx(nats, abs=0.04)
    two_levels = synthetic.noisy_function(10, np.round, noise=0.05)
    assert two_levels.nats == pytest.approx(np.log(2), abs=1e-3)


def test_calibration_errors_of_opposite_sign_do_not_cancel():
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.4, 0.6]])
    labels = np.array([0, 1, 1, 1])  # Confidence minus accuracy is +0.4 and -0.4 in the two bins.
    assert benefits.compute_calibration_error(probabilities, labels) == pytest.approx(40)


@pytest.mark.slow
def test_mine_gradient_is_unbiased_only_with_the_moving_average():
    bias = {
        name: moving_average.measure_gradient_bias(momentum, 4, 40_000, 0)
        for name, momentum in moving_average.MOMENTA.items()
    }
    assert abs(bias["with"]) < 10
    assert bias["without"] < -30


@pytest.fixture
def experiment(tmp_path):
    """A function that runs an experiment and returns its `value`, which counts executions."""
    counter = itertools.count(1)

    def run_experiment(*argv, seed=0, load=False):
        arguments = common.make_parser(None).parse_args([*map(str, argv), "--out", str(tmp_path)])
        if load:
            common.load_dataset(arguments)
        results = common.Results("example", arguments)
        return results.run_experiment(lambda seed: {"value": next(counter)}, seed=seed)["value"]

    return run_experiment


@pytest.mark.parametrize("is_directory", [False, True])
def test_changed_data_file_gives_a_new_row(is_directory, experiment, tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "table.csv"
    values = []
    for content in ("a", "a", "b", "b", "a"):
        file.write_text(content)
        values.append(experiment(file.parent if is_directory else file))
    assert values == [1, 1, 2, 2, 3]


def test_changed_named_dataset_gives_a_new_row(experiment, monkeypatch):
    values = []
    for label in (0, 0, 1):
        pair = np.zeros((2, 3)), np.full(2, label)
        dataset = common.datasets.Dataset(pair, pair, None)
        monkeypatch.setattr(common.datasets, "load", lambda _, dataset=dataset: dataset)
        values.append(experiment("mnist", load=True))
    assert values == [1, 1, 2]


@pytest.mark.parametrize("name", ["mine_ib/core/a.py", "experiments/a.py", "benchmarks/a.py"])
def test_changed_source_gives_a_new_row(name, experiment, tmp_path, monkeypatch):
    (file := tmp_path / name).parent.mkdir(parents=True)
    values = []
    for content in ("a = 1", "a = 1", "a = 2"):
        file.write_text(content)
        monkeypatch.setattr(common, "SOURCE_DIGEST", common.compute_source_digest(tmp_path))
        values.append(experiment())
    assert values == [1, 1, 2]


def test_report_shows_the_newest_row_of_each_setting(experiment, tmp_path, monkeypatch):
    rows_without_digests = [{"seed": 0, "value": -1}, {"seed": 1, "value": -2}]
    atomic_io.write_json(tmp_path / "example.json", {"rows": rows_without_digests})
    assert experiment() == 1
    monkeypatch.setattr(common, "SOURCE_DIGEST", "changed")
    assert experiment() == 2
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    assert report.load_rows("example")[["seed", "value"]].to_numpy().tolist() == [[0, 2], [1, -2]]
    assert len(atomic_io.read_json(tmp_path / "example.json")["rows"]) == 4


def test_report_reproduces_the_committed_pages(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    pages = ["docs/results.md", "docs/speed.md"]
    for page in pages:
        shutil.copy(ROOT / page, tmp_path / page)
    monkeypatch.setattr(report, "ROOT", tmp_path)
    report.main()
    for page in pages:
        assert (tmp_path / page).read_text("utf-8") == (ROOT / page).read_text("utf-8")
