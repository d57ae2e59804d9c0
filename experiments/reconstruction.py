"""MineBiGAN's reconstructions of MNIST test digits, compared with the same networks at β = 0."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from matplotlib import image

import mine_ib
from experiments import common
from experiments.building_blocks import ImagePCA, UniformNoise, make_gan_optimizer
from experiments.digit_classifier import DigitClassifier, scale_images, tile_images

COMPONENT_COUNT = 40
LATENT_DIM = 36
WIDTH = 192
BETA = 10.0
BATCH_SIZE = 100
VARIANTS: dict[str, Any] = {
    "default": lambda: {"beta": BETA},
    "the paper's": lambda: {
        "critic": "separable",
        "reward_generator": False,
        "critic_noise": 0.0,
    },
    "β = 0": lambda: {"beta": 0.0},
}


def build_networks() -> tuple[keras.Model, keras.Model, keras.Model]:
    """Return the encoder, the generator and the discriminator."""

    def build_residual_network(input_dim: int, output_dim: int) -> keras.Model:
        x = keras.Input((input_dim,))
        hidden = keras.Sequential([layers.Dense(WIDTH, "relu") for _ in range(2)])(x)
        return keras.Model(x, layers.Dense(output_dim)(hidden) + layers.Dense(output_dim)(x))

    # The product f·g gives the discriminator a direct feature for the dependence of x and z.
    pair = [keras.Input((COMPONENT_COUNT,)), keras.Input((LATENT_DIM,))]
    f, g = (layers.Dense(WIDTH, "leaky_relu")(UniformNoise(0.3)(value)) for value in pair)
    logit = layers.Dense(1)(layers.Dense(WIDTH, "leaky_relu")(ops.concatenate([f, g, f * g], 1)))
    encoder = build_residual_network(COMPONENT_COUNT, LATENT_DIM)
    generator = build_residual_network(LATENT_DIM, COMPONENT_COUNT)
    return encoder, generator, keras.Model(pair, logit)


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments)
    results = common.Results("reconstruction", arguments)
    classifier = DigitClassifier(data, arguments.quick)
    digits = scale_images(data.train[0])
    pca = ImagePCA(digits, COMPONENT_COUNT)
    x = scale_images(data.held_out[0])
    labels = data.held_out[1]

    def run_setting(variant: str, epochs: int, seed: int) -> dict[str, Any]:
        gan = mine_ib.MineBiGAN(*build_networks(), **VARIANTS[variant]())
        steps = epochs * len(digits) // BATCH_SIZE
        gan.compile(
            make_gan_optimizer(1e-3, steps, use_ema=True, ema_momentum=0.995),
            make_gan_optimizer(2e-3, steps, weight_decay=3.0),
            keras.optimizers.Adam(3e-3),
        )
        gan.fit(pca.encode_images(digits), batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
        reconstructions = pca.decode_images(gan.reconstruct(pca.encode_images(x)))
        samples = pca.decode_images(gan.generate(len(x), seed=seed))
        if (variant, seed) == ("default", 0):
            grid = tile_images(np.r_[x[:16], reconstructions[:16], samples[:16]], 16)
            image.imsave(results.directory / "reconstruction.png", grid, cmap="gray")
        return {
            "class_kept": 100 * np.mean(classifier(reconstructions).argmax(axis=1) == labels),
            "squared_error": float(np.mean(((x - reconstructions) / 2) ** 2)),
            "sample_confidence": float(classifier(samples).max(axis=1).mean()),
        }

    if arguments.quick:
        results.run_experiment(run_setting, variant="default", epochs=1, seed=0)
        return
    for seed in range(3):
        for variant in VARIANTS:
            results.run_experiment(run_setting, variant=variant, epochs=arguments.epochs, seed=seed)


if __name__ == "__main__":
    main()
