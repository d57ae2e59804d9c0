"""Mardia's test of multivariate normality."""

import math

import numpy as np
from scipy.special import chdtrc, ndtr

from mine_ib.mutual_info.cca import ROWS_PER_COMPONENT
from mine_ib.mutual_info.encodings import standardize_columns, whiten_columns


def is_jointly_normal(
    x: np.ndarray, y: np.ndarray, significance: float = 0.01, max_rows: int = 2000
) -> bool:
    """Whether [x, y] and each of its columns have the skewness and kurtosis of a Gaussian.

    The time is quadratic in the rows, so at most `max_rows` evenly spaced ones are read. With too
    few rows per column to test, the result is False.
    """
    stride = math.ceil(len(x) / max_rows)
    matrix = np.hstack([x[::stride], y[::stride]])
    if ROWS_PER_COMPONENT * matrix.shape[1] > len(matrix):
        return False
    columns = standardize_columns(matrix)
    z = whiten_columns(columns, columns.shape[1])
    count, width = z.shape
    gram = z @ z.T
    # Both statistics are centred on their exact means in finite samples (Mardia 1974).
    moment = width * (width + 2)
    skewness_mean = moment * ((count + 1) * (width + 1) - 6) / ((count + 1) * (count + 3))
    dof = moment * (width + 1) / 6
    skewness = np.einsum("ij,ij,ij->", gram, gram, gram) / count**2
    excess_kurtosis = np.mean(gram.diagonal() ** 2) - moment * (count - 1) / (count + 1)
    # Among many columns those two miss a discrete one, so each also has Jarque and Bera's test.
    squares = columns * columns
    deviations = np.mean(squares * columns, 0) ** 2 / 6 + (np.mean(squares**2, 0) - 3) ** 2 / 24
    p_values = (
        len(deviations) * chdtrc(2, count * deviations.max()),
        chdtrc(dof, dof * skewness / skewness_mean),
        2 * ndtr(-abs(excess_kurtosis) / math.sqrt(8 * moment / count)),
    )
    return bool(len(p_values) * min(p_values) > significance)
