"""A transform quantizer with one set of axes for each component of a mixture."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from mine_ib.compression import entropy_coder

STEP = math.sqrt(12)
"""Rounding at this step has unit error variance. It minimizes nats + squared error / 2."""

LARGE_MAGNITUDE = entropy_coder.DIRECT_COUNT // 2
"""Coefficients from this magnitude up are rounded to the nearest integer, and not shifted."""

MAX_MAGNITUDE = 2.0**30
"""Coefficients are clipped to fit an int32. The resulting error selects the escape."""

BLOCK_SIZE = 8192
"""The rows that are quantized at once, which bounds the memory."""


class Symbols(NamedTuple):
    """Each row's component, and its coefficients, of which the component's rank are in use."""

    components: np.ndarray
    coefficients: np.ndarray


class _Component(NamedTuple):
    """One component's slices of a `Quantizer`. `tables` indexes the flattened magnitude tables."""

    centroid: np.ndarray
    analysis: np.ndarray
    synthesis: np.ndarray
    tables: np.ndarray


class _MagnitudeTables(NamedTuple):
    """For each table and magnitude: its cost, and the fraction above which it is rounded up."""

    nats: np.ndarray
    thresholds: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Quantizer:
    """Maps a code to a component and to integer coefficients along that component's axes.

    It selects them by the least nats + `distortion_weight` / 2 · Σ (error / σ)². The component
    after the last one is the escape, whose coefficients are the bits of the float32 code.

    Attributes:
        offset: The mean code. The remaining fields apply to (code - `offset`) / `scale`.
        scale: The typical σ of each dimension.
        centroids: One row for each component.
        ranks: The number of axes of each component. Other directions cost no bits.
        analysis: The axes of all components as rows, which map a residual to its coefficients.
        synthesis: The rows that map coefficients back to a residual.
        table_indices: The row of `frequencies` and `shifts` for each axis.
        component_frequencies: The table of the components and the escape.
        frequencies: The tables of coefficient tokens. The escape uses the last one.
        shifts: For each table and magnitude, the mean of the coefficients minus that magnitude.
        distortion_weight: The Lagrange multiplier of the distortion.
        search_weight: The multiplier with which the nearest centroids are shortlisted.
        candidate_count: The length of that shortlist.
        max_error: A code whose error would have a larger norm takes the escape.
    """

    offset: np.ndarray
    scale: np.ndarray
    centroids: np.ndarray
    ranks: np.ndarray
    analysis: np.ndarray
    synthesis: np.ndarray
    table_indices: np.ndarray
    component_frequencies: np.ndarray
    frequencies: np.ndarray
    shifts: np.ndarray
    distortion_weight: float
    search_weight: float
    candidate_count: int
    max_error: float

    @property
    def latent_dim(self) -> int:
        return len(self.offset)

    @property
    def escape(self) -> int:
        return len(self.centroids)

    def split_axes(self, array: np.ndarray) -> list[np.ndarray]:
        """Split an array with one row for each axis into one array for each component."""
        return np.split(array, np.cumsum(self.ranks)[:-1])

    @functools.cached_property
    def _components(self) -> list[_Component]:
        arrays = (self.analysis, self.synthesis, self.table_indices * (LARGE_MAGNITUDE + 1))
        return list(map(_Component, self.centroids, *map(self.split_axes, arrays), strict=True))

    @functools.cached_property
    def _component_nats(self) -> np.ndarray:
        return np.log(entropy_coder.FREQUENCY_SUM / self.component_frequencies[:-1], dtype="f4")

    @functools.cached_property
    def _magnitude_tables(self) -> _MagnitudeTables:
        probabilities = self.frequencies / entropy_coder.FREQUENCY_SUM
        token_nats = np.log(np.diff(entropy_coder.TOKEN_STARTS) / probabilities)
        first_large = 2 * LARGE_MAGNITUDE - 1
        large_nats = np.average(token_nats[:, first_large:], 1, probabilities[:, first_large:])
        nats = np.column_stack([token_nats[:, :first_large:2], large_nats])
        # Two neighbouring magnitudes have equal cost at the threshold.
        gaps = 1 + np.diff(self.shifts)
        thresholds = self.shifts[:, :-1] + gaps / 2 + np.diff(nats) / (STEP**2 * gaps)
        thresholds = np.pad(thresholds[:, :-1], [(0, 0), (0, 2)], constant_values=0.5)
        return _MagnitudeTables(nats.astype("f4"), thresholds.astype("f4"))

    def normalize_codes(self, codes: np.ndarray) -> np.ndarray:
        return (codes - self.offset) / self.scale

    def quantize(self, codes: np.ndarray, stddev: np.ndarray | None = None) -> Symbols:
        """Quantize float32 rows. `stddev` is their σ, which defaults to `scale`."""
        symbols = Symbols(np.full(len(codes), self.escape), np.zeros(codes.shape, np.int32))
        with np.errstate(all="ignore"):  # A row that overflows takes the escape.
            points = self.normalize_codes(codes)
            weights = np.ones_like(points) if stddev is None else np.square(self.scale / stddev)
            for start in range(0, len(codes), BLOCK_SIZE):
                block = slice(start, start + BLOCK_SIZE)
                self._search_block(points[block], weights[block], *(a[block] for a in symbols))
        is_escaped = symbols.components == self.escape
        symbols.coefficients[is_escaped] = codes[is_escaped].view(np.int32)
        return symbols

    def _search_block(
        self, points: np.ndarray, weights: np.ndarray, components: np.ndarray, output: np.ndarray
    ) -> None:
        """Write each point's cheapest candidate into `components` and `output`."""
        distances = (
            weights @ np.square(self.centroids).T - (2 * weights * points) @ self.centroids.T
        )
        scores = self.search_weight / 2 * distances + self._component_nats
        candidate_count = min(self.candidate_count, self.escape)
        candidates = np.empty((len(points), candidate_count), np.int16)
        for column in candidates.T:  # A few passes of argmin are faster than argpartition.
            column[:] = scores.argmin(axis=1)
            scores[np.arange(len(points)), column] = np.inf

        nats, thresholds = self._magnitude_tables
        best_costs = np.full(len(points), np.inf, np.float32)
        for index, members in group_rows(candidates.ravel()):
            rows = members // candidate_count
            component = self._components[index]
            residuals = points.take(rows, axis=0) - component.centroid
            projections = residuals @ component.analysis.T
            absolute = np.fmin(np.abs(projections), MAX_MAGNITUDE)
            magnitudes = np.floor(absolute)
            magnitudes += absolute - magnitudes > thresholds.take(
                _index_tables(component, magnitudes)
            )
            coefficients = np.copysign(magnitudes, projections)
            entries = _index_tables(component, magnitudes)
            errors = np.square(residuals - self._synthesize(component, coefficients, entries))
            costs = self._component_nats[index] + _sum_rows(nats.take(entries))
            costs += self.distortion_weight / 2 * _sum_rows(errors * weights.take(rows, axis=0))
            is_best = (costs < best_costs[rows]) & (_sum_rows(errors) <= self.max_error**2)
            rows = rows[is_best]
            best_costs[rows] = costs[is_best]
            components[rows] = index
            output[rows] = 0
            output[rows, : len(component.tables)] = coefficients[is_best]

    def _synthesize(
        self, component: _Component, coefficients: np.ndarray, entries: np.ndarray
    ) -> np.ndarray:
        # The shift of a zero is zero, so its sign does not matter.
        values = np.copysign(np.abs(coefficients) + self.shifts.take(entries), coefficients)
        return values @ component.synthesis

    def dequantize(self, symbols: Symbols) -> np.ndarray:
        codes = np.empty(symbols.coefficients.shape, np.float32)
        for index, rows in group_rows(symbols.components):
            if index == self.escape:
                codes[rows] = symbols.coefficients[rows].view(np.float32)
                continue
            component = self._components[index]
            coefficients = symbols.coefficients[rows, : len(component.tables)].astype(np.float32)
            entries = _index_tables(component, np.abs(coefficients))
            points = component.centroid + self._synthesize(component, coefficients, entries)
            codes[rows] = self.offset + self.scale * points
        return codes


def _sum_rows(matrix: np.ndarray) -> np.ndarray:
    """For short rows, a product is several times faster than `sum`."""
    return matrix @ np.ones(matrix.shape[1], matrix.dtype)


def _index_tables(component: _Component, magnitudes: np.ndarray) -> np.ndarray:
    """The index of each magnitude in the flattened tables."""
    return component.tables + np.minimum(magnitudes, LARGE_MAGNITUDE).astype(np.int32)


def group_rows(labels: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct label, with the indices at which it occurs."""
    counts = np.bincount(labels)
    order = np.argsort(labels.astype(np.int16), kind="stable")  # 16 bits enable a radix sort.
    ends = np.cumsum(counts).tolist()
    return [
        (label, order[ends[label] - count : ends[label]])
        for label, count in enumerate(counts.tolist())
        if count
    ]
