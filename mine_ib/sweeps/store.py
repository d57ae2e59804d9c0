"""The sweep directory: `sweep.json`, and a subdirectory with `point.json` for each point."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mine_ib.saving import atomic_io

SETTINGS_FILE = "sweep.json"
RECORD_FILE = "point.json"
MODEL_FILE = "model.keras"


class PointKey(NamedTuple):
    """Identifies a point by its seed and by the index of its β or target rate, in sorted order."""

    seed: int
    value_index: int


class PointResult(NamedTuple):
    """The content of a point's `point.json`, and the contents of its other files by file name."""

    record: dict[str, Any]
    files: dict[str, bytes]


class SweepStore:
    """Reads and writes the files of the sweep directory at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def check_directory(self) -> None:
        """Raise `ValueError` if the directory contains files but no `sweep.json`."""
        if atomic_io.has_files(self.path) and not (self.path / SETTINGS_FILE).exists():
            raise ValueError(
                f"{self.path} contains other files and no {SETTINGS_FILE}. Use another directory."
            )

    @contextlib.contextmanager
    def lock_directory(self, settings: dict[str, Any]) -> Iterator[None]:
        """Lock the directory, then write `settings` or check that they equal the stored ones."""
        self.check_directory()
        with atomic_io.lock_directory(self.path, wait=True):
            self.check_directory()  # The previous holder of the lock may have written files.
            if (self.path / SETTINGS_FILE).exists():
                stored = self.read_settings()
                stored.pop("warm_start", None)  # Version 0.6.0 and earlier stored it.
                atomic_io.check_same_settings(self.path, stored, settings)
            else:
                atomic_io.write_json(self.path / SETTINGS_FILE, settings)
            yield

    def read_settings(self) -> dict[str, Any]:
        return atomic_io.read_json(self.path / SETTINGS_FILE)

    def get_point_directory(self, key: PointKey) -> Path:
        return self.path / f"seed{key.seed}-point{key.value_index:03d}"

    def read_record(self, key: PointKey) -> dict[str, Any]:
        """Return the content of the point's `point.json`, or `{}` if the point has not run."""
        file = self.get_point_directory(key) / RECORD_FILE
        return atomic_io.read_json(file) if file.exists() else {}

    def write_result(self, key: PointKey, result: PointResult) -> None:
        """Write the point's subdirectory atomically, replacing that of a failed point."""
        shutil.rmtree(self.get_point_directory(key), ignore_errors=True)
        with atomic_io.write_atomically(self.get_point_directory(key)) as directory:
            directory.mkdir()
            atomic_io.write_json(directory / RECORD_FILE, result.record)
            for name, content in result.files.items():
                (directory / name).write_bytes(content)
