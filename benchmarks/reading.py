"""Time to read and type a wide CSV file, beside `pandas.read_csv`.

python -m benchmarks.reading
"""

import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from mine_ib.data.training_table import read_training_table

ROW_COUNT, COLUMN_COUNT = 72, 7000


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, timer=time.process_time, repeat=3, number=1))


def main() -> None:
    values = np.random.default_rng(0).normal(0, 500, (ROW_COUNT, COLUMN_COUNT))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "wide.csv")
        for name, matrix in (("integers", values.astype(int)), ("decimals", values.round(4))):
            frame = pd.DataFrame(matrix).add_prefix("gene").assign(label=["a", "b"] * 36)
            frame.to_csv(path, index=False)
            baseline = measure_cpu_seconds(lambda: pd.read_csv(path))
            seconds = measure_cpu_seconds(lambda: read_training_table(path, "label"))
            print(f"{name}: {seconds:.2f} s, pandas {baseline:.2f} s, {seconds / baseline:.1f}x")


if __name__ == "__main__":
    main()
