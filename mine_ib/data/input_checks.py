"""Validation of arrays for float32 networks."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from mine_ib.utils.tensors import Nest, to_array

MIN_VARIATION = 1e-30
"""A column with a smaller standard deviation is treated as constant."""

MAX_MAGNITUDE = 1e30
"""Larger values leave too little headroom below the float32 maximum."""

MIN_RELATIVE_STDDEV = 1e-6
"""Below this ratio of standard deviation to magnitude, float32 resolves only a few values."""

MAX_STDDEV_TO_RANGE = 1000
"""Above this ratio of standard deviation to central 98% range, outliers dominate the scaling."""

MIN_OUTLIER_RATIO = 10
"""An outlier must also exceed this multiple of the median column range, to exempt sparse pixels."""

QUANTILE_SAMPLE_SIZE = 2000
"""Approximate number of rows from which the central range is estimated."""


def is_array_data(x: Nest) -> bool:
    """Return whether `x` is in-memory arrays, as opposed to a dataset, loader or generator."""
    leaves = keras.tree.flatten(x)
    return bool(leaves) and all(
        is_sparse(leaf) or (hasattr(leaf, "shape") and hasattr(leaf, "__array__"))
        for leaf in leaves
    )


def is_sparse(leaf: Any) -> bool:
    """Return whether `leaf` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(leaf, "tocsr")


def check_finite(**data: Nest) -> None:
    """Raise `ValueError` for the first NaN, infinity or float32 overflow in the named arrays."""
    limit = float(np.finfo(np.float32).max)
    for name, nest in data.items():
        for leaf in keras.tree.flatten(nest):
            entries = leaf.tocoo() if is_sparse(leaf) else None
            array = to_array(leaf if entries is None else entries.data)
            # Mixed-dtype tables and bfloat16 convert to float. Text does not, and is skipped.
            if array.ndim and array.dtype.kind in "OV":
                with contextlib.suppress(ValueError, TypeError):
                    array = array.astype(float)
            if array.dtype.kind != "f" or not array.size:
                continue
            if not -limit <= float(array.min()) <= float(array.max()) <= limit:
                index = tuple(np.argwhere(~(np.abs(array.astype(float)) <= limit))[0])
                row = index[0] if entries is None else entries.row[index]
                raise ValueError(
                    f"`{name}` must be finite in float32. Row {row} holds {array[index]}."
                )


def check_scales(values: np.ndarray, describe_column: Callable[[int], str]) -> None:
    """Raise `ValueError` for the first column whose variation float32 standardization loses.

    Args:
        values: An array whose first axis is the rows.
        describe_column: Maps a flattened column index to its name in the error message.
    """
    if values.dtype.itemsize == 1:
        return
    matrix = values.reshape(len(values), -1)
    magnitude = np.maximum(matrix.max(axis=0).astype(float), -matrix.min(axis=0).astype(float))
    stddev = matrix.std(axis=0, dtype=float)
    is_varying = stddev > 1e-12 * magnitude  # Anything smaller is float64 rounding error.
    sample = matrix[:: max(len(matrix) // QUANTILE_SAMPLE_SIZE, 1)].astype(float)
    ranges = np.ptp(np.quantile(sample, [0.01, 0.99], axis=0, method="nearest"), axis=0)
    median_range = np.median(ranges[ranges > 0] if ranges.any() else 0)
    is_large = (ranges > 0) & (magnitude > MIN_OUTLIER_RATIO * median_range)
    masks = {
        "has outliers far beyond the rest, possibly a missing-value code. Correct them, or take "
        "logarithms": is_large & (stddev > MAX_STDDEV_TO_RANGE * ranges),
        "is too large or too small for float32. Change its unit": (magnitude > MAX_MAGNITUDE)
        | (stddev.max() < MIN_VARIATION),
        "varies too little for float32 relative to its mean. Subtract the mean": stddev
        < MIN_RELATIVE_STDDEV * magnitude,
    }
    for problem, mask in masks.items():
        for index in np.flatnonzero(is_varying & mask).tolist():
            raise ValueError(
                f"{describe_column(index)}, which reaches {magnitude[index]:.3g}, {problem}."
            )
