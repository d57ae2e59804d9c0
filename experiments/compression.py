"""Rate and error of each variant on the MNIST test set: 784-256-256-32, batch 100, 8 epochs."""

from typing import Any

import mine_ib
from experiments import common
from mine_ib.datasets import Dataset
from mine_ib.models.mlp import ModelConfig

VARIANTS: dict[str, Any] = {
    "default": dict,
    "no warm-up": lambda: {"warm_up": False},
    "dropout and batch norm": lambda: {"dropout": 0.2, "batch_norm": True},
    "dropout": lambda: {"dropout": 0.2},
    "no h": lambda: {"critic": mine_ib.AnchoredCritic(hidden=())},
    "one Gaussian": lambda: {"critic": mine_ib.AnchoredCritic(1)},
    "one Gaussian, no h": lambda: {"critic": mine_ib.AnchoredCritic(1, hidden=())},
    "vib": lambda: {"penalty": "vib"},
    "paper critic": lambda: {"critic": "paper"},
    "additive": lambda: {"encoder": "additive"},
    "additive, no output noise": lambda: {"encoder": "paper-additive"},
    "propagated": lambda: {"encoder": "propagated"},
    "propagated, no output noise": lambda: {"encoder": "paper-propagated"},
}

BETA_RUNS = [
    *(("default", beta, 3) for beta in (0.001, 0.01, 0.1, 0.5, 0.7)),
    *(("dropout and batch norm", beta, 3) for beta in (0.1, 0.5)),
    *((variant, 0.1, 3) for variant in ("additive", "propagated", "vib")),
    *(("no warm-up", beta, 1) for beta in (0.01, 0.7)),
    *((variant, 0.1, 1) for variant in ("no h", "one Gaussian", "one Gaussian, no h")),
    ("vib", 0.01, 1),
    ("paper critic", 0.1, 1),
    *((f"{encoder}, no output noise", 0.01, 1) for encoder in ("additive", "propagated")),
]
TARGET_RATE_RUNS = [
    *(("default", rate) for rate in (0.5, 2.0, 5.0)),
    *((variant, 3.0) for variant in ("default", "dropout", "additive", "propagated")),
]


def train_and_measure(
    data: Dataset,
    beta: float | None,
    epochs: int,
    target_rate: float | None,
    warm_up: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Train the `ModelConfig` network with `options`, and return its test-set bounds and error."""
    model = ModelConfig.from_data(data, epochs=epochs, **options)(beta, target_rate)
    logs = model.fit(*data.train, batch_size=100, epochs=epochs, verbose=0, warm_up=warm_up).history
    result = model.information(*data.held_out)
    has_objective = result.rate_upper is not None and beta is not None
    return {
        "logged": logs.get("mi", logs.get("mi_lower"))[-1],
        "rate_lower": result.rate_lower,
        "rate_upper": result.rate_upper,
        "relevance": result.relevance,
        "label_entropy": result.label_entropy,
        "task_loss": result.task_loss,
        "objective": result.task_loss + beta * result.rate_upper if has_objective else None,
        "error": 100 * (1 - result.metrics["accuracy"]),
    }


def main(argv: list[str] | None = None) -> None:
    arguments = common.make_parser(__doc__).parse_args(argv)
    data = common.load_dataset(arguments)
    epochs = 1 if arguments.quick else 8

    def run_setting(
        variant: str, seed: int, beta: float | None = None, target_rate: float | None = None
    ) -> dict[str, Any]:
        return train_and_measure(data, beta, epochs, target_rate, **VARIANTS[variant]())

    results = common.Results("compression", arguments)
    for variant, beta, seed_count in [("vib", 0.1, 1)] if arguments.quick else BETA_RUNS:
        for seed in range(seed_count):
            results.run_experiment(run_setting, variant=variant, beta=beta, seed=seed)
    results = common.Results("target_rate", arguments)
    for variant, rate in [] if arguments.quick else TARGET_RATE_RUNS:
        results.run_experiment(run_setting, variant=variant, target_rate=rate, seed=0)


if __name__ == "__main__":
    main()
