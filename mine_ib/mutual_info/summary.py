"""Turns an estimator's raw output into an `MIEstimate` with its interval and warnings."""

import math
from typing import Any

import numpy as np
from scipy.special import chdtri, stdtrit

from mine_ib.data.dependence import SampleGroups
from mine_ib.mutual_info import discrete
from mine_ib.mutual_info.result import MIEstimate, RawEstimate
from mine_ib.mutual_info.variables import Variable
from mine_ib.ops.statistics import compute_grouped_mean

SIGNIFICANCE = 0.05


def _compute_sampling_margin(values: np.ndarray, group_ids: np.ndarray) -> float:
    """The half-width of Student's confidence interval for the mean."""
    count = np.count_nonzero(np.bincount(group_ids))
    stderr = compute_grouped_mean(values, group_ids).stderr
    return float(stdtrit(count - 1, 1 - SIGNIFICANCE / 2)) * stderr


def summarize_estimate(
    raw: RawEstimate, variables: list[Variable], groups: SampleGroups, method: str = "auto"
) -> MIEstimate:
    """Add the sampling error and the warnings, and clip to the entropy of discrete `variables`."""
    nats, stderr = compute_grouped_mean(raw.values, groups.ids[raw.rows])
    if not math.isfinite(nats):
        raise RuntimeError(f'The critic diverged with method="{method}". Try method="auto".')
    margin = _compute_sampling_margin(raw.values, groups.ids[raw.rows])
    # A constant critic has no variance, but a likelihood ratio test misses up to this many nats.
    resolution = float(chdtri(1, SIGNIFICANCE)) / (2 * groups.count)
    # The sampling error and the error of the bias correction are independent.
    high = max(max(nats, 0.0) + math.hypot(margin, raw.upper_margin), resolution + raw.upper_margin)
    for symbols in (variable.symbols for variable in variables if variable.is_discrete):
        information = discrete.compute_self_information(symbols)
        if high < information.mean():
            continue
        # The fraction of singletons estimates the probability of unobserved values (Good-Turing).
        unobserved = np.mean(np.bincount(symbols)[symbols] == 1) * information.max()
        entropy = discrete.compute_jackknife_entropy(symbols, groups.ids)
        entropy_margin = float(unobserved) + max(
            _compute_sampling_margin(entropy, groups.ids), resolution
        )
        nats = min(nats, float(information.mean()))
        high = min(high, float(entropy.mean()) + entropy_margin)
    low = nats - math.hypot(margin, raw.lower_margin)
    is_significant = raw.p_value < SIGNIFICANCE
    nats = max(nats, 0.0)
    warnings = {
        "unbounded": "A column is an exact function of the other variable: the MI is unbounded.",
        "saturated": f"The bound is saturated: its limit here is about {raw.max_nats:.1f} nats.",
        "rests_on_model": f"The part above {raw.bound:.2f} nats assumes a Gaussian copula.",
        "still_rising": "Training ended before convergence, so the estimate may be too low.",
    }
    flags: dict[str, Any] = dict.fromkeys(raw.flags, True)
    return MIEstimate(
        nats=nats,
        interval=(float(np.clip(low, 0, nats)) if is_significant else 0.0, max(high, nats)),
        p_value=min(float(raw.p_value), 1.0),
        stderr=stderr,
        bound=min(raw.bound, nats) if "counted" in flags else raw.bound,
        method=method,
        rows=len(groups.ids),
        notes=tuple(text for name, text in warnings.items() if name in flags),
        learning_curves=dict(raw.learning_curves),
        **flags,
    )
