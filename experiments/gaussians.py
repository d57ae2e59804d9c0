"""MINE, MINE-f and the KSG estimator against the true MI, on Gaussians of 2 and 20 dimensions."""

import itertools
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments import common, estimators
from mine_ib import synthetic

CORRELATIONS = (-0.9, -0.7, -0.4, 0.0, 0.4, 0.7, 0.9)


def main(argv: list[str] | None = None) -> None:
    arguments = common.make_parser(__doc__, data=False).parse_args(argv)
    results = common.Results("gaussians", arguments)

    def run_setting(
        estimator: str, dimensions: int, correlation: float, seed: int
    ) -> dict[str, Any]:
        sample = synthetic.gaussian(
            500 if arguments.quick else 5000, correlation, dimensions, seed=seed
        )
        return estimators.run_estimator(estimator, sample, seed)

    names = [estimators.NEIGHBOURS, *([] if arguments.quick else estimators.METHODS)]
    correlations = CORRELATIONS[:2] if arguments.quick else CORRELATIONS
    for name, dimensions, correlation in itertools.product(names, (2, 20), correlations):
        results.run_experiment(
            run_setting, estimator=name, dimensions=dimensions, correlation=correlation, seed=0
        )

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = pd.DataFrame(results.read_rows()).groupby("dimensions")
    for ax, (dimensions, rows) in zip(figure.subplots(1, 2), panels, strict=True):
        estimators.plot_estimates(ax, rows, "correlation")
        ax.set(title=f"{dimensions} dimensions a side", xlabel="ρ", ylabel="I(X;Y), nats")
    ax.legend(frameon=False, loc="upper center")
    results.save_figure(figure, "gaussians")


if __name__ == "__main__":
    main()
