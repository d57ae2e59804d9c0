"""Mutual information of discrete variables, from contingency tables."""

import functools
import math

import numpy as np
from scipy.sparse import coo_array
from scipy.special import xlogy

from mine_ib.data.duplicates import factorize_rows
from mine_ib.mutual_info.cross_fitting import Split
from mine_ib.mutual_info.result import RawEstimate
from mine_ib.mutual_info.scoring import PairScorer
from mine_ib.mutual_info.variables import Variable
from mine_ib.ops.statistics import compute_grouped_mean

MAX_NEGLIGIBLE_BIAS = 0.03
"""A count whose bias bound is below this many nats is at least as accurate as a critic."""

MAX_SINGLETON_FRACTION = 0.5
"""A sparser table of ordered values is rejected before the jackknife, which saves time."""

PSEUDOCOUNTS = (0.1, 0.4, 1.5, 6.0, 25.0, 100.0)
"""The validation rows select one of these to smooth a sparse table."""


def count_information(
    x: Variable, y: Variable, given: Variable | None, group_ids: np.ndarray
) -> RawEstimate | None:
    """The plug-in estimate of I(X;Y|given) with the grouped jackknife's bias correction.

    Returns:
        The estimate with `p_value=1`. None if a variable is not discrete, or if the table is so
        sparse that a critic is more accurate.
    """
    if not all(variable is None or variable.is_discrete for variable in (x, y, given)):
        return None
    strata = np.zeros_like(group_ids) if given is None else given.symbols
    x_cells = _join_symbols(x.symbols, strata)
    cells = _join_symbols(x_cells, y.symbols)
    # The jackknife cannot correct the contribution of cells that occur in only one group.
    is_singleton = np.bincount(cells, 1 / _count_in_group(cells, group_ids))[cells] < 1.5
    # A critic can interpolate between ordered values, so those need a denser table to be counted.
    is_nominal = x.is_category.all() or y.is_category.all()
    if not is_nominal and is_singleton.mean() > MAX_SINGLETON_FRACTION:
        return None
    terms = ((1, x_cells), (1, _join_symbols(y.symbols, strata)), (-1, cells), (-1, strata))
    values = np.sum([sign * compute_jackknife_entropy(s, group_ids) for sign, s in terms], axis=0)
    pointwise = sum(sign * compute_self_information(symbols) for sign, symbols in terms)
    singleton_nats = float(np.mean(is_singleton * np.maximum(pointwise, 0)))
    bias = singleton_nats + float(is_singleton.mean()) / 2  # Miller and Madow's term for each.
    nats, stderr = compute_grouped_mean(values, group_ids)
    error, tolerance = (singleton_nats, 4 * stderr) if is_nominal else (bias, 2 * stderr)
    if error >= max(MAX_NEGLIGIBLE_BIAS, tolerance):
        return None
    # An empty cell may hold the probability of one row, with a self-information of log(rows).
    unobserved = math.log(len(values)) / len(values)
    return RawEstimate(values, nats - bias, bias, bias / 2 + unobserved, flags={"counted"})


def compute_self_information(symbols: np.ndarray) -> np.ndarray:
    """For each row, -log of its symbol's relative frequency. The mean is the plug-in entropy."""
    return -np.log(np.bincount(symbols) / len(symbols))[symbols]


def compute_jackknife_entropy(symbols: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """For each row, its leave-one-group-out pseudo-value. The mean is the corrected entropy."""
    n_log_n = _tabulate_n_log_n(len(symbols))
    sizes = np.bincount(group_ids)
    counts = np.bincount(symbols)[symbols]
    removed = _count_in_group(symbols, group_ids)
    decreases = (n_log_n[counts] - n_log_n[counts - removed]) / removed
    totals = n_log_n[-1] - n_log_n[len(symbols) - sizes] - np.bincount(group_ids, decreases)
    return (totals / sizes)[group_ids]


def run_permutation_test(
    x: np.ndarray,
    y: np.ndarray,
    strata: np.ndarray,
    rng: np.random.Generator,
    max_permutations: int = 999,
    max_exceedances: int = 20,
) -> float:
    """The p-value of an exact test for independent rows, which permutes y within `strata`.

    The test stops after `max_exceedances` null statistics reach the observed one (Besag and
    Clifford 1991). `max_permutations` resolves the smallest reported p-value.
    """
    order = np.argsort(strata, kind="stable")
    strata = strata[order]
    y = y[order]
    offsets = _join_symbols(x[order], strata) * (y.max() + 1)

    def compute_statistic(values: np.ndarray) -> float:
        counts = np.unique(offsets + values, return_counts=True)[1]
        return float(counts @ np.log(counts))

    observed = compute_statistic(y) - 1e-7
    exceedances = 0
    null: list[float] = []
    while len(null) < max_permutations:
        null.append(compute_statistic(y[np.argsort(strata + rng.random(len(y)))]))
        exceedances += null[-1] >= observed
        if exceedances == max_exceedances:
            return exceedances / len(null)
        # At 50 standard deviations, Cantelli's inequality gives p < 0.001.
        if len(null) == 30 and observed > np.mean(null) + 50 * (np.std(null) + 1 / math.e):
            break
    return (1 + exceedances) / (max_permutations + 1)


def fit_table_critic(x: np.ndarray, y: np.ndarray, split: Split) -> PairScorer:
    """A critic from the smoothed contingency table of the training rows' symbols."""
    if y.max() > x.max():  # Predict the variable that has fewer levels.
        transposed = fit_table_critic(y, x, split)
        return lambda rows: transposed(rows).T
    cells = (x[split.training], y[split.training])
    x_counts = np.bincount(cells[0], minlength=x.max() + 1)
    y_counts = np.bincount(cells[1], minlength=y.max() + 1)
    weights = len(split.training) / y_counts[cells[1]]
    table = coo_array((weights, cells), (len(x_counts), len(y_counts))).tocsr()

    def make_critic(pseudocount: float) -> PairScorer:
        """log p(y|x) / p(y), where each x has `pseudocount` extra rows with a random y."""

        def score_pairs(rows: np.ndarray) -> np.ndarray:
            smoothed = table[x[rows]][:, y[rows]].toarray() + pseudocount
            is_observed = y_counts[y[rows]] > 0
            return is_observed * np.log(smoothed / (x_counts[x[rows], None] + pseudocount))

        return score_pairs

    critics = map(make_critic, PSEUDOCOUNTS)
    return max(critics, key=lambda critic: split.score_validation(critic).mean())


@functools.lru_cache(1)
def _tabulate_n_log_n(max_count: int) -> np.ndarray:
    return xlogy(np.arange(max_count + 1), np.arange(max_count + 1))


def _join_symbols(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return factorize_rows((first * (second.max() + 1) + second)[:, None])


def _count_in_group(symbols: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """For each row, the number of rows with the same symbol and the same group."""
    if group_ids.max() + 1 == len(group_ids):
        return np.ones_like(symbols)
    pairs = _join_symbols(symbols, group_ids)
    return np.bincount(pairs)[pairs]
