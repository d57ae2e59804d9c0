"""Small models and data. Most tests train without XLA, which avoids its compilation time."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from keras import ops

import mine_ib
from mine_ib.training import gradients

ROOT = Path(__file__).parent.parent
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
NO_XLA = (
    {"jit_compile": False, "steps_per_execution": 1}
    if keras.backend.backend() == "tensorflow"
    else {}
)
# A GPU rounds a product's factors to ten bits (TF32) at some batch sizes and not at others.
TOLERANCE = 1e-5 if keras.distribution.list_devices()[0].startswith("cpu") else 1e-2
to_numpy = ops.convert_to_numpy


def make_blobs(rows=256, classes=4, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(rows) % classes
    centers = 2 * np.random.default_rng(99).standard_normal((classes, 6))
    return (centers[y] + rng.standard_normal((rows, 6))).astype("float32"), y


def make_classifier(beta=0.05, layers=(), classes=4, optimizer=None, xla=False, **options):
    backbone = keras.Sequential([keras.layers.Dense(16, "relu"), *layers])
    model = mine_ib.InformationBottleneck(
        mine_ib.GaussianEncoder(backbone, 4), keras.layers.Dense(classes), beta, **options
    )
    optimizer = optimizer or keras.optimizers.Adam(0.01)
    model.compile(optimizer, CROSS_ENTROPY, metrics=["accuracy"], **({} if xla else NO_XLA))
    model.set_expected_steps(10**6)  # Enables XLA even for a short fit.
    return model


def build_small_model(beta):
    """For sweeps. VIB traces fastest."""
    schedule = keras.optimizers.schedules.CosineDecay(0.02, 64)
    return make_classifier(beta, optimizer=keras.optimizers.Adam(schedule), penalty="vib")


def make_linear_channel(latent_dim, stddev, gain=1.0):
    """Z = gain·X + noise."""
    encoder = mine_ib.GaussianEncoder(None, latent_dim, stddev=stddev)
    encoder.build((None, latent_dim))
    encoder.mean_head.set_weights([gain * np.eye(latent_dim), np.zeros(latent_dim)])
    return encoder


def compute_gradient(function, *values):
    """The gradient of a scalar function of arrays, on any backend."""
    layer = keras.layers.Layer()
    variables = [layer.add_weight(shape=np.shape(value), initializer="zeros") for value in values]
    for variable, value in zip(variables, values, strict=True):
        variable.assign(np.asarray(value, "float32"))
    return compute_variable_gradients(
        lambda: function(*(v * 1.0 for v in variables)), variables, layer
    )


def compute_variable_gradients(function, variables, layer):
    _, results = gradients.compute_gradients(lambda: {"": function()}, {"": variables}, layer)
    return [to_numpy(g) for g in results[""]]


def get_state(model):
    return [v.numpy().copy() for v in (*model.variables, *model.optimizer.variables)]


def assert_same_state(first, second, **tolerance):
    for a, b in zip(get_state(first), get_state(second), strict=True):
        np.testing.assert_allclose(a, b, **{"rtol": 0, **tolerance})


def make_child_environment():
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), str(ROOT / "tests/sweeps")]),
    }


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=make_child_environment())
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
