"""Times the first call of each table interface in a new process, beside gradient boosting."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import ensemble

import mine_ib
from benchmarks import real_tables
from benchmarks.timing import get_peak_memory_mb, time_call
from experiments import common

DEFAULT_CASES = (
    "classifier:patients",
    "classifier:20 columns",
    "regressor:20 columns",
    "classifier:adult",
    "max_gap:patients, 5000 rows",
    "selector:patients",
    "feature_information:patients",
    "classifier:10000 columns",
    "feature_information:10000 columns",
    "classifier:1000 classes",
    "feature_information:1000 classes",
)
GROWTH_CASES = (
    "classifier:1000 columns",
    "feature_information:1000 columns",
    "selector:1000 columns",
    "selector:10000 columns",
    "classifier:100 classes",
    "feature_information:100 classes",
)
"""With the default cases, these give the growth from a tenth of the columns or classes."""

MAX_BOOSTING_SIZE = 100
"""Boosting is not timed on more columns or classes than this, on which it can take minutes."""


def make_table(name: str, data_directory: Path, is_regression: bool) -> tuple[Any, Any]:
    """Return the inputs and the targets of a table that a case names."""
    rng = np.random.default_rng(0)
    if name == "adult":
        x = real_tables.load_adult(data_directory)[0]
        return x, x.pop("income")
    if name.startswith("patients"):
        x = mine_ib.synthetic.patients(5000 if "5000" in name else 2000)
        return x, x.pop("ill")
    count, unit = int(name.split()[0]), name.split()[1]
    if unit == "classes":
        y = np.arange(5000) % count
        return rng.standard_normal((count, 20))[y] + 0.6 * rng.standard_normal((len(y), 20)), y
    x = rng.standard_normal((2000 if count <= MAX_BOOSTING_SIZE else 1000, count))
    target = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] + x[:, 4]
    return x, target if is_regression else target > 0


def time_first_call(interface: str, table: str, data_directory: str) -> dict[str, float]:
    """Time `interface` on `table`, and then boosting. Call it in a new process."""
    is_regression = interface == "regressor"
    x, y = make_table(table, Path(data_directory), is_regression)
    classifier, regressor = mine_ib.BottleneckClassifier, mine_ib.BottleneckRegressor
    selector, feature_information = mine_ib.BottleneckSelector, mine_ib.feature_information
    calls: dict[str, Callable[[], Any]] = {
        "classifier": lambda: classifier(random_state=0).fit(x, y),
        "regressor": lambda: regressor(random_state=0).fit(x, y),
        "max_gap": lambda: classifier(random_state=0).fit(x, y, sensitive_features=x.sex),
        "selector": lambda: selector(random_state=0).fit(x, y),
        "feature_information": lambda: feature_information(x, y),
    }
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    model = calls[interface]()
    result = {
        "rows": len(y),
        "seconds": time.perf_counter() - start_time,
        "cpu_seconds": time.process_time() - start_cpu_time,
        "peak_mb": get_peak_memory_mb(),
    }
    if not hasattr(model, "predict"):
        return result
    result["predict_seconds"] = time_call(lambda: model.predict(x))
    if max(x.shape[1], len(getattr(model, "classes_", ()))) <= MAX_BOOSTING_SIZE:
        if not isinstance(x, np.ndarray):
            x = real_tables.encode_frames(x.drop(columns=["id", "visit"], errors="ignore"))[0]
        boosting = (
            ensemble.HistGradientBoostingRegressor
            if is_regression
            else ensemble.HistGradientBoostingClassifier
        )
        result["boosting_seconds"] = time_call(lambda: boosting(random_state=0).fit(x, y))
    return result


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("data", type=Path, help="the parent directory of adult")
    parser.add_argument("--cases", nargs="+", default=DEFAULT_CASES, help="interface:table")
    parser.add_argument(
        "--growth", action="store_true", help="also time a tenth of the columns and classes"
    )
    arguments = parser.parse_args()

    def time_in_subprocess(interface: str, table: str) -> dict[str, float]:
        call = f"time_first_call({interface!r}, {table!r}, {str(arguments.data.resolve())!r})"
        code = f"from benchmarks.table_speed import *; print(json.dumps({call}))"
        command = [sys.executable, "-c", code]
        process = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=common.ROOT)
        return json.loads(process.stdout)

    results = common.Results("table_speed", arguments)
    for case in (*arguments.cases, *(GROWTH_CASES if arguments.growth else ())):
        interface, table = case.split(":")
        results.run_experiment(time_in_subprocess, interface=interface, table=table)


if __name__ == "__main__":
    main()
