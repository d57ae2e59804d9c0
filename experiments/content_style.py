"""An autoencoder whose content code predicts the class, and whose style code must not reveal it.

Each method tries five weights with the first seed, and is judged on validation rows. The best
weight then runs with the other seeds. All methods share the network, the optimizer, the ramp of
the weight, and the stopped gradient of the content code.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import mine_ib
from experiments import common
from mine_ib.datasets import Dataset, Pair
from mine_ib.ops import gaussian
from mine_ib.utils.tensors import Tensor, to_numpy

BATCH_SIZE = 256
LATENT_DIMS = (8, 6)
BETAS = (0.1, 0.1)
LEARNING_RATE = 5e-3
CLASS_LOSS_WEIGHT = 10.0
RAMP_FRACTION = 1 / 3
VALIDATION_FRACTION = 1 / 6
MIN_CONTENT_ACCURACY = 96.0
MAX_SQUARED_ERROR = 32.0
WEIGHTS = {
    "total_correlation": (7.0, 10.0, 14.0, 20.0, 28.0),
    "none": (0.0,),
    "club": (0.1, 0.3, 1.0, 3.0, 10.0),
    "mine": (1.0, 3.0, 10.0, 30.0, 100.0),
}


def build_mlp(width: int, output_dim: int, activation: str | None = None) -> keras.Sequential:
    hidden = [layers.Dense(width, "relu") for _ in range(2)]
    return keras.Sequential([*hidden, layers.Dense(output_dim, activation)])


class VariationalCLUB(layers.Layer):
    """Returns CLUB (Cheng et al. 2020), and fits its Gaussian q(style|content) by likelihood."""

    def __init__(self) -> None:
        super().__init__()
        self.network = build_mlp(64, 2 * LATENT_DIMS[1])

    def call(self, content: Tensor, style: Tensor) -> Tensor:
        mean, preactivation = ops.split(self.network(content), 2, axis=1)
        stddev = 1.0 + ops.softplus(preactivation)  # The code's own noise has a stddev of 1.
        residual = (ops.stop_gradient(style) - mean) / stddev
        self.add_loss(-ops.mean(gaussian.compute_log_density(residual, stddev)))
        mean, stddev = ops.stop_gradient(mean), ops.stop_gradient(stddev)
        negative = ops.var(style, axis=0) + ops.square(ops.mean(style, axis=0) - mean)
        positive = ops.square(style - mean)
        return 0.5 * ops.mean(ops.sum((negative - positive) / ops.square(stddev), axis=1))


class LinearRamp(keras.optimizers.schedules.LearningRateSchedule):
    """Rises from 0 to the value of a variable, which can change without a new compilation."""

    def __init__(self, final_value: keras.Variable, steps: float) -> None:
        self.final_value = final_value
        self.steps = steps

    def __call__(self, step: Tensor) -> Tensor:
        return self.final_value * ops.minimum(ops.cast(step, "float32") / self.steps, 1.0)


class Autoencoder(keras.Model):
    """Returns the class logits, and adds the squared error and the penalty of `method`."""

    def __init__(self, method: str, width: int, steps: int) -> None:
        super().__init__()
        hidden = [layers.Dense(width, "relu") for _ in range(2)]
        self.backbone = keras.Sequential([layers.Rescaling(1 / 255), *hidden])
        bottlenecks = [
            mine_ib.Bottleneck(mine_ib.GaussianEncoder(None, latent_dim, stddev=1.0), beta, "vib")
            for latent_dim, beta in zip(LATENT_DIMS, BETAS, strict=True)
        ]
        self.decoder = build_mlp(width, 784, "sigmoid")
        self.classifier = layers.Dense(10)
        self.method = method
        self.final_weight = self.add_weight((), "zeros", trainable=False)
        self.ramp = LinearRamp(self.final_weight, RAMP_FRACTION * steps)
        if method == "total_correlation":
            self.factorized = mine_ib.FactorizedBottleneck(bottlenecks, self.ramp, [0])
        else:
            self.bottlenecks = bottlenecks
        if method in ("club", "mine"):
            self.estimator = VariationalCLUB() if method == "club" else mine_ib.MINE()
            self.estimator(*(keras.KerasTensor((None, dim)) for dim in LATENT_DIMS))
        self(ops.zeros((2, 784)))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        features = self.backbone(x)
        if self.method == "total_correlation":
            content, style = self.factorized(features, training=training)
        else:
            content, style = (layer(features, training=training) for layer in self.bottlenecks)
        if training and self.method in ("club", "mine"):
            estimate = self.estimator(ops.stop_gradient(content), style, training=training)
            self.add_loss(self.ramp(self.bottlenecks[0].price.step) * estimate)
        self.add_loss(ops.mean(self.compute_squared_errors(x, content, style)))
        return self.classifier(content)

    def compute_squared_errors(self, x: Tensor, content: Tensor, style: Tensor) -> Tensor:
        # With this gradient the content code would hold everything, and the style code nothing.
        reconstruction = self.decoder(ops.concatenate([ops.stop_gradient(content), style], axis=1))
        return ops.sum(ops.square(reconstruction - ops.cast(x, "float32") / 255), axis=1)

    def sample_codes(self, x: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        features = to_numpy(self.backbone(x))
        owner = self.factorized if self.method == "total_correlation" else self
        return [
            layer.encoder.encode(features, batch_size=len(x), seed=int(rng.integers(2**31)))
            for layer in owner.bottlenecks
        ]


def build_probe() -> keras.Model:
    probe = build_mlp(64, 10)
    probe.build((None, LATENT_DIMS[1]))
    return probe


class CompiledModel:
    """Holds a model whose step is compiled once, for any number of independent runs."""

    def __init__(
        self, build_model: Callable[[], keras.Model], steps: int, **compile_options: Any
    ) -> None:
        self.build_model = build_model
        self.model = build_model()
        optimizer = keras.optimizers.Adam(
            keras.optimizers.schedules.CosineDecay(LEARNING_RATE, steps)
        )
        self.model.compile(optimizer, common.LOSS, steps_per_execution=15, **compile_options)
        optimizer.build(self.model.trainable_variables)

    def reset_state(self, seed: int) -> keras.Model:
        """Return the compiled model, with the variables of a new model and a new optimizer."""
        keras.utils.set_random_seed(seed)
        initial_variables = self.build_model().variables
        for variable, initial in zip(self.model.variables, initial_variables, strict=True):
            variable.assign(initial)
        for variable in self.model.optimizer.variables:
            variable.assign(np.zeros(variable.shape))
        return self.model


class Comparison:
    """Trains a method on the training rows, and scores it on the validation and the test rows."""

    def __init__(self, data: Dataset, epochs: int, quick: bool) -> None:
        x, y = _flatten_images(data.train)
        self.steps_per_epoch = int(len(x) * (1 - VALIDATION_FRACTION)) // BATCH_SIZE
        split = self.steps_per_epoch * BATCH_SIZE
        self.train = x[:split], y[:split]
        self.splits = {"validation_": (x[split:], y[split:]), "": _flatten_images(data.held_out)}
        self.epochs = epochs
        self.quick = quick
        self.steps = epochs * self.steps_per_epoch
        self.autoencoders: dict[str, CompiledModel] = {}
        self.probe = CompiledModel(build_probe, self.steps, jit_compile=not quick)

    def run_setting(self, method: str, weight: float, seed: int, epochs: int) -> dict[str, Any]:
        if method not in self.autoencoders:
            self.autoencoders[method] = CompiledModel(
                functools.partial(Autoencoder, method, 16 if self.quick else 128, self.steps),
                self.steps,
                loss_weights=CLASS_LOSS_WEIGHT,
                jit_compile=not self.quick,
            )
        model = self.autoencoders[method].reset_state(seed)
        model.final_weight.assign(weight)
        model.fit(*self.train, BATCH_SIZE, epochs, verbose=0)
        return self._score_model(model, seed)

    def _score_model(self, model: Autoencoder, seed: int) -> dict[str, Any]:
        """Score sampled codes. The probe is new, and trains on standardized style codes."""
        rng = np.random.default_rng(seed)
        _, style = model.sample_codes(self.train[0], rng)
        mean, stddev = style.mean(axis=0), style.std(axis=0)
        probe = self.probe.reset_state(seed)
        probe.fit((style - mean) / stddev, self.train[1], BATCH_SIZE, self.epochs, verbose=0)
        result = {}
        for prefix, (x, y) in self.splits.items():
            content, style = model.sample_codes(x, rng)
            for name, logits in (
                ("style_accuracy", probe((style - mean) / stddev)),
                ("content_accuracy", model.classifier(content)),
            ):
                result[prefix + name] = 100 * np.mean(to_numpy(logits).argmax(axis=1) == y)
            errors = model.compute_squared_errors(x, content, style)
            result[prefix + "squared_error"] = to_numpy(errors).mean()
            # An empty style code also hides the class, but shuffling it would change nothing.
            errors = model.compute_squared_errors(x, content, rng.permutation(style))
            result[prefix + "shuffled_style_error"] = to_numpy(errors).mean()
        return result


def _flatten_images(pair: Pair) -> Pair:
    x, y = pair
    return x.reshape(len(x), -1), y


def select_weight(rows: list[dict[str, Any]]) -> float:
    """Return the weight whose style code reveals least, preferring those that meet both limits."""

    def rank_row(row: dict[str, Any]) -> tuple[bool, float]:
        misses_limit = (
            row["validation_content_accuracy"] < MIN_CONTENT_ACCURACY
            or row["validation_squared_error"] >= MAX_SQUARED_ERROR
        )
        return misses_limit, row["validation_style_accuracy"]

    return min(rows, key=rank_row)["weight"]


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    epochs = 1 if arguments.quick else arguments.epochs
    comparison = Comparison(common.load_dataset(arguments), epochs, arguments.quick)
    run_setting = functools.partial(
        common.Results("content_style", arguments).run_experiment,
        comparison.run_setting,
        epochs=epochs,
    )
    first_seed, *other_seeds = arguments.seeds[:1] if arguments.quick else arguments.seeds
    for method, weights in WEIGHTS.items():
        rows = [
            run_setting(method=method, weight=weight, seed=first_seed)
            for weight in (weights[:1] if arguments.quick else weights)
        ]
        for seed in other_seeds:
            run_setting(method=method, weight=select_weight(rows), seed=seed)


if __name__ == "__main__":
    main()
