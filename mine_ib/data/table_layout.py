"""Detection of the rows of a text file or a worksheet that are not data."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mine_ib.data import parsing

MAX_HEADER_LINE = 100
"""The header is searched for in this many lines."""

COMMENT_PREFIXES = ("#", "%")

_BLANK_PATTERN = re.compile(r"[-=_`\s]*")
_NUMBER_START_PATTERN = re.compile(r"\W*\d")
_TOTAL_PATTERN = re.compile(r"\s*((grand )?totals?|sum)[\s:]*", re.IGNORECASE)

NumberedRows = list[tuple[int, list[str]]]
"""The fields of each row, with the number of the line on which the row ends."""

HeaderScorer = Callable[[list[str]], float]
"""Returns the fraction of the requested column names that a row contains."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The number of lines before the first data row, the column names and the separator."""

    skipped_lines: int
    names: list[str]
    separator: str


def detect_layout(
    path: Path,
    rows_by_separator: dict[str, NumberedRows],
    score_header: HeaderScorer,
    names: Sequence[str] | None,
) -> Layout:
    """Start the table at the first row that has the requested names and the table's width.

    Args:
        path: The file, for error messages.
        rows_by_separator: The first rows of the file, as split by each candidate separator.
        score_header: Scores the requested names in a row.
        names: The column names of a file without a header. If empty, they are "1", "2" and so on.
    """
    best = None
    for separator, index in _rank_rows(rows_by_separator, _count_fields if names is None else len):
        rows = rows_by_separator[separator]
        line, fields = rows[index]
        fields = [field.strip() for field in fields]
        if names is None:
            header = fields[1:] if separator == " " and fields[0] in COMMENT_PREFIXES else fields
            score = score_header(header)
            if best is None or score > best[0]:
                best = (score, Layout(line, header, separator), rows[index + 1 :])
            if score == 1:
                break
        elif len(names) in (0, len(fields)) and not fields[0].startswith(COMMENT_PREFIXES):
            skipped_lines = line if fields == list(names) else index and rows[index - 1][0]
            columns = list(names) or [str(number + 1) for number in range(len(fields))]
            return Layout(skipped_lines, columns, separator)
    if best is None:
        problem = f"row of {len(names)} fields, one for each name" if names else "header row"
        raise ValueError(f"{path} has no {problem}.")
    _, layout, body = best
    # R omits the header of its row names. With commas, unquoted decimals would look the same.
    widths = {_count_fields(fields) for _, fields in body}
    if layout.separator != "," and widths - {0} == {len(layout.names) + 1}:
        return dataclasses.replace(layout, names=["", *layout.names])
    is_numeric = _find_numbers(layout.names)
    # The default header of pandas is 0, 1, 2 and so on.
    is_range_index = [n for n in layout.names if n] == [*map(str, range(is_numeric.sum()))]
    is_like_data = bool(body) and np.array_equal(is_numeric, _find_numbers(body[0][1]))
    if is_numeric.any() and is_like_data and not is_range_index:
        raise ValueError(
            f"{path} seems to have no header: line {layout.skipped_lines} holds data "
            f"({', '.join(layout.names[:4])}…). Name the columns with --names, or number them "
            "from 1 with --no-header."
        )
    return layout


def _rank_rows(
    rows_by_separator: dict[str, NumberedRows], get_width: Callable[[list[str]], int]
) -> list[tuple[str, int]]:
    """List each non-blank row as `(separator, index)`, the likeliest start of the table first."""
    priorities = {}
    for separator, rows in rows_by_separator.items():
        widths = {index: get_width(row) for index, (_, row) in enumerate(rows) if any(row)}
        usual_width = statistics.mode(reversed([1, *widths.values()]))
        for index, width in widths.items():
            # A title is narrower than the table, unless it is split at spaces. "#" adds a field.
            is_table = 1 < usual_width <= width <= (usual_width + 1 if separator == " " else width)
            if width:
                priorities[separator, index] = (is_table, separator != " ", -index, width)
    return sorted(priorities, key=priorities.__getitem__, reverse=True)


def _count_fields(fields: list[str]) -> int:
    """Count the fields up to the last non-blank one."""
    return next((count for count in range(len(fields), 0, -1) if fields[count - 1].strip()), 0)


def _find_numbers(cells: Iterable[str]) -> np.ndarray:
    return np.array([bool(_NUMBER_START_PATTERN.match(cell)) for cell in cells], bool)


def drop_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows that contain only whitespace, horizontal rules or Markdown fences."""
    is_kept = [not all(map(_BLANK_PATTERN.fullmatch, row)) for row in frame.to_numpy()]
    return frame if all(is_kept) else frame[is_kept]


def count_unit_rows(frame: pd.DataFrame) -> int:
    """Count the first rows if they have words above numbers, and no value that recurs below."""
    cells = frame.head(MAX_HEADER_LINE).to_numpy()
    if len(cells) < 2:
        return 0
    expected_count = _find_numbers(cells[len(cells) // 2]).sum()
    count = next(i for i, row in enumerate(cells) if 2 * _find_numbers(row).sum() >= expected_count)
    has_units = False
    for row in cells[:count]:
        is_present = np.array([cell.strip().lower() not in parsing.MISSING_TOKENS for cell in row])
        if (cells[count:] == row)[:, is_present].any():
            return 0
        is_number = _find_numbers(row)
        has_units |= (is_present & ~is_number & _find_numbers(cells[count])).sum() > is_number.sum()
    return count if has_units else 0


def drop_footer(chunks: Iterable[pd.DataFrame], notes: list[str]) -> Iterator[pd.DataFrame]:
    """Yield `chunks` without the last rows that are totals or a remark, and add to `notes`."""
    footer = pd.DataFrame()
    labels: set[str] = set()  # "Total" is a category if it also occurs among the data.
    for chunk in chunks:
        chunk = pd.concat([footer, chunk]) if len(footer) else chunk
        end = 0
        pending: set[str] = set()
        for index, row in enumerate(chunk.to_numpy()):
            is_total = _TOTAL_PATTERN.fullmatch(row[0]) and row[0] not in labels
            if is_total or (len(row) > 2 and " " in row[0].strip() and not any(row[1:])):
                pending.add(row[0])
            else:
                end = index + 1
                labels |= pending
                pending.clear()
        footer = chunk.iloc[end:]
        if end:
            yield chunk.iloc[:end]
    notes += [
        f"Line {line} ({label!r:.30}) holds totals or a remark, and was skipped."
        for line, label in zip(footer.index, footer.to_numpy()[:, :1].flat, strict=True)
    ]
