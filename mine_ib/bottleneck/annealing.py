"""The annealing of β for a task without labels.

A contrastive loss has no gradient until the codes of two views agree, whereas the rate always has
one. A β that suits a trained model therefore collapses a new one. Here β starts near zero, and
approaches its value only after the views agree.
"""

from collections.abc import Iterable

import keras
from keras import ops

from mine_ib.bottleneck.beta_controllers import BetaController
from mine_ib.bottleneck.beta_state import CONSTANT, TARGET_RATE, BetaState
from mine_ib.bottleneck.layer import Bottleneck
from mine_ib.bottleneck.warm_up import count_guaranteed_steps
from mine_ib.utils.tensors import Tensor

INITIAL_BETA = 0.005
"""Low enough for the views to agree, and high enough that neighbouring codes still overlap."""

FIT_FRACTION = 0.7
"""The fraction of a fit's steps that the annealing takes."""

HOLD_FRACTION = 0.2
"""The fraction of the annealing that stays at `INITIAL_BETA`."""


def count_annealing_steps(
    epochs: int, epoch_steps: float, callbacks: Iterable[keras.callbacks.Callback]
) -> int:
    return round(FIT_FRACTION * count_guaranteed_steps(epochs, epoch_steps, callbacks))


class AnnealedBetaState(BetaState):
    """Limits a constant β, or that of a target rate, by a ceiling that rises quadratically."""

    def has_warm_up(self) -> bool:
        return self._get_index() in (CONSTANT, TARGET_RATE)

    def apply_warm_up(self, beta: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply_ceiling(beta), ops.zeros(())

    def record_step(self, rate: Tensor, controller: BetaController) -> None:
        super().record_step(rate, controller)
        if controller is self._target:  # Prevents integral windup.
            self.base_beta.assign(self._apply_ceiling(self.base_beta.value))

    def _apply_ceiling(self, beta: Tensor) -> Tensor:
        remaining = self.compute_remaining_warm_up()
        progress = ops.relu(1.0 - remaining / (1.0 - HOLD_FRACTION))
        # The β of a target rate is not known in advance, but at 1 every code collapses.
        final_beta = 1.0 if self.controller is self._target else beta
        ceiling = INITIAL_BETA + ops.square(progress) * ops.relu(final_beta - INITIAL_BETA)
        return ops.where(remaining > 0, ops.minimum(beta, ceiling), beta)


class AnnealedBottleneck(Bottleneck):
    """The `Bottleneck` of a `MultiViewBottleneck`."""

    state_class = AnnealedBetaState
