"""A stored zip archive with a corrupt member is refused by its path."""

import shutil
import zipfile

import pytest
import stored_sweeps
from helpers import ROOT

from mine_ib_cli import main

STORED = ROOT / "tests/stored/format1"


def corrupt_largest_member(path):
    with zipfile.ZipFile(path) as archive:
        member = max(archive.infolist(), key=lambda info: info.compress_size)
    content = bytearray(path.read_bytes())
    content[member.header_offset + member.compress_size] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["backbone.keras", "seed0-point000/model.keras"])
def test_predict_refuses_a_corrupt_archive(name, tmp_path, capsys):
    directory = shutil.copytree(STORED / "estimator_sweep", tmp_path / "sweep")
    corrupt_largest_member(directory / name)
    arguments = [directory / "seed0-point000", tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert main(["predict", *map(str, arguments)]) == 1
    assert f"{directory / name} is damaged" in capsys.readouterr().err


def test_sweep_does_not_resume_from_a_corrupt_archive(tmp_path):
    name = "model.keras"
    directory = shutil.copytree(STORED / "unfinished_warm_start", tmp_path / "sweep")
    corrupt_largest_member(max(directory.glob(f"*/{name}")))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        stored_sweeps.run_sweep("classes", directory)
