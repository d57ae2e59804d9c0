"""A convolutional classifier for evaluating generated digits, and image conversions."""

import functools

import keras
import numpy as np
from keras import layers

from experiments import common
from mine_ib import datasets
from mine_ib.saving import atomic_io


def scale_images(images: np.ndarray) -> np.ndarray:
    """Convert uint8 pixels to 28 × 28 float images in [-1, 1]."""
    return images.reshape(-1, 28, 28).astype("float32") / 127.5 - 1


class DigitClassifier:
    """Maps scaled images to class probabilities. Trained on first use, and cached in runs/."""

    def __init__(self, data: datasets.Dataset, quick: bool) -> None:
        self.data = data
        self.epochs = 1 if quick else 3
        self.file = common.ROOT / f"runs/digit-classifier-{len(data.train[0])}.keras"

    @functools.cached_property
    def model(self) -> keras.Model:
        if self.file.exists():
            return atomic_io.load_model(self.file)
        hidden = [
            layers.Conv2D(24, 5, 2, "same", activation="relu"),
            layers.Conv2D(48, 5, 2, "same", activation="relu"),
        ]
        head = [
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(128, "relu"),
            layers.Dense(10, "softmax"),
        ]
        model = keras.Sequential(
            [keras.Input((28, 28)), layers.Reshape((28, 28, 1)), *hidden, *head]
        )
        x, y = self.data.train
        decay = keras.optimizers.schedules.CosineDecay(3e-3, self.epochs * len(x) // 64)
        model.compile(keras.optimizers.Adam(decay), "sparse_categorical_crossentropy")
        model.fit(scale_images(x), y, batch_size=64, epochs=self.epochs, verbose=0)
        self.file.parent.mkdir(exist_ok=True)
        with atomic_io.write_atomically(self.file) as temporary_file:
            model.save(temporary_file)
        return model

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.model.predict(images, batch_size=1000, verbose=0)

    @property
    def accuracy(self) -> float:
        x, y = self.data.held_out
        return 100 * float(np.mean(self(scale_images(x)).argmax(axis=1) == y))


def tile_images(images: np.ndarray, column_count: int) -> np.ndarray:
    """Tile images in [-1, 1] into one image in [0, 1] that is `column_count` images wide."""
    grid = images.reshape(-1, column_count, *images.shape[1:]).swapaxes(1, 2)
    return np.clip(grid.reshape(-1, column_count * 28, *images.shape[3:]) / 2 + 0.5, 0, 1)
