"""Linear extrapolation of a regression outside the range of its training rows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import ops

from mine_ib.data.preprocessing import LINE, FeatureSpec, TabularPreprocessor
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.utils.tensors import Tensor

MAX_Z_SCORE = 1e9
"""Keeps an extreme input, and its square, finite in float32."""


class _UnclippedSpec(FeatureSpec):
    """A number whose z-score is not clipped near the training range."""

    def encode_values(self, values: np.ndarray) -> Iterator[np.ndarray]:
        _, *other_columns = super().encode_values(values)
        limit = MAX_Z_SCORE * self.scale
        yield np.nan_to_num(np.clip(values - self.center, -limit, limit)) / self.scale
        yield from other_columns


def remove_clipping(preprocessor: TabularPreprocessor) -> TabularPreprocessor:
    """Return a preprocessor for a backbone whose `LinearTrend` does the clipping."""
    specs = tuple(
        _UnclippedSpec(**vars(spec)) if spec.knots and spec.scale else spec
        for spec in preprocessor.slots
    )
    return dataclasses.replace(preprocessor, slots=specs)


@register_serializable
class LinearTrend(Float32Layer):
    """Splits each number into its value within the training range and a linear term of the excess.

    A network's slope at the boundary of its data is arbitrary, so a linear model's is used.

    Args:
        width: The number of columns of the preprocessor's matrix.
    """

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.limits = self.add_state("limits", (2, width))
        self.slopes = self.add_state("slopes", (width, 1))
        self.built = True

    def set_trend(self, matrix: np.ndarray, features: np.ndarray, kernel: np.ndarray) -> None:
        """Take the range from the training `matrix`, and the slopes from a linear model.

        Args:
            matrix: The preprocessed training rows.
            features: Rows of the preprocessor's basis table.
            kernel: The linear model's weights, with a row for each of `features`.
        """
        lines = np.flatnonzero(features[:, 1] == LINE)
        columns = features[lines, 0]
        limits = np.repeat([[-MAX_Z_SCORE], [MAX_Z_SCORE]], self.width, axis=1)
        limits[:, columns] = matrix.min(axis=0)[columns], matrix.max(axis=0)[columns]
        slopes = np.zeros((self.width, 1), "float32")
        slopes[columns] = kernel[lines]
        self.limits.assign(limits.astype("float32"))
        self.slopes.assign(slopes)

    def call(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Return the clipped matrix, and the term to add to the scores of its rows."""
        matrix = ops.cast(matrix, "float32")
        clipped = ops.minimum(ops.maximum(matrix, self.limits[0]), self.limits[1])
        return clipped, ops.matmul(matrix - clipped, self.slopes)
