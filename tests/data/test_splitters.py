import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mine_ib.data import splitters

RNG = np.random.default_rng


@given(
    st.integers(0, 999), st.integers(2, 4), st.lists(st.integers(1, 12), min_size=5, max_size=60)
)
def test_holdout_is_optimal_under_single_moves_and_swaps(seed, count, sizes):
    groups = np.repeat(np.arange(len(sizes)), np.add(sizes, 1))
    classes = np.unique(RNG(seed).geometric(0.5, len(groups)) % count, return_inverse=True)[1]
    is_holdout = splitters.select_holdout(groups, classes, 0.2, RNG(seed))
    assert not set(groups[is_holdout]) & set(groups[~is_holdout])

    def compute_cost(mask):
        totals = np.bincount(classes)
        return np.sum((np.bincount(classes, mask) - np.round(0.2 * totals)) ** 2 / totals)

    for removed, added in itertools.product(
        [-1, *set(groups[is_holdout])], [-1, *set(groups[~is_holdout])]
    ):
        assert (
            compute_cost(is_holdout)
            <= compute_cost(is_holdout ^ np.isin(groups, [removed, added])) + 1e-9
        )


@given(st.lists(st.integers(0, 5), min_size=50, max_size=400), st.integers(0, 5))
def test_singleton_groups_stratify_the_holdout_exactly(labels, pair_count):
    classes = np.sort(labels)
    groups = np.r_[np.arange(2 * pair_count) // 2, np.arange(pair_count, len(classes) - pair_count)]
    is_holdout = splitters.select_holdout(groups, classes, 0.2, RNG(0))
    assert np.abs(
        np.bincount(classes, is_holdout) - 0.2 * np.bincount(classes)
    ).max() <= 0.5 + bool(pair_count)


def test_holdout_rows_are_stable_because_stored_runs_resume_on_them():
    groups = np.r_[np.arange(30) // 3, np.arange(10, 30)]
    is_holdout = splitters.select_holdout(groups, np.arange(50) % 4 // 3, 0.2, RNG(0))
    assert np.flatnonzero(is_holdout).tolist() == [12, 13, 14, 18, 19, 20, 34, 39, 40, 48]
