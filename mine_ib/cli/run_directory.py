"""The run directory of `mine-ib train`: its lock, its settings and its resumable checkpoints."""

import argparse
import contextlib
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import pandas as pd

from mine_ib.cli import outputs
from mine_ib.saving import atomic_io

SETTINGS = "settings.json"
MODEL = "model.keras"
HISTORY = "history.csv"
PLOT = "history.png"
CODEC = "codec.npz"
RESULT = "result.json"
FILES = (SETTINGS, MODEL, HISTORY, PLOT, CODEC, RESULT)

CHECKPOINT_INTERVAL = 10.0
"""The minimum seconds between checkpoints, so that saving does not dominate short epochs."""


@contextlib.contextmanager
def lock_run_directory(arguments: argparse.Namespace) -> Iterator[Path]:
    """Yield the locked output directory. It must be empty or unfinished, or have --overwrite.

    A new directory is removed again if nothing was written to it.
    """
    with outputs.use_output_directory(arguments) as directory, contextlib.ExitStack() as stack:
        is_new = not directory.exists()
        stack.enter_context(atomic_io.lock_directory(directory, wait=False))
        if any((directory / name).exists() for name in ("sweep.json", "point.json")):
            raise ValueError(
                f"{directory} belongs to a sweep, which --overwrite does not replace. "
                "Choose another --out."
            )
        is_unfinished = (directory / SETTINGS).exists() and not (directory / RESULT).exists()
        if atomic_io.has_files(directory) and not (arguments.overwrite or is_unfinished):
            raise ValueError(
                f"{directory} is not empty. Choose another --out, or pass --overwrite."
            )
        try:
            yield directory
        finally:
            if is_new and not atomic_io.has_files(directory):
                with contextlib.suppress(OSError):
                    (directory / atomic_io.LOCK_FILE).unlink()
                    directory.rmdir()


def check_settings(directory: Path, settings: dict[str, Any], overwrite: bool) -> None:
    """Raise if `directory` holds a run with other `settings` and `overwrite` is false."""
    file = directory / SETTINGS
    if not overwrite and file.exists():
        atomic_io.check_same_settings(directory, atomic_io.read_json(file), settings)


@contextlib.contextmanager
def open_run(directory: Path, settings: dict[str, Any], overwrite: bool) -> Iterator[None]:
    """Start or resume a run, inside `lock_run_directory`. Replaced files keep their modes."""
    check_settings(directory, settings, overwrite)
    paths = [directory / name for name in reversed(FILES)] if overwrite else []
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths if path.exists()}
    for path in paths:
        path.unlink(missing_ok=True)
    try:
        atomic_io.write_json(directory / SETTINGS, settings)
        yield
    finally:
        for path, mode in modes.items():
            if path.exists():
                path.chmod(mode)


def save_checkpoint(directory: Path, model: keras.Model, history: pd.DataFrame) -> None:
    # The history is written first, since a resumed run truncates it to the model's step count.
    with atomic_io.write_atomically(directory / HISTORY) as temporary_path:
        history.to_csv(temporary_path, index=False)
    with atomic_io.write_atomically(directory / MODEL) as temporary_path:
        model.save(temporary_path)


class CheckpointCallback(keras.callbacks.Callback):
    """Saves a checkpoint after the last epoch, and after others at `CHECKPOINT_INTERVAL`.

    Args:
        directory: The run directory.
        initial_epoch: The number of finished epochs, whose logs are read from the history file.
    """

    def __init__(self, directory: Path, initial_epoch: int) -> None:
        super().__init__()
        self.directory = directory
        self.rows = _read_history(directory / HISTORY, initial_epoch) if initial_epoch else []
        self.last_save_time = time.monotonic()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.rows.append({"epoch": epoch + 1, **{k: float(v) for k, v in (logs or {}).items()}})
        is_due = time.monotonic() > self.last_save_time + CHECKPOINT_INTERVAL
        if is_due or epoch + 1 == self.params["epochs"]:
            save_checkpoint(self.directory, self.model, pd.DataFrame(self.rows))
            self.last_save_time = time.monotonic()


def _read_history(file: Path, epochs: int) -> list[dict[Any, Any]]:
    if not file.exists() or file.read_bytes().count(b"\n") <= epochs:
        raise ValueError(
            f"{file} lacks some of the model's {epochs} epochs. Restore it, or start again with "
            "--overwrite."
        )
    return pd.read_csv(file).head(epochs).to_dict("records")
