"""Encoding `sensitive_features` as group indices, optionally within each class."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mine_ib.data import parsing
from mine_ib.data.columns import NUMBER, TIME, Column
from mine_ib.data.labels import to_class_indices
from mine_ib.data.schema import get_decimal_mark, to_frame

if TYPE_CHECKING:
    import pandas as pd

MAX_STRATA = 64
"""The maximum number of (class, group) combinations. It fixes the penalty's variable shapes."""

MAX_DISCRETE_VALUES = 20
"""A numeric or time column with more distinct values than this is continuous."""

RANGE_COUNT = 5
"""The number of quantile ranges of a continuous column. The required sample size grows with it."""


class Ranges(NamedTuple):
    """Ordered ranges of a continuous column. Range i ends at `edges[i]`, inclusive."""

    edges: list[float]
    names: list[str]


@dataclasses.dataclass(frozen=True)
class GroupSchema:
    """How training encoded the attribute, so that later samples are encoded identically.

    Attributes:
        names: The name of each group.
        columns: The names of the attribute's columns.
        ranges: For each column its `Ranges`, or None if it is discrete.
        class_count: With `given_label`, the number of classes in training.
    """

    names: tuple[str, ...]
    columns: tuple[str, ...] = ()
    ranges: tuple[Ranges | None, ...] = ()
    class_count: int | None = None

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> GroupSchema:
        ranges = tuple(item and Ranges(*item) for item in content["ranges"])
        names = tuple(content["names"])
        return cls(names, tuple(content["columns"]), ranges, content["class_count"])


class SensitiveGroups(NamedTuple):
    """Each sample's group index and class index. Without `given_label`, every class is 0."""

    indices: np.ndarray
    classes: np.ndarray
    schema: GroupSchema

    @property
    def group_count(self) -> int:
        return len(self.schema.names)

    @property
    def class_count(self) -> int:
        return self.schema.class_count or 1

    @property
    def strata(self) -> np.ndarray:
        return self.classes * self.group_count + self.indices

    def count_strata(self) -> np.ndarray:
        """The sample counts, with shape (classes, groups)."""
        counts = np.bincount(self.strata, minlength=self.class_count * self.group_count)
        return counts.reshape(self.class_count, self.group_count)

    def check_row_count(self, row_count: int) -> None:
        if len(self.indices) != row_count:
            raise ValueError(
                f"`sensitive_features` has {len(self.indices):,} rows, and x has {row_count:,}."
            )

    def take(self, index: np.ndarray) -> SensitiveGroups:
        return SensitiveGroups(self.indices[index], self.classes[index], self.schema)


def encode_groups(
    values: Any, labels: Any = None, schema: GroupSchema | None = None
) -> SensitiveGroups:
    """Encode `sensitive_features`. Several columns are crossed.

    Args:
        values: One or more columns with the attribute.
        labels: One class a row, if the groups are compared within each class.
        schema: The encoding of training. By default it is inferred from `values`.
    """
    if values is None:
        raise ValueError("`sensitive_features` is missing: give each row's group.")
    frame = to_frame(values, "sensitive_features")
    indices, inferred = _cross_columns(frame, schema)
    if schema is None:
        schema = inferred
    elif unseen := [name for name in inferred.names if name not in schema.names]:
        raise ValueError(
            f"The group {unseen[0]!r} was not seen in training, which had {list(schema.names)}."
        )
    else:
        indices = np.array([schema.names.index(name) for name in inferred.names])[indices]
    if len(schema.names) < 2:
        raise ValueError(
            f"Every row is in the group {schema.names[0]!r}, so there is nothing to hide."
        )
    classes, class_count = _encode_classes(labels, len(frame), schema.class_count)
    if (stratum_count := len(schema.names) * (class_count or 1)) > MAX_STRATA:
        raise ValueError(
            f"The limit is {MAX_STRATA} groups, counted once for each class with `given_label`. "
            f"Received: {stratum_count}. Pool rare groups."
        )
    return SensitiveGroups(indices, classes, dataclasses.replace(schema, class_count=class_count))


def _cross_columns(
    frame: pd.DataFrame, schema: GroupSchema | None
) -> tuple[np.ndarray, GroupSchema]:
    known_ranges = schema.ranges if schema and schema.ranges else [None] * frame.shape[1]
    if len(known_ranges) != frame.shape[1]:
        raise ValueError(
            f"`sensitive_features` had {len(known_ranges)} columns in training. "
            f"Received: {frame.shape[1]}"
        )
    codes, levels, all_ranges = [], [], []
    for (_, column), ranges in zip(frame.items(), known_ranges, strict=True):
        text = _format_values(column)
        numbers = None
        if ranges or (schema is None and text.nunique() > MAX_DISCRETE_VALUES):
            numbers = _parse_continuous(column, get_decimal_mark(frame, "."), required=bool(ranges))
        is_missing = (text == "").to_numpy() if numbers is None else np.isnan(numbers)
        if is_missing.any():
            raise ValueError(
                f"`sensitive_features` is missing in {frame.index.name or 'row'} "
                f"{frame.index[is_missing.argmax()]}. Give such rows a group, or leave them out."
            )
        if numbers is None:
            code, names = text.factorize(sort=True)
        else:
            ranges = ranges or _find_ranges(numbers, text)
            code = np.searchsorted(ranges.edges, numbers)
            names = ranges.names
        codes.append(code)
        # Quoting keeps ("a & b", "c") distinct from ("a", "b & c").
        levels.append([repr(n) if frame.shape[1] > 1 and "&" in n else n for n in names])
        all_ranges.append(ranges)
    combinations, indices = np.unique(np.column_stack(codes), axis=0, return_inverse=True)
    group_names = tuple(
        " & ".join(names[code] for names, code in zip(levels, combination, strict=True))
        for combination in combinations
    )
    columns = tuple(map(str, frame.columns))
    return indices.ravel(), GroupSchema(group_names, columns, tuple(all_ranges))


def _format_values(column: pd.Series) -> pd.Series:
    """The values as text, with "" for missing ones. The numbers 1 and 1.0 are one group."""
    text = parsing.normalize_text(column).fillna("")
    is_float = np.asarray(column.dropna()).dtype.kind == "f"
    return text.str.removesuffix(".0") if is_float else text


def _parse_continuous(column: pd.Series, decimal: str | None, required: bool) -> np.ndarray | None:
    parser = Column.infer(column, decimal)
    if parser.kind in (NUMBER, TIME):
        return parser.parse_values(column, decimal)
    if required:
        raise ValueError(f"The attribute {column.name!r} was continuous in training, and is not.")
    return None


def _find_ranges(numbers: np.ndarray, text: pd.Series) -> Ranges:
    """Quantile ranges. Tied quantiles are merged, so no range is empty."""
    distinct, first_indices = np.unique(numbers, return_index=True)
    quantiles = np.quantile(numbers, np.arange(1, RANGE_COUNT) / RANGE_COUNT, method="lower")
    positions = np.unique(np.minimum(np.searchsorted(distinct, quantiles), len(distinct) - 2))
    limits = text.iloc[first_indices[positions]].tolist()
    names = [f"{text.name} <= {limit}" for limit in limits] + [f"{text.name} > {limits[-1]}"]
    for index, limit in enumerate(limits[:-1], start=1):
        names[index] = f"{limit} < {names[index]}"
    return Ranges(distinct[positions].tolist(), names)


def _encode_classes(
    labels: Any, row_count: int, class_count: int | None
) -> tuple[np.ndarray, int | None]:
    if labels is None:
        return np.zeros(row_count, int), None
    if len(labels) != row_count:
        raise ValueError(
            f"The labels have {len(labels):,} rows, and `sensitive_features` has {row_count:,}."
        )
    classes = to_class_indices(labels)
    if class_count is None:
        distinct, classes = np.unique(classes, return_inverse=True)
        return classes, len(distinct)
    if not np.isin(classes, np.arange(class_count)).all():
        raise ValueError(f"The labels must be the classes of training, 0 to {class_count - 1}.")
    return classes.astype(int), class_count
