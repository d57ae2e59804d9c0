"""Atomic writes, versioned JSON files and the comparison of settings."""

import re

import pytest

from mine_ib.saving import atomic_io


def test_failed_write_keeps_the_previous_file(tmp_path):
    def write_and_fail(path):
        with atomic_io.write_atomically(path) as temporary_path:
            temporary_path.write_text("truncated")
            raise OSError("disk full")

    path = tmp_path / "result.json"
    atomic_io.write_json(path, {"rate": 1})
    with pytest.raises(OSError, match="disk full"):
        write_and_fail(path)
    assert atomic_io.read_json(path) == {"rate": 1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "message"), [("{", "is damaged"), ("{}", "is damaged"), ('{"format": 2}', "format 2")]
)
def test_read_json_rejects_corrupt_and_newer_files(text, message, tmp_path):
    path = tmp_path / "result.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        atomic_io.read_json(path)


def test_settings_error_names_the_key_path(tmp_path):
    stored = {"model": {"hidden": [8, 4]}}
    atomic_io.check_same_settings(tmp_path, stored, {"model": {"hidden": (8, 4)}})
    with pytest.raises(ValueError, match=re.escape("model.hidden[1] was 4, and is now 2. Use")):
        atomic_io.check_same_settings(tmp_path, stored, {"model": {"hidden": (8, 2)}})
