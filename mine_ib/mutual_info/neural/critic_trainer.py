"""The training steps of the NumPy critic, with input noise and gradient clipping."""

import numpy as np

from mine_ib.mutual_info.neural.network import ResidualCritic
from mine_ib.mutual_info.neural.training import MAX_GRADIENT_NORM
from mine_ib.ops.adam import Adam

ADAM_BETA_2 = 0.999

NOISE_POOL_SIZE = 2**20
"""Each batch's noise is a random slice of one pool, which is faster than sampling it."""


class CriticTrainer:
    """Trains `critic` on `inputs`. `noise` holds the input noise's stddev for x and for y."""

    def __init__(
        self,
        critic: ResidualCritic,
        inputs: np.ndarray,
        noise: list[float],
        rng: np.random.Generator,
    ) -> None:
        self.critic = critic
        self.inputs = inputs
        self.noise = noise
        self.rng = rng
        self.noise_pool = rng.standard_normal(NOISE_POOL_SIZE if any(noise) else 0, np.float32)
        self.optimizer = Adam([critic.weights], 0.0, beta_2=ADAM_BETA_2)

    def train_batches(self, batches: np.ndarray, learning_rate: float) -> None:
        """Apply one update for each batch of row indices."""
        self.optimizer.learning_rate = learning_rate
        for rows in batches:
            gradient = self.critic.compute_gradient(self._sample_inputs(rows))
            gradient *= MAX_GRADIENT_NORM / max(float(np.linalg.norm(gradient)), MAX_GRADIENT_NORM)
            gradient += 1e-7  # Keeps unused weights from decaying to slow subnormal numbers.
            self.optimizer.apply_gradients([gradient])
            self.critic.weights[:] = self.optimizer.vector

    def _sample_inputs(self, rows: np.ndarray) -> np.ndarray:
        batch = self.inputs.take(rows, axis=1)
        for values, stddev in zip(batch[:, :, :-1], self.noise, strict=True):
            if stddev:
                start = self.rng.integers(NOISE_POOL_SIZE - values.size)
                values += stddev * self.noise_pool[start:][: values.size].reshape(values.shape)
        return batch
