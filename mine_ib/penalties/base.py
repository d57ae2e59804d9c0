"""The base class of penalties, and their result type."""

from typing import Any, NamedTuple

import keras
from keras import ops

from mine_ib.layers.likelihood import Likelihood
from mine_ib.ops import mi_bounds
from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.tensors import Tensor, get_batch_size


class Reading(NamedTuple):
    """A penalty's result for one batch: the rate estimate and the surrogate loss.

    Attributes:
        rate: The value to log, in nats per sample.
        loss: The loss to minimise. The penalty's weights receive its gradient, and the encoder
            β times its gradient. Its value is never logged.

    Example:
        >>> mine_ib.Reading(rate=2.0, loss=0.5).rate
        2.0
    """

    rate: Tensor
    loss: Tensor


class Penalty(Float32Layer):
    """Base class of penalties: a layer that maps a `Code` to its rate in nats per sample.

    Implement `call(self, code, training=False)`. Return a scalar, or a `Reading` if the logged
    value differs from the loss. Store each constructor argument in an attribute of the same name,
    so that the penalty is saved with the model.

    Attributes:
        needs_density: Whether it reads `code.mean`, `code.stddev` or `code.noise`.
        needs_second_draw: Whether it reads `code.second`.
        needs_labels: Whether it reads `code.y`.
        tracks_rate: Whether its value is close to I(X;Z), as `target_rate` requires.
        prices_whole_rate: Whether it penalises all of I(X;Z), so that β >= 1 collapses the code.
        supports_positions: Whether it implements `compute_log_marginal`, and its value is the mean
            of log q(z|x) - log r(z). The sum of that over positions bounds a per-position rate.
        learning_rate: The learning rate of the default optimizer for its weights.

    Example:
        >>> class SquaredMean(Penalty):
        ...     def call(self, code):
        ...         return 0.5 * ops.mean(ops.sum(ops.square(code.mean / code.stddev), axis=-1))
    """

    needs_density = True
    needs_second_draw = False
    needs_labels = False
    tracks_rate = False
    prices_whole_rate = True
    supports_positions = False
    learning_rate = 3e-3

    def configure_task(self, outputs: int, likelihood: Likelihood | None) -> None:
        """Adapt to the model's task, or raise if the penalty does not support it.

        `InformationBottleneck` calls this with its output dimension `outputs` before it builds the
        penalty, and again with the `likelihood` of its compiled loss before it trains.
        """

    def compute_log_marginal(self, z: Tensor) -> Tensor:
        """log r(z) for each row of `z`, where r is the penalty's model of the codes' density."""
        raise NotImplementedError

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(())  # Avoids a trace of `call` when the model is built.

    def get_build_config(self) -> None:
        return None  # The bottleneck builds its penalty.


def compute_path_surrogate(z: Tensor, posterior_score: Tensor, marginal_score: Tensor) -> Tensor:
    """A scalar whose gradient is the path derivative of mean[log q(z|x) - log r(z)] through `z`.

    The two scores are ∇ log q(z|x) and ∇ log r(z). The omitted score-function term has zero mean,
    and is the only gradient noise in an inactive latent dimension (Roeder et al. 2017).
    """
    surrogate = mi_bounds.scale_gradient(z, posterior_score - marginal_score)
    return ops.sum(surrogate) / get_batch_size(z)
