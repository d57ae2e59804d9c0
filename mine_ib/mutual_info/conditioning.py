"""Regressions of x and y on the `given` variable, and a conditional independence test."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from mine_ib.data.dependence import SampleGroups
from mine_ib.mutual_info import independence_tests
from mine_ib.mutual_info.encodings import compute_normal_scores, standardize_columns
from mine_ib.mutual_info.functional_dependence import ROUNDING_ERROR
from mine_ib.mutual_info.variables import MAX_NARROW_WIDTH, Variable, is_continuous, is_point_mass

MAX_ROWS = 20_000
MAX_TARGETS = 16
MAX_NONLINEAR_COLUMNS = 32
"""These three limits bound the time of the conditional independence test."""

KNOT_COUNT = 12
CENTER_COUNT = 200
"""The basis has sigmoids at `KNOT_COUNT` quantiles of a column, and this many radial functions."""

RIDGE_PENALTIES = np.geomspace(1e-2, 1e4, 7)


def drop_given_columns(variable: Variable, given: Variable) -> Variable:
    """Drop each column that is a monotone function of a column of `given`."""

    def hash_ranks(column: np.ndarray) -> int:
        return hash(np.unique(column, return_inverse=True)[1].tobytes())

    hashes = {hash_ranks(sign * col.astype(float)) for col in given.values.T for sign in (1, -1)}
    is_new = [hash_ranks(column) not in hashes for column in variable.values.T]
    return variable.select_columns(np.array(is_new, bool))


def residualize_variable(
    variable: Variable, given: Variable, rng: np.random.Generator, max_rank_error: float = 0.9
) -> Variable:
    """Replace each continuous column by the residual of its linear regression on `given`.

    This preserves the conditional MI. It reduces both terms of I(X;Y,W) - I(X;W), and hence their
    errors: an autocorrelated series has several nats of MI with its lagged values.

    The original numbers preserve sums exactly, so a regression on ranks is used only if its
    relative residual variance is below `max_rank_error`.
    """
    histograms = (np.unique(column, return_counts=True)[1] for column in variable.values.T)
    is_smooth = [is_continuous(counts) and not is_point_mass(counts).any() for counts in histograms]
    indices = np.flatnonzero(~variable.is_category & is_smooth)
    if not 0 < len(indices) <= MAX_NARROW_WIDTH:
        return variable
    numbers = variable.values[:, indices]
    targets = map(standardize_columns, (numbers, compute_normal_scores(numbers)))
    linear, ranked = (
        target - basis @ (basis.T @ target / len(basis))
        for target, basis in zip(targets, given.whitened, strict=True)
    )
    best = np.where(ranked.var(axis=0) < max_rank_error * linear.var(axis=0), ranked, linear)
    best += 1e-9 * rng.standard_normal(best.shape)  # Tied residuals would identify `given`.
    is_nonzero = np.minimum(linear.var(axis=0), ranked.var(axis=0)) > ROUNDING_ERROR**2
    values = variable.values.astype(float)
    values[:, indices[is_nonzero]] = best[:, is_nonzero]
    return Variable(values, variable.is_category)


def compute_predictors(x: Variable, y: Variable, given: Variable, count: int = 4) -> np.ndarray:
    """The `count` linear combinations of `given` that best predict x, and the same for y."""
    if np.sum(~given.is_category) < 2:
        return np.zeros((len(given.values), 0))
    source = given.whitened[0]
    covariances = (source.T @ target.whitened[0] for target in (x, y))
    directions = [np.linalg.svd(matrix, full_matrices=False)[0] for matrix in covariances]
    return source @ np.hstack([matrix[:, :count] for matrix in directions])


def run_conditional_test(
    x: Variable, y: Variable, given: Variable, groups: SampleGroups, rng: np.random.Generator
) -> float:
    """The p-value of the covariance test between the residuals of x and y, regressed on `given`."""
    rows, groups = independence_tests.sample_rows(groups, MAX_ROWS, rng)
    predictors = compute_normal_scores(compute_predictors(x, y, given))
    scores = np.hstack([given.rank_representations[0], predictors])[rows]
    basis = _build_basis(scores, given.linear_representations[0][rows], rng)
    independent = SampleGroups(np.arange(len(rows)))
    matrices = (variable.rank_representations[0][rows] for variable in (x, y))
    targets = [
        independence_tests.compute_features(matrix, independent)[:, -MAX_TARGETS:]
        for matrix in matrices
    ]
    residuals = _compute_ridge_residuals(basis, np.hstack(targets))
    first, second = np.split(residuals, [targets[0].shape[1]], axis=1)
    # The two regressions have correlated approximation errors. A row's nearest neighbour has the
    # same error and independent noise, so subtracting its residual removes the error.
    points = scores[:, -MAX_NONLINEAR_COLUMNS:] + 1e-6 * rng.standard_normal((len(rows), 1))
    neighbours = KDTree(points).query(points, 2, eps=0.5)[1][:, 1]
    return independence_tests.run_covariance_test(first, second - second[neighbours], groups, rng)


def _build_basis(scores: np.ndarray, numbers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Linear terms, sigmoids of each column, and radial basis functions for interactions.

    Each nonlinear family has a coarse and a fine scale. The factors set the relative ridge penalty.
    """
    parts = [scores, 0.3 * standardize_columns(numbers[:, :MAX_NARROW_WIDTH])]
    for column in scores.T[-MAX_NONLINEAR_COLUMNS:]:
        knots = np.unique(np.quantile(column, np.linspace(0, 1, KNOT_COUNT + 2)[1:-1]))
        if len(knots) > 2:
            parts += [np.tanh((column[:, None] - knots) * slope) / slope for slope in (2, 6)]
    distances = cdist(scores, scores[rng.permutation(len(scores))[:CENTER_COUNT]], "sqeuclidean")
    parts += [0.5 * np.exp(-gamma * distances / distances.mean()) for gamma in (1, 6)]
    basis = np.hstack(parts)
    return basis - basis.mean(axis=0)


def _compute_ridge_residuals(basis: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Leave-one-out residuals of ridge regression, at the best penalty for each target.

    `RidgeCV` gives the same residuals, but takes 2.7 times as long on 5,000 rows.
    """
    variances, directions = np.linalg.eigh(basis.T @ basis)
    rotated = basis @ directions
    moments = rotated.T @ targets
    squares = np.square(rotated)
    best = targets.copy()
    for penalty in RIDGE_PENALTIES:
        inverse = 1 / (np.maximum(variances, 0) + penalty)
        leverage = squares @ inverse
        residuals = (targets - rotated @ (inverse[:, None] * moments)) / (1 - leverage[:, None])
        best = np.where(residuals.var(axis=0) < best.var(axis=0), residuals, best)
    return best
