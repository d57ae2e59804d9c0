"""Dependence of MI estimates on the shape of f, for Y = f(X) + σ·ε and X uniform on (-1, 1)."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments import common, estimators
from mine_ib import synthetic

FUNCTIONS: dict[str, Any] = {"x": lambda x: x, "x³": lambda x: x**3, "sin x": np.sin}
NOISE_STDDEVS = (0.1, 0.3, 0.6, 1.0)


def main(argv: list[str] | None = None) -> None:
    arguments = common.make_parser(__doc__, data=False).parse_args(argv)
    results = common.Results("equitability", arguments)

    def run_setting(estimator: str, function: str, noise: float, seed: int) -> dict[str, Any]:
        sample = synthetic.noisy_function(
            5000, lambda uniform: FUNCTIONS[function](2 * uniform - 1), noise, seed
        )
        return estimators.run_estimator(estimator, sample, seed)

    names = [estimators.NEIGHBOURS, *([] if arguments.quick else ["MINE", "mine_ib's default"])]
    stddevs = NOISE_STDDEVS[:1] if arguments.quick else NOISE_STDDEVS
    for name, function, noise in itertools.product(names, FUNCTIONS, stddevs):
        results.run_experiment(run_setting, estimator=name, function=function, noise=noise, seed=0)

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    panels = pd.DataFrame(results.read_rows()).groupby("function", sort=False)
    for ax, (function, rows) in zip(axes, panels, strict=True):
        estimators.plot_estimates(ax, rows, "noise")
        ax.set(title=f"f(x) = {function}", xlabel="σ")
    axes[0].set(ylabel="I(X;Y), nats")
    axes[-1].legend(frameon=False)
    results.save_figure(figure, "equitability")


if __name__ == "__main__":
    main()
