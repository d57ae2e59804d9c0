"""A mixture of diagonal Gaussians, fitted to a non-stationary distribution by online EM."""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from mine_ib.ops import gaussian
from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.checks import check_count
from mine_ib.utils.tensors import Tensor, assign_if, get_batch_size


def compute_step_size(updates: Tensor, minimum: float = 0.01, prior_count: float = 10.0) -> Tensor:
    """The weight of the next batch in a running statistic after this many `updates`.

    It is that of an arithmetic mean in which the initial value counts as `prior_count` batches,
    until it reaches `minimum`, which lets the statistic track the changing encoder.
    """
    return ops.maximum(minimum, 1.0 / (updates + prior_count))


class Mixture(NamedTuple):
    """A snapshot of the parameters of the mixture r. They receive no gradient."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def compute_score(self, z: Tensor, responsibility: Tensor) -> Tensor:
        """The score function ∇ log r(z), from each component's `responsibility` for each code."""
        precision = 1.0 / self.variances
        weighted_mean = ops.matmul(responsibility, self.means * precision)
        return weighted_mean - z * ops.matmul(responsibility, precision)

    def transform_noise(self, noise: Tensor, offset: Tensor) -> Tensor:
        """Map standard normal `noise` and a uniform `offset` to draws from the mixture.

        Stratifying the components reduces the Monte Carlo variance.
        """
        strata = ops.cast(ops.arange(ops.shape(noise)[0]), "float32")
        quantiles = (strata + offset) / get_batch_size(noise)
        is_above = quantiles[:, None] > ops.cumsum(self.weights)[None, :-1]
        indices = ops.sum(ops.cast(is_above, "int32"), axis=1)
        stddev = ops.sqrt(ops.take(self.variances, indices, axis=0))
        return ops.take(self.means, indices, axis=0) + stddev * noise

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each dimension under the mixture."""
        weights = self.weights[:, None]
        mean = ops.sum(weights * self.means, axis=0)
        second_moments = self.variances + ops.square(self.means - mean)
        return mean, ops.sqrt(ops.sum(weights * second_moments, axis=0))


class OnlineMixture(Float32Layer):
    """Stores a `Mixture` and updates it from each batch.

    EM uses no optimizer, so it is independent of the learning rate and of the scale of the code.

    Args:
        components: The number of Gaussians.
        reseed_fraction: The fraction of each batch's weight that is assigned uniformly to the
            components, which moves unused components to the data.
        max_samples: The samples of a batch that one update reads. More add time, not accuracy.
        variance_floor: The minimum variance of a component, relative to the encoder's noise
            variance. It prevents a component from collapsing onto one code.
    """

    def __init__(
        self,
        components: int,
        reseed_fraction: float = 1e-3,
        max_samples: int = 256,
        variance_floor: float = 1e-3,
    ) -> None:
        super().__init__()
        self.components = check_count("components", components)
        self.reseed_fraction = reseed_fraction
        self.max_samples = max_samples
        self.variance_floor = variance_floor

    def build(self, input_shape: tuple[int | None, int]) -> None:
        shape = (self.components, input_shape[-1])
        self.masses = self.add_state("masses", shape[:1], 1.0 / self.components)
        self.means = self.add_state("means", shape)
        self.variances = self.add_state("variances", shape, 1.0)
        self.updates = self.add_state("updates")

    def get_mixture(self, z: Tensor, noise_variance: Tensor) -> Mixture:
        """The current mixture. Before the first update, broad components centred on rows of `z`."""
        is_initial = self.updates < 0.5
        return Mixture(
            self.masses / ops.sum(self.masses),
            ops.where(is_initial, self._select_seed_points(z), self.means.value),
            ops.where(is_initial, ops.var(z, axis=0) + noise_variance, self.variances.value),
        )

    def update_mixture(
        self,
        mixture: Mixture,
        z: Tensor,
        responsibility: Tensor,
        noise_variance: Tensor,
        transform_moments: Callable[..., tuple[Tensor, ...]] = lambda *moments: moments,
    ) -> None:
        """Apply one M step to `mixture` and store the result, unless it is not finite.

        Args:
            mixture: The result of `get_mixture` for this batch.
            z: The codes.
            responsibility: The result of the E step, of shape (samples, components).
            noise_variance: The encoder's mean noise variance in each dimension.
            transform_moments: Maps the means and variances to the next batch's coordinates.
        """
        z = z[: self.max_samples]
        step_size = compute_step_size(self.updates)
        old_mass = (1.0 - step_size) * mixture.weights[:, None]
        sample_weights = responsibility[: self.max_samples] * (step_size / get_batch_size(z))
        seed_mass = step_size * self.reseed_fraction / self.components
        batch_mass = ops.sum(sample_weights, axis=0)[:, None]
        masses = old_mass + batch_mass + seed_mass

        # The moments are centred on the old means, since raw moments cancel at small variances.
        seed_offset = self._select_seed_points(z) - mixture.means
        weights = ops.transpose(sample_weights)
        first_moment = ops.matmul(weights, z) - batch_mass * mixture.means + seed_mass * seed_offset
        squares = gaussian.compute_squared_differences(z, mixture.means)
        second_moment = gaussian.sum_weighted(squares, weights, 1) + old_mass * mixture.variances
        second_moment = second_moment + seed_mass * (ops.square(seed_offset) + noise_variance)
        shift = first_moment / masses
        variances = second_moment / masses - ops.square(shift)
        variances = ops.maximum(variances, self.variance_floor * noise_variance)

        means, variances = transform_moments(mixture.means + shift, variances)
        is_finite = ops.isfinite(ops.sum(variances) + ops.sum(means))
        assign_if(is_finite, self.masses, masses[:, 0])
        assign_if(is_finite, self.means, means)
        assign_if(is_finite, self.variances, variances)
        assign_if(is_finite, self.updates, self.updates + 1.0)

    def _select_seed_points(self, z: Tensor) -> Tensor:
        return ops.take(z, ops.mod(ops.arange(self.components), ops.shape(z)[0]), axis=0)
