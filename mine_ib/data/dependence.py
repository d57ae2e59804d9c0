"""Groups of dependent samples, which splits, bounds, folds and p-values must keep intact."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mine_ib.data import autocorrelation, duplicates
from mine_ib.utils.tensors import to_array

SKETCH_WIDTH = 64
"""Wider matrices are projected to this many columns, which bounds the cost of the search."""

MIN_GROUPS = 10
"""Minimum number of independent groups from which a standard error is estimated."""

MIN_TIME_BLOCKS = 20
"""Minimum number of time blocks, so that each half of a series still has `MIN_GROUPS`."""

BLOCK_LENGTH_RATIO = 8
"""Block length in autocorrelation times, so that most rows are far from a block boundary."""

OVERRIDE_HINT = "`groups` overrides this."

SERIES_NOTE = (
    "The order of the rows matters: they are autocorrelated, as in a time series, so they were "
    f"grouped into time blocks. {OVERRIDE_HINT}"
)


class RowWarning(UserWarning):
    """Reports what was inferred about the rows, such as duplicates, a series or gaps."""


def warn_about_rows(notes: Iterable[str]) -> None:
    """Issue each note as a `RowWarning` that points to the user's call."""
    for note in notes:
        warnings.warn(note, RowWarning, skip_file_prefixes=(str(Path(__file__).parents[1]),))


@dataclasses.dataclass(frozen=True)
class SampleGroups:
    """A partition of the rows into mutually independent groups.

    Attributes:
        ids: The zero-based group id of each row.
        is_time_ordered: Whether the groups are consecutive time blocks, ordered by id.
        notes: Messages for the user about the dependence that was detected.
        unordered: For detected time blocks, the groups of duplicates that were merged into them.
    """

    ids: np.ndarray
    is_time_ordered: bool = False
    notes: tuple[str, ...] = ()
    unordered: SampleGroups | None = None

    @property
    def count(self) -> int:
        return int(self.ids.max()) + 1


def find_sample_groups(
    variables: Sequence[np.ndarray],
    groups: Any = None,
    *,
    labels: np.ndarray | None = None,
    fingerprints: np.ndarray | None = None,
) -> SampleGroups:
    """Group duplicates and near-duplicates, and merge them with `groups` or with time blocks.

    Args:
        variables: Numeric matrices with the same rows, such as x and y.
        groups: One id per row, which disables the autocorrelation test. False, or a unique id for
            every row, declares all rows independent. A `SampleGroups` is returned unchanged.
        labels: Columns that are used only as possible sort keys.
        fingerprints: Row hashes that distinguish rows when `variables` are only sketches.
    """
    if isinstance(groups, SampleGroups):
        return groups
    user_ids = encode_group_ids(groups, len(variables[0]))
    unordered = find_duplicate_groups(variables, user_ids, fingerprints)
    if user_ids is not None:
        return unordered
    originals = duplicates.get_first_indices(unordered.ids)
    matrices = variables if labels is None else [*variables, labels.reshape(len(labels), -1)]
    sort_keys = np.hstack([matrix[:, autocorrelation.is_sorted(matrix)] for matrix in matrices])
    time = autocorrelation.estimate_autocorrelation_time(
        [sketch_matrix(variable)[originals] for variable in variables], sort_keys[originals]
    )
    return unordered if time is None else group_by_time(unordered, time)


def find_duplicate_groups(
    matrices: Sequence[np.ndarray],
    user_ids: np.ndarray | None,
    fingerprints: np.ndarray | None = None,
) -> SampleGroups:
    """Group duplicates and near-duplicates, and merge them with the groups `user_ids`."""
    row_count = len(matrices[0])
    if user_ids is not None and user_ids.max() + 1 == row_count:
        return SampleGroups(np.arange(row_count))
    keys = [duplicates.factorize_rows(matrix) for matrix in matrices]
    if fingerprints is not None:
        keys.append(fingerprints)
    row_ids = duplicates.factorize_rows(np.column_stack(keys))
    ids = duplicates.group_duplicates(np.hstack(list(map(sketch_matrix, matrices))), row_ids)
    notes: tuple[str, ...] = ()
    if duplicate_count := row_count - ids.max() - 1:
        notes = (
            f"{duplicate_count:,} rows are copies or near copies of other rows, and were grouped "
            f"with them. {OVERRIDE_HINT}",
        )
    if user_ids is not None:  # Each row is an edge between its duplicate set and its user group.
        ids = duplicates.label_components(ids, user_ids + ids.max() + 1)[ids]
    return SampleGroups(ids, notes=notes)


def group_by_time(unordered: SampleGroups, autocorrelation_time: float) -> SampleGroups:
    """Merge groups whose ids are in time order into time blocks."""
    block_count = _count_time_blocks(unordered.count, autocorrelation_time)
    ids = unordered.ids * block_count // unordered.count
    return SampleGroups(ids, True, (*unordered.notes, SERIES_NOTE), unordered)


def regroup_within_classes(
    blocks: SampleGroups, matrix: np.ndarray, labels: np.ndarray
) -> SampleGroups:
    """Undo the effect on detected time blocks of sorting the rows of `matrix` by `labels`.

    Such blocks hold whole classes, which a density that is fitted on the other blocks then lacks.
    A stable sort keeps the order within each class, so block k takes the k-th part of every class.
    The rows are independent if they are so within the classes.
    """
    if blocks.unordered is None:
        return blocks
    originals = duplicates.get_first_indices(blocks.unordered.ids)
    classes = autocorrelation.find_strata(duplicates.factorize_rows(labels[originals])[:, None])
    if not classes.any():
        return blocks
    residuals = autocorrelation.subtract_means(matrix[originals], classes)
    time = autocorrelation.estimate_autocorrelation_time([residuals], np.zeros((len(classes), 0)))
    if time is None:
        return blocks.unordered
    sizes = np.bincount(classes)
    if sizes.mean() < MIN_TIME_BLOCKS * time:  # A class's parts would depend on each other.
        return blocks
    positions = np.argsort(np.argsort(classes, kind="stable")) - (np.cumsum(sizes) - sizes)[classes]
    ids = positions * _count_time_blocks(sizes.mean(), time) // sizes[classes]
    return dataclasses.replace(blocks, ids=ids[blocks.unordered.ids])


def _count_time_blocks(row_count: float, autocorrelation_time: float) -> int:
    return max(int(row_count / (BLOCK_LENGTH_RATIO * autocorrelation_time)), MIN_TIME_BLOCKS)


def make_time_blocks(variables: Sequence[np.ndarray], window_length: int) -> SampleGroups:
    """Divide time-ordered rows, each of which spans `window_length` steps, into time blocks."""
    row_count = len(variables[0])
    no_keys = np.zeros((row_count, 0))
    autocorrelation_time = max(
        autocorrelation.estimate_autocorrelation_time([sketch_matrix(variable)], no_keys) or 1.0
        for variable in variables
    )
    block_count = _count_time_blocks(row_count, autocorrelation_time + 2 * window_length)
    return SampleGroups(np.arange(row_count) * block_count // row_count, True)


def sketch_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return a count sketch of at most `SKETCH_WIDTH` columns.

    It preserves distances approximately, and integers stay integers.
    """
    if matrix.shape[1] <= SKETCH_WIDTH:
        return matrix.astype(np.result_type(matrix, np.float32), copy=False)
    sketch = np.zeros((len(matrix), SKETCH_WIDTH))
    for seed, start in enumerate(range(0, matrix.shape[1], SKETCH_WIDTH)):
        block = matrix[:, start : start + SKETCH_WIDTH]
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], SKETCH_WIDTH)
        sketch[:, : block.shape[1]] += block * signs[: block.shape[1]]
    return sketch


def encode_group_ids(groups: Any, row_count: int) -> np.ndarray | None:
    """Validate the `groups` argument, and convert it to zero-based integer ids or None."""
    if groups is None:
        return None
    if groups is False:
        return np.arange(row_count)
    import pandas as pd

    values = to_array(groups)
    if values.shape != (row_count,):
        raise ValueError(
            f"`groups` must hold one id for each of {row_count} rows. "
            f"Received: shape={values.shape}"
        )
    ids = pd.factorize(values, sort=True)[0]
    if (ids < 0).any():
        raise ValueError(f"`groups` has a missing value in row {int(np.argmin(ids))}.")
    return ids
