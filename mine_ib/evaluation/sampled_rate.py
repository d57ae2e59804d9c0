"""A lower bound on the rate of an encoder without a density, from many codes per sample."""

import itertools
import math

import numpy as np

from mine_ib.evaluation.gaussian_rate import select_fold
from mine_ib.ops.statistics import Estimate, compute_grouped_mean

FOLD_COUNT = 5
"""One of this many folds selects the critic, and the others evaluate the bound."""

MAX_DIRECTIONS = 32
"""The dimension of the projected code. Each sample's draws must suffice for its covariance."""

SHRINKAGES = (0.03, 0.3, 1.0)
"""The candidate weights of an isotropic term in each sample's covariance."""

DEGREES_OF_FREEDOM = (4.0, 100.0)
"""The candidate tails of the Student-t: heavy, and nearly Gaussian."""

INVERSE_TEMPERATURES = (1.0, 0.5, 0.2, 0.05, 0.0)
"""The candidate score multipliers. A low one tolerates a misspecified critic."""


def estimate_sampled_rate(
    draws: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> Estimate:
    """A lower bound on I(X;Z) from `draws` of shape (samples, draws, latent_dim).

    The critic is a Student-t fitted to all but one of each sample's draws, and the bound is InfoNCE
    on the remaining draw. The projection and the hyperparameters are selected on a validation fold
    of the `groups`. The bound is at most the logarithm of the number of other samples.
    """
    is_validation = select_fold(groups, FOLD_COUNT, rng)
    projected = draws @ _find_discriminant_directions(draws[is_validation])
    scores = {
        config: _score_pairs(projected[is_validation], *config)
        for config in itertools.product(SHRINKAGES, DEGREES_OF_FREEDOM)
    }
    config, multiplier = max(
        itertools.product(scores, INVERSE_TEMPERATURES),
        key=lambda candidate: _compute_info_nce(candidate[1] * scores[candidate[0]]).mean(),
    )
    values = _compute_info_nce(multiplier * _score_pairs(projected[~is_validation], *config))
    return compute_grouped_mean(values, groups[~is_validation])


def _find_discriminant_directions(draws: np.ndarray) -> np.ndarray:
    """The directions of highest signal-to-noise ratio, scaled to unit noise variance."""
    from scipy.linalg import eigh

    centers = draws.mean(axis=1, dtype=float)
    residuals = (draws - centers[:, None]).reshape(-1, draws.shape[-1])
    between = np.atleast_2d(np.cov(centers, rowvar=False, bias=True))
    within = residuals.T @ residuals / len(residuals)
    jitter = 1e-10 * np.trace(within + between) + 1e-30
    return eigh(between, within + jitter * np.eye(len(within)))[1][:, -MAX_DIRECTIONS:]


def _compute_info_nce(scores: np.ndarray) -> np.ndarray:
    """Each sample's term of the InfoNCE bound. The diagonal holds the positive pairs."""
    from scipy.special import logsumexp

    return np.diag(scores) - logsumexp(scores, axis=1) + math.log(len(scores))


def _score_pairs(draws: np.ndarray, shrinkage: float, degrees_of_freedom: float) -> np.ndarray:
    """The log-density of sample i's first draw under the Student-t of sample j's other draws."""
    count, draw_count, dimension = draws.shape
    centers = draws[:, 1:].mean(axis=1)
    residuals = draws[:, 1:] - centers[:, None]
    covariance = residuals.transpose(0, 2, 1) @ residuals / (draw_count - 1)
    variance = np.trace(covariance, axis1=1, axis2=2)[:, None, None] / dimension + 1e-9
    shrunk = (1 - shrinkage) * covariance + shrinkage * variance * np.eye(dimension)
    cholesky = np.linalg.cholesky(shrunk)
    distances = np.empty((count, count))
    for index, whitening in enumerate(np.linalg.inv(cholesky)):
        whitened = (draws[:, 0] - centers[index]) @ whitening.T
        distances[:, index] = np.einsum("ij,ij->i", whitened, whitened)
    scores = -0.5 * (degrees_of_freedom + dimension) * np.log1p(distances / degrees_of_freedom)
    return scores - np.log(np.diagonal(cholesky, axis1=1, axis2=2)).sum(axis=1)
