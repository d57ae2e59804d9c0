"""The cache of compiled programs: hits, damaged entries and the size limit."""

import os
import subprocess
import sys

import keras
import pytest
from helpers import make_child_environment

import mine_ib
from mine_ib.training import compile_cache
from mine_ib.training.compile_cache import CompileCache


def run_process(directory, files=(), context="host", max_bytes=100):
    """Return the files that a process sees, and then store the new `files`."""
    cache = CompileCache(directory, context, max_bytes)
    private_directory = cache.link_entries()
    seen = {file.name: file.read_bytes() for file in private_directory.iterdir()}
    for name, content in dict(files).items():
        (private_directory / name).write_bytes(content)
    cache.store_entries(private_directory)
    return seen


def test_only_intact_entries_of_the_same_context_are_used(tmp_path):
    assert run_process(tmp_path, {"a.pb": b"first", "b.pb": b"second"}) == {}
    assert run_process(tmp_path, context="another host") == {}
    next(tmp_path.glob("*a.pb")).write_bytes(b"fir")
    assert run_process(tmp_path) == {"b.pb": b"second"}
    assert len(list(tmp_path.iterdir())) == 1


def test_oldest_entries_and_abandoned_directories_are_deleted(tmp_path):
    for time, name in enumerate("abc"):
        run_process(tmp_path, {name: 40 * b"x"})
        os.utime(next(tmp_path.glob(f"*.{name}")), (time, time))
    abandoned, running = (CompileCache(tmp_path, "host", 100).link_entries() for _ in range(2))
    os.utime(abandoned, (0, 0))
    assert sorted(run_process(tmp_path)) == ["b", "c"]
    assert (abandoned.exists(), running.exists()) == (False, True)


def test_cache_can_be_disabled_and_ignores_an_unusable_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_has_backend_cache", lambda: False)
    (tmp_path / "file").touch()
    assert mine_ib.enable_compile_cache(tmp_path / "file") is None
    monkeypatch.setenv("MINE_IB_CACHE_MB", "0")
    assert mine_ib.enable_compile_cache(tmp_path) is None
    monkeypatch.setenv("MINE_IB_CACHE_MB", "1 GB")
    with pytest.raises(ValueError, match="MINE_IB_CACHE_MB must be a whole number"):
        mine_ib.enable_compile_cache(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="Requires XLA")
def test_backend_writes_entries_and_survives_a_damaged_one(tmp_path):
    directory = tmp_path / "with space"
    code = (
        "import sys, keras, mine_ib; mine_ib.enable_compile_cache(sys.argv[1]);"
        "f = mine_ib.ops.backend.compile_function(lambda x: 2 * x + 1);"
        "print(float(f(keras.ops.ones(()))))"
    )
    environment = make_child_environment() | {"TF_XLA_FLAGS": "", "MINE_IB_CACHE_MB": "1"}
    for _ in range(2):
        assert (
            subprocess.check_output([sys.executable, "-c", code, directory], env=environment)
            == b"3.0\n"
        )
        entries = list(directory.glob("xla/*"))
        assert entries
        for entry in entries:
            assert entry.stat().st_size > 200
            os.truncate(entry, 200)
