"""Variational bounds on mutual information, in nats, and the gradient operators that train them.

`joint` holds a critic's scores of positive pairs (x, z), and `marginal` its scores of negative
pairs, whose x and z are independent. A marginal score equal to `MASKED_SCORE` is ignored.
"""

from typing import Any

from keras import ops

from mine_ib.utils.tensors import Tensor

MASKED_SCORE = -1e30
"""A finite substitute for minus infinity, whose gradients would be NaN."""


def _count_unmasked(scores: Tensor, axis: int | None = None) -> Tensor:
    return ops.sum(ops.cast(ops.not_equal(scores, MASKED_SCORE), "float32"), axis=axis)


def compute_log_mean_exp(scores: Tensor, axis: int | None = None) -> Tensor:
    """log mean exp of the unmasked scores, without overflow."""
    count = ops.maximum(_count_unmasked(scores, axis), 1.0)
    return ops.logsumexp(scores, axis=axis) - ops.log(count)


def mask_diagonal(scores: Tensor) -> Tensor:
    """Mask the entries (i, i) of a score matrix, which are the positive pairs."""
    row_count, column_count = ops.shape(scores)
    is_diagonal = ops.equal(ops.arange(row_count)[:, None], ops.arange(column_count)[None, :])
    return ops.where(is_diagonal, MASKED_SCORE, scores)


def compute_dv_bound(joint: Tensor, marginal: Tensor) -> Tensor:
    """The Donsker-Varadhan bound, mean(joint) - log mean exp(marginal)."""
    return ops.mean(joint) - compute_log_mean_exp(marginal)


def compute_nwj_bound(joint: Tensor, marginal: Tensor) -> Tensor:
    """The NWJ bound (MINE-f), mean(joint) - mean exp(marginal - 1)."""
    return ops.mean(joint) - ops.exp(compute_log_mean_exp(marginal) - 1.0)


def compute_info_nce_bound(joint: Tensor, marginal: Tensor) -> Tensor:
    """The InfoNCE bound, at most log(K + 1), where `marginal` has K negatives in each row."""
    scores = ops.concatenate([joint[:, None], marginal], axis=1)
    return ops.mean(joint - compute_log_mean_exp(scores, axis=1))


def compute_js_objective(joint: Tensor, marginal: Tensor) -> Tensor:
    """The logistic objective. Not an MI bound, but its optimal critic is the log density ratio."""
    negative_loss = ops.sum(ops.softplus(marginal)) / _count_unmasked(marginal)
    return -ops.mean(ops.softplus(-joint)) - negative_loss


def replace_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value` in the forward pass, with the gradient of `surrogate` in the backward pass."""
    return ops.stop_gradient(value) + (surrogate - ops.stop_gradient(surrogate))


def scale_gradient(x: Tensor, factor: Tensor) -> Tensor:
    """Return `x` in the forward pass, and multiply its gradient by `factor`."""

    @ops.custom_gradient
    def apply_identity(x: Tensor, factor: Tensor) -> Any:
        def compute_gradients(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
            gradient = args[0] if upstream is None else upstream  # PyTorch passes it by keyword.
            return factor * gradient, ops.zeros_like(factor)

        return x, compute_gradients

    return apply_identity(x, ops.stop_gradient(ops.convert_to_tensor(factor)))
