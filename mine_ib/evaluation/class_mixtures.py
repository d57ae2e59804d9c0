"""Bounds on the MI between a code and a discrete variable, from each class's posterior mixture."""

import math

import numpy as np

from mine_ib.evaluation import gaussian_rate
from mine_ib.ops import device_mixtures
from mine_ib.ops.statistics import Estimate, compute_interval

BLOCK_ELEMENTS = 2**20
"""The density ratios in one matrix product, which then fits the cache."""

MIN_BLOCK_SIZE = 16
"""The minimum codes in one matrix product. Thinner products are inefficient."""

PRIOR_SMOOTHING = 1e-3
"""The weight of the class prior in the lower bound's classifier, which bounds its log loss."""

MIN_DRAWS_PER_CLASS = 4
"""Each class requires several codes for its Monte Carlo variance."""


def evaluate_class_mixtures(
    mean: np.ndarray,
    stddev: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    groups: np.ndarray,
    draw_count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Estimate, Estimate]:
    """Sample codes from each class, and evaluate every class's mixture of posteriors at them.

    Args:
        mean: The posterior means, of shape (samples, latent_dim).
        stddev: The posterior standard deviations, of the same shape.
        classes: Each sample's class index.
        class_count: The number of classes. Each must occur.
        groups: Each sample's group id. Samples of different groups are independent.
        draw_count: The number of codes per class.
        rng: The source of the codes.

    Returns:
        The densities, of shape (source class, draw, class) and up to one factor per code. Then a
        lower and an upper bound on the MI between the code and the class.
    """
    from scipy.special import rel_entr

    counts = np.bincount(classes, minlength=class_count)
    sources = np.concatenate(
        [rng.choice(np.flatnonzero(classes == index), draw_count) for index in range(class_count)]
    )
    noise = rng.standard_normal((len(sources), mean.shape[1]))
    membership = np.eye(class_count, dtype=np.float32)[classes]
    block_size = max(BLOCK_ELEMENTS // len(classes), MIN_BLOCK_SIZE)
    dependent, independent = device_mixtures.sum_density_ratios(
        mean, stddev, noise, sources, membership, groups, block_size=block_size
    )

    prior = counts / len(classes)
    totals = dependent + independent
    # Mixtures that include the source posterior overestimate the MI.
    upper = rel_entr(totals / totals.sum(axis=1, keepdims=True), prior).sum(axis=1)
    # Mixtures without the source's group form a held-out classifier, which gives a lower bound.
    smoothed = independent + PRIOR_SMOOTHING * prior
    ratios = smoothed / smoothed.sum(axis=1, keepdims=True) / prior
    true_class_ratios = ratios[np.arange(len(sources)), classes[sources]]
    lower = np.log((1 - PRIOR_SMOOTHING) * true_class_ratios + PRIOR_SMOOTHING)
    densities = (totals / counts).reshape(class_count, draw_count, class_count)
    return densities, _average_classes(lower, counts), _average_classes(upper, counts)


def _average_classes(values: np.ndarray, counts: np.ndarray) -> Estimate:
    """The prior-weighted mean of per-code `values`, with Monte Carlo and sampling error."""
    values = values.reshape(len(counts), -1)
    prior = counts / counts.sum()
    mean = prior @ values.mean(axis=1)
    monte_carlo_variance = prior**2 @ values.var(axis=1) / values.shape[1]
    sampling_variance = prior @ np.square(values - mean).mean(axis=1) / counts.sum()
    return Estimate(mean, math.sqrt(monte_carlo_variance + sampling_variance))


def compute_relevance_interval(
    posterior: tuple[np.ndarray, np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
    total_draws: int,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Bounds on the MI between the code and `labels`, each widened by two standard errors."""
    values, classes = np.unique(labels, return_inverse=True)
    mean, stddev = gaussian_rate.standardize_posterior(*posterior)
    draw_count = max(total_draws // len(values), MIN_DRAWS_PER_CLASS)
    result = evaluate_class_mixtures(mean, stddev, classes, len(values), groups, draw_count, rng)
    return compute_interval(*result[1:])
