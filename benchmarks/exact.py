"""Compares the exact solver with embo (`pip install embo`) on random tables and 30 values of β."""

import math
from typing import Any

import numpy as np

import mine_ib
from benchmarks.timing import time_call
from experiments import common

INVERSE_BETAS = np.linspace(1, 20, 30)
"""The reciprocals of β. embo's β is log 2 times these, since it mixes bits and nats."""


def main() -> None:
    import embo

    def run_case(values: int, labels: int, deterministic: bool, seed: int) -> dict[str, Any]:
        rng = np.random.default_rng(seed)
        table = rng.dirichlet(np.full(labels, 0.5), values) * rng.dirichlet([3] * values)[:, None]
        curves: dict[str, np.ndarray] = {}

        def solve_with_mine_ib() -> None:
            curve = mine_ib.discrete_curve(table, 1 / INVERSE_BETAS, deterministic=deterministic)
            curves["mine_ib"] = curve[["rate", "relevance"]].to_numpy()[::-1].T

        def solve_with_embo(name: str, **options: Any) -> None:
            np.random.seed(seed)
            grid = {
                "minbeta": math.log(2),
                "maxbeta": 20 * math.log(2),
                "numbeta": len(INVERSE_BETAS),
            }
            solver = embo.InformationBottleneck(
                pxy=table.copy(),
                alpha=float(not deterministic),
                ensure_monotonic_bound=False,
                **grid,
                **options,
            )
            curves[name] = np.array(solver.get_bottleneck()[:2]) * math.log(2)

        solve_with_mine_ib()  # Excludes the import of pandas from the timing.
        times = {
            "seconds": time_call(solve_with_mine_ib),
            "embo_seconds": time_call(lambda: solve_with_embo("default")),
            "converged_seconds": time_call(
                lambda: solve_with_embo("converged", iterations=3000, rtol=1e-9, restarts=1)
            ),
        }
        objectives = {
            name: rate / INVERSE_BETAS - relevance for name, (rate, relevance) in curves.items()
        }
        return times | {
            "worst_excess": np.max(objectives["mine_ib"] - objectives["converged"]),
            "best_gain": np.max(objectives["converged"] - objectives["mine_ib"]),
            "embo_default_excess": np.max(objectives["default"] - objectives["mine_ib"]),
            "median_rate_gap": np.median(np.abs(curves["mine_ib"] - curves["converged"])[0]),
            "largest_rate_gap": np.max(np.abs(curves["mine_ib"] - curves["converged"])[0]),
        }

    results = common.Results(
        "exact", common.make_parser(__doc__, data=False, quick=False).parse_args()
    )
    for values, labels, deterministic in (
        (8, 4, False),
        (32, 8, False),
        (100, 10, False),
        (32, 8, True),
    ):
        results.run_experiment(
            run_case, values=values, labels=labels, deterministic=deterministic, seed=0
        )


if __name__ == "__main__":
    main()
