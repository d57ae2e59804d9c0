"""The Gaussian output noise of an encoder, which gives its code a known density."""

import keras
from keras import ops
from keras.layers import Dense

from mine_ib.layers.encoders import Code
from mine_ib.ops import sampling
from mine_ib.utils.tensors import Nest, Tensor, apply_layers

DEFAULT_STDDEV_RANK = 32
"""The rank of the linear map to σ. A low rank saves time for wide codes."""

INITIAL_LOG_STDDEV = -1.0
"""log σ before training. It is large relative to the initial means, so the initial rate is low."""

MIN_STDDEV = 1e-6
"""Added to σ, so that log σ and 1 / σ are finite."""


def make_stddev_layers(latent_dim: int, rank: int = DEFAULT_STDDEV_RANK) -> list[Dense]:
    """The layers that `compute_stddev` applies: a linear map of at most this `rank`."""
    # With a random kernel σ would carry information at initialization, which stalls training.
    output_layer = Dense(
        latent_dim,
        kernel_initializer="zeros",
        bias_initializer=keras.initializers.Constant(INITIAL_LOG_STDDEV),
        dtype="float32",
    )
    projection = [Dense(rank, use_bias=False, dtype="float32")] if rank < latent_dim else []
    return [*projection, output_layer]


def compute_stddev(layers: list[Dense], features: Tensor) -> Tensor:
    preactivation = apply_layers(layers, features)
    # Exponential below 0 and linear above, like softplus, at a third of its cost.
    return ops.exp(ops.minimum(preactivation, 0.0)) + ops.relu(preactivation) + MIN_STDDEV


def sample_code(
    x: Nest, mean: Tensor, stddev: Tensor, seed_generator: keras.random.SeedGenerator
) -> Code:
    """Sample z = mean + stddev·ε with the reparameterization trick."""
    noise = sampling.sample_normal(ops.shape(mean), seed_generator)
    return Code(x, mean + stddev * noise, mean, stddev, noise)
