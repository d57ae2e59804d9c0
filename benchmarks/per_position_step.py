"""Times a training step with per-position codes against the same network's without the penalty."""

import functools
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import mine_ib
from benchmarks.timing import measure_medians
from experiments import common

BATCH_SIZE = 32
SEQUENCE_LENGTH = 32
LATENT_DIM = 16
CLASS_COUNT = 10

BACKBONES = {
    "dense": (1000, 128, (768, 1024)),
    "embedding": (8000, 128, ()),
}
"""The vocabulary size, embedding width and hidden widths of backbones with a million weights.
The second does almost no arithmetic for a token, and so is the worst case for the penalty."""


def build_model(network: str, has_penalty: bool, jit_compile: bool) -> keras.Model:
    """Without the penalty, the model keeps the encoder's heads and its noise."""
    vocabulary_size, width, hidden = BACKBONES[network]
    embedding = layers.Embedding(vocabulary_size, width, mask_zero=True)
    backbone = keras.Sequential([embedding, *(layers.Dense(n, "relu") for n in hidden)])
    encoder = mine_ib.GaussianEncoder(backbone, LATENT_DIM, per_position=True)
    decoder = [layers.GlobalAveragePooling1D(), layers.Dense(CLASS_COUNT)]
    if has_penalty:
        model = mine_ib.InformationBottleneck(encoder, keras.Sequential(decoder), beta=0.01)
    else:
        model = keras.Sequential([encoder, *decoder])
    model.compile("adam", common.LOSS, jit_compile=jit_compile, steps_per_execution=1)
    return model


def time_steps(model: keras.Model, x: np.ndarray, y: np.ndarray) -> float:
    """Return the CPU milliseconds of a step, over an epoch without its first step."""
    timestamps = []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: timestamps.append(read_clock(logs))
    )
    callback.async_safe = False
    model.fit(x, y, batch_size=BATCH_SIZE, verbose=0, callbacks=[callback])
    return 1000 * (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1)


def read_clock(logs: dict[str, Any]) -> float:
    float(logs["loss"])  # Waits for an asynchronous backend to finish the step.
    return time.process_time()


def compare_steps(network: str, steps: int, rounds: int, jit_compile: bool) -> dict[str, float]:
    rng = np.random.default_rng(0)
    count = steps * BATCH_SIZE
    x = rng.integers(1, BACKBONES[network][0], (count, SEQUENCE_LENGTH))
    x *= np.arange(SEQUENCE_LENGTH) < rng.integers(8, SEQUENCE_LENGTH + 1, (count, 1))
    y = rng.integers(CLASS_COUNT, size=count)
    timers: dict[str, Callable[[], float]] = {}
    for name, has_penalty in (("penalty_ms", True), ("plain_ms", False)):
        model = build_model(network, has_penalty, jit_compile)
        timers[name] = functools.partial(time_steps, model, x, y)
    times = measure_medians(timers, rounds)
    return times | {"ratio": times["penalty_ms"] / times["plain_ms"]}


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("--networks", choices=BACKBONES, nargs="+", default=list(BACKBONES))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    backend = keras.backend.backend()
    for network in arguments.networks:
        common.Results("speed_per_position", arguments).run_experiment(
            lambda network, **_: compare_steps(
                network, arguments.steps, arguments.rounds, jit_compile=backend != "torch"
            ),
            network=network,
            backend=common.get_versions()["backend"],
        )


if __name__ == "__main__":
    main()
