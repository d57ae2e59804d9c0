"""The rate of each position of a per-position code."""

from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.data import batching
from mine_ib.layers import positions
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.ops import gaussian
from mine_ib.penalties.base import Penalty
from mine_ib.utils.tensors import Nest, to_numpy

DRAW_COUNT = 16
"""The codes per position over which the divergence is averaged."""

MAX_CHUNK_VALUES = 2**16
"""The code values in one call of the penalty, which limits its memory use."""


def compute_rate_map(
    encoder: StochasticEncoder, penalty: Penalty, x: Any, batch_size: int
) -> np.ndarray:
    """See `Bottleneck.compute_rate_map`."""
    noise = _make_integration_noise(encoder.latent_dim)
    seed_generator = keras.random.SeedGenerator(0)
    chunk_size = max(MAX_CHUNK_VALUES // noise.size, 1)

    def compute_batch_map(inputs: Nest) -> np.ndarray:
        code = encoder.draw_from_arrays(inputs, seed_generator)
        mean, stddev, mask = positions.to_masked_posterior(code)
        mean, stddev = mean[mask], stddev[mask]
        rates = np.empty(len(mean), np.float32)
        for start in range(0, len(mean), chunk_size):
            chunk = slice(start, start + chunk_size)
            rates[chunk] = _compute_divergence(penalty, mean[chunk], stddev[chunk], noise)
        result = np.zeros(mask.shape, np.float32)
        result[mask] = np.maximum(rates, 0.0)
        return result

    return batching.map_batches(compute_batch_map, encoder.pack_masks(x), batch_size)


def _make_integration_noise(latent_dim: int) -> np.ndarray:
    """Antithetic normal draws with unit variance, which are exact for a diagonal Gaussian r.

    All positions use the same draws, so a sample's map does not depend on the other samples.
    """
    half = np.random.default_rng(0).standard_normal((DRAW_COUNT // 2, latent_dim))
    noise = np.concatenate([half, -half])
    return (noise / noise.std(axis=0)).astype(np.float32)


def _compute_divergence(
    penalty: Penalty, mean: np.ndarray, stddev: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """KL(N(mean, stddev²) ‖ r) for each row."""
    z = (mean[:, None] + stddev[:, None] * noise).reshape(-1, mean.shape[1])
    log_marginal = to_numpy(penalty.compute_log_marginal(ops.convert_to_tensor(z)))
    # The density at one standard deviation in each dimension equals the expected log-density.
    negative_entropy = gaussian.compute_numpy_log_density(np.ones_like(stddev), stddev)
    return negative_entropy - log_marginal.reshape(len(mean), -1).mean(axis=1)
