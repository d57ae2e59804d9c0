"""Runs several training steps as one loop inside XLA.

Keras calls XLA once per step, even with several steps per execution, and that overhead equals the
cost of the critic. Fused steps make the same updates in one call.
"""

import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from mine_ib.data.batching import take_rows
from mine_ib.utils import keras_internals
from mine_ib.utils.tensors import Nest, Tensor

MAX_STEPS = 50
"""The maximum number of steps per call. At this count the overhead per call is negligible."""

MAX_VALUES = 2**21
"""The maximum number of input values per call, which limits its input to 8 MB of float32."""


def count_max_steps(values_per_batch: int) -> int:
    return max(min(MAX_VALUES // max(values_per_batch, 1), MAX_STEPS), 1)


def make_train_function(model: keras.Model, batch_size: int) -> Callable[..., Any]:
    """Return a train function that runs `model.train_step` on each `batch_size` input rows."""
    step = model.train_step

    def run_fused_steps(*state_and_data: Any) -> Any:
        *state, data = state_and_data
        rows = ops.shape(keras.tree.flatten(data)[0])[0]
        size = min(rows, batch_size) if isinstance(rows, int) else ops.minimum(rows, batch_size)
        batches = keras.tree.map_structure(
            lambda t: t if t is None else ops.reshape(t, (rows // size, size, *t.shape[1:])), data
        )
        if not state:
            return _run_loop(model, step, batches, rows // size)
        # On JAX the step returns (logs, state), and `scan` expects (state, logs).
        indices = ops.arange(rows // size)
        final, logs = ops.scan(lambda s, i: step(s, take_rows(batches, i))[::-1], state[0], indices)
        return take_rows(logs, -1), final

    if keras.backend.backend() != "jax":
        return keras_internals.make_train_function(model, run_fused_steps)
    compiled = importlib.import_module("jax").jit(run_fused_steps, donate_argnums=0)
    return lambda state, iterator: compiled(state, next(iterator))


def make_dataset_train_function(model: keras.Model) -> Callable[..., Any]:
    """Return a TensorFlow train function that runs consecutive batches of one shape as one loop."""
    step = model.train_step
    size = model.steps_per_execution
    run_groups = keras_internals.make_train_function(
        model, lambda group: _run_loop(model, step, *group)
    )

    def get_shapes(batch: Nest) -> list[Any]:
        return [leaf.shape for leaf in keras.tree.flatten(batch)]

    def stack_batches(batches: list[Nest]) -> tuple[Nest, Tensor]:
        padded = batches + batches[-1:] * (size - len(batches))  # Another length would recompile.
        stacked = keras.tree.map_structure(lambda *leaves: ops.stack(leaves), *padded)
        return stacked, ops.convert_to_tensor(len(batches))

    def train_on_batches(iterator: Iterator[Nest]) -> Any:
        batches = [next(iterator), *itertools.islice(iterator, size - 1)]
        groups = itertools.groupby(batches, get_shapes)
        return run_groups(stack_batches(list(group)) for _, group in groups)

    return train_on_batches


def _run_loop(model: keras.Model, step: Callable[..., Any], batches: Nest, count: Tensor) -> Any:
    """Run TensorFlow's `step` on the first `count` stacked `batches`, and return its logs."""
    ops.fori_loop(0, count, lambda index, carry: (step(take_rows(batches, index)), carry)[1], 0)
    return model.get_metrics_result()


def check_steps(actual: int, expected: int) -> None:
    """Raise on a wrong update count, since fusion depends on how Keras calls `train_step`."""
    if actual != expected:
        raise RuntimeError(
            f"Training made {actual} updates where it should have made {expected}. Compile with "
            f"steps_per_execution=1, and report this with Keras's version ({keras.__version__})."
        )


class StepCountCheck(keras.callbacks.Callback):
    """Checks each epoch's step count, and reports it to the other callbacks in `params`."""

    def __init__(self, epoch_steps: int) -> None:
        super().__init__()
        self.epoch_steps = epoch_steps

    def set_params(self, params: dict[str, Any]) -> None:
        params["steps"] = self.epoch_steps  # All callbacks receive this same dict.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first_step = self.model.step_count

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self.model.stop_training and not keras.config.max_steps_per_epoch():
            check_steps(self.model.step_count - self._first_step, self.epoch_steps)
