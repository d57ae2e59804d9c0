"""Layers, preprocessing and an optimizer that several experiments use."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops
from sklearn.decomposition import PCA

from mine_ib.ops import sampling


class UniformNoise(keras.layers.Layer):
    """Adds noise in training. Keras's `GaussianNoise` would double an epoch's time on a CPU."""

    def __init__(self, stddev: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = math.sqrt(12) * stddev
        self.seed_generator = keras.random.SeedGenerator()

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, x: Any, training: bool = False) -> Any:
        if not training:
            return x
        return x + self.width * (sampling.sample_uniform(ops.shape(x), self.seed_generator) - 0.5)


class RandomShift(keras.layers.Layer):
    """In training, translates each image by up to `max_shift` pixels, with edge padding."""

    def __init__(self, max_shift: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_shift = max_shift
        self.seed_generator = keras.random.SeedGenerator()

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, x: Any, training: bool = False) -> Any:
        for axis in (1, 2) if training else ():
            shift = ops.round(
                self.max_shift
                * (2 * sampling.sample_uniform((ops.shape(x)[0], 1), self.seed_generator) - 1)
            )
            indices = ops.clip(
                ops.arange(x.shape[axis]) + ops.cast(shift, "int32"), 0, x.shape[axis] - 1
            )
            x = ops.take_along_axis(x, ops.expand_dims(indices, 3 - axis), axis)
        return x


class ImagePCA:
    """Projects images onto `count` principal components, which makes a GAN's step cheaper."""

    def __init__(self, images: np.ndarray, count: int) -> None:
        self.shape = images.shape[1:]
        self.pca = PCA(count, random_state=0).fit(images.reshape(len(images), -1))
        self.scale = np.sqrt(self.pca.explained_variance_.mean())

    def encode_images(self, images: np.ndarray) -> np.ndarray:
        return self.pca.transform(images.reshape(len(images), -1)) / self.scale

    def decode_images(self, components: np.ndarray) -> np.ndarray:
        """Reconstruct images in [-1, 1] from the components on the last axis."""
        pixels = self.pca.inverse_transform(
            self.scale * components.reshape(-1, self.pca.n_components)
        )
        return np.clip(pixels, -1, 1).reshape(*components.shape[:-1], *self.shape)


def make_gan_optimizer(learning_rate: float, steps: int, **options: Any) -> keras.optimizers.Adam:
    """Return Adam with cosine decay and no momentum, which would amplify a GAN's oscillations."""
    decay = keras.optimizers.schedules.CosineDecay(learning_rate, steps, alpha=0.02)
    return keras.optimizers.Adam(decay, beta_1=0.0, beta_2=0.99, **options)
