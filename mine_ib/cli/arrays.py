"""The data and the model config with which the commands train on arrays and images."""

import argparse
import dataclasses

import keras

from mine_ib import datasets
from mine_ib.cli import options, outputs
from mine_ib.data import dependence, training_table
from mine_ib.models.mlp import MIN_EPOCHS, ModelConfig

DEFAULTS = {"hidden": [256, 256], "latent_dim": 32, "learning_rate": 1e-3, "batch_size": 100}
"""The parser leaves these options None, since their defaults differ for tables."""

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_SAMPLES = 3000
"""The validation set's size limit. More samples would not change the selected epoch count or β."""

SEARCH_BETA = 0.003
"""The β of the search for the epoch count, without --beta. A low β overfits earliest."""

SEARCH_PATIENCE = 20
"""The search's early-stopping patience. A small data set's validation loss is noisy."""


def load_dataset(arguments: argparse.Namespace) -> datasets.Dataset:
    """Load the data, and set the options that are None in `arguments` to `DEFAULTS`."""
    for name, default in DEFAULTS.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    settings = options.select_options(arguments, "task", "data_dir", "groups")
    data = datasets.load(arguments.data, **settings)
    outputs.print_notes(data.notes)
    return data


def ensure_validation_set(data: datasets.Dataset) -> datasets.Dataset:
    """Split a validation set from the training set, unless `data` has one."""
    if data.validation is not None:
        return data
    x, y = data.train
    groups = dependence.find_sample_groups([x.reshape(len(x), -1)], labels=y)
    fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_SAMPLES / len(x))
    mask = training_table.select_holdout_rows(groups, y, data.classes, None, fraction)
    return dataclasses.replace(data, train=(x[~mask], y[~mask]), validation=(x[mask], y[mask]))


def make_model_config(
    arguments: argparse.Namespace, data: datasets.Dataset, stored_epochs: int | None = None
) -> ModelConfig:
    """The config for `data`, with --epochs, else `stored_epochs`, else a default epoch count.

    The default for a small data set is high enough to overfit, so a preliminary fit with early
    stopping lowers it. A target rate keeps the default, since its controller converges slowly.
    """
    settings = options.select_options(arguments, "batch_size", *options.MODEL)
    epochs = stored_epochs if arguments.epochs is None else arguments.epochs
    config = ModelConfig.from_data(data, epochs=epochs, **settings)
    has_target = any(options.select_options(arguments, "target_rate", "target_rates").values())
    if epochs is not None or config.epochs == MIN_EPOCHS or has_target:
        return config
    data = ensure_validation_set(data)
    keras.utils.set_random_seed(0)
    settings |= {"penalty": "vib", "critic": None, "encoder": "gaussian"}  # These compile fastest.
    search_config = ModelConfig.from_data(data, epochs=config.epochs, **settings)
    model = search_config(getattr(arguments, "beta", None) or SEARCH_BETA)
    stopping = keras.callbacks.EarlyStopping("val_task_loss", patience=SEARCH_PATIENCE, mode="min")

    # Cosine decay halves the mean learning rate, so the final fit gets twice the best epoch count.
    # A best epoch beyond half of the default therefore ends the search.
    def stop_if_default_is_best(epoch: int, logs: dict[str, float]) -> None:
        model.stop_training |= 2 * (stopping.best_epoch + 1) >= config.epochs

    model.fit(
        *data.train,
        arguments.batch_size,
        min(config.epochs // 2 + SEARCH_PATIENCE, config.epochs),
        verbose=0,
        validation_data=data.validation,
        validation_batch_size=MAX_VALIDATION_SAMPLES,
        callbacks=[stopping, keras.callbacks.LambdaCallback(on_epoch_end=stop_if_default_is_best)],
    )
    return dataclasses.replace(config, epochs=min(2 * (stopping.best_epoch + 1), config.epochs))
