"""The anchored critic: a MINE critic that includes the encoder's known term log q(z|x)."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mine_ib.layers.critics import build_dense_layers, make_dense_layers
from mine_ib.layers.encoders import Code
from mine_ib.layers.mine import MAX_NEGATIVES, LogPartitionEMA
from mine_ib.ops import gaussian, mi_bounds, sampling
from mine_ib.penalties.base import Penalty, Reading, compute_path_surrogate
from mine_ib.penalties.online_mixture import Mixture, OnlineMixture
from mine_ib.penalties.online_pca import OnlinePCA, PCABasis
from mine_ib.saving.serialization import register_serializable
from mine_ib.utils.tensors import Tensor, apply_layers, assign_if, get_batch_size


@register_serializable
class AnchoredCritic(Penalty):
    """The default penalty. T(x, z) = log q(z|x) - log r(z) - h(z).

    The optimal critic is log q(z|x) - log q(z). Its first term is taken from the encoder, so the
    encoder cannot evade this critic. r is a mixture fitted to the codes. The network h corrects
    the error of r by maximising the Donsker-Varadhan bound on KL(q(z) ‖ r),

        E_q[h] - log E_r[exp h],

    with MINE's moving average. The rate estimate, E[T] + log E_r[exp h], estimates an upper bound
    on the rate that is tight when r·exp(h) is proportional to q(z).

    Args:
        components: The number of diagonal Gaussians in r.
        hidden: The widths of h's hidden layers. Empty for no h.
        rank: The number of principal directions of the code that r and h model. The residual of
            a wider code is modelled by one Gaussian, which can only overestimate the rate.
        momentum: The momentum of the moving average.
        seed: The seed of the draws from r.

    Example:
        >>> layer = mine_ib.Bottleneck(4, beta=0.1, critic=mine_ib.AnchoredCritic(components=8))
        >>> tuple(layer(np.eye(8), training=True).shape)
        (8, 4)
    """

    tracks_rate = True
    supports_positions = True

    MAX_CORRECTION = 5.0
    """The bound on |h| in nats, which limits the variance of the estimate of E_r[exp h]."""

    LOG_PARTITION_WEIGHT = 0.01
    """The weight of the log-partition penalty. The bound is invariant to a constant added to h,
    so without this penalty h drifts to `MAX_CORRECTION`."""

    DRAW_COUNT_RANGE = (8, 48)
    """The limits of the number of draws from r. As many are drawn from the batch's posteriors."""

    LARGE_MIXTURE_SIZE = 32
    """A mixture with fewer components leaves a larger correction h, which requires more draws."""

    SAMPLES_PER_DRAW = (2, 6)
    """The batch size divided by the number of draws, for a small and for a large mixture."""

    def __init__(
        self,
        components: int = 32,
        hidden: Sequence[int] = (64, 64),
        rank: int = 32,
        momentum: float = 0.99,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.components = components
        self.hidden = list(hidden)
        self.momentum = momentum
        self.seed = seed
        self.rank = rank
        self.frame = OnlinePCA(rank)
        self.mixture = OnlineMixture(components)
        self.network = make_dense_layers(hidden, "silu", 1, "zeros") if hidden else []
        self.log_term = LogPartitionEMA(momentum)
        self.noise_source = sampling.NoiseSource(seed)

    def build(self, code_shape: Code) -> None:
        self.frame.build(code_shape.z)
        rank = self.frame.directions.shape[1]
        self.mixture.build((None, rank))
        build_dense_layers(self.network, rank)

    def call(self, code: Code, training: bool = False) -> Reading:
        mean = ops.stop_gradient(code.mean)
        stddev = ops.stop_gradient(code.stddev)
        entropy, loss = self._estimate_entropy(code.z, mean, stddev, -code.noise / stddev, training)
        return Reading(ops.mean(gaussian.compute_log_density(code.noise, stddev)) + entropy, loss)

    def compute_log_marginal(self, z: Tensor) -> Tensor:
        """log r(z), without the correction h. Before training r is the standard normal."""
        frame, mixture = self.frame, self.mixture
        basis = PCABasis(frame.center.value, ops.sqrt(frame.variance), frame.directions.value)
        coordinates, residual = basis.decompose_codes(z)
        log_joint = gaussian.compute_pairwise_log_density(
            coordinates, mixture.means.value, mixture.variances.value
        )
        log_weights = ops.log(mixture.masses / ops.sum(mixture.masses))
        residual_dim = z.shape[-1] - coordinates.shape[-1]
        return (
            ops.logsumexp(log_joint + log_weights, axis=1)
            - ops.sum(0.5 * ops.square(residual) + ops.log(basis.scale), axis=1)
            - 0.5 * residual_dim * gaussian.LOG_2PI
        )

    def _estimate_entropy(
        self, z: Tensor, mean: Tensor, stddev: Tensor, posterior_score: Tensor, training: bool
    ) -> tuple[Tensor, Tensor]:
        """The estimate of -E[log q(z)], and the loss that trains both h and the encoder.

        `posterior_score` is ∇ log q(z|x) at `z`. In training, this also updates the basis and r.
        """
        detached_z = ops.stop_gradient(z)
        noise_variance = ops.mean(ops.square(stddev), axis=0)
        basis = self.frame.get_basis(detached_z, noise_variance)
        coordinates, residual = basis.decompose_codes(detached_z)
        projected_variance = basis.project_variance(noise_variance[None])[0]
        mixture = self.mixture.get_mixture(coordinates, projected_variance)
        log_joint = gaussian.compute_pairwise_log_density(
            coordinates, mixture.means, mixture.variances
        )
        log_joint = log_joint + ops.log(mixture.weights)
        log_r = ops.logsumexp(log_joint, axis=1)
        responsibility = ops.exp(log_joint - log_r[:, None])
        if training:
            next_basis = self.frame.update_basis(
                basis, detached_z, coordinates, residual, noise_variance
            )
            transform = functools.partial(basis.transform_moments, next_basis)
            self.mixture.update_mixture(
                mixture, coordinates, responsibility, projected_variance, transform
            )

        # r is the mixture in the principal subspace, times a standard normal for the residual.
        residual_dim = z.shape[-1] - coordinates.shape[-1]
        entropy = (
            ops.sum(0.5 * ops.mean(ops.square(residual), axis=0) + ops.log(basis.scale))
            + 0.5 * residual_dim * gaussian.LOG_2PI
            - ops.mean(log_r)
        )
        projected_z = basis.project_codes(z)  # Unlike `coordinates`, it has a gradient.
        mixture_score = mixture.compute_score(coordinates, responsibility)
        loss = compute_path_surrogate(z, posterior_score, -residual / basis.scale)
        loss = loss + compute_path_surrogate(projected_z, 0.0, mixture_score)
        if not self.network:
            return entropy, loss

        draw_count = self._get_draw_count(ops.shape(z)[0])
        proposal_mean = basis.project_codes(mean[:draw_count])
        proposal_variance = basis.project_variance(ops.square(stddev[:draw_count]))
        mean_correction, log_partition = self._evaluate_correction(
            projected_z, mixture, draw_count, proposal_mean, proposal_variance, training
        )
        kl_bound = mean_correction - self.log_term(log_partition, training=training)
        log_partition_penalty = self.LOG_PARTITION_WEIGHT * ops.square(log_partition)
        return entropy - kl_bound, loss - kl_bound + log_partition_penalty

    def _get_draw_count(self, batch_size: Any) -> Any:
        count = batch_size // self.SAMPLES_PER_DRAW[self.components >= self.LARGE_MIXTURE_SIZE]
        minimum, maximum = self.DRAW_COUNT_RANGE
        if isinstance(count, int):
            return min(max(count, minimum), maximum)
        return ops.clip(count, minimum, maximum)  # TensorFlow's batch size can be a tensor.

    def _evaluate_correction(
        self,
        coordinates: Tensor,
        mixture: Mixture,
        draw_count: Any,
        mean: Tensor,
        variance: Tensor,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        """E_q[h] at `coordinates`, and log E_r[exp h] by multiple importance sampling.

        Draws from r alone would miss the maxima of h, which lie at the codes, and the encoder
        would exploit that. The posteriors N(`mean`, `variance`) are therefore a second proposal.
        """
        seed_generator = self.noise_source.get_seed_generator(training)
        # One draw serves all three uses, since each adds 150 operations to the step.
        noise = sampling.sample_normal((2 * draw_count + 1, mean.shape[1]), seed_generator)
        posterior_points = mean + ops.sqrt(variance) * noise[: ops.shape(mean)[0]]
        offset = 0.5 + 0.5 * ops.erf(noise[-1, 0] / math.sqrt(2))
        mixture_points = mixture.transform_noise(noise[draw_count:-1], offset)
        points = ops.concatenate([mixture_points, posterior_points])
        # One call covers both proposals: for two of equal shape XLA materializes a slow broadcast.
        log_densities = gaussian.compute_pairwise_log_density(
            points,
            ops.concatenate([mixture.means, mean]),
            ops.concatenate([mixture.variances, variance]),
        )
        log_joint = log_densities[:, : self.components] + ops.log(mixture.weights)
        log_r = ops.logsumexp(log_joint, axis=1)
        log_posteriors = ops.logsumexp(log_densities[:, self.components :], axis=1)
        log_draw_count = ops.log(ops.cast(draw_count, "float32"))
        log_weights = ops.log_softmax(log_r - ops.logaddexp(log_r + log_draw_count, log_posteriors))

        center, scale = mixture.compute_moments()
        inputs = (ops.concatenate([coordinates, points]) - center) / scale
        outputs = apply_layers(self.network, inputs)[:, 0]
        h = self.MAX_CORRECTION * ops.tanh(outputs / self.MAX_CORRECTION)
        batch_size = ops.shape(coordinates)[0]
        return ops.mean(h[:batch_size]), ops.logsumexp(h[batch_size:] + log_weights)


@register_serializable
class FittedAnchorCritic(AnchoredCritic):
    """The anchored critic for encoders without a density: it fits q(z|x) to two codes per sample.

    The fit is a Student-t with a shared covariance. It misses information in the shape of each
    sample's noise, so the logged rate is a lower bound instead: InfoNCE between the two codes,
    at most the log of the batch size. That is the maximum over four temperatures on one batch,
    so it can exceed the rate by sampling error, especially for small batches.

    Args:
        components: The number of diagonal Gaussians that model the marginal q(z).
        hidden: The hidden widths of the network that corrects that mixture.
        rank: The number of principal directions that the mixture and the network model.
        momentum: The momentum of the moving average.
        seed: The seed of the draws from the mixture.

    Example:
        >>> layer = mine_ib.Bottleneck(mine_ib.AdditiveNoiseEncoder(None, 4, output_noise=False))
        >>> type(layer.penalty).__name__
        'FittedAnchorCritic'
    """

    needs_density = False
    needs_second_draw = True
    tracks_rate = False
    supports_positions = False

    DEGREES_OF_FREEDOM = 8.0
    """Of the Student-t. Its heavy tails accommodate samples whose noise scales differ."""

    WHITENING_STEP_SIZE = 0.03
    """The step size of the whitening matrix, which has to track the changing encoder."""

    MAX_WHITENING_UPDATE = 0.5
    """The maximum relative norm of one update. Below 1, the whitening matrix stays invertible."""

    NOISE_FLOOR = 1e-6
    """The minimum noise variance relative to E[z²]. It bounds the gain of noise-free directions."""

    INVERSE_TEMPERATURES = (0.0, 0.1, 0.3, 1.0)
    """The InfoNCE score multipliers. If noise scales differ, a low one gives a tighter bound."""

    def build(self, code_shape: Code) -> None:
        super().build(code_shape)
        shape = (code_shape.z[-1],) * 2
        self.whitening = self.add_state("whitening", shape, keras.initializers.Identity())

    def call(self, code: Code, training: bool = False) -> Reading:
        whitening = ops.copy(self.whitening)
        first = ops.matmul(code.z, whitening)
        second = ops.matmul(code.second, whitening)
        difference = ops.stop_gradient(first - second)
        latent_dim = first.shape[-1]
        distance = 0.5 * ops.sum(ops.square(difference), axis=1, keepdims=True)
        variance = (self.DEGREES_OF_FREEDOM + distance) / (self.DEGREES_OF_FREEDOM + latent_dim)
        if training:
            residual = difference / ops.sqrt(2.0 * variance)
            self._update_whitening(whitening, residual, ops.stop_gradient(code.z))

        codes = ops.concatenate([first, second])
        score = ops.concatenate([-difference, difference]) / ops.tile(variance, (2, 1))
        stddev = ops.sqrt(ops.tile(variance, (2, latent_dim)))
        _, loss = self._estimate_entropy(codes, ops.stop_gradient(codes), stddev, score, training)
        return Reading(self._compute_info_nce(first[:MAX_NEGATIVES], second[:MAX_NEGATIVES]), loss)

    def _update_whitening(self, whitening: Tensor, residual: Tensor, z: Tensor) -> None:
        """Move the covariance of `residual`, the whitened noise, towards the identity."""
        covariance = ops.matmul(ops.transpose(residual), residual) / get_batch_size(residual)
        gram = ops.matmul(ops.transpose(whitening), whitening)
        floor = self.NOISE_FLOOR * ops.mean(ops.square(z)) * gram
        error = covariance + floor - ops.eye(residual.shape[-1])
        error_norm = ops.sqrt(ops.sum(ops.square(error)))
        step_size = ops.minimum(self.WHITENING_STEP_SIZE, self.MAX_WHITENING_UPDATE / error_norm)
        updated = whitening - step_size * ops.matmul(whitening, error)
        assign_if(ops.isfinite(ops.sum(updated)), self.whitening, updated)

    def _compute_info_nce(self, first: Tensor, second: Tensor) -> Tensor:
        """The InfoNCE bound between two whitened codes per sample, at the best temperature."""
        distance = 0.5 * ops.sum(ops.square(first[:, None] - second[None]), axis=-1)
        exponent = -0.5 * (self.DEGREES_OF_FREEDOM + first.shape[-1])
        scores = exponent * ops.log1p(distance / self.DEGREES_OF_FREEDOM)
        tempered = [multiplier * scores for multiplier in self.INVERSE_TEMPERATURES]
        bounds = [
            ops.mean(ops.diagonal(s) - mi_bounds.compute_log_mean_exp(s, axis=1)) for s in tempered
        ]
        return ops.max(ops.stack(bounds))
