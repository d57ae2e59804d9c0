"""The histogram estimator for two single columns. Its critic is a table over their rank bins.

The table starts from independence or a Gaussian copula. Kernel-smoothed counts then correct it,
from coarse to fine bandwidths, while the cross-validated score improves.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, rel_entr, xlogy

from mine_ib.data.dependence import SampleGroups
from mine_ib.mutual_info import independence_tests
from mine_ib.mutual_info.bias_correction import estimate_bias
from mine_ib.mutual_info.binning import BinnedVariable, Bins
from mine_ib.mutual_info.result import RawEstimate

FOLD_COUNT = 5

PSEUDOCOUNTS = (2.0, 12.0)
"""A correction is shrunk as if this many additional rows matched the current critic."""

INITIAL_BANDWIDTH = 0.3
BANDWIDTH_RATIO = 2.2
"""The bandwidth, a fraction of the rows, is divided by this ratio after each pass."""

MAX_UPDATES = 3
MIN_UPDATE_GAIN = 1
MIN_REPEAT_GAIN = 5
"""In nats over all rows, the gains that accept an update and that justify another in the pass."""

REFINEMENT_THRESHOLD = 0.03
"""If binning may lose more nats than this, the fit is repeated with finer bins."""

MAX_BINNING_LOSS = 0.18
"""Above this extrapolated loss in nats, the histogram is saturated."""

MAX_CORRECTION = 0.035
"""Above this bias correction in nats, a network is more accurate than bins."""

TEST_RESOLUTIONS = (3, 7, 20)
MIN_CELL_SIZE = 20
MIN_MARGINAL_COUNT = 5
"""The G tests use tables of these sizes, if the mean cell has `MIN_CELL_SIZE` rows. Rarer levels
than `MIN_MARGINAL_COUNT` are dropped, since they inflate Williams's correction."""


class HistogramFit(NamedTuple):
    """The cross-validated tables.

    Attributes:
        values: For each row, its log ratio in the table that excludes its fold.
        log_ratios: The tables, indexed by fold, bin of x and bin of y.
        generalization_gap: The mean training score minus the mean test score.
        binning_loss: The extrapolated information within the bins.
    """

    x: Bins
    y: Bins
    values: np.ndarray
    log_ratios: np.ndarray
    generalization_gap: float
    binning_loss: float

    @property
    def corrected_nats(self) -> float:
        return float(self.values.mean()) + self.generalization_gap / 2 + self.binning_loss


def estimate_information(
    x: BinnedVariable,
    y: BinnedVariable,
    groups: SampleGroups,
    group_ranks: np.ndarray,
    rng: np.random.Generator,
) -> RawEstimate:
    """Estimate I(X;Y). `group_ranks`, from `cross_fitting.rank_groups`, determines the folds."""
    folds = group_ranks % FOLD_COUNT
    fit = _fit_tables(x.bins, y.bins, folds, groups.ids)
    if fit.binning_loss > REFINEMENT_THRESHOLD:
        refined = _fit_tables(x.fine_bins, y.fine_bins, folds, groups.ids)
        fit = max(fit, refined, key=lambda candidate: candidate.corrected_nats)
    if groups.count == len(folds):
        p_value = run_contingency_tests(x.bins, y.bins)
    else:
        linear = independence_tests.run_covariance_test(
            x.encode_rows(), y.encode_rows(), groups, rng
        )
        gains = fit.values
        if groups.is_time_ordered:  # A spurious correlation of trends survives a shift in time.
            gains = gains - fit.log_ratios[folds, fit.x.ids, fit.y.ids[_shift_rows(groups.ids)]]
        nonlinear = independence_tests.run_gain_test(gains, groups.ids)
        p_value = independence_tests.combine_p_values(linear, nonlinear)
    bound = float(fit.values.mean())
    # The loss within bins is extrapolated, so no further smoothing loss is added to the estimate.
    bias = estimate_bias(bound, fit.generalization_gap, 2, (len(folds), groups.count))
    correction = bias.correction + fit.binning_loss
    upper_margin = bias.upper_margin + fit.binning_loss
    result = RawEstimate(fit.values + correction, bound, correction, upper_margin, p_value)
    if fit.binning_loss > MAX_BINNING_LOSS:
        return result._replace(upper_margin=math.inf, max_nats=bound, flags={"saturated"})
    return result


def _fit_tables(x: Bins, y: Bins, folds: np.ndarray, group_ids: np.ndarray) -> HistogramFit:
    """Fit the density ratio tables of all folds together, as one array."""
    shape = (FOLD_COUNT, len(x.fractions), len(y.fractions))
    cells = np.ravel_multi_index((folds, x.ids, y.ids), shape)
    test = np.bincount(cells, minlength=math.prod(shape)).reshape(shape).astype(np.float32)
    training = test.sum(axis=0) - test
    sizes = training.sum(axis=(1, 2), keepdims=True)
    p, q = (bins.fractions.astype(np.float32) for bins in (x, y))
    occupied = np.flatnonzero(test)
    test_counts = test.ravel()[occupied]

    def normalize_ratio(ratio: np.ndarray) -> np.ndarray:
        """Scale to a mean of 1 under independence, which makes the mean log ratio a lower bound."""
        ratio /= (p @ ratio)[:, None, :]
        ratio /= (ratio @ q)[:, :, None]
        return ratio

    def score_ratio(ratio: np.ndarray) -> float:
        return float(test_counts @ np.log(ratio.ravel()[occupied]))

    def compute_gain_stderr(ratio: np.ndarray, baseline: np.ndarray) -> float:
        gains = np.bincount(group_ids, np.log(ratio / baseline).ravel()[cells])
        return math.sqrt(len(gains) * gains.var())

    ratio = normalize_ratio(_fit_copula(x, y, training / sizes))
    if score_ratio(ratio) <= MIN_UPDATE_GAIN / 2:
        ratio = np.ones(shape, np.float32)
    best_score = score_ratio(ratio)
    null_counts = sizes * np.outer(p, q)
    # The last pass uses a quarter of a bin, which does not smooth and so detects single values.
    min_bandwidth = 0.25 / max(np.sum(~np.isnan(x.centers)), np.sum(~np.isnan(y.centers)), 1)
    bandwidth = INITIAL_BANDWIDTH
    pass_scores = []
    while True:
        left, right = (bins.compute_kernel(bandwidth) for bins in (x, y))
        observed = left @ training @ right
        for _ in range(MAX_UPDATES):
            factors = _propose_corrections(observed, left @ (null_counts * ratio) @ right)
            candidates = [normalize_ratio(ratio * factor) for factor in factors]
            scores = [score_ratio(candidate) for candidate in candidates]
            candidate = candidates[np.argmax(scores)]
            gain = max(scores) - best_score
            if gain < MIN_UPDATE_GAIN or gain < compute_gain_stderr(candidate, ratio):
                break
            ratio = candidate
            best_score += gain
            if gain < MIN_REPEAT_GAIN:
                break
        if bandwidth <= min_bandwidth:
            break
        pass_scores.append(best_score)
        # From the fifth pass on, two passes without a gain skip the intermediate bandwidths.
        has_converged = len(pass_scores) >= 5 and pass_scores[-3] == best_score
        bandwidth = max(0 if has_converged else bandwidth / BANDWIDTH_RATIO, min_bandwidth)
    log_ratios = np.log(ratio)
    gap = float(np.sum(log_ratios * training) / sizes.sum()) - best_score / len(cells)
    joint = ratio.mean(axis=0, dtype=float) * np.outer(x.fractions, y.fractions)
    loss = _extrapolate_binning_loss(x, y, joint / joint.sum())
    values = log_ratios.ravel()[cells].astype(float)
    return HistogramFit(x, y, values, log_ratios, max(gap, 0.0), loss)


def _propose_corrections(observed: np.ndarray, expected: np.ndarray) -> Iterator[np.ndarray]:
    """Factors for the table: one for each pseudocount, and one for the outlying cells only."""
    excess = observed - expected
    for pseudocount in PSEUDOCOUNTS:
        yield 1 + excess / (expected + pseudocount)
    # A nonnegative garrote, which is zero within √2 Poisson standard errors.
    shrinkage = np.maximum(1 - 2 * expected / (excess * excess + 1e-9), 0)
    yield 1 + shrinkage * excess / (expected + 0.5)


def _fit_copula(x: Bins, y: Bins, joint: np.ndarray, max_correlation: float = 0.9995) -> np.ndarray:
    """Each fold's Gaussian copula density. `max_correlation` keeps it representable in float32."""
    u, v = (bins.scores.astype(np.float32) for bins in (x, y))
    scale = math.sqrt((x.fractions @ u**2) * (y.fractions @ v**2)) or 1.0
    rho = np.clip(joint @ v @ u / scale, -max_correlation, max_correlation)[:, None, None]
    logs = (rho * np.outer(u, v) - 0.5 * rho**2 * np.add.outer(u**2, v**2)) / (1 - rho**2)
    return np.exp(np.maximum(logs, -40)) + np.float32(1e-4)  # The floor bounds an outlier's loss.


def _extrapolate_binning_loss(x: Bins, y: Bins, joint: np.ndarray) -> float:
    """The information that finer bins would add, from the loss at two and four times the width.

    Halving the width divides the loss by 4 for a smooth density, and by 2 for a discontinuous one.
    """
    nats = []
    for factor in (1, 2, 4):
        table = np.add.reduceat(joint, x.get_merged_starts(factor), 0)
        table = np.add.reduceat(table, y.get_merged_starts(factor), 1)
        nats.append(rel_entr(table, np.outer(table.sum(axis=1), table.sum(axis=0))).sum())
    fine_loss, coarse_loss = np.maximum(-np.diff(nats), 1e-9)
    ratio = np.clip(fine_loss / coarse_loss, 1 / 4, 1 / 2)
    return float(fine_loss * ratio / (1 - ratio))


def _shift_rows(block_ids: np.ndarray) -> np.ndarray:
    """Row indices after a circular shift of each time block by a quarter of its length."""
    order = np.argsort(block_ids, kind="stable")
    sizes = np.bincount(block_ids)[block_ids]
    starts = np.searchsorted(block_ids[order], block_ids)
    return order[starts + (np.argsort(order) - starts + np.maximum(sizes // 4, 1)) % sizes]


def run_contingency_tests(x: Bins, y: Bins) -> float:
    """For independent rows, the Bonferroni p-value of a trend test (weight 2) and of G tests."""
    count = len(x.ids)
    shape = (len(x.fractions), len(y.fractions))
    table = np.bincount(x.ids * shape[1] + y.ids, minlength=math.prod(shape)).reshape(shape)
    sizes = set(np.minimum(TEST_RESOLUTIONS, max(math.isqrt(count // MIN_CELL_SIZE), 2)))
    tables = (x.compute_coarsening(size).T @ table @ y.compute_coarsening(size) for size in sizes)
    p_values = [p_value for p_value in map(_run_g_test, tables) if p_value is not None]
    u, v = (np.nan_to_num(bins.centers - 0.5) for bins in (x, y))
    # Either variance estimate can be too small when values are rare, so use the larger one.
    variance = max(u**2 @ table @ v**2, count * (x.fractions @ u**2) * (y.fractions @ v**2))
    if variance > 1e-9:
        p_values += [chdtrc(1, (u @ table @ v) ** 2 / variance) / 2] * 2
    return float(min(min(p_values) * len(p_values), 1.0)) if p_values else 1.0


def _run_g_test(table: np.ndarray) -> float | None:
    """The p-value with Williams's correction, or None without degrees of freedom.

    `scipy.stats.chi2_contingency` lacks the correction, and would add 1 ms to each ranked column.
    """
    table = table[np.ix_(*(table.sum(axis) >= MIN_MARGINAL_COUNT for axis in (1, 0)))]
    table = table[np.ix_(table.any(axis=1), table.any(axis=0))]
    if min(table.shape) < 2:
        return None
    dof = (table.shape[0] - 1) * (table.shape[1] - 1)
    count = table.sum()
    margins = (table.sum(axis=1), table.sum(axis=0))
    statistic = 2 * xlogy(table, table * count / np.outer(*margins)).sum()
    correction = math.prod(count * np.sum(1 / margin) - 1 for margin in margins) / (6 * count * dof)
    return chdtrc(dof, max(statistic, 0.0) / (1 + correction))
