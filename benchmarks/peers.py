"""Serves the Beyond Normal tasks and other libraries' estimates from a separate environment.

`benchmarks.estimation` starts it. Each JSON request on standard input gets one JSON response line.
"""

import contextlib
import json
import sys
import time
from typing import Any

import bmi
import numpy as np


def estimate_with_peer(peer: str, x: np.ndarray, y: np.ndarray) -> float:
    if peer == "bmi CCA":
        return bmi.estimators.CCAMutualInformationEstimator().estimate(x, y)
    if peer == "bmi KSG":
        return bmi.estimators.KSGEnsembleFirstEstimator(neighborhoods=(10,)).estimate(x, y)
    import torch
    import torch_mist

    torch.manual_seed(0)
    standardized = tuple(
        ((values - values.mean(0)) / values.std(0)).astype("float32") for values in (x, y)
    )
    options = {"estimator": "mine"} if peer == "torch-mist MINE" else {}
    return torch_mist.estimate_mi(data=standardized, verbose=False, **options)[0]


def handle_request(
    file: str | None = None, task: str | None = None, rows: int = 0, seed: int = 0, peer: str = ""
) -> Any:
    if file is None:
        return list(bmi.benchmark.BENCHMARK_TASKS)
    if task is not None:
        benchmark = bmi.benchmark.BENCHMARK_TASKS[task]
        x, y = benchmark.sample(rows, seed=seed)
        np.savez(file, x=np.asarray(x), y=np.asarray(y))
        return float(benchmark.mutual_information)
    with np.load(file) as arrays:
        x = arrays["x"]
        y = arrays["y"]
    started = time.perf_counter()
    return {"nats": float(estimate_with_peer(peer, x, y)), "seconds": time.perf_counter() - started}


if __name__ == "__main__":
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            result = handle_request(**json.loads(line))
        print(json.dumps(result), flush=True)
