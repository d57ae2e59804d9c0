"""Validation of `X`, `y` and `sample_weight`, with the errors that scikit-learn's checks expect.

`import mine_ib` loads this module, so each function imports pandas, which is slow to load.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import check_array, column_or_1d

from mine_ib.data.columns import NUMBER
from mine_ib.data.schema import Schema, is_dataframe, to_frame

if TYPE_CHECKING:
    import pandas as pd


def to_table(x: Any) -> pd.DataFrame:
    """Convert `x` to a DataFrame. Any other type must first pass `check_array`."""
    import pandas as pd

    if is_dataframe(x):
        return to_frame(x)
    array = check_array(x, accept_sparse=True, dtype=None, ensure_all_finite=False, allow_nd=True)
    if array.dtype == object and not all(map(np.isscalar, array[~pd.isna(array)])):
        raise TypeError("Each argument must be a string or a number, and a cell of X is neither.")
    return to_frame(array)


def infer_schema(x: Any, frame: pd.DataFrame, kinds: Any) -> Schema:
    """Infer the schema of `frame`, which is `to_table(x)`. `kinds` overrides columns by name.

    A numeric array has no column names that could indicate an identifier, so all its columns are
    numbers.
    """
    is_numeric = all(dtype.kind in "biuf" for dtype in set(frame.dtypes))
    numeric_columns = frame if is_numeric and not is_dataframe(x) else ()
    return Schema.infer(frame, dict.fromkeys(numeric_columns, NUMBER) | dict(kinds or {}))


def align_columns(x: Any, schema: Schema, has_names: bool, estimator_name: str) -> pd.DataFrame:
    """Convert `x` to a DataFrame with the column names of `schema`.

    Columns match by name if `x` is a DataFrame and `has_names` is true, and otherwise by position.
    """
    frame = to_table(x)
    if has_names and is_dataframe(x):
        return frame
    names = [column.name for column in schema.columns]
    if frame.shape[1] != len(names):
        raise ValueError(
            f"X has {frame.shape[1]} features, but {estimator_name} is expecting {len(names)} "
            "features as input."
        )
    return frame.set_axis(names, axis=1)


def to_target_vector(y: Any) -> np.ndarray:
    import pandas as pd

    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    return column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else y, warn=True)


def normalize_weights(sample_weight: Any, row_count: int) -> np.ndarray:
    """Validate `sample_weight` and scale it to a mean of 1. None gives equal weights."""
    weights = np.ones(row_count) if sample_weight is None else np.asarray(sample_weight, float)
    is_valid = np.isfinite(weights) & (weights >= 0)
    if weights.shape != (row_count,) or not is_valid.all() or not weights.any():
        raise ValueError(
            f"`sample_weight` must hold {row_count} finite weights, none negative and not all zero."
        )
    return weights / weights.mean()
