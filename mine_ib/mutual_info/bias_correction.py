"""The bias of a held-out score, for every critic that is fitted to data.

A critic's held-out score is below the true value by about as much as its training score is above
it, so half of their difference, the generalization gap, is added. The two scores also limit the
error of that correction. This is the whole bias if the critic's model is exact. A smoothing critic
also blurs detail, which no score reveals. That loss is a fraction of the information which falls
with the rows per column, as √(columns / rows).
"""

import math
from typing import NamedTuple

import numpy as np

from mine_ib.mutual_info import independence_tests, scoring
from mine_ib.mutual_info.cross_fitting import CrossFit
from mine_ib.mutual_info.result import RawEstimate

MAX_SMOOTHING_FACTOR = 2.0
"""The largest smoothing loss in units of nats·√(columns / rows), on the development tasks of
`benchmarks.tasks`. Discontinuous densities reach it."""

MAX_WIDTH = 40
"""Wider variables are reduced or redundant, so further columns add no smoothing loss."""

MAX_MIDPOINT_GAP = 0.1
"""Up to this difference between InfoNCE and its leave-one-out version, in nats, their midpoint is
unbiased."""

SATURATION_MARGIN = 0.5
"""InfoNCE is saturated this close to log(block size), or this far below its leave-one-out form."""

VARIATIONAL_SATURATION_MARGIN = 2.5
"""The other bounds are saturated this close to log(groups), where their variance explodes."""


class Bias(NamedTuple):
    """In nats, the amount to add to a held-out score, and how much more may be missing."""

    correction: float
    upper_margin: float


def estimate_bias(
    nats: float,
    gap: float,
    width: int,
    sample_sizes: tuple[float, float],
    nonlinear_nats: float = 0.0,
    is_normal: bool = False,
) -> Bias:
    """Estimate the bias of a held-out score.

    Args:
        nats: The held-out score.
        gap: The generalization gap.
        width: The total number of columns of x and y.
        sample_sizes: The number of training rows, which the correction assumes, and the effective
            number of independent ones, which the margin assumes.
        nonlinear_nats: The part of `nats` that a network added to the Gaussian critic's score.
        is_normal: Whether the Gaussian model holds, so that only `nonlinear_nats` are smoothed.
    """
    nats = max(nats, 0.0)
    overfitting = min(gap, nats) / 2  # Without a held-out score, the gap is only noise.
    smoothing, max_smoothing = (math.sqrt(min(width, MAX_WIDTH) / n) for n in sample_sizes)
    smoothed_nats = nonlinear_nats if is_normal else nats
    return Bias(
        overfitting + smoothing * nonlinear_nats,
        gap - overfitting + MAX_SMOOTHING_FACTOR * max_smoothing * smoothed_nats,
    )


def correct_critic_scores(
    fit: CrossFit, group_ids: np.ndarray, width: int, is_unbounded: bool
) -> RawEstimate:
    """Turn cross-fitted scores into an estimate with bias bounds and a permutation p-value.

    Args:
        fit: The scores of all folds.
        group_ids: The group of each row.
        width: The total number of columns of x and y.
        is_unbounded: Whether one variable is partly a deterministic function of the other.
    """
    scores = scoring.concatenate_scores(fit.test_scores)
    values = scores.bound
    bound = float(values.mean())
    block_gap = 0.0
    if fit.method in ("auto", "infonce"):
        test_size = len(fit.folds[0].test)
        block_size = test_size / math.ceil(test_size / fit.block_size)
        max_nats = math.log(min(block_size, len(group_ids) / len(fit.folds)))
        block_gap = max(float(scores.leave_one_out.mean()) - bound, 0.0)
        is_saturated = bound > max_nats - SATURATION_MARGIN
        is_saturated |= block_gap > SATURATION_MARGIN
    else:
        max_nats = math.log(group_ids.max() + 1)
        is_saturated = bound > max_nats - VARIATIONAL_SATURATION_MARGIN
    if fit.table_count == len(fit.folds):  # Normalized ratios need no negative samples.
        values = scores.joint
        block_gap = 0.0
        is_saturated = False
    excess = 0.0 if fit.copula_excess is None or is_unbounded else fit.copula_excess.mean()
    uses_copula = block_gap > MAX_MIDPOINT_GAP and MAX_MIDPOINT_GAP / 2 < excess < block_gap
    if uses_copula:
        values = values + fit.copula_excess
        block_gap = 0.0
    midpoint = min(block_gap, MAX_MIDPOINT_GAP) / 2 if fit.method == "auto" else 0.0
    nonlinear = 0.0 if fit.table_count else max(bound - max(fit.linear_nats, 0.0), 0.0)
    gap = fit.compute_generalization_gap()
    sizes = (len(fit.folds[0].splits[0].training), fit.effective_size)
    bias = estimate_bias(values.mean(), gap, width, sizes, nonlinear, fit.is_normal)
    if fit.method != "auto" or fit.table_count:  # These are reported without a correction.
        bias = Bias(0.0, sum(bias))
    upper_margin = bias.upper_margin + fit.undetected_nats + block_gap - 2 * midpoint
    if is_unbounded or (is_saturated and not uses_copula):
        upper_margin = math.inf
    flags = {
        "still_rising": fit.still_rising,
        "unbounded": is_unbounded,
        "rests_on_model": uses_copula,
        "saturated": is_saturated,
    }
    units = np.concatenate([fold.swap_units for fold in fit.folds])
    return RawEstimate(
        values + midpoint + bias.correction,
        bound,
        lower_margin=bias.correction,
        upper_margin=upper_margin,
        p_value=independence_tests.run_gain_test(scores.swap[units >= 0], units[units >= 0]),
        rows=np.concatenate([fold.test for fold in fit.folds]),
        max_nats=max_nats,
        flags={name for name, is_set in flags.items() if is_set},
        learning_curves=fit.learning_curves,
    )


def subtract_estimates(joint: RawEstimate, marginal: RawEstimate, ids: np.ndarray) -> RawEstimate:
    """I(X;Y|W) = I(X;Y,W) - I(X;W), for two estimates on the same folds. `ids` are the groups.

    An underestimate of the second term looks like dependence, so the test subtracts its bias bound.
    """
    values = joint.values - marginal.values
    lower_margin = joint.lower_margin + marginal.upper_margin
    p_value = 1.0
    if math.isfinite(lower_margin):
        p_value = independence_tests.run_gain_test(values - lower_margin, ids[joint.rows])
    return joint._replace(
        values=values,
        bound=joint.bound - marginal.bound,
        lower_margin=lower_margin,
        upper_margin=joint.upper_margin + marginal.lower_margin,
        p_value=p_value,
        flags=(joint.flags | marginal.flags) - (marginal.flags & {"unbounded"}),
        learning_curves={
            f"{prefix} y, {name}": curve
            for prefix, term in (("with", joint), ("without", marginal))
            for name, curve in term.learning_curves.items()
        },
    )
