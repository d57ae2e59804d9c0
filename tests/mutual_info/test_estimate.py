"""`estimate_mi` with the default method, on samples whose mutual information is known."""

import dataclasses
import math

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import mutual_info_regression

from mine_ib import estimate_mi, synthetic
from mine_ib.mutual_info import normality
from mine_ib.mutual_info.neural import default_estimator

make_rng = np.random.default_rng
GAUSSIAN = synthetic.gaussian(5000, 0.8)


@pytest.fixture
def short_training(monkeypatch):
    """For tests whose assertions do not depend on a converged network."""
    config = dataclasses.replace(default_estimator.TRAINING, max_rounds=2)
    monkeypatch.setattr(default_estimator, "TRAINING", config)


def approximate_nats(expected):
    return pytest.approx(expected, rel=0.03, abs=0.04)


def test_detects_discrete_dependence_without_correlation():
    x = make_rng(0).integers(-1, 2, 5000)
    assert estimate_mi(x, x**2).nats == approximate_nats(0.6365)


@pytest.mark.usefixtures("short_training")
def test_estimate_is_invariant_to_scale_shape_and_container():
    expected = estimate_mi(GAUSSIAN.x, GAUSSIAN.y)
    assert expected.nats == approximate_nats(0.5108)
    assert expected.p_value == 0.001
    flat = GAUSSIAN.x[:, 0]
    for x in (
        GAUSSIAN.x * 1e6,
        GAUSSIAN.x * 1e-6,
        GAUSSIAN.x + 1e8,
        flat,
        list(flat),
        pd.Series(flat),
        pd.DataFrame({"a": flat, "b": 1}),
    ):
        assert estimate_mi(x, GAUSSIAN.y).nats == pytest.approx(expected.nats, abs=1e-3)
    assert estimate_mi(keras.ops.convert_to_tensor(GAUSSIAN.x), GAUSSIAN.y).nats == pytest.approx(
        expected.nats, abs=1e-3
    )  # Rounding to float32 creates ties.
    counts = synthetic.counts(300)
    assert estimate_mi(counts.x, counts.y) == estimate_mi(counts.x, counts.y.astype(float))
    np.testing.assert_array_equal(expected.plot().lines[-1].get_ydata(), expected.nats)


def test_interval_covers_the_exact_value():
    intervals = np.array(
        [
            estimate_mi(*synthetic.gaussian(5000, 0.8, seed=s)[:2], seed=s).interval
            for s in range(20)
        ]
    )
    assert np.sum((intervals[:, 0] < 0.5108) & (intervals[:, 1] > 0.5108)) >= 17
    assert np.ptp(intervals, axis=1).max() < 0.06


def test_interval_of_gaussian_data_is_near_the_efficient_width():
    samples = [synthetic.gaussian(1000, 0.5, 4, seed=seed) for seed in range(12)]
    results = [estimate_mi(x, y) for x, y, _ in samples]
    low, high = np.transpose([result.interval for result in results])
    assert np.sum((low < samples[0].nats) & (samples[0].nats < high)) >= 10
    efficient_width = 2 * 1.96 * math.sqrt(4 * 0.5**2 / 1000)  # Each pair's variance is ρ².
    assert np.median(high - low) == pytest.approx(efficient_width, rel=0.15)
    assert f"{high[0]:.3f} nats, p" in str(results[0])


def test_interval_allows_for_a_dependence_that_the_critic_misses_in_part():
    x, y, expected = synthetic.bent(synthetic.gaussian(1000, 0.8, 2, 8, seed=5), 0.8)
    low, high = estimate_mi(x, y).interval
    assert low < expected < high


def test_normality_test_has_its_level_and_detects_a_bend_and_a_shared_scale():
    samples = [synthetic.gaussian(500, 0.5, 2, 4, seed=seed) for seed in range(40)]
    accepted = [normality.is_jointly_normal(x, y, 0.2) for x, y, _ in samples]
    assert 28 <= sum(accepted) <= 39
    x, y, _ = samples[0]
    assert not normality.is_jointly_normal(*synthetic.bent(samples[0])[:2])
    assert not normality.is_jointly_normal(x, np.sign(y[:, :1]))
    scale = make_rng(0).uniform(0.6, 1.4, (500, 1))
    assert not normality.is_jointly_normal(scale * x, scale * y)


@pytest.mark.usefixtures("short_training")
def test_detects_a_weak_dependence_in_the_leading_components_of_wide_inputs():
    rng = make_rng(0)
    x, y, expected = synthetic.gaussian(1500, 0.3)
    sources = [np.hstack([4 * v, rng.standard_normal((1500, 60))]) for v in (x, y)]
    result = estimate_mi(*(matrix @ rng.standard_normal((61, 200)) for matrix in sources))
    assert result.nats == pytest.approx(expected, abs=0.025)


@pytest.mark.usefixtures("short_training")
@pytest.mark.slow
def test_independent_variables_have_calibrated_p_values():
    results = [
        estimate_mi(*make_rng(seed).standard_normal((2, 500, 20)), seed=seed) for seed in range(20)
    ]
    assert max(result.nats for result in results) < 0.04
    p_values = np.array([result.p_value for result in results])
    assert np.sum(p_values < 0.05) <= 3
    assert 3 <= np.sum(p_values < 0.5) <= 15  # The p-values are not all conservative.


@pytest.mark.contract
def test_gaussian_copula_extends_a_saturated_bound():
    result = estimate_mi(*synthetic.gaussian(5000, 0.9, 20)[:2])
    assert result.nats == approximate_nats(16.607)
    assert result.saturated
    assert result.rests_on_model
    assert result.bound < math.log(1000) + 1e-6
    assert "saturated" in str(result)


@pytest.mark.contract
def test_constant_input_gives_zero_and_identical_inputs_are_unbounded():
    assert estimate_mi(np.ones(5000), GAUSSIAN.y).nats == 0
    result = estimate_mi(GAUSSIAN.x, GAUSSIAN.x)
    assert result.unbounded
    assert result.interval[1] == math.inf
    assert str(result).startswith("at least")


@pytest.mark.parametrize("values", [2, 8, 60])
def test_identical_labels_give_their_entropy(values):
    x = make_rng(0).integers(0, values, 5000)
    result = estimate_mi(np.array([f"class {chr(65 + v // 8)}{chr(65 + v % 8)}" for v in x]), x)
    assert result.nats == approximate_nats(math.log(values))
    assert result.bits == approximate_nats(math.log2(values))
    assert not result.unbounded


def test_duplicates_and_groups_do_not_leak_across_folds():
    x, y = make_rng(0).standard_normal((2, 100, 3)).repeat(50, axis=1)
    assert estimate_mi(x, y).nats < 0.04
    x, y = (
        values + 0.01 * make_rng(seed).standard_normal(values.shape)
        for seed, values in enumerate((x, y))
    )
    grouped = estimate_mi(x, y, groups=np.arange(5000) // 50)
    assert grouped.nats < 0.04
    assert grouped.p_value > 0.01


def test_sorting_rows_preserves_the_estimate():
    order = np.argsort(GAUSSIAN.x[:, 0])
    assert estimate_mi(GAUSSIAN.x[order], GAUSSIAN.y[order]).nats == approximate_nats(0.5108)


@pytest.mark.contract
@pytest.mark.long
def test_conditioning_matches_exact_values_for_confounder_and_collider():
    w, first, second = make_rng(0).standard_normal((3, 5000))
    assert estimate_mi(w + first, w + second).nats == approximate_nats(0.1438)
    assert estimate_mi(w + first, w + second, given=w).nats == approximate_nats(0)
    assert estimate_mi(first, second, given=first + second + w).nats == approximate_nats(0.1438)


@pytest.mark.parametrize(
    "sample",
    [
        synthetic.oscillating(3000),
        pytest.param(synthetic.interaction(3000, idle=2), marks=pytest.mark.slow),
        synthetic.changing_variance(3000),
    ],
)
def test_detects_nonlinear_dependence_without_correlation(sample):
    result = estimate_mi(sample.x, sample.y)
    assert result.nats == pytest.approx(sample.nats, abs=0.07)
    assert result.p_value == 0.001


def test_detects_weak_correlations_that_are_only_jointly_significant():
    x, y, expected = synthetic.gaussian(1000, 0.25, 30, seed=1)
    result = estimate_mi(x, y)
    assert result.nats == pytest.approx(expected, abs=0.3)
    assert result.interval[0] < expected < result.interval[1]
    assert estimate_mi(x, y[::-1]).nats < 0.01


@pytest.mark.parametrize(
    "sampler",
    [synthetic.oscillating, synthetic.changing_variance, synthetic.counts, synthetic.wrapped],
)
def test_synthetic_exact_values_match_the_ksg_estimator(sampler):
    sample = sampler(30_000)
    result = mutual_info_regression(sample.x, sample.y[:, 0].astype(float), random_state=0)[0]
    assert result == pytest.approx(sample.nats, abs=0.025)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (
            np.c_[GAUSSIAN.x, np.r_[GAUSSIAN.x[1:, 0], np.inf]],
            {},
            r"'x\[1\]' is infinite in row 4999",
        ),
        (GAUSSIAN.x[:99], {}, "x has 99, y has 5000"),
        (GAUSSIAN.x, {"groups": np.arange(5000) % 3}, "at least 10 groups"),
        (GAUSSIAN.x, {"method": "knn"}, "one of"),
        (GAUSSIAN.x, {"critic": "concat"}, "needs a method"),
    ],
)
def test_rejects_invalid_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        estimate_mi(x, GAUSSIAN.y, **options)


@pytest.mark.usefixtures("short_training")
def test_rejects_too_few_rows_and_drops_missing_rows():
    with pytest.raises(ValueError, match="too few rows"):
        estimate_mi(GAUSSIAN.x[:20], GAUSSIAN.y[:20])
    assert (
        estimate_mi(np.r_[np.nan, GAUSSIAN.x[1:60, 0]], GAUSSIAN.y[:60], drop_missing=True).rows
        == 59
    )
