"""The block-sparse linear map from expanded features to the means of the latent units."""

from typing import Any

import numpy as np
from keras import ops

from mine_ib.data.preprocessing import INDICATOR, LINE, RAMP
from mine_ib.saving.serialization import Float32Layer
from mine_ib.tabular.ensemble import FeatureExpansion, build_layout, convert_ramps_to_hats
from mine_ib.utils.tensors import Tensor

MAX_MEAN = 20.0
"""Soft limit on a unit's mean, in noise standard deviations, so that its grid can be finite."""

INITIAL_GAIN = 1.5
"""Initial standard deviation of a unit's mean, so that every channel starts above the noise."""

KNOT_GAIN = 2.0
"""Multiplier of the knot weights, which acts as a higher learning rate for nonlinear terms."""

_PADDING_FEATURE = (0, INDICATOR, -9, 0)
"""An indicator for an index that never occurs, so that its value is always 0."""


class ChannelMap(Float32Layer):
    """Computes each unit's mean as a weighted sum of the expanded features of its channel.

    The features are padded into blocks of equal size, so that one product serves all units. A unit
    with many features has several blocks. Saved weights are keyed by the name of this class.

    Args:
        features: The basis table of `TabularPreprocessor`, with one row per expanded feature.
        unit_features: For each unit, the indices of its rows in `features`.
    """

    def __init__(
        self, features: np.ndarray, unit_features: list[np.ndarray], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units = len(unit_features)
        self.block_size = round(np.mean([len(rows) for rows in unit_features])) or 1
        padded = [
            np.pad(rows, (0, -len(rows) % self.block_size), constant_values=-1)
            if len(rows)
            else np.full(self.block_size, -1)
            for rows in unit_features
        ]
        indices = np.concatenate(padded)
        self.layout = np.vstack([features, _PADDING_FEATURE])[indices]
        self.is_used = indices >= 0
        self.weight_units = np.repeat(np.arange(self.units), [len(rows) for rows in padded])
        self.expansion = FeatureExpansion(len(indices))
        self.kernel = self.add_weight(name="kernel", shape=(len(indices),), initializer="zeros")
        self.knot_gain = self.add_state("detail", value=KNOT_GAIN)
        self.built = True

    def configure_expansion(self, matrix: np.ndarray | None) -> None:
        """Set the basis functions, and centre them on the preprocessed rows `matrix` if passed."""
        self.expansion.layout.assign(build_layout(convert_ramps_to_hats(self.layout), matrix))

    def sample_kernel(self, rng: np.random.Generator) -> np.ndarray:
        """Return a kernel that is linear in each number, with a random mean for each category."""
        basis = self.layout[:, 1]
        unit_specs = np.unique(np.c_[self.weight_units, self.layout[:, 3]][self.is_used], axis=0)
        fan_in = np.bincount(unit_specs[:, 0], minlength=self.units)[self.weight_units]
        values = rng.standard_normal(len(basis))
        values[(basis == LINE) & (fan_in <= 1)] = 1
        values[(basis == RAMP) | ~self.is_used] = 0
        values = INITIAL_GAIN * values / np.sqrt(np.maximum(fan_in, 1))
        return values.astype("float32")

    def call(self, matrix: Tensor) -> Tensor:
        block_units = self.weight_units[:: self.block_size]
        gains = ops.where(self.layout[:, 1] == RAMP, self.knot_gain.value, 1.0)
        terms = self.expansion(matrix) * (self.kernel * gains)
        sums = ops.sum(ops.reshape(terms, (-1, len(block_units), self.block_size)), axis=2)
        if len(block_units) > self.units:
            sums = ops.transpose(ops.segment_sum(ops.transpose(sums), block_units, self.units))
        return sums * ops.rsqrt(1.0 + ops.square(sums / MAX_MEAN))
