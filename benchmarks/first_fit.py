"""Times the first fit of a process, with compilation, and the default `mine-ib train`."""

import os
import statistics
import subprocess
import sys
import tempfile

import keras

import mine_ib
from benchmarks import fitting
from benchmarks.timing import time_call
from experiments import common

TRAIN_ROWS = 2000
VALIDATION_ROWS = 400
COLUMN_COUNT = 64


def time_fit(name: str) -> float:
    """Time one epoch with validation under XLA, of "ours" or of the "plain" Keras network."""
    mine_ib.enable_compile_cache()
    x, y = fitting.make_data(TRAIN_ROWS + VALIDATION_ROWS)
    x = x[:, :COLUMN_COUNT].copy()
    hidden = keras.Sequential([keras.layers.Dense(256, "relu") for _ in range(2)])
    if name == "plain":
        model = keras.Sequential([hidden, keras.layers.Dense(32), keras.layers.Dense(10)])
    else:
        encoder = mine_ib.GaussianEncoder(hidden, 32)
        model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(10))
    model.compile("adam", common.LOSS, metrics=["accuracy"], jit_compile=True)
    train = (x[:TRAIN_ROWS], y[:TRAIN_ROWS])
    validation = (x[TRAIN_ROWS:], y[TRAIN_ROWS:])
    return time_call(lambda: model.fit(*train, 100, verbose=0, validation_data=validation))


def time_process(name: str, cache_directory: str) -> float:
    """Run `time_fit`, or the whole "command", in a new process."""
    environment = os.environ | {"XDG_CACHE_HOME": cache_directory}

    def run_python(*arguments: str) -> bytes:
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=common.ROOT, env=environment)

    if name == "command":
        options = ["--quiet", "--overwrite", f"--out={cache_directory}/run"]
        return time_call(lambda: run_python("mine_ib_cli.py", "train", *options))
    return float(run_python("-c", f"import benchmarks.first_fit as f; print(f.time_fit({name!r}))"))


def compare_with_baseline(rounds: int = 2) -> dict[str, float]:
    """Return the mean seconds of each variant, with an empty and then with a warm cache."""
    times: dict[str, list[float]] = {}
    for name in ["ours", "plain"] * rounds + ["command"]:
        with tempfile.TemporaryDirectory() as directory:
            for state in ("empty", "warm"):
                times.setdefault(f"{name}, {state}", []).append(time_process(name, directory))
    return {name: statistics.mean(values) for name, values in times.items()}
