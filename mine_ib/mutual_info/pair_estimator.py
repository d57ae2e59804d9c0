"""Selects and runs the estimator of one pair of variables, for every public function."""

import dataclasses
import functools
from typing import Any

import numpy as np

from mine_ib.data import periodicity
from mine_ib.data.dependence import MIN_GROUPS, SampleGroups
from mine_ib.data.row_order import RowStructure
from mine_ib.mutual_info import (
    bias_correction,
    binning,
    conditioning,
    cross_fitting,
    discrete,
    histogram,
    independence_tests,
)
from mine_ib.mutual_info.functional_dependence import is_unbounded
from mine_ib.mutual_info.inputs import Feature
from mine_ib.mutual_info.neural import default_estimator, keras_estimators
from mine_ib.mutual_info.result import MIEstimate, RawEstimate
from mine_ib.mutual_info.summary import summarize_estimate
from mine_ib.mutual_info.variables import Variable
from mine_ib.utils.checks import check_count

type Arrangement = tuple[np.ndarray, SampleGroups]
"""All row indices in some order, and the groups of the rows in that order."""


class PairEstimator:
    """Estimates pairs of features that have the same rows and the same conditioning variable.

    Args:
        rows: The dependence between the rows.
        given: The variable to condition on.
        seed: The random seed, from which every pair starts.
        method: As in `estimate_mi`.
        critic: As in `estimate_mi`.
        is_screening: Whether there are many pairs. Single columns then never use a network, and
            their p-values resolve the small levels of multiple testing.

    Attributes:
        notes: What was inferred about the order of the rows, over all pairs so far.
    """

    def __init__(
        self,
        rows: RowStructure,
        given: Feature | None,
        seed: int,
        method: str = "auto",
        critic: Any = None,
        is_screening: bool = False,
    ) -> None:
        self.rows = rows
        self.given = given
        self.seed = check_count("seed", seed, 0)
        self.method = method
        self.critic = critic
        self.is_screening = is_screening
        self.notes: list[str] = []
        self._is_autocorrelated = functools.cache(
            lambda feature: rows.is_autocorrelated(feature.sequence)
        )

    def estimate_pair(self, x: Feature, y: Feature) -> MIEstimate:
        """Estimate I(x; y | given). The pointwise values are in the order of the input."""
        if self.is_screening and (x.is_identifier or y.is_identifier):  # No value recurs.
            return MIEstimate(0.0, (0.0, np.inf), 1.0, 0.0, 0.0, self.method, len(x))
        features = [y, x] if self.given is None else [y, x, self.given]
        matrices = [feature.values for feature in features]
        shuffled = self.rows.shuffle_rows(matrices, np.random.default_rng([self.seed, 1]))
        blocks = self._find_time_blocks(x, y)
        result = None
        if self.method == "auto" and sum(matrix.shape[1] for matrix in matrices) == 2:
            result = self._estimate_columns(x, y, shuffled, blocks)
        if result is not None:
            return result
        if blocks is None or self.rows.find_time_blocks([x.sequence, y.sequence]):
            return self._estimate_variables(x, y, *(blocks or shuffled))
        # The rows are sorted by many unobserved clusters, which only the test must keep intact.
        return self._estimate_variables(x, y, *shuffled, test_blocks=blocks)

    def _find_time_blocks(self, x: Feature, y: Feature) -> Arrangement | None:
        if not (self._is_autocorrelated(y) and self._is_autocorrelated(x)):
            return None
        # More consecutive classes than `MIN_GROUPS` suffice as the units of a test.
        blocks = self.rows.find_time_blocks([x.sequence, y.sequence], MIN_GROUPS)
        if blocks is not None:
            order, groups = blocks
            given = None if self.given is None else self.given.sequence[order]
            period = periodicity.describe_common_period(x.sequence[order], y.sequence[order], given)
            self.notes = list(dict.fromkeys([*self.notes, *groups.notes, *period]))
        return blocks

    def _estimate_columns(
        self, x: Feature, y: Feature, shuffled: Arrangement, blocks: Arrangement | None
    ) -> MIEstimate | None:
        """The value comes from shuffled rows. Time blocks give the test and widen the interval."""
        result = self._count_or_bin(x, y, *(blocks or shuffled), not self.is_screening)
        if result is None or blocks is None:
            return result
        table = self._count_or_bin(x, y, *shuffled, False) or result
        low = min(result.interval[0], table.interval[0])
        high = max(result.interval[1], table.interval[1])
        return dataclasses.replace(
            result, nats=table.nats, interval=(low, high), pointwise=table.pointwise
        )

    def _count_or_bin(
        self, x: Feature, y: Feature, order: np.ndarray, groups: SampleGroups, can_defer: bool
    ) -> MIEstimate | None:
        """Estimate two single columns. With `can_defer`, None if a network is more accurate."""
        rng = np.random.default_rng(self.seed)
        first, second = x.to_binned(order), y.to_binned(order)
        if min(len(first.bins.fractions), len(second.bins.fractions)) == 1:
            return self._make_zero_estimate(len(order))
        variables = [first.variable, second.variable]
        is_independent = groups.count == len(order)
        counted = discrete.count_information(first.variable, second.variable, None, groups.ids)
        is_exact = bool(counted) and first.bins.is_atomic.all() and second.bins.is_atomic.all()
        if counted and is_exact and is_independent:
            raw = counted._replace(p_value=histogram.run_contingency_tests(first.bins, second.bins))
        else:
            ranks = cross_fitting.rank_groups(groups, rng)
            raw = histogram.estimate_information(first, second, groups, ranks, rng)
            # Bins merge values: that lowers the variance, but loses an irregular dependence.
            if counted and (is_exact or _get_lower_limit(counted) > _get_lower_limit(raw)):
                raw = counted._replace(p_value=raw.p_value)
        if is_independent:  # The contingency tests merge rare values, which the estimate resolves.
            gain = independence_tests.run_gain_test(raw.values - raw.lower_margin, groups.ids)
            raw = raw._replace(p_value=independence_tests.combine_p_values(raw.p_value, gain))
        if can_defer and "counted" not in raw.flags:
            is_merged = any(
                item.is_category[0] and np.nanmax(item.values) >= binning.MAX_LEVELS
                for item in (x, y)
            )
            if is_merged or raw.lower_margin > histogram.MAX_CORRECTION:
                return None
            if is_unbounded(x.to_variable(order), y.to_variable(order)):
                return None
        elif can_defer and is_independent:  # The exact test has more power in a sparse table.
            a, b = (variable.symbols for variable in variables)
            p_value = discrete.run_permutation_test(a, b, np.zeros_like(order), rng)
            raw = raw._replace(p_value=p_value)
        return self._summarize(raw, variables, order, groups)

    def _estimate_variables(
        self,
        first: Feature,
        second: Feature,
        order: np.ndarray,
        groups: SampleGroups,
        test_blocks: Arrangement | None = None,
    ) -> MIEstimate:
        rng = np.random.default_rng(self.seed)
        x, y = first.to_variable(order), second.to_variable(order)
        given = None if self.given is None else self.given.to_variable(order)
        if given is not None and given.width:
            x = conditioning.drop_given_columns(x, given)
            y = conditioning.drop_given_columns(y, given)
        else:
            given = None
        if not (x.width and y.width):
            return self._make_zero_estimate(len(order))
        raw = None
        if self.method == "auto":
            raw = _estimate_by_counting(x, y, given, groups, rng)
        raw = raw or _estimate_by_critics(x, y, given, groups, self.method, self.critic, rng)
        if test_blocks is not None:
            rows, blocks = test_blocks
            condition = (
                None if self.given is None or given is None else self.given.to_variable(rows)
            )
            pair = first.to_variable(rows), second.to_variable(rows)
            raw = raw._replace(p_value=_run_linear_test(*pair, condition, blocks, rng))
        return self._summarize(raw, [x, y], order, groups)

    def _summarize(
        self, raw: RawEstimate, variables: list[Variable], order: np.ndarray, groups: SampleGroups
    ) -> MIEstimate:
        result = summarize_estimate(raw, variables, groups, self.method)
        pointwise = np.full(len(order), np.nan)
        pointwise[order[raw.rows]] = raw.values + result.nats - raw.values.mean()
        return dataclasses.replace(result, pointwise=pointwise)

    def _make_zero_estimate(self, row_count: int) -> MIEstimate:
        cause = "" if self.given is None else " or among the columns of `given`"
        note = f"x or y is constant{cause}, so the mutual information is 0."
        result = MIEstimate(0.0, (0.0, 0.0), 1.0, 0.0, 0.0, self.method, row_count)
        return dataclasses.replace(result, notes=(note,), pointwise=np.zeros(row_count))


def _get_lower_limit(raw: RawEstimate) -> float:
    return float(raw.values.mean()) - raw.lower_margin


def _estimate_by_counting(
    x: Variable, y: Variable, given: Variable | None, groups: SampleGroups, rng: np.random.Generator
) -> RawEstimate | None:
    raw = discrete.count_information(x, y, given, groups.ids)
    if raw is None:
        return None
    if groups.count == len(groups.ids):
        strata = np.zeros_like(groups.ids) if given is None else given.symbols
        p_value = discrete.run_permutation_test(x.symbols, y.symbols, strata, rng)
    else:
        linear = _run_linear_test(x, y, given, groups, rng)
        nonlinear = independence_tests.run_gain_test(raw.values - raw.lower_margin, groups.ids)
        p_value = independence_tests.combine_p_values(linear, nonlinear)
    return raw._replace(p_value=p_value)


def _estimate_by_critics(
    x: Variable,
    y: Variable,
    given: Variable | None,
    groups: SampleGroups,
    method: str,
    critic: Any,
    rng: np.random.Generator,
) -> RawEstimate:
    folds = cross_fitting.split_folds(groups, rng)

    def estimate_term(a: Variable, b: Variable) -> RawEstimate:
        if method == "auto":
            fit = default_estimator.fit_critics(a, b, folds, rng)
        else:
            fit = keras_estimators.fit_critics(a, b, folds, method, critic, rng)
        width = a.width + b.width
        return bias_correction.correct_critic_scores(fit, groups.ids, width, is_unbounded(a, b))

    linear = _run_linear_test(x, y, given, groups, rng)
    if given is None:
        raw = estimate_term(x, y)
    else:
        # With these columns in both terms, a critic cannot gain by inferring them from y.
        predictors = conditioning.compute_predictors(x, y, given)
        extended = given.append_columns(predictors, np.zeros(predictors.shape[1], bool))
        x = conditioning.residualize_variable(x, given, rng)
        y = conditioning.residualize_variable(y, given, rng)
        joint = estimate_term(x, y.append_columns(extended.values, extended.is_category))
        raw = bias_correction.subtract_estimates(joint, estimate_term(x, extended), groups.ids)
    return raw._replace(p_value=independence_tests.combine_p_values(linear, raw.p_value))


def _run_linear_test(
    x: Variable, y: Variable, given: Variable | None, groups: SampleGroups, rng: np.random.Generator
) -> float:
    if given is None:
        return independence_tests.run_linear_test(x, y, groups, rng)
    return conditioning.run_conditional_test(x, y, given, groups, rng)
