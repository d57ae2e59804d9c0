"""The gradient of a classifier's or a regression's log loss, in NumPy."""

import numpy as np

from mine_ib.ops import mlp
from mine_ib.tabular.calibration import MIN_VARIANCE

VARIANCE_MOMENTUM = 0.9
"""Momentum of the moving average of a regression's residual variance."""


class LogLoss:
    """Cross-entropy, or for one output a Gaussian NLL whose `variance` tracks the residuals."""

    def __init__(self) -> None:
        self.variance = 1.0

    def compute_gradient(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the gradient of the batch's mean loss with respect to `scores`."""
        if scores.shape[1] == 1:
            errors = scores - y[:, None]
            variance = float(np.mean(np.square(errors))) + MIN_VARIANCE
            self.variance += (1 - VARIANCE_MOMENTUM) * (variance - self.variance)
            return errors / (self.variance * len(y))
        errors = mlp.compute_softmax(scores)
        errors[np.arange(len(y)), y] -= 1
        return errors / len(y)
