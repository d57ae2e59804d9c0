"""Fits a `Quantizer` of a given size, by an entropy-constrained Lloyd iteration."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mine_ib.compression import entropy_coder
from mine_ib.compression.quantizer import LARGE_MAGNITUDE, STEP, Quantizer, Symbols, group_rows

CANDIDATE_COUNT = 4
"""The nearest components that are tried for each code. Twelve save under 1% of the distortion."""

ROWS_PER_COMPONENT = 16
"""The fewest training rows for each initial component."""

MIN_MEMBERS = 3
"""A component with fewer rows is removed."""

POOLED_ROWS = 24
"""A component's covariance is shrunk towards the pooled one, which counts as this many rows."""

KMEANS_ROWS_PER_COMPONENT = 100
KMEANS_ITERATIONS = 10
"""The subsample and the length of the k-means run that initializes the components."""

ROUND_COUNT = 2
LLOYD_ITERATIONS = 2
"""Each round reassigns the rows this many times, and then adjusts the size."""

TABLE_STDDEVS = 2.0 ** np.arange(-2, 20, 0.25)
"""Axes whose coefficients have about the same standard deviation share a frequency table."""

PRIOR_ROWS = 20
"""The weight of a table's logistic prior, in observed coefficients."""

MIN_TOKEN_PROBABILITY = 1e-5
"""Added to the prior, which limits the cost of an unexpected coefficient."""

ERROR_MARGIN = 2.0
"""The escape applies beyond this multiple of the largest error on the fitted rows."""

LOG_WEIGHT_STEP = 2.0
LOG_WEIGHT_TOLERANCE = 0.03
"""The bracketing step and the tolerance of the search for log₂ of the distortion weight."""


class Rows(NamedTuple):
    """Codes of shape (rows, latent_dim), and their σ or None."""

    codes: np.ndarray
    stddev: np.ndarray | None


class SizeTarget(NamedTuple):
    """The size that the distortion weight is adjusted to.

    Attributes:
        measure_size: Returns the size of the validation samples under a quantizer.
        max_size: The largest acceptable size.
        log_weight_range: The limits of log₂ of the weight. The lower one overrides `max_size`.
    """

    measure_size: Callable[[Quantizer], float]
    max_size: float
    log_weight_range: tuple[float, float]


class _Cluster(NamedTuple):
    """A component before its rank and step are chosen. The axes have descending `variances`."""

    centroid: np.ndarray
    variances: np.ndarray
    analysis: np.ndarray
    synthesis: np.ndarray
    row_count: int


class QuantizerFitter:
    """Fits the components on `training`, and the tables and the size on `validation`.

    Coefficients of the rows that chose the axes are too well aligned with them, so tables from
    those rows would underestimate the size of new ones.

    Args:
        training: The rows that the components are fitted on.
        validation: Other rows.
        scale: The typical σ of each dimension.
        target: The size to reach.
        rng: The source of the initial centroids.
    """

    def __init__(
        self,
        training: Rows,
        validation: Rows,
        scale: np.ndarray,
        target: SizeTarget,
        rng: np.random.Generator,
    ) -> None:
        self.training = training
        self.validation = validation
        self.scale = scale.astype(np.float32)
        self.target = target
        self.rng = rng
        self.offset = training.codes.mean(axis=0, dtype=float).astype(np.float32)
        self.points = (training.codes - self.offset) / self.scale.astype(float)
        stddev = self.scale if training.stddev is None else training.stddev
        self.weights = np.broadcast_to(np.square(scale / stddev, dtype=float), self.points.shape)

    def fit_to_noise(self, component_count: int) -> Quantizer:
        """Minimize the error of the codes, relative to each code's σ."""
        # With uniform frequencies, reaching a small size at once would empty most components.
        single = self._fit_clusters(np.zeros(len(self.points), int))
        min_weight = weight = self._search_size(single, 1.0).distortion_weight
        clusters = self._fit_clusters(self._run_kmeans(component_count))
        for _ in range(ROUND_COUNT):
            for _ in range(LLOYD_ITERATIONS):
                symbols = self._build_quantizer(clusters, weight).quantize(*self.training)
                clusters = self._fit_clusters(symbols.components)
            quantizer = self._search_size(clusters, weight)
            weight = max(quantizer.distortion_weight, min_weight)
        return self._limit_error(quantizer)

    def fit_to_outputs(
        self, component_count: int, output_function: Callable[[np.ndarray], np.ndarray]
    ) -> Quantizer:
        """Minimize the squared error of `output_function`, which is linearized in each component.

        A code takes its nearest component, whose index has a fixed cost. The number of components
        is therefore halved for as long as that lowers the validation error.
        """
        outputs = output_function(self.training.codes)
        outputs = outputs / (math.sqrt(outputs.var(axis=0).sum()) or 1.0)
        expected = output_function(self.validation.codes)
        component_count = self._limit_count(component_count)
        best_error = math.inf
        while component_count:
            clusters = self._fit_clusters(self._run_kmeans(component_count), outputs)
            quantizer = self._search_size(clusters, 1.0, search_weight=1.0)
            error = math.inf
            if self.target.measure_size(quantizer) <= self.target.max_size:
                decoded = quantizer.dequantize(quantizer.quantize(*self.validation))
                error = np.square(output_function(decoded) - expected).sum()
            if error > best_error:
                break
            best, best_error = quantizer, error
            component_count //= 2
        return self._limit_error(best)

    def _limit_count(self, component_count: int) -> int:
        return max(min(component_count, len(self.points) // ROWS_PER_COMPONENT), 1)

    def _run_kmeans(self, component_count: int) -> np.ndarray:
        from scipy.cluster import vq  # SciPy is imported lazily, since its import is slow.

        count = self._limit_count(component_count)
        rows = self.rng.permutation(len(self.points))[: KMEANS_ROWS_PER_COMPONENT * count]
        subsample = self.points[rows]
        with warnings.catch_warnings(action="ignore"):  # An empty cluster is removed later.
            centroids, _ = vq.kmeans2(
                subsample, subsample[:count], KMEANS_ITERATIONS, minit="matrix"
            )
        return vq.vq(self.points, centroids)[0]

    def _fit_clusters(
        self, labels: np.ndarray, outputs: np.ndarray | None = None
    ) -> list[_Cluster]:
        """Find the principal axes of each group of rows, in the metric of its distortion."""
        groups = sorted((rows for _, rows in group_rows(labels)), key=len, reverse=True)
        groups = [rows for rows in groups if len(rows) >= MIN_MEMBERS] or groups[:1]
        centroids = [np.average(self.points[rows], 0, self.weights[rows]) for rows in groups]
        residuals = [self.points[r] - c for r, c in zip(groups, centroids, strict=True)]
        stacked = np.concatenate(residuals)
        pooled = stacked.T @ stacked / len(stacked)
        clusters = []
        for rows, centroid, residual in zip(groups, centroids, residuals, strict=True):
            scatter = residual.T @ residual
            if outputs is None:
                covariance = (scatter + POOLED_ROWS * pooled) / (len(rows) + POOLED_ROWS)
                metric = np.diag(np.sqrt(self.weights[rows].mean(axis=0)))
            else:
                covariance = (scatter + pooled) / (len(rows) + 1)
                metric = _fit_output_metric(residual, outputs[rows], pooled)
            clusters.append(_Cluster(centroid, *_find_axes(covariance, metric), len(rows)))
        return clusters

    def _search_size(
        self, clusters: list[_Cluster], initial_weight: float, search_weight: float | None = None
    ) -> Quantizer:
        """Return the quantizer of the highest distortion weight that meets the target."""
        from scipy.optimize import brentq

        best: tuple[tuple[bool, float], Quantizer] | None = None

        @functools.cache
        def compute_excess(log_weight: float) -> float:
            nonlocal best
            quantizer = self._build_quantizer(clusters, 2**log_weight, search_weight)
            excess = self.target.measure_size(quantizer) - self.target.max_size
            rank = (excess <= 0, log_weight if excess <= 0 else -log_weight)
            if best is None or rank > best[0]:
                best = rank, quantizer
            return excess

        low, high = self.target.log_weight_range
        current = min(max(math.log2(initial_weight), low), high)
        is_too_large = compute_excess(current) > 0
        step = -LOG_WEIGHT_STEP if is_too_large else LOG_WEIGHT_STEP
        while (following := min(max(current + step, low), high)) != current:
            if (compute_excess(following) > 0) != is_too_large:
                brentq(compute_excess, current, following, xtol=LOG_WEIGHT_TOLERANCE)
                break
            current = following
            step *= 1.5
        assert best is not None
        return best[1]

    def _build_quantizer(
        self, clusters: list[_Cluster], weight: float, search_weight: float | None = None
    ) -> Quantizer:
        """Keep the axes whose weighted variance exceeds the error of 1: reverse water-filling."""
        gain = math.sqrt(weight) / STEP
        ranks = [int(np.sum(weight * cluster.variances > 1)) for cluster in clusters]

        def stack_axes(name: str) -> np.ndarray:
            pairs = zip(clusters, ranks, strict=True)
            return np.concatenate([getattr(cluster, name)[:rank] for cluster, rank in pairs])

        stddevs = gain * np.sqrt(stack_axes("variances"))
        table_indices = np.searchsorted(TABLE_STDDEVS[1:], stddevs).astype(np.int32)
        counts = np.array([*(cluster.row_count for cluster in clusters), 0])
        quantizer = Quantizer(
            offset=self.offset,
            scale=self.scale,
            centroids=np.array([cluster.centroid for cluster in clusters], np.float32),
            ranks=np.array(ranks, np.int32),
            analysis=stack_axes("analysis") * gain,
            synthesis=stack_axes("synthesis") / gain,
            table_indices=table_indices,
            component_frequencies=entropy_coder.to_frequencies(counts),
            frequencies=entropy_coder.to_frequencies(_compute_prior_counts()),
            shifts=np.zeros((len(TABLE_STDDEVS) + 1, LARGE_MAGNITUDE + 1), np.float32),
            distortion_weight=weight,
            search_weight=search_weight or weight,
            candidate_count=CANDIDATE_COUNT if search_weight is None else 1,
            max_error=math.inf,
        )
        return _fit_tables(quantizer, self.validation.codes, quantizer.quantize(*self.validation))

    def _limit_error(self, quantizer: Quantizer) -> Quantizer:
        largest = math.sqrt(quantizer.latent_dim)  # The typical norm of the encoder's noise.
        for rows in (self.training, self.validation):
            errors = (quantizer.dequantize(quantizer.quantize(*rows)) - rows.codes) / self.scale
            largest = np.linalg.norm(errors.astype(float), axis=1).max(initial=largest)
        return dataclasses.replace(quantizer, max_error=ERROR_MARGIN * float(largest))


def _fit_output_metric(
    residuals: np.ndarray, outputs: np.ndarray, pooled: np.ndarray
) -> np.ndarray:
    """A square matrix that maps a code's error to a vector as long as its output's error.

    A ridge regression gives the linear part. The variance that it leaves is attributed to all
    directions alike, so that the output's error tends to zero as the size grows.
    """
    identity = np.eye(len(pooled))
    variance = np.trace(pooled) or 1.0
    outputs = outputs - outputs.mean(axis=0)
    gram = residuals.T @ residuals + variance / len(pooled) * identity
    coefficients = np.linalg.solve(gram, residuals.T @ outputs)
    unexplained = np.square(outputs - residuals @ coefficients).sum()
    gain = math.sqrt(unexplained / np.trace(gram))
    return np.linalg.qr(np.vstack([coefficients.T, gain * identity]), mode="r").T


def _find_axes(
    covariance: np.ndarray, metric: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The principal variances of `residual @ metric`, their axes, and the least-squares inverse."""
    variances, vectors = np.linalg.eigh(metric.T @ covariance @ metric)
    order = np.flatnonzero(variances > np.finfo("f4").eps ** 2 * max(variances[-1], 1.0))[::-1]
    analysis = (metric @ vectors[:, order]).T
    synthesis = analysis @ covariance / variances[order, None]
    return variances[order], analysis.astype(np.float32), synthesis.astype(np.float32)


@functools.cache
def _compute_prior_counts() -> np.ndarray:
    """The token counts of a logistic distribution for each table, and flat ones for the escape."""
    scales = TABLE_STDDEVS[:, None] * math.sqrt(3) / math.pi
    probabilities = np.diff(np.tanh(entropy_coder.TOKEN_STARTS / (4 * scales)))
    probabilities = np.vstack([probabilities, np.ones(entropy_coder.TOKEN_COUNT)])
    return PRIOR_ROWS * _symmetrize_counts(probabilities + MIN_TOKEN_PROBABILITY)


def _symmetrize_counts(counts: np.ndarray) -> np.ndarray:
    """Give the tokens of each small coefficient and of its negative their mean count."""
    negative, positive = (slice(start, 2 * LARGE_MAGNITUDE - 1, 2) for start in (1, 2))
    counts = counts.astype(float)
    counts[:, negative] = counts[:, positive] = (counts[:, negative] + counts[:, positive]) / 2
    return counts


def _fit_tables(quantizer: Quantizer, codes: np.ndarray, symbols: Symbols) -> Quantizer:
    """Return `quantizer` with the frequencies and the cell means of `codes`."""
    points = quantizer.normalize_codes(codes)
    axes = quantizer.split_axes(quantizer.analysis)
    table_indices = quantizer.split_axes(quantizer.table_indices)
    parts = [np.zeros((3, 0))]
    for index, rows in group_rows(symbols.components):
        if index != quantizer.escape:
            projections = (points[rows] - quantizer.centroids[index]) @ axes[index].T
            coefficients = symbols.coefficients[rows, : len(axes[index])]
            stacked = np.broadcast_arrays(table_indices[index], coefficients, projections)
            parts.append(np.reshape(stacked, (3, -1)))
    tables, coefficients, projections = np.hstack(parts)

    def count_entries(
        columns: np.ndarray, like: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        entries = (tables * like.shape[1] + columns).astype(int)
        return np.bincount(entries, weights, like.size).reshape(like.shape)

    tokens = entropy_coder.to_tokens(entropy_coder.to_zigzag(coefficients))
    counts = _symmetrize_counts(count_entries(tokens, quantizer.frequencies))
    magnitudes = np.minimum(np.abs(coefficients), LARGE_MAGNITUDE)
    shifts = count_entries(magnitudes, quantizer.shifts, np.abs(projections) - magnitudes)
    shifts = shifts / (count_entries(magnitudes, quantizer.shifts) + PRIOR_ROWS)
    shifts[:, [0, LARGE_MAGNITUDE]] = 0
    frequencies = entropy_coder.to_frequencies(counts + _compute_prior_counts())
    return dataclasses.replace(quantizer, frequencies=frequencies, shifts=shifts.astype("f4"))
