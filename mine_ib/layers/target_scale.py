"""Target standardisation, which makes regression defaults independent of the targets' units."""

import math
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.tensors import Tensor, to_numpy

PROBE_SHIFT = 3.0
"""The shift, in standard deviations, that tests a loss for translation invariance."""


class TargetScale(Float32Layer):
    """offset + scale × the decoder's output, so that the decoder predicts standardised targets."""

    VARIABLE_DEFAULTS: ClassVar = {"offset": 0.0, "scale": 1.0}

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        return previous_mask

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.offset = self.add_state("offset", input_shape[-1:])  # type: ignore[arg-type]
        self.scale = self.add_state("scale", value=1.0)

    def call(self, output: Tensor) -> Tensor:
        return ops.cast(self.offset + self.scale * ops.cast(output, "float32"), output.dtype)

    def to_keras_layers(self) -> list[keras.layers.Layer]:
        """The same affine map in built-in layers: one `Rescaling`, or none for the identity."""
        scale, offset = to_numpy((self.scale, self.offset))
        is_identity = scale == 1 and not offset.any()
        return [] if is_identity else [keras.layers.Rescaling(float(scale), offset.tolist())]


def find_linear_head(decoder: keras.layers.Layer) -> keras.layers.Dense | None:
    """The decoder's last layer if it is a `Dense` without activation, and otherwise None."""
    while getattr(decoder, "inputs", None) is not None or isinstance(decoder, keras.Sequential):
        if not decoder.layers:
            return None
        decoder = decoder.layers[-1]
    is_linear = (
        type(decoder) is keras.layers.Dense and decoder.activation is keras.activations.linear
    )
    return decoder if is_linear else None


def compute_target_scaling(loss: Any, y: np.ndarray) -> tuple[np.ndarray, float, float] | None:
    """The targets' means, their pooled standard deviation, and the loss normalizer.

    The normalizer is the loss of predicting the mean, divided by that loss for standardised
    targets. The result is None unless `loss` is translation invariant, as MSE and MAE are.
    """
    offset = y.reshape(-1, y.shape[-1]).mean(axis=0, dtype=float)
    scale = math.sqrt(np.mean(np.square(y - offset)))
    if not scale:
        return None

    def compute_constant_loss(targets: np.ndarray, prediction: float) -> float:
        pair = (ops.convert_to_tensor(a, "float32") for a in (targets, 0 * targets + prediction))
        return float(np.mean(to_numpy(keras.losses.get(loss)(*pair))))

    standardized = (y - offset) / scale
    try:
        standard_loss = compute_constant_loss(standardized, 0.0)
    except RuntimeError:  # PyTorch's binary cross-entropy rejects targets outside [0, 1].
        return None
    shifted_loss = compute_constant_loss(standardized + PROBE_SHIFT, PROBE_SHIFT)
    if not (standard_loss > 0 and math.isclose(shifted_loss, standard_loss, rel_tol=1e-4)):
        return None
    return offset, scale, compute_constant_loss(y - offset, 0.0) / standard_loss
