"""The total correlation of Gaussian codes, estimated from the posteriors of one batch.

Codes that are independent given the input satisfy TC = Σ_k I(X;Z_k) - I(X;Z_1, ..., Z_K). The mean
of a batch's posteriors approximates the marginal in each of these rates. With the sample's own
posterior it gives a lower bound on the rate, and without it an upper bound (Poole et al. 2019).
"""

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from mine_ib.ops import mi_bounds
from mine_ib.utils.tensors import Tensor, get_batch_size


class BoundedEstimate(NamedTuple):
    """An estimate, and two values whose expectations bound the true value, in nats."""

    estimate: Tensor
    lower: Tensor
    upper: Tensor


def estimate_total_correlation(log_densities: Sequence[Tensor]) -> BoundedEstimate:
    """Return the batch's estimate, which is 0 for one sample, and its bounds.

    Args:
        log_densities: For each code, the matrix of log q(z[i] | x[j]).
    """
    joint = _estimate_rate(sum(log_densities[1:], log_densities[0]))
    rates = [_estimate_rate(matrix) for matrix in log_densities]
    upper_bounds = ops.stack([rate.upper for rate in rates])
    return BoundedEstimate(
        estimate=sum(rate.estimate for rate in rates) - joint.estimate,
        lower=sum(rate.lower for rate in rates) - joint.upper,
        # The joint rate is at least each code's own, so the highest one cancels in a second bound.
        upper=ops.minimum(
            ops.sum(upper_bounds) - joint.lower, ops.sum(ops.sort(upper_bounds)[:-1])
        ),
    )


def _estimate_rate(log_densities: Tensor) -> BoundedEstimate:
    """Return the InfoNCE and the leave-one-out bound, and the former with a bias correction."""
    batch_size = get_batch_size(log_densities)
    log_others = ops.logsumexp(mi_bounds.mask_diagonal(log_densities), axis=1)
    log_ratio = log_others - ops.diagonal(log_densities)
    lower = ops.log(batch_size) - ops.mean(ops.softplus(log_ratio))
    upper = ops.log(batch_size - 1.0) - ops.mean(log_ratio)
    correction = ops.mean(_compute_jackknife_term(ops.sigmoid(-log_ratio)))
    return BoundedEstimate(
        lower + correction - _compute_jackknife_term(1.0 / batch_size), lower, upper
    )


def _compute_jackknife_term(own_weight: Tensor) -> Tensor:
    """Return the jackknife's correction of InfoNCE, to second order in the mixture weights w.

    Deleting each other posterior in turn gives 1 + Σ_{j≠i} log(1 - w_j) ≈ w_i - Σ_{j≠i} w_j² / 2.
    Since w is the posterior of the code's source, Σ_j w_j² has the expectation of w_i. The result
    is at most 1 nat, so unlike the leave-one-out bound it cannot be made to diverge in training.
    """
    return 0.5 * own_weight * (1.0 + own_weight)
