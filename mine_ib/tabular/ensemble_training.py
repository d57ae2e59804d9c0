"""Training of a `FoldEnsemble` in NumPy, with cross-validated penalties and early stopping.

Each member holds out another fold, so every row gets an out-of-fold score. The members follow a
regularization path from the lowest penalty up, on which each penalty continues from the weights
of the previous one. They then converge at the penalty with the lowest out-of-fold loss.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from mine_ib.data.batching import repeat_shuffled_batches
from mine_ib.ops.adam import Adam
from mine_ib.ops.mlp import Weights
from mine_ib.tabular import fold_networks
from mine_ib.tabular.calibration import compute_cross_entropies, fit_blend
from mine_ib.tabular.ensemble import (
    FOLD_COUNT,
    MAX_BATCH_VALUES,
    FoldEnsemble,
    build_multiscale_layout,
    expand_features,
)
from mine_ib.training.early_stopping import EarlyStoppingConfig, train_with_early_stopping

RIDGE_PATH = (0.03, 0.3, 3.0, 30.0, 300.0)
"""The candidates for n times the linear models' penalty, for n rows."""

SPARSITY_PATH = (0.01, 0.03, 0.1, 0.3, 1.0)
"""The candidates for √n times the MLPs' penalty."""

REFERENCE_WIDTH = 200
"""A step changes a linear model's scores in proportion to the root of its feature count. With fewer
features than this, the learning rate is raised to compensate."""

MAX_CACHED_VALUES = 2**26
"""A table with more expanded features than this is expanded batch by batch, to bound its memory."""


@dataclasses.dataclass(frozen=True)
class EnsembleConfig:
    """The hyperparameters of `MemberTrainer`.

    Attributes:
        hidden: The widths of each MLP's hidden layers.
        dropout: The dropout rate of those layers.
        regularization: A multiple of the median penalty of the path. None follows the path.
        epochs: A fixed training length, whose last round is kept. None uses early stopping.
        batch_size: The rows of one step. By default it is twice the square root of the row count.
        batch_size_range: The limits of that default. A small table gains nothing from more rows.
        learning_rate: The initial learning rate.
        max_rounds: The limit on the rounds of the path, and on those of early stopping.
        round_length: The steps of a round, divided by the square root of the row count. Larger
            tables converge in fewer epochs.
        min_round_steps: The lower limit of those steps.
        path_delta: A round that lowers the validation loss by a smaller fraction than this moves
            on to the next penalty.
        patience: The total number of plateaus that ends training. Each lowers the learning rate.
        path_patience: Replaces `patience` after the path.
        decay_factor: Multiplies the learning rate at each plateau.
        relative_delta: The relative decrease of the validation loss that counts as an improvement.
        max_validation_rows: The subsample that is evaluated after each round, to bound its cost.
    """

    hidden: tuple[int, ...] = (64, 64)
    dropout: float = 0.0
    regularization: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    batch_size_range: tuple[int, int] = (128, 256)
    learning_rate: float = 0.01
    max_rounds: int = 60
    round_length: float = 0.5
    min_round_steps: int = 16
    path_delta: float = 0.02
    patience: int = 4
    path_patience: int = 2
    decay_factor: float = 0.4
    relative_delta: float = 3e-3
    max_validation_rows: int = 8000


class FoldedTable(NamedTuple):
    """A preprocessed table, with its cross-validation folds.

    Attributes:
        matrix: The output of `TabularPreprocessor`.
        features: That preprocessor's feature layout.
        folds: The fold index of each row.
        weights: The sample weights, in float32.
    """

    matrix: np.ndarray
    features: np.ndarray
    folds: np.ndarray
    weights: np.ndarray


class FittedEnsemble(NamedTuple):
    """An ensemble, each row's calibrated out-of-fold scores, and the selected hyperparameters."""

    ensemble: FoldEnsemble
    scores: np.ndarray
    hyperparameters: dict[str, float]


def fit_ensemble(
    table: FoldedTable,
    y: np.ndarray,
    output_count: int,
    config: EnsembleConfig,
    rng: np.random.Generator,
) -> FittedEnsemble:
    """Train a linear model and an MLP for each fold, and calibrate their blend.

    Args:
        table: The inputs.
        y: Class indices, or the standardised target.
        output_count: The number of classes, or 1 for a regression.
        config: The hyperparameters.
        rng: Draws the initial weights, the batches and the dropout masks.
    """
    layout = build_multiscale_layout(table.features, table.matrix)
    is_linear = layout[5] > 0
    y = y.astype("float32" if output_count == 1 else int)
    linear = MemberTrainer(table, layout[:, is_linear], y, (output_count,), config, rng)
    networks = MemberTrainer(table, layout, y, (*config.hidden, output_count), config, rng)
    with np.errstate(all="ignore"):  # An overflow raises an error after its round.
        ridge = linear.fit_members(RIDGE_PATH, 1 / len(y))
        sparsity = networks.fit_members(SPARSITY_PATH, 1 / math.sqrt(len(y)))
    scores = np.stack([trainer.predict_scores(np.arange(len(y))) for trainer in (linear, networks)])
    coefficients, offset = fit_blend(scores, y, table.weights)

    ensemble = FoldEnsemble(len(is_linear), output_count, config.hidden)
    ensemble.expansion.layout.assign(layout)
    linear_kernel = np.zeros(ensemble.linear_kernel.shape, "float32")
    linear_kernel[is_linear] = linear.weights[0]
    input_kernel = networks.weights[0] * networks.scales[:, None, None]
    ensemble.assign_members(
        [linear_kernel, *linear.weights[1:]], [input_kernel, *networks.weights[1:]]
    )
    blend = coefficients[:, None, None, None] / FOLD_COUNT
    ensemble.blend.assign(np.broadcast_to(blend, ensemble.blend.shape).astype("float32"))
    ensemble.offset.assign(offset.astype("float32"))
    hyperparameters = {
        "ridge": ridge,
        "sparsity": sparsity,
        "epochs": networks.optimizer.step_count * networks.batch_size / len(y),
        "linear_weight": float(coefficients[0]),
        "network_weight": float(coefficients[1]),
    }
    return FittedEnsemble(ensemble, np.tensordot(coefficients, scores, 1) + offset, hyperparameters)


class MemberTrainer:
    """Trains one linear model, or one MLP, for each fold.

    Args:
        table: The inputs.
        layout: The features that the members read, from `build_multiscale_layout`.
        y: Class indices, or the standardised target.
        widths: The width of each layer, including the output.
        config: The hyperparameters.
        rng: Draws the initial weights, the batches and the dropout masks.

    Attributes:
        weights: The mean of the optimizer's weights over a round, which has less gradient noise.
        scales: The multiplier of each feature, which gives every ramp a height of 1.
    """

    def __init__(
        self,
        table: FoldedTable,
        layout: np.ndarray,
        y: np.ndarray,
        widths: tuple[int, ...],
        config: EnsembleConfig,
        rng: np.random.Generator,
    ) -> None:
        self.table = table
        self.layout = layout
        self.y = y
        self.widths = widths
        self.config = config
        self.rng = rng
        self.scales = np.where(layout[5] > 0, 1, 1 / layout[3])
        self.features: np.ndarray | None = None
        if len(y) * layout.shape[1] <= MAX_CACHED_VALUES:
            self.features = self._get_features(np.arange(len(y)))
        rows = np.flatnonzero(table.weights)
        weights = (table.folds != np.arange(FOLD_COUNT)[:, None]) * table.weights
        self.member_weights = weights / np.maximum(weights[:, rows].mean(1, keepdims=True), 1e-9)
        self.validation_rows = rng.permutation(rows)[: config.max_validation_rows]
        default_size = int(np.clip(2 * math.sqrt(len(rows)), *config.batch_size_range))
        self.batch_size = min(config.batch_size or default_size, len(rows))
        self.batches = repeat_shuffled_batches(rows, self.batch_size, rng)
        self.round_steps = max(
            math.ceil(config.round_length * math.sqrt(len(y))), config.min_round_steps
        )
        self._reset_optimizer()

    def fit_members(self, path: tuple[float, ...], penalty_unit: float) -> float:
        """Set `weights`, and return the selected entry of `path`, a multiple of `penalty_unit`."""
        config = self.config
        loss = math.inf
        if config.regularization is None:
            penalty, loss = self._follow_path(path, penalty_unit)
            if config.epochs:
                loss = math.inf
                self._reset_optimizer()
        else:
            penalty = config.regularization * path[len(path) // 2]
        is_continued = loss < math.inf  # The path has ended on a plateau.
        round_rows = self.round_steps * self.batch_size
        fixed_rounds = config.epochs and math.ceil(config.epochs * len(self.y) / round_rows)
        stopping = EarlyStoppingConfig(
            config.learning_rate * config.decay_factor**is_continued,
            max_rounds=fixed_rounds or config.max_rounds,
            patience=fixed_rounds or (config.path_patience if is_continued else config.patience),
            averaging_rate=1.0,
            decay_factor=config.decay_factor,
            relative_delta=config.relative_delta,
            reset_patience=False,
            restore_best_weights=not fixed_rounds,
        )
        train_with_early_stopping(
            self,
            lambda learning_rate: self._train_round(penalty * penalty_unit, learning_rate),
            self._compute_validation_loss,
            stopping,
            loss,
        )
        return penalty

    def get_weights(self) -> Weights:
        return self.weights

    def set_weights(self, weights: Weights) -> None:
        self.weights = weights

    def predict_scores(self, rows: np.ndarray, fold_offset: int = 0) -> np.ndarray:
        """Return the out-of-fold scores of `rows`, or with a `fold_offset` their in-fold scores."""
        scores = np.empty((len(rows), self.widths[-1]), "float32")
        members = (self.table.folds[rows] + fold_offset) % FOLD_COUNT
        for member in range(FOLD_COUNT):
            indices = np.flatnonzero(members == member)
            batch_count = len(indices) * self.layout.shape[1] // MAX_BATCH_VALUES + 1
            for batch in np.array_split(indices, batch_count):
                x = self._get_features(rows[batch])
                scores[batch] = fold_networks.predict_member(self.weights, member, x)
        return scores

    def _follow_path(self, path: tuple[float, ...], penalty_unit: float) -> tuple[float, float]:
        """Restore the round with the lowest validation loss. Return its penalty and that loss."""
        config = self.config
        index = 0
        loss = math.inf
        best_loss, best_penalty, best_weights = math.inf, path[0], self.weights
        for _ in range(config.max_rounds):
            self._train_round(path[index] * penalty_unit, config.learning_rate)
            previous_loss, loss = loss, self._compute_validation_loss()
            if loss < best_loss:
                best_loss, best_penalty, best_weights = loss, path[index], self.weights
            delta = config.path_delta if index + 1 < len(path) else config.relative_delta
            if loss < (1 - delta) * previous_loss:
                continue
            index += 1
            # A higher penalty raises the training loss, and the validation loss stays above that.
            min_loss = self._compute_validation_loss(fold_offset=1)
            if index == len(path) or min_loss > (1 - config.path_delta) * best_loss:
                break
        self.weights = best_weights
        np.concatenate(best_weights, axis=None, out=self.optimizer.vector)
        return best_penalty, best_loss

    def _reset_optimizer(self) -> None:
        self.weights = fold_networks.initialize_members(self.layout[5] > 0, self.widths, self.rng)
        self.optimizer = Adam(self.weights, self.config.learning_rate)

    def _get_features(self, rows: np.ndarray) -> np.ndarray:
        if self.features is None:
            features = expand_features(self.layout, self.table.matrix[rows])
            return np.multiply(features, self.scales, out=features)
        return self.features[rows]

    def _train_round(self, penalty: float, learning_rate: float) -> None:
        optimizer = self.optimizer
        optimizer.learning_rate = learning_rate
        if len(self.widths) == 1:
            optimizer.learning_rate *= max(math.sqrt(REFERENCE_WIDTH / self.layout.shape[1]), 1)
        total = np.zeros_like(optimizer.vector)
        for _ in range(self.round_steps):
            rows = next(self.batches)
            batch = fold_networks.Batch(
                self._get_features(rows), self.y[rows], self.member_weights[:, rows]
            )
            optimizer.apply_gradients(
                fold_networks.compute_gradients(
                    optimizer.weights, batch, penalty, self.config.dropout, self.rng
                )
            )
            total += optimizer.vector
        self.weights = optimizer.split_vector(total / self.round_steps)

    def _compute_validation_loss(self, fold_offset: int = 0) -> float:
        """Return the cross-entropy of `predict_scores`, or for one output the squared error."""
        rows = self.validation_rows
        scores, y = self.predict_scores(rows, fold_offset), self.y[rows]
        if scores.shape[1] == 1:
            losses = np.square(scores[:, 0] - y)
        else:
            losses = compute_cross_entropies(scores, y)
        loss = float(np.average(losses, weights=self.table.weights[rows]))
        if not math.isfinite(loss):
            raise ValueError(f"The loss overflowed at learning_rate={self.config.learning_rate}.")
        return loss
