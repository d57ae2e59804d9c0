"""The first stage of an estimator's fit: preprocessing, fold assignment and ensemble training."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
from keras import ops
from sklearn.linear_model import Ridge

from mine_ib.data import splitters
from mine_ib.data.preprocessing import RAMP, TabularPreprocessor
from mine_ib.data.schema import Schema
from mine_ib.fairness.groups import SensitiveGroups
from mine_ib.tabular.ensemble import FOLD_COUNT, TableBackbone, expand_features
from mine_ib.tabular.ensemble_training import (
    EnsembleConfig,
    FittedEnsemble,
    FoldedTable,
    fit_ensemble,
)
from mine_ib.tabular.trend import LinearTrend, remove_clipping
from mine_ib.utils.tensors import to_numpy

MAX_GROUP_ROUNDS = 6
"""The round limit of the ensemble that predicts the sensitive attribute. If the attribute is an
input column, its loss decreases indefinitely and early stopping never triggers."""

MIN_SCORE_SCALE = 0.1
"""The lower limit of the scores' divisor, so that uninformative scores are not amplified."""

MIN_RESIDUAL_STDDEV = 0.01
"""The lower limit of the noise in the head's targets, which keeps its likelihood finite."""

BATCH_SIZE = 4096
"""The rows that `FittedBackbone.transform` expands at once, which bounds its memory."""

MAX_TREND_VALUES = 2**24
"""The rows are subsampled to this many expanded features for the fit of a `LinearTrend`."""


class FittedBackbone(NamedTuple):
    """A trained backbone, with its out-of-fold outputs for the training rows.

    Attributes:
        features: The backbone's out-of-fold output, which is the input of the head.
        scores: The target's out-of-fold logits or predictions, before scaling.
        y: Class indices, or the standardised target.
        target_moments: The target's mean and standard deviation. (0, 1) for classes.
        hyperparameters: The values that cross-validation selected.
        folds: The fold index of each row.
    """

    preprocessor: TabularPreprocessor
    backbone: TableBackbone
    features: np.ndarray
    scores: np.ndarray
    y: np.ndarray
    target_moments: tuple[float, float]
    hyperparameters: dict[str, float]
    folds: np.ndarray

    @property
    def residual_stddev(self) -> float:
        """The standard deviation of a regression's p(y|x)."""
        variance = np.mean(np.square(self.scores[:, 0] - self.y))
        return max(float(np.sqrt(variance)), MIN_RESIDUAL_STDDEV)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """The backbone's output for the rows of `frame`."""
        batches = (frame[start : start + BATCH_SIZE] for start in range(0, len(frame), BATCH_SIZE))
        matrices = map(self.preprocessor.transform, batches)
        return np.concatenate([to_numpy(self.backbone(matrix)) for matrix in matrices])


def fit_backbone(
    schema: Schema,
    frame: pd.DataFrame,
    y: np.ndarray,
    class_count: int | None,
    group_ids: np.ndarray,
    weights: np.ndarray,
    config: EnsembleConfig,
    rng: np.random.Generator,
    sensitive: SensitiveGroups | None = None,
) -> FittedBackbone:
    """Fit the preprocessor and the backbone.

    Args:
        schema: The column types of `frame`.
        frame: The training rows.
        y: Class indices, or a regression's target.
        class_count: None for a regression.
        group_ids: Rows with equal ids are dependent, and are assigned to the same fold.
        weights: The sample weights.
        config: The ensemble's hyperparameters.
        rng: Draws the folds and seeds the training.
        sensitive: A sensitive attribute, which a second ensemble is trained to predict.
    """
    preprocessor = TabularPreprocessor.fit(schema, frame)
    features = preprocessor.build_basis_table()
    if not len(features):
        raise ValueError(
            f"No value occurs twice in any column, so there is nothing to learn:\n{schema}"
        )
    is_non_negative = not class_count and bool(np.min(y) >= 0)
    moments = (0.0, 1.0) if class_count else (float(np.mean(y)), float(np.std(y)) or 1.0)
    y = y if class_count else (y - moments[0]) / moments[1]
    unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
    if len(unique_ids) < FOLD_COUNT:
        group_indices = np.arange(len(y))
    strata = y if class_count else splitters.bin_target(y)
    folds = splitters.assign_folds(group_indices, strata, FOLD_COUNT, rng)
    table = FoldedTable(preprocessor(frame), features, folds, weights.astype("float32"))

    target = fit_ensemble(table, y, class_count or 1, config, rng)
    fits = [target]
    if sensitive is not None:
        config = dataclasses.replace(config, regularization=1.0, max_rounds=MAX_GROUP_ROUNDS)
        fits.append(fit_ensemble(table, sensitive.indices, sensitive.group_count, config, rng))
    group_ensemble = None if sensitive is None else fits[1].ensemble
    trend = None
    # A fairness certificate covers the training range, and a trend could reveal the attribute.
    if not class_count and sensitive is None:
        trend = _fit_trend(table, y, target)
        preprocessor = remove_clipping(preprocessor)
    backbone = TableBackbone(
        target.ensemble,
        group_ensemble,
        reads_folds=sensitive is not None,
        trend=trend,
        is_non_negative=is_non_negative,
    )
    scores = [ops.convert_to_tensor(fit.scores, "float32") for fit in fits]
    stddev = float(np.std(to_numpy(backbone.combine_scores(scores[0]))))
    backbone.scale.assign(max(stddev, MIN_SCORE_SCALE))
    outputs = to_numpy(backbone.combine_scores(*scores))
    return FittedBackbone(
        preprocessor, backbone, outputs, target.scores, y, moments, target.hyperparameters, folds
    )


def _fit_trend(table: FoldedTable, y: np.ndarray, fitted: FittedEnsemble) -> LinearTrend:
    """Solve the ensemble's ridge regression, whose slopes early stopping leaves too small."""
    layout = fitted.ensemble.expansion.layout.numpy()
    layout = layout[:, layout[5] > 0]
    rows = np.flatnonzero(table.weights)
    rows = rows[:: len(rows) * layout.shape[1] // MAX_TREND_VALUES + 1]
    ridge = Ridge(fitted.hyperparameters["ridge"], solver="lsqr")
    ridge.fit(expand_features(layout, table.matrix[rows]), y[rows], table.weights[rows])
    trend = LinearTrend(table.matrix.shape[1])
    features = table.features[table.features[:, 1] != RAMP]
    trend.set_trend(table.matrix, features, ridge.coef_[:, None])
    return trend
