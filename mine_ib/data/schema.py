"""The column types of a table, shared by training, prediction and estimation."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mine_ib.data import dependence
from mine_ib.data.columns import (
    CATEGORY,
    IDENTIFIER,
    KINDS,
    LOW_CARDINALITY,
    NUMBER,
    TEXT,
    TIME,
    Column,
)
from mine_ib.data.formats import describe_first_match
from mine_ib.utils.tensors import to_array

if TYPE_CHECKING:
    import pandas as pd

MAX_VALUES = 10**9
"""Limit on the cells of a table, which take 8 GB as float64."""

MAX_COLUMNS = 200_000

MAX_PRINTED_COLUMNS = 12
"""`str(schema)` lists at most this many columns of each kind."""

MAX_UNPARSED_VALUES = 100_000
"""A format that differs from the training format is detected from this many distinct values."""


def is_dataframe(value: Any) -> bool:
    """Return whether `value` is a table with named columns, as of pandas, Polars or pyarrow."""
    from narwhals.dependencies import is_into_dataframe

    return is_into_dataframe(value)


def deduplicate_names(names: Iterable[Any]) -> list[Any]:
    """Rename the repeats of a name as pandas's readers do: "a", "a.1", "a.2"."""
    names = list(names)
    reserved = set(map(str, names))
    counts: dict[str, int] = {}
    for index, name in enumerate(map(str, names)):
        if name not in counts:
            counts[name] = 0
        elif name:
            while str(names[index]) in reserved:
                counts[name] += 1
                names[index] = f"{name}.{counts[name]}"
            reserved.add(names[index])
    return names


def to_frame(value: Any, name: str = "x") -> pd.DataFrame:
    """Convert rows to a DataFrame. Array columns are named `name[0]`, `name[1]` and so on."""
    import narwhals
    import pandas as pd

    if not isinstance(value, pd.DataFrame | pd.Series):
        wrapped = narwhals.from_native(value, pass_through=True, eager_only=True, allow_series=True)
        if isinstance(wrapped, narwhals.DataFrame | narwhals.Series):
            value = wrapped.to_pandas()
    if hasattr(value, "toarray"):  # Check the size of a sparse matrix before densifying it.
        check_size(name, value.shape[0], value.shape[-1])
        value = value.toarray()
    if isinstance(value, pd.Series | pd.Categorical):
        value = pd.Series(value, name=getattr(value, "name", None) or name).to_frame()
    if not isinstance(value, pd.DataFrame | dict):
        try:
            array = to_array(value)
        except ValueError as error:
            raise ValueError(f"The rows of `{name}` must all have one shape.") from error
        if not array.ndim or not array.size:
            raise ValueError(f"`{name}` must hold rows of values. Received: shape={array.shape}")
        check_size(name, len(array), array.size // len(array))
        value = pd.DataFrame(array.reshape(len(array), -1), copy=False)
        value.columns = [name] if value.shape[1] == 1 else [f"{name}[{i}]" for i in value]
    frame = pd.DataFrame(value)
    frame.attrs = getattr(value, "attrs", {})
    check_size(name, *frame.shape)
    if frame.columns.has_duplicates:
        frame.columns = deduplicate_names(frame.columns)
    return frame if frame.index.name == "line" else frame.reset_index(drop=True)


def check_size(name: str, row_count: int, column_count: int) -> None:
    if not 0 < column_count <= MAX_COLUMNS or row_count * column_count > MAX_VALUES:
        raise ValueError(
            f"`{name}` may have 1 to {MAX_COLUMNS:,} columns and {MAX_VALUES:,} values. "
            f"Received: {row_count:,} rows of {column_count:,}"
        )


def get_decimal_mark(frame: pd.DataFrame, default: str | None) -> str | None:
    """Return the decimal mark that `TableReader` attached to `frame`. None means ambiguous."""
    return frame.attrs.get("decimal", default)


@dataclasses.dataclass(frozen=True)
class Schema:
    """The columns of a table. It prints as one line for each kind."""

    columns: tuple[Column, ...]

    @classmethod
    def infer(cls, frame: pd.DataFrame, kinds: Mapping[Any, str] | None = None) -> Schema:
        """Infer the kind of each column of `frame` that `kinds` does not declare by name."""
        kinds = {str(name): kind for name, kind in (kinds or {}).items()}
        names = frame.columns.map(str)
        if names.has_duplicates:
            raise ValueError(f"Two columns are named {names[names.duplicated()][0]!r}. Rename one.")
        if unknown := [name for name in kinds if name not in names]:
            raise ValueError(f"`kinds` names the column {unknown[0]!r}, which the table lacks.")
        columns = _infer_columns(frame, kinds)
        check_size("x", len(frame), sum(column.width for column in columns))
        schema = cls(columns)
        if not schema.feature_columns:
            raise ValueError(f"Every column is an identifier, so no feature remains:\n{schema}")
        return schema

    @classmethod
    def from_list(cls, columns: list[dict[str, Any]]) -> Schema:
        return cls(tuple(map(Column.from_dict, columns)))

    def to_list(self) -> list[dict[str, Any]]:
        return [column.to_dict() for column in self.columns]

    @property
    def feature_columns(self) -> list[Column]:
        """The feature columns, which are all columns except identifiers."""
        return [column for column in self.columns if column.kind != IDENTIFIER]

    @property
    def identifier_names(self) -> list[str]:
        return [column.name for column in self.columns if column.kind == IDENTIFIER]

    def restrict_levels(self, frame: pd.DataFrame) -> Schema:
        """Return a copy with only the levels and words that occur in `frame`."""
        frame = frame.rename(columns=str)
        columns = (
            Column.infer(frame[column.name], kind=column.kind)
            if column.kind in (CATEGORY, TEXT)
            else column
            for column in self.columns
        )
        return Schema(tuple(columns))

    def to_matrix(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the parsed feature columns as one matrix, with median imputation."""
        return np.column_stack([impute_median(values) for _, values in self.parse_columns(frame)])

    def _match_columns(self, frame: pd.DataFrame) -> Iterator[tuple[Column, int]]:
        """Yield each feature column with the index of its name in `frame.columns`."""
        indices = {str(name): index for index, name in enumerate(frame.columns.tolist())}
        for column in self.feature_columns:
            if column.name not in indices:
                raise ValueError(f"The rows lack the column {column.name!r}, which the model uses.")
            yield column, indices[column.name]

    def parse_columns(self, frame: pd.DataFrame) -> Iterator[tuple[Column, np.ndarray]]:
        """Yield each feature column with its parsed values, looked up in `frame` by name."""
        floats = _get_float_columns(frame)
        for column, index in self._match_columns(frame):
            if index in floats and column.kind == NUMBER and not column.requires_unit:
                yield column, floats[index]
            else:
                yield (
                    column,
                    column.parse_values(frame.iloc[:, index], get_decimal_mark(frame, None)),
                )

    def detect_formats(self, chunks: Iterable[pd.DataFrame]) -> dict[str, str]:
        """Map each column that the expected format cannot parse to its format in all `chunks`.

        Store the result in each chunk's `attrs["column_formats"]` before it is parsed.
        """
        import pandas as pd

        unparsed: dict[Column, pd.Series] = {}
        for chunk in chunks:
            floats = _get_float_columns(chunk)
            for column, index in self._match_columns(chunk):
                if column.kind in (NUMBER, TIME) and index not in floats:
                    text = column.find_unparsed(chunk.iloc[:, index], get_decimal_mark(chunk, None))
                    text = pd.concat([unparsed.get(column), text])
                    unparsed[column] = text.drop_duplicates().head(MAX_UNPARSED_VALUES)
        detected = {column.name: column.detect_format(text) for column, text in unparsed.items()}
        return {name: written for name, written in detected.items() if written}

    def find_unknown_categories(self, frame: pd.DataFrame) -> dict[str, str]:
        """Map each column that has an unknown category to a description of its first such row."""
        return {
            column.name: describe_first_match(frame.iloc[:, index], is_unknown)
            for column, index in self._match_columns(frame)
            if column.kind == CATEGORY
            and (is_unknown := np.isnan(column.parse_values(frame.iloc[:, index]))).any()
        }

    def __str__(self) -> str:
        lines = []
        for kind in KINDS:
            if names := [str(column) for column in self.columns if column.kind == kind]:
                omitted_count = len(names) - MAX_PRINTED_COLUMNS
                suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
                title = "identifier, left out" if kind == IDENTIFIER else kind
                lines.append(f"{title}: {', '.join(names[:MAX_PRINTED_COLUMNS])}{suffix}")
        caveats = [caveat for column in self.columns for caveat in column.list_caveats()]
        if len(caveats) > MAX_PRINTED_COLUMNS:
            omitted_count = len(caveats) - MAX_PRINTED_COLUMNS
            caveats[MAX_PRINTED_COLUMNS:] = [f"{omitted_count:,} more columns have such values."]
        return "\n".join(lines + caveats)


def describe_columns(frame: pd.DataFrame) -> str:
    """List the columns of `frame` by kind, for estimators that treat free text as identifiers."""
    columns = []
    for _, values in frame.items():
        column = Column.infer(values, get_decimal_mark(frame, "."))
        is_identifier = column.kind == CATEGORY and column.is_identifier(values)
        columns.append(Column(column.name, IDENTIFIER) if is_identifier else column)
    return str(Schema(tuple(columns))).replace("identifier, left out:", "identifier:")


def _infer_columns(frame: pd.DataFrame, kinds: Mapping[str, str]) -> tuple[Column, ...]:
    """Infer each column of `frame`, including which undeclared ones are text or identifiers."""
    floats = _get_float_columns(frame)
    columns = []
    for index, name in enumerate(map(str, frame.columns.tolist())):
        kind = kinds.get(name)
        if index in floats and kind in (None, NUMBER):
            column = Column(name, NUMBER, written=get_decimal_mark(frame, None) or "")
            numbers = floats[index]
            is_identifier = (
                len(numbers) > LOW_CARDINALITY
                and column.is_row_number(numbers)
                and len(np.unique(numbers)) == len(numbers)
            )
        else:
            values = frame.iloc[:, index]
            column = Column.infer(values, get_decimal_mark(frame, "."), kind)
            if kind is None and values.dtype != "category" and column.is_text(values):
                text_column = Column.infer(values, kind=TEXT)
                column = text_column if text_column.kind == TEXT else column
            is_identifier = kind is None and column.is_identifier(values)
        is_only_number = frame.shape[1] == 1 and column.kind == NUMBER
        is_dropped = is_identifier and kind is None and not is_only_number
        columns.append(Column(name, IDENTIFIER) if is_dropped else column)
    return tuple(columns)


def _get_float_columns(frame: pd.DataFrame) -> dict[int, np.ndarray]:
    """Map the index of each float64 column without infinities to its values.

    Creating a Series for each column would dominate the time to read a wide table.
    """
    indices = np.flatnonzero([dtype == np.float64 for dtype in frame.dtypes])
    matrix = frame.iloc[:, indices].to_numpy(float).T
    is_finite = ~np.isinf(matrix).any(axis=1)
    return {int(i): row for i, row, keep in zip(indices, matrix, is_finite, strict=True) if keep}


def impute_median(values: np.ndarray) -> np.ndarray:
    """Replace NaN with the median of `values`, or with 0 if all of them are NaN."""
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values
    return np.where(is_missing, 0.0 if is_missing.all() else np.nanmedian(values), values)


def find_table_groups(
    schema: Schema, frame: pd.DataFrame, y: Any, groups: Any
) -> dependence.SampleGroups:
    """Find the groups of dependent rows of `frame` from its feature columns."""
    labels = None if y is None else np.asarray(y)
    return dependence.find_sample_groups([schema.to_matrix(frame)], groups, labels=labels)
