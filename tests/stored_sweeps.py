"""The calls that wrote the unfinished sweeps in `stored/`. A change here prevents resuming."""

import keras
import numpy as np

import mine_ib


def make_data(row_count, start):
    """Return (x, y) from integer arithmetic, so that the checksum is equal on every machine."""
    index = np.arange(start, start + row_count)
    y = index % 3
    x = (index[:, None] ** 2 * [7919, 104_729, 611_953] % 1021) / 1024 + np.eye(3)[y]
    return x.astype("float32"), y.astype("float32")


def build_classifier(beta):
    encoder = mine_ib.GaussianEncoder(keras.Sequential([keras.layers.Dense(8, "relu")]), 2)
    critic = mine_ib.AnchoredCritic(4, hidden=(4,))
    model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(3), beta, critic=critic)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, 160)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def build_regressor(beta):
    encoder = mine_ib.GaussianEncoder(None, 1)
    model = mine_ib.InformationBottleneck(encoder, mine_ib.GaussianDecoder(1), beta, "vib")
    model.compile(keras.optimizers.Adam(0.03), mine_ib.GaussianNLL())
    return model


def build_varied_model(beta):
    """Return a different model for each β, so that `sweep.json` stores one digest per point."""
    if beta == 0.1:
        encoder, penalty = mine_ib.GaussianEncoder(None, 2), "ceb"
    elif beta == 0.05:
        encoder = mine_ib.AdditiveNoiseEncoder(None, 3, output_noise=False)
        penalty = mine_ib.MINEPenalty("separable")
    else:
        encoder, penalty = mine_ib.GaussianEncoder(None, 2), "club"
    model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(3), beta, penalty)
    model.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(True))
    return model


BUILDERS = {
    "classes": build_classifier,
    "regression": build_regressor,
    "varied": build_varied_model,
}


def run_sweep(name, directory):
    build = BUILDERS[name]
    options = {"betas": [0.02, 0.05, 0.1], "epochs": 8, "batch_size": 32, "verbose": False}
    return mine_ib.sweep(
        build, make_data(640, 0), make_data(300, 640), directory=directory, **options
    )
