"""Trains several models with the same config in one compiled function, with the data on the device.

The models differ only in their variables, which hold the weights, the optimizers' state, β and the
noise seeds. A step is a pure function of those, so it can be mapped over their stacked values.
"""

import concurrent.futures
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.data import batching
from mine_ib.ops import backend
from mine_ib.training import data_adapter, steps
from mine_ib.training.fit_options import FitOptions
from mine_ib.training.trainer import Trainer
from mine_ib.utils import keras_internals
from mine_ib.utils.tensors import Nest, Tensor, to_numpy

type Logs = dict[str, list[float]]
type State = tuple[list[Tensor], ...]


class VectorizedTrainer:
    """Makes the same updates as `fit` with shuffled arrays, for any models like `template`.

    Args:
        template: The model to trace. Its variables are not changed.
        options: The result of `prepare_training`, which holds the arrays and the batch size.
    """

    def __init__(self, template: Trainer, options: FitOptions) -> None:
        self.template = template
        self.options = options
        arrays = data_adapter.to_arrays((options.x, options.y, options.sample_weight))
        data = keras.tree.lists_to_tuples(keras.utils.pack_x_y_sample_weight(*arrays))
        self._data = keras.tree.map_structure(
            lambda array: ops.convert_to_tensor(data_adapter.cast_for_backend(array)),
            data,
            none_is_leaf=False,
        )
        self._run_epoch = backend.compile_function(self._compute_epoch)
        non_trainable_ids = list(map(id, template.non_trainable_variables))
        self._seed_index = non_trainable_ids.index(id(template.get_shuffle_seed_state()))
        self._is_traced = False

    def train_models(self, models: Sequence[Trainer], epochs: int) -> list[Logs | None]:
        """Train `models` for `epochs`, and return the logs of each.

        The result is None for a model that had an invalid batch, which only `fit` can report.
        """
        # XLA runs a small step on one core, with or without batching, so a CPU uses threads.
        stacks = [models] if backend.has_accelerator() else [[model] for model in models]
        states = [self._stack_state(stack) for stack in stacks]
        histories: list[list[Any]] = [[] for _ in stacks]
        with concurrent.futures.ThreadPoolExecutor(len(stacks)) as pool:
            for _ in range(epochs):
                # Keras layers cannot be traced by two threads at once.
                map_stacks: Any = pool.map if self._is_traced and len(stacks) > 1 else map
                for index, (logs, state) in enumerate(map_stacks(self._train_epoch, states)):
                    histories[index].append(logs)
                    states[index] = state
                self._is_traced = True
        results: list[Logs | None] = []
        for stack, state, history in zip(stacks, states, histories, strict=True):
            results += self._unstack_results(stack, to_numpy(state), to_numpy(history))
        return results

    def _stack_state(self, models: Sequence[Trainer]) -> State:
        states = [to_numpy(self._list_state_variables(model)) for model in models]
        return keras.tree.map_structure(lambda *a: ops.convert_to_tensor(np.stack(a)), *states)

    def _unstack_results(
        self, models: Sequence[Trainer], state: State, history: list[Any]
    ) -> Iterator[Logs | None]:
        for index, model in enumerate(models):
            variables = steps.list_persistent_variables(model)
            for variable, values in zip(variables, keras.tree.flatten(state[:3]), strict=True):
                variable.assign(np.array(values[index]))
            is_invalid = float(model.fault_counter.count_invalid())
            model.fault_counter.reset_counts()
            logs = {
                name: [logs[name][index].tolist() for logs in history]
                for name in sorted(history[0])
            }
            yield None if is_invalid else logs

    def _train_epoch(self, state: State) -> tuple[Any, State]:
        seeds = ops.convert_to_numpy(state[1][self._seed_index])
        indices = np.stack([self._shuffle_indices(seed) for seed in seeds], axis=1)
        return self._run_epoch(state, self._data, indices)

    def _list_state_variables(self, model: Trainer) -> tuple[list[keras.Variable], ...]:
        """Each epoch resets the metrics, so those of the template serve every model."""
        return (*steps.list_state_variables(model)[:3], self.template.metrics_variables)

    def _shuffle_indices(self, seed: np.ndarray) -> np.ndarray:
        """Return the row indices of one epoch, of shape (steps, batch size)."""
        row_count = batching.count_rows(self.options.x)
        indices = data_adapter.shuffle_indices(seed, row_count, self.options.epoch_rows)
        return indices.astype("int32").reshape(-1, self.options.array_batch_size)

    def _compute_epoch(self, state: State, data: Nest, indices: Tensor) -> tuple[Any, State]:
        """`indices` has shape (steps, models, batch size)."""
        model = self.template

        def compute_next_state(step_index: Tensor, state: State) -> State:
            step_indices = indices[step_index]
            return _map_models(functools.partial(self._compute_step, data), state, step_indices)

        def run_method(method: Any, state: State) -> tuple[Any, State]:
            return steps.run_step(lambda _: method() or {}, model, state, None)

        state = _map_models(lambda s: run_method(model.reset_metrics, s)[1], state)
        state = ops.fori_loop(0, indices.shape[0], compute_next_state, state)
        return _map_models(lambda s: run_method(model.get_metrics_result, s)[0], state), state

    def _compute_step(self, data: Nest, state: State, indices: Tensor) -> State:
        model = self.template
        batch = keras.tree.map_structure(
            lambda t: ops.take(t, indices, axis=0), data, none_is_leaf=False
        )
        if keras.backend.backend() == "jax":
            return tuple(map(list, model.train_step(state, batch)[1]))

        def run_train_step(batch: Nest) -> None:
            model.train_step(batch)
            if keras_internals.count_scope_variables() != len(keras.tree.flatten(state)):
                raise ValueError("The step assigns to a variable that is not part of the model.")

        with keras_internals.use_stateless_updates(model.optimizer):
            return steps.run_step(run_train_step, model, state, batch)[1]


def _map_models(function: Any, *arguments: Nest) -> Nest:
    """Apply `function` to each model's slice of `arguments`, and stack the results."""
    if keras.tree.flatten(arguments)[0].shape[0] > 1:
        return ops.vectorized_map(lambda slices: function(*slices), arguments)
    result = function(*keras.tree.map_structure(lambda t: ops.squeeze(t, 0), arguments))
    return keras.tree.map_structure(lambda t: ops.expand_dims(t, 0), result)
