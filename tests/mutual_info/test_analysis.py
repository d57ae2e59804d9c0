"""Rankings, matrices, lags and transfer entropy, against closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats
from sklearn.metrics import mutual_info_score

import mine_ib
from mine_ib import plots, synthetic
from mine_ib_cli import main

make_rng = np.random.default_rng


def compute_gaussian_nats(correlation):
    return -0.5 * np.log1p(-np.square(correlation))


def test_ranking_matches_exact_values_for_mixed_columns():
    y, noise, other = make_rng(0).standard_normal((3, 5000))
    columns = {
        "smooth": np.exp(0.8 * y + 0.6 * noise),
        "sign": np.where(y > 0, "up", "down"),
        "missing": np.where(y > stats.norm.ppf(0.9), np.nan, other),
        "noise": other,
        "constant": 1,
        "name": [f"P{n}" for n in range(5000)],
    }
    result = mine_ib.mi_ranking(pd.DataFrame(columns), y)
    exact = pd.Series(
        [np.log(2), compute_gaussian_nats(0.8), stats.bernoulli.entropy(0.1), 0, 0, 0], result.index
    )
    assert list(result.index[:3]) == ["sign", "smooth", "missing"]
    np.testing.assert_allclose(result.nats, exact, atol=0.03)
    assert exact.between(result.low - 1e-3, result.high).all()
    assert list(result.q_value < 0.05) == [True] * 3 + [False] * 3
    widths = sorted(bar.get_width() for bar in plots.ranking(result).patches)
    np.testing.assert_allclose(widths, sorted(result.nats))


@pytest.mark.parametrize(("rows", "levels"), [(200, 2), (1000, 6), (3000, 12)])
@pytest.mark.parametrize("dtype", [int, "category"])
def test_all_functions_return_one_value_for_two_discrete_columns(rows, levels, dtype):
    x, noise = make_rng(0).integers(0, levels, (2, rows))
    y = np.where(make_rng(1).random(rows) < 0.6, x, noise)
    frame = pd.DataFrame({"x": x, "y": y}).astype(dtype)
    expected = mine_ib.estimate_mi(frame.x, frame.y)
    row = mine_ib.mi_ranking(frame[["x"]], frame.y).loc["x"]
    assert expected.counted
    assert expected.nats == pytest.approx(mutual_info_score(x, y), abs=0.03)
    assert (row.nats, row.low, row.high) == pytest.approx((expected.nats, *expected.interval))
    assert mine_ib.mi_matrix(frame).x.y == pytest.approx(expected.nats)


def test_ranking_smooths_a_rounded_column_with_many_values():
    x, noise = make_rng(0).standard_normal((2, 2000))
    row = mine_ib.mi_ranking(x.round(2), np.where(x + noise > 0, "yes", "no")).iloc[0]
    assert row.low < np.log(2) - 0.5 < row.high < row.low + 0.07  # The exact MI of a probit link.


def test_single_missing_label_does_not_reduce_power():
    x, noise = make_rng(0).standard_normal((2, 160))
    y = np.where(x + noise > 0, "yes", "no").astype(object)
    clean = mine_ib.mi_ranking(x, y).p_value.item()
    y[0] = None
    assert mine_ib.mi_ranking(x, y).p_value.item() < 10 * clean < 1e-5


@pytest.mark.slow
def test_ranking_of_random_walks_controls_false_positives_and_detects_nonlinear_dependence():
    def compute_p_value(seed, is_dependent):
        x, other = make_rng(seed).standard_normal((2, 2000)).cumsum(axis=1)
        y = np.cos(4 * x / x.std()) + 0.5 * make_rng(seed + 99).standard_normal(2000)
        return mine_ib.mi_ranking(y if is_dependent else other, x).p_value.item()

    assert sum(compute_p_value(seed, False) < 0.05 for seed in range(60)) <= 7
    assert max(compute_p_value(seed, True) for seed in range(3)) < 0.05


def test_ranking_detects_one_weak_column_without_false_discoveries():
    x = make_rng(0).standard_normal((2000, 300))
    x[:, 100:200] = np.maximum(x[:, 100:200], 2)
    x[:, 200:] = np.round(x[:, 200:])
    result = mine_ib.mi_ranking(
        x, np.maximum(0.25 * x[:, 0] + make_rng(1).standard_normal(2000), 0)
    )
    assert list(result.index[result.q_value < 0.05]) == ["x[0]"]
    assert result.p_value.min() < 1e-10
    assert np.mean(result.p_value < 0.05) < 0.08


@given(st.integers(0, 99), st.integers(2, 300))
def test_score_is_invariant_to_monotone_maps_and_bounded_by_entropy(seed, levels):
    x, y, _ = synthetic.gaussian(400, 0.9, seed=seed)
    x = np.floor(levels * stats.norm.cdf(x))
    first, second = (
        mine_ib.mi_scores(a, b, groups=False)[0] for a, b in ((x, y), (x**3, np.exp(y)))
    )
    assert first == second <= stats.entropy(np.unique(x, return_counts=True)[1]) + 1e-9


def test_matrix_is_symmetric_and_independent_series_are_not_significant():
    a, b, c, d = make_rng(0).standard_normal((4, 3000))
    frame = pd.DataFrame({"a": a, "b": a + b, "walk": c.cumsum(), "other_walk": d.cumsum()})
    matrix = mine_ib.mi_matrix(frame)
    pairs = mine_ib.mi_matrix(frame, pairs=True)
    assert matrix.a.b == matrix.b.a == pytest.approx(np.log(2) / 2, abs=0.03)
    assert list(pairs.index[pairs.q_value < 0.05]) == [("a", "b")]
    image = plots.matrix(matrix).images[0].get_array()
    np.testing.assert_allclose(np.ma.filled(image, np.nan), matrix)


def test_pointwise_values_match_the_log_density_ratio_in_row_order():
    x, y, _ = synthetic.gaussian(3000, 0.8, pairs=2)
    exact = (stats.norm.logpdf(y, 0.8 * x, 0.6) - stats.norm.logpdf(y)).cumsum(axis=1)
    x[5] = np.nan
    for width in (1, 2):
        result = mine_ib.estimate_mi(x[:, :width], y[:, :width], drop_missing=True)
        assert np.flatnonzero(np.isnan(result.pointwise)).tolist() == [5]
        assert np.nanmean(result.pointwise) == pytest.approx(result.nats)
        assert pd.Series(result.pointwise).corr(pd.Series(exact[:, width - 1])) > 0.95


def test_lagged_mi_matches_the_autocorrelation_and_respects_trial_boundaries():
    x = signal.lfilter([1], [1, -0.7], make_rng(0).standard_normal(6000))
    result = mine_ib.lagged_mi(x, x, [-3, 1, 2])
    np.testing.assert_allclose(
        result.nats, compute_gaussian_nats(0.7 ** np.array([3, 1, 2])), atol=0.03
    )
    np.testing.assert_allclose(plots.lags(result).lines[0].get_ydata(), result.nats)
    # The only dependence is between a trial's last step and the next trial's first step.
    x, y = make_rng(1).standard_normal((2, 3000))
    y[2::2] = x[1:-1:2]
    assert mine_ib.lagged_mi(x, y, [1], trials=np.arange(3000) // 2).nats[1] < 0.01


@pytest.mark.slow
def test_transfer_entropy_is_directed_and_conditions_on_a_common_driver():
    source, noise, extra_noise = make_rng(0).standard_normal((3, 3000))
    target = signal.lfilter([1], [1, -0.3, -0.5], np.roll(source, 1) + noise)
    forward = mine_ib.transfer_entropy(source, target)
    assert forward.nats == pytest.approx(np.log(2) / 2, abs=0.04)
    assert "history of 2" in str(forward)
    assert np.isnan(forward.pointwise).sum() == 2
    assert mine_ib.transfer_entropy(target, source, history=1).p_value > 0.05
    noisy_source = source + extra_noise
    assert mine_ib.transfer_entropy(noisy_source, target, history=2).p_value < 0.01
    assert mine_ib.transfer_entropy(noisy_source, target, history=2, given=source).p_value > 0.05


@pytest.mark.slow
def test_transfer_entropy_is_accurate_for_a_near_unit_root_target():
    source, noise = make_rng(1).standard_normal((2, 2000))
    inputs = 1.5 * np.sign(np.abs(source) - stats.norm.ppf(0.75))  # Uncorrelated with the source.
    target = signal.lfilter([1], [1, -0.995], np.roll(inputs, 1) + noise)
    grid = np.linspace(-9, 9, 1801)
    density = stats.norm.pdf(grid, [[-1.5], [1.5]]).mean(axis=0)
    exact = -np.trapezoid(density * np.log(density), grid) - stats.norm.entropy()
    result = mine_ib.transfer_entropy(source, target, history=1)
    assert result.nats == pytest.approx(exact, abs=0.06)
    assert result.p_value < 0.01


def test_commands_write_the_analysis_results(tmp_path, capsys):
    a, noise = make_rng(0).integers(0, 2, (2, 2000))
    file = tmp_path / "t.csv"
    pd.DataFrame({"=a": a, "b": np.roll(a, 2), "same": a, "noise": noise}).to_csv(file, index=False)

    def run_command(*arguments):
        files = ["--out", str(tmp_path / "o.csv"), "--plot", str(tmp_path / "o.png")]
        assert main([arguments[0], str(file), *arguments[1:], *files, "--overwrite"]) == 0
        return pd.read_csv(tmp_path / "o.csv").sort_values("nats").iloc[-1]

    assert run_command("rank", "--target", "same").column == "'=a"
    assert run_command("matrix").y == "same"
    assert run_command("lags", "--x", "same", "--y", "b", "--max-lag", "3").lag == 2
    capsys.readouterr()
    assert (
        main(["transfer", str(file), "--source", "same", "--target", "b", "--lag", "2", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["bits"] == pytest.approx(1, abs=0.01)
