"""The folds, and the arithmetic of the bounds on three rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mine_ib.data.dependence import SampleGroups
from mine_ib.mutual_info import cross_fitting, scoring


@given(st.lists(st.integers(1, 30), min_size=10, max_size=60), st.integers(0, 99))
def test_training_validation_and_test_rows_have_disjoint_groups(sizes, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    folds = cross_fitting.split_folds(SampleGroups(groups), rng)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(groups)))
    for fold in folds:
        validation = np.concatenate([split.validation for split in fold.splits])
        assert len(set(validation)) == len(validation)
        pairs = groups[fold.test[fold.swap_units >= 0]].reshape(-1, 2)
        assert len(pairs) > 0
        assert (pairs[:, 0] != pairs[:, 1]).all()
        for split in fold.splits:
            subsets = [set(groups[rows]) for rows in (split.training, split.validation, fold.test)]
            assert min(map(len, subsets)) >= 2
            assert sum(map(len, subsets)) == len(set.union(*subsets)) == len(sizes)


@pytest.mark.parametrize(
    ("method", "negative", "expected"),
    [
        ("dv", 2, np.log(8 / 2)),
        ("mine", 2, np.log(8 / 2)),
        ("smile", np.exp(7), np.log(8) - 5),
        ("nwj", 2, np.log(8) - 2 / np.e),
        ("js", 2, np.log(8) + 1 - 2),
        ("infonce", 2, np.log(8 / 4 * (1 - 0.2 / 3) + 0.2 / 3)),
    ],
)
def test_bound_matches_its_formula(method, negative, expected):
    scores = np.log(np.where(np.eye(3), 8.0, negative))
    result = scoring.score_rows(lambda rows: scores, np.arange(3), method=method)
    np.testing.assert_allclose(result.bound, expected, rtol=1e-6)
