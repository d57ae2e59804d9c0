"""Size and integrity checks that the file readers share."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 4 * 2**30
"""Limit on the decompressed size of a file that is loaded into memory."""


def check_byte_count(source: Path | str, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"{source} holds {byte_count / 2**30:.1f} GiB or more. "
            f"The limit is {MAX_BYTES // 2**30} GiB."
        )


@contextlib.contextmanager
def validate_zip(path: Path) -> Iterator[None]:
    """Check the decompressed size of a ZIP archive, and report corruption as `ValueError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_byte_count(path, sum(member.file_size for member in archive.infolist()))
        yield
    except (zipfile.BadZipFile, EOFError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged, or is not an {path.suffix} file ({error})."
        ) from error


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Any]:
    """Open an .npz file as a mapping that loads each array on access, with pickle disabled."""
    with validate_zip(path), np.load(path, allow_pickle=False) as arrays:
        yield arrays
