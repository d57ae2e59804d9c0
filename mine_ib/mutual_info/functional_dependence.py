"""Detection of a continuous column that is a function of the other variable: the MI is infinite."""

import itertools

import numpy as np
from scipy.stats import iqr

from mine_ib.mutual_info import encodings
from mine_ib.mutual_info.variables import Variable, is_continuous

ROUNDING_ERROR = 1e-5
"""The relative size of a residual that float32 rounding explains."""


def is_unbounded(x: Variable, y: Variable) -> bool:
    return _is_function_of(y, x.numeric_values) or _is_function_of(x, y.numeric_values)


def _is_function_of(
    target: Variable, source: np.ndarray, max_columns: int = 8, max_rows: int = 4000
) -> bool:
    """Whether a column of `target`, excluding its point masses, is linear or monotone in `source`.

    Only `max_columns` columns and `max_rows` rows are examined, which bounds the time.
    """
    width = source.shape[1]
    if not 0 < width <= encodings.MAX_DENSE_WIDTH:
        return False
    for column in itertools.islice(filter(_is_real_valued, target.values.T), max_columns):
        _, levels, counts = np.unique(column, return_inverse=True, return_counts=True)
        # Large ties come from a ReLU or from clipping. Small ties may be duplicate rows.
        rows = np.flatnonzero(counts[levels] <= 2 * np.median(counts))[:max_rows]
        if len(np.unique(levels[rows])) < 2 * width + 30:  # A regression could interpolate these.
            continue
        values = column[rows].astype(float)
        if _is_monotone(values, source[rows]) or _is_linear(values, source[rows]):
            return True
    return False


def _is_linear(values: np.ndarray, source: np.ndarray) -> bool:
    """Whether least squares fits 90% of the values to within rounding error."""
    rows = slice(10 * source.shape[1] + 100)  # Enough to determine the coefficients.
    values = values[rows]
    design = np.column_stack([encodings.standardize_columns(source[rows]), np.ones(len(values))])
    residuals = values - design @ np.linalg.lstsq(design, values)[0]
    return np.quantile(np.abs(residuals), 0.9) < ROUNDING_ERROR * iqr(values, rng=(10, 90))


def _is_monotone(values: np.ndarray, source: np.ndarray) -> bool:
    """Whether the most concordant column of `source` has the same or the reversed ranks."""
    signs = np.sign(np.diff(source[np.argsort(values)].astype(float), axis=0))
    candidate = source[:, np.abs(signs.sum(axis=0)).argmax()]
    scores, other = encodings.compute_normal_scores(np.column_stack([values, candidate])).T
    return bool(np.allclose(abs(other @ scores), scores @ scores, 1e-6))


def _is_real_valued(column: np.ndarray) -> bool:
    """Whether a column is continuous and was not rounded, which would create many ties."""
    if column.dtype.kind != "f" or (column == np.round(column)).all():
        return False
    counts = np.unique(column, return_counts=True)[1]
    return is_continuous(counts) and np.median(counts) == counts.min()
