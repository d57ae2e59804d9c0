"""The NumPy form of some channels of a `FeatureEncoder`: their features and their code means."""

import numpy as np

from mine_ib.feature_selection.channel_map import MAX_MEAN
from mine_ib.feature_selection.encoder import FeatureEncoder
from mine_ib.tabular.ensemble import expand_features

MAX_BATCH_VALUES = 2**22
"""Limit on the expanded features of an inference batch, which bounds the memory use."""


class ChannelSubset:
    """Computes what the encoder's `ChannelMap` computes, for the units of `channels` only.

    Args:
        encoder: Provides the layout of the features. Its weights are not read.
        channels: Channel indices of `encoder`.

    Attributes:
        channels: Those indices, in ascending order.
        units: The encoder's indices of their latent units.
        unit_channels: For each of `units`, its index in `channels`.
        kernel_indices: For each feature, its index in the kernel of the `ChannelMap`.
        feature_units: For each feature, its index in `units`.
        basis: For each feature, `LINE`, `RAMP` or `INDICATOR`.
    """

    def __init__(self, encoder: FeatureEncoder, channels: np.ndarray) -> None:
        head = encoder.mean_head
        self.channels = np.sort(channels)
        self.units = np.flatnonzero(np.isin(encoder.unit_channels, channels))
        self.unit_channels = np.searchsorted(self.channels, encoder.unit_channels[self.units])
        # A unit without features keeps one padding feature, so that no segment is empty.
        is_kept = head.is_used | (np.diff(head.weight_units, prepend=-1) > 0)
        self.kernel_indices = np.flatnonzero(np.isin(head.weight_units, self.units) & is_kept)
        self.feature_units = np.searchsorted(self.units, head.weight_units[self.kernel_indices])
        self.basis = head.layout[self.kernel_indices, 1]
        self._unit_starts = np.searchsorted(self.feature_units, np.arange(len(self.units)))
        self._layout = head.expansion.layout.numpy()[:, self.kernel_indices]

    @property
    def feature_channels(self) -> np.ndarray:
        return self.unit_channels[self.feature_units]

    def expand_features(self, matrix: np.ndarray) -> np.ndarray:
        """Return the centred features of preprocessed rows, as `FeatureExpansion` does."""
        return expand_features(self._layout, matrix)

    def project_features(
        self, features: np.ndarray, kernel: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the code means, and their derivatives with respect to the weighted sums."""
        sums = features * kernel
        if len(kernel) > len(self.units):
            sums = np.add.reduceat(sums, self._unit_starts, axis=1)
        factors = 1 / np.sqrt(1 + np.square(sums / MAX_MEAN))
        return sums * factors, factors * factors * factors

    def compute_means(self, matrix: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        batches = np.array_split(matrix, len(matrix) * len(kernel) // MAX_BATCH_VALUES + 1)
        return np.concatenate(
            [self.project_features(self.expand_features(batch), kernel)[0] for batch in batches]
        )
