"""Data and a small model for the tests of hiding an attribute."""

import keras
import numpy as np
from helpers import CROSS_ENTROPY

import mine_ib


def make_people(count, seed=0, fractions=(0.7, 0.3)):
    """The label depends on merit. The columns are merit plus the group, and the group."""
    rng = np.random.default_rng(seed)
    s, merit = rng.choice(len(fractions), count, p=fractions), rng.standard_normal(count)
    return np.column_stack([merit + s, s]).astype("float32"), (merit + 0.7 * s > 0.3).astype(int), s


def make_fair_model(steps=1500, compile_options=None, **options):
    encoder = mine_ib.GaussianEncoder(keras.layers.Dense(16, "relu"), 2)
    model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(2), 0.01, "vib", **options)
    decay = keras.optimizers.schedules.CosineDecay(0.02, steps)
    model.compile(keras.optimizers.Adam(decay), CROSS_ENTROPY, **compile_options or {})
    return model
