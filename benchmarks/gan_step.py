"""Times a step of `MineGAN` against a compiled plain GAN with the same networks, on TensorFlow."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

import mine_ib
from benchmarks.timing import compare_timers, time_epoch
from experiments import gan_toys, stacked_mnist


class PlainGAN(keras.Model):
    """Updates both networks from one forward pass, which is the fastest form of the step."""

    def __init__(self, generator: keras.Model, discriminator: keras.Model, width: int) -> None:
        super().__init__()
        self.networks = [generator, discriminator]
        self.width = width
        self.optimizers = [keras.optimizers.Adam(5e-4, 0.5) for _ in range(2)]
        self.seed_generator = keras.random.SeedGenerator(0)
        discriminator(generator(ops.zeros((1, width))))
        for network, optimizer in zip(self.networks, self.optimizers, strict=True):
            optimizer.build(network.trainable_variables)
        self.compile(jit_compile=True, steps_per_execution=50)

    def train_step(self, x: Any) -> dict[str, Any]:
        import tensorflow as tf

        generator, discriminator = self.networks
        with tf.GradientTape(persistent=True) as tape:
            latent = keras.random.normal((ops.shape(x)[0], self.width), seed=self.seed_generator)
            fake = discriminator(generator(latent, training=True), training=True)
            losses = (
                ops.mean(ops.softplus(-fake)),
                ops.mean(ops.softplus(-discriminator(x, training=True)) + ops.softplus(fake)),
            )
        for network, optimizer, loss in zip(self.networks, self.optimizers, losses, strict=True):
            optimizer.apply(
                tape.gradient(loss, network.trainable_variables), network.trainable_variables
            )
        return {"generator_loss": losses[0], "discriminator_loss": losses[1]}


def make_pixel_networks() -> tuple[keras.Model, keras.Model]:
    def make_mlp(*widths: int) -> keras.Model:
        hidden = [keras.layers.Dense(width, "leaky_relu") for width in widths[:-1]]
        return keras.Sequential([*hidden, keras.layers.Dense(widths[-1])])

    return make_mlp(256, 384, 2352), make_mlp(384, 256, 1)


NETWORKS = {
    "25 Gaussians": (gan_toys.build_networks, 4, (50_000, 2)),
    "Stacked MNIST's components": (stacked_mnist.build_dense_networks, 48, (20_000, 3, 32)),
    "2,352 pixels": (make_pixel_networks, 64, (10_000, 2352)),
}


def compare_with_baseline(networks: str) -> dict[str, float]:
    make_networks, width, shape = NETWORKS[networks]
    data = np.random.default_rng(0).standard_normal(shape, np.float32)
    ours = mine_ib.MineGAN(*make_networks(), width // 2, width // 2)
    ours.compile()
    models = {"ours": ours, "plain": PlainGAN(*make_networks(), width)}
    return compare_timers(
        {k: functools.partial(time_epoch, m, data, batch_size=100) for k, m in models.items()}, 3
    )
