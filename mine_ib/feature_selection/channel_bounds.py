"""Lower and upper bounds on the rate of each channel, from held-out rows."""

import numpy as np
from scipy import special, stats

from mine_ib.evaluation.gaussian_rate import compute_gaussian_rates
from mine_ib.feature_selection.channel_map import MAX_MEAN

GRID_STEP = 0.1
"""Spacing of the integration grid, in noise standard deviations."""

GRID_LIMIT = MAX_MEAN + 6
"""The grid covers every possible mean, plus six standard deviations of noise."""

MIN_CAPACITY = 1e-3
"""Below this Gaussian capacity in nats, the capacity is used as the bound without integration."""

MAX_JOINT_ROWS = 1500
"""Limit on the rows used for a channel of several units, as the cost is quadratic in them."""


def compute_channel_bounds(
    test_means: np.ndarray, train_means: np.ndarray, unit_channels: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return lower and upper bounds on each channel's rate in nats, which hold in expectation.

    For a single unit they are integrals: the entropy of the test mixture is biased downwards, and
    its cross-entropy under the training mixture is biased upwards.

    Args:
        test_means: The code means of held-out rows, of shape (rows, units).
        train_means: The code means of training rows.
        unit_channels: The channel index of each unit.
        groups: The sample group id of each held-out row.
    """
    variances = np.mean(np.square(test_means - train_means.mean(axis=0)), axis=0, dtype=float)
    upper = 0.5 * np.log1p(variances)
    lower = np.zeros_like(upper)
    is_active = upper > MIN_CAPACITY
    if is_active.any():
        test_density = _compute_mixture_densities(test_means[:, is_active])
        train_density = _compute_mixture_densities(train_means[:, is_active])
        # A uniform component with the weight of one row keeps the cross-entropy finite.
        train_density += (1 / (2 * GRID_LIMIT) - train_density) / len(train_means)
        entropy = GRID_STEP * special.entr(test_density).sum(axis=1)
        cross_entropy = -GRID_STEP * np.sum(test_density * np.log(train_density), axis=1)
        lower[is_active] = entropy - stats.norm.entropy()
        upper[is_active] = np.minimum(upper[is_active], cross_entropy - stats.norm.entropy())
    lower = np.bincount(unit_channels, np.maximum(lower, 0)).astype(float)
    upper = np.bincount(unit_channels, np.maximum(upper, 0)).astype(float)
    groups = groups[:MAX_JOINT_ROWS]
    for channel in np.flatnonzero((np.bincount(unit_channels) > 1) & (lower > 0)):
        means = test_means[:MAX_JOINT_ROWS, unit_channels == channel]
        rates = compute_gaussian_rates(means, np.ones_like(means), groups, np.random.default_rng(0))
        joint_lower, joint_upper = rates.compute_bounds(groups)
        lower[channel] = max(joint_lower.value, 0)
        upper[channel] = np.clip(joint_upper.value, 0, upper[channel])
    return np.minimum(lower, upper), np.maximum(lower, upper)


def _compute_mixture_densities(means: np.ndarray) -> np.ndarray:
    """Return each unit's mixture density on the grid, by linear binning and convolution."""
    grid = np.arange(-GRID_LIMIT, GRID_LIMIT, GRID_STEP)
    bins, fractions = np.divmod((means + GRID_LIMIT) / GRID_STEP, 1)
    indices = (bins.astype(int) + len(grid) * np.arange(means.shape[1])).ravel()
    size = len(grid) * means.shape[1]
    counts = np.bincount(indices, 1 - fractions.ravel(), size)
    counts += np.bincount(indices + 1, fractions.ravel(), size)
    stddev = np.sqrt(1 - GRID_STEP**2 / 6)  # Linear binning adds a variance of GRID_STEP² / 6.
    kernel = np.exp(-0.5 * np.square((grid[:, None] - grid) / stddev))
    kernel[kernel < 1e-20] = 0  # Subnormal numbers would slow the product down.
    return counts.reshape(-1, len(grid)) @ kernel / (np.sqrt(2 * np.pi) * stddev * len(means))
