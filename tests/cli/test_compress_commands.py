"""`mine-ib compress` and `decompress`, on copies of stored runs."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from sklearn.datasets import load_digits
from stored_tables import make_table

from mine_ib.cli import codec_files
from mine_ib.data import table_reader
from mine_ib.saving import atomic_io
from mine_ib_cli import main

STORED = ROOT / "tests/stored/format1"


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_table(150).to_csv("rows.csv", index=False)


@pytest.mark.parametrize("run", ["estimator_run", "regressor.keras"])
def test_table_run_without_a_codec_gets_a_sidecar(run, monkeypatch):
    assert run_command("predict", STORED / run, "rows.csv", "--out", "expected.csv") == 0
    monkeypatch.setattr(table_reader, "CHUNK_CELLS", 1500)
    assert run_command("compress", STORED / run, "rows.csv", "--out=a.mib", "--max-bytes=8") == 0
    assert run_command("decompress", STORED / run, "a.mib", "--out", "actual.csv") == 0
    expected, actual = map(pd.read_csv, ["expected.csv", "actual.csv"])
    pd.testing.assert_frame_equal(actual, expected, atol=0.01)


def test_run_codec_is_used_and_errors_leave_no_output(tmp_path, capsys):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    x = load_digits().data[:200]
    np.savez("x.npz", x=x)
    model = atomic_io.load_model(run / "model.keras")
    codec_files.write_run_codec(run, model, x)
    assert run_command("compress", run, "x.npz", "--out", "a.mib") == 0
    assert run_command("decompress", run, "a.mib", "--out", "z.csv", "--codes") == 0
    means = model.encode(x, sample=False)
    assert np.std(pd.read_csv("z.csv").to_numpy() - means) < np.std(model.encode(x, seed=0) - means)

    (tmp_path / "cut.mib").write_bytes((tmp_path / "a.mib").read_bytes()[:-1])
    other = STORED / "table_run"
    commands = {
        "pass --overwrite": ["compress", run, "x.npz", "--out=a.mib"],
        "truncated": ["decompress", run, "cut.mib", "--out=b.csv"],
        "not a stream": ["decompress", run, "rows.csv", "--out=b.csv"],
        "another codec": ["decompress", other, "a.mib", "--out=b.csv"],
        "another model": ["decompress", other, "a.mib", "--out=b.csv", "--codec=run/codec.npz"],
        "not a codec": ["compress", run, "x.npz", "--out=b.mib", "--codec=x.npz"],
    }
    for message, command in commands.items():
        assert run_command(*command) == 1
        assert message in capsys.readouterr().err
    files = {"rows.csv", "run", "x.npz", "a.mib", "z.csv", "cut.mib"}
    assert {path.name for path in tmp_path.iterdir()} == files


def test_fair_run_fits_on_other_rows_and_checks_its_columns(capsys):
    command = ["compress", STORED / "fair_classifier.keras"]
    assert run_command(*command, "rows.csv", "--out=a.mib") == 1
    assert "--fit FILE" in capsys.readouterr().err
    make_table(20).to_csv("new.csv", index=False)
    assert run_command(*command, "new.csv", "--out=a.mib", "--fit=rows.csv") == 0
    make_table(20).assign(sex=None).to_csv("new.csv", index=False)
    assert run_command(*command, "new.csv", "--out=b.mib", "--codec=a.mib.codec.npz") == 1
    assert "Column 'sex' is missing or unknown" in capsys.readouterr().err
