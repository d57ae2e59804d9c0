"""One variable of an estimate, and the representations of it that a critic can use.

Each representation depends on this variable alone, so none can leak mutual information.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from mine_ib.data import duplicates
from mine_ib.mutual_info import encodings
from mine_ib.mutual_info.encodings import MAX_DENSE_WIDTH, compute_normal_scores, encode_indicators

if TYPE_CHECKING:
    import pandas as pd

MAX_CATEGORIES = 512
"""Each category becomes an indicator column, so this bounds the memory."""

MAX_ORDINAL_LEVELS = 16
"""A numeric column with at most this many distinct values is also encoded as categories."""

POINT_MASS_FRACTION = 0.1
"""A value in more than this fraction of the rows, such as a ReLU's zero, gets an indicator."""

MIN_FREQUENT_COUNT = 8
MAX_FREQUENT_VALUES = 256
"""One representation has indicators for this many values of `MIN_FREQUENT_COUNT` rows or more."""

MAX_NARROW_WIDTH = 64
"""Wider variables get no indicators for numeric values and no ICA, which would be too slow."""

LEADING_COMPONENTS = 80
MIN_LEADING_VARIANCE = 0.6
"""A wide variable is redundant, as images are, if `LEADING_COMPONENTS` explain this fraction."""

MIN_EIGENVALUE_RATIO = 3
"""A ratio of consecutive eigenvalues above this separates a few sources from noise."""

ROWS_PER_COMPONENT = 20
"""Whitening keeps one component for this many rows, so that regressions do not overfit."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """The columns of one random variable.

    Attributes:
        values: The original numbers, and category codes in order of first appearance.
        is_category: For each column, whether its values are unordered.
    """

    values: np.ndarray
    is_category: np.ndarray

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Variable:
        """Convert the table's non-constant columns."""
        is_category = np.array([dtype == "category" for dtype in table.dtypes])
        if is_category.any():
            values = np.column_stack([_encode_column(column) for _, column in table.items()])
        else:
            dtypes = map(_get_numpy_dtype, set(table.dtypes))
            values = table.to_numpy(np.result_type(np.uint8, *dtypes))
        return cls(values, is_category).select_columns((values != values[0]).any(axis=0))

    def select_columns(self, mask: np.ndarray) -> Variable:
        return self if mask.all() else Variable(self.values[:, mask], self.is_category[mask])

    def append_columns(self, values: np.ndarray, is_category: np.ndarray) -> Variable:
        return Variable(np.hstack([self.values, values]), np.r_[self.is_category, is_category])

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def numeric_values(self) -> np.ndarray:
        return self.select_columns(~self.is_category).values

    @functools.cached_property
    def symbols(self) -> np.ndarray:
        """One integer for each row. Equal rows have equal integers."""
        return duplicates.factorize_rows(self.values)

    @property
    def is_discrete(self) -> bool:
        """Whether more than half of the rows have a duplicate."""
        return 2 * np.sum(np.bincount(self.symbols) == 1) < len(self.values)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """Normal scores, followed by indicators of categories, ordinal levels and point masses."""
        parts = [compute_normal_scores(self.numeric_values)]
        for index in np.flatnonzero(self.is_category | (self.width <= MAX_NARROW_WIDTH)):
            column = self.values[:, index]
            levels, counts = np.unique(column, return_counts=True)
            if self.is_category[index] or 2 < len(levels) <= MAX_ORDINAL_LEVELS:
                parts.append(encode_indicators(column, levels))
            elif len(levels) > MAX_ORDINAL_LEVELS:
                parts.append(encode_indicators(column, levels[is_point_mass(counts)]))
        return np.hstack(parts)

    @property
    def is_wide(self) -> bool:
        return self.scores.shape[1] > 2 * MAX_NARROW_WIDTH and not self.is_category.all()

    @property
    def is_redundant(self) -> bool:
        """Whether the preferred rank representation is a wide variable's leading components."""
        return self.is_wide and len(self.rank_representations) > 1

    @functools.cached_property
    def rank_representations(self) -> list[np.ndarray]:
        """Encodings that are based on ranks, in order of preference."""
        if self.is_wide:
            return _reduce_dimension(self.scores)
        representations = [self.scores]
        numbers = self.numeric_values
        histograms = [np.unique(column, return_counts=True) for column in numbers.T]
        indices = np.flatnonzero([len(levels) > MAX_ORDINAL_LEVELS for levels, _ in histograms])
        if 2 <= len(indices) <= MAX_NARROW_WIDTH:
            sources = encodings.compute_independent_components(numbers[:, indices])
            if sources is not None:
                representations.append(self.scores.copy())
                representations[1][:, indices] = compute_normal_scores(sources)
        parts = [self.scores]
        for index in indices:
            levels, counts = histograms[index]
            frequent = np.argsort(-counts, kind="stable")[: MAX_FREQUENT_VALUES // len(indices)]
            frequent = frequent[counts[frequent] >= MIN_FREQUENT_COUNT]
            parts.append(encode_indicators(numbers[:, index], levels[frequent]))
        if sum(part.shape[1] for part in parts[1:]) > len(indices):
            representations.append(np.hstack(parts))
        return representations

    @functools.cached_property
    def linear_representations(self) -> list[np.ndarray]:
        """Principal components of the original numbers. Unlike ranks, they preserve sums.

        If the spectrum has a large gap, the components above it are a second representation.
        """
        if self.is_category.all():
            return [self.scores]
        numbers = encodings.standardize_columns(self.numeric_values)
        if numbers.shape[1] > MAX_DENSE_WIDTH:
            numbers = encodings.compute_principal_components(numbers)[0]
        variances, directions = np.linalg.eigh(numbers.T @ numbers / len(numbers))
        kept = np.flatnonzero(variances > 1e-10 * variances[-1])[::-1]
        components = (numbers @ directions[:, kept]).astype(np.float32)
        categories = self.values.T[self.is_category]
        indicators = [encode_indicators(column, np.unique(column)) for column in categories]
        representations = [np.hstack([components, *indicators])]
        ratios = (variances[kept[:-1]] / variances[kept[1:]])[: len(kept) // 2]
        if self.width == 1:
            representations.append(self.scores)
        elif ratios.max(initial=0) > MIN_EIGENVALUE_RATIO:
            representations.append(np.hstack([components[:, : ratios.argmax() + 1], *indicators]))
        return representations

    @functools.cached_property
    def whitened(self) -> tuple[np.ndarray, ...]:
        """The preferred linear and rank representations, whitened for use in regressions."""
        preferred = (self.linear_representations[0], self.rank_representations[0])
        max_components = len(self.values) // ROWS_PER_COMPONENT
        return tuple(encodings.whiten_columns(matrix, max_components) for matrix in preferred)


def is_continuous(counts: np.ndarray) -> bool:
    """Whether a column has many distinct values. `counts` holds the row count of each."""
    return len(counts) > max(counts.sum() ** 0.5, MAX_ORDINAL_LEVELS)


def is_point_mass(counts: np.ndarray) -> np.ndarray:
    return counts > POINT_MASS_FRACTION * counts.sum()


def _get_numpy_dtype(dtype: np.dtype) -> np.dtype:
    return getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))


def _encode_column(column: pd.Series) -> np.ndarray:
    if column.dtype != "category":
        return column.to_numpy(float)
    codes, categories = column.factorize()
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {column.name!r} has {len(categories)} categories, and the limit is "
            f"{MAX_CATEGORIES}. Merge the rare categories, or pass identifiers as `groups`."
        )
    return codes


def _reduce_dimension(scores: np.ndarray) -> list[np.ndarray]:
    """Representations of a wide variable. If it is redundant, its leading components come first."""
    # tanh bounds the scores, which limits the weight of pixels that are rarely nonzero.
    leading, fraction = encodings.compute_principal_components(np.tanh(scores), LEADING_COMPONENTS)
    if scores.shape[1] > MAX_DENSE_WIDTH:
        scores = encodings.compute_principal_components(scores)[0]
    return [scores] if fraction < MIN_LEADING_VARIANCE else [leading, scores]
