"""Compare `estimate_mi` with other libraries on Beyond Normal, `benchmarks.tasks` and high MI."""

import argparse
import functools
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import mine_ib
from benchmarks import held_out_tasks, tasks
from experiments import common
from mine_ib import synthetic
from mine_ib.saving import atomic_io

METHODS = {"default": "auto", "method=mine": "mine"}
PEERS = ("torch-mist default", "torch-mist MINE", "bmi CCA", "bmi KSG")


FORMS = ("plain", "cubed", "cubed and rotated")


def sample_high_information(form: str, nats: int, rows: int, seed: int) -> synthetic.Sample:
    sample = synthetic.gaussian(rows, synthetic.correlation_for(nats, 20), 20, seed=seed)
    sample = sample if form == "plain" else synthetic.cubed(sample)
    return synthetic.rotated(sample, seed) if form == "cubed and rotated" else sample


SUITES: dict[str, dict[str, tasks.Task]] = {
    "columns": tasks.TASKS,
    "held_out": held_out_tasks.TASKS,
    "high_information": {
        f"{form} at {nats}": functools.partial(sample_high_information, form, nats)
        for form in FORMS
        for nats in (2, 4, 6, 8, 10)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "peers_python",
        help="the interpreter of an environment with benchmarks/peers-requirements.txt",
    )
    add_argument("--suite", choices=["beyond_normal", *SUITES], default="beyond_normal")
    add_argument("--estimators", nargs="+", choices=[*METHODS, *PEERS], default=[*METHODS, *PEERS])
    add_argument("--rows", nargs="+", type=int, default=[10_000])
    add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add_argument("--every", type=int, default=1, metavar="N", help="run every Nth task")
    add_argument("--out", type=Path, default=common.ROOT / "docs/results")
    arguments = parser.parse_args()
    file = arguments.out / f"{arguments.suite}.json"
    rows = atomic_io.read_json(file)["rows"] if file.exists() else []

    command = [arguments.peers_python, str(Path(__file__).with_name("peers.py"))]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, **pipes) as peers,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        samples = str(Path(temporary_directory, "samples.npz"))

        def send_request(**request: Any) -> Any:
            print(json.dumps(request), file=peers.stdin, flush=True)
            return json.loads(peers.stdout.readline())

        local_tasks = SUITES.get(arguments.suite)
        names = list(local_tasks or send_request())[:: arguments.every]
        for seed, count, task in itertools.product(arguments.seeds, arguments.rows, names):
            key = {"task": task, "rows": count, "seed": seed}
            completed = {
                row["estimator"]
                for row in rows
                if key.items() <= row.items()
                and (row["estimator"] not in METHODS or row.get("source") == common.SOURCE_DIGEST)
            }
            missing = [name for name in arguments.estimators if name not in completed]
            if not missing:
                continue
            if local_tasks is None:
                truth = send_request(file=samples, **key)
            else:
                x, y, truth = local_tasks[task](count, seed)
                np.savez(samples, x=x, y=y)
            for name in missing:
                result = (
                    run_estimate_mi(samples, METHODS[name], seed)
                    if name in METHODS
                    else send_request(file=samples, peer=name)
                )
                numbers = {k: v and round(v, 4) for k, v in {"truth": truth, **result}.items()}
                setting = {**key, "estimator": name}
                rows = [row for row in rows if not setting.items() <= row.items()]
                origin = {"mine_ib": mine_ib.__version__, "source": common.SOURCE_DIGEST}
                rows.append(setting | numbers | origin)
                print(rows[-1], flush=True)
                atomic_io.write_json(file, {"rows": rows, **common.get_versions()})


def run_estimate_mi(samples: str, method: str, seed: int) -> dict[str, Any]:
    with np.load(samples) as arrays:
        x = arrays["x"]
        y = arrays["y"]
    started = time.perf_counter()
    result = mine_ib.estimate_mi(x, y, method=method, seed=seed)
    seconds = time.perf_counter() - started
    low, high = result.to_dict()["interval"]
    return {"nats": result.nats, "low": low, "high": high, "seconds": seconds}


if __name__ == "__main__":
    main()
