"""Times a step with `FactorizedBottleneck` against the same network without its penalty."""

import functools
import time

import keras
import numpy as np
from keras import layers

import mine_ib
from benchmarks.timing import compare_timers
from experiments import common

LATENT_DIMS = (8, 6)
STEPS = 30


def build_model(variant: str) -> keras.Model:
    """Return a model with a backbone of 1.05 million weights.

    "factorized" has all penalties, "bottlenecks" only those on the rates, and "encoders" none.
    """
    inputs = keras.Input((784,))
    features = layers.Dense(704, "relu")(layers.Dense(704, "relu")(inputs))
    heads = [mine_ib.GaussianEncoder(None, latent_dim) for latent_dim in LATENT_DIMS]
    if variant != "encoders":
        heads = [mine_ib.Bottleneck(encoder) for encoder in heads]
    if variant == "factorized":
        codes = mine_ib.FactorizedBottleneck(heads)(features)
    else:
        codes = [head(features) for head in heads]
    model = keras.Model(inputs, layers.Dense(10)(layers.Concatenate()(codes)))
    model.compile("adam", common.LOSS, jit_compile=True)
    return model


def compare_step_times(batch_size: int = 256, rounds: int = 5) -> dict[str, float]:
    """Return each variant's median CPU milliseconds per step, and the ratios of the penalised."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch_size, 784), np.float32)
    y = rng.integers(10, size=batch_size)

    def time_step(model: keras.Model) -> float:
        start_time = time.process_time()
        for _ in range(STEPS):
            model.train_on_batch(x, y)
        return 1000 * (time.process_time() - start_time) / STEPS

    variants = ("factorized", "bottlenecks", "encoders")
    timers = {name: functools.partial(time_step, build_model(name)) for name in variants}
    times = compare_timers(timers, rounds)
    ratios = {f"ratio to {name}": times["factorized"] / times[name] for name in variants[1:]}
    return {name: times[name] for name in variants} | ratios


if __name__ == "__main__":
    print(compare_step_times())
