"""The reader for delimited text files."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import charset_normalizer
import pandas as pd
from pandas.io.common import get_handle

from mine_ib.data import archives, table_layout

SEPARATORS = (",", ";", "\t", "|", " ")

HEADER_SAMPLE_CHARACTERS = 2**17
"""The header search of a wide file ends two lines after this many characters."""


class TextFile:
    """A delimited file, optionally compressed. Other arguments are those of `detect_layout`.

    Args:
        encoding: The name of a codec. By default charset-normalizer detects it.
    """

    def __init__(
        self,
        path: Path,
        score_header: table_layout.HeaderScorer,
        names: Sequence[str] | None,
        encoding: str | None,
    ) -> None:
        self.path = path
        self.encoding = encoding or _detect_encoding(path)
        self.description = f"{path}, decoded as {self.encoding}"
        with self._open() as file:
            lines = file.readlines(HEADER_SAMPLE_CHARACTERS) + list(itertools.islice(file, 2))
        del lines[table_layout.MAX_HEADER_LINE :]
        lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
        rows_by_separator = {separator: _split_lines(lines, separator) for separator in SEPARATORS}
        self.layout = table_layout.detect_layout(path, rows_by_separator, score_header, names)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[str]]:
        try:
            with get_handle(self.path, "r", encoding=self.encoding, compression="infer") as file:
                yield file.handle
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"--encoding cannot decode {self.path}: {error}") from error
        except (pd.errors.ParserError, EOFError) as error:
            raise ValueError(f"{self.path} is not a regular table: {error}") from error

    def read_chunks(self, row_count: int) -> Iterator[pd.DataFrame]:
        """Yield frames of up to `row_count` rows of strings, indexed by line number."""
        separator = r"\s+" if self.layout.separator == " " else self.layout.separator
        width = len(self.layout.names)
        line = self.layout.skipped_lines
        width_error = f"{self.path} has a row with more fields than its header's {width}."
        with self._open() as file:
            for _ in range(line):
                file.readline()
            # One extra column detects overlong rows, as caused by unquoted decimal commas.
            for frame in pd.read_csv(
                file, sep=separator, header=None, names=range(width + 1),
                dtype=pd.StringDtype("python"), na_filter=False, skip_blank_lines=False,
                skipinitialspace=True, chunksize=row_count, low_memory=False,
            ):  # fmt: skip
                if not isinstance(frame.index, pd.RangeIndex):
                    raise ValueError(width_error)
                index = pd.RangeIndex(line + 1, line + 1 + len(frame), name="line")
                line += len(frame)
                cells = frame.to_numpy()
                for number, row in zip(index, cells, strict=True):
                    if row[width].strip():
                        raise ValueError(f"Line {number}: {width_error}")
                    if "\n" in "".join(row.tolist()):
                        self._check_quotes(number, row[:width])
                yield pd.DataFrame(cells[:, :width], index, dtype=object)

    def _check_quotes(self, line: int, cells: Sequence[str]) -> None:
        """Raise `ValueError` if unbalanced quotes merged complete rows into one of `cells`."""
        separator_count = max(len(cells) - 1, 1)
        for lines in (cell.split("\n") for cell in cells if "\n" in cell):
            rows = lines[1:-1] or [lines[0] + lines[-1]]
            if all(row.count(self.layout.separator) >= separator_count for row in rows):
                raise ValueError(
                    f'{self.path}, line {line}: a stray " joins {len(lines)} rows into one '
                    "cell. Remove it, or double it inside a quoted cell."
                )


def _split_lines(lines: list[str], separator: str) -> table_layout.NumberedRows:
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, row) for row in reader]
    except csv.Error:
        return []  # With the wrong separator, a wide row exceeds `csv.field_size_limit()`.


def _detect_encoding(path: Path) -> str:
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        content = file.handle.read(archives.MAX_BYTES + 1)
    if len(content) > archives.MAX_BYTES:
        raise ValueError(f"{path} is too large to detect its encoding. Pass --encoding.")
    match = charset_normalizer.from_bytes(content).best()
    if match is None:
        raise ValueError(f"{path} is not text in a detectable encoding. Pass --encoding.")
    return match.encoding
