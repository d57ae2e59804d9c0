"""The inputs of a sweep on a table: one backbone, on whose outputs every point trains a head."""

import dataclasses
from typing import Any

import numpy as np

from mine_ib.data.schema import find_table_groups
from mine_ib.data.training_table import TrainingTable
from mine_ib.tabular import head
from mine_ib.tabular.backbone_fit import FittedBackbone, fit_backbone
from mine_ib.tabular.base_estimator import TableEstimator
from mine_ib.tabular.description import write_description

MIN_EPOCHS = 20
"""Above the head's default, so that the rate converges at every β. `sweep.json` stores it."""


def prepare_sweep(
    estimator: TableEstimator, train: TrainingTable, test: TrainingTable
) -> tuple[dict[str, Any], FittedBackbone]:
    """Fit the first stage of `estimator` on `train`, and transform both tables with it.

    The seed is fixed, so that a repeated call gives the same data and the sweep resumes. The
    validation set is the out-of-fold output for `train`. `estimator` itself stays unfitted.

    Returns:
        Keyword arguments for `sweep`, whose `build` is a `ModelConfig`, and the backbone.
    """
    rng = np.random.default_rng(0)
    class_count = len(train.classes) if train.classes else None
    config = estimator.make_head_config(class_count)
    weights = np.ones(len(train.y))
    group_ids = find_table_groups(train.schema, train.frame, train.y, train.groups).ids
    ensemble_config = estimator.make_ensemble_config()
    fitted = fit_backbone(
        train.schema, train.frame, train.y, class_count, group_ids, weights, ensemble_config, rng
    )
    write_description(fitted, estimator.get_params(), train.classes, has_names=True)
    epochs = max(config.epochs, MIN_EPOCHS)
    features, targets = head.sample_training_data(fitted, weights, rng)
    mean, stddev = fitted.target_moments
    options = {
        "build": dataclasses.replace(config, target_moments=fitted.target_moments, epochs=epochs),
        "train": (features, targets if class_count else mean + stddev * targets),
        "validation": (fitted.features, train.y),
        "test": (fitted.transform(test.frame), test.y),
        "groups": find_table_groups(test.schema, test.frame, test.y, test.groups).ids,
        "batch_size": head.BATCH_SIZE,
    }
    return options, fitted
