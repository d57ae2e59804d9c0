"""A Gaussian decoder and its loss, for regression."""

import math
from typing import Any, ClassVar

import keras
from keras import ops

from mine_ib.ops import gaussian, mi_bounds
from mine_ib.saving import stored_formats
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.utils.checks import check_count, check_number
from mine_ib.utils.tensors import Tensor

LOG_STDDEV_GAIN = 4.0
"""The multiplier on the step size of log σ under Adam and other optimizers with normalized steps.
At typical learning rates σ would otherwise take thousands of steps to shrink tenfold."""


@register_serializable
class GaussianDecoder(Float32Layer):
    """A Gaussian p(y|z) for `GaussianNLL`: a linear mean, and one learned σ for each target.

    The output has shape (samples, 2·units): the means, then the standard deviations. σ does not
    depend on z, which would stall the bottleneck's training.

    Args:
        units: The number of targets.
        offset: The approximate mean of the targets, for targets that are not standardised.
        scale: Their approximate standard deviation.

    Example:
        >>> tuple(mine_ib.GaussianDecoder(units=3)(keras.ops.ones((5, 8))).shape)
        (5, 6)
    """

    VARIABLE_DEFAULTS: ClassVar = {"start": math.nan}

    def __init__(
        self, units: int = 1, offset: float = 0.0, scale: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.units = check_count("units", units)
        self.offset = check_number("offset", offset, -math.inf)
        self.scale = check_number("scale", scale, above=True)
        self.mean_head = keras.layers.Dense(units, dtype="float32")

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.mean_head.build(input_shape)
        self.log_stddev = self.add_weight(
            name="log_stddev", shape=(self.units,), initializer="zeros"
        )
        self.start = self.add_state("start", (self.units,))

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        stored_formats.migrate_log_stddev_origin(self.start, self.log_stddev)

    def call(self, z: Tensor) -> Tensor:
        mean = self.offset + self.scale * self.mean_head(z)
        # Dividing the gradient by the squared multiplier keeps the step size of plain SGD.
        change = mi_bounds.scale_gradient(self.log_stddev - self.start, LOG_STDDEV_GAIN**-2)
        stddev = self.scale * ops.exp(self.start + LOG_STDDEV_GAIN * change) * ops.ones_like(mean)
        return ops.concatenate([mean, stddev], axis=-1)


@register_serializable
class GaussianNLL(keras.losses.Loss):
    """-log N(y; mean, σ²), summed over the targets, for outputs of the form [means, σs].

    Args:
        name: The loss's name.
        reduction: The reduction over samples, as for any Keras loss.
        dtype: The dtype of the computation.

    Example:
        >>> round(float(mine_ib.GaussianNLL()(np.zeros((1, 1)), np.array([[0.0, 1.0]]))), 3)
        0.919
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_true.shape) == 1:
            y_true = y_true[:, None]
        if y_pred.shape[-1] != 2 * y_true.shape[-1]:
            raise ValueError(
                "GaussianNLL requires a mean and a standard deviation for each target, as from "
                f"GaussianDecoder. Received: y of shape {y_true.shape}, output of {y_pred.shape}"
            )
        mean, stddev = ops.split(y_pred, 2, axis=-1)
        return -gaussian.compute_log_density((y_true - mean) / stddev, stddev)
