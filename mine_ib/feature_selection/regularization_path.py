"""The regularization path: one training run in which β rises until the channels close."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from mine_ib.data.preprocessing import LINE, RAMP
from mine_ib.feature_selection.channel_map import KNOT_GAIN
from mine_ib.feature_selection.channel_subset import MAX_BATCH_VALUES, ChannelSubset
from mine_ib.feature_selection.duplicate_channels import merge_duplicate_units
from mine_ib.feature_selection.log_loss import LogLoss
from mine_ib.feature_selection.rates import CAPACITY_MOMENTUM, compute_rate_gradient
from mine_ib.ops import mlp
from mine_ib.ops.adam import Adam

MIN_RATE_KNEE = 2.0
"""The `knee` of `ChannelRates` that minimizes the total rate."""

MIN_COLUMNS_KNEE = 0.2
"""The `knee` of `ChannelRates` that minimizes the number of open channels."""

OPEN_CAPACITY = 0.05
"""A channel with this capacity, in nats, counts as half open."""


@dataclasses.dataclass(frozen=True)
class PathConfig:
    """The hyperparameters of a regularization path.

    The path size is the total capacity in nats, or the soft count of open channels.

    Attributes:
        final_count: The number of open channels to end with, or None to end near rate 0.
        hidden: The widths of the decoder's hidden layers. Without any, numbers have linear codes.
        shrink_slopes: Whether `min_z_score` also applies to the linear term of a number.
        encoder_gain: Multiplies the encoder's weights, and so its initial codes and its step size.
        code_scale: Scales the codes, whose means reach several units, to the decoder's range.
        batch_size: Samples per step.
        steps_per_epoch: Steps between two updates of β.
        warmup_epochs: Epochs at a constant, low β, in which the decoder learns interactions. The
            encoder is linear during their first half.
        annealing_epochs: Epochs in which β is controlled to shrink the path size.
        learning_rate: Adam's learning rate, high because a path has at most 3,000 steps.
        initial_beta: The warm-up β for one channel. It is divided by the root of their number.
        beta_range: Limits on the integral term, which prevent wind-up.
        size_offset: Added to the path size, which then falls geometrically above this value and
            linearly below it.
        final_capacity: The final total capacity in nats, when no channel count is requested.
        integral_gain: Change of log β per epoch and per unit of log-size error.
        integral_limits: Limits on that change. β falls slowly, since channels seldom reopen.
        proportional_gain: Immediate change of log β per unit of error, which damps oscillation.
        proportional_limits: Limits on that change.
        min_z_score: An encoder weight stays at 0 unless its gradient is this many standard errors
            from 0. This keeps high-cardinality columns from overfitting.
        merge_interval: Epochs between two searches for duplicate units.
        merge_sample_size: Approximate number of rows used in that search.
    """

    final_count: int | None = None
    hidden: tuple[int, ...] = (128, 128)
    shrink_slopes: bool = True
    encoder_gain: float = 1.0
    code_scale: float = 0.5
    batch_size: int = 256
    steps_per_epoch: int = 25
    warmup_epochs: int = 24
    annealing_epochs: int = 96
    learning_rate: float = 0.012
    initial_beta: float = 0.007
    beta_range: tuple[float, float] = (1e-6, 3.0)
    size_offset: float = 2.0
    final_capacity: float = 0.1
    integral_gain: float = 0.7
    integral_limits: tuple[float, float] = (-0.1, 0.25)
    proportional_gain: float = 2.0
    proportional_limits: tuple[float, float] = (-1.0, 1.0)
    min_z_score: float = 2.0
    merge_interval: int = 4
    merge_sample_size: int = 500


class Snapshot(NamedTuple):
    """The state after one epoch. The weights are exponential moving averages over epochs.

    Attributes:
        kernel: The encoder's weight of each feature of the `ChannelSubset`.
        decoder: The decoder's weights.
        variance: The residual variance of a regression's standardised target.
        capacities: The Gaussian capacity of each channel, in nats.
    """

    beta: float
    kernel: np.ndarray
    decoder: mlp.Weights
    variance: float
    capacities: np.ndarray


class Path(NamedTuple):
    """The snapshots of a run, from the highest rate down."""

    subset: ChannelSubset
    config: PathConfig
    snapshots: list[Snapshot]


def compute_open_fractions(capacities: np.ndarray) -> np.ndarray:
    return capacities / (capacities + OPEN_CAPACITY)


class PathController:
    """A PI controller of β that shrinks the path size by a constant factor per epoch."""

    def __init__(self, channel_count: int, config: PathConfig) -> None:
        self.config = config
        self.beta = self.base_beta = config.initial_beta / math.sqrt(channel_count)

    def update_beta(self, epoch: int, capacities: np.ndarray) -> None:
        """Set `beta` for the epoch after `epoch`, which ended with `capacities`."""
        config = self.config
        sizes = compute_open_fractions(capacities) if config.final_count else capacities
        size = float(sizes.sum()) + config.size_offset
        progress = (epoch + 1 - config.warmup_epochs) / config.annealing_epochs
        if progress <= 0:
            self.initial_size = size
            return
        final_size = (config.final_count or config.final_capacity) + config.size_offset
        final_ratio = min(final_size / self.initial_size, 1)
        error = math.log(size / self.initial_size) - progress * math.log(final_ratio)
        factor = math.exp(np.clip(config.integral_gain * error, *config.integral_limits))
        self.base_beta = float(np.clip(self.base_beta * factor, *config.beta_range))
        correction = np.clip(config.proportional_gain * error, *config.proportional_limits)
        self.beta = self.base_beta * math.exp(correction)


class PathTrainer:
    """Trains the distributed bottleneck in NumPy, so that nothing is compiled.

    Args:
        subset: The channels.
        kernel: The initial weight of each feature of `subset`.
        output_count: The number of classes, or 1 for a regression.
        config: The hyperparameters.
        rng: Draws the decoder's initial weights, the batches and the noise.
    """

    def __init__(
        self,
        subset: ChannelSubset,
        kernel: np.ndarray,
        output_count: int,
        config: PathConfig,
        rng: np.random.Generator,
    ) -> None:
        self.subset = subset
        self.config = config
        self.rng = rng
        decoder = mlp.initialize_weights([len(subset.units), *config.hidden, output_count], rng)
        if not config.hidden:  # A weight of the wrong sign would close its channel.
            decoder[0][:] = 0
        self.optimizer = Adam([kernel, *decoder], config.learning_rate)
        self.kernel, *self.decoder = self.optimizer.weights
        self.feature_gains = config.encoder_gain * (subset.basis != RAMP).astype("float32")
        self.loss = LogLoss()
        self.capacities = np.zeros(len(subset.channels))

    def fit_path(self, matrix: np.ndarray, y: np.ndarray) -> Path:
        """Train on preprocessed rows, and record every second epoch of the annealing."""
        config = self.config
        controller = PathController(len(self.capacities), config)
        path = Path(self.subset, config, [])
        is_cached = len(y) * len(self.kernel) <= 8 * MAX_BATCH_VALUES
        x = self.subset.expand_features(matrix) if is_cached else matrix
        average = [weight.copy() for weight in self.optimizer.weights]
        knot_gain = KNOT_GAIN * config.encoder_gain if config.hidden else 0
        for epoch in range(config.warmup_epochs + config.annealing_epochs):
            beta = controller.beta
            for rows in self.rng.integers(len(y), size=(config.steps_per_epoch, config.batch_size)):
                features = x[rows] if is_cached else self.subset.expand_features(x[rows])
                self._train_step(features, y[rows], beta)
            if epoch >= config.warmup_epochs // 2:
                self.feature_gains[self.subset.basis == RAMP] = knot_gain
                self._sparsify_encoder(matrix, epoch)
            weights = [self.kernel * self.feature_gains, *self.decoder]
            average = [0.5 * (a + b) for a, b in zip(average, weights, strict=True)]
            annealing_epoch = epoch + 1 - config.warmup_epochs
            if annealing_epoch >= 0 and annealing_epoch % 2 == 0:  # Halves the evaluation time.
                path.snapshots.append(
                    Snapshot(beta, average[0], average[1:], self.loss.variance, self.capacities)
                )
            controller.update_beta(epoch, self.capacities)
        return path

    def _train_step(self, features: np.ndarray, y: np.ndarray, beta: float) -> None:
        subset, scale = self.subset, self.config.code_scale
        means, slopes = subset.project_features(features, self.kernel * self.feature_gains)
        noise = self.rng.standard_normal(means.shape, np.float32)
        activations = mlp.compute_activations(self.decoder, scale * (means + noise))
        gradient = self.loss.compute_gradient(activations[-1], y)
        gradients, gradient = mlp.backpropagate(self.decoder, activations, gradient)
        knee = MIN_COLUMNS_KNEE if self.config.final_count else MIN_RATE_KNEE
        rate_gradient, capacities = compute_rate_gradient(means, noise, subset.unit_channels, knee)
        gradient = slopes * (scale * gradient @ self.decoder[0].T + beta * rate_gradient)
        kernel_gradient = np.einsum("ij,ij->j", features, gradient.take(subset.feature_units, 1))
        self.optimizer.apply_gradients([kernel_gradient * self.feature_gains, *gradients])
        self.capacities = CAPACITY_MOMENTUM * self.capacities + (1 - CAPACITY_MOMENTUM) * capacities

    def _sparsify_encoder(self, matrix: np.ndarray, epoch: int) -> None:
        """Soft-threshold the encoder's weights, and merge duplicate units."""
        config, subset = self.config, self.subset
        # An Adam step is the mean gradient divided by its root mean square over batches. The
        # threshold is therefore one epoch's movement of a weight whose z-score is `min_z_score`.
        snr = config.min_z_score * math.sqrt(config.batch_size / len(matrix))
        threshold = config.steps_per_epoch * config.learning_rate * snr / math.hypot(1, snr)
        is_shrunk = (subset.basis != LINE) | config.shrink_slopes
        self.kernel -= np.clip(self.kernel, -threshold, threshold) * is_shrunk
        if epoch % config.merge_interval == 0:
            sample = matrix[:: len(matrix) // config.merge_sample_size + 1]
            means = subset.compute_means(sample, self.kernel * self.feature_gains)
            self.kernel *= merge_duplicate_units(means, self.decoder[0])[subset.feature_units]


def rank_channels(snapshots: list[Snapshot]) -> np.ndarray:
    """Return the subset's channels in descending order of the time for which they stayed open."""
    capacities = np.array([snapshot.capacities for snapshot in snapshots])
    return np.argsort(-np.sum(compute_open_fractions(capacities) ** 2, axis=0), kind="stable")
