"""Type inference for one column, and parsing of later rows with the inferred type."""

from __future__ import annotations

import dataclasses
import math
import re
import unicodedata
from typing import TYPE_CHECKING, Any

import numpy as np

from mine_ib.data import formats, parsing, words
from mine_ib.data.formats import describe_first_match

if TYPE_CHECKING:
    import pandas as pd

NUMBER = "number"
CATEGORY = "category"
TIME = "time"
VECTOR = "vector"
TEXT = "text"
IDENTIFIER = "identifier"
KINDS = (NUMBER, CATEGORY, TIME, VECTOR, TEXT, IDENTIFIER)

NAIVE = "naive"
"""The `timezone` of times that have none."""

LOW_CARDINALITY = 30
"""Up to this many levels, a categorical encoding loses nothing, even for "1", "2", "3+"."""

MAX_COUNTER_OFFSET = 0.1
"""A row counter starts below this fraction of the row count. A column of years does not."""

MAX_PRINTED_PLACEHOLDERS = 3

_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|index|key|unnamed: 0))$|([a-z]I[dD]|^[A-Z]ID)$")
_BOOLEANS = {"true": 1.0, "false": 0.0}


@dataclasses.dataclass(frozen=True)
class Column:
    """The type and format of one column. The field names are the keys of the stored JSON.

    Attributes:
        name: The column name.
        kind: One of `KINDS`.
        levels: The categories as strings, most frequent first. A missing value is "".
        written: The decimal mark of numbers stored as text, or the format of times.
        unit: The currency or unit that accompanies each number.
        width: The length of a vector, or the number of `word_hashes`.
        requires_unit: Whether a non-zero number without `unit` is an error.
        placeholders: Values of a number or time column that are missing values, such as "unknown".
        timezone: The zone to which times are converted, or `NAIVE`. It is "" in files of version
            0.6.0, which use a datetime's own zone, and UTC for text.
        word_hashes: The hash of each word of a text column that has a feature.
    """

    name: str
    kind: str
    levels: tuple[str, ...] = ()
    written: str = ""
    unit: str = ""
    width: int = 1
    requires_unit: bool = False
    placeholders: tuple[str, ...] = ()
    timezone: str = ""
    word_hashes: tuple[int, ...] = ()

    @classmethod
    def infer(cls, values: pd.Series, decimal: str | None = ".", kind: str | None = None) -> Column:
        """Infer the type and format of `values`. Text that is not numbers or times is a category.

        Args:
            values: The column. Error messages quote its name and index, such as line numbers.
            decimal: The decimal mark for text that parses with either. With None, such text
                raises `ValueError`.
            kind: The kind that the user declared, if any.
        """
        name = str(values.name)
        values = _infer_dtype(values)
        if kind not in (None, *KINDS):
            raise ValueError(f"A column's kind is one of {KINDS}. Received for {name!r}: {kind!r}")
        if kind == IDENTIFIER:
            return cls(name, kind)
        if kind == TEXT:
            hashes = words.select_word_hashes(parsing.normalize_text(values))
            if not hashes:
                return cls(name, IDENTIFIER)
            return cls(name, TEXT, width=len(hashes), word_hashes=hashes)
        if kind == CATEGORY or (kind is None and values.dtype == "category"):
            return cls(name, CATEGORY, _list_levels(values))
        if values.dtype.kind == "M":
            return cls(name, TIME, timezone=formats.infer_timezone(values) or NAIVE)
        if values.dtype.kind in "biufm":
            return cls(name, NUMBER, written=values.attrs.get("decimal") or "")
        present = values.dropna()
        if len(present) and np.ndim(present.iloc[0]):
            return cls(name, VECTOR, width=np.size(present.iloc[0]))
        text = parsing.normalize_text(present.drop_duplicates()).drop_duplicates()
        return cls._infer_format(text[~parsing.is_missing(text)], decimal, kind) or cls(
            name, CATEGORY, _list_levels(values)
        )

    @classmethod
    def _infer_format(cls, text: pd.Series, decimal: str | None, kind: str | None) -> Column | None:
        """Return a number or time column for the distinct values `text`, or None if neither."""
        name = str(text.name)
        if kind is None and len(text) and not text.str.contains(r"\d").any():
            return None
        numbers = formats.list_number_formats(text, decimal)
        if _has_only_placeholders(text, numbers[0].values):
            mark, parsed, unit = formats.select_format(text, numbers)
            column = cls(name, NUMBER, (), mark, unit, requires_unit=formats.requires_unit(unit))
        elif (
            times := formats.list_time_formats(text, text.attrs.get("date_order"))
        ) and _has_only_placeholders(text, times[0].values):
            time_format, parsed, _ = formats.select_format(text, times)
            column = cls(
                name, TIME, (), time_format, timezone=formats.infer_timezone(text) or NAIVE
            )
        elif kind is None:
            return None
        else:
            parsed = (times if times and kind == TIME else numbers)[0].values
            location = describe_first_match(text, parsed.isna())
            raise ValueError(f"Column {name!r} must hold {kind}s, but {location} is not one.")
        return dataclasses.replace(column, placeholders=tuple(sorted(text[parsed.isna()])))

    def is_text(self, values: pd.Series) -> bool:
        """Return whether the categories are phrases that repeat too rarely to serve as levels."""
        if self.kind != CATEGORY or len(self.levels) <= LOW_CARDINALITY:
            return False
        text = parsing.normalize_text(values)
        text = text[~parsing.is_missing(text)]
        word_count = words.count_words(text.drop_duplicates()).median()
        return bool(word_count >= 2 and word_count > len(text) / len(self.levels))

    def is_identifier(self, values: pd.Series) -> bool:
        """Return whether `values` are row identifiers rather than a feature."""
        if self.kind == CATEGORY:
            return len(self.levels) > max(len(values) / 2, LOW_CARDINALITY)
        if self.kind != NUMBER or len(values) <= LOW_CARDINALITY or not values.is_unique:
            return False
        return self.is_row_number(self.parse_values(values))

    def is_row_number(self, numbers: np.ndarray) -> bool:
        """Return whether distinct `numbers` are integers that count the rows or have an id name."""
        if (numbers != np.round(numbers)).any():
            return False
        starts_low = 0 <= numbers[0] < MAX_COUNTER_OFFSET * len(numbers)
        is_counter = starts_low and np.median(np.diff(numbers)) == 1
        return bool(is_counter or _ID_NAME_PATTERN.search(self.name))

    def parse_values(self, values: pd.Series, decimal: str | None = None) -> np.ndarray:
        """Parse `values` to floats, in one format.

        Args:
            values: Any rows of this column. If they are part of a file, `attrs["column_formats"]`
                holds the result of `Schema.detect_formats` for the whole file.
            decimal: The decimal mark of their file, if it is known.

        Returns:
            Numbers, seconds, indices into `levels`, or a matrix of vectors or word indicators.
            Missing numbers and unknown categories are NaN.
        """
        values = _infer_dtype(values)
        if self.kind == VECTOR:
            result = self._stack_vectors(values)
        elif self.kind == TEXT:
            return words.encode_words(parsing.normalize_text(values), self.word_hashes)
        elif self._is_native(values):
            result = self._convert_native(values)
        else:  # Parse each distinct value once.
            codes = values.factorize(use_na_sentinel=False)[0]
            text = parsing.normalize_text(values.iloc[np.unique(codes, return_index=True)[1]])
            if self.kind == CATEGORY:
                return self._lookup_levels(text)[codes]
            result = self._parse_text(text, decimal)[codes]
        is_infinite = np.isinf(result).reshape(len(values), self.width).any(axis=1)
        _reject_rows(values, is_infinite, f"Column {self.name!r} is infinite in ", ".")
        return result

    def find_unparsed(self, values: pd.Series, decimal: str | None) -> pd.Series:
        """Return the distinct numbers or times in `values` that the expected format rejects."""
        values = _infer_dtype(values)
        text = parsing.normalize_text(values[:0] if self._is_native(values) else values)
        text = text.drop_duplicates()
        text = text[~self._is_missing(text)]
        return text[self._apply_format(text, self._get_expected_format(text, decimal)).isna()]

    def detect_format(self, unparsed: pd.Series) -> str | None:
        """Return the format that parses the most of the result of `find_unparsed`, or None."""
        if unparsed.empty:
            return None
        if self.kind == NUMBER:
            candidates = formats.list_number_formats(unparsed, None)
        else:
            candidates = formats.list_time_formats(unparsed, unparsed.attrs.get("date_order"))
        candidates = [c for c in candidates if self._apply_format(unparsed, c.written).count()]
        return formats.select_format(unparsed, candidates).written if candidates else None

    def _is_native(self, values: pd.Series) -> bool:
        """Whether the dtype of `values` already represents this column's numbers or times."""
        return values.dtype.kind in {NUMBER: "biufmM", TIME: "mM"}.get(self.kind, "")

    def _convert_native(self, values: pd.Series) -> np.ndarray:
        if values.dtype.kind in "mM":
            has_zone = values.dtype.kind == "M" and values.dt.tz is not None
            self._check_timezone(values, values.notna() & has_zone)
            values = parsing.to_seconds(values, self._get_target_zone())
        numbers = values.to_numpy(float, na_value=np.nan)
        if self.requires_unit:
            self._reject_unparsed(values, np.nan_to_num(numbers) != 0, "")
        return numbers

    def _get_target_zone(self) -> str:
        return "" if self.timezone == NAIVE else self.timezone

    def _check_timezone(self, values: pd.Series, has_zone: pd.Series) -> None:
        if self.timezone == NAIVE and has_zone.any():
            raise ValueError(
                f"Column {self.name!r} had no time zone in training, but "
                f"{describe_first_match(values.astype(str), has_zone)} has one. Convert the times "
                "to the training data's local time, and remove the zone."
            )

    def _lookup_levels(self, text: pd.Series) -> np.ndarray:
        """Return the index of each value in `levels`, by exact and then by canonical match."""
        exact = {level: index for index, level in enumerate(self.levels)}
        canonical: dict[str, float] = {
            _canonicalize_level(level): index for level, index in reversed(exact.items())
        }
        # An empty cell maps to the level of any missing-value token, such as "?" or "NA".
        missing = (canonical[token] for token in parsing.MISSING_TOKENS if token in canonical)
        canonical[""] = next(missing, math.nan)
        cells = text.fillna("")
        return np.array(
            [exact.get(cell, canonical.get(_canonicalize_level(cell))) for cell in cells], float
        )

    def _is_missing(self, text: pd.Series) -> np.ndarray:
        is_placeholder = text.str.lower().isin([value.lower() for value in self.placeholders])
        return (parsing.is_missing(text) | is_placeholder).to_numpy(bool)

    def _get_expected_format(self, text: pd.Series, decimal: str | None) -> str:
        """Return the file's or else the training format. "" means an unknown decimal mark."""
        if self.kind == NUMBER:
            return decimal or self.written or text.attrs.get("decimal", ".") or ""
        return formats.apply_date_order(self.written or "ISO8601", text.attrs.get("date_order"))

    def _apply_format(self, text: pd.Series, written: str) -> pd.Series:
        if self.kind != NUMBER:
            return parsing.parse_times(text, written, self._get_target_zone())
        numbers = parsing.parse_numbers(text, written, self.unit, self.requires_unit)
        if numbers.hasnans and not self.unit:
            return numbers.where(numbers.notna(), text.str.lower().map(_BOOLEANS).astype(float))
        return numbers

    def _parse_text(self, text: pd.Series, decimal: str | None) -> np.ndarray:
        """Parse numbers or times in the expected format, or else all in one other format."""
        is_present = ~self._is_missing(text)
        result = np.full(len(text), np.nan)
        text = text[is_present]
        file_formats = text.attrs.get("column_formats")
        written = (file_formats or {}).get(self.name, self._get_expected_format(text, decimal))
        parsed = self._apply_format(text, written)
        if file_formats is None and (detected := self.detect_format(text[parsed.isna()])):
            written = detected
            parsed = self._apply_format(text, written)
        self._reject_unparsed(text, parsed.isna(), written)
        if self.kind == TIME:
            self._check_timezone(text, parsing.has_utc_offset(text))
        result[is_present] = parsed
        return result

    def _reject_unparsed(self, values: pd.Series, mask: Any, written: str) -> None:
        details = {"format" if self.kind == TIME else "decimal mark": written, "unit": self.unit}
        expected = " and".join(f" the {key} {value!r}" for key, value in details.items() if value)
        prefix = f"Column {self.name!r} holds {self.kind}s{expected and ' with'}{expected}, but "
        _reject_rows(values, mask, prefix, " cannot be read as one.")

    def _stack_vectors(self, values: pd.Series) -> np.ndarray:
        is_present = values.notna().to_numpy()
        is_ragged = is_present & (values.map(np.size) != self.width).to_numpy(bool)
        prefix = f"The vectors in column {self.name!r} differ in length: "
        _reject_rows(values, is_ragged, prefix, f" does not hold {self.width} numbers.")
        matrix = np.full((len(values), self.width), np.nan)
        if is_present.any():
            matrix[is_present] = np.stack([np.ravel(vector) for vector in values[is_present]])
        return matrix

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Column:
        converted: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.items()
        }
        return cls(**converted)

    def list_caveats(self) -> list[str]:
        """Describe the values whose interpretation the user may not expect."""
        caveats = []
        if self.placeholders:
            listed = ", ".join(f"{v!r:.30}" for v in self.placeholders[:MAX_PRINTED_PLACEHOLDERS])
            omitted_count = len(self.placeholders) - MAX_PRINTED_PLACEHOLDERS
            suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
            caveats.append(f"Column {self.name!r}: {listed}{suffix} read as missing.")
        first_spellings: dict[str, str] = {}
        for level in self.levels:
            if (first := first_spellings.setdefault(_fold_case(level), level)) != level:
                pair = f"{first!r:.30} and {level!r:.30}"
                return [f"Column {self.name!r}: {pair} read as different categories."]
        return caveats

    def __str__(self) -> str:
        details = {
            CATEGORY: len(self.levels),
            VECTOR: self.width,
            TEXT: f"{self.width} words",
            NUMBER: self.unit,
            TIME: self.written.removeprefix("ISO8601"),
        }.get(self.kind)
        return f"{self.name} ({details})" if details else self.name


def _reject_rows(values: pd.Series, mask: Any, prefix: str, suffix: str) -> None:
    """Raise `ValueError` if `mask` selects a row, quoting it between `prefix` and `suffix`."""
    if mask.any():
        raise ValueError(prefix + describe_first_match(values, mask) + suffix)


def _infer_dtype(values: pd.Series) -> pd.Series:
    values = values.infer_objects() if values.dtype == object else values
    if values.dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported: pass the two parts of {values.name!r} as two columns."
        )
    return values


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _canonicalize_level(text: str) -> str:
    """Normalize case and Unicode form, and strip a trailing full stop or a zero fraction."""
    return re.sub(r"(?<=\w)\.$|(?<=\d)[.,]0+$", "", _fold_case(text))


def _list_levels(values: pd.Series) -> tuple[str, ...]:
    counts = values.value_counts(dropna=False, sort=False)
    counts.index = parsing.normalize_text(counts.index.to_series()).fillna("").str.normalize("NFC")
    counts = counts[counts > 0].groupby(level=0).sum()
    return tuple(counts.sort_values(ascending=False, kind="stable").index)


def _has_only_placeholders(text: pd.Series, parsed: pd.Series) -> bool:
    """Return whether the distinct values of `text` that are NaN in `parsed` are placeholders.

    They must be fewer than the square root of the parsed ones. One with a digit, such as "3+", is
    a placeholder only in a column that has too many values to be a category.
    """
    unparsed = text[parsed.isna()]
    if unparsed.str.contains(r"\d").any() and parsed.count() <= LOW_CARDINALITY:
        return False
    return unparsed.empty or len(unparsed) ** 2 < parsed.count()
