"""The optimal critic for jointly Gaussian variables, from canonical correlation analysis."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from mine_ib.mutual_info.encodings import compute_whitening

MAX_CORRELATION = 1 - 1e-9
"""Keeps the log density ratio finite."""

MAX_ROWS = 200_000
"""More training rows would cost memory and barely change the covariances."""

ROWS_PER_COMPONENT = 4
"""Whitening keeps one component for this many independent rows, so that CCA is well posed."""

EDGE_MARGIN = 0.3
"""In standard errors, how far a correlation must exceed the largest one under independence."""

MAX_DIMENSION_RATIO = 0.03
"""With more columns per row, correlations overfit and are re-estimated on the validation rows."""

MIN_VALIDATION_SCALE = 0.7
"""Limits the rescaling of a variate that encodes a value which the validation rows lack."""


class WhitenedMatrix(NamedTuple):
    """A representation of all rows, its training rows, and their whitening projection."""

    values: np.ndarray
    training: np.ndarray
    projection: np.ndarray

    @classmethod
    def from_rows(cls, values: np.ndarray, rows: np.ndarray, sample_size: int) -> WhitenedMatrix:
        training = values[rows[:MAX_ROWS]].astype(float)
        return cls(values, training, compute_whitening(training, sample_size // ROWS_PER_COMPONENT))


@dataclasses.dataclass(frozen=True)
class GaussianCritic:
    """The log density ratio of the unit-variance variates (x @ x_weights, y @ y_weights).

    The weights may cover only the leading columns of x and y.

    Attributes:
        penalized_nats: The training score minus Akaike's penalty, which predicts the test score.
        undetected_nats: The information in correlations that are not individually significant.
        extended: The critic that includes those correlations, if they are jointly significant.
    """

    x_weights: np.ndarray
    y_weights: np.ndarray
    correlations: np.ndarray
    penalized_nats: float
    undetected_nats: float
    extended: GaussianCritic | None = None

    def compute_variates(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = x[:, : len(self.x_weights)] @ self.x_weights
        v = y[:, : len(self.y_weights)] @ self.y_weights
        return u, v

    def is_gaussian(
        self, x: np.ndarray, y: np.ndarray, tolerance: float = 0.05, z_score: float = 3.0
    ) -> bool:
        """Whether the variates and their residuals pass a normality test on the rows x and y.

        Skewness, kurtosis and heteroscedasticity must be within `z_score` standard errors plus
        `tolerance`, a standardized deviation whose effect in nats is negligible.
        """
        rho = self.correlations
        if not 0 < rho.max(initial=0) < MAX_CORRELATION:
            return False
        u, v = self.compute_variates(x, y)
        columns = np.hstack([u, v, v - rho * u, u - rho * v])
        columns = (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-300)
        squares = np.square(columns)
        residuals = squares[:, 2 * len(rho) : 3 * len(rho)] - 1
        # Under the model, each statistic has mean 0 and a standard error of about 1 / √rows.
        statistics = [
            np.mean(squares * columns, axis=0) / math.sqrt(6),
            np.mean(np.square(squares) - 3, axis=0) / math.sqrt(24),
            np.mean(residuals * columns[:, : len(rho)], axis=0) / math.sqrt(2),
            np.mean(residuals * (squares[:, : len(rho)] - 1), axis=0) / 2,
        ]
        by_pair = np.abs(np.concatenate(statistics)).reshape(-1, len(rho))
        deviations = np.average(by_pair, axis=1, weights=np.log1p(-(rho**2)))  # Weighted by MI.
        return bool(deviations.max() < tolerance + z_score / math.sqrt(len(u)))

    def score_pairs(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The matrix of log density ratios, as one product of embeddings."""
        rho = self.correlations
        gain = np.sqrt(rho / (1 - rho**2))
        u, v = (gain * variates for variates in self.compute_variates(x, y))
        ones = np.ones(len(u))
        f = np.column_stack([u, _compute_nats(rho) - 0.5 * u**2 @ rho, ones])
        g = np.column_stack([v, ones, -0.5 * v**2 @ rho])
        # Stronger correlations cause catastrophic cancellation in float32.
        dtype = np.float32 if rho.max(initial=0) < 0.999 else float
        return f.astype(dtype) @ g.astype(dtype).T


def fit_gaussian_critic(
    x: WhitenedMatrix,
    y: WhitenedMatrix,
    validation: np.ndarray,
    sample_size: int,
    widths: tuple[int, int] | None = None,
) -> GaussianCritic:
    """Fit the significant canonical correlations.

    Args:
        x: The first variable.
        y: The second variable.
        validation: The indices of the validation rows.
        sample_size: The effective number of independent training rows.
        widths: If x and y are variates fitted to the same rows, the widths of their sources.
    """
    covariance = x.projection.T @ (x.training.T @ y.training / len(x.training)) @ y.projection
    left, correlations, right = np.linalg.svd(covariance, full_matrices=False)
    x_weights = x.projection @ left
    y_weights = y.projection @ right.T
    u = x.values[validation] @ x_weights
    v = y.values[validation] @ y_weights
    products = np.mean(u * v, axis=0)

    # The upper edge of Wachter's distribution is the largest correlation under independence.
    p, q = np.divide(widths or covariance.shape, sample_size)
    edge = math.sqrt(p * abs(1 - q)) + math.sqrt(q * abs(1 - p))
    rank = int(np.sum(correlations > edge + EDGE_MARGIN / math.sqrt(sample_size)))
    strong, weak = np.split(np.minimum(correlations, MAX_CORRELATION), [rank])
    penalized = _compute_nats(strong) - rank * (p + q - rank / sample_size)
    undetected = _estimate_undetected_nats(weak, np.subtract(covariance.shape, rank), sample_size)
    if p + q > MAX_DIMENSION_RATIO:
        x_scale, y_scale = (np.sqrt(np.mean(w[:, :rank] ** 2, axis=0)) + 1e-6 for w in (u, v))
        validated = products[:rank] / (x_scale * y_scale)
        stderr = (1 - validated**2) / math.sqrt(len(validation))
        strong = np.clip(validated + stderr / 2, 0, strong)
        x_weights[:, :rank] /= x_scale.clip(MIN_VALIDATION_SCALE)
        y_weights[:, :rank] /= y_scale.clip(MIN_VALIDATION_SCALE)

    dof = math.prod(width - rank for width in widths or covariance.shape)
    fraction = _estimate_signal_fraction(weak, products[rank:], dof, sample_size)
    extended = None
    if fraction:
        combined = np.r_[strong, fraction * weak]
        remainder = (1 - fraction) * undetected
        extended = GaussianCritic(x_weights, y_weights, combined, penalized, remainder)
    weights = (x_weights[:, :rank], y_weights[:, :rank])
    return GaussianCritic(*weights, strong, penalized, undetected, extended)


def _compute_nats(correlations: np.ndarray) -> float:
    return float(-0.5 * np.log1p(-(correlations**2)).sum())


def _estimate_signal_fraction(
    correlations: np.ndarray, validated: np.ndarray, dof: int, sample_size: int, z_score: float = 4
) -> float:
    """The shrinkage factor of weak correlations, or 0 unless they jointly exceed `z_score`.

    It is the smaller of two estimates: the excess of their squares over the χ² mean with `dof`
    degrees of freedom, and their agreement with the `validated` correlations.
    """
    squares = float(correlations @ correlations)
    excess = squares - dof / sample_size
    if excess <= z_score * math.sqrt(2 * dof) / sample_size:
        return 0.0
    return float(np.clip(validated @ correlations, 0, excess)) / squares


def _estimate_undetected_nats(weak: np.ndarray, widths: np.ndarray, sample_size: int) -> float:
    """Wilks's statistic, minus its mean under independence, plus its standard error."""
    dof = np.maximum(sample_size - np.arange(widths[0]), widths[1] + 1)
    null_mean = 0.5 * float(np.sum(digamma(dof / 2) - digamma((dof - widths[1]) / 2)))
    return max(_compute_nats(weak) - null_mean + math.sqrt(widths.prod() / 2) / sample_size, 0.0)
