"""Selection of parsed arguments, and loading of the table that they name."""

import argparse
from pathlib import Path
from typing import Any

from mine_ib import datasets
from mine_ib.cli import outputs
from mine_ib.data.training_table import HOLDOUT_FRACTION, TrainingTable, read_training_table
from mine_ib.tabular.base_estimator import TableEstimator
from mine_ib.tabular.estimators import BottleneckClassifier, BottleneckRegressor

MAX_BATCH_SIZE = 10**6
"""A larger --batch-size raises an error before a batch can exhaust the memory."""

MODEL = ("hidden", "latent_dim", "dropout", "encoder", "penalty", "critic", "learning_rate")
TRAINING = ("beta", "target_rate", "epochs", "batch_size")
FAIRNESS = ("max_gap", "hide_weight", "given_label")
READER = ("decimal", "categorical", "numeric", "names", "encoding", "sheet", "date_order")
TABLE = ("target", "features", "drop_missing", "groups", "hide", *READER)


def select_options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The values of those options in `names` that the command defines."""
    return {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}


def is_table(arguments: argparse.Namespace) -> bool:
    """Whether the data argument names a table. Raises if an option does not apply to the data."""
    if (arguments.batch_size or 0) > MAX_BATCH_SIZE:
        raise ValueError(f"--batch-size is at most {MAX_BATCH_SIZE:,}.")
    table_options = select_options(arguments, *TABLE, "test", *FAIRNESS)
    kind = datasets.validate_source(arguments.data, table_options, arguments.data_dir)
    return kind == datasets.TABLE


def read_table(path: str, arguments: argparse.Namespace, **overrides: Any) -> TrainingTable:
    return read_training_table(Path(path), **select_options(arguments, "task", *TABLE) | overrides)


def get_task(table: TrainingTable) -> str:
    return "classification" if table.classes else "regression"


def load_splits(
    arguments: argparse.Namespace, table: TrainingTable, test_fraction: float = HOLDOUT_FRACTION
) -> tuple[TrainingTable, TrainingTable]:
    """The training and test sets. The latter is --test, or else `test_fraction` of `table`."""
    if arguments.test is None:
        train, test = table.split_holdout(test_fraction)
    else:
        train = table
        test = read_table(arguments.test, arguments, task=get_task(table), reference=table)
    kind = f"{len(train.classes)} classes" if train.classes else "a number"
    summary = f"Predicting {train.roles['target'][0]!r} ({kind}) from {len(train.y):,} rows of:"
    outputs.print_notes([*dict.fromkeys(train.notes + test.notes), summary, train.schema])
    return train, test


def make_estimator(
    arguments: argparse.Namespace, table: TrainingTable, seed: int
) -> TableEstimator:
    options = select_options(arguments, *MODEL, *TRAINING, *FAIRNESS)
    parameters = {name: value for name, value in options.items() if value is not None}
    cls = BottleneckClassifier if table.classes else BottleneckRegressor
    return cls(random_state=seed, **parameters)
