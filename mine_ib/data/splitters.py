"""Stratified, grouped holdout splits and folds.

scikit-learn's `StratifiedGroupKFold` loops over the groups in Python and offers only fractions of
1 / k. Stored runs also resume only on an identical split, so the selected rows must not change.
"""

from typing import Any

import numpy as np

TARGET_BIN_COUNT = 10
"""A continuous target is stratified by this many quantile bins."""

MAX_SWAP_CANDIDATES = 300
"""Groups are swapped within chunks of this size, because the search is quadratic in it."""


def bin_target(target: np.ndarray) -> np.ndarray:
    """Return the quantile bin index of each value of a continuous target."""
    edges = np.quantile(target, np.linspace(0, 1, TARGET_BIN_COUNT + 1)[1:-1])
    return np.searchsorted(edges, target)


def select_holdout(
    groups: np.ndarray, classes: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of about `fraction` of the rows of each class, without dividing a group.

    Args:
        groups: The zero-based group id of each row.
        classes: The zero-based class or stratum of each row.
        fraction: The fraction of the rows to hold out.
        rng: The source of randomness.
    """
    from scipy.sparse import coo_array

    class_sizes = np.bincount(classes)
    is_singleton = np.bincount(groups)[groups] == 1
    is_holdout = np.zeros(len(groups), bool)
    if not is_singleton.all():
        ids = np.unique(groups[~is_singleton], return_inverse=True)[1]
        shape = (ids.max() + 1, len(class_sizes))
        counts = coo_array((np.ones(len(ids)), (ids, classes[~is_singleton])), shape).tocsr()
        singleton_counts = np.bincount(classes[is_singleton], minlength=len(class_sizes))
        is_holdout[~is_singleton] = _select_groups(counts, fraction, singleton_counts, rng)[ids]
    # Singleton groups fill the remaining deficit of each class.
    deficits = np.round(fraction * class_sizes) - np.bincount(classes, is_holdout)
    shuffled = rng.permutation(np.flatnonzero(is_singleton))
    shuffled = shuffled[np.argsort(classes[shuffled], kind="stable")]
    labels = classes[shuffled]
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
    is_holdout[shuffled] = rank_in_class < deficits[labels]
    return is_holdout


def assign_folds(
    groups: np.ndarray, classes: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the fold index of each row, assigning groups round-robin by size and class."""
    first_rows = np.unique(groups, return_index=True)[1]
    order = np.lexsort((rng.random(len(first_rows)), classes[first_rows], -np.bincount(groups)))
    return np.argsort(order)[groups] % fold_count


def _select_groups(
    class_counts: Any, fraction: float, singleton_counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of groups, by local search over moves and swaps from a random selection.

    Args:
        class_counts: Sparse matrix of row counts, of shape (groups, classes).
        fraction: The fraction of each class to select.
        singleton_counts: For each class, the deficit that singleton groups can fill at no cost.
        rng: The source of the initial selection.
    """
    class_sizes = np.asarray(class_counts.sum(axis=0)).ravel() + singleton_counts
    targets = np.round(fraction * class_sizes)

    def compute_cost(counts: np.ndarray) -> np.ndarray:
        errors = counts - np.clip(counts, targets - singleton_counts, targets)
        return np.sum(np.square(errors) / np.maximum(class_sizes, 1), axis=-1)

    order = rng.permutation(class_counts.shape[0])
    is_selected = np.zeros(len(order), bool)
    is_selected[order[: round(fraction * len(order))]] = True
    counts = class_counts.T @ is_selected.astype(float)
    for chunk in np.array_split(order, -(-len(order) // MAX_SWAP_CANDIDATES)):
        # A swap with the appended empty group is a single move.
        rows = np.vstack([class_counts[chunk].toarray(), np.zeros(len(class_sizes))])
        while (cost := compute_cost(counts)) > 0:
            removable = np.flatnonzero(np.r_[is_selected[chunk], True])
            addable = np.flatnonzero(np.r_[~is_selected[chunk], True])
            costs = np.array([compute_cost(counts - rows[i] + rows[addable]) for i in removable])
            if costs.min() >= cost - 1e-12:
                break
            removal, addition = np.unravel_index(costs.argmin(), costs.shape)
            swapped = np.array([removable[removal], addable[addition]])
            counts = counts - rows[swapped[0]] + rows[swapped[1]]
            is_selected[chunk[swapped[swapped < len(chunk)]]] ^= True
    return is_selected
