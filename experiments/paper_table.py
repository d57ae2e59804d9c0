"""The MINE paper's table of errors on permutation-invariant MNIST, with bounds on each rate."""

import dataclasses
from typing import Any

import keras

from experiments import common
from mine_ib.models.mlp import ModelConfig

BETA = 0.001
BASELINES: dict[str, Any] = {"no regulariser": {}, "dropout": {"dropout": 0.2}}
BOTTLENECKS: dict[str, Any] = {
    "VIB": {"penalty": "vib"},
    "mine_ib's default": {},
    "paper's MINE, Gaussian": {"critic": "paper"},
    "paper's MINE, additive": {"critic": "paper", "encoder": "paper-additive"},
    "paper's MINE, propagated": {"critic": "paper", "encoder": "paper-propagated"},
}
VARIANTS = BASELINES | BOTTLENECKS


def make_optimizer(config: ModelConfig, full: bool) -> keras.optimizers.Optimizer:
    schedules = keras.optimizers.schedules
    if not full:
        steps = config.epochs * config.steps_per_epoch
        return keras.optimizers.Adam(schedules.CosineDecay(config.learning_rate, steps))
    decay = schedules.ExponentialDecay(1e-4, 2 * config.steps_per_epoch, 0.97, staircase=True)
    return keras.optimizers.Adam(decay, 0.5, use_ema=True, ema_momentum=0.999)


def build_model(variant: str, config: ModelConfig, full: bool) -> keras.Model:
    config = dataclasses.replace(config, **VARIANTS[variant])
    if full:
        config = dataclasses.replace(
            config, hidden=(1024, 1024), latent_dim=256, input_moments=([2 / 255], [-1.0])
        )
    if variant in BOTTLENECKS:
        model = config(BETA)
        model.compile(make_optimizer(config, full), common.LOSS)
        return model
    scaling, hidden = config.build_layers()
    head = [keras.layers.Dense(config.latent_dim), keras.layers.Dense(config.classes)]
    model = keras.Sequential([*scaling, *hidden, *head])
    model.compile(make_optimizer(config, full), common.LOSS, jit_compile=True)
    return model


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--epochs", type=int, help="default: 10, or 200 with --full")
    parser.add_argument("--full", action="store_true", help="the paper's network and training")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments)
    results = common.Results("paper_table", arguments)

    def run_setting(variant: str, full: bool, epochs: int, seed: int) -> dict[str, Any]:
        model = build_model(variant, ModelConfig.from_data(data, epochs=epochs), full)
        model.fit(*data.train, batch_size=100, epochs=epochs, verbose=0)
        return common.measure_error_and_rate(model, data.held_out)

    epochs = 1 if arguments.quick else arguments.epochs or (200 if arguments.full else 10)
    for seed in arguments.seeds[: 1 if arguments.quick else None]:
        for variant in ("dropout", "VIB") if arguments.quick else VARIANTS:
            results.run_experiment(
                run_setting, variant=variant, full=arguments.full, epochs=epochs, seed=seed
            )


if __name__ == "__main__":
    main()
