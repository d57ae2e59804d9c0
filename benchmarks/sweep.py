"""Default sweeps of 16 points, compared with independent fits and with exact curves."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd

import mine_ib
from benchmarks import real_tables
from benchmarks.timing import get_peak_memory_mb
from experiments import common
from mine_ib import datasets
from mine_ib.models.mlp import ModelConfig

BETAS = np.geomspace(1e-3, 1, 16).tolist()


class Problem(NamedTuple):
    build: Any
    train: tuple[Any, Any]
    held_out: tuple[Any, Any]
    epochs: int
    exact: pd.DataFrame | None = None


def make_problem(
    data: datasets.Dataset, exact: pd.DataFrame | None = None, **options: Any
) -> Problem:
    config = ModelConfig.from_data(data, **options)
    return Problem(config, data.train, data.held_out, config.epochs, exact)


def make_gaussian_problem(_: Path) -> Problem:
    """Return a linear problem with canonical correlations 0.95 and 0.7 and two noise features."""
    rho = np.array([0.95, 0.7])
    x, noise = np.random.default_rng(0).standard_normal((2, 50_000, 4))
    y = rho * x[:, :2] + np.sqrt(1 - rho**2) * noise[:, :2]

    def build_model(beta: float) -> keras.Model:
        encoder = mine_ib.GaussianEncoder(None, 3)
        model = mine_ib.InformationBottleneck(encoder, mine_ib.GaussianDecoder(2), beta)
        decay = keras.optimizers.schedules.CosineDecay(0.02, 8 * 400)
        model.compile(keras.optimizers.Adam(decay), mine_ib.GaussianNLL())
        return model

    cross = np.eye(4, 2) * rho
    exact = mine_ib.gaussian_curve(np.block([[np.eye(4), cross], [cross.T, np.eye(2)]]), 4, BETAS)
    return Problem(build_model, (x[:40_000], y[:40_000]), (x[40_000:], y[40_000:]), 8, exact)


def make_discrete_problem(_: Path) -> Problem:
    """Return a problem with a random joint distribution over 16 values of X and 4 of Y."""
    rng = np.random.default_rng(0)
    table = rng.dirichlet(np.full(4, 0.5), 16) / 16
    values, y = np.divmod(rng.choice(table.size, 50_000, p=table.ravel()), 4)
    x = np.eye(16, dtype="float32")[values]
    data = datasets.Dataset((x[:40_000], y[:40_000]), (x[40_000:], y[40_000:]), [0, 1, 2, 3])
    return make_problem(data, mine_ib.discrete_curve(table, BETAS), hidden=(64,), latent_dim=4)


def load_adult_problem(directory: Path) -> Problem:
    """Return the Adult table as one-hot encoded and standardised arrays."""
    train, test = real_tables.load_adult(directory)
    combined = pd.concat([train, test])
    x = pd.get_dummies(combined.drop(columns="income"), dtype=float)
    x = ((x - x.mean()) / x.std()).to_numpy("float32")
    y = (combined.income == ">50K").to_numpy(int)
    size = len(train)
    return make_problem(datasets.Dataset((x[:size], y[:size]), (x[size:], y[size:]), [0, 1]))


PROBLEMS = {
    "mnist": lambda directory: make_problem(datasets.load(directory / "mnist")),
    "digits": lambda _: make_problem(datasets.load("digits")),
    "adult": load_adult_problem,
    "gaussian": make_gaussian_problem,
    "discrete": make_discrete_problem,
}


def compare_with_independent_fits(problem: Problem, every: int) -> dict[str, Any]:
    """Return the times and points of a sweep and of independent fits at each `every`-th β."""
    build, train, held_out, epochs, exact = problem
    start_time = time.perf_counter()
    curve = mine_ib.sweep(build, train, held_out, betas=BETAS, epochs=epochs, verbose=False)
    end_time = time.perf_counter()
    frame = curve.to_frame()
    columns = {"beta": BETAS, "rate": frame.rate_upper}
    points = pd.DataFrame(columns).assign(objective=frame.eval("task_loss + beta * rate_upper"))
    if exact is not None:
        points["exact_rate"] = exact.rate
    points = points[every // 2 :: every].copy()
    separate = []
    for beta in points.beta:
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        model = build(beta)
        model.fit(*train, batch_size=100, epochs=epochs, verbose=0)
        result = model.information(*held_out)
        separate.append((result.rate_upper, result.task_loss + beta * result.rate_upper))
    points[["separate_rate", "separate_objective"]] = separate
    return {
        "sweep_seconds": end_time - start_time,
        "separate_seconds": (time.perf_counter() - end_time) * len(BETAS) / len(points),
        "peak_mb": get_peak_memory_mb(),
        "points": points.to_dict("records"),
    }


def measure_memory(point_count: int = 160) -> dict[str, Any]:
    """Return the peak memory after a tenth, half and all of the points of one sweep."""
    data = datasets.load("digits")
    config = ModelConfig.from_data(data, epochs=1)
    peaks = {}

    def build_model(beta: float) -> keras.Model:
        peaks[beta] = get_peak_memory_mb()  # The last call for each β precedes its training.
        return config(beta)

    betas = np.geomspace(1e-3, 1, point_count).tolist()
    mine_ib.sweep(build_model, data.train, data.held_out, betas=betas, epochs=1, verbose=False)
    counts = (point_count // 10, point_count // 2, point_count)
    return {f"{count} points, MB": round(peaks[betas[count - 1]]) for count in counts}


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("data", type=Path, help="the parent of the directories mnist and adult")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--memory", action="store_true", help="measure a long sweep instead")
    parser.add_argument(
        "--every", type=int, default=1, help="fit every Nth β separately, and scale the time"
    )
    arguments = parser.parse_args()
    platform = {name: common.get_versions()[name] for name in ("backend", "device")}
    if arguments.memory:
        results = common.Results("sweep_memory", arguments)
        results.run_experiment(lambda **_: measure_memory(), **platform)
        return
    for name in arguments.problems:
        common.Results("sweep_speed", arguments).run_experiment(
            lambda problem, every, **_: compare_with_independent_fits(
                PROBLEMS[problem](arguments.data), every
            ),
            problem=name,
            every=arguments.every,
            **platform,
        )


if __name__ == "__main__":
    main()
