"""Tests of independence that are valid for groups of dependent rows."""

import math

import numpy as np
from scipy.special import chdtrc, stdtr

from mine_ib.data.autocorrelation import subtract_means
from mine_ib.data.dependence import SampleGroups
from mine_ib.mutual_info.encodings import whiten_columns
from mine_ib.mutual_info.variables import Variable
from mine_ib.ops.statistics import compute_grouped_mean

SIGN_FLIP_COUNT = 4999
MAX_FLIP_UNITS = 200
"""Groups are merged into at most this many units that change sign together, to bound the time."""

MAX_FEATURES = 32
GROUPS_PER_FEATURE = 5
"""With more features per group, whitening would make the groups dependent."""

LINEAR_TEST_WEIGHT = 0.8
"""The linear test's fraction of the significance level. The estimate's test has the remainder."""


def combine_p_values(linear: float, nonlinear: float) -> float:
    """The weighted Bonferroni combination."""
    return min(linear / LINEAR_TEST_WEIGHT, nonlinear / (1 - LINEAR_TEST_WEIGHT))


def sample_rows(
    groups: SampleGroups, max_rows: int, rng: np.random.Generator
) -> tuple[np.ndarray, SampleGroups]:
    """The sorted indices of a random subset of the rows, and the groups of that subset."""
    rows = np.sort(rng.permutation(len(groups.ids))[:max_rows])
    return rows, SampleGroups(groups.ids[rows], groups.is_time_ordered)


def compute_features(matrix: np.ndarray, groups: SampleGroups) -> np.ndarray:
    """Centre and whiten the columns.

    Each time block is centred separately. Two independent random walks have a large spurious
    correlation, but their deviations within blocks do not.
    """
    ids = groups.ids
    centred = subtract_means(matrix, ids if groups.is_time_ordered else np.zeros_like(ids))
    sample_size = len(ids) if groups.is_time_ordered else len(np.unique(ids))
    return whiten_columns(centred, min(sample_size // GROUPS_PER_FEATURE, MAX_FEATURES))


def run_covariance_test(
    x: np.ndarray, y: np.ndarray, groups: SampleGroups, rng: np.random.Generator
) -> float:
    """The p-value of the summed squared covariances between the whitened columns of x and y.

    The null distribution flips the sign of each group's products, which allows for dependent rows
    and heteroscedasticity. Flips are too liberal for rare values, so the χ² test must also reject.
    """
    x = compute_features(x, groups)
    y = compute_features(y, groups)
    if not (x.shape[1] and y.shape[1]):
        return 1.0
    units = np.unique(groups.ids, return_inverse=True)[1] % MAX_FLIP_UNITS
    members = np.split(np.argsort(units, kind="stable"), np.cumsum(np.bincount(units))[:-1])
    products = np.stack([(x[rows].T @ y[rows]).ravel() for rows in members])
    signs = 2.0 * rng.integers(0, 2, (SIGN_FLIP_COUNT + 1, len(products)), dtype=np.int8) - 1
    signs[0] = 1
    statistics = np.sum((signs @ (products @ products.T)) * signs, axis=1)
    observed = statistics[0]
    p_value = chdtrc(products.shape[1], observed / len(x))
    if groups.is_time_ordered:
        p_value = max(p_value, _run_shift_test(x, y, observed))
        observed /= _compute_variance_inflation(products)
    return float(max(p_value, np.mean(statistics >= observed * (1 - 1e-9))))


def _compute_variance_inflation(products: np.ndarray) -> float:
    """The factor by which the covariance of adjacent time blocks raises their sum's variance."""
    centred = products - products.mean(axis=0)
    return 1 + 2 * max(np.sum(centred[1:] * centred[:-1]), 0.0) / (np.sum(centred**2) or 1.0)


def _run_shift_test(x: np.ndarray, y: np.ndarray, statistic: float) -> float:
    """The p-value of `statistic` under circular shifts of y, by Satterthwaite's approximation.

    Flips treat time blocks as independent, but the phase of a slow cycle persists across blocks.
    Shifts preserve it. By Parseval's theorem, the spectra give each covariance's mean square.
    """
    first, second = (np.abs(np.fft.fft(matrix, axis=0)) ** 2 for matrix in (x, y))
    variances = first.T @ second / len(x) ** 2
    scale = np.sum(variances**2) / variances.sum()
    return chdtrc(variances.sum() / scale, statistic / scale)


def run_linear_test(
    x: Variable, y: Variable, groups: SampleGroups, rng: np.random.Generator, max_rows: int = 50_000
) -> float:
    """The covariance test on rank representations. `max_rows` bounds the time."""
    rows, groups = sample_rows(groups, max_rows, rng)
    first, second = (variable.rank_representations[0][rows] for variable in (x, y))
    return run_covariance_test(first, second, groups, rng)


def run_gain_test(gains: np.ndarray, units: np.ndarray) -> float:
    """The p-value of a one-sided t-test that the mean gain is positive. `units` are independent.

    The variance is doubled, because each fold's critic was trained on the other folds.
    """
    count = len(np.unique(units))
    if count < 2:
        return 1.0
    mean, stderr = compute_grouped_mean(gains, units)
    stderr = max(stderr, float(gains.std()) / math.sqrt(len(gains)), 1 / len(gains))
    return float(stdtr(count - 1, -mean / (math.sqrt(2) * stderr)))
