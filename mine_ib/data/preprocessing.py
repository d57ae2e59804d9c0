"""The encoding of a table as network inputs: standardized, piecewise-linear and one-hot."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mine_ib.data.columns import CATEGORY, TEXT, TIME, VECTOR, Column
from mine_ib.data.input_checks import MIN_VARIATION
from mine_ib.data.schema import Schema

if TYPE_CHECKING:
    import pandas as pd

MIN_ROWS_PER_BIN = 60
"""Training rows per quantile bin of the piecewise-linear encoding, which limits overfitting."""

MAX_TOTAL_BINS = 1500
"""Limit on the bins of all numeric features together, which bounds the network's input width."""

MAX_LEVELS = 1000
"""Less frequent categories get no indicator, like those with fewer than two training rows."""

MAX_EXTRAPOLATION = 3.0
"""Numbers are clipped at this many standard deviations outside their training range."""

SECONDS_PER_DAY = 86_400.0

LINE, RAMP, INDICATOR = range(3)
"""The basis functions: identity, one clipped segment of a piecewise-linear encoding, one-hot."""


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """The encoding of one scalar feature. The field names are the keys of the stored JSON.

    A number is encoded as its z-score and its fractional index among `knots`, which the network
    expands to a piecewise-linear encoding. A category is encoded as its level index.

    Attributes:
        column: The index of the source column in `Schema.feature_columns`.
        levels: The number of categories that have an indicator. 0 for a number.
        knots: The bin edges of a number. Empty for a category.
        center: The mean of a number.
        scale: The standard deviation of a number, or 0 if it is constant.
        has_missing: Whether a number has a missing-value indicator.
    """

    column: int
    levels: int = 0
    knots: tuple[float, ...] = ()
    center: float = 0.0
    scale: float = 1.0
    has_missing: bool = False

    @classmethod
    def from_numbers(
        cls, column: int, values: np.ndarray, bin_count: int, scale: float
    ) -> FeatureSpec:
        """Fit the encoding of a number.

        Args:
            column: The index of the source column.
            values: The training values, with NaN for missing ones.
            bin_count: The number of quantile bins of the values, and of the distinct values.
            scale: The divisor of the z-score, or 0 for the standard deviation of `values`.
        """
        is_missing = np.isnan(values)
        present = np.zeros(1) if is_missing.all() else np.sort(values[~is_missing])
        quantiles = np.linspace(0, 1, bin_count + 1)
        samples = (present, np.unique(present))
        knots = [a[np.round(quantiles * (len(a) - 1)).astype(int)] for a in samples]
        magnitude = np.abs(present).max() or 1.0  # Dividing by it prevents overflow.
        scale = scale or magnitude * float(np.std(present / magnitude))
        return cls(
            column,
            knots=tuple(np.unique(knots).tolist()),
            center=magnitude * float(np.mean(present / magnitude)),
            scale=scale if scale > max(1e-13 * magnitude, MIN_VARIATION) else 0.0,
            has_missing=bool(is_missing.any()),
        )

    def encode_values(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the `width` matrix columns that encode the parsed `values`."""
        if not self.knots:
            yield np.nan_to_num(values, nan=-1.0)
            return
        is_missing = np.isnan(values)
        margin = MAX_EXTRAPOLATION * self.scale
        imputed = np.where(is_missing, self.center, values)
        clipped = np.clip(imputed, self.knots[0] - margin, self.knots[-1] + margin)
        yield (clipped - self.center) / (self.scale or np.inf)
        if self.bin_count:
            yield np.interp(clipped, self.knots, np.arange(len(self.knots)))
        if self.has_missing:
            yield is_missing

    def iterate_basis(self) -> Iterator[tuple[int, int, int]]:
        """Yield `(matrix column, basis function, offset)` for each expanded network input."""
        yield from ((0, INDICATOR, level) for level in range(self.levels))
        if self.knots:
            yield 0, LINE, 0
        yield from ((1, RAMP, knot) for knot in range(self.bin_count))
        if self.has_missing:
            yield self.width - 1, INDICATOR, 1

    @property
    def bin_count(self) -> int:
        return len(self.knots) - 1 if len(self.knots) > 2 and self.scale else 0

    @property
    def width(self) -> int:
        return 1 + bool(self.bin_count) + self.has_missing


@dataclasses.dataclass(frozen=True)
class TabularPreprocessor:
    """Converts a DataFrame to a float32 matrix when it is called.

    Attributes:
        schema: The column types.
        slots: The encoding of each scalar feature. A time, vector or text column has several.
    """

    schema: Schema
    slots: tuple[FeatureSpec, ...]

    @classmethod
    def fit(cls, schema: Schema, frame: pd.DataFrame, max_bins: int = 128) -> TabularPreprocessor:
        """Fit the encodings to `frame`, with at most `max_bins` quantile bins for a number."""
        numeric_count = sum(
            column.width for column in schema.feature_columns if column.kind not in (CATEGORY, TEXT)
        )
        max_bins = min(max_bins, MAX_TOTAL_BINS // (2 * numeric_count or 1))
        bin_count = max(min(max_bins, len(frame) // MIN_ROWS_PER_BIN), 1)
        specs = []
        for index, (column, values) in enumerate(schema.parse_columns(frame)):
            if column.kind == CATEGORY:
                repeated_count = int(np.sum(np.bincount(values[values >= 0].astype(int)) > 1))
                specs.append(FeatureSpec(index, levels=min(repeated_count, MAX_LEVELS)))
                continue
            if column.kind == TEXT:  # Each word is a category with the levels absent and present.
                specs += [FeatureSpec(index, levels=1)] * column.width
                continue
            # The components of a vector use one scale, which preserves their relative variances.
            scale = np.sqrt(np.nanmean(np.nanvar(values, axis=0))) if column.kind == VECTOR else 0
            for feature in _extract_features(column, values):
                specs.append(FeatureSpec.from_numbers(index, feature, bin_count, float(scale)))
        return cls(schema, tuple(specs))

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        return self.transform(frame)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        return self.encode_columns(self.schema.parse_columns(frame), len(frame))

    def encode_columns(
        self, columns: Iterable[tuple[Column, np.ndarray]], row_count: int
    ) -> np.ndarray:
        """Encode the result of `Schema.parse_columns`."""
        width = sum(spec.width for spec in self.slots)  # A subclass's `width` may add columns.
        matrix = np.empty((row_count, width), np.float32, order="F")
        outputs = iter(matrix.T)
        features = (part for pair in columns for part in _extract_features(*pair))
        for spec, values in zip(self.slots, features, strict=True):
            for encoded in spec.encode_values(values):
                next(outputs)[:] = encoded
        return np.ascontiguousarray(matrix)

    @property
    def width(self) -> int:
        return sum(spec.width for spec in self.slots)

    def build_basis_table(self) -> np.ndarray:
        """Return `(matrix column, basis function, offset, index in slots)` for each input."""
        starts = np.cumsum([0] + [spec.width for spec in self.slots])
        rows = [
            (starts[index] + column, basis, offset, index)
            for index, spec in enumerate(self.slots)
            for column, basis, offset in spec.iterate_basis()
        ]
        return np.array(rows, int).reshape(-1, 4)

    def to_dict(self) -> dict[str, Any]:
        return {"columns": self.schema.to_list(), "slots": [vars(spec) for spec in self.slots]}

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> TabularPreprocessor:
        specs = (FeatureSpec(**{**spec, "knots": tuple(spec["knots"])}) for spec in config["slots"])
        return cls(Schema.from_list(config["columns"]), tuple(specs))


def _extract_features(column: Column, values: np.ndarray) -> list[np.ndarray]:
    """Split a column into scalars. A time adds its time of day, weekday and day of the year."""
    if column.kind == TIME:
        days = np.floor(values / SECONDS_PER_DAY)
        weekdays = (days + 3) % 7  # 1970-01-01 was a Thursday.
        return [values, values % SECONDS_PER_DAY, weekdays, np.floor(days % 365.2425)]
    return list(values.reshape(len(values), column.width).T)
