"""The lowest error on permutation-invariant MNIST, compared with the same network at β = 0."""

import math
from typing import Any

import keras
from keras import layers

import mine_ib
from experiments import common
from experiments.building_blocks import UniformNoise

BATCH_SIZE = 200


def build_model(beta: float, steps: int, width: int) -> mine_ib.InformationBottleneck:
    precision = {"dtype": "mixed_bfloat16"}
    backbone = keras.Sequential([layers.Flatten(), layers.Rescaling(1 / 255), UniformNoise(0.3)])
    for _ in range(2):
        backbone.add(layers.Dense(width, use_bias=False, **precision))
        backbone.add(layers.BatchNormalization(momentum=0.95, **precision))
        backbone.add(layers.ReLU(**precision))
    # At β = 0 the penalty has no gradient in the encoder, so the control uses the fastest one.
    model = mine_ib.InformationBottleneck(
        mine_ib.GaussianEncoder(backbone, 64), layers.Dense(10), beta, "mine" if beta else "vib"
    )
    decay = keras.optimizers.schedules.CosineDecay(3e-3, steps)
    model.compile(keras.optimizers.AdamW(decay, weight_decay=0.3), common.LOSS)
    return model


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments)
    results = common.Results("record", arguments)

    def run_setting(beta: float, epochs: int, seed: int) -> dict[str, Any]:
        steps = epochs * math.ceil(len(data.train[0]) / BATCH_SIZE)
        model = build_model(beta, steps, 32 if arguments.quick else 1024)
        model.fit(*data.train, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
        return common.measure_error_and_rate(model, data.held_out)

    if arguments.quick:
        results.run_experiment(run_setting, beta=0.0, epochs=1, seed=0)
        return
    for beta in (0.001, 0.0):
        for seed in arguments.seeds:
            results.run_experiment(run_setting, beta=beta, epochs=arguments.epochs, seed=seed)


if __name__ == "__main__":
    main()
