"""MNIST accuracy of sampled codes whose rate is close to the label entropy."""

import math
from typing import Any

import keras
from keras import layers

import mine_ib
from experiments import common
from experiments.building_blocks import RandomShift

BATCH_SIZE = 200
VALIDATION_ROWS = 10_000


def build_model(beta: float, steps: int, width: int) -> mine_ib.InformationBottleneck:
    backbone = keras.Sequential([RandomShift(2), layers.Flatten(), layers.Rescaling(1 / 255)])
    for _ in range(2):
        backbone.add(layers.Dense(width, use_bias=False))
        backbone.add(layers.BatchNormalization(momentum=0.95))
        backbone.add(layers.ReLU())
    encoder = mine_ib.GaussianEncoder(backbone, 16)
    model = mine_ib.InformationBottleneck(encoder, layers.Dense(10), beta)
    decay = keras.optimizers.schedules.CosineDecay(3e-3, steps)
    model.compile(
        keras.optimizers.AdamW(decay, weight_decay=0.05), common.LOSS, metrics=["accuracy"]
    )
    return model


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--beta", type=float, default=0.25)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true", help="evaluate on a validation split")
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments)
    train = data.train
    held_out = data.held_out
    if arguments.validate:
        train = [array[:-VALIDATION_ROWS] for array in data.train]
        held_out = [array[-VALIDATION_ROWS:] for array in data.train]

    def run_setting(beta: float, epochs: int, seed: int) -> dict[str, Any]:
        steps = epochs * math.ceil(len(train[0]) / BATCH_SIZE)
        model = build_model(beta, steps, 32 if arguments.quick else 512)
        model.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
        result = model.information(*held_out)
        accuracy = 100 * result.metrics["accuracy"]
        return {
            "accuracy": accuracy,
            "rate_lower": result.rate_lower,
            "rate_upper": result.rate_upper,
        }

    results = common.Results("low_rate_validation" if arguments.validate else "low_rate", arguments)
    for seed in arguments.seeds[:1] if arguments.quick else arguments.seeds:
        results.run_experiment(
            run_setting,
            beta=arguments.beta,
            epochs=1 if arguments.quick else arguments.epochs,
            seed=seed,
        )


if __name__ == "__main__":
    main()
