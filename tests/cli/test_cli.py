"""The commands on arrays and images."""

import errno
import gzip
import json
import struct
import subprocess
import sys
import time

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, make_blobs, run_python
from sklearn.datasets import load_digits

import mine_ib
from mine_ib import datasets, synthetic
from mine_ib.cli import report, run_directory
from mine_ib.models.mlp import INPUT_STDDEV, compute_input_scaling
from mine_ib_cli import main

SMALL_MODEL_OPTIONS = [
    "--hidden",
    "16",
    "--latent-dim",
    "4",
    "--penalty",
    "vib",
    "--learning-rate",
    "0.02",
    "--quiet",
]
IMAGES, LABELS = (a.astype(np.uint8) for a in (load_digits().images, load_digits().target))
WIDE_WITH_SENTINEL = np.random.default_rng(0).normal(size=(1797, 70)) * np.logspace(0, 6, 70)
WIDE_WITH_SENTINEL[:5, 0] = 999_999


def run_command(*arguments):
    return main(list(map(str, arguments)))


def test_help_imports_no_framework():
    assert (
        run_python(
            "import sys, mine_ib_cli; mine_ib_cli.build_parser(); print('keras' in sys.modules)"
        )
        == "False\n"
    )


def test_train_writes_a_run_and_replaces_it_only_with_overwrite(tmp_path, capsys):
    assert run_command("train", "--epochs", 10, "--out", tmp_path, *SMALL_MODEL_OPTIONS) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert f"{result['rate_upper']:.3f}" in capsys.readouterr().out
    assert sorted(f.name for f in tmp_path.glob("[!.]*")) == sorted(run_directory.FILES)
    logits = keras.saving.load_model(tmp_path / "model.keras").predict(
        load_digits().data, verbose=0
    )
    assert np.mean(logits.argmax(axis=1) == LABELS) > 0.9
    assert run_command("train", "--epochs", 10, "--out", tmp_path, *SMALL_MODEL_OPTIONS) == 1
    assert "--overwrite" in capsys.readouterr().err
    (tmp_path / "notes.txt").write_text("original")
    assert (
        run_command("train", "--epochs", 1, "--out", tmp_path, "--overwrite", *SMALL_MODEL_OPTIONS)
        == 0
    )
    assert len(pd.read_csv(tmp_path / "history.csv")) == 1
    assert (tmp_path / "notes.txt").exists()


def test_a_regression_resumes_after_an_interrupt_and_a_full_disk(tmp_path, monkeypatch, capsys):
    sample = synthetic.gaussian(1000, 0.9)
    np.savez(tmp_path / "d.npz", x=sample.x, y=500 + 100 * sample.y)
    arguments = [
        "train",
        tmp_path / "d.npz",
        "--epochs",
        6,
        "--out",
        tmp_path / "run",
        *SMALL_MODEL_OPTIONS,
        "--learning-rate",
        0.1,
    ]
    monkeypatch.setattr(run_directory, "CHECKPOINT_INTERVAL", 0)
    save = keras.Model.save
    for steps, failure, status in (
        (24, KeyboardInterrupt(), 130),
        (40, OSError(errno.ENOSPC, "No space left"), 1),
    ):

        def save_or_fail(model, path, steps=steps, failure=failure):
            if model.optimizer.iterations.numpy() == steps:
                path.write_text("half a file")
                raise failure
            save(model, path)

        monkeypatch.setattr(keras.Model, "save", save_or_fail)
        assert run_command(*arguments) == status
        assert "To resume" in capsys.readouterr().err
    monkeypatch.setattr(keras.Model, "save", save)
    assert run_command(*arguments, "--beta", 0.5) == 1
    assert run_command(*arguments) == 0
    assert list(pd.read_csv(tmp_path / "run/history.csv").epoch) == [1, 2, 3, 4, 5, 6]
    best = 0.5 * np.log(2 * np.pi * np.e * 100**2 * (1 - 0.81))
    assert json.loads((tmp_path / "run/result.json").read_text())["task_loss"] == pytest.approx(
        best, abs=0.25
    )


def test_idx_directory_loads_and_rejects_a_truncated_file(tmp_path):
    for name, array in (
        ("train-images", IMAGES[:99]),
        ("train-labels", LABELS[:99]),
        ("t10k-images", IMAGES[99:]),
        ("t10k-labels", LABELS[99:]),
    ):
        header = struct.pack(f">3xB{array.ndim}I", array.ndim, *array.shape).replace(
            b"\0\0\0", b"\0\0\x08", 1
        )
        (file := tmp_path / f"{name}-idx-ubyte.gz").write_bytes(
            gzip.compress(header + array.tobytes())
        )
    np.testing.assert_array_equal(datasets.load(tmp_path).held_out[0], IMAGES[99:])
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match="t10k-labels.*cannot be read"):
        datasets.load(tmp_path)


@pytest.mark.slow
def test_tensorflow_datasets_prepared_locally(tmp_path):
    tfds = pytest.importorskip("tensorflow_datasets")

    class LocalDigits(tfds.core.GeneratorBasedBuilder):
        pkg_dir_path = tmp_path
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(8, 8, 1)),
                "label": tfds.features.ClassLabel(num_classes=10),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, dl_manager):
            return {
                "train": self._generate_examples(range(500)),
                "test": self._generate_examples(range(500, 700)),
            }

        def _generate_examples(self, rows):
            for row in rows:
                yield row, {"image": 15 * IMAGES[row, ..., None], "label": LABELS[row]}

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    LocalDigits(data_dir=tmp_path).download_and_prepare()
    assert (
        run_command(
            "train",
            "local_digits",
            "--data-dir",
            tmp_path,
            "--epochs",
            20,
            "--out",
            tmp_path / "run",
            *SMALL_MODEL_OPTIONS,
        )
        == 0
    )
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["rows"] == 200
    assert result["accuracy"] > 0.6


def test_imbalanced_run_predicts_and_rejects_corrupt_checkpoints(tmp_path, capsys):
    x, y = make_blobs(600)
    np.savez(tmp_path / "d.npz", x=x, y=y == 0)
    run = tmp_path / "run"
    arguments = ["train", tmp_path / "d.npz", "--out", run, "--epochs", 6]
    assert run_command(*arguments, *SMALL_MODEL_OPTIONS) == 0
    result = json.loads((run / "result.json").read_text())
    assert result["baseline"]["accuracy"] == pytest.approx(0.75, abs=0.08)
    assert result["predictions"]["balanced_accuracy"] > 0.8
    assert run_command("predict", run, tmp_path / "d.npz", "--out", tmp_path / "p.csv") == 0
    assert np.mean(pd.read_csv(tmp_path / "p.csv").prediction == (y == 0)) > 0.9

    (run / "result.json").unlink()
    for name, corrupt in (
        ("history.csv", lambda content: content[: len(content) // 2]),
        ("model.keras", lambda content: content[: len(content) // 2]),
        ("model.keras", lambda content: content[:-9000] + b"x" * 99 + content[-8901:]),
    ):
        content = (run / name).read_bytes()
        (run / name).write_bytes(corrupt(content))
        assert run_command(*arguments, *SMALL_MODEL_OPTIONS) == 1
        assert f"error: {run / name} " in capsys.readouterr().err
        (run / name).write_bytes(content)


@pytest.mark.slow
def test_sweep_on_data_prone_to_overfitting_selects_an_informative_code(tmp_path):
    x = np.random.default_rng(0).standard_normal((1300, 100))
    y = x[:, :10].sum(axis=1) + np.random.default_rng(1).normal(0, 2, 1300) > 0
    np.savez(tmp_path / "d.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    options = ["--betas", "0.003,0.03,1", "--penalty", "vib", "--quiet", "--out", tmp_path / "s"]
    assert run_command("sweep", tmp_path / "d.npz", *options) == 0
    information = mine_ib.Curve(tmp_path / "s").best().information(x[300:], y[300:])
    assert information.relevance > 0
    assert information.metrics["accuracy"] > 0.6


def test_classification_metrics_average_over_the_classes_in_y():
    scores = np.array([[0.6, 0.1, 0.3], [0.2, 0.5, 0.3], [0.3, 0.1, 0.6]])
    metrics = report.compute_metrics(np.array([0, 0, 2]), scores)
    assert metrics == pytest.approx({"accuracy": 2 / 3, "balanced_accuracy": 0.75, "auc": 0.75})


def test_regression_metrics():
    metrics = report.compute_metrics(np.array([0.0, 1.0, 2.0]), np.array([0.0, 1.0, 5.0]))
    assert metrics == pytest.approx({"rmse": 3**0.5, "r2": -3.5})


def test_overfitting_warning_reports_the_best_epoch():
    history = pd.DataFrame({"epoch": [1, 2, 3], "val_task_loss": [0.5, 0.2, 0.3]})
    assert "lowest at epoch 2" in report.describe_overfitting(history)
    assert report.describe_overfitting(history.head(2)) is None


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    arguments = ["train", "--epochs", "30", *SMALL_MODEL_OPTIONS, "--out"]
    code = (
        "import sys, mine_ib_cli; from mine_ib.cli import run_directory;"
        "run_directory.CHECKPOINT_INTERVAL = 0;"
        "mine_ib_cli.main(sys.argv[1:])"
    )
    killed = tmp_path / "killed"
    with subprocess.Popen([sys.executable, "-c", code, *arguments, killed], cwd=ROOT) as process:
        while process.poll() is None and not (killed / "model.keras").exists():
            time.sleep(0.01)
        process.kill()
    assert (killed / "model.keras").exists()
    assert not (killed / "result.json").exists()
    assert (
        run_command(*arguments, killed) == run_command(*arguments, tmp_path / "uninterrupted") == 0
    )
    assert list(pd.read_csv(killed / "history.csv").epoch) == list(range(1, 31))
    resumed, uninterrupted = (
        json.loads(file.read_text()) for file in tmp_path.glob("*/result.json")
    )
    assert resumed == uninterrupted


def test_estimate_reads_decimal_commas_and_missing_values(tmp_path, capsys):
    sample = synthetic.gaussian(3000)
    frame = pd.DataFrame({"a": sample.x[:, 0], "b": sample.y[:, 0]})
    frame.loc[5, "a"] = None
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    arguments = ["estimate", tmp_path / "t.csv", "--x", "a", "--y", "B", "--json"]
    assert run_command(*arguments) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 3000
    assert run_command(*arguments, "--drop-missing") == 0
    assert json.loads(capsys.readouterr().out)["nats"] == pytest.approx(sample.nats, abs=0.04)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, [], "at least 50 rows"),
        ({"x": IMAGES, "y": 0 * LABELS}, [], "nothing to predict"),
        ({"x": 0 * IMAGES, "y": LABELS}, [], "nothing to encode"),
        ({"x": IMAGES * 1e38, "y": LABELS}, [], "finite in float32"),
        ({"x": IMAGES * 1e33, "y": LABELS}, [], "Change its unit"),
        ({"x": IMAGES * 1e-36, "y": LABELS}, [], "Change its unit"),
        ({"x": IMAGES, "y": LABELS * 1e37}, ["--task", "regression"], "The target, which"),
        ({"x": IMAGES + 1e9, "y": LABELS}, [], "Subtract the mean"),
        ({"x": np.r_[LABELS[1:], 1e9], "y": LABELS}, [], "far beyond the rest"),
        ({"x": WIDE_WITH_SENTINEL, "y": LABELS}, [], "far beyond the rest"),
        ({"x": IMAGES, "y": LABELS}, ["--batch-size", 10**20], "--batch-size is at most"),
        ({"x": IMAGES, "y": LABELS[:9]}, [], "one label a row"),
        ({"x": IMAGES, "y": LABELS}, ["--features", "x[0]"], "--features is for a table"),
        ({"x": IMAGES, "y": LABELS}, ["--drop-missing"], "--drop-missing is for a table"),
        ({"images": IMAGES}, [], "must hold x and y"),
        ({"x": IMAGES, "y": LABELS}, ["--beta", -1], "beta=-1"),
        ({"x": IMAGES, "y": LABELS}, ["--batch-size", 1], "batch_size=1"),
    ],
)
def test_invalid_training_input_is_rejected(arrays, options, message, tmp_path, capsys):
    np.savez(tmp_path / "d.npz", **arrays)
    assert run_command("train", tmp_path / "d.npz", "--out", tmp_path / "run", *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("option", ["--data", "--target", "--categorical"])
def test_data_options_without_a_data_argument_are_rejected(option, tmp_path, capsys):
    assert run_command("train", option, "mine.csv", "--out", tmp_path / "run") == 1
    assert "name other data as the first argument" in capsys.readouterr().err


@pytest.mark.parametrize("column_count", [1, 62, 63, 70])
def test_input_scaling_equalizes_column_ranges(column_count):
    rng = np.random.default_rng(0)
    x = np.c_[LABELS % 2, 1000 * rng.integers(20, 120, (len(LABELS), column_count)), 1e-33 * LABELS]
    factor, offset = compute_input_scaling(x)
    scaled = x * factor + offset
    np.testing.assert_allclose(np.ptp(scaled[:, :-1], axis=0), np.ptp(scaled[:, 0]))
    assert np.sqrt(scaled[:, :-1].var(axis=0).mean()) == pytest.approx(INPUT_STDDEV)
    assert not scaled[:, -1].any()


def test_input_scaling_does_not_amplify_a_sparse_pixel():
    x = IMAGES.reshape(-1, 64).copy()
    x[0, 0] = 1
    assert np.max(x * compute_input_scaling(x)[0]) < 1.5
