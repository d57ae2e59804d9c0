"""A preprocessed table with its splits, on which regularization paths are fitted and scored."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_consistent_length

from mine_ib.data import splitters
from mine_ib.data.dependence import SampleGroups
from mine_ib.data.labels import encode_labels
from mine_ib.data.schema import find_table_groups
from mine_ib.feature_selection.channel_subset import ChannelSubset
from mine_ib.feature_selection.encoder import FeatureEncoder
from mine_ib.feature_selection.regularization_path import Path, PathConfig, PathTrainer
from mine_ib.ops import mlp
from mine_ib.tabular.arguments import to_table
from mine_ib.tabular.calibration import compute_log_loss
from mine_ib.tabular.ensemble import FOLD_COUNT

MIN_ROWS = 100

MAX_HOLDOUT_ROWS = 5000
"""Limit on the validation set and on the test set, since every snapshot is evaluated on them."""

MIN_LOSS_SAMPLES = 4000
"""Small splits are repeated up to this many sampled codes, which reduces the loss's variance."""

MIN_VALIDATION_ROWS = 2000
"""Cross-validation adds folds until it has this many validation rows, or has used all folds."""

MAX_EVALUATED_VALUES = 2**19
"""Lowers the two minima above to this many class scores or code values, which bounds the time."""

MAX_STEP_VALUES = 2**16
MIN_BATCH_SIZE = 64
"""`limit_batch_size` keeps a step within this many values, down to this many rows."""


class SelectionProblem:
    """Holds the preprocessed rows, with a holdout set and the development set that remains.

    Args:
        x: The table.
        y: The targets.
        task: "classification", "regression", or None to infer it.
        groups: The user's `groups` argument.
        holdout_fraction: The fraction of the rows in the holdout set.
        rng: The source of the splits and of all seeds.
        **encoder_options: Passed to `FeatureEncoder`.

    Attributes:
        y: Class indices, or the standardised target.
        target_moments: The target's mean and standard deviation. (0, 1) for classes.
        development_rows: The indices of the rows outside `holdout_rows`, in random order.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        task: str | None,
        groups: Any,
        holdout_fraction: float,
        rng: np.random.Generator,
        **encoder_options: Any,
    ) -> None:
        self.frame = to_table(x)
        self.rng = rng
        if task not in (None, "classification", "regression"):
            raise ValueError(f'`task` is "classification" or "regression". Received: task={task!r}')
        y = np.asarray(y).reshape(-1)
        check_consistent_length(self.frame, y)
        if pd.isna(y).any() or len(y) < MIN_ROWS:
            raise ValueError(
                f"Feature selection needs at least {MIN_ROWS} rows, each with a target. "
                f"Received: {len(y)} rows, in {pd.isna(y).sum()} of which `y` is NaN."
            )
        self.y, self.classes = encode_labels(pd.Series(y).infer_objects().to_numpy(), task)
        self.encoder = FeatureEncoder(x, seed=int(rng.integers(2**30)), **encoder_options)
        self.schema = self.encoder.inputs.schema
        self.matrix = self.encoder.inputs(self.frame)
        self.groups = SampleGroups(np.arange(len(y)))
        if holdout_fraction:
            self.groups = find_table_groups(self.schema, self.frame, self.y, groups)
        self.strata = self.y if self.classes else splitters.bin_target(self.y)
        self.output_count = len(self.classes) if self.classes else 1
        self.target_moments = (0.0, 1.0)
        if not self.classes:
            mean, stddev = float(self.y.mean(dtype=float)), float(self.y.std(dtype=float)) or 1.0
            self.target_moments = (mean, stddev)
            self.y = ((self.y.astype(float) - mean) / stddev).astype("float32")
        fraction = min(holdout_fraction, MAX_HOLDOUT_ROWS / len(y))
        mask = splitters.select_holdout(self.groups.ids, self.strata, fraction, rng)
        if fraction and (not mask.any() or len(np.unique(self.groups.ids[~mask])) < 2):
            raise ValueError(f"`groups` gives too few groups to split: {self.groups.count}")
        self.holdout_rows = np.flatnonzero(mask)
        self.development_rows = rng.permutation(np.flatnonzero(~mask))

    def split_folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Draw folds of the development set, and return their training and validation rows."""
        rows = self.development_rows
        group_indices = np.unique(self.groups.ids[rows], return_inverse=True)[1]
        folds = splitters.assign_folds(group_indices, self.strata[rows], FOLD_COUNT, self.rng)
        min_rows = min(MIN_VALIDATION_ROWS, MAX_EVALUATED_VALUES // self.output_count)
        return [
            (rows[folds != fold], rows[folds == fold][:MAX_HOLDOUT_ROWS])
            for fold in np.unique(folds)
            if np.sum(folds < fold) < min_rows
        ]

    def limit_batch_size(self, config: PathConfig, channel_count: int) -> PathConfig:
        """Return `config` with a smaller batch if there are hundreds of channels or classes."""
        max_rows = max(MAX_STEP_VALUES // max(channel_count, self.output_count), MIN_BATCH_SIZE)
        return dataclasses.replace(config, batch_size=min(config.batch_size, max_rows))

    def fit_path(self, channels: np.ndarray, rows: np.ndarray, config: PathConfig) -> Path:
        """Train `channels` on `rows` from a new initialization."""
        subset = ChannelSubset(self.encoder, channels)
        kernel = self.encoder.mean_head.sample_kernel(self.rng)[subset.kernel_indices]
        trainer = PathTrainer(subset, kernel, self.output_count, config, self.rng)
        return trainer.fit_path(self.matrix[rows], self.y[rows])

    def compute_path_losses(self, path: Path, rows: np.ndarray) -> np.ndarray:
        """Return each snapshot's task loss in nats on codes of `rows`, with identical noise."""
        unit_count = len(path.subset.units)
        max_samples = MAX_EVALUATED_VALUES // max(unit_count, self.output_count)
        repeat_count = max(min(MIN_LOSS_SAMPLES, max_samples) // len(rows), 1)
        y = np.tile(self.y[rows], repeat_count)
        noise = np.random.default_rng(0).standard_normal((len(y), unit_count), np.float32)
        features = path.subset.expand_features(self.matrix[rows])
        losses = []
        for snapshot in path.snapshots:
            means, _ = path.subset.project_features(features, snapshot.kernel)
            codes = path.config.code_scale * (np.tile(means, (repeat_count, 1)) + noise)
            scores = mlp.compute_activations(snapshot.decoder, codes)[-1]
            if self.classes:
                losses.append(compute_log_loss(scores, y))
            else:
                error = np.mean(np.square(scores[:, 0] - y)) / snapshot.variance
                losses.append(0.5 * (error + math.log(math.tau * snapshot.variance)))
        return np.array(losses, float) + math.log(self.target_moments[1])

    def select_snapshot(self, losses: np.ndarray, rows: np.ndarray, tolerance: float) -> int:
        """Return the index of the last snapshot whose loss on `rows` is close to the best.

        `tolerance` is a fraction of the best snapshot's improvement over a constant predictor.
        """
        prior = np.log(np.bincount(self.y) + 1e-9) if self.classes else [0.0]
        baseline = compute_log_loss(np.tile(prior, (len(rows), 1)), self.y[rows])
        baseline += math.log(self.target_moments[1])
        max_loss = losses.min() + tolerance * max(baseline - losses.min(), 0)
        return int(np.flatnonzero(losses <= max_loss)[-1])
