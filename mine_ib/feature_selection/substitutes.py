"""The search for redundant columns, which can substitute for each other."""

import numpy as np

from mine_ib.feature_selection.channel_subset import ChannelSubset
from mine_ib.feature_selection.encoder import FeatureEncoder


def find_substitutes(
    encoder: FeatureEncoder,
    subset: ChannelSubset,
    means: np.ndarray,
    bits: np.ndarray,
    x: np.ndarray,
    max_targets: int = 30,
    min_bits: float = 0.05,
    min_r_squared: float = 0.8,
    ridge: float = 0.1,
) -> list[tuple[str, ...]]:
    """For each channel, name the channels that predict its code or whose code it predicts.

    Args:
        encoder: Defines all channels.
        subset: The channels that have codes.
        means: Their code means for `x`.
        bits: The rate of each channel.
        x: Preprocessed rows. A ridge regression is fitted on one half and scored on the other.
        max_targets: Only this many highest-rate codes are predicted, which bounds the cost.
        min_bits: A code with a lower rate is mostly noise, and is not predicted.
        min_r_squared: The fraction of a code's variance that a substitute must explain.
        ridge: A small penalty, since the basis functions of a channel are collinear.
    """
    names = encoder.channels
    targets = [channel for channel in np.argsort(-bits)[:max_targets] if bits[channel] > min_bits]
    unit_channels = encoder.unit_channels[subset.units]
    is_target = np.isin(unit_channels, targets)
    target_channels = unit_channels[is_target]
    means = means[:, is_target]
    train_means, test_means = np.split(means - means.mean(axis=0), [len(x) // 2])
    total_squares = np.bincount(target_channels, np.square(test_means).sum(axis=0))
    all_channels = ChannelSubset(encoder, np.arange(len(names)))
    boundaries = np.searchsorted(all_channels.feature_channels, np.arange(1, len(names)))
    channel_features = np.split(all_channels.expand_features(x), boundaries, axis=1)
    substitutes: list[set[int]] = [set() for _ in names]
    for channel, features in enumerate(channel_features):
        train, test = np.split(features.astype(float), [len(x) // 2])
        gram = train.T @ train + ridge * np.eye(train.shape[1])
        residuals = test_means - test @ np.linalg.solve(gram, train.T @ train_means)
        residual_squares = np.bincount(target_channels, np.square(residuals).sum(axis=0))
        is_predicted = residual_squares < (1 - min_r_squared) * total_squares
        for other in set(np.flatnonzero(is_predicted).tolist()) - {channel}:
            substitutes[channel].add(other)
            substitutes[other].add(channel)
    return [tuple(names[other] for other in sorted(others)) for others in substitutes]
