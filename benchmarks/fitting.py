"""Times an epoch of `fit` against the same network without a bottleneck, in the same loop."""

import functools
from typing import Any

import keras
import numpy as np
from keras import layers

import mine_ib
from benchmarks.timing import compare_timers, time_epoch
from experiments.common import LOSS
from mine_ib.bottleneck.beta_state import BetaState
from mine_ib.ops.sampling import NoiseSource
from mine_ib.training.trainer import Trainer

DEFAULT_CONFIG = {"source": "arrays", "width": 256, "units": 32, "batch_size": 100, "dropout": 0.0}
CONFIGS = [
    DEFAULT_CONFIG | change
    for change in (
        {},
        *({"batch_size": size} for size in (32, 512, 4096)),
        *({"units": units} for units in (2, 256, 1024)),
        {"width": 1024, "units": 256},
        {"dropout": 0.2},
        *({"source": "tf.data", "batch_size": size} for size in (32, 100, 4096)),
    )
]


LARGE_CONFIG = DEFAULT_CONFIG | {"width": 8192, "units": 256, "batch_size": 1024}
"""A configuration that saturates a GPU."""


class BaselineModel(Trainer):
    """A network without a bottleneck, with the same fused steps, XLA and data adapter."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network = network
        self.noise_source = NoiseSource()
        self._attach_beta_state(BetaState(0.0, None))
        self._compile("adam", {}, loss=LOSS, metrics=["accuracy"])
        self.built = True

    @property
    def step_count(self) -> int:
        return int(self.optimizer.iterations.numpy())

    def call(self, x: Any, training: bool = False) -> Any:
        return self.network(x, training=training)


def make_data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ten overlapping classes in 784 columns."""
    rng = np.random.default_rng(0)
    centers = 0.1 * rng.standard_normal((10, 784), np.float32)
    y = rng.integers(0, 10, rows)
    return centers[y] + rng.standard_normal((rows, 784), np.float32), y


def to_dataset(x: np.ndarray, y: np.ndarray, batch_size: int) -> Any:
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size).prefetch(2)


def build_models(width: int = 256, units: int = 32, dropout: float = 0.0) -> dict[str, keras.Model]:
    def make_hidden_layers() -> list[layers.Layer]:
        pairs = [(layers.Dense(width, "relu"), layers.Dropout(dropout)) for _ in range(2)]
        return [layer for pair in pairs for layer in pair[: 2 if dropout else 1]]

    bottleneck = mine_ib.InformationBottleneck(
        mine_ib.GaussianEncoder(keras.Sequential(make_hidden_layers()), units), layers.Dense(10)
    )
    bottleneck.compile("adam", LOSS, metrics=["accuracy"])
    plain = keras.Sequential(
        [keras.Input((784,)), *make_hidden_layers(), layers.Dense(units), layers.Dense(10)]
    )
    return {"ours": bottleneck, "plain": BaselineModel(plain)}


def build_long_fit_models(*shape: Any) -> dict[str, keras.Model]:
    """Return those models, configured to select the execution settings of a long fit."""
    models_by_name = build_models(*shape)
    for model in models_by_name.values():
        model.set_expected_steps(10**6)
    return models_by_name


def time_epochs(
    source: str, width: int, units: int, batch_size: int, dropout: float
) -> dict[str, float]:
    x, y = make_data(batch_size * (400 if batch_size <= 100 else 40_960 // batch_size))
    options = array_options = {"x": x, "y": y, "batch_size": batch_size}
    if source == "tf.data":
        options = {"x": to_dataset(x, y, batch_size), "shuffle": False}
    models = build_long_fit_models(width, units, dropout)
    timers = {
        name: functools.partial(time_epoch, model, **options) for name, model in models.items()
    }
    if source == "tf.data":
        timers["arrays"] = functools.partial(time_epoch, models["ours"], **array_options)
    is_headline = (source, batch_size, dropout) == ("arrays", 100, 0) and width in (8 * units, 1024)
    if is_headline and keras.backend.backend() == "tensorflow":
        from benchmarks.torch_baseline import TorchBottleneck

        baseline = TorchBottleneck(784, width, units)
        subset = (x[: len(x) // 10], y[: len(x) // 10])
        timers["pytorch"] = lambda: 10 * baseline.time_epoch(*subset, batch_size)
    return compare_timers(timers, 9 if width < 1000 else 5)
