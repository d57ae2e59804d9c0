"""No command replaces a file without --overwrite, or mixes two runs in one directory."""

import shutil
import stat

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, make_blobs

import mine_ib
from mine_ib.cli import analysis, options, outputs, report, stored_formats
from mine_ib.saving import atomic_io
from mine_ib.sweeps.store import SweepStore
from mine_ib.tabular.ensemble_training import MemberTrainer
from mine_ib_cli import main

STORED = ROOT / "tests/stored/format1"
DATA_ARGUMENTS = ["digits", "table.csv --target ill"]
TRAIN_ARRAYS = "train data.npz --out run --epochs 1 --hidden 4 --penalty vib --quiet"


def run_command(line):
    return main(line.split())


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def raise_unexpected_call(*_, **__):
    pytest.fail("The command started its work before it checked its output path.")


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine_ib.synthetic.patients(100).to_csv("table.csv", index=False)


@pytest.fixture
def _forbid_training(monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", raise_unexpected_call)
    monkeypatch.setattr(mine_ib.InformationBottleneck, "fit", raise_unexpected_call)
    monkeypatch.setattr(MemberTrainer, "fit_members", raise_unexpected_call)


@pytest.mark.parametrize(
    "line",
    [
        "predict run table.csv --out",
        "encode run table.csv --out",
        *(
            f"{command} {option}"
            for command in (
                "rank table.csv --target ill",
                "matrix table.csv",
                "lags table.csv --x age --y height",
                "features table.csv --target ill",
            )
            for option in ("--out", "--plot")
        ),
    ],
)
def test_existing_output_is_refused_before_any_work(line, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stored_formats, "load_predictor", raise_unexpected_call)
    monkeypatch.setattr(analysis, "_read_variables", raise_unexpected_call)
    monkeypatch.setattr(options, "read_table", raise_unexpected_call)
    existing = tmp_path / "existing.png"
    existing.write_text("original")
    assert run_command(f"{line} existing.png") == 1
    assert "existing.png exists" in capsys.readouterr().err
    assert existing.read_text() == "original"


def test_out_and_plot_must_differ(capsys):
    assert run_command("matrix table.csv --x age,height --out a.png --plot ./a.png") == 1
    assert "--out and --plot" in capsys.readouterr().err


def test_output_created_during_the_command_is_kept(tmp_path, monkeypatch):
    def create_output(frame):
        (tmp_path / "out.csv").write_text("original")
        return frame

    monkeypatch.setattr(outputs, "escape_formulas", create_output)
    assert run_command("matrix table.csv --x age,height --out out.csv") == 1
    assert (tmp_path / "out.csv").read_text() == "original"


@pytest.mark.parametrize("mode", [0o600, 0o440])
def test_overwrite_keeps_the_file_mode(mode, tmp_path):
    output = tmp_path / "out.csv"
    output.write_text("original")
    output.chmod(mode)
    assert run_command("matrix table.csv --x age,height --out out.csv --overwrite") == 0
    assert "nats" in pd.read_csv(output)
    assert get_mode(output) == mode


@pytest.mark.usefixtures("_forbid_training")
@pytest.mark.parametrize("data", DATA_ARGUMENTS)
@pytest.mark.parametrize(
    ("command", "stored", "output", "message"),
    [
        ("train --overwrite", "sweep", "copy", "belongs to a sweep"),
        ("train --overwrite", "sweep", "copy/seed0-point000", "belongs to a sweep"),
        ("train", "run", "copy", "--overwrite"),
        ("sweep", "run", "copy", "other files and no sweep.json"),
    ],
)
def test_directory_of_another_run_is_refused_before_training(
    data, command, stored, output, message, capsys
):
    shutil.copytree(STORED / stored, "copy")
    assert run_command(f"{command} {data} --out {output}") == 1
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("_forbid_training")
@pytest.mark.parametrize("data", DATA_ARGUMENTS)
def test_locked_directory_is_refused_before_training(data, tmp_path, capsys):
    with atomic_io.lock_directory(tmp_path / "run", wait=False):
        assert run_command(f"train {data} --out run") == 1
    assert "Another run is using" in capsys.readouterr().err


def test_sweep_checks_its_directory_again_after_waiting_for_the_lock(tmp_path, monkeypatch):
    lock_directory = atomic_io.lock_directory

    def finish_run_then_lock(directory, wait):
        shutil.copytree(STORED / "run", directory)
        return lock_directory(directory, wait)

    monkeypatch.setattr(atomic_io, "lock_directory", finish_run_then_lock)
    with (
        pytest.raises(ValueError, match="other files"),
        SweepStore(tmp_path / "run").lock_directory({}),
    ):
        pass


def test_predict_refuses_a_directory_with_a_run_and_a_sweep(capsys):
    shutil.copytree(STORED / "estimator_sweep", "mixed")
    shutil.copytree(STORED / "table_run", "mixed", dirs_exist_ok=True)
    pd.DataFrame({"town": ["a", "b"], "size": [1.5, -2]}).to_csv("new.csv", index=False)
    assert run_command("predict mixed new.csv --out out.csv") == 1
    assert "both a run and a sweep" in capsys.readouterr().err
    assert run_command("predict mixed/model.keras new.csv --out out.csv") == 0


def test_train_advises_from_validation_rows_only_and_keeps_file_modes(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(report, "describe_overfitting", lambda _: "ADVICE")
    x, y = make_blobs(100)
    arrays = {"x_train": x, "y_train": y, "x_test": x + 0.1, "y_test": y}
    np.savez("data.npz", **arrays)
    assert run_command(TRAIN_ARRAYS) == 0
    assert "ADVICE" not in capsys.readouterr().out
    model_file = tmp_path / "run/model.keras"
    model_file.chmod(0o600)
    np.savez("data.npz", **arrays, x_valid=x - 0.1, y_valid=y)
    assert run_command(f"{TRAIN_ARRAYS} --overwrite") == 0
    assert "ADVICE" in capsys.readouterr().out
    assert get_mode(model_file) == 0o600
