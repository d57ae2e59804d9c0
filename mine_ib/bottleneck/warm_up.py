"""The warm-up of a new model, which finds better optima than the full β from the first step.

A high β merges classes irreversibly before the network can separate them, so β starts low. The
true rate has no gradient between codes that do not overlap, so a decaying KL term towards the unit
Gaussian keeps the codes close during the warm-up.
"""

import math
from collections.abc import Iterable

import keras
from keras import ops

from mine_ib.utils.tensors import Tensor

MAX_INITIAL_BETA = 0.1
"""A β up to this value merges no classes. In multiples of the loss normalizer."""

KL_WEIGHT_RATIO = 3.0
"""The initial weight of the KL term, as a multiple of β."""

MAX_KL_WEIGHT = 0.02
"""Keeps the KL term itself from merging classes. In multiples of the loss normalizer."""

FIT_FRACTION = 0.75
"""The fraction of a fit's steps that the warm-up takes."""

MIN_STEPS_AT_FULL_BETA = 200
"""The steps that remain after the warm-up, so that a short fit still converges at its β."""

MAX_STEPS = 5000
"""Limits the warm-up of a long fit."""


def count_guaranteed_steps(
    epochs: int, epoch_steps: float, callbacks: Iterable[keras.callbacks.Callback]
) -> float:
    """Return the steps of a fit before an `EarlyStopping` can end it, or 0 if they are unknown."""
    if math.isinf(epoch_steps):
        return 0
    stoppers = (c for c in callbacks if isinstance(c, keras.callbacks.EarlyStopping))
    return epoch_steps * min([epochs, *(c.start_from_epoch + c.patience for c in stoppers)])


def count_warm_up_steps(
    epochs: int, epoch_steps: float, callbacks: Iterable[keras.callbacks.Callback]
) -> int:
    """Return the length of a fit's warm-up, or 0 if `epoch_steps` is unknown (infinite)."""
    steps = count_guaranteed_steps(epochs, epoch_steps, callbacks)
    return max(round(min(FIT_FRACTION * steps, steps - MIN_STEPS_AT_FULL_BETA, MAX_STEPS)), 0)


def compute_weights(
    beta: Tensor, initial_beta: Tensor, remaining: Tensor, loss_normalizer: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the effective β and the KL weight when the fraction `remaining` of a warm-up is left.

    β rises linearly to `beta` from the larger of `initial_beta` and `MAX_INITIAL_BETA`.
    """
    # At a normalized beta of 1 or more the optimal rate is 0, so skip the warm-up.
    remaining = ops.where(beta < loss_normalizer, remaining, 0.0)
    initial_beta = ops.maximum(initial_beta, MAX_INITIAL_BETA * loss_normalizer)
    kl_weight = ops.minimum(KL_WEIGHT_RATIO * beta, MAX_KL_WEIGHT * loss_normalizer)
    return beta - remaining * ops.relu(beta - initial_beta), remaining * kl_weight
