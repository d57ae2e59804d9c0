"""MINE: the Donsker-Varadhan bound with the moving-average gradient (Belghazi et al. 2018)."""

import dataclasses
import importlib
import math
from typing import Any

import keras
from keras import ops

from mine_ib.layers.critics import get_critic
from mine_ib.ops import mi_bounds, sampling
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.utils.checks import check_number
from mine_ib.utils.keras_internals import LossReadHook
from mine_ib.utils.tensors import Nest, Tensor, assign_if, get_batch_size, make_symbolic_inputs

MAX_NEGATIVES = 256
"""The maximum number of negatives per sample, which keeps the cost linear in large batches."""

LOG_PARTITION_TOLERANCE = 5.0
"""The log-partition penalty is zero within this many nats of 0. That exceeds the sampling error of
a small batch, so the penalty does not bias the gradient."""

LOG_PARTITION_WEIGHT = 0.1
"""The weight of the log-partition penalty. It only has to stop a slow drift."""

MAX_LOG_PARTITION_EXCESS = 1e6
"""Keeps the squared penalty finite when all scores are masked."""


class LogPartitionEMA(Float32Layer):
    """Returns the log-partition estimate log mean exp T with MINE's bias-corrected gradient.

    In training, the gradient of mean exp T is divided by its exponential moving average instead of
    its batch value. The average is stored in log space.

    Args:
        momentum: The decay of the moving average.
    """

    def __init__(self, momentum: float = 0.99, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < check_number("momentum", momentum) < 1:
            raise ValueError(f"`momentum` must lie between 0 and 1. Received: momentum={momentum}")
        self.momentum = momentum
        self.log_average = self.add_state("log_average")
        self.updates = self.add_state("updates")
        self.built = True

    def call(self, log_partition: Tensor, training: bool = False) -> Tensor:
        if not training:
            return log_partition
        value = ops.stop_gradient(log_partition)
        # The first updates compute an arithmetic mean, so the initial value has zero weight.
        momentum = ops.minimum(self.updates / (self.updates + 1.0), self.momentum)
        log_average = ops.logaddexp(
            self.log_average + ops.log(momentum), value + ops.log(1.0 - momentum)
        )
        # False for NaN, for overflow, and for a batch whose scores are all masked.
        is_valid = ops.abs(value) < -mi_bounds.MASKED_SCORE / 2
        assign_if(is_valid, self.log_average, log_average)
        assign_if(is_valid, self.updates, self.updates + 1.0)
        log_normalizer = ops.stop_gradient(ops.where(is_valid, log_average, value))
        return mi_bounds.replace_gradient(log_partition, ops.exp(log_partition - log_normalizer))


def _compute_log_partition_penalty(log_partition: Tensor, tolerance: float) -> Tensor:
    """A zero-valued loss whose gradient keeps `log_partition` within `tolerance` of 0.

    The bound is invariant to a constant added to T, but the corrected gradient is not: if the
    moving average lags behind T, that gradient can make T diverge.
    """
    excess = ops.clip(ops.abs(log_partition) - tolerance, 0.0, MAX_LOG_PARTITION_EXCESS)
    return mi_bounds.replace_gradient(ops.zeros(()), LOG_PARTITION_WEIGHT * ops.square(excess))


def compute_critic_scores(
    critic: keras.layers.Layer,
    x: Nest,
    z: Nest,
    seed_generator: keras.random.SeedGenerator,
    training: bool = False,
) -> tuple[Tensor, Tensor]:
    """The scores of positive pairs, (samples,), and of negative pairs, (samples, negatives).

    A separable critic scores up to `MAX_NEGATIVES` negatives per sample. Any other critic scores
    one, from a random cyclic shift of `z`.
    """
    if hasattr(critic, "embed"):  # A separable critic.
        f, g = critic.embed(x, z)
        pairs = ops.matmul(f, ops.transpose(g[:MAX_NEGATIVES]))
        return ops.sum(f * g, axis=-1), mi_bounds.mask_diagonal(pairs)
    batch_size = ops.shape(keras.tree.flatten(x)[0])[0]
    uniform = sampling.sample_uniform((1,), seed_generator)
    shift = 1 + ops.cast(uniform * ops.cast(batch_size - 1, "float32"), "int32")
    indices = ops.mod(ops.arange(batch_size, dtype="int32") + shift, batch_size)
    # Positives and negatives share one call, so batch statistics cannot distinguish them.
    x = keras.tree.map_structure(lambda t: ops.concatenate([t, t]), x)
    z = keras.tree.map_structure(lambda t: ops.concatenate([t, ops.take(t, indices, axis=0)]), z)
    scores = ops.cast(critic([x, z], training=training), "float32")
    if math.prod(scores.shape[1:]) != 1:
        raise ValueError(
            f"`critic` must return one score per sample. Received: shape={scores.shape}"
        )
    scores = ops.reshape(scores, (2, -1))
    return scores[0], ops.where(batch_size > 1, scores[1], mi_bounds.MASKED_SCORE)[:, None]


@dataclasses.dataclass
class _LossUsage:
    """Whether the caller has read the critic loss of one call from `losses`."""

    is_read: bool = False


def _attach_critic_loss(estimate: Tensor, critic_loss: Tensor, usage: _LossUsage) -> Tensor:
    """`estimate`, which also backpropagates into `critic_loss` unless `usage.is_read`.

    The backward pass checks `usage`, since the caller reads `losses` after the forward pass. The
    absolute value makes the critic maximise the bound for either sign of `estimate` in the loss.
    """

    def compute_gradients(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
        gradient = args[-1] if upstream is None else upstream  # PyTorch passes it by keyword.
        return gradient, ops.zeros_like(gradient) if usage.is_read else ops.abs(gradient)

    if keras.backend.backend() == "jax":  # `custom_gradient` would trace it in the forward pass.
        identity = importlib.import_module("jax").custom_vjp(lambda value, _: value)
        identity.defvjp(lambda value, _: (value, None), compute_gradients)
    else:
        identity = ops.custom_gradient(lambda value, _: (value * 1.0, compute_gradients))
    return identity(estimate, critic_loss)


@register_serializable
class MINE(LossReadHook, Float32Layer):
    """Estimates a lower bound on I(X;Z) between two tensors of your own model.

        I(X;Z) >= E_joint[T(x, z)] - log E_marginals[exp T(x, z)]

    `layer(x, z)` returns the batch's bound, in nats. You can add it to a loss with either sign:
    the gradient of the critic T always maximises the bound. That gradient comes from the layer's
    `losses` if the training step reads them, as `fit` does, and otherwise from the returned bound.
    `training=True` adds the moving-average correction, and `training=False` freezes the critic.

    Maximising a lower bound is valid. Minimising one lets the model encode information that the
    critic fails to detect, so use `Bottleneck` for compression.

    Args:
        critic: "concat", "paper", "separable", or a layer that maps `[x, z]` to a score per sample.
        beta: Adds `beta` × the bound to the model's loss. Negative values maximise the bound.
        passthrough: Return z instead of the bound, for use inside a functional model.
        momentum: The momentum of the moving average of mean exp T.
        seed: The seed of the negative pairs.

    Example:
        >>> bound = MINE()(ops.ones((8, 3)), ops.ones((8, 2)))
        >>> abs(round(float(ops.stop_gradient(bound)), 4))
        0.0

    Reference: Belghazi et al. 2018, "Mutual Information Neural Estimation".
    """

    def __init__(
        self,
        critic: str | keras.layers.Layer = "concat",
        beta: float = 0.0,
        passthrough: bool = False,
        momentum: float = 0.99,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.critic = get_critic(critic)
        self.beta = check_number("beta", beta, -math.inf)
        self.passthrough = passthrough
        self.momentum = momentum
        self.seed = seed
        self.log_term = LogPartitionEMA(momentum)
        self.noise_source = sampling.NoiseSource(seed)
        self._loss_usage = _LossUsage()

    def on_losses_read(self) -> None:
        # All calls since the last read share one object, so a shared layer is covered too.
        self._loss_usage.is_read = True

    def build(self, x_shape: Nest, z_shape: Nest) -> None:
        self.critic([make_symbolic_inputs(x_shape), make_symbolic_inputs(z_shape)])

    def compute_output_shape(self, x_shape: Nest, z_shape: Nest) -> Nest:
        return z_shape if self.passthrough else ()

    def bound(
        self,
        x: Nest,
        z: Nest,
        training: bool = False,
        slack: float | None = LOG_PARTITION_TOLERANCE,
    ) -> Tensor:
        """The bound from one forward pass, with gradients for both the critic and the inputs.

        It is 0 for a batch of one sample, or if the scores overflow. `slack` is the tolerance of
        the log-partition penalty, in nats. `slack=None` disables that penalty.
        """
        seed_generator = self.noise_source.get_seed_generator(training)
        joint, marginal = compute_critic_scores(self.critic, x, z, seed_generator, training)
        log_partition = mi_bounds.compute_log_mean_exp(marginal)
        value = ops.mean(joint) - self.log_term(log_partition, training=training)
        if slack is not None:
            value = value - _compute_log_partition_penalty(log_partition, slack)
        is_valid = ops.logical_and(get_batch_size(joint) > 1, ops.isfinite(value))
        return ops.where(is_valid, value, 0.0)

    def call(self, x: Nest, z: Nest, training: bool | None = None) -> Nest:
        frozen = [(v, ops.stop_gradient(ops.convert_to_tensor(v))) for v in self.variables]
        with keras.StatelessScope(frozen, initialize_variables=False):
            estimate = self.bound(x, z, bool(training), slack=None)
        if self.beta:
            self.add_loss(self.beta * estimate)
        if training or training is None:
            detached_x, detached_z = keras.tree.map_structure(ops.stop_gradient, (x, z))
            bound = self.bound(detached_x, detached_z, bool(training))
            critic_loss = mi_bounds.replace_gradient(ops.zeros(()), -bound)
            self.add_loss(critic_loss)
            if self._loss_usage.is_read:
                self._loss_usage = _LossUsage()
            estimate = _attach_critic_loss(estimate, critic_loss, self._loss_usage)
        return z if self.passthrough else estimate
