"""Conversion of the user's arrays and frames to features, and to the variables of an estimate."""

import functools
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd

from mine_ib.data import dependence, schema, timestamps
from mine_ib.data.columns import CATEGORY, Column
from mine_ib.data.row_order import RowStructure
from mine_ib.mutual_info.binning import BinnedVariable
from mine_ib.mutual_info.variables import Variable

MIN_ROWS = 50
"""With fewer rows, a fold is too small to train and validate a critic."""


class Feature:
    """One or more parsed columns that form one variable.

    Attributes:
        table: Numeric and categorical columns, in which NaN is a missing value.
        is_identifier: Whether a text column identifies the rows.
    """

    def __init__(self, table: pd.DataFrame, is_identifier: bool = False) -> None:
        self.table = table
        self.is_identifier = is_identifier

    @classmethod
    def parse(cls, value: Any, name: str) -> Feature:
        frame = schema.to_frame(value, name)
        is_numeric = all(isinstance(d, np.dtype) and d.kind in "biuf" for d in set(frame.dtypes))
        if is_numeric and not np.isinf(frame.to_numpy(np.result_type(*set(frame.dtypes)))).any():
            return cls(frame)._drop_constant_columns()
        parts = []
        is_identifier = False
        for _, values in frame.items():
            column = Column.infer(values, schema.get_decimal_mark(frame, "."))
            schema.check_size(name, len(frame), column.width)
            parsed = column.parse_values(values)
            if column.kind == CATEGORY:
                is_identifier |= column.is_identifier(values)
                categories = pd.Categorical.from_codes(parsed.astype(int), column.levels)
                categories = categories.remove_categories([""] if "" in column.levels else [])
                parts.append(pd.DataFrame({column.name: categories}))
            else:
                parts.append(schema.to_frame(parsed, column.name))
        return cls(pd.concat(parts, axis=1), is_identifier)._drop_constant_columns()

    def _drop_constant_columns(self) -> Feature:
        """Reduce a table in which only one column varies to that column, which can be binned."""
        if self.table.shape[1] == 1:
            return self
        is_varying = (self.values != self.values[:1]).any(axis=0)
        if is_varying.sum() != 1:
            return self
        return Feature(self.table.loc[:, is_varying], self.is_identifier)

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: np.ndarray) -> Feature:
        return Feature(self.table.iloc[rows].reset_index(drop=True), self.is_identifier)

    @functools.cached_property
    def is_category(self) -> np.ndarray:
        return np.array([isinstance(dtype, pd.CategoricalDtype) for dtype in self.table.dtypes])

    @functools.cached_property
    def values(self) -> np.ndarray:
        """Numbers and category codes, or NaN. The codes do not depend on the row order."""
        if not self.is_category.any():
            return self.table.to_numpy(np.result_type(np.uint8, *set(self.table.dtypes)))
        columns = (
            column.cat.codes.where(column.notna()) if column.dtype == "category" else column
            for _, column in self.table.items()
        )
        return np.column_stack([column.to_numpy(float) for column in columns])

    @property
    def is_complete(self) -> np.ndarray:
        """For each row, whether it has no missing value."""
        return ~np.isnan(self.values).any(axis=1)

    @functools.cached_property
    def sequence(self) -> np.ndarray:
        """`values` without NaN. Categories are coded by first occurrence, so blocks ascend."""
        values = schema.impute_median(self.values)
        if self.is_category.any():
            values = values.copy()
            for index in np.flatnonzero(self.is_category):
                values[:, index] = pd.factorize(self.values[:, index], use_na_sentinel=False)[0]
        return values

    @functools.cached_property
    def _binned(self) -> BinnedVariable:
        return BinnedVariable(Variable(self.values, self.is_category))

    def to_binned(self, rows: np.ndarray) -> BinnedVariable:
        """The single column in the order `rows`. Its bins are computed once for all orders."""
        result = BinnedVariable(Variable(self.values[rows], self.is_category))
        result.bins = self._binned.bins._replace(ids=self._binned.bins.ids[rows])
        return result

    def to_variable(self, rows: np.ndarray) -> Variable:
        return Variable.from_table(_encode_missing(self.take(rows).table))


def check_sample_size(groups: dependence.SampleGroups) -> None:
    if len(groups.ids) < MIN_ROWS or groups.count < dependence.MIN_GROUPS:
        raise ValueError(
            f"The estimate needs at least {MIN_ROWS} rows and at least {dependence.MIN_GROUPS} "
            f"groups or distinct rows. Received: {len(groups.ids)} rows, {groups.count} groups"
        )


def check_equal_lengths(tables: Mapping[str, Sized]) -> None:
    if len({len(table) for table in tables.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(table)}" for name, table in tables.items())
        raise ValueError(f"The inputs must have the same number of rows. Received: {lengths}")


def analyze_rows(
    inputs: Mapping[str, Any], matrices: list[np.ndarray], groups: Any, is_kept: np.ndarray
) -> tuple[RowStructure, list[str]]:
    """Find the dependence between the rows of a table.

    Args:
        inputs: The user's arguments by name, which may have timestamps.
        matrices: Their parsed values, in the kept rows only.
        groups: The `groups` argument, for all rows.
        is_kept: For each row, whether it is used.

    Returns:
        The structure of the kept rows, and notes for the user.
    """
    if is_kept.sum() < MIN_ROWS:
        raise ValueError(
            f"The inputs have too few rows: the minimum is {MIN_ROWS}. Received: {is_kept.sum()}"
            + ("" if is_kept.all() else f", and {np.sum(~is_kept)} with missing values")
        )
    ids = dependence.encode_group_ids(groups, len(is_kept))
    notes = []
    candidates = [getattr(value, "index", None) for value in inputs.values()]
    indexes = [index for index in candidates if isinstance(index, pd.DatetimeIndex)]
    if not all(index.equals(indexes[0]) for index in indexes):
        notes.append(
            "The inputs have different timestamps, but their rows were paired by position. "
            'To pair them by time, first call x.align(y, join="inner", axis=0).'
        )
    found = (timestamps.find_timestamps(value)[0] for value in inputs.values())
    times = next((times for times in found if times is not None), None)
    time_order = None if times is None else np.argsort(times.asi8[is_kept], kind="stable")
    rows = RowStructure(matrices, None if ids is None else ids[is_kept], time_order)
    check_sample_size(rows.groups)
    return rows, [*rows.groups.notes, *notes]


def _encode_missing(table: pd.DataFrame) -> pd.DataFrame:
    """Encode missing values as an extra category, or as the median with an indicator column."""
    if not table.isna().any(axis=None):
        return table
    parts = []
    for _, values in table.items():
        if values.dtype == "category":
            parts.append(values.cat.codes.astype("category").rename(values.name))
        else:
            parts.append(pd.Series(schema.impute_median(values.to_numpy(float)), values.index))
            if values.hasnans:
                parts.append(values.isna().astype("category"))
    return pd.concat(parts, axis=1)
