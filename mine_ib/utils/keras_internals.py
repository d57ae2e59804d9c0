"""Wrappers for every private Keras API that the package uses.

No other module may access a private Keras name. `tests/utils/test_keras_internals.py` tests each
wrapper, and `pyproject.toml` allows only the Keras versions that pass those tests.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.optimizers.base_optimizer import BaseOptimizer


def flatten_layers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layer and all its nested sublayers."""
    return layer._flatten_layers()


def get_own_variables(layer: Any) -> list[keras.Variable]:
    """The layer's weights without those of its sublayers, in serialization order."""
    return layer._trainable_variables + layer._non_trainable_variables


def get_own_non_trainable_variables(layer: keras.layers.Layer) -> list[keras.Variable]:
    """The layer's non-trainable weights without those of its sublayers."""
    return layer._non_trainable_variables


def get_seed_states(layer: Any) -> list[keras.Variable]:
    """The state of each `SeedGenerator` in the layer or nested in it."""
    return [v for v in layer.variables if v.name == "seed_generator_state"]


def clear_losses(layer: keras.layers.Layer) -> None:
    layer._clear_losses()


def get_mask(tensor: Any) -> Any:
    return get_keras_mask(tensor)


def attach_mask(tensor: Any, mask: Any) -> Any:
    """Return `tensor`, with `mask` as its Keras mask unless that is None."""
    if mask is not None:
        set_keras_mask(tensor, mask)
    return tensor


def copy_mask(source: Any, target: Any) -> None:
    attach_mask(target, get_mask(source))


def get_compiled_loss(model: keras.Model) -> Callable[..., Any]:
    """The loss passed to `compile`, without the regularization that `compute_loss` adds."""
    return model._compile_loss


def list_output_losses(model: keras.Model) -> list[tuple[tuple[Any, ...], keras.losses.Loss]]:
    """Each compiled loss after the path of its output. The compiled loss must have been called."""
    return [(entry.path, entry.loss) for entry in model._compile_loss._flat_losses]


def unwrap_loss(loss: keras.losses.Loss) -> Any:
    """The function that `compile` has wrapped in `loss`, or else `loss` itself."""
    return loss.fn if type(loss) is LossFunctionWrapper else loss


def get_compiled_metrics(model: keras.Model) -> Any:
    """The metrics of `compile` as one metric, or None."""
    return model._compile_metrics


def get_loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return model._loss_tracker


def resolve_auto_jit_compile(model: keras.Model) -> bool:
    """The value to which Keras resolves `jit_compile="auto"` on this machine."""
    return model._resolve_auto_jit_compile()


def is_validation_call(evaluate_arguments: dict[str, Any]) -> bool:
    """Whether `fit` made this call of `evaluate`."""
    return bool(evaluate_arguments.get("_use_cached_eval_dataset"))


def is_symbolic_call() -> bool:
    """Whether Keras is calling a layer only to infer shapes."""
    return in_symbolic_scope()


def is_op_determinism_enabled() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` was called."""
    from tensorflow.python.framework import config

    return config.is_op_determinism_enabled()


def is_profiling_batches(callback: keras.callbacks.TensorBoard) -> bool:
    return bool(callback._should_trace)


def get_optimized_variables(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """The model variables that the optimizer was built for."""
    return optimizer._trainable_variables


def is_stateless() -> bool:
    """Whether a `keras.StatelessScope` is active."""
    return get_stateless_scope() is not None


def count_scope_variables() -> int:
    """The number of variables that the active `StatelessScope` maps, or that it has assigned."""
    return len(get_stateless_scope().state_mapping)


@contextlib.contextmanager
def use_stateless_updates(optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
    """Let a TensorFlow optimizer and its inner optimizers update within a `StatelessScope`.

    Their own methods require `tf.Variable`s, so those of Keras's base class replace them.
    """
    names = ("assign", "assign_add", "assign_sub", "_apply_weight_decay", "_backend_update_step")
    optimizers = [optimizer, *getattr(optimizer, "_inner_optimizers", ())]
    get_key = optimizer._var_key
    for instance in optimizers:
        vars(instance).update(
            {n: types.MethodType(getattr(BaseOptimizer, n), instance) for n in names}
        )
        vars(instance)["_var_key"] = lambda variable: get_key(variable._value)
    try:
        yield
    finally:
        for instance in optimizers:
            for name in (*names, "_var_key"):
                del vars(instance)[name]


def make_train_function(model: keras.Model, step: Callable[..., Any]) -> Callable[..., Any]:
    """The train function that Keras would make if `step` were the model's `train_step`."""
    vars(model)["train_step"] = step
    try:
        keras.Model.make_train_function(model, force=True)
    finally:
        del vars(model)["train_step"]
    return model.train_function


class LossReadHook:
    """Mixin for a layer, which calls `on_losses_read` when it or a parent evaluates `losses`."""

    on_losses_read: Callable[[], None]

    def _get_own_losses(self) -> list[Any]:
        self.on_losses_read()
        return super()._get_own_losses()  # type: ignore[misc]


class BuildFromBatchMixin:
    """Mixin for a model with no `compute_loss`, which Keras would call before the first step."""

    build_from_batch: Callable[[Any], None]
    built: bool
    optimizer: Any

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        if not (self.built and self.optimizer.built):
            self.build_from_batch(next(iter(iterator))[2][0] if data_batch is None else data_batch)
