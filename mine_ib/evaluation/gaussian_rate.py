"""Bounds on the rate of a Gaussian channel from held-out samples, without a trained critic."""

import math
from typing import NamedTuple

import numpy as np

from mine_ib.data.splitters import assign_folds
from mine_ib.ops import device_mixtures, gaussian
from mine_ib.ops.statistics import Estimate, compute_grouped_mean

BLOCK_SIZE_RANGE = (128, 512)
"""The limits of the codes per matrix product. Small blocks fit the cache, but wide codes are faster
in large blocks."""

MIN_RATIO_SUM = math.exp(-60)
"""Smaller sums of density ratios come from clipping. Rounding them to 0 keeps the bound valid."""

GAP_TOLERANCE = 0.03
"""If the bounds differ by fewer nats than this, fitting a marginal density is skipped."""

MAX_CLUSTERS = 24
"""The maximum number of full-covariance Gaussians in the fitted marginal. Each adds a pass."""

SAMPLES_PER_CLUSTER = 100
"""The samples that each cluster requires, and that k-means reads for it."""

TIME_SEGMENT_COUNT = 6
"""The two folds of a series alternate over this many segments, so that both follow a drift."""

EM_ITERATIONS = 30
"""The EM iterations for the weights of the four candidate densities, a concave problem."""

MIN_CANDIDATE_WEIGHT = 1e-4
"""Keeps every candidate in the mixture, so that an outlier's log-density stays bounded."""


class SampleRates(NamedTuple):
    """Each sample's terms of the two bounds, its code, and its posterior's mean and stddev."""

    lower: np.ndarray
    upper: np.ndarray
    z: np.ndarray
    posterior: tuple[np.ndarray, np.ndarray]

    def compute_bounds(self, groups: np.ndarray) -> tuple[Estimate, Estimate]:
        """The lower and upper bound, with standard errors that are clustered by `groups`."""
        lower = compute_grouped_mean(self.lower, groups)
        upper = compute_grouped_mean(self.upper, groups)
        return lower, upper._replace(value=max(upper.value, lower.value))


def select_fold(groups: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """The mask of one of `fold_count` random folds. No group is split between folds."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    return assign_folds(group_indices, np.zeros_like(group_indices), fold_count, rng) == 0


def compute_gaussian_rates(
    mean: np.ndarray,
    stddev: np.ndarray,
    groups: np.ndarray,
    rng: np.random.Generator,
    are_time_blocks: bool = False,
) -> SampleRates:
    """The per-sample terms of a lower and an upper bound on I(X;Z) for q(z|x) = N(mean, stddev²).

    Both average log q(z|x) - log m(z) over one code per sample. If m is the mean of all N
    posteriors, this is a lower bound of at most log N. If m is any density that is independent of
    the sample's group, it is an upper bound (Poole et al. 2019). Here that m mixes the other
    groups' posteriors with Gaussians that are cross-fitted on two folds.

    Args:
        mean: The posterior means, of shape (samples, latent_dim).
        stddev: The posterior standard deviations, of the same shape.
        groups: Each sample's group id. Samples of different groups are independent.
        rng: The source of the codes' noise and of the folds.
        are_time_blocks: Whether the groups are consecutive time blocks. The upper bound then
            leaves out the two adjacent blocks as well.
    """
    posterior = mean, stddev
    mean, stddev = standardize_posterior(mean, stddev)
    count, latent_dim = mean.shape
    noise = rng.standard_normal(mean.shape)
    radius = int(are_time_blocks)
    block_size = np.clip(2 * latent_dim, *BLOCK_SIZE_RANGE)
    membership = np.ones((count, 1), np.float32)
    sums = device_mixtures.sum_density_ratios(
        mean, stddev, noise, np.arange(count), membership, groups, radius, block_size
    )
    dependent, independent = np.squeeze(sums, axis=-1)
    independent[independent <= MIN_RATIO_SUM] = 0.0
    dependent_counts = np.convolve(np.bincount(groups), np.ones(2 * radius + 1), "same")[groups]
    lower = -np.log((dependent + independent) / count)
    with np.errstate(divide="ignore"):
        upper = -np.log(independent / (count - dependent_counts))
    if not upper.mean() - lower.mean() < GAP_TOLERANCE:
        if are_time_blocks:
            fold = groups * TIME_SEGMENT_COUNT // (groups.max() + 1) % 2 == 0
        else:
            fold = select_fold(groups, 2, rng)
        log_q = gaussian.compute_numpy_log_density(noise, stddev)
        z = mean + stddev * noise
        upper = log_q - _cross_fit_log_marginal(log_q - upper, z, mean, stddev**2, fold, rng)
    return SampleRates(lower, upper, posterior[0] + posterior[1] * noise, posterior)


def standardize_posterior(mean: np.ndarray, stddev: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The equivalent posteriors whose code has zero mean and unit variance in each dimension."""
    scale = np.sqrt(mean.var(axis=0, dtype=float) + np.mean(np.square(stddev, dtype=float), axis=0))
    return (mean - mean.mean(axis=0, dtype=float)) / scale, stddev / scale


def _cross_fit_log_marginal(
    leave_one_out: np.ndarray,
    z: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    fold: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """log m(z), where m mixes four candidate densities with weights fitted on the other fold.

    The candidates are the log-density `leave_one_out`, and three densities that are fitted on the
    other fold: a diagonal Gaussian, a full Gaussian, and a mixture of full Gaussians.
    """
    from scipy.special import logsumexp  # SciPy is imported lazily, since its import is slow.

    candidates = np.empty((len(z), 4))
    candidates[:, 0] = leave_one_out
    for is_test in (fold, ~fold):
        train_mean = mean[~is_test]
        train_variance = variance[~is_test]
        stddev = np.sqrt(train_mean.var(axis=0) + train_variance.mean(axis=0))
        standardized = (z[is_test] - train_mean.mean(axis=0)) / stddev
        candidates[is_test, 1] = gaussian.compute_numpy_log_density(standardized, stddev)
        cluster_count = np.clip(len(train_mean) // SAMPLES_PER_CLUSTER, 1, MAX_CLUSTERS)
        for column, count in ((2, 1), (3, cluster_count)):
            labels = _assign_clusters(train_mean, count, rng)
            candidates[is_test, column] = _compute_cluster_log_density(
                z[is_test], train_mean, train_variance, labels
            )

    log_marginal = np.empty(len(z))
    for is_test in (fold, ~fold):
        densities = np.exp(candidates[~is_test] - candidates[~is_test].max(axis=1, keepdims=True))
        weights = np.full(4, 0.25)
        for _ in range(EM_ITERATIONS):
            responsibility = densities * weights / (densities @ weights)[:, None]
            weights = responsibility.mean(axis=0) + MIN_CANDIDATE_WEIGHT
        log_marginal[is_test] = logsumexp(candidates[is_test], axis=1, b=weights / weights.sum())
    return log_marginal


def _assign_clusters(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """k-means labels. The tolerance is loose, since any clustering gives a valid bound."""
    from scipy.cluster import vq

    if count == 1:
        return np.zeros(len(points), int)
    subsample = points[rng.permutation(len(points))[: SAMPLES_PER_CLUSTER * count]]
    centers, _ = vq.kmeans(subsample, subsample[:count], thresh=1e-2, check_finite=False)
    return vq.vq(points, centers, check_finite=False)[0]


def _compute_cluster_log_density(
    z: np.ndarray, mean: np.ndarray, variance: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """log m(z) for one full Gaussian per cluster, each shrunk towards the pooled covariance."""
    latent_dim = z.shape[1]
    masks = [labels == label for label in np.unique(labels)]
    residuals = [mean[mask] - mean[mask].mean(axis=0) for mask in masks]
    scatters = [residual.T @ residual for residual in residuals]
    pooled = sum(scatters) / len(mean)
    log_joints = []
    for mask, scatter in zip(masks, scatters, strict=True):
        covariance = (scatter + latent_dim * pooled) / (mask.sum() + latent_dim)
        cholesky = np.linalg.cholesky(covariance + np.diag(variance[mask].mean(axis=0) + 1e-12))
        whitened = (z - mean[mask].mean(axis=0)) @ np.linalg.inv(cholesky).T
        log_density = gaussian.compute_numpy_log_density(whitened, np.diag(cholesky))
        log_joints.append(np.log(mask.mean()) + log_density)
    return np.logaddexp.reduce(log_joints)
