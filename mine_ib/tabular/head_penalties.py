"""The penalties on the code's rate and on its leakage, with their gradients, for a NumPy head."""

from typing import NamedTuple

import numpy as np

from mine_ib.fairness.groups import SensitiveGroups
from mine_ib.fairness.penalty import AttributePenalty
from mine_ib.ops import gaussian, mlp
from mine_ib.penalties.anchored import AnchoredCritic

MIN_STEP_SIZE = 0.05
"""The lowest weight of a batch in the mixture's moments, which have to track the encoder."""

MIN_RESPONSIBILITY = 1e-6
"""Added to every responsibility, so that an unused component becomes broad and is used again."""

UNIFORM_FRACTION = 0.5
"""The fraction of a batch that is divided equally among the strata, so that none is missing."""


class CodeBatch(NamedTuple):
    """z = mean + stddev·noise. Each array has the shape (rows, latent_dim)."""

    z: np.ndarray
    mean: np.ndarray
    stddev: np.ndarray
    noise: np.ndarray


def compute_log_densities(z: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Return log N(z[i]; mean[j], 1 / precision[j]), of shape (components, rows)."""
    offset = np.sum(np.square(mean) * precision - np.log(precision) + gaussian.LOG_2PI, axis=1)
    factors = np.column_stack([-0.5 * precision, mean * precision, -0.5 * offset])
    return factors @ _stack_powers(z).T


def _stack_powers(z: np.ndarray) -> np.ndarray:
    return np.column_stack([np.square(z), z, np.ones(len(z), z.dtype)])


class CodeMarginal:
    """A mixture r of diagonal Gaussians. E[log q(z|x) - log r(z)] is an upper bound on the rate.

    It is the standard normal until `update_moments` fits it to the codes by online EM. It uses
    float64, since its expanded squares cancel.

    Args:
        latent_dim: The dimension of the code.
        component_count: The number of Gaussians.
    """

    def __init__(self, latent_dim: int, component_count: int) -> None:
        self.masses = np.full(component_count, 1 / component_count)
        self.means = np.zeros((component_count, latent_dim))
        self.variances = np.ones((component_count, latent_dim))
        self.update_count = 0

    def compute_rates(self, code: CodeBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each code's log q(z|x) - log r(z), its gradient for z, and the responsibilities.

        The omitted gradient for the posterior's parameters at a fixed z has a mean of zero.
        """
        z, precision = code.z.astype(float), 1 / self.variances
        log_joint = compute_log_densities(z, self.means, precision) + np.log(self.masses)[:, None]
        maxima = log_joint.max(axis=0)
        responsibility = np.exp(np.maximum(log_joint - maxima, mlp.MIN_LOG_RATIO))
        totals = responsibility.sum(axis=0)
        responsibility /= totals
        score = responsibility.T @ (self.means * precision) - z * (responsibility.T @ precision)
        log_q = gaussian.compute_numpy_log_density(code.noise, code.stddev)
        return log_q - maxima - np.log(totals), -code.noise / code.stddev - score, responsibility

    def update_moments(
        self, z: np.ndarray, responsibility: np.ndarray, weights: np.ndarray
    ) -> None:
        """Apply one M step for codes whose `weights` sum to 1. The first centres r on the codes."""
        self.update_count += 1
        if self.update_count == 1:
            self.means[:] = z[np.linspace(0, len(z) - 1, len(self.masses)).astype(int)]
            self.variances[:] = z.var(axis=0)
            return
        step_size = max(1 / self.update_count, MIN_STEP_SIZE)
        old_moments = _stack_powers(self.means)
        old_moments[:, : z.shape[1]] += self.variances
        masses = (responsibility + MIN_RESPONSIBILITY) * weights
        new_moments = masses @ _stack_powers(z.astype(float))
        moments = (1 - step_size) * self.masses[:, None] * old_moments + step_size * new_moments
        squares, self.means = np.hsplit(moments[:, :-1] / moments[:, -1:], 2)
        self.variances = squares - np.square(self.means)
        self.masses = moments[:, -1] / moments[:, -1].sum()

    def assign_to(self, critic: AnchoredCritic) -> None:
        """Make r the mixture of an untrained `critic`, whose basis is the identity."""
        critic.mixture.masses.assign(self.masses.astype("float32"))
        critic.mixture.means.assign(self.means.astype("float32"))
        critic.mixture.variances.assign(self.variances.astype("float32"))
        for layer in (critic.mixture, critic.frame):
            layer.updates.assign(float(self.update_count))


class StratifiedLeakage:
    """The value and the gradients of an `AttributePenalty`, on batches that hold every stratum.

    Args:
        penalty: Provides the priors, after its `configure_groups`.
        sensitive: The groups of the training rows.
        batch_size: The approximate number of rows in a batch.

    Attributes:
        strata: The stratum of each row of a batch.
        weights: The importance weight of each row of a batch. They sum to 1.
        code_rows: The rows of a batch at whose codes the mixtures are compared.
    """

    def __init__(
        self, penalty: AttributePenalty, sensitive: SensitiveGroups, batch_size: int
    ) -> None:
        present, indices, sizes = np.unique(
            sensitive.strata, return_inverse=True, return_counts=True
        )
        fractions = sizes / sizes.sum()
        stride = batch_size // penalty.MAX_CODES
        shares = UNIFORM_FRACTION / len(sizes) + (1 - UNIFORM_FRACTION) * fractions
        counts = stride * np.ceil(penalty.MAX_CODES * shares).astype(int)
        self.strata = np.repeat(np.arange(len(sizes)), counts)
        self.weights = (fractions / counts)[self.strata].astype("float32")
        self.code_rows = slice(None, None, stride)
        self._sorted_rows = np.argsort(indices, kind="stable")
        self._stops = np.cumsum(sizes)[self.strata]
        self._starts = self._stops - sizes[self.strata]
        self._mixing = (np.eye(len(sizes)) / counts)[self.strata].astype("float32")
        code_strata = present[self.strata[self.code_rows]]
        self._priors = penalty.priors.numpy()[np.ix_(code_strata, present)]
        stratum_weights = penalty.stratum_weights.numpy()[code_strata]
        self._code_weights = stride * self.weights[self.code_rows] * stratum_weights

    def sample_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Return the indices of training rows that belong to `strata`."""
        return self._sorted_rows[rng.integers(self._starts, self._stops)]

    def compute_gradients(self, code: CodeBatch) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the penalty in nats, and its gradients for `code.mean` and for `code.stddev`."""
        rows = self.code_rows
        center = code.mean.mean(axis=0)  # Centring limits the cancellation in float32.
        z, mean, precision = code.z[rows] - center, code.mean - center, 1 / np.square(code.stddev)
        ratios = compute_log_densities(z, mean, precision)
        ratios -= gaussian.compute_numpy_log_density(code.noise[rows], code.stddev[rows])
        np.exp(np.clip(ratios, mlp.MIN_LOG_RATIO, -mlp.MIN_LOG_RATIO, out=ratios), out=ratios)
        mixtures = ratios.T @ self._mixing
        totals = np.sum(self._priors * mixtures, axis=1, keepdims=True)
        log_odds = np.log(mixtures / totals)
        divergences = np.sum(self._priors * mixtures * log_odds, axis=1, keepdims=True) / totals
        slopes = self._code_weights[:, None] * self._priors * (log_odds - divergences) / totals
        ratios *= self._mixing @ slopes.T  # The gradient for each log density.

        sums = ratios @ _stack_powers(z)
        (squares, first), masses = np.hsplit(sums[:, :-1], 2), sums[:, -1:]
        mean_gradient = (first - masses * mean) * precision
        deviations = squares - 2 * first * mean + masses * np.square(mean)
        stddev_gradient = (deviations * precision - masses) / code.stddev
        z_gradient = ratios.T @ (mean * precision) - z * (ratios.T @ precision)
        mean_gradient[rows] += z_gradient
        stddev_gradient[rows] += z_gradient * code.noise[rows]
        return float(self._code_weights @ divergences[:, 0]), mean_gradient, stddev_gradient
