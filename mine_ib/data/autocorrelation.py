"""Detection of serial dependence between rows, and estimation of its autocorrelation time."""

import math
from collections.abc import Sequence

import numpy as np

from mine_ib.data.duplicates import factorize_rows

MIN_CORRELATION = 0.05
"""A smaller autocorrelation leaks a negligible amount of information across a split."""

MAX_SEGMENTS = 25
"""Rows that are independent within this many segments are sorted data, not a time series."""

LAG_WINDOWS = (1, 16)
"""Numbers of preceding rows averaged as the predictor. The long window detects a noisy drift."""

HETEROSCEDASTIC_TOLERANCE = 1.5
"""The robust standard error is noisy, so it applies only beyond this multiple of the usual one."""

SIGNIFICANCE_FACTOR = 2000
"""Sets the critical z-score, which the maximum over columns exceeds in about 1 of 10,000 tables."""

CHANGE_POINT_P_VALUE = 1e-6
"""Significance level of a mean shift. It is small because every row is tested."""

MIN_WINDOW = 5
"""Minimum number of rows on each side of a candidate change point."""

DRIFT_TOLERANCE = 1.5
"""Multiple of the critical z-score above which shifts between change points indicate a drift."""

MAX_LAG_DIVISOR = 8
"""Autocovariances beyond lag `row_count / MAX_LAG_DIVISOR` are too noisy to sum."""


def is_sorted(matrix: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are monotonic and not constant."""
    return (matrix[1:] > matrix[:-1]).any(axis=0) != (matrix[1:] < matrix[:-1]).any(axis=0)


def estimate_autocorrelation_time(
    variables: Sequence[np.ndarray], sort_keys: np.ndarray, max_classes: float = math.inf
) -> float | None:
    """Estimate how many consecutive rows are equivalent to one independent sample.

    Args:
        variables: Matrices with the same rows.
        sort_keys: The sorted columns, which may explain the row order.
        max_classes: The most levels of an unobserved sort key. More count as dependent clusters.

    Returns:
        The shortest autocorrelation time among `variables`. None if any of them has no
        autocorrelation given the sort keys or given another variable's classes, since the pairs of
        rows are then exchangeable.
    """
    if len(sort_keys) < 2 * MAX_SEGMENTS:
        return None
    times = []
    for index, variable in enumerate(variables):
        series = _compute_rank_features(variable[:, ~_is_sorted_within_ties(variable, sort_keys)])
        if not _is_autocorrelated(series).any():
            return None
        boundaries = np.unique(_find_segment_boundaries(series, sort_keys, max_classes))
        partitions = [np.searchsorted(boundaries, np.arange(len(series)), "right")]
        partitions += [find_strata(other) for i, other in enumerate(variables) if i != index]
        masks = [_is_autocorrelated(subtract_means(series, ids).round(6)) for ids in partitions]
        if not all(mask.any() for mask in masks):
            return None
        times.append(max(map(_compute_bartlett_factor, series.T[masks[0]])))
    return min(times)


def has_autocorrelation(variable: np.ndarray) -> bool:
    """Whether rows resemble the preceding rows, for any reason, including a sort."""
    return bool(_is_autocorrelated(_compute_rank_features(variable)).any())


def find_strata(matrix: np.ndarray) -> np.ndarray:
    """Return each row's joint level of the columns that hold classes in contiguous blocks.

    Such a column is sorted and mostly tied, or has at most `MAX_SEGMENTS` runs of equal values.
    """
    run_counts = 1 + np.count_nonzero(matrix[1:] != matrix[:-1], axis=0)
    is_class = (run_counts <= MAX_SEGMENTS) | (is_sorted(matrix) & (2 * run_counts < len(matrix)))
    return factorize_rows(matrix[:, is_class])


def subtract_means(matrix: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Subtract from each row the mean of the rows that have the same id."""
    sums = np.column_stack([np.bincount(ids, column) for column in matrix.T])
    return matrix - sums[ids] / np.bincount(ids)[ids, None]


def _is_sorted_within_ties(variable: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are sorted among rows with equal `sort_keys`."""
    is_tied = (sort_keys[1:] == sort_keys[:-1]).all(axis=1)
    if is_tied.mean() < 0.5:
        return is_sorted(variable)
    previous = variable[:-1][is_tied]
    current = variable[1:][is_tied]
    return (current >= previous).all(axis=0) | (current <= previous).all(axis=0)


def _compute_rank_features(variable: np.ndarray) -> np.ndarray:
    """Return centred ranks, and their absolute values, which reveal volatility clustering."""
    ranks = np.empty(variable.shape, np.float32, order="F")
    for output, column in zip(ranks.T, variable.T, strict=True):
        # These are mid-ranks. `DataFrame.rank` takes three times as long.
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        output[:] = ((np.cumsum(counts) - counts / 2) / len(variable) - 0.5)[inverse]
    features = np.hstack([ranks, np.abs(ranks)])
    features = features[:, np.ptp(features, axis=0) > 1e-6]
    return features - features.mean(axis=0)


def _is_autocorrelated(series: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that correlate with the mean of their preceding rows."""
    sum_of_squares = np.square(series).sum(axis=0, dtype=float)
    cumulative = np.cumsum(series, axis=0, dtype=float)
    mask = np.zeros(series.shape[1], bool)
    for window in LAG_WINDOWS:
        lagged = (cumulative[window:-1] - cumulative[: -window - 1]) / window
        products = series[window + 1 :] * lagged
        # The robust standard error is the larger one if a rare value occurs in adjacent rows.
        standard_error = np.maximum(
            np.sqrt(sum_of_squares / len(series)) * np.linalg.norm(lagged, axis=0),
            np.linalg.norm(products, axis=0) / HETEROSCEDASTIC_TOLERANCE,
        )
        threshold = _compute_critical_z(series.shape[1]) * standard_error
        mask |= products.sum(axis=0) > np.maximum(threshold, MIN_CORRELATION * sum_of_squares)
    return mask


def _compute_critical_z(column_count: int) -> float:
    return math.sqrt(2 * math.log(SIGNIFICANCE_FACTOR * max(column_count, 1)))


def _find_segment_boundaries(
    series: np.ndarray, sort_keys: np.ndarray, max_classes: float
) -> np.ndarray:
    """Return the row indices at which sorted data enter the next class or range of a key."""
    changes = np.flatnonzero((sort_keys[1:] != sort_keys[:-1]).any(axis=1)) + 1
    if len(changes) >= 4 * MAX_SEGMENTS:  # A continuous key is divided into ranges.
        return changes[np.linspace(0, len(changes) - 1, MAX_SEGMENTS).astype(int)]
    if len(changes):
        return changes
    change_points = _detect_change_points(series)
    return change_points if len(change_points) < max_classes else changes


def _detect_change_points(series: np.ndarray) -> np.ndarray:
    """Return the indices of mean shifts, as caused by sorting on an unobserved class."""
    from scipy.special import chdtri

    window = max(len(series) // (3 * MAX_SEGMENTS), MIN_WINDOW)
    noise_variance = np.mean(np.square(np.diff(series, axis=0)), axis=0) + 1e-12
    cumulative = np.cumsum(series, axis=0, dtype=float)
    shifts = cumulative[2 * window :] - 2 * cumulative[window:-window] + cumulative[: -2 * window]
    squared_scores = np.square(shifts) / (window * noise_variance)
    chi_square = squared_scores.sum(axis=1)
    change_points = []
    while chi_square.max() > chdtri(series.shape[1], CHANGE_POINT_P_VALUE):
        peak = int(chi_square.argmax())
        change_points.append(peak + window + 1)
        chi_square[max(peak - window, 0) : peak + window] = 0
    # The mean is constant between true change points, whereas a drift shifts it there too.
    remaining = squared_scores[chi_square > 0]
    standard_error = math.sqrt(2 * window / max(len(remaining), 1))
    limit = 1 + DRIFT_TOLERANCE * _compute_critical_z(series.shape[1]) * standard_error
    is_drift = len(remaining) < MIN_WINDOW * window or remaining.mean(axis=0).max() > limit
    return np.array([] if is_drift else change_points, int)


def _compute_bartlett_factor(values: np.ndarray) -> float:
    """Return the variance inflation of the sample correlation between two such series."""
    spectrum = np.abs(np.fft.rfft(values.astype(float), 2 * len(values))) ** 2
    covariances = np.fft.irfft(spectrum)[: len(values) // MAX_LAG_DIVISOR]
    return 2 * float(np.sum(np.square(covariances / covariances[0]))) - 1
