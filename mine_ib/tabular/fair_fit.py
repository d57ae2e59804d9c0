"""The steps of a table estimator's `fit` that are specific to a sensitive attribute."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from mine_ib.data import batching, dependence
from mine_ib.data.columns import CATEGORY, TIME
from mine_ib.data.schema import Schema
from mine_ib.fairness import sample_checks
from mine_ib.fairness.controller import ControllerConfig
from mine_ib.fairness.groups import GroupSchema, encode_groups
from mine_ib.fairness.splits import (
    FairnessSplits,
    GroupedData,
    check_certification_size,
    compute_certification_fraction,
    pack_labels,
)
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.models.mlp import ModelConfig
from mine_ib.tabular.backbone_fit import FittedBackbone
from mine_ib.tabular.certified_preprocessor import hash_table_rows
from mine_ib.tabular.head import STEPS_PER_EPOCH
from mine_ib.tabular.head_penalties import StratifiedLeakage
from mine_ib.tabular.head_trainer import HeadTrainer, History, is_supported

BATCH_SIZE = 1024
"""The fairness penalty resolves a small distance between groups only in a large batch."""

MAX_COLUMN_SHIFT = 0.1
"""The Kolmogorov-Smirnov statistic, in excess of its sampling error, that indicates a shift."""


class SensitiveTable(NamedTuple):
    """A table with the `y`, `sensitive_features` and `groups` arguments that belong to it."""

    frame: pd.DataFrame
    y: Any
    sensitive_features: Any
    groups: Any

    def to_grouped_data(
        self, schema: Schema, given_label: bool, group_schema: GroupSchema | None = None
    ) -> GroupedData:
        """Encode the attribute and detect dependent rows.

        Args:
            schema: The column types of `frame`.
            given_label: Whether the groups are stratified by `y`.
            group_schema: The training set's groups. By default they are inferred.
        """
        labels = self.y if given_label else None
        sensitive = encode_groups(self.sensitive_features, labels, group_schema)
        sensitive.check_row_count(len(self.frame))
        matrix = schema.to_matrix(self.frame)
        relations = dependence.find_sample_groups([matrix], self.groups, labels=self.y)
        if self.groups is None:
            fingerprints = batching.hash_rows(matrix)
            # Categories such as job titles cluster by group in independent samples too.
            columns = schema.feature_columns
            is_numeric = np.repeat(
                [c.kind != CATEGORY for c in columns], [c.width for c in columns]
            )
            sketch = dependence.sketch_matrix(matrix[:, is_numeric])
            sample_checks.check_independent(sketch, fingerprints, sensitive, relations.ids)
        return GroupedData(self.frame, sensitive, relations)


def check_same_distribution(schema: Schema, training: pd.DataFrame, holdout: pd.DataFrame) -> None:
    """Raise if a numeric column differs, as when a `Pipeline` transformed only `training`."""
    log_term = math.log(2 / sample_checks.FALSE_ALARM_RATE)
    limit = MAX_COLUMN_SHIFT + math.sqrt(log_term * (1 / len(training) + 1 / len(holdout)) / 2)
    for (column, first), (_, second) in zip(
        schema.parse_columns(training), schema.parse_columns(holdout), strict=True
    ):
        if column.kind in (CATEGORY, TIME):
            continue
        first, second = (np.nan_to_num(v, nan=-np.inf).ravel() for v in (first, second))
        if stats.ks_2samp(first, second, method="asymp").statistic > limit:
            raise ValueError(
                f"Column {column.name!r} has another distribution in `certify_on` than in X. A "
                "Pipeline does not transform `certify_on`: pass the rows as `X_val`, with "
                "`sensitive_features_val`. Do the same to certify on another population."
            )


def split_table(
    schema: Schema, data: GroupedData, certification: GroupedData | None, max_gap: float | None
) -> tuple[np.ndarray, GroupedData]:
    """Return the training mask of `data` and the certification set, after validating the latter.

    If `certification` is None, it is held out from `data`, at a size that can certify `max_gap`.
    """
    if certification is None:
        is_training = ~data.select_holdout(compute_certification_fraction(data, max_gap))
        certification = data.take(~is_training)
    else:
        is_training = np.ones(data.row_count, bool)
        sample_checks.check_disjoint(
            hash_table_rows(schema, certification.x),
            hash_table_rows(schema, data.x),
            "training",
        )
    check_certification_size(certification, max_gap)
    return is_training, certification


def fit_head(
    model: InformationBottleneck,
    config: ModelConfig,
    fitted: FittedBackbone,
    training: GroupedData,
    certification: GroupedData,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> History:
    """Train and certify the head on the backbone's outputs, and return its history.

    The training rows have out-of-fold scores, so they serve as the controller's validation set too.
    """
    features = fitted.transform(training.x)
    labels = pack_labels(fitted.y, training.sensitive)
    splits = FairnessSplits(
        training=(features, labels),
        training_groups=training.sensitive,
        validation=training._replace(x=features),
        certification=certification._replace(x=fitted.transform(certification.x)),
    )
    if is_supported(config, model.target_rate):
        trainer = HeadTrainer(model, config, fitted._replace(features=features), weights, rng)
        return _train_and_certify(trainer, splits)
    # Rows are repeated to fill an epoch, so that every table uses the same compiled step.
    row_count = max(len(features), BATCH_SIZE * STEPS_PER_EPOCH)
    index = np.resize(rng.permutation(len(features)), row_count)
    return model.fit_with_splits(
        splits,
        x=features[index],
        y={name: values[index] for name, values in labels.items()},
        sample_weight=weights[index] / weights.mean(),
        batch_size=BATCH_SIZE,
        epochs=config.epochs,
        steps_per_epoch=STEPS_PER_EPOCH,
        verbose=0,
    ).history


def _train_and_certify(trainer: HeadTrainer, splits: FairnessSplits) -> History:
    """As `fit_with_splits`, with the same controller and certificate, but with NumPy steps."""
    model = trainer.model
    constraint = model.hiding
    assert constraint is not None
    controllers = constraint.begin_fit(splits)
    trainer.leakage = StratifiedLeakage(constraint.penalty, splits.training_groups, BATCH_SIZE)
    trainer.hide_weight = float(constraint.weight.numpy())
    for controller in controllers:
        controller.set_model(model)
        controller.on_epoch_begin(0)

    def update_weight(logs: dict[str, float]) -> None:
        for controller in controllers:
            if trainer.optimizer.step_count % ControllerConfig.update_interval == 0:
                trainer.assign_weights()
                controller.on_epoch_end(0)
                trainer.hide_weight = float(constraint.weight.numpy())
            logs["hide_weight"] = trainer.hide_weight

    history = trainer.train_epochs(model.beta, trainer.config.epochs, BATCH_SIZE, update_weight)
    constraint.end_fit(splits)
    return history
