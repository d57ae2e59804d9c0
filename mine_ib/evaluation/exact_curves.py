"""The optimal information curves, for a joint table and for Gaussian variables."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mine_ib.evaluation import blahut_arimoto
from mine_ib.utils.checks import check_count, check_number

if TYPE_CHECKING:
    import pandas as pd

MAX_CELLS = 10**6
"""The maximum size of a joint table, which bounds the solver's time."""

MAX_VALUES = 2000
"""The maximum number of values of X. The solver's memory is quadratic in it."""


def _check_betas(betas: Iterable[float] | None) -> np.ndarray:
    """The distinct values of `betas` in ascending order, or the default grid."""
    if betas is None:
        return np.geomspace(1e-3, 1, 61)
    values = sorted({check_number("betas", beta, above=True) for beta in betas})
    if not values:
        raise ValueError("`betas` is empty.")
    return np.array(values)


def _make_curve(
    betas: np.ndarray, rate: np.ndarray, relevance: np.ndarray, entropy: float, **extra_columns: Any
) -> pd.DataFrame:
    import pandas as pd

    columns = {"beta": betas, "rate": rate, "relevance": relevance}
    return pd.DataFrame(columns).assign(
        task_loss=entropy - relevance, label_entropy=entropy, **extra_columns
    )


def discrete_curve(
    joint: Any,
    betas: Iterable[float] | None = None,
    *,
    deterministic: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """The encoders that minimise H(Y|Z) + β·I(X;Z) for a known table, by Blahut-Arimoto iteration.

    The problem is not convex. Each β starts from the identity encoder, and restarts from the
    solution of any other β that has a lower objective.

    Args:
        joint: Counts or probabilities, with a row for each value of X and a column for each of Y,
            as from `pandas.crosstab(x, y)`.
        betas: The weights of the rate term. Papers that minimise I(X;Z) - β·I(Z;Y) use
            their reciprocals. By default 61 values from 0.001 to 1.
        deterministic: Penalise H(Z) instead of I(X;Z), which gives hard clusters of X
            (Strouse and Schwab 2017). The clusters are found by greedy moves and merges, which
            can end in a local optimum.
        seed: The seed of the perturbation that breaks the symmetry between values of Z.

    Returns:
        One row per β, in nats: `rate`, `relevance`, `task_loss`, `label_entropy`, `code_entropy`.
        `encoder` holds q(z|x), with a row for each row of the table. `plots.information_plane`
        draws it.

    Example:
        >>> curve = mine_ib.discrete_curve([[45, 5], [5, 45]], betas=[0.001, 0.9])
        >>> curve[["rate", "relevance"]].round(3).values.tolist()
        [[0.693, 0.368], [0.0, 0.0]]

    Reference: Tishby, Pereira and Bialek 1999, "The information bottleneck method".
    """
    from scipy.special import entr

    table = np.asarray(joint, float)
    beta_values = _check_betas(betas)
    if table.ndim != 2 or not (np.isfinite(table).all() and (table >= 0).all() and table.any()):
        raise ValueError(
            "`joint` must be a matrix of finite counts or probabilities, none negative and not all "
            f"zero. Received: shape={table.shape}"
        )
    if len(table) > MAX_VALUES or table.size > MAX_CELLS:
        raise ValueError(
            f"`joint` may have {MAX_VALUES:,} rows and {MAX_CELLS:,} cells. Received: {table.shape}"
        )
    occurs = table.sum(axis=1) > 0
    table = table[occurs][:, table.any(axis=0)] / table.sum()
    rng = np.random.default_rng(check_count("seed", seed, 0))
    solutions = blahut_arimoto.solve_encoders(table, beta_values, deterministic, rng)
    rate, relevance = np.transpose(
        [blahut_arimoto.compute_information(table, s) for s in solutions]
    )
    marginals = [table.sum(axis=1) @ solution for solution in solutions]
    # A value of X that never occurs is encoded with the marginal q(z).
    encoders = [np.tile(marginal, (len(occurs), 1)) for marginal in marginals]
    for encoder, solution in zip(encoders, solutions, strict=True):
        encoder[occurs] = solution
    entropy = float(entr(table.sum(axis=0)).sum())
    code_entropy = [entr(marginal).sum() for marginal in marginals]
    return _make_curve(
        beta_values, rate, relevance, entropy, code_entropy=code_entropy, encoder=encoders
    )


def gaussian_curve(
    covariance: Any, x_columns: int, betas: Iterable[float] | None = None
) -> pd.DataFrame:
    """The minimum of H(Y|Z) + β·I(X;Z) for jointly Gaussian X and Y, in closed form.

    Each canonical correlation ρ with ρ² > β adds ½·log(ρ²·(1 - β) / (β·(1 - ρ²))) to the rate, and
    ½·log((1 - β) / (1 - ρ²)) to the relevance.

    Args:
        covariance: The joint covariance, X's columns first, as from `np.cov(x, y, rowvar=False)`.
        x_columns: The number of columns of X.
        betas: The weights of the rate term. By default 61 from 0.001 to 1.

    Returns:
        One row per β, in nats: `rate`, `relevance`, `task_loss` and `label_entropy`. `units` is the
        latent dimension of the optimal code. `plots.information_plane` draws it.

    Example:
        >>> curve = mine_ib.gaussian_curve([[1, 0.8], [0.8, 1]], 1, betas=[0.1])
        >>> curve[["rate", "relevance"]].round(3).values.tolist()
        [[1.386, 0.458]]

    Reference: Chechik et al. 2005, "Information bottleneck for Gaussian variables".
    """
    matrix = np.asarray(covariance, float)
    beta_values = _check_betas(betas)
    is_square = matrix.ndim == 2 and matrix.shape == matrix.T.shape and np.isfinite(matrix).all()
    if not is_square or (np.diag(matrix) < 0).any():
        raise ValueError(
            f"`covariance` must be a finite covariance matrix. Received: {matrix.shape}"
        )
    split = check_count("x_columns", x_columns)
    if split >= len(matrix):
        raise ValueError(f"`x_columns` must be below {len(matrix)}. Received: x_columns={split}")
    scale = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1.0))
    correlation = matrix / np.outer(scale, scale)
    if not np.allclose(correlation, correlation.T) or np.linalg.eigvalsh(correlation)[0] < -1e-6:
        raise ValueError("`covariance` must be symmetric and positive semi-definite.")
    x_whitening = _compute_whitening(correlation[:split, :split])
    cross = (
        x_whitening.T
        @ correlation[:split, split:]
        @ _compute_whitening(correlation[split:, split:])
    )
    rho_squared = np.linalg.svdvals(cross) ** 2
    if rho_squared.max(initial=0) > 1 - 1e-12:
        raise ValueError("Part of Y is an exact function of X, so the curve has no finite point.")
    beta = beta_values[:, None]
    is_active = rho_squared > beta
    relevance = 0.5 * np.log(np.where(is_active, (1 - beta) / (1 - rho_squared), 1.0)).sum(axis=1)
    rate = relevance + 0.5 * np.log(np.where(is_active, rho_squared / beta, 1.0)).sum(axis=1)
    entropy = 0.5 * np.linalg.slogdet(math.tau * math.e * matrix[split:, split:])[1]
    return _make_curve(beta_values, rate, relevance, float(entropy), units=is_active.sum(axis=1))


def _compute_whitening(correlation: np.ndarray) -> np.ndarray:
    """The matrix that whitens variables with this `correlation`, without its null space."""
    variances, directions = np.linalg.eigh(correlation)
    is_nonzero = variances > 1e-12
    return directions[:, is_nonzero] / np.sqrt(variances[is_nonzero])
