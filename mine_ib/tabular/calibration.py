"""Stacking: a calibrated, non-negative blend of several models' out-of-fold scores."""

import math

import numpy as np
from scipy import optimize, special

PRIOR_STRENGTH = 2.0
"""The L2 penalty towards a uniform blend, in rows. It keeps separable classes' logits finite."""

MAX_SCORES = 10**6
"""The rows are subsampled to this many scores for each model, which bounds the solver's time."""

MIN_VARIANCE = 1e-12
"""Added to a residual variance, so that an exact fit has a finite log-likelihood."""


def fit_blend(
    scores: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the linear combination of `scores` with the lowest negative log-likelihood.

    Args:
        scores: Logits or predictions, of shape (models, rows, outputs).
        y: Class indices, or the target if there is one output.
        weights: The sample weights.

    Returns:
        A coefficient for each model, and an offset for each output.
    """
    rows = slice(None, None, scores[0].size // MAX_SCORES + 1)
    scores = scores[:, rows].astype(float)
    y = y[rows]
    weights = weights[rows] / weights.mean()
    model_count, _, output_count = scores.shape
    prior = np.r_[np.full(model_count, 1 / model_count), np.zeros(output_count)]
    targets = y[:, None] if output_count == 1 else np.eye(output_count)[y.astype(int)]
    # A regression's squared errors are divided by the residual variance of the best model.
    variance = np.square(scores - targets).mean(axis=(1, 2)).min() + MIN_VARIANCE

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        blended = np.tensordot(parameters[:model_count], scores, 1) + parameters[model_count:]
        if output_count == 1:
            errors = (blended - targets) / variance
            losses = 0.5 * errors * (blended - targets)
        else:
            log_probabilities = special.log_softmax(blended, axis=1)
            errors = np.exp(log_probabilities) - targets
            losses = -targets * log_probabilities
        errors *= weights[:, None]
        gradient = np.r_[np.tensordot(scores, errors, 2), errors.sum(axis=0)]
        deviation = parameters - prior
        loss = weights @ losses.sum(axis=1) + 0.5 * PRIOR_STRENGTH * np.sum(np.square(deviation))
        return loss / len(y), (gradient + PRIOR_STRENGTH * deviation) / len(y)

    bounds = [(0, None)] * model_count + [(None, None)] * output_count
    solution = optimize.minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds).x
    return solution[:model_count], solution[model_count:]


def compute_log_loss(scores: np.ndarray, y: np.ndarray) -> float:
    """The cross-entropy of logits, or for one output the NLL of a Gaussian fit to the residuals."""
    if scores.shape[1] == 1:
        variance = np.mean(np.square(scores[:, 0] - y))
        return float(0.5 * np.log(math.tau * math.e * variance + MIN_VARIANCE))
    return float(compute_cross_entropies(scores, y).mean(dtype=float))


def compute_cross_entropies(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's cross-entropy. Unlike `log_softmax`, it makes one temporary array."""
    values = scores - scores.max(axis=1, keepdims=True)
    label_scores = values[np.arange(len(y)), y.astype(int)]
    return np.log(np.exp(values, out=values).sum(axis=1)) - label_scores
