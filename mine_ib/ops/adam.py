"""The Adam optimizer for the networks that train in NumPy."""

from collections.abc import Sequence

import numpy as np

EPSILON = 1e-7

BLOCK_SIZE = 2**15
"""The weights that are updated at once, so that the operands stay in the processor's cache."""


class Adam:
    """Updates `weights`, which are views of one vector, so that a step is a few array operations.

    Args:
        weights: The initial values, which are copied.
        learning_rate: The step size.
        beta_1: The momentum of the gradient.
        beta_2: The momentum of its square. It is low, since a fit can have only a hundred steps.
    """

    def __init__(
        self,
        weights: Sequence[np.ndarray],
        learning_rate: float,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
    ) -> None:
        self.shapes = [weight.shape for weight in weights]
        self.boundaries = np.cumsum([weight.size for weight in weights])[:-1]
        self.vector = np.concatenate(weights, axis=None, dtype="float32")
        self.weights = self.split_vector(self.vector)
        self.learning_rate = learning_rate
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.step_count = 0
        self.mean, self.mean_square, self._gradient = np.zeros((3, len(self.vector)), "float32")

    def split_vector(self, vector: np.ndarray) -> list[np.ndarray]:
        """Return views of `vector` in the shapes of `weights`."""
        parts = np.split(vector, self.boundaries)
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def apply_gradients(self, gradients: Sequence[np.ndarray]) -> None:
        """Take one step. `gradients` has one array for each of `weights`."""
        np.concatenate([gradient.ravel() for gradient in gradients], out=self._gradient)
        self.step_count += 1
        correction = (1 - self.beta_2**self.step_count) ** 0.5
        step_size = self.learning_rate * correction / (1 - self.beta_1**self.step_count)
        for start in range(0, len(self.vector), BLOCK_SIZE):
            block = slice(start, start + BLOCK_SIZE)
            gradient, mean, mean_square = (
                vector[block] for vector in (self._gradient, self.mean, self.mean_square)
            )
            gradient += 1e-15  # An inactive unit's moments would decay to slow subnormal numbers.
            mean += (1 - self.beta_1) * (gradient - mean)
            mean_square += (1 - self.beta_2) * (np.square(gradient) - mean_square)
            self.vector[block] -= step_size * mean / (np.sqrt(mean_square) + EPSILON)
