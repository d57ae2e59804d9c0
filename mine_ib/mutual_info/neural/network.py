"""The default critic: the Gaussian solution plus a residual network for each variable.

It is implemented in NumPy with a manual backward pass. For networks of this size, compiling a step
takes longer than training all folds, and a backend call costs as much as the step.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from mine_ib.mutual_info.cca import GaussianCritic

MAX_FOURIER_WIDTH = 3
FREQUENCIES = (2, 3, 5, 8, 13, 21, 34, 55)
FOURIER_AMPLITUDE = 0.8
"""Variables of few columns get Fourier features, for discontinuous and oscillating densities."""

KNOTS = (-3.0, 0.0)
"""The scores at which the output activation changes slope, to fit sharp edges and heavy tails."""

MAX_NARROW_INPUTS = 64
HIDDEN_UNITS = (32, 64)
"""The hidden units of a network with at most `MAX_NARROW_INPUTS` inputs, and with more."""

SKIP_VARIATES = 8
"""The number of leading canonical variates that are also inputs of the first hidden layer."""

FREE_UNITS = 12
MAX_UNITS = 64
"""The embedding has one unit per canonical correlation plus `FREE_UNITS`, up to this total."""

CORRELATION_RANGE = (0.3, 0.995)
"""Limits each unit's gain: a lower gain learns too slowly, and a higher one is unstable."""

type Backward = Callable[[np.ndarray], np.ndarray]
"""Maps the gradient of a function's output to the gradient of its input."""


def compute_features(matrix: np.ndarray) -> np.ndarray:
    """One variable's network inputs: its representation, the norm of that, and Fourier features."""
    width = matrix.shape[1]
    norm = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    parts = [matrix, ((norm - norm.mean()) / (norm.std() + 1e-3))[:, None]]
    if width <= MAX_FOURIER_WIDTH:
        angle = math.pi * ndtr(matrix)
        for frequency in FREQUENCIES:
            scale = np.float32(FOURIER_AMPLITUDE / width * (2 / frequency) ** 0.5)
            parts += [scale * np.sin(frequency * angle), scale * np.cos(frequency * angle)]
    return np.concatenate(parts, axis=1, dtype=np.float32)


def stack_inputs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The zero-padded features of x and y, of shape (2, rows, width). The last column is 1."""
    features = [compute_features(x), compute_features(y)]
    inputs = np.zeros((2, len(x), max(matrix.shape[1] for matrix in features) + 1), np.float32)
    for target, matrix in zip(inputs, features, strict=True):
        target[:, : matrix.shape[1]] = matrix
    inputs[:, :, -1] = 1
    return inputs


class Parameters(NamedTuple):
    """Views of one flat vector. All except `slopes` have the shape (2 towers, outputs, inputs)."""

    linear: np.ndarray
    hidden1: np.ndarray
    skip: np.ndarray
    hidden2: np.ndarray
    hidden2_bias: np.ndarray
    output: np.ndarray
    curvature: np.ndarray
    slopes: np.ndarray


class ResidualCritic:
    """T(x, y) = φ(Σ u·v - ½·λ·(u² + v²) + a(x) + b(y)), for learned variates u(x) and v(y).

    φ is initially the identity. That form is optimal whenever some features of x and y are jointly
    Gaussian, so the networks only have to learn those features.

    Args:
        gaussian: Initializes the linear part.
        width: The last dimension of `stack_inputs`.
        penalty_weight: The weight of the regularizer.
        rng: Initializes the other weights.
    """

    def __init__(
        self, gaussian: GaussianCritic, width: int, penalty_weight: float, rng: np.random.Generator
    ) -> None:
        rho = np.minimum(gaussian.correlations[: MAX_UNITS - FREE_UNITS], CORRELATION_RANGE[1])
        self.rank = len(rho)
        self.penalty_weight = penalty_weight
        units = self.rank + FREE_UNITS
        hidden = HIDDEN_UNITS[width > MAX_NARROW_INPUTS]
        shapes = [
            (2, units, width),
            (2, 2 * hidden, width),
            (2, 2 * hidden, SKIP_VARIATES),
            (2, 2 * hidden, hidden),
            (2, 2 * hidden, 1),
            (2, units + 1, hidden),
            (2, 1, units),
            (len(KNOTS),),
        ]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        self.weights = np.zeros(ends[-1], np.float32)
        self._gradient = np.zeros_like(self.weights)
        self.parameters, self._gradients = (
            Parameters(*map(np.reshape, np.split(flat, ends[:-1]), shapes, strict=True))
            for flat in (self.weights, self._gradient)
        )
        gain = np.sqrt(np.maximum(rho, CORRELATION_RANGE[0]) / (1 - rho**2))
        self.gain = np.r_[gain, np.ones(FREE_UNITS)][:, None].astype(np.float32)
        self._initialize_weights(gaussian, rho, rng)

    def _initialize_weights(
        self, gaussian: GaussianCritic, rho: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Start at the canonical variates, with fan-in scaling and a near-zero output layer."""
        w = self.parameters
        for tower, weights in enumerate((gaussian.x_weights, gaussian.y_weights)):
            w.linear[tower, : self.rank, : len(weights)] = weights[:, : self.rank].T
            stddev = (len(weights) + min(self.rank, SKIP_VARIATES) + 2) ** -0.5
            for kernel in (w.hidden1, w.skip):
                kernel[tower] = rng.normal(0, stddev, kernel.shape[1:])
        w.hidden1[:, :, -1] = rng.normal(0, 0.5, w.hidden1.shape[:2])
        w.hidden2[:] = rng.normal(0, 0.7 * w.hidden2.shape[2] ** -0.5, w.hidden2.shape)
        w.output[:, self.rank : -1] = rng.normal(0, 0.02, w.output[:, self.rank : -1].shape)
        w.curvature[:] = np.r_[rho, np.full(FREE_UNITS, 0.5)]

    def get_weights(self) -> list[np.ndarray]:
        return [self.weights.copy()]

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self.weights[:] = weights[0]

    def score_pairs(self, inputs: np.ndarray) -> np.ndarray:
        """The scores of all pairs, for rows of `stack_inputs`."""
        return self._apply_activation(_combine_towers(*self._run_towers(inputs)[:2]))[0]

    def compute_gradient(self, inputs: np.ndarray) -> np.ndarray:
        """The gradient of the regularized InfoNCE loss. It is symmetric, to fit a(x) and b(y)."""
        u, offsets, backward_towers = self._run_towers(inputs)
        scores, backward_activation = self._apply_activation(_combine_towers(u, offsets))
        softmax = np.exp(np.clip(scores, -30, 30, out=scores), out=scores)
        count = len(softmax)
        ones = np.ones(count, np.float32)
        softmax *= np.add.outer(0.5 / count / (softmax @ ones), 0.5 / count / (ones @ softmax))
        softmax.flat[:: count + 1] -= 1 / count
        d_scores = backward_activation(softmax)
        d_u = np.stack([u[1] @ d_scores.T, u[0] @ d_scores])
        backward_towers(d_u, np.stack([d_scores @ ones, ones @ d_scores])[:, None])
        self._add_penalty_gradient()
        return self._gradient

    def _run_towers(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, Callable[..., None]]:
        """Each tower's variates and offset, with one column per row, and the backward pass."""
        w = self.parameters
        linear = w.linear @ inputs.mT
        first, backward_first = _apply_glu(
            w.hidden1 @ inputs.mT + w.skip @ linear[:, :SKIP_VARIATES]
        )
        second, backward_second = _apply_glu(w.hidden2 @ first + w.hidden2_bias)
        hidden = second + first
        output = w.output @ hidden
        u = (linear + output[:, :-1]) * self.gain
        squares = u * u

        def backpropagate(d_u: np.ndarray, d_offsets: np.ndarray) -> None:
            g = self._gradients
            g.curvature[:] = -0.5 * d_offsets @ squares.mT
            d_linear = (d_u - d_offsets * w.curvature.mT * u) * self.gain
            d_output = np.concatenate([d_linear, d_offsets], axis=1)
            g.output[:] = d_output @ hidden.mT
            d_hidden = w.output.mT @ d_output
            d_second = backward_second(d_hidden)
            g.hidden2[:] = d_second @ first.mT
            g.hidden2_bias[:] = d_second @ inputs[:, :, -1:]
            d_first = backward_first(d_hidden + w.hidden2.mT @ d_second)
            g.hidden1[:] = d_first @ inputs
            g.skip[:] = d_first @ linear[:, :SKIP_VARIATES].mT
            d_linear[:, :SKIP_VARIATES] += w.skip.mT @ d_first
            g.linear[:] = d_linear @ inputs

        return u, output[:, -1:] - 0.5 * w.curvature @ squares, backpropagate

    def _apply_activation(self, scores: np.ndarray) -> tuple[np.ndarray, Backward]:
        """φ(s) = s + Σ slope · (d + √(d² + 1)) / 2, where d is s minus a knot."""
        result = scores.copy()
        hinges = []
        for knot, slope in zip(KNOTS, self.parameters.slopes, strict=True):
            hinge = scores - knot
            root = hinge * hinge
            root += 1
            hinge += np.sqrt(root, out=root)
            result += slope / 2 * hinge
            hinges.append((hinge, root))

        def backpropagate(d_result: np.ndarray) -> np.ndarray:
            derivative = np.ones_like(d_result)
            for index, (hinge, root) in enumerate(hinges):
                self._gradients.slopes[index] = np.vdot(d_result, hinge) / 2
                derivative += self.parameters.slopes[index] / 2 * (hinge / root)
            return d_result * derivative

        return result, backpropagate

    def _add_penalty_gradient(
        self, free_decay: float = 10, hidden_decay: float = 0.06, output_decay: float = 0.6
    ) -> None:
        """Add the gradient of the weight decays and of ½·Σ (|an input's weights|² + 0.001)^¼.

        That group penalty removes noise features. `free_decay` keeps the unused variates at zero,
        and `hidden_decay` and `output_decay` keep the critic near the Gaussian solution.
        """
        w = self.parameters
        g = self._gradients
        for weights, gradient in ((w.hidden1[..., :-1], g.hidden1[..., :-1]), (w.skip, g.skip)):
            squares = np.einsum("sij,sij->sj", weights, weights)[:, None]
            gradient += weights * (self.penalty_weight * 0.25 * (squares + 1e-3) ** -0.75)
        g.linear[:, self.rank :] += free_decay * self.penalty_weight * w.linear[:, self.rank :]
        g.hidden2[:] += hidden_decay * self.penalty_weight * w.hidden2
        g.output[:] += output_decay * self.penalty_weight * w.output


def _combine_towers(u: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    ones = np.ones_like(offsets[0])
    return np.vstack([u[0], offsets[0], ones]).T @ np.vstack([u[1], ones, offsets[1]])


def _apply_glu(x: np.ndarray) -> tuple[np.ndarray, Backward]:
    """A gated linear unit with a tanh gate, which models interactions in one layer."""
    half = x.shape[1] // 2
    value = x[:, :half]
    gate = np.tanh(x[:, half:])
    product = value * gate
    return product, lambda d: np.concatenate([d * gate, d * (value - product * gate)], axis=1)
