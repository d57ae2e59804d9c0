"""The published estimators: a Keras critic that is trained from scratch on a variational bound."""

from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.layers.critics import get_critic
from mine_ib.layers.mine import LogPartitionEMA, compute_critic_scores
from mine_ib.mutual_info.cross_fitting import CrossFit, Fold, Split
from mine_ib.mutual_info.neural import training
from mine_ib.mutual_info.scoring import MAX_BLOCK_SIZE, MIN_BLOCK_SIZE, score_rows
from mine_ib.mutual_info.variables import Variable
from mine_ib.ops import mi_bounds
from mine_ib.training import model_cache, step_fusion
from mine_ib.training.fused_model import FusedStepModel, sample_glorot_weights
from mine_ib.utils.tensors import Tensor

OBJECTIVES = {
    "dv": mi_bounds.compute_dv_bound,
    "nwj": mi_bounds.compute_nwj_bound,
    "infonce": mi_bounds.compute_info_nce_bound,
    "js": mi_bounds.compute_js_objective,
    "smile": mi_bounds.compute_js_objective,
}
METHODS = ("mine", *OBJECTIVES)

TRAINING = training.TrainingConfig(2e-3, patience=6, max_rounds=60, rows_per_call=1500)

JOINT_BLOCK_SIZE = 128
JOINT_NEGATIVES = 15
MAX_VALIDATION_ROWS = 1024
"""A critic that is not separable needs one forward pass per pair. These limits bound that cost."""


class CriticModel(FusedStepModel):
    """Trains a critic with `train_on_batch`, and scores all pairs in a block of rows."""

    def __init__(
        self, critic: keras.layers.Layer, method: str, widths: tuple[int, ...], batch_size: int
    ) -> None:
        super().__init__(batch_size)
        self.critic = critic
        self.method = method
        self.widths = widths
        self.is_separable = hasattr(critic, "embed")
        self.block_size = MAX_BLOCK_SIZE if self.is_separable else JOINT_BLOCK_SIZE
        self.log_partition = LogPartitionEMA()
        self.seed_generator = keras.random.SeedGenerator(0)
        critic([keras.KerasTensor((None, width)) for width in widths])
        self.compile_and_build(keras.optimizers.Adam(global_clipnorm=training.MAX_GRADIENT_NORM))

    def call(self, inputs: tuple[Tensor, Tensor], training: bool = False) -> Tensor:
        x, y = inputs
        if training:
            self.add_loss(-self._compute_objective(x, y))
            return x[:, :1]
        if self.is_separable:
            f, g = self.critic.embed(x, y)
            return ops.matmul(f, ops.transpose(g))
        count = ops.shape(x)[0]
        pairs = [ops.repeat(x, count, axis=0), ops.tile(y, (count, 1))]
        return ops.reshape(self.critic(pairs, training=False), (count, count))

    def _compute_objective(self, x: Tensor, y: Tensor) -> Tensor:
        count = JOINT_NEGATIVES if self.method == "infonce" and not self.is_separable else 1
        samples = [
            compute_critic_scores(self.critic, x, y, self.seed_generator, training=True)
            for _ in range(count)
        ]
        joint = samples[0][0]
        marginal = ops.concatenate([scores for _, scores in samples], axis=1)
        if self.method != "mine":
            return OBJECTIVES[self.method](joint, marginal)
        return ops.mean(joint) - self.log_partition(
            mi_bounds.compute_log_mean_exp(marginal), training=True
        )

    def score_pairs(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        size = self.block_size if len(x) > MIN_BLOCK_SIZE else min(self.block_size, MIN_BLOCK_SIZE)
        return np.array(self.predict_on_batch(self._pad_inputs(x, y, size))[: len(x), : len(x)])

    def train_split(
        self, x: np.ndarray, y: np.ndarray, split: Split, rng: np.random.Generator
    ) -> training.CriticHistory:
        """Train from the critic's current weights, with a new optimizer state."""
        self.reset_training_state(int(rng.integers(2**30)))
        for variable in self.log_partition.variables:
            variable.assign(0.0)

        def train_batches(batches: np.ndarray, learning_rate: float) -> None:
            rows = batches.ravel()
            self.optimizer.learning_rate = learning_rate
            start = int(self.optimizer.iterations.numpy())
            self.train_on_batch(self._pad_inputs(x[rows], y[rows], len(rows)))
            step_fusion.check_steps(int(self.optimizer.iterations.numpy()) - start, len(batches))

        def score_pairs(rows: np.ndarray) -> np.ndarray:
            return self.score_pairs(x[rows], y[rows])

        def score_validation() -> float:
            rows = split.validation[:MAX_VALIDATION_ROWS]
            return float(score_rows(score_pairs, rows, self.block_size, self.method).bound.mean())

        schedule = (split.training, self.batch_size, TRAINING)
        return training.train_critic(self.critic, train_batches, score_validation, *schedule, rng)

    def _pad_inputs(self, x: np.ndarray, y: np.ndarray, row_count: int) -> tuple[np.ndarray, ...]:
        """Pad with zeros to a fixed shape, which avoids recompilation."""
        padded = tuple(np.zeros((row_count, width), np.float32) for width in self.widths)
        for target, source in zip(padded, (x, y), strict=True):
            target[: len(source), : source.shape[1]] = source
        return padded


def fit_critics(
    x: Variable, y: Variable, folds: list[Fold], method: str, critic: Any, rng: np.random.Generator
) -> CrossFit:
    """Train and score one critic per fold. `critic` is a layer, a name, or None for the default."""
    a, b = (variable.rank_representations[0] for variable in (x, y))
    widths: tuple[int, ...] = (a.shape[1], b.shape[1])
    is_custom = isinstance(critic, keras.layers.Layer)
    if not is_custom:  # Round up, so that similar inputs reuse one compiled model.
        widths = tuple(64 if width <= 64 else 128 * -(-width // 128) for width in widths)
    critic = critic or ("separable" if method == "infonce" else "concat")
    batch_size = training.select_batch_size(min(len(fold.splits[0].training) for fold in folds))
    model = model_cache.get_or_build(
        (CriticModel, critic, method, widths, batch_size),
        lambda: CriticModel(get_critic(critic), method, widths, batch_size),
    )

    def score_pairs(rows: np.ndarray) -> np.ndarray:
        return model.score_pairs(a[rows], b[rows])

    fit = CrossFit(folds, method, model.block_size, effective_size=folds[0].splits[0].group_count)
    with model_cache.lock:
        original = model.critic.get_weights()
        try:
            for index, fold in enumerate(folds):
                initial = original if is_custom else sample_glorot_weights(original, rng)
                model.critic.set_weights(initial)
                history = model.train_split(a, b, fold.splits[0], rng)
                fit.learning_curves[f"fold {index + 1}"] = history.learning_curve
                fit.still_rising |= history.still_rising
                fit.test_scores.append(fit.score_test_rows(score_pairs, index))
                fit.training_scores.append(fit.score_training_rows(score_pairs, index))
        finally:
            model.critic.set_weights(original)
    return fit
