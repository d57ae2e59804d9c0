"""The layer that stores the variables of the β controllers, and selects the active controller."""

from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.bottleneck import beta_controllers, warm_up
from mine_ib.bottleneck.beta_controllers import BetaController
from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.checks import check_number
from mine_ib.utils.tensors import Tensor, assign_if

DEFAULT_BETA = 0.01
"""In multiples of `loss_normalizer`."""

CONSTANT, SCHEDULED, TABULATED, TARGET_RATE = range(4)
"""The values of `BetaState.controller_index`. Stored files contain them."""


class BetaState(Float32Layer):
    """Stores β and the index of its controller in variables, so that they are saved as weights.

    Stored files depend on the order and shapes of the variables, and on the names in
    `VARIABLE_DEFAULTS`.

    Args:
        beta: A number, a schedule over training steps, or None for the default.
        target_rate: The rate to maintain in nats, in place of `beta`.

    Attributes:
        controller: The active controller, which a `Trainer` traces into its step.
        on_controller_change: Set by a `Trainer` to the function that retraces its step.
        loss_normalizer: The task loss that corresponds to one nat.
        input_noise_rate: The moving average of I(ε;Z|X), for an encoder with input noise ε.
    """

    VARIABLE_DEFAULTS: ClassVar = {"unit": 1.0} | dict.fromkeys(
        ("table", "table_start", "warm_up", "inner_rate"), 0.0
    )

    RATE_MOMENTUM = 0.9
    """Averages the batch estimates over about 10 steps, so that the controller lags little."""

    INPUT_NOISE_MOMENTUM = 0.99
    """Higher than `RATE_MOMENTUM`, since each of these estimates comes from a single sample."""

    def __init__(self, beta: float | Schedule | None, target_rate: float | None) -> None:
        super().__init__()
        if beta is not None and target_rate is not None:
            raise ValueError(
                "Pass `beta` or `target_rate`, not both. "
                f"Received: beta={beta}, target_rate={target_rate}"
            )
        self.base_beta = self.add_state("base_beta")
        self.target_rate = self.add_state("target_rate")
        self.controller_index = self.add_state("controller_index")
        self.running_rate = self.add_state("running_rate")
        self.rate_bias = self.add_state("rate_bias")
        self.step = self.add_weight(
            (), "zeros", "int", trainable=False, aggregation="only_first_replica", name="step"
        )
        # Each key of `VARIABLE_DEFAULTS` must also be an attribute name.
        self.loss_normalizer = self.unit = self.add_state("unit", value=1.0)
        self.table = self.add_state("table", (1024,))
        self.table_start = self.add_state("table_start")
        self.warm_up = self.add_state("warm_up", (3,))  # Last step, step count and initial β.
        self.input_noise_rate = self.inner_rate = self.add_state("inner_rate")

        self._constant = beta_controllers.ConstantBeta(self.base_beta)
        self._scheduled: beta_controllers.ScheduledBeta | None = None
        self._tabulated = beta_controllers.TabulatedBeta(self.table, self.table_start, self.step)
        self._target = beta_controllers.TargetRateController(
            self.base_beta, self.target_rate, self.running_rate, self.rate_bias, self.unit
        )
        self.controller: BetaController = self._constant
        self.on_controller_change: Callable[[], None] | None = None
        if target_rate is None:
            self.set_beta(DEFAULT_BETA if beta is None else beta)
        else:
            self.set_target_rate(target_rate)
        self._is_default = beta is None
        self.built = True

    @property
    def step_variables(self) -> list[keras.Variable]:
        """The variables to roll back after a skipped step. A step assigns no other float."""
        return [self.base_beta, self.running_rate, self.input_noise_rate]

    def is_scalable(self) -> bool:
        """Whether the user specified no β and training has not started."""
        return self._is_default and not to_float(self.step)

    def set_loss_normalizer(self, normalizer: float) -> None:
        """Assign `loss_normalizer`, and rescale β by the same factor."""
        self.base_beta.assign(self.base_beta * (normalizer / to_float(self.loss_normalizer)))
        self.loss_normalizer.assign(normalizer)

    def scale_default_beta(self, term_count: float) -> None:
        """Scale the default β, or a target rate's initial β, to a mean of `term_count` terms."""
        default = self._target.initial_beta if self._get_index() == TARGET_RATE else DEFAULT_BETA
        self.base_beta.assign(default * to_float(self.loss_normalizer) / term_count)

    def get_beta(self) -> float:
        """Return the current β without the warm-up. Call it outside a compiled step."""
        return to_float(self._list_controllers()[self._get_index()].compute_beta())

    def set_beta(self, beta: float | Schedule) -> None:
        """Activate a constant β or a schedule, and cancel any warm-up."""
        index = CONSTANT
        initial_beta = float(beta(0)) if isinstance(beta, Schedule) else beta
        self.base_beta.assign(check_number("beta", initial_beta))
        if isinstance(beta, Schedule):
            index = SCHEDULED
            self._scheduled = beta_controllers.ScheduledBeta(beta, self.step)
            if to_float(self.step) and self.on_controller_change is None:
                # A user's model has already compiled its step, and this layer cannot retrace it.
                index = TABULATED
                self._tabulated.tabulate_schedule(beta)
        self.target_rate.assign(0.0)
        self._activate_controller(index)

    def set_target_rate(self, target_rate: float) -> None:
        """Activate the `TargetRateController` from the current β, and cancel any warm-up."""
        self.target_rate.assign(check_number("target_rate", target_rate, above=True))
        if not to_float(self.base_beta):
            self.base_beta.assign(self._target.initial_beta * to_float(self.loss_normalizer))
        self._activate_controller(TARGET_RATE)

    def _activate_controller(self, index: int) -> None:
        self.controller_index.assign(index)
        self._is_default = index == TARGET_RATE
        self.schedule_warm_up(0)
        self.sync_controller()

    def sync_controller(self) -> None:
        """Set `controller` from `controller_index`, which copying weights may have changed."""
        controller = self._list_controllers()[self._get_index()]
        if controller is not self.controller:
            self.controller = controller
            if self.on_controller_change is not None:
                self.on_controller_change()

    def build_switched_controller(self) -> BetaController:
        """Return a controller that reads `controller_index` at run time."""
        return beta_controllers.SwitchedController(self.controller_index, self._list_controllers())

    def _list_controllers(self) -> list[BetaController]:
        return [self._constant, self._scheduled or self._constant, self._tabulated, self._target]

    def _get_index(self) -> int:
        return round(to_float(self.controller_index))

    def has_warm_up(self) -> bool:
        """Whether the warm-up applies to the active controller."""
        return self._get_index() == CONSTANT

    def schedule_warm_up(self, steps: int, initial_beta: float = 0.0) -> None:
        """Warm β up over the next `steps`, if `has_warm_up`."""
        steps *= self.has_warm_up()
        self.warm_up.assign(np.array([to_float(self.step) + steps, steps, initial_beta], "float32"))

    def compute_remaining_warm_up(self) -> Tensor:
        """Return the fraction of the warm-up that is left at this step."""
        last_step, step_count, _ = ops.unstack(ops.convert_to_tensor(self.warm_up), 3)
        return ops.relu(last_step - ops.cast(self.step, "float32")) / ops.maximum(step_count, 1.0)

    def apply_warm_up(self, beta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the β of this training step, and the weight of the KL warm-up term."""
        initial_beta = ops.convert_to_tensor(self.warm_up)[2]
        remaining = self.compute_remaining_warm_up()
        return warm_up.compute_weights(beta, initial_beta, remaining, self.loss_normalizer.value)

    def get_arguments(self) -> dict[str, Any]:
        """Return the `beta` and `target_rate` arguments that recreate the active controller."""
        index = self._get_index()
        if index == TARGET_RATE:
            return {"beta": None, "target_rate": to_float(self.target_rate)}
        beta = to_float(self.base_beta)
        if index != CONSTANT and self._scheduled is not None:
            beta = self._scheduled.schedule
        return {"beta": None if self.is_scalable() else beta, "target_rate": None}

    def load_own_variables(self, store: Any) -> None:
        variables = (self.base_beta, self.target_rate, self.controller_index)
        previous = [(variable, to_float(variable)) for variable in variables]
        super().load_own_variables(store)
        if to_float(self.target_rate):  # In older files only `target_rate` marks this controller.
            self.controller_index.assign(TARGET_RATE)
        elif self._get_index() != CONSTANT and self._scheduled is None:
            # The weights were saved under a schedule, which they do not contain.
            for variable, value in previous:
                variable.assign(value)
        self.sync_controller()

    def record_step(self, rate: Tensor, controller: BetaController) -> None:
        """Update `running_rate` with this step's estimate, then advance `controller` and `step`."""
        average = self.RATE_MOMENTUM * self.running_rate + (1 - self.RATE_MOMENTUM) * rate
        assign_if(ops.isfinite(rate), self.running_rate, ops.where(self.step > 0, average, rate))
        if controller is not self._constant:
            self.base_beta.assign(controller.compute_next_base())
        self.step.assign_add(1)

    def record_input_noise_rate(self, rate: Tensor) -> None:
        """Update `input_noise_rate` with one sample's estimate."""
        momentum = self.INPUT_NOISE_MOMENTUM
        average = momentum * self.input_noise_rate + (1 - momentum) * rate
        assign_if(ops.isfinite(rate), self.input_noise_rate, average)


def to_float(value: Tensor) -> float:
    """Return the shortest float that rounds to a float32 scalar: 0.1, not 0.10000000149."""
    return float(str(np.float32(ops.convert_to_numpy(value))))
