"""A reader of named columns from text files, workbooks, Parquet files and .npz files."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from mine_ib.data import archives, parsing, table_layout
from mine_ib.data.columns import CATEGORY, NUMBER
from mine_ib.data.schema import deduplicate_names
from mine_ib.data.text_reader import TextFile
from mine_ib.data.workbook_reader import Worksheet

CHUNK_CELLS = 10**6
"""Approximate number of cells in a chunk, which bounds the memory use of streaming."""

MIN_TEXT_WIDTH, MIN_PARQUET_WIDTH = 10, 50
"""Lower bounds on the width that sets the chunk length. A Parquet cell can be a whole vector."""

MAX_SCORED_PATTERNS = 50
"""This many requested names suffice to identify the header, and more slow the search down."""

SAMPLE_ROWS, SAMPLE_COLUMNS = 1000, 200
"""The size of the sample that decides the decimal mark and the units row of a file."""

MAX_EXACT_INTEGER = 2**53
"""A column with a larger number stays text, because float64 would merge distinct ids."""

_NULLABLE_DTYPES = {pa.bool_(): pd.BooleanDtype()} | {
    pa.type_for_alias(f"{prefix}{bits}".lower()): pd.api.types.pandas_dtype(f"{prefix}{bits}")
    for prefix in ("Int", "UInt")
    for bits in (8, 16, 32, 64)
}


class TableReader:
    """Selects the columns of a file by name. Plain numbers become floats, and the rest stays text.

    Args:
        path: The file.
        patterns: Names or wildcard patterns that the header must contain. They also distinguish
            the header from any titles above it.
        decimal: The decimal mark, for a file in which it is ambiguous.
        categorical: Columns to treat as categorical, regardless of their content.
        numeric: Columns to treat as numeric, even if they resemble identifiers.
        names: The column names of a file without a header. If empty, they are "1", "2" and so on.
        encoding: The encoding of a text file. By default it is detected.
        sheet: The name of a workbook's sheet.
        date_order: "dmy" or "mdy", for a file in which it is ambiguous.

    Attributes:
        columns: The names of all columns of the file.
        kinds: The kind of each column that `categorical` or `numeric` matches.
        float_names: The columns that are converted to floats if they hold only plain numbers. By
            default, all except the categorical ones and those that `patterns` names in full.
    """

    def __init__(
        self,
        path: Path,
        patterns: Sequence[str],
        decimal: str | None = None,
        categorical: Sequence[str] = (),
        numeric: Sequence[str] = (),
        names: Sequence[str] | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        date_order: str | None = None,
    ) -> None:
        def score_header(header: list[str]) -> float:
            keys = list(map(_normalize_name, header))
            return sum(any(map(regex.match, keys)) for regex in regexes) / max(len(regexes), 1)

        regexes = list(map(_compile_pattern, patterns[:MAX_SCORED_PATTERNS]))
        self.path = path
        self._notes: list[str] = []
        self._source: TextFile | Worksheet | None = None
        self._frame: pd.DataFrame | None = None
        suffix = path.suffix.lower()
        if suffix in (".xls", ".ods"):
            raise ValueError(f"{path} has an unsupported workbook format. Save it as .xlsx.")
        if suffix in (".xlsx", ".xlsm"):
            self._source = Worksheet(path, score_header, names, sheet, decimal or ".")
        elif sheet is not None:
            raise ValueError(f"--sheet is for a workbook, and {path} is not one.")
        elif suffix == ".npz":
            self._frame = _read_npz_frame(path, patterns)
            header = list(self._frame)
        elif suffix in (".parquet", ".pq"):
            header = list(next(_read_parquet_chunks(path), pd.DataFrame()))
        else:
            self._source = TextFile(path, score_header, names, encoding)
        self.decimal: str | None = decimal or "."
        if self._source is not None:
            header = self._source.layout.names
            self._notes.append(f"Reading {self._source.description}.")
            self._inspect_sample(self._source, decimal, has_header=names is None)
        self.columns = deduplicate_names(header)
        if renamed := [new for old, new in zip(header, self.columns, strict=True) if old != new]:
            self._notes.append(f"Repeated column names were read as {_format_names(renamed)}.")
        self._indices = {name: index for index, name in enumerate(self.columns)}
        self._attrs = {"decimal": self.decimal, "date_order": date_order}
        self.kinds = dict.fromkeys(self.match_columns(categorical), CATEGORY)
        keys = set(map(_normalize_name, patterns))
        self.float_names = {n for n in self.columns if _normalize_name(n) not in keys}
        self.float_names -= set(self.kinds)
        self.kinds |= dict.fromkeys(self.match_columns(numeric), NUMBER)

    @property
    def notes(self) -> list[str]:
        """Messages for the user about the encoding or sheet, and about skipped lines."""
        return list(dict.fromkeys(self._notes))

    def match_columns(self, patterns: Sequence[str]) -> list[str]:
        """Return the distinct column names that match `patterns`, each of which must match."""
        names = []
        for pattern in patterns:
            matches = [pattern] if pattern in self._indices else _match_names(pattern, self.columns)
            if not matches:
                source = self._source.description if self._source else self.path
                raise ValueError(
                    f"No column is named {pattern!r} in {source}. "
                    f"Columns: {_format_names(self.columns)}"
                )
            names += matches
        return list(dict.fromkeys(names))

    def read_chunks(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        """Yield the columns `names` in chunks of rows."""
        return map(self._convert_numbers, self._select_chunks(names))

    def read_columns(self, names: Sequence[str]) -> pd.DataFrame:
        """Return all rows of the columns `names`."""
        chunks = []
        byte_count = 0
        for chunk in self._select_chunks(names):
            chunks.append(chunk)
            byte_count += chunk.size * np.dtype(float).itemsize
            archives.check_byte_count(self.path, byte_count)
        if not chunks:
            raise ValueError(f"{self.path} has no rows.")
        return self._convert_numbers(pd.concat(chunks))

    def _inspect_sample(
        self, source: TextFile | Worksheet, decimal: str | None, has_header: bool
    ) -> None:
        """Decide the decimal mark and the first data line, independently of the chunk size."""
        sample = next(source.read_chunks(SAMPLE_ROWS), pd.DataFrame())
        if len(sample) < SAMPLE_ROWS:
            self._frame = sample
        sample = table_layout.drop_blank_rows(sample)
        self._units_line = 0
        if not has_header and source.layout.skipped_lines:
            self._notes.append(f"The table starts after line {source.layout.skipped_lines}.")
        elif has_header and (count := table_layout.count_unit_rows(sample)):
            self._units_line = sample.index[count - 1]
            self._notes += [f"Line {n} holds units, and was skipped." for n in sample.index[:count]]
            sample = sample.iloc[count:]
        default = "." if source.layout.separator == "," else None
        self.decimal = decimal or _detect_decimal_mark(sample.iloc[:, :SAMPLE_COLUMNS]) or default

    def _select_chunks(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        """Yield non-empty chunks of the data rows."""
        row_count = CHUNK_CELLS // max(len(self.columns), MIN_TEXT_WIDTH) + 1
        chunks: Iterable[pd.DataFrame]
        if (frame := self._frame) is not None:
            chunks = (frame.iloc[i : i + row_count] for i in range(0, len(frame), row_count))
        elif self._source is not None:
            chunks = self._source.read_chunks(row_count)
        else:
            chunks = _read_parquet_chunks(self.path)
        if self._source is not None:
            chunks = (table_layout.drop_blank_rows(c.loc[self._units_line + 1 :]) for c in chunks)
            chunks = table_layout.drop_footer(chunks, self._notes)
        indices = [self._indices[name] for name in names]
        for chunk in chunks:
            yield chunk.iloc[:, indices].set_axis(pd.Index(names, dtype=object), axis=1)

    def _convert_numbers(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Convert all plain numeric columns in one operation, which keeps wide tables fast."""
        if self._source is not None:
            candidates = frame.loc[:, [name in self.float_names for name in frame.columns.tolist()]]
            floats = _parse_plain_columns(candidates, self.decimal or "")
            frame = pd.concat([frame.drop(columns=floats.columns), floats], axis=1)[frame.columns]
        frame.attrs = self._attrs
        return frame


def _flatten_cells(frame: pd.DataFrame) -> pd.Series:
    return pd.Series(pa.array(frame.to_numpy(object).ravel("F"), pa.large_string()), dtype="string")


def _parse_plain_columns(frame: pd.DataFrame, decimal: str) -> pd.DataFrame:
    """Return the columns whose cells are all missing, or numbers without units and separators."""
    cells = _flatten_cells(frame)
    is_number = cells.str.fullmatch(parsing.get_number_pattern(decimal, allow_grouping=False))
    is_valid = is_number.to_numpy(bool, copy=True)
    is_valid[~is_valid] = parsing.is_missing(cells[~is_valid]).to_numpy(bool)
    digits = cells.where(is_number)
    digits = pa.array(digits.str.replace(",", ".") if decimal == "," else digits)
    numbers = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_plain = (
        (is_valid & ~(np.abs(numbers) >= MAX_EXACT_INTEGER))
        .reshape(frame.shape, order="F")
        .all(axis=0)
    )
    matrix = numbers.reshape(frame.shape, order="F")[:, is_plain]
    return pd.DataFrame(matrix, frame.index, frame.columns[is_plain])


def _detect_decimal_mark(sample: pd.DataFrame) -> str | None:
    """Return the mark on which all columns agree that parse with only one, or None."""
    cells = parsing.normalize_text(_flatten_cells(sample))
    is_word = ~cells.str.contains(r"\d")
    point, comma = (
        (is_word | cells.str.fullmatch(rf"[^\d.,]*{parsing.get_number_pattern(mark)}([^\d.,]\D*)?"))
        .to_numpy(bool)
        .reshape(sample.shape, order="F")
        .all(axis=0)
        for mark in ".,"
    )
    marks = "." * (point & ~comma).any().item() + "," * (comma & ~point).any().item()
    return marks if len(marks) == 1 else None


def _read_parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    """Yield chunks in which a named pandas index is a column and an unnamed one is dropped."""
    from pyarrow import parquet

    start = 0
    with parquet.ParquetFile(path) as file:
        indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        ranges = [index for index in indexes if isinstance(index, dict) and index["name"]]
        row_count = CHUNK_CELLS // max(len(file.schema.names), MIN_PARQUET_WIDTH) + 1
        for batch in file.iter_batches(row_count):
            frame = batch.to_pandas(ignore_metadata=True, types_mapper=_NULLABLE_DTYPES.get)
            frame.index += start
            start += len(frame)
            range_columns = {r["name"]: r["start"] + r["step"] * frame.index for r in ranges}
            yield frame.assign(**range_columns).filter(regex=r"^(?!__index_level_\d+__$)")


def _read_npz_frame(path: Path, patterns: Sequence[str]) -> pd.DataFrame:
    """Read the matching arrays. A matrix gives the columns `name[0]`, `name[1]` and so on."""
    arrays = {}
    with archives.open_npz(path) as file:
        names = list(file)
        for pattern in patterns:
            matches = _match_names(pattern, names) or _match_names(pattern.split("[")[0], names)
            if not matches:
                raise ValueError(f"No array is named {pattern!r}. Arrays: {_format_names(names)}")
            for name in (name for name in matches if name not in arrays):
                try:
                    arrays[name] = np.atleast_1d(file[name])
                except ValueError:  # A pickled array is an error only if it is requested by name.
                    if pattern != "*":
                        raise
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays differ in length: {lengths}")
    frames = [
        pd.DataFrame({name: array})
        if array.ndim == 1
        else pd.DataFrame(array.reshape(len(array), -1)).rename(columns=f"{name}[{{}}]".format)
        for name, array in arrays.items()
    ]
    return pd.concat(frames, axis=1)


def _normalize_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Return a regular expression for the non-empty normalized names that `pattern` matches."""
    escaped = _normalize_name(pattern).replace("[", "[[]")
    globs = (escaped, escaped + "[[]*]")  # "x" also matches "x[0]".
    return re.compile(f"(?=.)(?:{'|'.join(map(fnmatch.translate, globs))})")


def _match_names(pattern: str, names: list[str]) -> list[str]:
    """Return the exact match, or else the wildcard matches, ignoring case and whitespace."""
    if pattern in names:
        return [pattern]
    regex = _compile_pattern(pattern)
    return [name for name in names if regex.match(_normalize_name(name))]


def _format_names(names: Iterable[str], max_count: int = 30) -> str:
    return ", ".join(map(repr, itertools.islice(names, max_count)))
