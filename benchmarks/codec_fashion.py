"""Bits and accuracy on Fashion-MNIST with a linear encoder, beside a factorized entropy model.

Both methods use 784-32 and 32-128-128-10, 15 epochs, and four trials on the validation set. Run it
with KERAS_BACKEND=jax.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from scipy.special import softmax
from sklearn.metrics import log_loss

import mine_ib
from benchmarks import factorized_entropy as baseline
from experiments import common

LATENT_DIM = 32
HIDDEN = (128, 128)
EPOCHS = 15
STDDEV = 0.3
VALIDATION_SAMPLES = 10_000
LEARNING_RATES = (0.005, 0.002)
BETAS = (0.0005, 0.002, 0.005, 0.012)
SEARCH_BETA = 0.005
MAX_BYTES = (1.1, 1.3, 1.6, 2.2, 3.0, 4.0)
OUTPUT_BETA = BETAS[0]
"""With `output_function`, `max_bytes` sets the size, so the most accurate model is compressed."""

type Splits = dict[str, tuple[np.ndarray, np.ndarray]]


def score_splits(splits: Splits, send: Callable[[np.ndarray], tuple[float, Any]]) -> dict[str, Any]:
    """`send` returns the bits per sample of some inputs, and the receiver's logits."""
    result = {}
    for name in ("validation", "test"):
        x, y = splits[name]
        bits, logits = send(x)
        probabilities = softmax(np.asarray(logits, float), axis=1)
        result[f"{name}_bits"] = bits
        result[f"{name}_accuracy"] = 100 * np.mean(probabilities.argmax(axis=1) == y)
        result[f"{name}_loss"] = log_loss(y, probabilities)
    return result


def run_factorized(
    splits: Splits, variant: str, learning_rate: float, beta: float, seed: int
) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    widths = ((784, LATENT_DIM), (LATENT_DIM, *HIDDEN, 10))
    weights = [baseline.initialize_layers(w, rng) for w in widths]
    (kernel, bias), *_ = weights[0]  # The same small initial kernel as that of a GaussianEncoder.
    weights[0] = [(kernel * math.sqrt(mine_ib.GaussianEncoder.GAUSSIAN_KERNEL_SCALE), bias)]
    weights.append(baseline.initialize_density(LATENT_DIM))
    loss = baseline.CODEC_LOSSES[variant]
    encoder, decoder, _ = baseline.train_weights(
        loss, weights, splits["training"], EPOCHS, learning_rate, rng, beta
    )

    def quantize(x: np.ndarray) -> np.ndarray:
        symbols = np.round(baseline.apply_layers(encoder, x))
        return np.clip(np.asarray(symbols), -baseline.MAX_SYMBOL, baseline.MAX_SYMBOL)

    training = quantize(splits["training"][0])

    def send(x: np.ndarray) -> tuple[float, Any]:
        symbols = quantize(x)
        bits = baseline.measure_stream_bits(training, symbols)
        return bits, baseline.apply_layers(decoder, symbols)

    return score_splits(splits, send) | {"multiplications": 784 * LATENT_DIM}


def run_classifier(
    splits: Splits, variant: str, learning_rate: float, multiplications: int, seed: int
) -> dict[str, Any]:
    """A classifier of at most this cost, whose label takes log₂ 10 bits."""
    width = (multiplications - 784 * LATENT_DIM) // (LATENT_DIM + 10)
    stages = {
        "linear projection": [(784, LATENT_DIM), (LATENT_DIM, width, 10)],
        "one hidden layer": [(784, multiplications // (784 + 10), 10)],
    }[variant]
    rng = np.random.default_rng(seed)
    weights = [baseline.initialize_layers(widths, rng) for widths in stages]
    weights = baseline.train_weights(
        baseline.compute_classifier_loss, weights, splits["training"], EPOCHS, learning_rate, rng
    )

    def send(x: np.ndarray) -> tuple[float, Any]:
        return math.log2(10), functools.reduce(lambda h, s: baseline.apply_layers(s, h), weights, x)

    return score_splits(splits, send)


def build_bottleneck(penalty: str) -> mine_ib.InformationBottleneck:
    hidden = [keras.layers.Dense(width, "relu") for width in HIDDEN]
    decoder = keras.Sequential([*hidden, keras.layers.Dense(10)])
    encoder = mine_ib.GaussianEncoder(None, LATENT_DIM, stddev=STDDEV)
    model = mine_ib.InformationBottleneck(encoder, decoder, 0.01, penalty)
    model.compile("adam", common.LOSS)
    model.build((None, 784))
    return model


get_compiled_bottleneck = functools.cache(build_bottleneck)
"""Each trial resets one model, which therefore compiles once."""


def count_multiplications(codec: mine_ib.Codec) -> int:
    """The mean cost of the linear encoder, the search, and the transforms of the candidates."""
    quantizer = codec.codebook.quantizer
    rank = np.average(quantizer.ranks, weights=quantizer.component_frequencies[:-1])
    search = 2 * len(quantizer.centroids) + 2 * quantizer.candidate_count * rank
    return round(LATENT_DIM * (784 + search))


def run_bottleneck(
    splits: Splits, variant: str, learning_rate: float, beta: float, seed: int
) -> dict[str, Any]:
    model = get_compiled_bottleneck(variant)
    keras.utils.set_random_seed(seed)
    for variable, initial in zip(model.variables, build_bottleneck(variant).variables, strict=True):
        variable.assign(initial.numpy())
    for variable in model.optimizer.variables:
        if "learning_rate" not in variable.name:
            variable.assign(np.zeros(variable.shape, variable.dtype))
    model.beta = beta
    decay = keras.callbacks.LearningRateScheduler(
        lambda epoch, _: baseline.get_learning_rate(learning_rate, epoch, EPOCHS)
    )
    model.fit(*splits["training"], baseline.BATCH_SIZE, EPOCHS, verbose=0, callbacks=[decay])

    def score_codec(**options: Any) -> dict[str, Any]:
        codec = mine_ib.fit_codec(model, splits["training"][0], seed=seed, **options)

        def send(x: np.ndarray) -> tuple[float, Any]:
            stream = codec.compress_stream(x)
            return 8 * len(stream) / len(x), codec.decode(codec.decompress_stream(stream))

        return score_splits(splits, send) | {"multiplications": count_multiplications(codec)}

    def predict_probabilities(codes: np.ndarray) -> Any:
        return keras.ops.softmax(model.decode(codes))

    return score_codec() | {
        "output_points": [
            score_codec(max_bytes=size, output_function=predict_probabilities)
            for size in (MAX_BYTES if beta == OUTPUT_BETA else ())
        ]
    }


def main() -> None:
    parser = common.make_parser(__doc__, quick=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments = parser.parse_args()
    data = common.load_dataset(arguments, "fashion_mnist")
    results = common.Results("codec_fashion", arguments)
    x, x_test = (a.reshape(-1, 784) / np.float32(255) for a, _ in (data.train, data.held_out))
    mean, y = x[:-VALIDATION_SAMPLES].mean(axis=0), data.train[1].astype(np.int32)
    splits = {
        "training": (x[:-VALIDATION_SAMPLES] - mean, y[:-VALIDATION_SAMPLES]),
        "validation": (x[-VALIDATION_SAMPLES:] - mean, y[-VALIDATION_SAMPLES:]),
        "test": (x_test - mean, data.held_out[1]),
    }
    methods: dict[str, Any] = {
        "factorized": (run_factorized, list(baseline.CODEC_LOSSES)),
        "codec": (run_bottleneck, ["vib", "mine"]),
        "label": (run_classifier, ["linear projection", "one hidden layer"]),
    }

    def run_trial(method: str, **settings: Any) -> dict[str, Any]:
        return methods[method][0](splits, **settings)

    def search_and_run(method: str, search: dict[str, Any], grid: list[dict[str, Any]]) -> Any:
        """Select by the validation objective at `search`, and return the rows of `grid`."""
        run_setting = functools.partial(results.run_experiment, run_trial, method=method)
        trials = [
            run_setting(variant=variant, learning_rate=rate, seed=0, **search)
            for variant, rate in itertools.product(methods[method][1], LEARNING_RATES)
        ]
        bit_weight = SEARCH_BETA * math.log(2)
        best = min(trials, key=lambda r: r["validation_loss"] + bit_weight * r["validation_bits"])
        selected = {name: best[name] for name in ("variant", "learning_rate")}
        return [run_setting(**selected, seed=s, **point) for s in arguments.seeds for point in grid]

    grid = [{"beta": beta} for beta in BETAS]
    search_and_run("factorized", {"beta": SEARCH_BETA}, grid)
    rows = search_and_run("codec", {"beta": SEARCH_BETA}, grid)
    cost = {"multiplications": max(p["multiplications"] for p in rows[0]["output_points"])}
    search_and_run("label", cost, [cost])


if __name__ == "__main__":
    main()
