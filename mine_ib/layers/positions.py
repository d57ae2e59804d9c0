"""Masks and sampling for codes of shape (samples, *positions, latent_dim)."""

import re
import warnings

import keras
import numpy as np
from keras import ops

from mine_ib.layers.encoders import Code
from mine_ib.ops import sampling
from mine_ib.utils.keras_internals import attach_mask, get_mask
from mine_ib.utils.tensors import Nest, Tensor, get_batch_size, to_numpy

SAMPLED_POSITIONS = 512
"""The positions of a batch that a penalty receives. A constant number keeps the step's shapes
static under any mask, and the penalty's cost independent of the size of a sample."""

_STRATUM_ORDER = np.random.default_rng(0).permutation(SAMPLED_POSITIONS).astype("float32")
"""A penalty may read only its first rows, which must therefore cover the whole batch."""


def check_features(features: Nest) -> Tensor:
    """Return `features` if it has shape (samples, *positions, channels) and a matching mask."""
    if keras.tree.is_nested(features) or len(features.shape) < 3 or features.shape[-1] is None:
        shape = keras.tree.map_structure(lambda t: tuple(t.shape), features)
        raise ValueError(
            "per_position=True needs one tensor of features with shape (samples, *positions, "
            f"channels). Pool or flatten after the bottleneck. Received: shape={shape}"
        )
    mask = get_mask(features)
    if mask is not None and len(mask.shape) != len(features.shape) - 1:
        raise ValueError(
            "The mask must have shape (samples, *positions). Received: a mask of shape "
            f"{tuple(mask.shape)} for features of shape {tuple(features.shape)}"
        )
    return features


def call_with_mask(network: keras.layers.Layer, x: Nest, training: bool) -> Nest:
    """Call `network`, without Keras's incorrect warning that a nested model discards the mask.

    A model passes the mask to its layers, and each layer that does discard it still warns.
    """
    with warnings.catch_warnings():
        if isinstance(network, keras.Sequential | keras.Function):
            warnings.filterwarnings("ignore", f"Layer '{re.escape(network.name)}' .* with a mask")
        return network(x, training=training)


def fill_masked(values: Tensor, mask: Tensor, fill_value: float = 0.0) -> Tensor:
    """Return `values` with `fill_value` at the masked positions, and with `mask` attached.

    A decoder that ignores the mask then receives no information that has no rate.
    """
    if mask is None:
        return values
    return attach_mask(ops.where(ops.expand_dims(mask, -1), values, fill_value), mask)


def restore_mask(z: np.ndarray) -> Tensor:
    """Convert the codes of `encode` to a tensor that is masked where a code is zero."""
    mask = z.any(axis=-1)
    tensor = ops.convert_to_tensor(z, "float32")
    return tensor if mask.all() else attach_mask(tensor, ops.convert_to_tensor(mask))


def to_masked_posterior(code: Code) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, standard deviation and mask of `code` as arrays. The default mask is all true."""
    mean, stddev, mask = to_numpy((code.mean, code.stddev, code.mask))
    return mean, stddev, np.ones(mean.shape[:-1], bool) if mask is None else mask


def sample_positions(code: Code, seed_generator: keras.random.SeedGenerator) -> tuple[Code, Tensor]:
    """Return a stratified sample of the unmasked positions as rows, and their count per sample.

    That count times a mean over the rows is an unbiased estimate of a sample's sum over positions.
    """
    tensors = {
        name: ops.reshape(getattr(code, name), (-1, code.z.shape[-1]))
        for name in ("z", "mean", "stddev", "noise")
    }
    total = get_batch_size(tensors["z"])
    mask = None if code.mask is None else ops.cast(ops.reshape(code.mask, (-1,)), "int32")
    count = total if mask is None else ops.cast(ops.sum(mask), "float32")
    offsets = sampling.sample_uniform((SAMPLED_POSITIONS,), seed_generator)
    quantiles = (offsets + ops.convert_to_tensor(_STRATUM_ORDER)) / SAMPLED_POSITIONS
    # The minimum guards against rounding, and gives -1 if all positions are masked.
    indices = ops.cast(ops.minimum(quantiles * count, count - 1.0), "int32")
    if mask is not None:
        indices = ops.searchsorted(ops.cumsum(mask, dtype="int32"), indices, side="right")
    rows = {name: ops.take(tensor, indices, axis=0) for name, tensor in tensors.items()}
    return Code((), **rows), count / get_batch_size(code.z)
