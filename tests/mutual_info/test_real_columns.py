"""`estimate_mi` on realistic column types and row orders. `benchmarks.levels` uses more seeds."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from benchmarks import levels, tasks
from mine_ib import estimate_mi, synthetic
from mine_ib.mutual_info.neural import default_estimator

make_rng = np.random.default_rng
GAUSSIAN = synthetic.gaussian(3000, 0.8)


@pytest.fixture
def short_training(monkeypatch):
    """For tests whose assertions do not depend on a converged network."""
    config = dataclasses.replace(default_estimator.TRAINING, max_rounds=2)
    monkeypatch.setattr(default_estimator, "TRAINING", config)


def approximate_nats(expected):
    return pytest.approx(expected, rel=0.03, abs=0.04)


def compute_entropy(values):
    return stats.entropy(np.unique(values, return_counts=True)[1])


def is_covered(result, expected):
    return result.interval[0] <= expected <= result.interval[1]


@pytest.mark.parametrize("rows", [200, 5000])
def test_imbalanced_strings_and_their_codes_give_the_entropy(rows):
    probabilities = 0.7 ** np.arange(16)
    code = make_rng(0).choice(16, rows, p=probabilities / probabilities.sum())
    names = ["<=50K", "?", "30-39", "NA", *"abcdefghijkl"]
    result = estimate_mi(np.array(names)[code], code)
    assert result.counted
    assert compute_entropy(code) - 0.01 < result.nats <= compute_entropy(code) + 1e-9
    assert is_covered(result, stats.entropy(probabilities))


def test_numeric_range_labels_are_categories():
    is_high = make_rng(0).random(500) < 0.3
    result = estimate_mi(np.where(is_high, ">50K", "<=50K"), is_high)
    assert result.nats == pytest.approx(compute_entropy(is_high))


def test_relu_and_its_sign_have_one_bit():
    x = np.maximum(make_rng(0).standard_normal(5000), 0)
    result = estimate_mi(x, x > 0)
    assert result.nats == approximate_nats(math.log(2))
    assert result.p_value <= 0.001
    assert result.interval[1] < 0.71
    assert not result.unbounded


@pytest.mark.contract
@pytest.mark.long
def test_censored_pair_has_one_estimate_as_integers_or_decimals():
    x, y = (np.maximum(values, np.quantile(values, 0.3)) for values in GAUSSIAN[:2])
    cents = estimate_mi(np.round(100 * x).astype(int), np.round(100 * y).astype(int))
    assert cents.nats == approximate_nats(0.429)
    assert estimate_mi(x.round(2), y.round(2)).nats == pytest.approx(cents.nats, abs=0.01)
    assert estimate_mi(x, y).nats == approximate_nats(0.429)


def test_resolves_point_masses():
    rng = make_rng(0)
    x = rng.integers(1, 101, 20_000) * (rng.random(20_000) < 0.1)
    y = rng.random(20_000) < np.where(x == 0, 0.2, np.where(x % 2, 0.9, 0.05))
    assert estimate_mi(x, y).nats == pytest.approx(0.06, abs=0.01)
    sample = tasks.TASKS["spiky amounts"](5000, 0)
    assert estimate_mi(sample.x, sample.y).nats == approximate_nats(sample.nats)


@pytest.mark.usefixtures("short_training")
def test_sparse_table_uses_a_critic():
    sample = tasks.make_table_task(0.9 * np.eye(300) + 0.1 / 300, as_text=True)(4000, 0)
    result = estimate_mi(sample.x, sample.y)
    assert not result.counted
    assert result.nats == approximate_nats(sample.nats)
    assert is_covered(result, sample.nats)


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.usefixtures("short_training")
def test_recovers_low_rank_dependence_in_wide_inputs(noise):
    rng = make_rng(0)
    a = rng.standard_normal((2000, 3))
    x, y = (
        source @ rng.standard_normal((3, width)) + noise * rng.standard_normal((2000, width))
        for source, width in ((a, 40), (a + rng.standard_normal(a.shape), 300))
    )
    assert estimate_mi(x, y).nats == pytest.approx(1.040, abs=0.06)


def test_detects_a_small_difference_of_skewed_columns():
    rng = make_rng(0)
    level = 30 * rng.lognormal(size=3000)
    change = GAUSSIAN.x[:, 0]
    assert estimate_mi(np.c_[level, level + change], GAUSSIAN.y).nats == approximate_nats(
        GAUSSIAN.nats
    )


@pytest.mark.parametrize(
    "rows", [200, *(pytest.param(rows, marks=pytest.mark.slow) for rows in (1000, 10_000))]
)
def test_interval_includes_the_critic_bias(rows):
    sample = tasks.sample_uniform_noise(rows, 0)
    result = estimate_mi(sample.x, sample.y)
    assert is_covered(result, 1.709)
    assert np.ptp(result.interval) < 16 / math.sqrt(rows)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] if "product" in case else [])
        for case in levels.INDEPENDENT
    ],
)
def test_independent_data_are_not_significant(case):
    result = estimate_mi(**levels.INDEPENDENT[case](make_rng(0)))
    assert result.p_value > 0.01
    assert result.interval[0] < 0.01
    is_series = any(word in case for word in ("AR(1)", "walks", "sticky", "cycles", "clusters"))
    assert ("order of the rows" in str(result)) == is_series
    assert is_series or "groups" in case or result.nats < 0.04


@pytest.mark.parametrize("case", levels.DEPENDENT)
def test_dependent_data_are_significant(case):
    assert estimate_mi(**levels.DEPENDENT[case](make_rng(0))).p_value <= 0.01


def test_correlated_series_match_the_closed_form_and_groups_disable_time_blocks():
    arguments = levels.make_series_case(0.9, 0.8)(make_rng(0))
    result = estimate_mi(**arguments)
    rho = np.corrcoef(*(np.ravel(arguments[s]) for s in "xy"))
    assert result.nats == pytest.approx(-0.5 * np.log1p(-(rho[0, 1] ** 2)), abs=0.03)
    assert result.interval[0] < 0.511 < result.interval[1]
    assert estimate_mi(**arguments, groups=False).notes == ()


def test_sorted_rows_are_not_treated_as_a_time_series():
    x, y, nats = synthetic.gaussian(5000, 0.8, pairs=2)
    for key in (x[:, 1], -y[:, 0]):
        result = estimate_mi(x[np.argsort(key)], y[np.argsort(key)])
        assert result.nats == approximate_nats(nats)
        assert result.notes == ()


def test_conditioning_on_x_gives_zero():
    for condition in (GAUSSIAN.x, np.c_[-3 * GAUSSIAN.x, GAUSSIAN.y[::-1]]):
        result = estimate_mi(GAUSSIAN.x, GAUSSIAN.y, given=condition)
        assert (result.nats, result.interval, result.unbounded) == (0, (0, 0), False)


@pytest.mark.parametrize("transform", [np.sign, np.asarray])
def test_detects_purely_conditional_dependence(transform):
    x, z = make_rng(0).standard_normal((2, 3000))
    result = estimate_mi(transform(x), x * z > 0, given=transform(z))
    assert result.nats == pytest.approx(math.log(2), abs=0.06)
    assert result.p_value <= 0.001


def test_relu_layer_is_unbounded_only_without_noise():
    rng = make_rng(0)
    x = rng.standard_normal((2000, 10)).astype("float32")
    y = np.maximum(x @ rng.standard_normal((10, 20)).astype("float32") + 1, 0)
    result = estimate_mi(x, y)
    assert (result.unbounded, result.rests_on_model, result.interval[1]) == (True, False, math.inf)
    assert result.nats < math.log(2000)
    noisy = estimate_mi(x, y + 0.05 * rng.standard_normal(y.shape))
    assert (noisy.unbounded, noisy.rests_on_model, noisy.interval[1]) == (False, False, math.inf)


@pytest.mark.usefixtures("short_training")
def test_vector_cells_and_sparse_matrices_match_dense_arrays(tmp_path):
    x, y, _ = synthetic.gaussian(600, 0.8, idle=2)
    expected = estimate_mi(x, y)
    frame = pd.DataFrame({"embedding": list(x)})
    frame.to_parquet(tmp_path / "t.parquet")
    for form in (
        frame,
        frame.embedding,
        pd.read_parquet(tmp_path / "t.parquet"),
        sparse.csr_array(x),
    ):
        assert estimate_mi(form, y) == expected
    frame.loc[3, "embedding"] = None
    assert estimate_mi(frame, y, drop_missing=True).rows == len(y) - 1


def sample_columns(seed, levels):
    """A categorical, a count and a zero-inflated column that depend on one latent variable."""
    rng = make_rng(seed)
    latent = rng.standard_normal(400)
    category = np.digitize(latent + rng.standard_normal(400), np.linspace(-1, 2, levels - 1))
    return category, rng.poisson(np.exp(latent)), np.maximum(latent + rng.standard_normal(400), 0)


@settings(max_examples=3)
@given(st.integers(0, 99), st.integers(2, 9), st.floats(1e-6, 1e6), st.integers(1, 2))
def test_estimate_is_invariant_to_units_labels_and_argument_order_and_bounded_by_entropy(
    seed, levels, unit, index
):
    category = sample_columns(seed, levels)[0]
    other = sample_columns(seed, levels)[index]
    names = np.array(list("abcdefghi"))
    result = estimate_mi(names[category], other)
    renamed = estimate_mi(make_rng(seed).permutation(names)[category], unit * (other + 3))
    # The folds follow the sorted rows, in which names order the categories of equal frequency.
    assert renamed.nats == pytest.approx(result.nats, abs=result.stderr / 2)
    assert is_covered(result, estimate_mi(other, names[category]).nats)
    assert (
        estimate_mi(names[category], category + 0.01 * other).nats
        <= compute_entropy(category) + 1e-9
    )


def test_missing_values_carry_information():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 3000)
    for x in (
        np.where(y, np.nan, rng.random(3000)),
        pd.Series(rng.choice(["a", "b"], 3000)).mask(y == 1),
    ):
        result = estimate_mi(x, y)
        assert (result.rows, result.nats) == (3000, pytest.approx(np.log(2), abs=0.03))
