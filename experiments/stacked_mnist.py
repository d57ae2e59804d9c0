"""MineGAN on Stacked MNIST (three digits, 1,000 modes), compared with the same GAN at β = 0."""

import dataclasses
import itertools
from typing import Any

import keras
import numpy as np
from keras import layers
from matplotlib import image
from scipy import stats

import mine_ib
from experiments import common
from experiments.building_blocks import ImagePCA, UniformNoise, make_gan_optimizer
from experiments.digit_classifier import DigitClassifier, scale_images, tile_images

IMAGE_SHAPE = (28, 28, 3)
MODE_COUNT = 1000
COMPONENT_COUNT = 32
CODE_DIM = 12
BATCH_SIZE = 100


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    beta: float
    noise_dim: int
    epochs: int
    training_sample_count: int
    evaluation_sample_count: int = 26_000
    filters: int = 64


CONFIGS = {
    "pixels": TrainingConfig(0.03, noise_dim=88, epochs=10, training_sample_count=128_000),
    "components": TrainingConfig(0.03, noise_dim=36, epochs=40, training_sample_count=200_000),
}
QUICK_OVERRIDES = {
    "epochs": 1,
    "training_sample_count": 200,
    "evaluation_sample_count": 200,
    "filters": 4,
}


def build_dense_networks(width: int = 192) -> tuple[keras.Model, keras.Model]:
    """A dense generator and discriminator for components, with layers shared by the channels."""
    generator = keras.Sequential([layers.Reshape((3, -1))])
    for _ in range(3):
        generator.add(layers.Dense(width))
        generator.add(layers.BatchNormalization(momentum=0.9))
        generator.add(layers.ReLU())
    generator.add(layers.Dense(COMPONENT_COUNT))
    channel_layers = [UniformNoise(0.4), *(layers.Dense(width, "leaky_relu") for _ in range(2))]
    joint_layers = [layers.Flatten(), layers.Dense(64, "leaky_relu"), layers.Dense(1)]
    return generator, keras.Sequential([*channel_layers, *joint_layers])


def build_generator(filters: int) -> keras.Model:
    """A DCGAN generator, whose feature maps have sides of 2, 4, 7, 14 and 28."""

    def make_activation_layers() -> list[layers.Layer]:
        return [layers.BatchNormalization(momentum=0.9), layers.ReLU()]

    def make_upsampling_layer(count: int, **options: Any) -> layers.Layer:
        return layers.Conv2DTranspose(count, 5, 2, "same", **options)

    return keras.Sequential(
        [
            layers.Dense(2 * 2 * 8 * filters),
            layers.Reshape((2, 2, 8 * filters)),
            *make_activation_layers(),
            make_upsampling_layer(4 * filters),
            *make_activation_layers(),
            make_upsampling_layer(2 * filters),
            layers.Cropping2D(((0, 1), (0, 1))),
            *make_activation_layers(),
            make_upsampling_layer(filters),
            *make_activation_layers(),
            make_upsampling_layer(3, activation="tanh"),
        ]
    )


def build_discriminator(filters: int) -> keras.Model:
    """A DCGAN discriminator, with batch normalisation after each convolution but the first."""
    model = keras.Sequential([layers.Conv2D(filters, 5, 2, "same", activation="leaky_relu")])
    for multiplier in (2, 4, 8):
        model.add(layers.Conv2D(multiplier * filters, 5, 2, "same"))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.LeakyReLU(0.2))
    model.add(layers.Flatten())
    model.add(layers.Dense(1))
    return model


def build_critic(filters: int) -> keras.Model:
    """A convolutional statistics network, which maps `[image, code]` to one score."""
    images, codes = keras.Input(IMAGE_SHAPE), keras.Input((CODE_DIM,))
    x = images
    for count in (filters // 4, filters // 2, filters):
        x = layers.Conv2D(count, 5, 2, "same", activation="elu")(x)
    x = layers.Concatenate()([layers.Flatten()(x), codes])
    for _ in range(2):
        x = layers.Dense(8 * filters, "elu")(x)
    return keras.Model([images, codes], layers.Dense(1)(x))


def build_gan(representation: str, config: TrainingConfig) -> mine_ib.MineGAN:
    """A compiled GAN for "pixels" or "components"."""
    options = {"noise_dim": config.noise_dim, "code_dim": CODE_DIM, "beta": config.beta}
    if representation == "components":
        steps = config.epochs * config.training_sample_count // BATCH_SIZE
        gan = mine_ib.MineGAN(*build_dense_networks(), **options)
        gan.compile(
            make_gan_optimizer(3e-3, steps, use_ema=True, ema_momentum=0.995),
            make_gan_optimizer(1e-3, steps),
        )
        return gan
    generator = build_generator(config.filters)
    discriminator = build_discriminator(config.filters)
    gan = mine_ib.MineGAN(generator, discriminator, critic=build_critic(config.filters), **options)
    gan.compile(*(keras.optimizers.Adam(2e-4, beta_1=0.5) for _ in range(3)))
    return gan


def stack_digits(digits: np.ndarray, sample_count: int, channel_axis: int = -1) -> np.ndarray:
    """`sample_count` random triples of `digits`, stacked along `channel_axis`."""
    indices = np.random.default_rng(0).integers(0, len(digits), (sample_count, 3))
    return np.stack([digits[channel_indices] for channel_indices in indices.T], channel_axis)


def measure_modes(classifier: DigitClassifier, samples: np.ndarray) -> dict[str, Any]:
    """The number of distinct digit triples, and their KL divergence from uniform in nats."""
    probabilities = np.stack([classifier(samples[..., channel]) for channel in range(3)], axis=1)
    counts = np.bincount(probabilities.argmax(axis=2) @ [100, 10, 1], minlength=MODE_COUNT)
    return {
        "modes": int((counts > 0).sum()),
        "kl": stats.entropy(counts, np.ones(MODE_COUNT)),
        "confidence": float(probabilities.max(axis=2).mean()),
    }


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--representation", choices=CONFIGS, default="pixels")
    parser.add_argument("--epochs", type=int, help="default: the representation's")
    parser.add_argument("--betas", type=float, nargs="+", help="default: the configured beta and 0")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments)
    results = common.Results("stacked_mnist", arguments)
    classifier = DigitClassifier(data, arguments.quick)
    digits = scale_images(data.train[0])
    representation = arguments.representation
    pca = ImagePCA(digits, COMPONENT_COUNT) if representation == "components" else None
    config = CONFIGS[representation]
    config = dataclasses.replace(config, epochs=arguments.epochs or config.epochs)
    cases = list(itertools.product(arguments.seeds, arguments.betas or [config.beta, 0.0]))
    if arguments.quick:
        config = dataclasses.replace(config, **QUICK_OVERRIDES)
        cases = cases[:1]

    def draw_real_samples(sample_count: int) -> np.ndarray:
        if pca is None:
            return stack_digits(digits, sample_count)
        return stack_digits(pca.encode_images(digits), sample_count, channel_axis=1)

    def convert_to_images(samples: np.ndarray) -> np.ndarray:
        return samples if pca is None else np.moveaxis(pca.decode_images(samples), 1, -1)

    def measure_real_digits(**_: Any) -> dict[str, Any]:
        images = convert_to_images(draw_real_samples(config.evaluation_sample_count))
        return {**measure_modes(classifier, images), "judge_accuracy": classifier.accuracy}

    def train_and_measure(beta: float, epochs: int, seed: int, **_: Any) -> dict[str, Any]:
        gan = build_gan(representation, dataclasses.replace(config, beta=beta))
        x = draw_real_samples(config.training_sample_count)
        history = gan.fit(x, batch_size=BATCH_SIZE, epochs=epochs, verbose=0).history
        images = convert_to_images(gan.generate(config.evaluation_sample_count, seed=seed))
        if seed == arguments.seeds[0]:
            path = results.directory / f"stacked_mnist_{representation}_beta{beta:g}.png"
            image.imsave(path, tile_images(images[:48], 12))
        return {**measure_modes(classifier, images), "mi": history["mi"][-1]}

    results.run_experiment(measure_real_digits, representation=representation, source="real digits")
    for seed, beta in cases:
        settings = {"beta": beta, "epochs": config.epochs, "seed": seed}
        results.run_experiment(
            train_and_measure, representation=representation, source="MineGAN", **settings
        )


if __name__ == "__main__":
    main()
