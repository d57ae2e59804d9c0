"""Epoch times of a ResNet-50 and a BERT-base transformer, with and without the bottleneck."""

import dataclasses
import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import mine_ib
from benchmarks.fitting import BaselineModel
from benchmarks.timing import time_call, time_epoch
from experiments import common

LATENT_DIM = 256
CLASS_COUNT = 1000
VOCABULARY_SIZE = 30_522
VARIANTS = ("bottleneck", "plain")


@dataclasses.dataclass(frozen=True)
class BenchmarkConfig:
    """The sizes of the data and of the transformer. The defaults are BERT-base's."""

    batch_size: int = 64
    steps_per_epoch: int = 40
    repeat_count: int = 3
    image_size: int = 224
    sequence_length: int = 128
    block_count: int = 12
    head_count: int = 12
    head_dim: int = 64
    dropout_rate: float = 0.1


QUICK_CONFIG = BenchmarkConfig(4, 2, 1, 32, 8, block_count=1, head_count=2, head_dim=4)


def build_resnet(config: BenchmarkConfig) -> keras.Model:
    """Map uint8 images to 2,048 pooled features."""
    shape = (config.image_size, config.image_size, 3)
    resnet = keras.applications.ResNet50(False, weights=None, input_shape=shape, pooling="avg")
    return keras.Sequential([keras.Input(shape, dtype="uint8"), layers.Rescaling(1 / 255), resnet])


class PositionEmbedding(layers.Layer):
    """Adds a learned vector to each position of a sequence."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.embeddings = self.add_weight(input_shape[1:], "random_normal")

    def call(self, x: Any) -> Any:
        return x + self.embeddings


def build_transformer(config: BenchmarkConfig) -> keras.Model:
    """Map token ids to the first token's features, with post-normalised encoder blocks."""
    width = config.head_count * config.head_dim
    rate = config.dropout_rate

    def add_residual(residual: Any, update: Any) -> Any:
        return layers.LayerNormalization()(residual + layers.Dropout(rate)(update))

    tokens = keras.Input((config.sequence_length,), dtype="int32")
    x = PositionEmbedding()(layers.Embedding(VOCABULARY_SIZE, width)(tokens))
    x = layers.Dropout(rate)(layers.LayerNormalization()(x))
    for _ in range(config.block_count):
        attention = layers.MultiHeadAttention(config.head_count, config.head_dim, dropout=rate)
        x = add_residual(x, attention(x, x))
        x = add_residual(x, layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(tokens, x[:, 0])


BACKBONES: dict[str, Callable[[BenchmarkConfig], keras.Model]] = {
    "ResNet-50": build_resnet,
    "transformer": build_transformer,
}


def generate_data(backbone: keras.Model, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform random pixels or token ids for `backbone`, and uniform random labels."""
    rng = np.random.default_rng(0)
    spec = backbone.inputs[0]
    high = 256 if spec.dtype == "uint8" else VOCABULARY_SIZE
    x = rng.integers(high, size=(sample_count, *spec.shape[1:]), dtype=spec.dtype)
    return x, rng.integers(CLASS_COUNT, size=sample_count)


def build_model(backbone: keras.Model, variant: str) -> keras.Model:
    decoder = layers.Dense(CLASS_COUNT)
    if variant == "plain":
        logits = decoder(layers.Dense(LATENT_DIM)(backbone.outputs[0]))
        model = BaselineModel(keras.Model(backbone.inputs[0], logits))
    else:
        encoder = mine_ib.GaussianEncoder(backbone, LATENT_DIM)
        model = mine_ib.InformationBottleneck(encoder, decoder)
        model.compile("adam", common.LOSS, metrics=["accuracy"])
    model.set_expected_steps(10**6)  # Select the execution settings of a long fit.
    return model


def time_model(network: str, variant: str, config: BenchmarkConfig) -> dict[str, Any]:
    """Return the duration of the first `fit` call, which compiles, and the median epoch time."""
    backbone = BACKBONES[network](config)
    x, y = generate_data(backbone, config.batch_size * config.steps_per_epoch)
    model = build_model(backbone, variant)
    options = {"batch_size": config.batch_size}
    first_seconds = time_call(lambda: model.fit(x, y, verbose=0, **options))
    epochs = [time_epoch(model, x, y, **options) for _ in range(config.repeat_count)]
    result = {
        "parameter_count": backbone.count_params(),
        "batch_size": config.batch_size,
        "steps_per_epoch": config.steps_per_epoch,
        "first_seconds": first_seconds,
        "epoch_seconds": statistics.median(epochs),
        "all_epoch_seconds": epochs,
    }
    if variant == "plain":
        # With batch normalisation or dropout, the bottleneck's step includes this forward pass.
        passes = [
            time_call(lambda: model.evaluate(x, y, verbose=0, **options))
            for _ in range(1 + config.repeat_count)
        ]
        result["inference_seconds"] = statistics.median(passes[1:])
    return result


def main() -> None:
    parser = common.make_parser(__doc__, data=False)
    parser.add_argument("--networks", choices=BACKBONES, nargs="+", default=list(BACKBONES))
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=VARIANTS)
    arguments = parser.parse_args()
    cases = list(itertools.product(arguments.networks, arguments.variants))
    if len(cases) > 1:
        # In a shared process, the second model would reuse the first one's autotuned kernels.
        for network, variant in cases:
            command = [sys.executable, "-m", "benchmarks.large_networks", *sys.argv[1:]]
            subprocess.run([*command, "--networks", network, "--variants", variant], check=True)
        return
    [(network, variant)] = cases
    config = QUICK_CONFIG if arguments.quick else BenchmarkConfig()
    common.Results("speed_large_networks", arguments).run_experiment(
        lambda **_: time_model(network, variant, config),
        network=network,
        variant=variant,
        **{name: common.get_versions()[name] for name in ("backend", "device")},
    )


if __name__ == "__main__":
    main()
