"""Training steps that leave the model's state unchanged on an invalid batch.

An invalid batch gets NaN gradients, so `SplitOptimizer` skips the update. The state that the
forward pass has already assigned, such as batch statistics, is then rolled back. A layer can
list that state as `step_variables`. By default it is all of its non-trainable variables.
"""

import importlib
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from mine_ib.ops import mi_bounds
from mine_ib.training.invalid_batches import InvalidBatchCounter
from mine_ib.utils.keras_internals import (
    flatten_layers,
    get_loss_tracker,
    get_own_non_trainable_variables,
)
from mine_ib.utils.tensors import Tensor, assign_if


def list_state_variables(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    """Return the variables that a training step reads, grouped as in Keras's JAX trainer."""
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )


def list_persistent_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the variables of `list_state_variables` in one list, without those of the metrics."""
    return keras.tree.flatten(list_state_variables(model)[:3])


def run_step(step: Callable[[Any], Any], model: keras.Model, *state_and_data: Any) -> Any:
    """Run a step that assigns to variables, in the form that the backend's trainer expects."""
    *state, data = state_and_data
    if not state:
        return step(data)
    *groups, metrics_variables = list_state_variables(model)
    groups = [*groups[: len(state[0]) - 1], metrics_variables]  # Evaluation has no optimizer.
    mapping = [
        pair
        for group, values in zip(groups, state[0], strict=True)
        for pair in zip(group, values, strict=True)
    ]
    with keras.StatelessScope(mapping, collect_losses=keras.backend.backend() != "jax"):
        return step(data), tuple([v.value for v in group] for group in groups)


def run_stateless_train_step(model: keras.Model, data: Any) -> Any:
    """TensorFlow's `train_step` within a `StatelessScope`, where the weights are plain tensors."""
    tf = importlib.import_module("tensorflow")
    x, y, sample_weight = data
    weights = [variable.value for variable in model.trainable_weights]
    with tf.GradientTape() as tape:
        tape.watch(weights)
        y_pred = model(x, training=True)
        loss = model.compute_loss(x, y, y_pred, sample_weight, training=True)
        scaled_loss = model.optimizer.scale_loss(loss)
    gradients = [
        g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(scaled_loss, weights)
    ]
    model.optimizer.apply(gradients, model.trainable_weights)
    get_loss_tracker(model).update_state(loss, ops.shape(keras.tree.flatten(x)[0])[0])
    return model.compute_metrics(x, y, y_pred, sample_weight)


def mask_loss(loss: Tensor, is_valid: Tensor) -> Tensor:
    """`loss` if `is_valid`, and otherwise 0 with a NaN gradient."""
    scaled = mi_bounds.scale_gradient(loss, ops.where(is_valid, 1.0, math.nan))
    # The gradient of the unselected branch is 0, and 0 × NaN is NaN.
    return ops.where(is_valid, scaled, 0.0)


def run_with_rollback(
    step: Callable[..., Any], model: keras.Model, counter: InvalidBatchCounter, *state_and_data: Any
) -> Any:
    """Run a `train_step` of the built `model`, and roll its state back if the update is skipped."""
    *state, data = state_and_data
    if not state:
        roll_back = _take_snapshot(model, counter)
        logs = step(data)
        roll_back()
        return logs
    roll_back, _ = run_step(lambda _: _take_snapshot(model, counter), model, state[0], None)
    logs, new_state = step(state[0], data)
    return logs, run_step(lambda _: roll_back(), model, new_state, None)[1]


def _take_snapshot(model: keras.Model, counter: InvalidBatchCounter) -> Callable[[], None]:
    """Copy the state that a step assigns, and return the function that restores it if needed."""
    optimizer = model.optimizer
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    iterations = _copy_value(optimizer.iterations)
    invalid_count = counter.count_invalid()
    # Step counters and seed states are integers. They advance on every batch.
    layer_state = [
        (variable, _copy_value(variable))
        for layer in flatten_layers(model)
        if layer.trainable and layer is not counter
        for variable in getattr(layer, "step_variables", get_own_non_trainable_variables(layer))
        if keras.backend.is_float_dtype(variable.dtype)
    ]
    has_loss_scale = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scale_variables = [optimizer.step_counter, optimizer.dynamic_scale] if has_loss_scale else []
    scale_state = [(variable, _copy_value(variable)) for variable in scale_variables]

    def roll_back() -> None:
        is_skipped = ops.equal(optimizer.iterations, iterations)
        is_invalid = counter.count_invalid() > invalid_count
        for variable, value in layer_state:
            assign_if(is_skipped, variable, value)
        # On a valid batch, a gradient overflow is how dynamic loss scaling finds its scale.
        for variable, value in scale_state:
            assign_if(is_invalid, variable, value)
        if not has_loss_scale:
            counter.record_flags(overflow=ops.logical_and(is_skipped, ops.logical_not(is_invalid)))

    return roll_back


def _copy_value(variable: keras.Variable) -> Tensor:
    # `convert_to_tensor` would return an alias of the variable on TensorFlow and PyTorch.
    return ops.copy(ops.convert_to_tensor(variable))
