"""Random views of digit images, in one layer that XLA can compile."""

import math
from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("experiments")
class RandomDigitView(keras.layers.Layer):
    """Applies a random affine map to images of shape (samples, size, size), and drops pixels.

    The rotation and shear are within ±15°, the scale within 0.9 to 1.1, and each shift within a
    tenth of the image. A fifth of the pixels are then set to zero.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator()

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def call(self, images: Any, training: bool = False) -> Any:
        size = images.shape[1]
        pixels = ops.reshape(images, (-1, size * size))
        if not training:
            return images
        draws = keras.random.uniform((5, ops.shape(images)[0], 1), -1, 1, seed=self.seed_generator)
        angle, shear = math.radians(15) * draws[0], math.radians(15) * draws[1]
        scale = 1 + 0.1 * draws[2]
        center = (size - 1) / 2
        index = ops.arange(size * size)
        row, column = (ops.cast(v, "float32")[None] - center for v in (index // size, index % size))
        column = column + ops.tan(shear) * row
        sine, cosine = ops.sin(angle) / scale, ops.cos(angle) / scale
        source = [
            ops.round(position + center + 0.1 * size * shift)
            for position, shift in (
                (cosine * row - sine * column, draws[3]),
                (sine * row + cosine * column, draws[4]),
            )
        ]
        clipped = [ops.clip(position, 0, size - 1) for position in source]
        is_inside = ops.logical_and(*map(ops.equal, source, clipped, strict=True))
        indices = ops.cast(clipped[0] * size + clipped[1], "int32")
        is_kept = keras.random.uniform(ops.shape(pixels), seed=self.seed_generator) > 0.2
        warped = ops.take_along_axis(pixels, indices, axis=1)
        view = ops.where(ops.logical_and(is_inside, is_kept), warped, 0.0)
        return ops.reshape(view, (-1, size, size))
