"""Models that are fitted once, and then predict validation rows from any subset of the channels."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mine_ib.ops import mlp
from mine_ib.ops.adam import Adam

RIDGE_PENALTIES = (1.0, 30.0)
"""The linear model's penalties, in rows: one for a strong signal and one for a weak signal."""


class Fold(NamedTuple):
    """Features and targets, which are class indices or standardised numbers."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_validation: np.ndarray
    y_validation: np.ndarray


class LinearSubsetModel:
    """Ridge regression or linear discriminant analysis, solved from one scatter matrix.

    Args:
        fold: The rows.
        feature_channels: The channel index of each feature.
        output_count: The number of classes, or 1 for a regression.
    """

    def __init__(self, fold: Fold, feature_channels: np.ndarray, output_count: int) -> None:
        self.feature_channels = feature_channels
        center = fold.x_train.mean(axis=0, dtype=float)
        x, y = fold.x_train - center, fold.y_train
        self.x_validation = (fold.x_validation - center).astype("float32")
        if output_count == 1:
            self.moments = x.T @ y[:, None]
            self.offset = y.mean(keepdims=True)
        else:
            counts = np.bincount(y, minlength=output_count)
            class_means = np.zeros((output_count, x.shape[1]))
            np.add.at(class_means, y, x / counts[y, None])
            x -= class_means[y]
            self.moments = len(y) * class_means.T
            self.offset = np.log((counts + 1) / (len(y) + output_count))
        self.scatter = x.T @ x
        self.row_count = len(y)

    def predict_scores(self, is_included: np.ndarray, penalty: float) -> np.ndarray:
        """Return the validation scores from the channels in the mask `is_included`."""
        features = np.flatnonzero(is_included[self.feature_channels])
        scatter = self.scatter[np.ix_(features, features)] + penalty * np.eye(len(features))
        moments = self.moments[features]
        kernel = linalg.cho_solve(linalg.cho_factor(scatter), moments)
        offset = self.offset
        if len(offset) > 1:
            offset = offset - 0.5 * np.sum(kernel * moments, axis=0) / self.row_count
        scores = self.x_validation[:, features] @ kernel.astype("float32")
        scores += offset.astype("float32")
        return scores


@dataclasses.dataclass(frozen=True)
class MaskedNetworkConfig:
    """The hyperparameters of `MaskedNetwork`.

    Attributes:
        hidden_units: The width of the two hidden layers.
        batch_size: Samples per step.
        learning_rate: Adam's initial learning rate.
        round_epochs: The epochs between two validations.
        round_step_range: Limits on the steps of such a round.
        max_rounds: The limit on the validations.
        max_plateaus: Training ends after this many rounds without improvement, in total.
        decay_factor: Multiplies the learning rate after each of those rounds.
    """

    hidden_units: int = 64
    batch_size: int = 128
    learning_rate: float = 0.01
    round_epochs: int = 4
    round_step_range: tuple[int, int] = (40, 400)
    max_rounds: int = 20
    max_plateaus: int = 4
    decay_factor: float = 0.5


class MaskedNetwork:
    """An MLP that is trained with random channels erased, and that reads the erasure mask.

    It estimates the target's distribution given any subset, so it needs no refit for each.

    Args:
        fold: The rows. The validation rows select the training length.
        feature_channels: The channel index of each feature.
        is_knot: Marks the piecewise-linear features, whose weights start at 0.
        output_count: The number of classes, or 1 for a regression.
        rng: Draws the initial weights, the batches and the masks.
    """

    config = MaskedNetworkConfig()

    def __init__(
        self,
        fold: Fold,
        feature_channels: np.ndarray,
        is_knot: np.ndarray,
        output_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.feature_channels = feature_channels
        self.channel_count = int(feature_channels.max()) + 1
        input_width = len(feature_channels) + self.channel_count
        hidden = [self.config.hidden_units] * 2
        weights = mlp.initialize_weights([input_width, *hidden, output_count], rng)
        weights[0][:] = rng.normal(0, (2 * self.channel_count) ** -0.5, weights[0].shape)
        weights[0][np.flatnonzero(is_knot)] = 0
        weights[-2][:] = 0
        kernel, self.bias, *self.weights = self._train_weights(weights, fold, rng)
        feature_kernel, mask_kernel = np.split(kernel, [len(feature_channels)])
        masks = feature_channels == np.arange(self.channel_count)[:, None]
        self.channel_terms = np.array(
            [fold.x_validation[:, mask] @ feature_kernel[mask] for mask in masks]
        )
        self.channel_terms += mask_kernel[:, None]

    def predict_scores(self, is_included: np.ndarray) -> np.ndarray:
        """Return the validation scores from the channels in the mask `is_included`."""
        hidden = np.tensordot(is_included.astype("float32"), self.channel_terms, 1) + self.bias
        return mlp.compute_activations(self.weights, np.maximum(hidden, 0))[-1]

    def _erase_channels(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Keep a subset of uniformly distributed size in each row, and append its mask."""
        masks = rng.random((len(x), self.channel_count)) < rng.random((len(x), 1))
        return np.concatenate([x * masks.take(self.feature_channels, axis=1), masks], axis=1)

    def _compute_masked_loss(
        self, x: np.ndarray, scores: np.ndarray, y: np.ndarray, log_variance: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log loss up to a constant, and its gradients for `scores` and `log_variance`.

        A regression's log variance is affine in the mask. With one variance, the large errors of
        small subsets would dominate the gradient, and large subsets would be underfitted.
        """
        if scores.shape[1] > 1:
            gradient = mlp.compute_softmax(scores)
            labels = (np.arange(len(y)), y)
            loss = -float(np.log(gradient[labels]).mean())
            gradient[labels] -= 1
            return loss, gradient / len(y), np.zeros_like(log_variance)
        masks = np.c_[x[:, -self.channel_count :], np.ones(len(y), "float32")]
        row_log_variances = masks @ log_variance
        errors = scores[:, 0] - y
        weighted_errors = errors * np.exp(-row_log_variances)
        squares = errors * weighted_errors
        loss = 0.5 * float(np.mean(squares + row_log_variances))
        return loss, weighted_errors[:, None] / len(y), 0.5 * (1 - squares) @ masks / len(y)

    def _train_weights(
        self, weights: mlp.Weights, fold: Fold, rng: np.random.Generator
    ) -> mlp.Weights:
        """Return the weights, averaged over a round, with the lowest validation loss."""
        config = self.config
        optimizer = Adam([*weights, np.zeros(self.channel_count + 1)], config.learning_rate)
        *current_weights, log_variance = optimizer.weights
        x_validation = self._erase_channels(fold.x_validation, rng)
        step_count = config.round_epochs * len(fold.y_train) // config.batch_size
        step_count = int(np.clip(step_count, *config.round_step_range))
        best_loss, plateau_count = np.inf, 0
        for _ in range(config.max_rounds):
            total = np.zeros_like(optimizer.vector)
            for rows in rng.integers(len(fold.y_train), size=(step_count, config.batch_size)):
                x = self._erase_channels(fold.x_train[rows], rng)
                activations = mlp.compute_activations(current_weights, x)
                _, gradient, variance_gradient = self._compute_masked_loss(
                    x, activations[-1], fold.y_train[rows], log_variance
                )
                gradients, _ = mlp.backpropagate(current_weights, activations, gradient)
                optimizer.apply_gradients([*gradients, variance_gradient])
                total += optimizer.vector
            optimizer.vector[:] = total / step_count
            scores = mlp.compute_activations(current_weights, x_validation)[-1]
            validation_loss = self._compute_masked_loss(
                x_validation, scores, fold.y_validation, log_variance
            )[0]
            if validation_loss < best_loss:
                best_loss, weights = validation_loss, [w.copy() for w in current_weights]
                continue
            plateau_count += 1
            optimizer.learning_rate *= config.decay_factor
            if plateau_count == config.max_plateaus:
                break
        return weights
