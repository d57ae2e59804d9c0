"""Dense networks in plain JAX: a factorized entropy model (Ballé et al. 2018), and classifiers."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import constriction
import jax
import jax.numpy as jnp
import numpy as np

BATCH_SIZE = 250
LOGISTIC_COUNT = 3
"""The components of the density of each latent dimension in training."""

DENSITY_GAIN = 10.0
"""Multiplies the density's parameters, so that they keep up with the scale of the code."""

MAX_SYMBOL = 255


def get_learning_rate(initial_rate: float, epoch: int, epochs: int) -> float:
    return initial_rate * (1 + math.cos(math.pi * epoch / epochs)) / 2


def initialize_layers(widths: Sequence[int], rng: np.random.Generator) -> list[Any]:
    """Glorot kernels and zero biases, as in Keras."""
    return [
        (rng.uniform(-1, 1, shape) * math.sqrt(6 / sum(shape)), np.zeros(shape[1]))
        for shape in itertools.pairwise(widths)
    ]


def apply_layers(layers: Sequence[Any], x: Any) -> Any:
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def compute_cross_entropy(logits: Any, y: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()


def compute_classifier_loss(stages: Any, x: Any, y: Any, key: Any, beta: Any) -> Any:
    """`stages` are networks with no activation between them."""
    return compute_cross_entropy(functools.reduce(lambda h, s: apply_layers(s, h), stages, x), y)


def _compute_codec_loss(is_rounded: bool, weights: Any, x: Any, y: Any, key: Any, beta: Any) -> Any:
    encoder, decoder, density = weights
    z = apply_layers(encoder, x)
    noisy = z + jax.random.uniform(key, z.shape, minval=-0.5, maxval=0.5)
    logits, means, log_scales = DENSITY_GAIN * density[:, :, None]
    distances = jnp.abs(noisy - means)
    upper, lower = (jax.nn.sigmoid((h - distances) * jnp.exp(-log_scales)) for h in (0.5, -0.5))
    nats = -jnp.log((jax.nn.softmax(logits, 0) * (upper - lower)).sum(0) + 1e-9).sum(1).mean()
    codes = z + jax.lax.stop_gradient(jnp.round(z) - z) if is_rounded else noisy
    return compute_cross_entropy(apply_layers(decoder, codes), y) + beta * nats


CODEC_LOSSES = {
    "noise": functools.partial(_compute_codec_loss, False),
    "straight-through": functools.partial(_compute_codec_loss, True),
}
"""The rate always uses uniform noise. The decoder reads the noisy or the rounded code."""


@functools.partial(jax.jit, static_argnums=0)
def _run_adam_epoch(
    loss: Callable[..., Any], state: Any, data: Any, batches: Any, rate: Any, key: Any, beta: Any
) -> Any:
    def run_step(state: Any, rows: Any) -> tuple[Any, None]:
        weights, first, second, step = state
        x, y = (array[rows] for array in data)
        gradients = jax.grad(loss)(weights, x, y, jax.random.fold_in(key, step), beta)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, second, gradients)
        size = rate * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        updates = jax.tree.map(lambda m, v: size * m / (jnp.sqrt(v) + 1e-7), first, second)
        return (jax.tree.map(jnp.subtract, weights, updates), first, second, step + 1), None

    return jax.lax.scan(run_step, state, batches)[0]


def train_weights(
    loss: Callable[..., Any],
    weights: Any,
    data: tuple[np.ndarray, np.ndarray],
    epochs: int,
    learning_rate: float,
    rng: np.random.Generator,
    beta: float = 0.0,
) -> Any:
    """Minimize `loss` with Adam under a cosine decay."""
    weights = jax.tree.map(jnp.float32, weights)
    state = (weights, *[jax.tree.map(jnp.zeros_like, weights)] * 2, jnp.int32(1))
    key = jax.random.key(rng.integers(2**31))
    data = jax.device_put(data)
    for epoch in range(epochs):
        rate = get_learning_rate(learning_rate, epoch, epochs)
        batches = rng.permutation(len(data[0])).reshape(-1, BATCH_SIZE)
        state = _run_adam_epoch(loss, state, data, batches, rate, key, beta)
    return state[0]


def initialize_density(latent_dim: int) -> np.ndarray:
    density = np.zeros((3, LOGISTIC_COUNT, latent_dim))
    density[1] = np.linspace(-1, 1, LOGISTIC_COUNT)[:, None] / DENSITY_GAIN
    return density


def measure_stream_bits(training: np.ndarray, symbols: np.ndarray) -> float:
    """The real bits per row of `symbols`, under each column's histogram in `training`."""
    encoder = constriction.stream.queue.RangeEncoder()
    for fitted, column in zip(training.T, symbols.T, strict=True):
        counts = np.bincount(fitted.astype(int) + MAX_SYMBOL, minlength=2 * MAX_SYMBOL + 1)
        model = constriction.stream.model.Categorical(counts + 0.01, perfect=False)
        encoder.encode(column.astype(np.int32) + MAX_SYMBOL, model)
    return encoder.num_bits() / len(symbols)
