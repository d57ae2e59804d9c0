"""One network for each cross-validation fold, trained together in NumPy."""

import itertools
from typing import NamedTuple

import numpy as np

from mine_ib.ops import mlp
from mine_ib.tabular.ensemble import FOLD_COUNT

WEIGHT_DECAY_RATIO = 0.1
"""The L2 penalty on an MLP's later kernels, relative to the group lasso on its input kernel."""

NORM_SMOOTHING = 1e-8
"""Added to a squared norm of the group lasso, which then has a gradient at 0."""


class Batch(NamedTuple):
    """Expanded features, their targets, and each member's weights, of shape (members, rows)."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray


def initialize_members(
    is_linear: np.ndarray, widths: tuple[int, ...], rng: np.random.Generator
) -> mlp.Weights:
    """Return the weights of layers of these `widths`. With one layer they are all 0.

    Of an MLP's input features, only those in the mask `is_linear` start with nonzero weights.
    """
    stddevs = is_linear[:, None, None] * (len(widths) > 1) / np.sqrt(is_linear.sum() + 1)
    kernels = [stddevs * rng.standard_normal((len(is_linear), FOLD_COUNT, widths[0]))]
    for shape in itertools.pairwise(widths):
        kernels.append(rng.normal(0, shape[0] ** -0.5, (FOLD_COUNT, *shape)))
    biases = [np.zeros((FOLD_COUNT, 1, width)) for width in widths]
    return [w.astype("float32") for pair in zip(kernels, biases, strict=True) for w in pair]


def compute_gradients(
    weights: mlp.Weights, batch: Batch, penalty: float, dropout: float, rng: np.random.Generator
) -> mlp.Weights:
    """Return the gradients of the sum of all members' penalised losses.

    The loss is the weighted mean of the cross-entropy, or for one output of half the squared error.
    Linear models add `penalty` times half their kernel's squared norm. MLPs add `penalty` times
    the norm of each feature's weights, a group lasso that removes whole segments and categories.
    """

    def apply_dropout(hidden: np.ndarray) -> np.ndarray:
        return hidden * (rng.random(hidden.shape, np.float32) >= dropout) / (1 - dropout)

    activations = mlp.compute_activations(weights, batch.x, apply_dropout if dropout else None)
    if activations[-1].shape[-1] == 1:
        errors = activations[-1] - batch.y[:, None]
    else:
        errors = mlp.compute_softmax(activations[-1])
        errors[:, np.arange(len(batch.y)), batch.y] -= 1
    errors *= batch.weights[..., None] / len(batch.y)
    gradients, _ = mlp.backpropagate(weights, activations, errors, dropout)
    input_kernel, *kernels = weights[::2]
    norms = np.sqrt(np.vecdot(input_kernel, input_kernel) + NORM_SMOOTHING) if kernels else None
    gradients[0] += input_kernel * (penalty if norms is None else penalty / norms[..., None])
    for gradient, kernel in zip(gradients[2::2], kernels, strict=True):
        gradient += 2 * WEIGHT_DECAY_RATIO * penalty * kernel
    return gradients


def predict_member(weights: mlp.Weights, member: int, x: np.ndarray) -> np.ndarray:
    """Return the scores of one member for the expanded features `x`."""
    member_weights = [weights[0][:, member], *(weight[member] for weight in weights[1:])]
    return mlp.compute_activations(member_weights, x)[-1]
