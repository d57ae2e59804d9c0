"""Compare rankings with scikit-learn and transfer entropy with infomeasure, and measure FDR."""

import functools
import itertools
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import signal, stats
from sklearn.feature_selection import mutual_info_regression

import mine_ib
from benchmarks import tasks
from experiments import common

ROWS = 10_000
STEPS = 5000
_GRID = np.linspace(-7, 7, 1401)

SMOOTH = {
    "line": lambda y: y,
    "weak line": lambda y: 0.3 * y,
    "parabola": lambda y: 0.6 * y**2,
    "wave": lambda y: 1.5 * np.sin(2 * y),
}
QUANTIZERS = {
    "ratings": lambda v: np.clip(np.round(v), -2, 2),
    "zeros": lambda v: np.maximum(v, 0.5),
    "counts": lambda v: np.floor(np.exp(np.minimum(v, 3))),
}


SLOPES = {"ties, zeros and counts": 1.0, "the same, weakly linked": 0.3}


def compute_joint_table(function: Any, quantize: Any = None) -> tuple[np.ndarray, list[np.ndarray]]:
    """The joint table of quantize(Y) and quantize(function(Y) + noise), and its bin edges."""
    values = np.linspace(-8, 36, 4401) if quantize is None else 1.4 * _GRID
    joint = stats.norm.pdf(_GRID)[:, None] * stats.norm.pdf(values, function(_GRID)[:, None])
    bin_edges = []
    for grid in (_GRID, values):
        first = np.flatnonzero(np.r_[True, np.diff(quantize(grid) if quantize else grid) != 0])
        joint = np.add.reduceat(joint, first).T
        bin_edges.append(grid[first] - (grid[1] - grid[0]) / 2)
    return joint / joint.sum(), bin_edges


def estimate_with_oracle(
    joint: np.ndarray, bin_edges: list[np.ndarray], y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """The sample mean of the true log density ratio, which has only sampling error."""
    a, b = (
        np.searchsorted(edges, v) - 1 for edges, v in zip(bin_edges, (y[:, None], x), strict=True)
    )
    return np.log(joint[a, b] / (joint.sum(axis=1)[a] * joint.sum(axis=0)[b])).mean(axis=0)


def measure_ranking(links: str, seed: int) -> dict[str, float]:
    """Errors and times on 100 columns. Quantized columns have an equally quantized target."""
    rng = np.random.default_rng(seed)
    kinds = SMOOTH if links == "smooth" else QUANTIZERS
    errors: dict[str, list[float]] = {"ours": [], "sklearn": [], "oracle": []}
    times = dict.fromkeys(errors, 0.0)
    for number in range(20):
        kind = list(kinds.values())[number % len(kinds)]
        function, quantize = (
            (kind, None) if links == "smooth" else (lambda v: SLOPES[links] * v, kind)
        )
        y = rng.standard_normal(ROWS)
        x = function(y)[:, None] + rng.standard_normal((ROWS, 5))
        joint, bin_edges = compute_joint_table(function, quantize)
        truth = tasks.compute_table_information(joint)
        observed = (quantize(x), quantize(y)) if quantize else (x, y)
        for name, score, inputs in (
            ("ours", lambda *a: mine_ib.mi_scores(*a)[0], observed),
            ("sklearn", mutual_info_regression, observed),
            ("oracle", estimate_with_oracle, (joint, bin_edges, y, x)),
        ):
            started = time.perf_counter()
            errors[name] += list(np.abs(score(*inputs) - truth))
            times[name] += time.perf_counter() - started
    return {
        f"{name}_{metric}": value
        for name in errors
        for metric, value in (("error", np.mean(errors[name])), ("seconds", times[name]))
    }


def measure_discoveries(rows: int, seed: int) -> dict[str, Any]:
    """1,000 independent columns (smooth, mostly zeros, and counts), and one of 0.02 nats."""
    x = np.random.default_rng(seed).standard_normal((rows, 1002))
    y = x[:, -1]
    rho = mine_ib.synthetic.correlation_for(0.02)
    x[:, 1:334] = np.maximum(x[:, 1:334], 1.5)
    x[:, 334:667] = QUANTIZERS["counts"](x[:, 334:667])
    x[:, 0] = rho * y + np.sqrt(1 - rho**2) * x[:, 0]
    p_values = mine_ib.mi_scores(x[:, :-1], y)[1]
    return {
        "any_false": bool(stats.false_discovery_control(p_values[1:]).min() < 0.05),
        "weak_found": bool(stats.false_discovery_control(p_values)[0] < 0.05),
        "under_5_percent": 100 * np.mean(p_values[1:] < 0.05),
    }


SYSTEMS = {
    "linear": (1, lambda v: v),
    "parabola": (1, SMOOTH["parabola"]),
    "wave": (1, SMOOTH["wave"]),
    "five channels": (5, lambda v: 0.5 * v),
}


def measure_transfer(system: str, seed: int) -> dict[str, float]:
    """target[t] = 0.5·target[t-1] + f(source[t-1]) + unit noise."""
    channels, function = SYSTEMS[system]
    source, noise = np.random.default_rng(seed).standard_normal((2, STEPS, channels))
    target = signal.lfilter([1], [1, -0.5], function(np.roll(source, 1, axis=0)) + noise, axis=0)
    started = time.perf_counter()
    metrics = {
        "truth": channels * tasks.compute_table_information(compute_joint_table(function)[0]),
        "nats": mine_ib.transfer_entropy(source, target).nats,
    }
    metrics["seconds"] = time.perf_counter() - started
    return metrics | {"peer": estimate_with_ksg(source, target)}


def estimate_with_ksg(source: np.ndarray, target: np.ndarray) -> float:
    """The KSG estimate of transfer entropy with a history of 1. Requires `infomeasure`."""
    import infomeasure

    source = source / source.std()
    target = target / target.std()
    return infomeasure.mutual_information(source[:-1], target[1:], cond=target[:-1], approach="ksg")


def measure_sleep_recording(file: Path, steps: int, source: str) -> dict[str, float]:
    """Transfer entropy between heart rate and chest volume, from Schreiber's first row, 2350."""
    heart, chest, _ = np.loadtxt(file, comments="%", encoding="utf-8")[2350:][:steps].T
    pair = (heart, chest) if source == "heart" else (chest, heart)
    result = mine_ib.transfer_entropy(*pair, history=1)
    metrics = {"nats": result.nats, "high": result.interval[1], "p_value": result.p_value}
    return metrics | {"peer": estimate_with_ksg(*pair)}


def count_false_positives(case: str, repeats: int) -> dict[str, int]:
    rejections = 0
    for seed in range(repeats):
        driver, a, b = signal.lfilter(
            [1], [1, -0.8], np.random.default_rng(seed).standard_normal((3, STEPS))
        )
        follower = np.tanh(np.roll(driver, 2)) + 0.3 * b
        if case == "reverse direction":
            result = mine_ib.transfer_entropy(np.roll(driver, 1) + a, driver, seed=seed)
        else:
            result = mine_ib.transfer_entropy(
                np.roll(driver, 1) + a, follower, given=driver, seed=seed
            )
        rejections += result.p_value < 0.05
    return {"found": rejections}


PARTS = {
    "ranking": measure_ranking,
    "transfer": measure_transfer,
    "transfer_level": count_false_positives,
    "discoveries": measure_discoveries,
}


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    runs = {
        "ranking": [{"links": links, "seed": s} for links in ("smooth", *SLOPES) for s in range(3)],
        "transfer": [{"system": system, "seed": seed} for system in SYSTEMS for seed in range(2)],
        "transfer_level": [
            {"case": case, "repeats": 10} for case in ("reverse direction", "a given driver")
        ],
        "discoveries": [{"rows": ROWS, "seed": seed} for seed in range(10)],
    }
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--heart", type=Path, help="the file of Santa Fe set B")
    arguments = parser.parse_args()
    for steps, source in (
        itertools.product((1200, 5000), ("heart", "chest")) if arguments.heart else ()
    ):
        common.Results(
            "analysis_sleeper", Namespace(**vars(arguments), data=arguments.heart)
        ).run_experiment(
            functools.partial(measure_sleep_recording, arguments.heart), steps=steps, source=source
        )
    for part in arguments.parts:
        for settings in runs[part]:
            common.Results(f"analysis_{part}", arguments).run_experiment(PARTS[part], **settings)


if __name__ == "__main__":
    main()
