"""Synthetic data with known mutual information (MI), for testing estimators.

Each function returns a `Sample` of x, y and the true MI in nats.

>>> sample = gaussian(1000, correlation=0.8)
>>> sample.x.shape, round(sample.nats, 4)
((1000, 1), 0.5108)
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

_QUANTILES = (np.arange(2000) + 0.5) / 2000
"""The nodes of the midpoint rule for x uniform on (0, 1). They give the true MI by quadrature."""


class Sample(NamedTuple):
    """Paired arrays `x` and `y`, and their true MI in nats."""

    x: np.ndarray
    y: np.ndarray
    nats: float


def correlation_for(nats: float, pairs: int = 1) -> float:
    """Return the correlation at which `pairs` Gaussian pairs have a total MI of `nats`."""
    return math.sqrt(-math.expm1(-2 * nats / pairs))


def gaussian(
    rows: int, correlation: float = 0.8, pairs: int = 1, idle: int = 0, seed: int = 0
) -> Sample:
    """Sample correlated pairs of standard Gaussian columns, followed by independent noise columns.

    Args:
        rows: The number of rows.
        correlation: The correlation within each pair.
        pairs: The number of correlated pairs of columns.
        idle: The number of noise columns in each of x and y.
        seed: The random seed.

    Returns:
        A `Sample` of x, y and their MI in nats.
    """
    x, y = np.random.default_rng(seed).standard_normal((2, rows, pairs + idle))
    y[:, :pairs] = correlation * x[:, :pairs] + math.sqrt(1 - correlation**2) * y[:, :pairs]
    return Sample(x, y, -0.5 * pairs * math.log1p(-(correlation**2)))


def cubed(sample: Sample) -> Sample:
    """Cube x and y, which gives them heavy tails and preserves the MI."""
    return Sample(sample.x**3, sample.y**3, sample.nats)


def rotated(sample: Sample, seed: int = 0) -> Sample:
    """Apply a random rotation to each of x and y, which preserves the MI."""
    rng = np.random.default_rng(seed)

    def rotate_columns(values: np.ndarray) -> np.ndarray:
        return values @ np.linalg.qr(rng.standard_normal((values.shape[1],) * 2))[0]

    return Sample(rotate_columns(sample.x), rotate_columns(sample.y), sample.nats)


def bent(sample: Sample, strength: float = 1.0, seed: int = 0) -> Sample:
    """Apply two random additive coupling layers to each of x and y, which preserves the MI.

    Each layer shifts half of the columns by `strength` times a cosine of the other half.
    """
    rng = np.random.default_rng(seed)

    def apply_coupling(values: np.ndarray) -> np.ndarray:
        halves = [values[:, ::2].copy(), values[:, 1::2].copy()]
        for shifted, fixed in (halves, halves[::-1]):
            shape = (fixed.shape[1], shifted.shape[1])
            weights = rng.standard_normal(shape) / math.sqrt(shape[0])
            shifted += strength * np.cos(1.5 * fixed @ weights + rng.uniform(0, 6, shape[1]))
        return np.hstack(halves)

    return Sample(apply_coupling(sample.x), apply_coupling(sample.y), sample.nats)


def embedded(sample: Sample, columns: int = 30, seed: int = 0) -> Sample:
    """Embed x and y as curved manifolds in `columns` dimensions each, which preserves the MI."""
    rng = np.random.default_rng(seed)

    def embed_columns(values: np.ndarray) -> np.ndarray:
        weights = rng.standard_normal((values.shape[1], columns))
        return np.sin(values @ weights + rng.uniform(0, 6, columns))

    return Sample(embed_columns(sample.x), embed_columns(sample.y), sample.nats)


def _integrate_mi(grid: np.ndarray, densities: np.ndarray) -> float:
    """Return I(X;Y), where `densities[i]` is p(y | x_i) on the uniform `grid` and X is uniform."""
    marginal_entropy = special.entr(densities.mean(axis=0)).sum()
    conditional_entropy = special.entr(densities).sum(axis=1).mean()
    return float((grid[1] - grid[0]) * (marginal_entropy - conditional_entropy))


def oscillating(rows: int, cycles: int = 4, noise: float = 0.3, seed: int = 0) -> Sample:
    """Sample y = sin(2π·cycles·x) + noise, for x uniform on (0, 1)."""
    return noisy_function(rows, lambda x: np.sin(2 * math.pi * cycles * x), noise, seed)


def noisy_function(
    rows: int, function: Callable[[np.ndarray], np.ndarray], noise: float = 0.3, seed: int = 0
) -> Sample:
    """Sample y = function(x) + N(0, noise²), for x uniform on (0, 1)."""
    rng = np.random.default_rng(seed)
    x = rng.random((rows, 1))
    y = function(x) + noise * rng.standard_normal((rows, 1))
    values = function(_QUANTILES)
    grid = np.linspace(values.min() - 6 * noise, values.max() + 6 * noise, 2001)
    return Sample(x, y, _integrate_mi(grid, stats.norm.pdf(grid, values[:, None], noise)))


def interaction(
    rows: int, order: int = 2, idle: int = 0, flip: float = 0.1, seed: int = 0
) -> Sample:
    """Sample y as the sign of the product of `order` Gaussian columns, with label noise `flip`.

    Every proper subset of those columns is independent of y. x also has `idle` noise columns.
    """
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, order + idle))
    y = (x[:, :order].prod(axis=1) > 0) ^ (rng.random(rows) < flip)
    return Sample(x, y[:, None].astype(int), math.log(2) - float(stats.bernoulli.entropy(flip)))


def changing_variance(rows: int, spread: float = 3.0, idle: int = 0, seed: int = 0) -> Sample:
    """Sample y = exp(spread·x)·ε for x uniform on (0, 1), which is dependent but uncorrelated."""
    rng = np.random.default_rng(seed)
    x = rng.random((rows, 1 + idle))
    y = np.exp(spread * x[:, :1]) * rng.standard_normal((rows, 1))
    grid = np.linspace(-20, spread + 3, 3001)  # Values of log |y|.
    noise = np.exp(grid - spread * _QUANTILES[:, None])
    return Sample(x, y, _integrate_mi(grid, 2 * stats.norm.pdf(noise) * noise))


def counts(rows: int, most: float = 20.0, seed: int = 0) -> Sample:
    """Sample y from a Poisson distribution whose mean x is uniform on (0, most)."""
    rng = np.random.default_rng(seed)
    x = most * rng.random((rows, 1))
    grid = np.arange(int(most + 10 * math.sqrt(most) + 10))
    probabilities = stats.poisson.pmf(grid, most * _QUANTILES[:, None])
    return Sample(x, rng.poisson(x), _integrate_mi(grid, probabilities))


def wrapped(rows: int, width: float = 0.2, seed: int = 0) -> Sample:
    """Sample y = (2·x + noise uniform on (0, width)) modulo 1, whose density is discontinuous."""
    x, noise = np.random.default_rng(seed).random((2, rows, 1))
    return Sample(x, (2 * x + width * noise) % 1, -math.log(width))


def shared_class(images: np.ndarray, labels: np.ndarray, seed: int = 0) -> Sample:
    """Pair each image with another of its class, without replacement. The MI is about H(class)."""
    order = np.random.default_rng(seed).permutation(len(labels))
    members = [order[labels[order] == label] for label in np.unique(labels)]
    pairs = np.concatenate([rows[: len(rows) // 2 * 2].reshape(-1, 2) for rows in members])
    entropy = stats.entropy([len(rows) // 2 for rows in members])
    return Sample(images[pairs[:, 0]], images[pairs[:, 1]], float(entropy))


def patients(rows: int, seed: int = 0) -> pd.DataFrame:
    """Generate an example table with an id, numbers, categories, dates and missing values.

    `ill` depends on age, a blood marker and smoking. Sex shifts the marker and the height.

    Args:
        rows: The number of rows.
        seed: The random seed.

    Returns:
        The table.

    Example:
        >>> mine_ib.synthetic.patients(5).shape
        (5, 8)
    """
    rng = np.random.default_rng(seed)
    is_male = rng.random(rows) < 0.5
    age = rng.integers(20, 90, rows)
    marker = rng.normal(5 + 0.8 * is_male, 1).round(2)
    smoking = rng.choice(3, rows, p=[0.55, 0.25, 0.2])
    risk = (age - 60) / 12 + 1.5 * (marker - 5.4) + smoking - 0.6
    columns = {
        "id": [f"P{number:06d}" for number in rng.permutation(rows)],
        "visit": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 366, rows), "D"),
        "age": age,
        "sex": np.where(is_male, "male", "female"),
        "height": rng.normal(165 + 13 * is_male, 7).round(),
        "marker": np.where(rng.random(rows) < 0.1, np.nan, marker),
        "smoking": np.array(["never", "former", "current"])[smoking],
        "ill": np.where(rng.random(rows) < special.expit(risk), "yes", "no"),
    }
    return pd.DataFrame(columns)
