"""Series with timestamps, gaps and cycles, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import mine_ib
from mine_ib.data.dependence import RowWarning
from mine_ib_cli import main

pytestmark = pytest.mark.filterwarnings("ignore::mine_ib.data.dependence.RowWarning")
make_rng = np.random.default_rng


def make_copy_table(frequency="D", **options):
    """y is x two steps later, so one bit flows from x to y."""
    x = make_rng(0).integers(0, 2, 402)
    times = pd.date_range("2001-01-01", periods=400, freq=frequency, name="date", **options)
    return pd.DataFrame({"x": x[2:], "y": x[:-2]}, times)


def assert_one_bit_at_lag_two(x, y, **options):
    curve = mine_ib.lagged_mi(x, y, [-2, 1, 2], **options)
    assert list(curve.nats) == pytest.approx([0, 0, np.log(2)], abs=0.02)
    return curve


def test_lag_curve_of_a_short_smooth_series_has_no_value_replaced_by_zero():
    x, noise = signal.lfilter([1], [1, -0.95], make_rng(3).standard_normal((2, 400)))[:, 100:]
    curve = mine_ib.lagged_mi(x, x + 0.5 * noise, range(8))
    assert (curve.p_value > 0.05).any()
    assert (curve.nats > 0.1).all()


def test_shared_gaps_break_a_series():
    x, noise = make_rng(0).standard_normal((2, 3000))
    y = signal.lfilter([1], [1, -0.6], np.roll(x, 1) + noise)
    x, y = np.where(np.arange(3000) // 150 % 2, np.nan, [x, y])
    with pytest.warns(RowWarning, match="1,500 rows of [xy] have missing values"):
        curve = mine_ib.lagged_mi(x, y, [-1, 1])
    assert list(curve.nats) == pytest.approx([0, 0.193], abs=0.03)
    result = mine_ib.transfer_entropy(x, y)
    assert result.nats == pytest.approx(0.347, abs=0.04)
    assert np.isfinite(result.pointwise).sum() == 10 * 149


@pytest.mark.parametrize("frequency", ["D", "B", "MS", "10ms"])
@pytest.mark.filterwarnings("error::mine_ib.data.dependence.RowWarning")
def test_regular_calendars_have_no_gaps(frequency):
    table = make_copy_table(frequency, tz="Europe/Berlin")
    assert_one_bit_at_lag_two(table.x, table.y)


def test_lags_count_time_across_absent_rows():
    table = make_copy_table()[make_rng(1).random(400) < 0.8]
    with pytest.warns(RowWarning, match="gaps"):
        assert_one_bit_at_lag_two(table.x, table.y)


def test_newest_first_rows_are_sorted_by_an_index_or_a_date_column():
    table = make_copy_table()[::-1]
    with pytest.warns(RowWarning, match="sorted by time"):
        assert_one_bit_at_lag_two(table.x, table.y)
    text = table.reset_index().astype({"date": str})
    assert_one_bit_at_lag_two(text[["date", "x"]], text.y)
    result = mine_ib.transfer_entropy(table.x, table.y, lag=2, history=1)
    assert result.bits == pytest.approx(1, abs=0.03)
    assert np.flatnonzero(np.isnan(result.pointwise)).tolist() == [398, 399]
    assert mine_ib.transfer_entropy(table.y, table.x, lag=2, history=1).p_value > 0.05


def test_series_are_aligned_by_time():
    table = make_copy_table(tz="UTC")
    with pytest.warns(RowWarning, match="share 390 steps"):
        assert_one_bit_at_lag_two(table.x[5:], table.y[:-5].tz_convert("Asia/Tokyo"))
    with pytest.raises(ValueError, match="share at least 50 timestamps"):
        mine_ib.lagged_mi(table.x, table.y.shift(12, freq="h"))
    with pytest.raises(ValueError, match="a time zone in all or none"):
        mine_ib.lagged_mi(table.x, table.y.tz_localize(None))


def test_repeated_timestamps_need_trials_or_sorted_rows():
    table = make_copy_table()
    panel = pd.concat([table[::-1], 1 - table])
    with pytest.raises(ValueError, match="repeats"):
        mine_ib.lagged_mi(panel.x, panel.y)
    assert_one_bit_at_lag_two(panel.x, panel.y, trials=np.arange(800) // 400)
    hourly = make_copy_table("h")
    hourly.index = hourly.index.normalize()
    with pytest.warns(RowWarning, match="each row is one step"):
        assert_one_bit_at_lag_two(hourly.x, hourly.y)


@pytest.mark.parametrize("frequency", ["D", "h"])
def test_commands_order_a_file_by_its_date_column(tmp_path, capsys, frequency):
    table = make_copy_table(frequency)[::-1]
    table["walk"], table["other"] = make_rng(0).standard_normal((2, 400)).cumsum(axis=1)
    table = table.assign(day=table.index.strftime("%d/%m/%Y"), time=table.index.strftime("%H:%M"))
    file, output = str(tmp_path / "t.csv"), str(tmp_path / "o.csv")
    table.sample(frac=1, random_state=0).to_csv(file, index=False)
    assert main(["lags", file, "--x", "x", "--y", "y", "--max-lag", "2", "--out", output]) == 0
    assert pd.read_csv(output).set_index("lag").nats.idxmax() == 2
    assert capsys.readouterr().err.count("sorted by time") == 1
    assert main(["rank", file, "--x", "walk", "--target", "other"]) == 0
    assert "time series" in capsys.readouterr().err


def test_common_cycle_is_named_with_its_remedy():
    phase = np.arange(2000) % 24
    x, y = np.sin(2 * np.pi * phase / 24) + make_rng(0).standard_normal((2, 2000))
    for function in (mine_ib.estimate_mi, mine_ib.mi_ranking, mine_ib.lagged_mi):
        with pytest.warns(RowWarning, match=r"period of 24 steps.*`given`.*% 24"):
            function(x, y)
    x, y = x > 0, y > 0
    assert "period of 24" in str(mine_ib.transfer_entropy(x, y, history=1))
    conditioned = mine_ib.estimate_mi(x, y, given=phase)
    assert conditioned.p_value > 0.05
    assert "period" not in str(conditioned)
    walks = make_rng(0).standard_normal((2, 2000)).cumsum(axis=1)
    assert mine_ib.lagged_mi(walks[0], walks.sum(axis=0), [0]).attrs["notes"] == ()


def test_common_cycle_is_named_although_unrecorded_gaps_shift_its_phase():
    rng = make_rng(0)
    hours = np.flatnonzero(rng.random(16_000) > 0.05 * (np.arange(16_000) // 3000 % 2))
    x, y = np.sin(2 * np.pi * hours / 24) + rng.standard_normal((2, len(hours)))
    assert "period of 24 steps" in mine_ib.lagged_mi(x, y, [0]).attrs["notes"][0]


def test_significant_transfer_entropy_has_an_interval_above_zero():
    source, noise = make_rng(0).standard_normal((2, 1000))
    target = signal.lfilter([1], [1, -0.6], 0.3 * np.roll(source, 1) + noise)
    result = mine_ib.transfer_entropy(source, target, history=1)
    assert result.p_value < 0.01
    assert 0 < result.interval[0] < np.log1p(0.3**2) / 2 < result.interval[1]
