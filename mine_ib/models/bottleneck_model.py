"""The base class of the models that train one `Bottleneck` against a task."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops
from keras.callbacks import Callback, History

from mine_ib.bottleneck.layer import Bottleneck
from mine_ib.bottleneck.warm_up import count_warm_up_steps
from mine_ib.evaluation.result import Information
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.layers.mine import MINE
from mine_ib.models.target_calibration import TargetCalibration
from mine_ib.penalties.base import Penalty
from mine_ib.training import invalid_batches, steps
from mine_ib.training.callback_utils import flatten_callbacks
from mine_ib.training.fit_options import FitOptions
from mine_ib.training.optimizers import Optimizer, combine_optimizers, get_main_optimizer
from mine_ib.training.trainer import Trainer
from mine_ib.utils.keras_internals import flatten_layers, is_stateless
from mine_ib.utils.tensors import Nest, Tensor

INFERENCE_BATCH_SIZE = 1000
"""Uncompiled inference has a high overhead per batch, so it uses large batches."""


class BottleneckModel(Trainer):
    """Holds a `Bottleneck`, and trains its penalty with a second optimizer. `sweep` takes any."""

    def __init__(self, bottleneck: Bottleneck, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})  # `call` also receives labels.
        self.task_loss_tracker = keras.metrics.Mean("task_loss")
        self.beta_tracker = keras.metrics.Mean("beta")
        self.bottleneck = bottleneck
        self._attach_beta_state(bottleneck.price)

    @property
    def encoder(self) -> StochasticEncoder:
        return self.bottleneck.encoder

    @property
    def penalty(self) -> Penalty:
        return self.bottleneck.penalty

    @property
    def target_rate(self) -> float | None:
        """The rate in nats that β is adjusted to maintain, or None."""
        return self.bottleneck.target_rate

    @target_rate.setter
    def target_rate(self, value: float) -> None:
        self.bottleneck.target_rate = value

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        tracker = self.bottleneck.rate_tracker  # On JAX the layer's `metrics` exclude it.
        return [*(metric for metric in super().metrics if metric is not tracker), tracker]

    def information(self, x: Any, y: Nest = None, *, groups: Any, seed: int) -> Information:
        """Bound the rate and the relevance on held-out data."""
        raise NotImplementedError

    def list_networks(self) -> list[keras.layers.Layer]:
        """Return the encoder and the networks of the task, without the penalty's."""
        raise NotImplementedError

    def compute_sampled_loss(self, x: Any, y: Nest, seed: int) -> tuple[float, float]:
        """Return the task loss of one sampled code per sample, and its standard error."""
        raise NotImplementedError

    def _pack_batch(self, data: Nest, has_non_finite: Tensor) -> tuple[Any, Nest, Nest]:
        """Return the input of `call`, the labels and the sample weights of one step."""
        raise NotImplementedError

    def _fit_bottleneck(
        self, options: FitOptions, warm_up: bool, callbacks: Sequence[Callback] = ()
    ) -> History:
        options, calibration = self.prepare_training(options, warm_up)
        return self._run_fit(options, [*callbacks, calibration] if calibration else callbacks)

    def prepare_training(
        self, options: FitOptions, warm_up: bool = True
    ) -> tuple[FitOptions, TargetCalibration | None]:
        """Build the model and schedule its warm-up. Return the options and a target's callback."""
        options = self._prepare_fit(options)
        if warm_up and not self.step_count:
            self.bottleneck.price.schedule_warm_up(self._count_warm_up_steps(options))
        has_target = self.target_rate is not None
        return options, self._make_target_calibration(options.x) if has_target else None

    def _count_warm_up_steps(self, options: FitOptions) -> int:
        if self.bottleneck.power > 1:  # The effective beta is already small at a low rate.
            return 0
        callbacks = flatten_callbacks(options.callbacks)
        return count_warm_up_steps(options.remaining_epochs, options.epoch_steps, callbacks)

    def _make_target_calibration(self, x: Any) -> TargetCalibration:
        return TargetCalibration(self.bottleneck, x)

    def _compile_with_critic(
        self, optimizer: str | Optimizer, critic_optimizer: str | Optimizer | None, **kwargs: Any
    ) -> None:
        optimizer = get_main_optimizer(optimizer)
        critic_optimizer = keras.optimizers.get(
            critic_optimizer or keras.optimizers.Adam(self.penalty.learning_rate, name="critic")
        )
        combined = combine_optimizers(optimizer, [critic_optimizer], lambda: [self._list_critics()])
        user_optimizers = {"optimizer": optimizer, "critic_optimizer": critic_optimizer}
        self._compile(combined, user_optimizers, **kwargs)

    def _sum_layer_losses(self) -> Tensor:
        return sum(ops.sum(ops.cast(loss, "float32")) for loss in self.losses)

    def _list_critics(self) -> list[keras.layers.Layer]:
        return [layer for layer in flatten_layers(self) if isinstance(layer, Penalty | MINE)]

    # These wrappers only prepare the batch, and then call Keras's step for the backend.
    def train_step(self, *state_and_data: Any) -> Any:
        *state, data = state_and_data
        # Fused and vectorized steps read arrays, which `fit` has already checked.
        is_vectorized = is_stateless()
        batch = self._prepare_batch(
            data, is_vectorized or bool(self._compile_state.config.fused_batch_size)
        )
        step = (
            functools.partial(steps.run_stateless_train_step, self)
            if is_vectorized
            else super().train_step
        )
        return steps.run_with_rollback(step, self, self.fault_counter, *state, batch)

    def test_step(self, *state_and_data: Any) -> Any:
        *state, data = state_and_data
        return super().test_step(*state, self._prepare_batch(data, is_finite=False))

    def _prepare_batch(self, data: Nest, is_finite: bool) -> tuple[Any, Nest, Nest]:
        has_non_finite = ops.array(False)
        if not is_finite:
            finite_data, has_non_finite = invalid_batches.replace_non_finite(data)
            if invalid_batches.has_unguarded_state(self):  # Otherwise the compiler drops the copy.
                data = finite_data
        return self._pack_batch(data, has_non_finite)
