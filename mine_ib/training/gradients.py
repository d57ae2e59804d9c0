"""Several gradients from one forward pass, which `keras.ops` cannot express.

This is the only backend-specific part of the GANs' training step.
"""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mine_ib.utils.tensors import Tensor

Losses = dict[str, Tensor]
VariableGroups = dict[str, Sequence[keras.Variable]]
Gradients = dict[str, list[Tensor]]


def compute_gradients(
    forward: Callable[[], Losses], variables_by_loss: VariableGroups, model: keras.Model
) -> tuple[Losses, Gradients]:
    """Run `forward`, and differentiate each named loss with respect to `variables_by_loss[name]`.

    On JAX, `model` must contain every variable that `forward` reads or assigns.
    """
    name = keras.backend.backend()
    backend = importlib.import_module(name)
    if name == "jax":
        return _compute_jax_gradients(backend, forward, variables_by_loss, model)
    if name == "tensorflow":
        with backend.GradientTape(persistent=True) as tape:
            losses = forward()
        gradients = {
            key: tape.gradient(
                losses[key], [v.value for v in variables], unconnected_gradients="zero"
            )
            for key, variables in variables_by_loss.items()
        }
    else:
        losses = forward()
        gradients = {
            key: backend.autograd.grad(
                losses[key], [v.value for v in variables], retain_graph=True, materialize_grads=True
            )
            for key, variables in variables_by_loss.items()
        }
    # Adding zeros turns an embedding's sparse gradient into a dense one.
    dense = {
        key: [
            ops.add(ops.zeros(v.shape), g)
            for v, g in zip(variables_by_loss[key], group, strict=True)
        ]
        for key, group in gradients.items()
    }
    return keras.tree.map_structure(ops.stop_gradient, losses), dense


def _compute_jax_gradients(
    jax: Any, forward: Callable[[], Losses], variables_by_loss: VariableGroups, model: keras.Model
) -> tuple[Losses, Gradients]:
    state = model.non_trainable_variables
    initial_state = [v.value for v in state]

    def compute_loss(values: list[Tensor], key: str) -> tuple[Tensor, Any]:
        overrides = {id(v): value for v, value in zip(variables_by_loss[key], values, strict=True)}
        mapping = [(v, overrides.get(id(v), v.value)) for v in model.trainable_variables]
        with keras.StatelessScope(
            [*mapping, *zip(state, initial_state, strict=True)], collect_losses=True
        ):
            losses = forward()
            return losses[key], (losses, [v.value for v in state])

    # Each loss repeats the forward pass with the same noise, and XLA merges the copies.
    gradients = {}
    for key, variables in variables_by_loss.items():
        gradients[key], (losses, updated) = jax.grad(compute_loss, has_aux=True)(
            [v.value for v in variables], key
        )
    for variable, value in zip(state, updated, strict=True):
        variable.assign(value)
    return losses, gradients


def disable_gradient_tracking() -> contextlib.AbstractContextManager[Any]:
    """Return the context in which an optimizer can assign to trainable variables."""
    if keras.backend.backend() == "torch":
        return importlib.import_module("torch").no_grad()
    return contextlib.nullcontext()


def clip_by_reference_norm(main: Sequence[Tensor], extra: Sequence[Tensor]) -> list[Tensor]:
    """MINE's adaptive clipping: min(‖main‖, ‖extra‖)·extra / ‖extra‖, and 0 where `extra` is 0."""
    main_norm, extra_norm = (
        ops.sqrt(sum(ops.sum(ops.square(g)) for g in group)) for group in (main, extra)
    )
    factor = ops.where(extra_norm > main_norm, main_norm / ops.maximum(extra_norm, 1e-30), 1.0)
    return [factor * gradient for gradient in extra]
