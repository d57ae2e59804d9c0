"""The jackknife and the tests of contingency tables, against reference implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mutual_info_score

from mine_ib.mutual_info import discrete, histogram
from mine_ib.mutual_info.binning import BinnedVariable
from mine_ib.mutual_info.variables import Variable

make_rng = np.random.default_rng


def make_categorical(symbols):
    return Variable(symbols[:, None], np.array([True]))


@given(st.integers(0, 999), st.integers(2, 6), st.integers(1, 3))
def test_jackknife_matches_explicit_leave_one_group_out(seed, levels, size):
    x, y = make_rng(seed).integers(0, levels, (2, 30 * size))
    groups = np.arange(len(x)) // size
    entropies = [discrete.compute_jackknife_entropy(s, groups).mean() for s in (x, y, 6 * x + y)]
    held_out = [mutual_info_score(x[groups != g], y[groups != g]) for g in range(30)]
    expected = 30 * mutual_info_score(x, y) - 29 * np.mean(held_out)
    assert np.dot([1, 1, -1], entropies) == pytest.approx(expected, abs=1e-9)


def test_count_matches_explicit_leave_one_group_out():
    x, noise = make_rng(0).integers(0, 3, (2, 120))
    y = np.maximum(x, noise)
    groups = np.arange(120) // 4
    held_out = [mutual_info_score(x[groups != g], y[groups != g]) for g in range(30)]
    expected = 30 * mutual_info_score(x, y) - 29 * np.mean(held_out)
    result = discrete.count_information(make_categorical(x), make_categorical(y), None, groups)
    assert result.values.mean() == pytest.approx(expected, abs=1e-9)


def test_permutation_test_matches_fisher_exact_test():
    x = np.repeat([0, 0, 1, 1], [30, 20, 20, 30])
    y = np.repeat([0, 1, 0, 1], [30, 20, 20, 30])
    p_values = [discrete.run_permutation_test(x, y, 0 * x, make_rng(seed)) for seed in range(10)]
    expected = stats.fisher_exact([[30, 20], [20, 30]]).pvalue
    assert np.mean(p_values) == pytest.approx(expected, rel=0.2)


def test_g_test_matches_scipy_after_williams_correction():
    x = np.repeat([0, 0, 1, 1], [30, 20, 20, 30])
    y = np.repeat([0, 1, 0, 1], [30, 20, 20, 30])
    bins = [BinnedVariable(make_categorical(symbols)).bins for symbols in (x, y)]
    statistic = stats.chi2_contingency([[30, 20], [20, 30]], False, "log-likelihood").statistic
    expected = stats.chi2.sf(statistic / (1 + 3 * 3 / 600), 1)
    assert histogram.run_contingency_tests(*bins) == pytest.approx(expected)
