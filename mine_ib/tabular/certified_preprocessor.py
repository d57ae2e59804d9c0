"""The preprocessor of a table estimator with a certificate."""

import base64
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mine_ib.data import duplicates, parsing
from mine_ib.data.columns import CATEGORY, TEXT, Column
from mine_ib.data.formats import describe_first_match
from mine_ib.data.preprocessing import TabularPreprocessor
from mine_ib.data.schema import Schema
from mine_ib.fairness.groups import MAX_STRATA, GroupSchema
from mine_ib.fairness.record import NotCertifiedError
from mine_ib.fairness.sample_checks import TOLERATED_FRACTION, compute_fingerprints, is_excessive
from mine_ib.fairness.splits import GroupedData


@dataclasses.dataclass(frozen=True)
class ColumnDomain:
    """The values of one input column that the certificate covers.

    Attributes:
        irregular_rate: The probability of a missing or unknown value among the certified rows.
        is_sensitive: Whether the column is the attribute, for which no excess is tolerated.
        group_values: If each group has one value in this column, those values.
    """

    irregular_rate: float = 0.0
    is_sensitive: bool = False
    group_values: list[float] | None = None


@dataclasses.dataclass(frozen=True)
class CertifiedPreprocessor(TabularPreprocessor):
    """Rejects values that the certificate does not cover, and appends each training row's fold.

    The ensemble's scores of its training rows are overfitted, and can reveal the attribute. So
    the matrix has a last column with the fold that held the row out, or -1 for a new row.

    Attributes:
        domains: One for each used column.
        fingerprints: The sorted hashes of the training rows. Empty in files of version 0.6.0.
        folds: The fold of each fingerprint.
    """

    domains: tuple[ColumnDomain, ...]
    fingerprints: np.ndarray
    folds: np.ndarray

    @classmethod
    def from_splits(
        cls,
        inputs: TabularPreprocessor,
        training: GroupedData,
        folds: np.ndarray,
        certification: pd.DataFrame,
    ) -> CertifiedPreprocessor:
        """Extend `inputs` with the domains of both splits, and the `folds` of `training`."""
        domains = []
        sensitive = training.sensitive
        first_indices = duplicates.get_first_indices(sensitive.indices)
        columns = list(inputs.schema.parse_columns(training.x))
        for (column, values), (_, held_out) in zip(
            columns,
            inputs.schema.parse_columns(certification),
            strict=True,
        ):
            is_determined = values.ndim == 1 and _is_function_of(values, sensitive.indices)
            is_sensitive = is_determined or column.name in sensitive.schema.columns
            rate = max(_find_irregular(column, v).mean() for v in (values, held_out))
            if not is_sensitive:  # A value that n rows lack can still have a probability of 1 / n.
                rate = max(rate, 1 / len(held_out))
            group_values = values[first_indices].tolist() if is_determined else None
            domains.append(ColumnDomain(float(rate), is_sensitive, group_values))
        fingerprints, index = np.unique(_hash_parsed_rows(columns), return_index=True)
        return cls(inputs.schema, inputs.slots, tuple(domains), fingerprints, folds[index])

    @classmethod
    def from_stored(
        cls, content: dict[str, Any], groups: GroupSchema | None
    ) -> CertifiedPreprocessor:
        """The inverse of `to_dict`. `groups` identifies the attribute in files without domains."""
        inputs = TabularPreprocessor.from_dict(content)
        if "domains" in content:
            domains = tuple(ColumnDomain(**domain) for domain in content["domains"])
        else:
            domains = _infer_domains(inputs, groups.names if groups else ())
        fingerprints = np.frombuffer(base64.b64decode(content.get("fingerprints", "")), "<u4")
        folds = np.frombuffer(base64.b64decode(content.get("folds", "")), np.uint8)
        return cls(inputs.schema, inputs.slots, domains, fingerprints, folds)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "domains": [vars(domain) for domain in self.domains],
            "fingerprints": base64.b64encode(self.fingerprints.astype("<u4").tobytes()).decode(),
            "folds": base64.b64encode(self.folds.astype(np.uint8).tobytes()).decode(),
        }

    @property
    def width(self) -> int:
        return super().width + bool(len(self.folds))

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        matches: np.ndarray | bool = True  # For each row, the groups that agree with it so far.
        columns = list(self.schema.parse_columns(frame))
        for (column, values), domain in zip(columns, self.domains, strict=True):
            is_irregular = _find_irregular(column, values)
            rate = domain.irregular_rate
            if domain.group_values is not None:
                # Comparing the columns jointly rejects a one-hot attribute that is all zero.
                matches = matches & (values[:, None] == domain.group_values)
                is_irregular = ~np.any(matches, axis=1)
                rate = 0.0
            count = int(is_irregular.sum())
            tolerance = 0.0 if domain.is_sensitive else TOLERATED_FRACTION
            if count and is_excessive(count, len(frame), rate, tolerance):
                cells = frame.rename(columns=str)[column.name]
                raise NotCertifiedError(
                    f"Column {column.name!r} is missing or unknown in {count:,} of {len(frame):,} "
                    f"rows, first in {describe_first_match(cells, is_irregular)}. The certificate "
                    f"covers a rate of {rate:.1%}. Pass the values in their training format, or "
                    "fit on similar rows."
                )
        return self.encode_columns(columns, len(frame))

    def encode_columns(
        self, columns: Iterable[tuple[Column, np.ndarray]], row_count: int
    ) -> np.ndarray:
        columns = list(columns)
        matrix = super().encode_columns(columns, row_count)
        if not len(self.folds):
            return matrix
        fingerprints = _hash_parsed_rows(columns)
        index = np.minimum(np.searchsorted(self.fingerprints, fingerprints), len(self.folds) - 1)
        folds = np.where(
            self.fingerprints[index] == fingerprints, self.folds[index].astype(int), -1
        )
        return np.column_stack([matrix, folds.astype(np.float32)])


def hash_table_rows(schema: Schema, frame: pd.DataFrame) -> np.ndarray:
    """A 32-bit hash of each row's parsed values, which is the same after a cast to float32."""
    return _hash_parsed_rows(schema.parse_columns(frame))


def _hash_parsed_rows(columns: Iterable[tuple[Column, np.ndarray]]) -> np.ndarray:
    matrix = np.column_stack([values for _, values in columns])
    return compute_fingerprints(np.nan_to_num(matrix, nan=-1.0))


def _find_irregular(column: Column, values: np.ndarray) -> np.ndarray:
    """The mask of rows whose value is missing or unknown."""
    is_irregular = np.isnan(values).reshape(len(values), -1).any(axis=1)
    if column.kind == CATEGORY:
        is_irregular |= np.isin(values, _find_missing_levels(column))
    elif column.kind == TEXT:
        is_irregular |= ~values.any(axis=1)
    return is_irregular


def _find_missing_levels(column: Column) -> list[int]:
    return [
        index
        for index, level in enumerate(column.levels)
        if level.lower() in parsing.MISSING_TOKENS
    ]


def _is_function_of(values: np.ndarray, group_indices: np.ndarray) -> bool:
    """Whether the column varies, and each group has one value of it."""
    by_group = np.zeros(MAX_STRATA)
    by_group[group_indices] = values
    return bool(np.array_equal(by_group[group_indices], values) and np.ptp(values))


def _infer_domains(
    inputs: TabularPreprocessor, group_names: Sequence[str]
) -> tuple[ColumnDomain, ...]:
    """The domains of a version 0.6.0 file, which stores no rate of missing or unknown values."""
    attribute_values = {value for name in group_names for value in name.split(" & ")}
    domains = []
    for index, column in enumerate(inputs.schema.feature_columns):
        specs = [spec for spec in inputs.slots if spec.column == index]
        has_rare_levels = specs[0].levels < len(column.levels)
        has_missing = _find_missing_levels(column) or any(spec.has_missing for spec in specs)
        levels = column.levels or [f"{knot:g}" for knot in specs[0].knots]
        is_sensitive = len(levels) > 1 and set(levels) <= attribute_values
        rate = float(bool(has_rare_levels or has_missing))
        domains.append(ColumnDomain(rate, is_sensitive))
    return tuple(domains)
