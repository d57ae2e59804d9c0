"""A multilayer perceptron in NumPy. A small network trains faster than Keras compiles its step.

An ensemble's members read the same input and train together. Its first kernel has the shape
(inputs, members, outputs), and all other weights and activations have a leading member axis.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

type Weights = list[np.ndarray]
"""The kernel and the bias of each layer, in the order of a Keras `Sequential`."""

MIN_LOG_RATIO = -30
"""The lower limit of `compute_softmax`'s exponents. Subnormal numbers are slow to multiply."""


def initialize_weights(widths: Sequence[int], rng: np.random.Generator) -> Weights:
    """Return Glorot-uniform kernels and zero biases. `widths` includes the input and the output."""
    weights = []
    for shape in itertools.pairwise(widths):
        limit = np.sqrt(6 / sum(shape))
        weights += [rng.uniform(-limit, limit, shape).astype("float32"), np.zeros(shape[1], "f4")]
    return weights


def compute_activations(
    weights: Weights, x: np.ndarray, dropout: Callable[[np.ndarray], np.ndarray] | None = None
) -> list[np.ndarray]:
    """Return `x`, the ReLU output of each hidden layer, and the linear output of the last layer.

    `dropout` is applied to the output of each hidden layer.
    """
    activations = [x]
    for index in range(0, len(weights), 2):
        inputs, kernel = activations[-1], weights[index]
        if kernel.ndim > inputs.ndim:
            product = inputs @ kernel.reshape(len(kernel), -1)
            output = product.reshape(-1, *kernel.shape[1:]).swapaxes(0, 1).copy()
        else:
            output = inputs @ kernel
        output += weights[index + 1]
        if index + 2 < len(weights):
            np.maximum(output, np.zeros_like(output), output)  # A scalar 0 is not vectorized.
            output = dropout(output) if dropout else output
        activations.append(output)
    return activations


def backpropagate(
    weights: Weights, activations: list[np.ndarray], gradient: np.ndarray, dropout_rate: float = 0.0
) -> tuple[Weights, np.ndarray]:
    """Map the output's `gradient` to those of `weights` and of the first layer's pre-activation."""
    gradients: Weights = []
    ones = np.ones(gradient.shape[-2], gradient.dtype)  # A product is faster than `sum`.
    for layer in reversed(range(len(weights) // 2)):
        inputs, kernel, bias = activations[layer], weights[2 * layer], weights[2 * layer + 1]
        is_shared = kernel.ndim > inputs.ndim
        columns = gradient.swapaxes(0, 1).reshape(len(inputs), -1) if is_shared else gradient
        gradients[:0] = [
            (inputs.mT @ columns).reshape(kernel.shape),
            (ones @ gradient).reshape(bias.shape),
        ]
        if layer:
            transposed = kernel.mT / (1 - dropout_rate) if dropout_rate else kernel.mT
            # `matmul` does not use BLAS for an outer product.
            gradient = gradient * transposed if kernel.shape[-1] == 1 else gradient @ transposed
            gradient *= inputs > 0
    return gradients, gradient


def compute_softmax(scores: np.ndarray) -> np.ndarray:
    """Return the softmax over the last axis."""
    values = scores - scores.max(axis=-1, keepdims=True)
    np.exp(np.maximum(values, MIN_LOG_RATIO, out=values), out=values)
    values /= values.sum(axis=-1, keepdims=True)
    return values
