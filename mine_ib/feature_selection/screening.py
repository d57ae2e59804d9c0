"""Screening, which limits a table to the candidates that forward selection can afford."""

import numpy as np
from scipy import sparse

from mine_ib.feature_selection import regularization_path
from mine_ib.feature_selection.channel_subset import MAX_BATCH_VALUES, ChannelSubset
from mine_ib.feature_selection.problem import SelectionProblem

MAX_CANDIDATES = 32
"""Limit on the channels of forward selection, whose cost is quadratic in them."""

MAX_PATH_CHANNELS = 1000
"""Limit on the channels of a path. Among more, a channel needs a marginal effect to be found."""

MAX_SCREENING_ROWS = 20_000
"""The subsample from which the marginal effects are estimated."""

FINGERPRINT_SIZE = 8
"""The number of random projections that identify a duplicate column."""


def screen_channels(problem: SelectionProblem) -> np.ndarray:
    """Return up to `MAX_PATH_CHANNELS` channels without duplicates, the most promising first.

    Above `MAX_CANDIDATES`, the order alternates between that of a regularization path, which finds
    interactions, and that of the marginal effects, which is more reliable on few rows.
    """
    scores, fingerprints = _compute_marginal_statistics(problem)
    channels = np.sort(np.argsort(-scores, kind="stable")[:MAX_PATH_CHANNELS])
    fingerprints = fingerprints[channels]
    is_equal = np.isclose(fingerprints[:, None], fingerprints, rtol=1e-4).all(axis=2)
    channels = channels[~np.tril(is_equal, -1).any(axis=1)]
    order = channels[np.argsort(-scores[channels], kind="stable")]
    if len(order) <= MAX_CANDIDATES:
        return order
    config = regularization_path.PathConfig(final_count=MAX_CANDIDATES // 4, annealing_epochs=48)
    config = problem.limit_batch_size(config, len(channels))
    path = problem.fit_path(channels, problem.development_rows, config)
    path_order = regularization_path.rank_channels(path.snapshots)
    interleaved = np.c_[channels[path_order], order].ravel()
    return np.array(list(dict.fromkeys(interleaved)))


def rank_by_marginal_effect(problem: SelectionProblem) -> np.ndarray:
    """Return all channels, in descending order of their association with the target."""
    return np.argsort(-_compute_marginal_statistics(problem)[0], kind="stable")


def _compute_marginal_statistics(problem: SelectionProblem) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's score, and a fingerprint that is invariant to affine maps.

    The score sums the χ² statistics of the channel's features with the target, and is standardised
    by their degrees of freedom.
    """
    subset = ChannelSubset(problem.encoder, np.arange(len(problem.encoder.channels)))
    rows = problem.development_rows[:MAX_SCREENING_ROWS]
    y = problem.y[rows]
    if problem.classes:
        targets = sparse.csr_array((np.bincount(y)[y] ** -0.5, (np.arange(len(y)), y)))
    else:
        targets = sparse.csr_array((y - y.mean())[:, None] / np.sqrt(len(y)))
    directions = problem.rng.standard_normal((len(rows), FINGERPRINT_SIZE))
    products = sums = squares = projections = np.zeros(())
    batch_count = len(rows) * len(subset.basis) // MAX_BATCH_VALUES + 1
    for batch in np.array_split(np.arange(len(rows)), batch_count):
        features = subset.expand_features(problem.matrix[rows[batch]]).astype(float)
        products = products + targets[batch].T @ features
        sums = sums + features.sum(axis=0)
        squares = squares + np.square(features).sum(axis=0)
        projections = projections + features.T @ directions[batch]
    means = sums / len(rows)
    variances = np.maximum(squares / len(rows) - np.square(means), 1e-12)
    statistics = np.square(products - np.outer(targets.sum(axis=0), means)).sum(axis=0) / variances
    channels = subset.feature_channels
    excess = np.bincount(channels, statistics - max(problem.output_count - 1, 1))
    fingerprints = np.array([np.bincount(channels, np.abs(values)) for values in projections.T])
    return excess / np.sqrt(np.bincount(channels)), fingerprints.T
