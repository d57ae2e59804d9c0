"""Parsing of text as numbers and times, in a known format."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

MISSING_TOKENS = ("", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "?", "-", "--", ".")
"""Lowercase strings that denote a missing value in a number or time column."""

CURRENCY_SYMBOLS = "$€£¥₹₩"

UTC_OFFSET_PATTERN = r"Z|UTC|GMT|[+-]\d\d(?::?\d\d)?"

_EXPONENTS = {"[kK]": "e3", "M": "e6", "bn": "e9"}
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def normalize_text(values: pd.Series) -> pd.Series:
    """Convert to stripped strings, with ASCII for no-break spaces and the Unicode minus sign."""
    text = values.astype("string").str.replace("[\u00a0\u202f]", " ", regex=True)
    return text.str.replace("\u2212", "-").str.strip()


def is_missing(text: pd.Series) -> pd.Series:
    return text.isna() | text.str.lower().isin(MISSING_TOKENS)


def get_number_pattern(decimal: str, allow_grouping: bool = True) -> str:
    """Return a regular expression for numbers. With `decimal` "", it matches only integers."""
    separators = {".": ",", ",": ".", "": ""}[decimal] + " '’"
    digits = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+)" if allow_grouping else r"\d+"
    mantissa = rf"(?:{digits}(?:[{decimal}]\d*)?|[{decimal}]\d+)" if decimal else digits
    return rf"[+-]?{mantissa}(?:[eE][+-]?\d+)?"


def parse_numbers(
    text: pd.Series, decimal: str, unit: str = "", requires_unit: bool = False
) -> pd.Series:
    """Parse floats, including "1.2k" and the accounting forms "(5)" and "5-". Failures are NaN.

    Args:
        text: Normalized strings.
        decimal: The decimal mark, or "" to accept only integers.
        unit: A currency or unit to remove.
        requires_unit: Whether a non-zero number without `unit` is a failure.
    """
    has_unit = text.str.contains(unit, regex=False)
    if unit:
        text = text.str.replace(rf" ?{re.escape(unit)} ?", "", regex=True)
    pattern = get_number_pattern(decimal)
    if not text.str.fullmatch(pattern).all():
        text = text.str.translate(_FULL_WIDTH_TO_ASCII)
        text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        text = text.str.replace(r"^(.*\d)-$", r"-\1", regex=True)
        for suffix, exponent in _EXPONENTS.items():
            text = text.str.replace(rf"(\d){suffix}$", rf"\1{exponent}", regex=True)
        text = text.where(text.str.fullmatch(pattern))
    digits = text.str.replace(rf"[^\deE{decimal}+-]", "", regex=True).str.replace(",", ".")
    numbers = digits.astype(float)
    return numbers.where(has_unit | (numbers == 0)) if requires_unit else numbers


def to_seconds(times: pd.Series, timezone: str = "") -> pd.Series:
    """Convert timedeltas to seconds, and datetimes to wall-clock seconds since 1970.

    A time with a zone is first converted to `timezone`, unless that is "".
    """
    import pandas as pd

    if times.dtype.kind == "M":
        if timezone and times.dt.tz is not None:
            times = times.dt.tz_convert(timezone)
        times = times.dt.tz_localize(None) - pd.Timestamp(0, unit="s").as_unit("s")
    return times.dt.total_seconds()


def has_utc_offset(text: pd.Series) -> pd.Series:
    return text.str.contains(rf"\d:\d\d[\d:.]* ?(?:{UTC_OFFSET_PATTERN})$", na=False)


def parse_times(text: pd.Series, time_format: str, timezone: str = "") -> pd.Series:
    """Parse times in `time_format` to seconds since 1970. Failures are NaN.

    A time with a UTC offset is converted to the wall-clock time of `timezone`, by default UTC.
    """
    import pandas as pd

    text = text.where(text.str.contains(r"\d"))  # pandas parses "now" and "today" in any format.
    times = pd.to_datetime(text, format=time_format, errors="coerce", utc=True)
    if not timezone:
        return to_seconds(times)
    return to_seconds(times, timezone).where(has_utc_offset(text), to_seconds(times))
