"""β sweeps of each penalty on MNIST or Fashion-MNIST, plotted in one information plane."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import mine_ib
from experiments import common
from mine_ib import plots
from mine_ib.models.mlp import ModelConfig

BETAS = {
    "mine": np.geomspace(1e-3, 0.4, 14),
    "vib": np.geomspace(1e-3, 0.1, 11),
    "ceb": np.geomspace(1e-3, 0.4, 14),
    "leave_one_out": np.geomspace(1e-3, 0.4, 14),
    "club": np.geomspace(1e-4, 0.01, 11),
}
COLUMNS = [
    "beta",
    "rate_lower",
    "rate_upper",
    "relevance",
    "label_entropy",
    "task_loss",
    "accuracy",
]


def main(argv: list[str] | None = None, name: str = "mnist") -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--penalties", nargs="+", choices=BETAS, default=list(BETAS))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth β")
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments, name)
    results = common.Results(f"curves_{name}", arguments)
    digest = "-".join(results.digests.values())

    def run_setting(penalty: str, every: int) -> dict[str, Any]:
        build = ModelConfig.from_data(data, epochs=1 if arguments.quick else 8, penalty=penalty)
        directory = common.ROOT / f"runs/{name}-{penalty}-{every}-{digest}"
        curve = mine_ib.sweep(
            build,
            data.train,
            data.held_out,
            betas=BETAS[penalty][:: 10 if arguments.quick else every],
            epochs=build.epochs,
            directory=None if arguments.quick else directory,
            verbose=False,
        )
        return curve.to_frame()[COLUMNS].to_dict("list")

    for penalty in ["vib"] if arguments.quick else arguments.penalties:
        results.run_experiment(run_setting, penalty=penalty, every=arguments.every)
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    ax = figure.subplots()
    for row in results.read_rows():
        display_name = {"mine": "mine_ib"}.get(row["penalty"], row["penalty"].upper())
        plots.information_plane(
            pd.DataFrame({column: row[column] for column in COLUMNS}), ax, display_name
        )
    max_relevance = max(max(row["relevance"]) for row in results.read_rows())
    ax.set(xlim=(1.9, 6.5), ylim=(max_relevance - 0.25, 2.32), title=f"{name.upper()}, test rows")
    results.save_figure(figure, f"curves_{name}")


if __name__ == "__main__":
    main()
