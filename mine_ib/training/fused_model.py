"""A model that reuses one compiled step for many small fits."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.training import execution, step_fusion
from mine_ib.utils.keras_internals import get_seed_states
from mine_ib.utils.tensors import Tensor


class FusedStepModel(keras.Model):
    """`train_on_batch` runs one step per `batch_size` rows. The subclass's `call` adds the loss."""

    train_function: Any

    def __init__(self, batch_size: int) -> None:
        super().__init__(dtype="float32")
        self.batch_size = batch_size

    def compile_and_build(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Compile the model and build `optimizer`. All weights must exist already."""
        self.built = True
        self.compile(optimizer, jit_compile=execution.is_xla_beneficial(self, ()))
        self.optimizer.build(self.trainable_variables)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.train_function = step_fusion.make_train_function(self, self.batch_size)

    def compute_loss(self, *args: Any, training: bool = True, **kwargs: Any) -> Tensor:
        return sum(self.losses, ops.zeros(()))

    def reset_training_state(self, seed: int) -> None:
        """Zero the optimizer's variables, including its learning rate, and reseed the model."""
        for variable in self.optimizer.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
        reset_seed_states(self, seed)


def reset_seed_states(layer: keras.layers.Layer, seed: int) -> None:
    for index, state in enumerate(get_seed_states(layer)):
        state.assign(np.array([seed + index, 0], state.dtype))


def sample_glorot_weights(weights: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Return Glorot normal kernels from `rng`, and zero biases, in the shapes of `weights`."""
    return [rng.normal(0, math.sqrt(2 / sum(w.shape)), w.shape) * (w.ndim == 2) for w in weights]
