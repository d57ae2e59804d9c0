"""Conversions and utilities for tensors, arrays and nested structures of them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any
"""A tensor of the active Keras backend."""

Nest = Any
"""A tensor, an array or a shape, or a list, tuple or dict of them."""


def assign_if(condition: Tensor, variable: keras.Variable, value: Tensor) -> None:
    """Assign `value` to `variable` if `condition` is true, without a branch in the graph."""
    variable.assign(ops.where(condition, ops.stop_gradient(value), variable.value))


def get_batch_size(x: Tensor) -> Tensor:
    """The batch size as a float32 tensor. TensorFlow may know it only at run time."""
    return ops.cast(ops.shape(x)[0], "float32")


def flatten_samples(x: Nest) -> Tensor:
    """Concatenate all tensors of `x` into one float32 matrix with one row per sample."""
    matrices = [
        ops.reshape(ops.cast(leaf, "float32"), (-1, math.prod(leaf.shape[1:])))
        for leaf in keras.tree.flatten(x)
    ]
    return matrices[0] if len(matrices) == 1 else ops.concatenate(matrices, axis=1)


def apply_layers(layers: Sequence[keras.layers.Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def make_symbolic_inputs(shapes: Nest) -> Nest:
    return keras.tree.map_shape_structure(lambda s: keras.KerasTensor((None, *s[1:])), shapes)


def is_mixed_dtype_frame(value: Any) -> bool:
    """Whether `value` is a DataFrame of numeric and boolean columns, which converts to objects."""
    kinds = {dtype.kind for dtype in value.dtypes} if hasattr(value, "columns") else set()
    return {"b"} < kinds <= set("biuf")


def to_array(value: Any) -> np.ndarray:
    if is_mixed_dtype_frame(value):
        return value.to_numpy(float)
    return ops.convert_to_numpy(value) if ops.is_tensor(value) else np.asarray(value)


def to_numpy(x: Nest) -> Nest:
    return keras.tree.map_structure(lambda a: a if a is None else ops.convert_to_numpy(a), x)


def to_tensors(x: Nest) -> Nest:
    return keras.tree.map_structure(
        lambda a: ops.convert_to_tensor(a, "float32" if a.dtype == np.float64 else None), x
    )
