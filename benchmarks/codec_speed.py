"""Samples per second and peak memory of a codec for a code of 32, behind an identity encoder."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import mine_ib
from experiments import common

LATENT_DIM = 32
SAMPLE_COUNT = 100_000
BATCH_SIZE = 10_000
REPEAT_COUNT = 3
MEMORY_SAMPLE_COUNTS = (30_000, 300_000)

SIGNAL_STDDEVS = 8 * 0.87 ** np.arange(LATENT_DIM)
"""Under unit noise, these give a rate of about 38 bits."""


def iterate_batches(sample_count: int) -> Iterator[tuple[np.ndarray]]:
    rng = np.random.default_rng(sample_count)
    for _ in range(sample_count // BATCH_SIZE):
        yield (rng.normal(0, SIGNAL_STDDEVS, (BATCH_SIZE, LATENT_DIM)).astype("float32"),)


def measure_speed(function: Callable[[Any], Any], argument: Any) -> int:
    """The samples per CPU second of the fastest repetition."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.process_time()
        function(argument)
        durations.append(time.process_time() - start_time)
    return round(SAMPLE_COUNT / min(durations))


def measure_peak_megabytes(codec: mine_ib.Codec, sample_count: int) -> float:
    """The peak of Python's and NumPy's allocations while a file is written and read."""
    tracemalloc.start()
    with tempfile.TemporaryFile() as file:
        codec.write_stream(iterate_batches(sample_count), file)
        file.seek(0)
        assert sum(map(len, codec.read_stream(file))) == sample_count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run_benchmark() -> dict[str, Any]:
    encoder = mine_ib.GaussianEncoder(None, LATENT_DIM, stddev=1.0)
    encoder.build((None, LATENT_DIM))
    encoder.mean_head.set_weights([np.eye(LATENT_DIM), np.zeros(LATENT_DIM)])
    start_time = time.process_time()
    codec = mine_ib.fit_codec(encoder, iterate_batches(50_000))
    fit_seconds = time.process_time() - start_time
    x = np.concatenate([batch for (batch,) in iterate_batches(SAMPLE_COUNT)])
    messages, stream = codec.compress(x), codec.compress_stream(x)
    return {
        "fit_seconds": fit_seconds,
        "bits": 8 * len(stream) / SAMPLE_COUNT,
        "compress_codes": measure_speed(codec.compress_codes, x),
        "compress": measure_speed(codec.compress, x),
        "decompress": measure_speed(codec.decompress, messages),
        "compress_stream": measure_speed(codec.compress_stream, x),
        "decompress_stream": measure_speed(codec.decompress_stream, stream),
        **{f"megabytes_{n}": measure_peak_megabytes(codec, n) for n in MEMORY_SAMPLE_COUNTS},
    }


def main() -> None:
    arguments = common.make_parser(__doc__, data=False, quick=False).parse_args()
    common.Results("codec_speed", arguments).run_experiment(run_benchmark)


if __name__ == "__main__":
    main()
