"""The timestamps of a table's rows, and their positions on a regular time grid."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from mine_ib.data import schema
from mine_ib.data.columns import TIME, Column

MIN_CALENDAR_SPAN = pd.Timedelta(weeks=3)
"""Over at least this span, a weekday that never occurs is a property of the calendar."""

TIME_OF_DAY_ORIGIN = pd.Timestamp("1900-01-01")
"""The date that `strptime` gives to a time without one."""


def find_timestamps(table: Any) -> tuple[pd.Index | None, list[Any]]:
    """Return the timestamp of each row or None, and the names of the columns that hold them.

    They come from a time index. Otherwise, a DataFrame of several columns supplies its first date
    column that has no missing value, plus its first time-of-day column.
    """
    if not isinstance(table, pd.Series | pd.DataFrame):
        return None, []
    index = table.index.to_timestamp() if isinstance(table.index, pd.PeriodIndex) else table.index
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        return index, []
    if table.ndim == 1 or table.shape[1] == 1:
        return None, []
    dates, times_of_day = {}, {}
    for name, values in table.select_dtypes(exclude=["number", "bool", "category"]).items():
        times = _parse_timestamps(values, schema.get_decimal_mark(table, "."))
        if times is None or times.hasnans:
            continue
        if (times.tz_localize(None).normalize() == TIME_OF_DAY_ORIGIN).all():
            times_of_day[name] = times - TIME_OF_DAY_ORIGIN
        else:
            dates[name] = times
    if not dates:
        return None, []
    name, times = next(iter(dates.items()))
    for clock_name, offsets in times_of_day.items():
        return times + offsets, [name, clock_name]
    return times, [name]


def _parse_timestamps(values: pd.Series, decimal: str | None) -> pd.DatetimeIndex | None:
    if values.dtype.kind == "M":
        return pd.DatetimeIndex(values)
    if not starts_with_time(values):
        return None
    column = Column.infer(values, decimal)
    if column.kind != TIME:
        return None
    return pd.to_datetime(column.parse_values(values), unit="s").round("us")


def starts_with_time(values: pd.Series) -> bool:
    """Whether the first value can be a time, which rejects most other columns cheaply."""
    text = str(values.iloc[0]) if len(values) else ""
    with warnings.catch_warnings(action="ignore"):
        is_number = pd.notna(pd.to_numeric(text.replace(",", "."), errors="coerce"))
        return not is_number and pd.notna(pd.to_datetime(text, errors="coerce"))


def count_steps(times: pd.Index, is_continued: np.ndarray) -> np.ndarray:
    """Return the number of sampling intervals from each of the sorted `times` to the next.

    The sampling interval is the median one. Weekdays that never occur, such as the weekends of
    business days, take no time.

    Args:
        times: The timestamps, ascending within each trial.
        is_continued: For each consecutive pair of rows, whether they belong to one trial.
    """
    intervals = np.asarray((times[1:] - times[:-1]).total_seconds())
    positive = intervals[is_continued & (intervals > 0)]
    if not len(positive):
        return np.zeros(len(intervals), int)
    step = np.quantile(positive, 0.5, method="lower")
    day = pd.Timedelta(days=1).total_seconds()
    is_long = times.max() - times.min() >= MIN_CALENDAR_SPAN
    if isinstance(times, pd.DatetimeIndex) and step <= day and is_long:
        days = times.tz_localize(None).to_numpy().astype("datetime64[D]")
        weekmask = np.isin(range(7), times.dayofweek)
        skipped = np.diff(days).astype(int) - np.busday_count(days[:-1], days[1:], weekmask)
        intervals = intervals - day * skipped
    return np.maximum(np.round(intervals / step), intervals > 0).astype(int)
