"""Inference of the format in which a column writes its numbers or times."""

from __future__ import annotations

import re
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mine_ib.data import parsing

if TYPE_CHECKING:
    import pandas as pd

SAMPLE_SIZE = 20
"""Units and time formats are proposed from this many values, and then checked on all values."""

SCALE_UNITS = frozenset(
    {"%", "％", "‰", "pct", "percent", "bp", "bps", "ppm", "ppb"}
    | {"k", "K", "M", "MM", "B", "T", "mn", "mln", "bn", "bln", "tn", "tsd", "mio", "mrd"}
    | {"thousand", "million", "billion", "trillion", "lakh", "crore"}
)
"""Ratios and magnitudes, whose values are also written as bare numbers on another scale."""

_UNIT_PATTERN = re.compile(
    rf"^[A-Z]{{3}} |[{parsing.CURRENCY_SYMBOLS}]|(?<=[\d.]) ?[^\d\s.,)+-]\D*[23]?$"
)
_EXTRA_TIME_FORMATS = (
    *("%m/%d/%y", "%d/%m/%y", "%m/%d/%y %H:%M", "%d/%m/%y %H:%M", "%d.%m.%y", "%d-%b-%y"),
    *("%H:%M", "%H:%M:%S"),
)
"""Common formats that `guess_datetime_format` does not return."""


class Format(NamedTuple):
    """A decimal mark or a time format, a unit, and the `values` that they parse a column to."""

    written: str
    values: pd.Series
    unit: str = ""


def _parse_with_unit(text: pd.Series, mark: str, unit: str) -> pd.Series:
    """Within one column, only a currency symbol may be missing from some numbers."""
    return parsing.parse_numbers(text, mark, unit, unit not in parsing.CURRENCY_SYMBOLS)


def requires_unit(unit: str) -> bool:
    """Whether a number without `unit` could have another scale, as 0.12 does beside "12%"."""
    return bool({unit, unit.lower().rstrip(".")} & SCALE_UNITS)


def list_number_formats(text: pd.Series, preferred_mark: str | None) -> list[Format]:
    """Return the number formats that parse the most of `text`. Several means ambiguous."""
    matches = map(_UNIT_PATTERN.search, _sample_values(text))
    units = [match[0].strip() for match in matches if match]
    symbols = text.str.extract(f"([{parsing.CURRENCY_SYMBOLS}])")[0].dropna()
    units = [*symbols.mode()[:1]] or sorted(units, key=units.count)[-1:]
    candidates = [
        Format(mark, _parse_with_unit(text, mark, unit), unit)
        for unit in (*(unit for unit in units if not re.fullmatch(r"[eE][23]", unit)), "")
        for mark in (",." if preferred_mark == "," else ".,")
    ]
    best = _select_best(candidates)
    return best[:1] if preferred_mark else [each for each in best if each.unit == best[0].unit]


def list_time_formats(text: pd.Series, date_order: str | None) -> list[Format]:
    """Return the time formats that parse the most of `text`. Several means ambiguous."""
    from pandas.tseries.api import guess_datetime_format

    sample = _sample_values(text)
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(v, first) for v in sample for first in (False, True)]
    names = ["ISO8601"] if sample.str.match(r"\d{4}-\d\d").any() else []
    # A bare year is a number, and the orders year-day-month and month.day.year are not in use.
    names += [g for g in guesses if g and "%Y" in g and not re.match(r"%Y($|.?%d)|%m\.%d", g)]
    names += _EXTRA_TIME_FORMATS if sample.str.match(r"\d\d?[/.:-]").any() else ()
    best = _select_best(
        [
            Format(name, parsing.parse_times(text, name))
            for name in dict.fromkeys(apply_date_order(name, date_order) for name in names)
            if parsing.parse_times(sample, name).notna().any()
        ]
    )
    return [each for each in best if _is_monthly(each.values)] or best


def apply_date_order(time_format: str, date_order: str | None) -> str:
    """Reorder a leading day and month of `time_format` by `date_order`: "dmy", "mdy" or None."""
    if date_order is None:
        return time_format
    return re.sub(r"^%[dm](.?)%[dm]", rf"%{date_order[0]}\1%{date_order[1]}", time_format)


def infer_timezone(values: pd.Series) -> str | None:
    """Return the IANA name or the most frequent UTC offset of times, or None if they are naive."""
    if values.dtype.kind == "M":
        if values.dt.tz is None or hasattr(values.dt.tz, "key"):
            return getattr(values.dt.tz, "key", None)
        values = parsing.normalize_text(values)
    offsets = values[parsing.has_utc_offset(values)].str.extract(f"({parsing.UTC_OFFSET_PATTERN})$")
    if offsets.empty:
        return None
    offset = offsets[0].mode()[0].replace(":", "")
    return f"{offset[:3]}:{offset[3:] or '00'}" if offset[0] in "+-" else "UTC"


def select_format(text: pd.Series, candidates: list[Format]) -> Format:
    """Return the only one of `candidates`, or raise `ValueError` with an ambiguous value."""
    first, *others = candidates
    if others:
        location = describe_first_match(text, first.values.fillna(0) != others[0].values.fillna(0))
        problem = "its day or its month first. Pass --date-order, or write dates as 2024-01-31"
        if first.written in (".", ","):
            problem = "a decimal mark or a thousands separator. Set it with --decimal"
        raise ValueError(f"Column {text.name!r}, {location} could have {problem}.")
    return first


def describe_first_match(values: pd.Series, mask: Any) -> str:
    """Format the index and value of the first row in `mask`, as in "line 4: 'big'"."""
    position = int(np.argmax(np.asarray(mask, bool)))
    value = values.iloc[position]
    printable = value if isinstance(value, str) else np.asarray(value).tolist()
    return f"{values.index.name or 'row'} {values.index[position]}: {printable!r:.60}"


def _sample_values(text: pd.Series) -> pd.Series:
    """Return values that contain a digit, selected independently of the row order."""
    text = text[text.str.contains(r"\d")].sort_values()
    return text.iloc[:: len(text) // SAMPLE_SIZE + 1]


def _select_best(candidates: list[Format]) -> list[Format]:
    """Keep the candidates that parse the most values, and the first of any that agree."""
    max_count = max((candidate.values.count() for candidate in candidates), default=0)
    best: list[Format] = []
    for candidate in candidates:
        is_new = not any(candidate.values.equals(other.values) for other in best)
        if is_new and candidate.values.count() == max_count:
            best.append(candidate)
    return best


def _is_monthly(seconds: pd.Series) -> bool:
    """Whether the times are first days of months, in more than one year."""
    times = seconds.dropna().to_numpy().astype("datetime64[s]")
    is_first_day = times == times.astype("datetime64[M]")
    return bool(is_first_day.all()) and len(np.unique(times.astype("datetime64[Y]"))) > 1
