"""The false positive rate, power and interval coverage of `estimate_mi` over many seeds."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.signal import lfilter

import mine_ib
from benchmarks import tasks
from experiments import common

Case = Callable[[np.random.Generator], dict[str, Any]]
"""Samples the arguments of `estimate_mi`."""


def make_independent_case(
    sampler: Callable[[np.random.Generator], np.ndarray], **options: Any
) -> Case:
    return lambda rng: {"x": sampler(rng), "y": sampler(rng), **options}


def make_series_case(coefficient: float, correlation: float = 0.0, noise: float = 0.0) -> Case:
    def draw_arguments(rng: np.random.Generator) -> dict[str, Any]:
        innovations = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 2000).T
        x, y = lfilter([1], [1, -coefficient], innovations) + noise * rng.standard_normal((2, 2000))
        return {"x": x, "y": y}

    return draw_arguments


def make_confounded_case(
    cause: Callable[[np.ndarray], np.ndarray],
    width: int,
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
    correlation: float = 0.0,
) -> Case:
    """x and y are noisy functions of `width` lognormal columns, with correlated noise."""

    def draw_arguments(rng: np.random.Generator) -> dict[str, Any]:
        given = rng.lognormal(size=(5000, width))
        noise = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 5000).T
        x, y = transform(cause(given) + 0.3 * noise)
        return {"x": x, "y": y, "given": given}

    return draw_arguments


def make_grouped_case(count: int, function: Callable[[np.ndarray], np.ndarray] | None) -> Case:
    """`count` groups of 100 rows. If `function` is None, x and y have independent group means."""

    def draw_arguments(rng: np.random.Generator) -> dict[str, Any]:
        groups = np.arange(100 * count) // 100
        x, y = rng.standard_normal((2, len(groups)))
        if function is None:
            x, y = 2 * rng.standard_normal((2, count))[:, groups] + [x, y]
        return {"x": x, "y": y if function is None else function(x) + 0.75 * y, "groups": groups}

    return draw_arguments


def sample_cycle(rng: np.random.Generator) -> np.ndarray:
    """1,500 steps of an AR(2) process with a period of 12 and a pole radius of 0.99."""
    denominator = [1, -2 * 0.99 * np.cos(2 * np.pi / 12), 0.99**2]
    return lfilter([1], denominator, rng.standard_normal(2000))[500:]


def sum_columns(given: np.ndarray) -> np.ndarray:
    return given.sum(axis=1)


INDEPENDENT: dict[str, Case] = {
    "20 normal columns, 500 rows": make_independent_case(
        lambda rng: rng.standard_normal((500, 20))
    ),
    "five normal columns a side": make_independent_case(lambda rng: rng.standard_normal((1000, 5))),
    "half zeros": make_independent_case(lambda rng: np.maximum(rng.standard_normal(5000), 0)),
    "98% zeros": make_independent_case(lambda rng: np.maximum(rng.standard_normal(2000) - 2, 0)),
    "categories": make_independent_case(lambda rng: rng.geometric(0.3, 1000)),
    "rows copied ten times": make_independent_case(
        lambda rng: rng.integers(10**6, size=(500, 3)).repeat(10, 0)
    ),
    "AR(1) at 0.9": make_series_case(0.9),
    "AR(1) at 0.99": make_series_case(0.99),
    "random walks": make_series_case(1.0),
    "random walks in noise": make_series_case(1.0, noise=10.0),
    "sticky states": make_independent_case(lambda rng: np.cumsum(rng.random(2000) < 0.02) % 3),
    "AR(2) cycles": make_independent_case(sample_cycle),
    "30 consecutive clusters": make_independent_case(
        lambda rng: rng.normal(rng.standard_normal(30).repeat(40))
    ),
    "30 consecutive clusters, far apart": make_independent_case(
        lambda rng: rng.normal(3 * rng.standard_normal(30).repeat(40))
    ),
    "10 groups with their own levels": make_grouped_case(10, None),
    "signs of a given cause": make_confounded_case(lambda z: np.log(z[:, 0]), 1, np.sign),
    "a sum of three given lognormals": make_confounded_case(sum_columns, 3),
    "a product of two given columns": make_confounded_case(lambda z: np.log(z).prod(axis=1), 2),
}

DEPENDENT: dict[str, Case] = {
    "AR(1) at 0.9, correlated shocks": make_series_case(0.9, 0.8),
    "10 groups, a line": make_grouped_case(10, np.asarray),
    "10 groups, a parabola": make_grouped_case(10, np.square),
    "correlated noise beside a given sum": make_confounded_case(sum_columns, 3, correlation=0.3),
}


def measure_coverage(task: str, rows: int, seeds: int) -> dict[str, float]:
    """The number of seeds whose interval contains the exact value, and the median width."""
    covered = 0
    widths = []
    for seed in range(seeds):
        x, y, nats = tasks.TASKS[task](rows, seed)
        low, high = mine_ib.estimate_mi(x, y, seed=seed).interval
        covered += bool(low <= nats <= high)
        widths.append(high - low)
    return {"covered": covered, "median_width": float(np.median(widths))}


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--coverage", action="store_true", help="also measure interval coverage")
    arguments = parser.parse_args()

    def run_case(case: str, seeds: int, independent: bool) -> dict[str, Any]:
        draw_arguments = (INDEPENDENT | DEPENDENT)[case]
        estimates = [
            mine_ib.estimate_mi(**draw_arguments(np.random.default_rng(100 + seed)), seed=seed)
            for seed in range(seeds)
        ]
        return {
            "found": sum(result.p_value < 0.05 or result.interval[0] > 0 for result in estimates),
            "median_p": float(np.median([result.p_value for result in estimates])),
            "mean_nats": float(np.mean([result.nats for result in estimates])),
        }

    results = common.Results("levels", arguments)
    for case in filter(lambda name: arguments.only in name, INDEPENDENT | DEPENDENT):
        results.run_experiment(
            run_case, case=case, seeds=arguments.seeds, independent=case in INDEPENDENT
        )
    if arguments.coverage:
        results = common.Results("coverage", arguments)
        for task, rows in itertools.product(("Gaussian", "uniform noise"), (200, 1000, 10_000)):
            results.run_experiment(measure_coverage, task=task, rows=rows, seeds=arguments.seeds)


if __name__ == "__main__":
    main()
