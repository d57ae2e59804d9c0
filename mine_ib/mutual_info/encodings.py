"""Numeric encodings of columns: normal scores, indicators, standardization and whitening."""

import functools
import math
import warnings

import numpy as np
from scipy.special import ndtri

MAX_DENSE_WIDTH = 1024
"""Wider matrices are kept in float32 and reduced by PCA, which bounds memory and time."""


@functools.lru_cache(1)
def _compute_normal_quantiles(count: int) -> np.ndarray:
    return ndtri((np.arange(count) + 0.5) / count)


def compute_level_scores(counts: np.ndarray) -> np.ndarray:
    """The mean normal quantile of each distinct value's ranks, from the counts in value order."""
    quantiles = _compute_normal_quantiles(int(counts.sum()))
    return np.add.reduceat(quantiles, np.cumsum(counts) - counts) / counts


def compute_normal_scores(matrix: np.ndarray) -> np.ndarray:
    """Replace each value by the normal score of its rank in its column. Ties get one score."""
    scores = np.empty(matrix.shape[::-1], np.float32)
    for index, column in enumerate(matrix.T):
        _, levels, counts = np.unique(column, return_inverse=True, return_counts=True)
        scores[index] = compute_level_scores(counts)[levels]
    return np.ascontiguousarray(scores.T)


def encode_indicators(column: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """One centred column for each of `levels`. A level in half of the rows has unit variance."""
    is_level = column[:, None] == levels
    return 2 * (is_level - is_level.mean(axis=0, dtype=np.float32))


def standardize_columns(matrix: np.ndarray) -> np.ndarray:
    result = matrix.astype(float if matrix.shape[1] <= MAX_DENSE_WIDTH else np.float32)
    result /= np.abs(result).max(axis=0) + 1e-300  # Prevents overflow in the squares below.
    result -= result.mean(axis=0)
    result /= np.maximum(np.sqrt(np.einsum("ij,ij->j", result, result) / len(result)), 1e-30)
    return result


def compute_whitening(matrix: np.ndarray, max_components: int) -> np.ndarray:
    """The projection of a centred matrix onto leading principal components of unit variance."""
    variances, directions = np.linalg.eigh(matrix.T @ matrix / len(matrix))
    kept = np.flatnonzero(variances > 1e-9 * variances.max(initial=0))[-max(max_components, 1) :]
    return directions[:, kept] / np.sqrt(variances[kept])


def whiten_columns(matrix: np.ndarray, max_components: int) -> np.ndarray:
    matrix = matrix.astype(float, copy=False)
    return matrix @ compute_whitening(matrix, max_components)


def compute_principal_components(
    matrix: np.ndarray, count: int = MAX_DENSE_WIDTH // 2, max_rows: int = 30_000
) -> tuple[np.ndarray, float]:
    """The leading `count` components, and their fraction of the variance.

    The axes are fitted to at most `max_rows` rows, which bounds the time.
    """
    from sklearn.decomposition import PCA

    pca = PCA(min(count, len(matrix) - 1), random_state=0)
    reduced = pca.fit(matrix[:: math.ceil(len(matrix) / max_rows)]).transform(matrix)
    return reduced / np.float32(reduced.std()), pca.explained_variance_ratio_.sum()


def compute_independent_components(
    matrix: np.ndarray, sample_size: int = 20_000, min_rows_per_column: int = 50
) -> np.ndarray | None:
    """The FastICA sources of the columns, or None if they are not identifiable.

    Ranks undo a monotone map of a column, but not one that was followed by a rotation.

    Args:
        matrix: Numeric columns.
        sample_size: The approximate number of rows that are fitted, which bounds the time.
        min_rows_per_column: With fewer rows the fitted rotation is mostly noise.
    """
    standard = standardize_columns(matrix)
    sample = standard[:: max(len(standard) // sample_size, 1)]
    count, width = sample.shape
    if count < min_rows_per_column * width:
        return None
    excess_kurtosis = np.abs(np.mean(np.square(np.square(sample)), axis=0) - 3).mean()
    gaussian_limit = 0.05 + 8 / count**0.5  # Twice the mean for Gaussian columns, plus a margin.
    rank = np.linalg.matrix_rank(sample.T @ sample, hermitian=True)
    if excess_kurtosis < gaussian_limit or rank < width:
        return None
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Any invertible map preserves the MI.
        ica = FastICA(max_iter=20, tol=1e-5, whiten_solver="eigh", random_state=0).fit(sample)
    return standard @ ica.components_.T
