"""The ways to compute β in a training step. Each controller holds the variables that it reads."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.utils.tensors import Tensor


class BetaController(Protocol):
    """Both methods are pure functions of the controller's variables."""

    def compute_beta(self) -> Tensor:
        """Return β for the current step."""

    def compute_next_base(self) -> Tensor:
        """Return the value of `BetaState.base_beta` for the next step."""
        return self.compute_beta()


@dataclasses.dataclass(eq=False)
class ConstantBeta(BetaController):
    """Returns the value of a variable."""

    base_beta: keras.Variable

    def compute_beta(self) -> Tensor:
        return self.base_beta.value


@dataclasses.dataclass(eq=False)
class ScheduledBeta(BetaController):
    """Evaluates a Keras schedule, which becomes part of the compiled step."""

    schedule: Schedule
    step: keras.Variable

    def compute_beta(self) -> Tensor:
        return ops.cast(self.schedule(ops.convert_to_tensor(self.step)), "float32")


@dataclasses.dataclass(eq=False)
class TabulatedBeta(BetaController):
    """Interpolates a schedule linearly, for a step that was compiled before it was assigned.

    Attributes:
        table: The schedule's value at each knot.
        first_step: The step of the first knot.
        step: The step counter.
        spacing_scale: Knots start one step apart, and their spacing grows by a factor of e over
            this many knots. So 1,024 knots cover 5e8 steps.
    """

    table: keras.Variable
    first_step: keras.Variable
    step: keras.Variable
    spacing_scale: float = 64.0

    def tabulate_schedule(self, schedule: Schedule) -> None:
        """Fill `table` with the values of `schedule` from the current step on."""
        first_step = float(self.step.numpy())
        offsets = self.spacing_scale * np.expm1(np.arange(self.table.shape[0]) / self.spacing_scale)
        values = [float(schedule(first_step + offset)) for offset in offsets.tolist()]
        self.table.assign(np.array(values, "float32"))
        self.first_step.assign(first_step)

    def compute_beta(self) -> Tensor:
        elapsed = ops.relu(ops.cast(self.step, "float32") - self.first_step)
        position = self.spacing_scale * ops.log1p(elapsed / self.spacing_scale)
        distances = ops.abs(ops.arange(self.table.shape[0], dtype="float32") - position)
        return ops.sum(self.table * ops.relu(1.0 - distances))


@dataclasses.dataclass(eq=False)
class TargetRateController(BetaController):
    """A proportional-integral controller of log β, whose error is the rate minus `target_rate`.

    Attributes:
        base_beta: The integral term.
        target_rate: The setpoint, in nats.
        running_rate: The moving average of the rate estimate.
        rate_bias: The rate estimate minus the true rate.
        loss_normalizer: The unit of `initial_beta` and `beta_range`.
        proportional_gain: The slope of log β per nat of error. It makes the penalty convex.
        integral_gain: The change of log `base_beta` per step and nat of error. At this value β
            settles in about 1,500 steps.
        error_range: Clips the error, so that the high rate of a new model raises β slowly.
        initial_beta: The first `base_beta`.
        beta_range: Limits the integral term where `target_rate` cannot be reached.
    """

    base_beta: keras.Variable
    target_rate: keras.Variable
    running_rate: keras.Variable
    rate_bias: keras.Variable
    loss_normalizer: keras.Variable
    proportional_gain: float = 2.0
    integral_gain: float = 0.02
    error_range: tuple[float, float] = (-1.0, 0.3)
    initial_beta: float = 0.02
    beta_range: tuple[float, float] = (1e-6, 10.0)

    def compute_beta(self) -> Tensor:
        max_beta = self.beta_range[1] * self.loss_normalizer
        return ops.minimum(self._apply_gain(self.proportional_gain), max_beta)

    def compute_next_base(self) -> Tensor:
        normalized = self._apply_gain(self.integral_gain) / self.loss_normalizer
        return self.loss_normalizer * ops.clip(normalized, *self.beta_range)

    def _apply_gain(self, gain: float) -> Tensor:
        error = ops.clip(self.running_rate - self.rate_bias - self.target_rate, *self.error_range)
        return self.base_beta * ops.exp(gain * error)


@dataclasses.dataclass(eq=False)
class SwitchedController(BetaController):
    """Runs `controllers[index]`, for a step that cannot be retraced when `index` changes."""

    index: keras.Variable
    controllers: Sequence[BetaController]

    def compute_beta(self) -> Tensor:
        branches = [controller.compute_beta for controller in self.controllers]
        return ops.switch(ops.cast(ops.round(self.index), "int32"), branches)

    def compute_next_base(self) -> Tensor:
        branches = [controller.compute_next_base for controller in self.controllers]
        return ops.switch(ops.cast(ops.round(self.index), "int32"), branches)
