"""The order of a table's rows affects the uncertainty of an estimate, and not its value."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import mine_ib
from benchmarks import levels
from mine_ib.data.dependence import RowWarning

pytestmark = pytest.mark.filterwarnings("ignore::mine_ib.data.dependence.RowWarning")
raise_row_warnings = pytest.mark.filterwarnings("error::mine_ib.data.dependence.RowWarning")
make_rng = np.random.default_rng


def make_table(seed):
    """Series, ties, missing values and equally frequent categories, which all depend on `y`."""
    rng = make_rng(seed)
    y = rng.standard_normal(240).cumsum()
    noisy = y / y.std() + rng.standard_normal((3, 240))
    columns = {
        "walk": y + rng.standard_normal(240).cumsum(),
        "rating": noisy[0].round(),
        "partial": np.where(rng.random(240) < 0.2, np.nan, noisy[1]),
        "quartile": pd.qcut(noisy[2], 4, list("abcd")).astype(str),
        "y": y.round(1),
        "site": np.arange(240) // 12,
    }
    return pd.DataFrame(columns)


@settings(max_examples=10)
@given(
    st.integers(0, 99),
    st.sampled_from([None, "y", "rating", "quartile", "partial"]),
    st.booleans(),
    st.booleans(),
)
def test_rankings_and_matrices_are_invariant_to_row_order(seed, key, has_groups, has_duplicates):
    table = make_table(seed)
    if has_duplicates:
        table = pd.concat([table, table[:60]])
    reordered = table.sample(frac=1, random_state=seed)
    if key is not None:
        reordered = reordered.sort_values(key)

    def compute_nats(frame):
        groups = frame.site if has_groups else None
        ranking = mine_ib.mi_ranking(frame.iloc[:, :4], frame.y, groups=groups)
        return [*ranking.nats.items(), *mine_ib.mi_matrix(frame.iloc[:, 1:4], pairs=True).nats]

    assert compute_nats(reordered) == compute_nats(table)


@raise_row_warnings
def test_labels_in_four_blocks_are_not_a_series():
    labels = np.repeat([0, 1, 0, 1], [20, 14, 27, 11])
    x = make_rng(0).standard_normal((72, 5))
    x[:, 2] += 4 * labels
    order = make_rng(1).permutation(72)
    ranking = mine_ib.mi_ranking(x, labels)
    pd.testing.assert_frame_equal(ranking, mine_ib.mi_ranking(x[order], labels[order]))
    assert list(ranking.index[ranking.q_value < 0.05]) == ["x[2]"]
    assert mine_ib.mi_scores(x, labels)[0][2] == pytest.approx(0.59, abs=0.06)


@pytest.mark.parametrize("column", ["country", "level"])
def test_sorted_panel_gives_the_shuffled_value(column):
    rng = make_rng(0)
    level = rng.standard_normal(130).repeat(13)
    x = pd.DataFrame({"country": [f"C{i // 13}" for i in range(1690)], "level": level})[column]
    y = rng.normal(level, 0.25)
    order = rng.permutation(1690)
    result = mine_ib.mi_ranking(x, y).iloc[0]
    assert result.nats == mine_ib.mi_ranking(x[order], y[order]).nats.item()
    assert result.nats == pytest.approx(np.log1p(level.var() / 0.25**2) / 2, abs=0.15)
    assert result.p_value < 0.001


@raise_row_warnings
def test_sorted_rows_give_the_shuffled_estimate_of_several_columns():
    x = make_rng(0).integers(0, 4, (1000, 2))
    y = x.sum(axis=1) + make_rng(1).integers(0, 2, 1000)
    expected = mine_ib.estimate_mi(x, y)
    for order in (np.argsort(y), np.lexsort(x.T)):
        result = mine_ib.estimate_mi(x[order], y[order])
        assert result == expected
        assert np.sort(result.pointwise) == pytest.approx(np.sort(expected.pointwise))


def sample_noisy_parity(rng, level_count):
    x = rng.integers(0, level_count, 9000)
    return x, rng.random(9000) < 0.1 + 0.8 * (x % 2)


PAIR_SAMPLERS = {
    "continuous": lambda rng: (x := rng.standard_normal(1000), rng.normal(x)),
    "rounded": lambda rng: (x := rng.standard_normal(2000).round(2), rng.normal(x) > 0),
    "sparse counts": lambda rng: (x := rng.geometric(0.1, 1000), rng.poisson(np.sqrt(x))),
    "many integers": lambda rng: sample_noisy_parity(rng, 200),
    "many categories": lambda rng: map(pd.Categorical, sample_noisy_parity(rng, 600)),
    "missing": lambda rng: (
        np.where(rng.random(1000) < 0.2, np.nan, x := rng.standard_normal(1000)),
        rng.normal(x),
    ),
    "series": lambda rng: levels.make_series_case(0.8, 0.5)(rng).values(),
}


@pytest.mark.parametrize("name", PAIR_SAMPLERS)
def test_two_single_columns_have_one_value(name):
    x, y = PAIR_SAMPLERS[name](make_rng(0))
    expected = mine_ib.estimate_mi(x, y)
    row = mine_ib.mi_ranking(x, y).iloc[0]
    assert expected.nats > 0.05
    assert (row.nats, row.low, row.high) == (expected.nats, *expected.interval)
    assert mine_ib.mi_matrix(pd.DataFrame({"x": x, "y": y})).x.y == expected.nats


def test_ranking_counts_an_irregular_dependence_between_many_integers():
    result = mine_ib.mi_ranking(*sample_noisy_parity(make_rng(0), 200)).iloc[0]
    assert result.nats == pytest.approx(np.log(2) - stats.bernoulli.entropy(0.1), abs=0.02)
    assert result.p_value < 1e-6


@pytest.mark.parametrize("as_text", [False, True])
def test_rows_without_a_target_are_left_out_and_counted(as_text):
    signal, noise, error = make_rng(0).standard_normal((3, 2000))
    is_missing = np.arange(2000) % 5 == 0
    x = pd.DataFrame({"signal": signal, "noise": np.where(is_missing, np.nan, noise)})
    y = pd.Series(np.where(signal + error > 0, "a", "b") if as_text else 0.7 * signal + error)
    with pytest.warns(RowWarning, match="400 rows have no target") as records:
        ranking = mine_ib.mi_ranking(x, y.mask(is_missing))
    assert records[0].filename == __file__
    assert list(ranking.index) == ["signal", "noise"]
    assert list(ranking.nats) == pytest.approx([0.2, 0], abs=0.03)
    with pytest.warns(RowWarning, match="400 rows have missing values in several columns"):
        mine_ib.mi_matrix(x.assign(y=y.mask(is_missing)))
    with pytest.raises(ValueError, match="Received: 0, and 2000 with missing values"):
        mine_ib.mi_ranking(x, np.full(2000, np.nan))


@pytest.mark.parametrize("case", ["AR(2) cycles", "30 consecutive clusters"])
def test_independent_series_keep_the_level(case):
    samples = (levels.INDEPENDENT[case](make_rng(seed)) for seed in range(50))
    assert sum(mine_ib.mi_scores(**sample)[1].item() < 0.05 for sample in samples) <= 4


def test_distinct_consecutive_clusters_of_several_columns_are_the_units_of_the_test():
    rng = make_rng(0)
    x, y = np.where(rng.random((2, 2400, 2)) < 0.9, rng.integers(0, 3, (2, 30, 2)).repeat(80, 1), 1)
    result = mine_ib.estimate_mi(x, y)
    assert result.p_value > 0.05 > mine_ib.estimate_mi(x, y, groups=False).p_value
    assert result.interval[0] == 0


@pytest.mark.parametrize("use_index", [False, True])
def test_timestamps_reveal_a_shuffled_series(use_index):
    a, b = make_rng(0).standard_normal((2, 1000)).cumsum(axis=1)
    table = pd.DataFrame({"a": a, "b": b, "day": pd.date_range("2020-01-01", periods=1000)})
    table = (table.set_index("day") if use_index else table).sample(frac=1, random_state=0)
    with pytest.warns(RowWarning, match="time series"):
        result = mine_ib.mi_ranking(table.drop(columns="b"), table.b).loc["a"]
    assert result.low == 0
    assert result.p_value > 0.05 > mine_ib.mi_scores(table.a.values, table.b.values)[1].item()


def test_pairing_different_timestamps_by_position_warns():
    x = pd.Series(make_rng(0).integers(0, 2, 200), pd.date_range("2020-01-01", periods=200))
    with pytest.warns(RowWarning, match="paired by position"):
        mine_ib.estimate_mi(x, x.shift(5, freq="D"))
