"""The effect of MINE's moving average on the critic's gradient and the estimate, by batch size."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

import mine_ib
from experiments import common
from mine_ib import synthetic
from mine_ib.ops import mi_bounds

CORRELATION = 0.7
PAIRS = 4
MOMENTA = {"with": 0.99, "without": 1e-9}
BATCH_SIZES = (4, 16, 64, 256)
SLOPE = 0.3
TINY_LEARNING_RATE = 1e-12


class ProductCritic(keras.layers.Layer):
    """T(x, y) = (SLOPE + w)·x·y, whose exact gradient has a closed form."""

    def build(self, _: Any) -> None:
        self.offset = self.add_weight(shape=(), initializer="zeros")

    def call(self, pair: Any) -> Any:
        return (SLOPE + self.offset) * ops.sum(pair[0] * pair[1], axis=1)


def build_critic_model(layer: mine_ib.MINE, optimizer: keras.optimizers.Optimizer) -> keras.Model:
    inputs = [keras.Input((PAIRS,)), keras.Input((PAIRS,))]
    model = keras.Model(inputs, layer(*inputs))
    model.compile(optimizer, jit_compile=True, steps_per_execution=100)
    return model


def measure_gradient_bias(momentum: float, batch_size: int, sample_count: int, seed: int) -> float:
    """Return the relative bias of the log-partition term's mean gradient, in percent.

    With a tiny learning rate, SGD accumulates the gradients without changing the critic's output.
    """
    x, y, _ = synthetic.gaussian(sample_count, CORRELATION, PAIRS, seed=seed)
    layer = mine_ib.MINE(ProductCritic(), passthrough=True, momentum=momentum)
    build_critic_model(layer, keras.optimizers.SGD(TINY_LEARNING_RATE)).fit(
        [x, y], batch_size=batch_size, verbose=0
    )
    mean_gradient = (
        float(layer.critic.offset.numpy()) / TINY_LEARNING_RATE / (sample_count / batch_size)
    )
    log_partition_gradient = np.sum(x * y, axis=1).mean() - mean_gradient
    return 100 * (log_partition_gradient / (PAIRS * SLOPE / (1 - SLOPE**2)) - 1)


def estimate_bound(momentum: float, batch_size: int, steps: int, seed: int) -> float:
    """Train a critic, and return its Donsker-Varadhan bound on new samples."""
    x, y, _ = synthetic.gaussian(steps * batch_size, CORRELATION, PAIRS, seed=seed)
    layer = mine_ib.MINE(mine_ib.ConcatCritic((64, 64)), passthrough=True, momentum=momentum)
    decay = keras.optimizers.schedules.CosineDecay(2e-3, steps)
    build_critic_model(layer, keras.optimizers.Adam(decay)).fit(
        [x, y], batch_size=batch_size, verbose=0
    )
    x, y, _ = synthetic.gaussian(200_000, CORRELATION, PAIRS, seed=seed + 1000)
    joint, marginal = (layer.critic([x, other]) for other in (y, np.roll(y, 1, axis=0)))
    return float(mi_bounds.compute_dv_bound(joint, marginal))


def main(argv: list[str] | None = None) -> None:
    arguments = common.make_parser(__doc__, data=False).parse_args(argv)
    results = common.Results("moving_average", arguments)
    sample_count = 2560 if arguments.quick else 204_800
    steps = 100 if arguments.quick else 6000

    def run_setting(average: str, batch_size: int, seed: int) -> dict[str, Any]:
        return {
            "gradient_bias": measure_gradient_bias(
                MOMENTA[average], batch_size, sample_count, seed
            ),
            "nats": estimate_bound(MOMENTA[average], batch_size, steps, seed),
            "truth": -0.5 * PAIRS * math.log1p(-(CORRELATION**2)),
        }

    if arguments.quick:
        results.run_experiment(run_setting, average="with", batch_size=16, seed=0)
        return
    for seed in range(3):
        for batch_size in BATCH_SIZES:
            for average in MOMENTA:
                results.run_experiment(
                    run_setting, average=average, batch_size=batch_size, seed=seed
                )


if __name__ == "__main__":
    main()
