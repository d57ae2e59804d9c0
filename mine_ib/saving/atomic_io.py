"""Atomic file writes, directory locks, versioned JSON files and integrity checks."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from mine_ib.saving import stored_formats

PARTIAL_PREFIX = ".partial-"
LOCK_FILE = ".lock"

# A corrupt header can declare encryption or an unknown compression method (RuntimeError), an
# undecodable name (ValueError) or a negative offset (OSError).
_CORRUPT_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ValueError,
    OSError,
)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success.

    A replaced file keeps its permission bits.
    """
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as staging_directory:
        temporary_path = Path(staging_directory, path.name)
        yield temporary_path
        for file in Path(staging_directory).rglob("*"):
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        if path.is_file():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)


@contextlib.contextmanager
def lock_directory(directory: Path, wait: bool) -> Iterator[None]:
    """Create `directory`, lock it, and delete the temporary files of interrupted writes.

    If another process holds the lock, this blocks with `wait=True` and raises otherwise.
    """
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / LOCK_FILE)
    try:
        acquired_lock = lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            raise ValueError(f"Another run is using {directory}.") from None
        print(f"Waiting for another process to release the lock on {directory}", file=sys.stderr)
        acquired_lock = lock.acquire()
    with acquired_lock:
        for stale_directory in directory.glob(PARTIAL_PREFIX + "*"):
            shutil.rmtree(stale_directory)
        yield


def has_files(directory: Path) -> bool:
    return any(not file.name.startswith(".") for file in directory.glob("*"))


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": stored_formats.FORMAT_VERSION, **content}, indent=1)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8"))
        version = content.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Restore or delete it.") from error
    stored_formats.check_format_version(path, version)
    return content


def check_archive(path: Path) -> Path:
    """Return `path` after verifying the CRC-32 of every member of that zip archive.

    Keras cannot be relied on for this. It suppresses the CRC error of the weights member and reads
    the member again with seeks, which disable the CRC check of `zipfile`.
    """
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is missing or damaged. Restore it, or delete its directory.")
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.testzip()
            if member is not None:
                raise zipfile.BadZipFile(f"member {member!r} fails its integrity check")
    except _CORRUPT_ARCHIVE_ERRORS as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it, or delete it.") from error
    return path


def load_model(path: Path, custom_objects: dict[str, Any] | None = None) -> Any:
    return keras.saving.load_model(check_archive(path), custom_objects)


def check_same_settings(directory: Path, stored: dict[str, Any], requested: dict[str, Any]) -> None:
    """Raise unless the `requested` settings equal those `stored` in `directory`."""
    difference = next(_describe_differences(stored, json.loads(json.dumps(requested))), None)
    if difference:
        hint = stored_formats.explain_settings_difference(difference)
        raise ValueError(
            f"{directory} was created with other settings: {difference}.{hint} "
            "Use another directory."
        )


def _describe_differences(stored: Any, requested: Any, key_path: str = "") -> Iterator[str]:
    """Yield one message for each key path at which two JSON values differ."""
    if isinstance(stored, dict) and isinstance(requested, dict):
        for key in {**requested, **stored}:
            child_path = f"{key_path}.{key}".lstrip(".")
            yield from _describe_differences(stored.get(key), requested.get(key), child_path)
    elif isinstance(stored, list) and isinstance(requested, list) and len(stored) == len(requested):
        for index, pair in enumerate(zip(stored, requested, strict=True)):
            yield from _describe_differences(*pair, f"{key_path}[{index}]")
    elif stored != requested:
        yield f"{key_path} was {stored!s:.200}, and is now {requested!s:.200}"
