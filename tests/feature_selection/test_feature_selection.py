"""The distributed bottleneck, on tables with known information content."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import CROSS_ENTROPY, NO_XLA
from scipy import stats

import mine_ib
from mine_ib.feature_selection import screening
from mine_ib.feature_selection.channel_bounds import compute_channel_bounds
from mine_ib_cli import main


def sample_circuit(row_count, seed):
    """Sample y = (a xor b) or (hour >= 6), with a duplicate of a, noise features and an id."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 2, (2, row_count))
    x = pd.DataFrame({"id": rng.permutation(row_count), "a": a, "copy": 5 - 2 * a, "b": b})
    x = x.assign(
        hour=rng.integers(0, 8, row_count),
        noise=rng.normal(size=row_count),
        town=rng.choice(list("pqr"), row_count),
    )
    return x, (a ^ b) | (x.hour >= 6)


@pytest.fixture(scope="module")
def result():
    return mine_ib.feature_information(*sample_circuit(4000, 0), repeats=1)


@pytest.mark.slow
def test_circuit_inputs_get_their_exact_bits_and_a_duplicate_gets_none(result):
    bits = result.summary.bits_upper
    pair = bits[["a", "copy"]].sort_values()
    assert [pair.iloc[1], bits.b, bits.hour] == pytest.approx(
        [1, 1, stats.entropy([1, 3], base=2)], abs=0.1
    )
    assert max(pair.iloc[0], bits.noise, bits.town, bits.id) < 0.02
    assert {"b", "hour"} < set(result.ranking[:3])
    assert (result.summary.stand_ins.a, result.summary.stand_ins.b) == (("copy",), ())


@pytest.mark.slow
def test_equivalent_values_are_in_one_group(result):
    groups = result.values("hour").group.to_numpy()
    assert list(groups == groups[0]) == [True] * 6 + [False] * 2


@pytest.mark.slow
def test_model_round_trips_and_respects_its_budget(result, tmp_path):
    x, y = sample_circuit(2000, 1)
    result.model().save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    one_bit_model = result.model(1.0)
    assert np.mean(model.predict(model.encoder.inputs(x), verbose=0).argmax(axis=1) == y) > 0.99
    assert one_bit_model.information(one_bit_model.encoder.inputs(x)).rate_lower < np.log(2) + 0.05


@pytest.mark.slow
def test_plots_show_the_path_within_the_plotted_budget(result):
    *curves, marker = result.plot().lines
    assert {line.get_label().strip() for line in curves} == set(result.ranking) - {"id"}
    assert len(curves) == 6
    assert marker.get_xdata()[0] == result.budget
    for curve in curves:
        name = curve.get_label().strip()
        bits = dict(zip(*curve.get_data(), strict=True))
        assert bits[result.budget] == result.summary.bits_upper[name]
    assert result.plot_values("town").get_xlabel() == "town"
    assert result.plot_loss().lines[0].get_ydata()[0] > 0.5


@pytest.mark.slow
def test_selector_finds_a_pure_interaction_among_fifty_columns():
    x, y, _ = mine_ib.synthetic.interaction(3000, 2, 48)
    selector = mine_ib.BottleneckSelector(random_state=0).fit(x[:, ::-1], y)
    np.testing.assert_array_equal(selector.transform(x[:, ::-1]), x[:, 1::-1])


def test_selector_screens_a_wide_table_and_ranks_every_column(monkeypatch):
    monkeypatch.setattr(screening, "MAX_PATH_CHANNELS", 5)
    x = np.random.default_rng(0).standard_normal((300, 40))
    selector = mine_ib.BottleneckSelector(2, random_state=0).fit(x, x[:, 31] > 2 * x[:, 17])
    assert selector.get_support(indices=True).tolist() == [17, 31]
    assert sorted(selector.ranking_) == list(range(1, 41))


def test_channel_bounds_match_closed_forms():
    rng = np.random.default_rng(0)
    test_means, train_means = (
        np.c_[3 * rng.standard_normal((9000, 3)), 12 * rng.integers(0, 2, 9000), np.zeros(9000)]
        for _ in range(2)
    )
    lower, upper = compute_channel_bounds(
        test_means, train_means, np.array([0, 1, 1, 2, 3]), np.arange(9000)
    )
    expected = [np.log(10) / 2, np.log(10), np.log(2), 0]
    np.testing.assert_allclose([lower, upper], [expected, expected], atol=0.015, rtol=0.03)


@pytest.mark.contract
def test_each_channel_depends_only_on_its_columns():
    x = mine_ib.synthetic.patients(300)
    encoder = mine_ib.FeatureEncoder(x.drop(columns="ill"), {"body": ["height", "marker"]})
    model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(2), 0.01)
    model.compile(keras.optimizers.Adam(0.01), CROSS_ENTROPY, **NO_XLA)
    logs = model.fit(encoder.inputs(x), (x.ill == "yes").to_numpy(int), 100, 5, verbose=0).history
    assert logs["task_loss"][-1] < logs["task_loss"][0]
    before, after = (
        model.encode(encoder.inputs(t), sample=False) for t in (x, x.assign(marker=9.0))
    )
    is_changed = np.abs(before - after).max(axis=0) > 1e-4
    np.testing.assert_array_equal(
        is_changed, encoder.unit_channels == encoder.channels.index("body")
    )


@pytest.mark.slow
def test_features_command_ranks_a_regression(tmp_path, capsys):
    file = tmp_path / "t.csv"
    mine_ib.synthetic.patients(4000)[["height", "sex", "smoking"]].to_csv(file, index=False)
    files = ["--out", str(tmp_path / "bits.csv"), "--plot", str(tmp_path / "bits.png")]
    assert main(["features", str(file), "--target", "height", "--quiet", *files]) == 0
    output = capsys.readouterr().out
    assert output.index("sex") < output.index("smoking")
    assert pd.read_csv(tmp_path / "bits.csv").query(
        "column == 'sex'"
    ).bits_lower.max() == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_high_cardinality_noise_and_a_numeric_duplicate_get_no_bits():
    x = mine_ib.synthetic.patients(1500)
    y = x.pop("ill")
    x["born"] = 2024 - x.age
    x["town"] = [f"town {n}" for n in np.random.default_rng(0).integers(0, 100, len(x))]
    result = mine_ib.feature_information(x, y, repeats=1)
    assert set(result.ranking[:3]) == {"age", "marker", "smoking"}
    assert result.summary.bits_upper[["visit", "town", "born"]].max() < 0.02
