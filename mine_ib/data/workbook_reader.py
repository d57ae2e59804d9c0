"""The reader for Excel workbooks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mine_ib.data import archives, table_layout


class Worksheet:
    """The cells of one sheet as text. Other arguments are those of `detect_layout`.

    Args:
        sheet: The sheet's name. By default, the first visible one with the most requested names.
        decimal: The decimal mark with which numeric cells are converted to text.
    """

    def __init__(
        self,
        path: Path,
        score_header: table_layout.HeaderScorer,
        names: Sequence[str] | None,
        sheet: str | None,
        decimal: str,
    ) -> None:
        def format_cell(cell: Any) -> str:
            if isinstance(cell, float):  # An error cell, such as #DIV/0!, is NaN.
                return "" if pd.isna(cell) else str(cell).replace(".", decimal)
            return str(cell)

        def read_cells(name: str, row_count: int | None = None) -> pd.DataFrame:
            cells = book.parse(name, header=None, nrows=row_count, dtype=object, na_filter=False)
            cells.index = pd.RangeIndex(1, len(cells) + 1, name="line")
            return cells.map(format_cell).astype(object)

        def read_first_rows(name: str) -> table_layout.NumberedRows:
            cells = read_cells(name, table_layout.MAX_HEADER_LINE)
            return list(enumerate(cells.to_numpy().tolist(), start=1))

        with archives.validate_zip(path), pd.ExcelFile(path, engine="openpyxl") as book:
            states = {each.title: each.sheet_state for each in book.book.worksheets}
            if sheet is not None and sheet not in states:
                raise ValueError(f"{path} has no sheet {sheet!r}. Sheets: {list(states)}")
            titles = [sheet] if sheet else [name for name in states if states[name] == "visible"]
            rows = {title: read_first_rows(title) for title in titles}
            title = max(
                rows, key=lambda t: max((score_header(row) for _, row in rows[t]), default=-1)
            )
            self.layout = table_layout.detect_layout(path, {",": rows[title]}, score_header, names)
            self._cells = read_cells(title).iloc[self.layout.skipped_lines :]
        self.description = f"{path}, sheet {title!r}"

    def read_chunks(self, row_count: int) -> Iterator[pd.DataFrame]:
        """Yield frames of up to `row_count` rows of strings, indexed by row number."""
        for start in range(0, len(self._cells), row_count):
            yield self._cells.iloc[start : start + row_count, : len(self.layout.names)]
