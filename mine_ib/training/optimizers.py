"""Combines the optimizers of the user's networks and of the critic into one optimizer."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mine_ib.utils.keras_internals import get_optimized_variables, is_stateless
from mine_ib.utils.tensors import Tensor

type Optimizer = keras.optimizers.Optimizer
type LayerGroups = Callable[[], Sequence[Sequence[keras.layers.Layer]]]


class SplitOptimizer(keras.optimizers.MultiOptimizer):
    """Routes each variable to one of several optimizers, and exposes only `main` to callbacks.

    If any gradient is not finite, it skips the whole update, like Optax's `apply_if_finite`: no
    weight, slot or iteration count changes.

    Args:
        main: The default optimizer.
        others: The other optimizers.
        get_layers: Returns a list of layers for each of `others`, whose weights it updates.
    """

    def __init__(
        self,
        main: Optimizer,
        others: Sequence[Optimizer],
        get_layers: LayerGroups,
    ) -> None:
        for optimizer in (main, *others):
            if isinstance(optimizer, keras.optimizers.MultiOptimizer):
                raise TypeError("Pass a single optimizer for each network, not a MultiOptimizer.")

        def select_optimizer(variable: keras.Variable) -> Optimizer:
            for optimizer, layers in zip(others, get_layers(), strict=True):
                if any(variable is weight for layer in layers for weight in layer.weights):
                    return optimizer
            return main

        super().__init__(select_optimizer, loss_scale_factor=main.loss_scale_factor)
        self.main = main
        self.others = list(others)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that learning-rate and EMA callbacks modify. It excludes `others`."""
        return [self.main]

    @property
    def learning_rate(self) -> Any:
        return self.main.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.main.learning_rate = value

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        self.main.exclude_from_weight_decay(*args, **kwargs)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        if not self.built and trainable_variables is not None:
            self.build(trainable_variables)  # A conditional branch cannot create variables.
        apply_gradients = super().apply
        _update_if_finite(
            _compute_squared_norm(grads),
            lambda: apply_gradients(grads, trainable_variables),
            [*get_optimized_variables(self), *self.variables],
        )

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        super().finalize_variable_values(var_list)
        if keras.backend.backend() == "jax" and any(o.use_ema for o in (self.main, *self.others)):
            # Each weight now shares a buffer with its EMA, which the next step cannot donate twice.
            for variable in var_list:
                variable.assign(ops.copy(variable.value))

    def save_own_variables(self, store: Any) -> None:
        store["0"] = self.iterations  # The inner optimizers save themselves.

    def load_own_variables(self, store: Any) -> None:
        self.iterations.assign(store["0"])


def _compute_squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The squared global norm. If it is finite, so is each square that Adam averages."""
    # TensorFlow's gradient of an embedding is an `IndexedSlices`.
    values = [g.values if hasattr(g, "dense_shape") else g for g in gradients if g is not None]
    return sum((ops.sum(ops.square(ops.cast(g, "float32"))) for g in values), ops.zeros(()))


def _update_if_finite(
    norm: Tensor, update: Callable[[], None], variables: Sequence[keras.Variable]
) -> None:
    """Call `update`, which assigns to `variables`, if `norm` is finite on every replica."""
    backend = keras.backend.backend()
    if backend == "jax":  # The branches must be pure functions.
        old_values = [variable.value for variable in variables]

        def compute_new_values() -> list[Tensor]:
            with keras.StatelessScope(list(zip(variables, old_values, strict=True))):
                update()
                return [variable.value for variable in variables]

        new_values = ops.cond(ops.isfinite(norm), compute_new_values, lambda: old_values)
        for variable, value in zip(variables, new_values, strict=True):
            variable.assign(value)
        return
    if is_stateless():  # `vectorized_map` on TensorFlow cannot compile a conditional.
        old_values = [variable.value for variable in variables]
        update()
        for variable, value in zip(variables, old_values, strict=True):
            variable.assign(ops.where(ops.isfinite(norm), variable.value, value))
        return
    distribute = importlib.import_module(backend).distribute if backend == "tensorflow" else None
    if distribute is None or not distribute.has_strategy():
        ops.cond(ops.isfinite(norm), update, lambda: None)
        return

    # `update` calls `merge_call`, which is allowed only under a cross-replica conditional.
    def update_replicas(strategy: Any, replica_norms: Any) -> None:
        def run_update() -> None:
            strategy.extended.call_for_each_replica(update)

        total_norm = strategy.reduce("SUM", replica_norms, axis=None)
        ops.cond(ops.isfinite(total_norm), run_update, lambda: None)

    distribute.get_replica_context().merge_call(update_replicas, args=(norm,))


def _replace_inner_optimizer(
    optimizer: Optimizer, replace: Callable[[Optimizer], Optimizer]
) -> Optimizer:
    """Apply `replace` to `optimizer`, or to its inner optimizer if it scales the loss."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return replace(optimizer)
    return keras.optimizers.LossScaleOptimizer(
        replace(optimizer.inner_optimizer), optimizer.initial_scale, optimizer.dynamic_growth_steps
    )


def combine_optimizers(
    main: Optimizer, others: Sequence[Optimizer], get_layers: LayerGroups
) -> Optimizer:
    """Return a `SplitOptimizer`, inside a `LossScaleOptimizer` if `main` is one."""
    return _replace_inner_optimizer(main, lambda inner: SplitOptimizer(inner, others, get_layers))


def get_main_optimizer(optimizer: str | Optimizer) -> Optimizer:
    """Undo `combine_optimizers`, so that `compile(model.optimizer, ...)` works."""
    return _replace_inner_optimizer(
        keras.optimizers.get(optimizer),
        lambda inner: inner.main if isinstance(inner, SplitOptimizer) else inner,
    )
