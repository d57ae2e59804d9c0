"""Timing helpers. Measurements are interleaved and reduced to medians, to resist machine noise."""

import random
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras


def get_peak_memory_mb() -> float:
    """Return the peak resident memory of this process in MiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def time_call(function: Callable[[], Any]) -> float:
    """Return the wall-clock duration of one call of `function`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_epoch(model: keras.Model, *data: Any, **options: Any) -> float:
    """Return the duration of one epoch of `model.fit`, excluding the setup time of the call."""
    timestamps = []

    def record_timestamp(*_: Any) -> None:
        timestamps.append(time.perf_counter())

    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=record_timestamp, on_epoch_end=record_timestamp
    )
    model.fit(*data, verbose=0, callbacks=[callback], **options)
    return timestamps[1] - timestamps[0]


def measure_medians(timers: dict[Any, Callable[[], float]], rounds: int) -> dict[Any, float]:
    """Call each timer `rounds` times, and return its median.

    Each round has a new random order, so that no timer always follows the same one.
    """
    items = list(timers.items())
    rng = random.Random(0)
    times = [
        {name: timer() for name, timer in rng.sample(items, len(items))} for _ in range(rounds)
    ]
    return {name: statistics.median(row[name] for row in times) for name in timers}


def compare_timers(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Return each timer's first result, which includes compilation, and its later median."""
    first_times = {f"{name}, first": timer() for name, timer in timers.items()}
    return measure_medians(timers, rounds) | first_times
