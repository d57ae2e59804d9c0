"""The commands' console messages, output files and output directory."""

import argparse
import contextlib
import re
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from mine_ib.data import dependence
from mine_ib.saving import atomic_io

DPI = 120


def format_message(message: object) -> str:
    """Convert `message` to text, with the command's options in place of the library's arguments."""
    hint = "--groups or --unrelated-rows overrides this."
    return str(message).replace(dependence.OVERRIDE_HINT, hint)


def print_notes(notes: Iterable[object]) -> None:
    for note in notes:
        print(format_message(note), file=sys.stderr)


@contextlib.contextmanager
def use_output_directory(arguments: argparse.Namespace) -> Iterator[Path]:
    """Yield --out or a new path under runs/. On exit, print the path or how to resume."""
    name = re.sub(r"\W+", "_", Path(arguments.data).stem)
    # The random suffix separates jobs that start in the same second.
    suffix = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    directory = Path(arguments.out or f"runs/{arguments.command}-{name}-{suffix}")
    if directory.is_file():
        raise ValueError(f"--out must be a directory, and {directory} is a file.")
    try:
        yield directory
    except KeyboardInterrupt, OSError:
        print(f"\nTo resume, repeat the command with --out {directory}", file=sys.stderr)
        raise
    print(f"Saved in {directory}")


def check_output_files(arguments: argparse.Namespace) -> None:
    """Raise unless --out and --plot can be written. Commands call this before any other work."""
    paths = [Path(name) for name in (arguments.out, getattr(arguments, "plot", None)) if name]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"--out and --plot must be different files. Received: {paths[0]}")
    for path in paths:
        check_output_file(path, arguments)


def check_output_file(path: Path, arguments: argparse.Namespace) -> None:
    if path.exists() and (not path.is_file() or path.samefile(arguments.file)):
        raise ValueError(f"The output must be a regular file, and not the input. Received: {path}")
    if path.exists(follow_symlinks=False) and not arguments.overwrite:
        raise ValueError(f"{path} exists. Choose another path, or pass --overwrite to replace it.")


@contextlib.contextmanager
def write_output_file(name: str, arguments: argparse.Namespace) -> Iterator[Path]:
    """Yield a temporary path, and move its file to `name` on success."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_io.write_atomically(path) as temporary_path:
        yield temporary_path
        check_output_file(path, arguments)  # Another process may have created it meanwhile.


def write_csv_chunks(chunks: Iterable[pd.DataFrame], arguments: argparse.Namespace) -> int:
    """Write `chunks` to --out as one table, and return its number of rows."""
    row_count = 0
    with (
        write_output_file(arguments.out, arguments) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        for chunk in chunks:
            escape_formulas(chunk).to_csv(file, index=False, header=not row_count)
            row_count += len(chunk)
        if not row_count:
            raise ValueError(f"{arguments.file} has no rows.")
    return row_count


def escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to each cell and header that a spreadsheet would evaluate."""

    def escape_cells(cells: pd.Series) -> pd.Series:
        if cells.dtype.kind in "biufmM":
            return cells
        text = cells.astype("string")
        is_formula = text.str.match(r"\s*[=+@-]|[\t\r]", na=False)
        is_formula &= ~text.str.fullmatch(r"[+-]?[\d.,]*", na=False)
        return text.mask(is_formula, "'" + text)

    escaped = pd.concat([escape_cells(cells) for _, cells in frame.items()], axis=1)
    return escaped.set_axis(escape_cells(frame.columns.to_series()), axis=1)
