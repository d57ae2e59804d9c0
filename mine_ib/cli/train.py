"""`mine-ib train`, which fits an estimator to a table, or an MLP bottleneck to arrays."""

import argparse
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mine_ib.cli import arrays, codec_files, options, outputs, report, run_directory
from mine_ib.cli.array_predictor import ArrayPredictor
from mine_ib.data.training_table import HOLDOUT_FRACTION, TrainingTable
from mine_ib.datasets import Dataset
from mine_ib.fairness.release import check_gap
from mine_ib.models.bottleneck_model import INFERENCE_BATCH_SIZE
from mine_ib.saving import atomic_io
from mine_ib.sweeps import hashing
from mine_ib.tabular.base_estimator import TableEstimator
from mine_ib.tabular.fair_fit import SensitiveTable
from mine_ib.utils.checks import check_count

_STORED_OPTIONS = ("seed", *options.TRAINING, *options.MODEL)


def run_train(arguments: argparse.Namespace) -> None:
    check_count("seed", arguments.seed, 0)
    if not options.is_table(arguments):
        data = arrays.load_dataset(arguments)
        with run_directory.lock_run_directory(arguments) as directory:
            _train_on_arrays(arguments, data, directory)
        return
    table = options.read_table(arguments.data, arguments)
    with run_directory.lock_run_directory(arguments) as directory:
        estimator = _train_on_table(arguments, table, directory)
    if estimator.certificate_:  # A run that missed --max-gap is saved before the error is raised.
        check_gap(estimator.certificate_.gap_upper, estimator.effective_max_gap, None)


def _train_on_table(
    arguments: argparse.Namespace, table: TrainingTable, directory: Path
) -> TableEstimator:
    """Fit, evaluate and save an estimator, and return it. The test set also certifies --hide."""
    if not arguments.hide and (arguments.max_gap, arguments.hide_weight) != (None, None):
        raise ValueError("--max-gap and --hide-weight require the sensitive column in --hide.")
    estimator = options.make_estimator(arguments, table, arguments.seed)
    fraction = HOLDOUT_FRACTION
    if table.sensitive_features is not None and arguments.test is None:
        sensitive = SensitiveTable(table.frame, table.y, table.sensitive_features, table.groups)
        fraction = max(fraction, estimator.compute_certification_fraction(table.schema, sensitive))
    train, test = options.load_splits(arguments, table, fraction)
    settings = {
        **options.select_options(arguments, *_STORED_OPTIONS, *options.FAIRNESS),
        "train_data": _describe_table(train),
        "classes": train.classes,
        **train.roles,
        "schema": train.schema.to_list(),
    }
    run_directory.check_settings(directory, settings, arguments.overwrite)

    fit_options = {"groups": train.groups, "schema": train.schema}
    if train.sensitive_features is not None:
        fit_options |= {
            "sensitive_features": train.sensitive_features,
            "X_val": test.frame,
            "y_val": test.labels,
            "sensitive_features_val": test.sensitive_features,
            "groups_val": test.groups,
        }
    estimator.fit(train.frame, train.labels, **fit_options)
    information = estimator.information(
        test.frame, test.labels, groups=test.groups, seed=arguments.seed
    )
    result = report.evaluate_predictor(estimator, test.frame, test.y, train.y, train.classes)
    result |= {"beta": estimator.beta_, "choices": estimator.choices_}
    if estimator.certificate_:
        result["leakage"] = estimator.certificate_.to_dict()
    history = pd.DataFrame(estimator.history_)
    history.insert(0, "epoch", history.index + 1)
    with run_directory.open_run(directory, settings, arguments.overwrite):
        run_directory.save_checkpoint(directory, estimator.model_, history)
        matrix = estimator.inputs_.transform(codec_files.sample_rows(train.frame))
        codec_files.write_run_codec(directory, estimator.model_, matrix)
        report.write_report(directory, history, information, result)
    if estimator.certificate_:
        print(outputs.format_message(estimator.certificate_))
    return estimator


def _describe_table(table: TrainingTable) -> dict[str, Any]:
    """The row count, and a checksum that does not depend on the row order."""
    columns = [table.y, *(values for _, values in table.schema.parse_columns(table.frame))]
    hashes = pd.util.hash_pandas_object(pd.DataFrame(np.column_stack(columns)), index=False)
    return {"rows": len(hashes), "checksum": f"{hashes.to_numpy().sum():016x}"}


def _train_on_arrays(arguments: argparse.Namespace, data: Dataset, directory: Path) -> None:
    """Train and evaluate a model, resuming from the checkpoint in `directory` if there is one."""
    settings_file = directory / run_directory.SETTINGS
    is_resumed = settings_file.is_file() and not arguments.overwrite
    stored_epochs = atomic_io.read_json(settings_file)["epochs"] if is_resumed else None
    config = arrays.make_model_config(arguments, data, stored_epochs)
    keras.utils.set_random_seed(arguments.seed)
    model = config(arguments.beta, arguments.target_rate)
    settings = {
        **options.select_options(arguments, *_STORED_OPTIONS),
        "epochs": config.epochs,
        "train_data": hashing.describe_data(data.train, arguments.batch_size),
        "classes": data.classes,
    }
    with run_directory.open_run(directory, settings, arguments.overwrite):
        initial_epoch = 0
        if (directory / run_directory.MODEL).exists():
            model = atomic_io.load_model(directory / run_directory.MODEL)
            initial_epoch = model.step_count // config.steps_per_epoch
        checkpoint = run_directory.CheckpointCallback(directory, initial_epoch)
        bar = tqdm(
            total=config.epochs, initial=initial_epoch, unit="epoch", disable=arguments.quiet
        )

        def update_progress(epoch: int, logs: dict[str, float]) -> None:
            postfix = {k: v for k, v in logs.items() if k.startswith(("val_task", "val_mi"))}
            bar.set_postfix(postfix, refresh=False)
            bar.update()

        with bar:
            model.fit(
                *data.train,
                batch_size=arguments.batch_size,
                epochs=config.epochs,
                initial_epoch=initial_epoch,
                validation_data=data.validation or data.held_out,
                validation_batch_size=INFERENCE_BATCH_SIZE,
                callbacks=[
                    checkpoint,
                    keras.callbacks.LambdaCallback(on_epoch_end=update_progress),
                ],
                verbose=0,
            )
        x, y = data.held_out
        information = model.information(x, y, groups=data.held_out_groups, seed=arguments.seed)
        predictor = ArrayPredictor(model, data.classes)
        result = report.evaluate_predictor(predictor, x, y, data.train[1], data.classes)
        history = pd.DataFrame(checkpoint.rows)
        codec_files.write_run_codec(directory, model, data.train[0])
        report.write_report(directory, history, information, result | {"beta": model.beta})
    # Without a validation set, `val_task_loss` comes from the test set and must select nothing.
    can_advise = data.validation is not None and arguments.target_rate is None
    if can_advise and (warning := report.describe_overfitting(history)):
        print(warning)
