"""Time and memory of every interface, on the default device of the backend in KERAS_BACKEND."""

import importlib.util
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from benchmarks import first_fit, fitting, gan_step, interfaces
from benchmarks.timing import time_call
from experiments import common

IMPORT_SCRIPT = (
    "import keras, time; t = time.perf_counter(); import mine_ib; print(time.perf_counter() - t)"
)


def measure_startup() -> dict[str, float]:
    """Return the median seconds of `mine-ib --help`, and of importing mine_ib after Keras."""

    def run_python(*arguments: str) -> bytes:
        return subprocess.check_output(
            [sys.executable, *arguments], stderr=subprocess.DEVNULL, cwd=common.ROOT
        )

    help_times = [time_call(lambda: run_python("mine_ib_cli.py", "--help")) for _ in range(3)]
    import_times = [float(run_python("-c", IMPORT_SCRIPT)) for _ in range(3)]
    return {"help": statistics.median(help_times), "import": statistics.median(import_times)}


def main() -> None:
    sources = ["arrays"] + ["tf.data"] * bool(importlib.util.find_spec("tensorflow"))
    parts = ["start", "first fit", "fit", "gan step", *interfaces.INTERFACES]
    parts = [part for part in parts if "tf.data" in sources or "tf.data" not in part]
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("--part", choices=parts, help="default: all, each in a new process")
    parser.add_argument(
        "--run", type=int, default=0, help="the repetition index of the fit timings"
    )
    arguments = parser.parse_args()
    platform = {name: common.get_versions()[name] for name in ("backend", "device")}

    def record_result(file: str, measure: Callable[..., Any], **settings: Any) -> None:
        common.Results(file, arguments).run_experiment(
            lambda **_: measure(**settings), **settings, **platform
        )

    if arguments.part is None:
        for part in parts:
            command = [sys.executable, "-m", "benchmarks.speed", *sys.argv[1:], "--part", part]
            subprocess.run(command, check=True)
    elif arguments.part == "start":
        record_result("speed_start", measure_startup)
    elif arguments.part == "first fit":
        record_result("speed_first", first_fit.compare_with_baseline)
    elif arguments.part == "fit":
        cells = fitting.CONFIGS + [fitting.LARGE_CONFIG] * (
            not platform["device"].startswith("cpu")
        )
        for cell in (cell for cell in cells if cell["source"] in sources):
            record_result(
                "speed_fit",
                lambda run, **cell: fitting.time_epochs(**cell),
                **cell,
                run=arguments.run,
            )
    elif arguments.part == "gan step":
        for networks in gan_step.NETWORKS if platform["backend"].startswith("tensorflow") else ():
            record_result("speed_gan", gan_step.compare_with_baseline, networks=networks)
    else:
        record_result("speed_rows", interfaces.measure_scaling, interface=arguments.part)


if __name__ == "__main__":
    main()
