"""Separates a table's content, which determines an estimate, from the order of its rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mine_ib.data import autocorrelation, dependence, duplicates
from mine_ib.data.dependence import SampleGroups
from mine_ib.data.schema import impute_median


def sort_rows(matrices: Sequence[np.ndarray], order: np.ndarray) -> np.ndarray:
    """Sort the row indices `order` by the rows' values. Equal rows keep their relative order."""
    for matrix in reversed(matrices):
        if matrix.shape[1] <= duplicates.MAX_FACTORIZED_COLUMNS:
            order = order[np.lexsort(matrix[order].T[::-1])]
        else:  # Comparing bytes is faster than one pass for each column.
            rows = np.ascontiguousarray(matrix[order])
            order = order[np.argsort(rows.view(f"V{rows[0].nbytes}")[:, 0], kind="stable")]
    return order


class RowStructure:
    """The dependence between a table's rows.

    Args:
        matrices: All variables of the table. NaN is a missing value.
        groups: The `groups` argument, or a `SampleGroups` to use unchanged. Any value but None
            disables the detection of series.
        time_order: The row indices in order of their timestamps, if there are any.

    Attributes:
        groups: The duplicates and the user's groups, which do not depend on the row order.
    """

    def __init__(
        self, matrices: Sequence[np.ndarray], groups: Any, time_order: np.ndarray | None = None
    ) -> None:
        rows = np.arange(len(matrices[0]))
        self._sequences: list[tuple[np.ndarray, np.ndarray]] = []
        if isinstance(groups, SampleGroups):
            self.groups = groups
            self._order = rows
            return
        user_ids = dependence.encode_group_ids(groups, len(rows))
        keys = [] if user_ids is None else [user_ids[:, None]]
        self._order = order = sort_rows([*keys, *matrices], rows)
        matrices = [impute_median(matrix) for matrix in matrices]
        found = dependence.find_duplicate_groups(
            [matrix[order] for matrix in matrices], None if user_ids is None else user_ids[order]
        )
        self.groups = dataclasses.replace(found, ids=found.ids[np.argsort(order)])
        if groups is None:
            self._add_sequence(rows, matrices)
            if time_order is not None and not np.array_equal(time_order, rows):
                self._add_sequence(time_order, [*matrices, np.argsort(time_order)[:, None]])

    def _add_sequence(self, order: np.ndarray, matrices: Sequence[np.ndarray]) -> None:
        """Store an order in which the rows may be a series, without duplicates, and its keys."""
        originals = order[np.sort(duplicates.get_first_indices(self.groups.ids[order]))]
        keys = [m[:, autocorrelation.is_sorted(m[order])][originals] for m in matrices]
        self._sequences.append((originals, np.hstack(keys)))

    def shuffle_rows(
        self, matrices: Sequence[np.ndarray], rng: np.random.Generator
    ) -> tuple[np.ndarray, SampleGroups]:
        """Return row indices in a random order, and the groups of the rows in that order.

        The result depends on `rng` and on the values of `matrices`, but not on their order.
        Declared time blocks keep their order.
        """
        if self.groups.is_time_ordered:
            return self._order, self.groups
        order = rng.permutation(sort_rows(matrices, self._order))
        return order, SampleGroups(duplicates.factorize_rows(self.groups.ids[order, None]))

    def is_autocorrelated(self, matrix: np.ndarray) -> bool:
        """Whether `matrix` can be part of a series. It costs less than `find_time_blocks`."""
        sketches = (dependence.sketch_matrix(matrix[rows]) for rows, _ in self._sequences)
        return any(map(autocorrelation.has_autocorrelation, sketches))

    def find_time_blocks(
        self, variables: Sequence[np.ndarray], max_classes: float = math.inf
    ) -> tuple[np.ndarray, SampleGroups] | None:
        """Return row indices in time order and their blocks, if all `variables` are series.

        Rows that are sorted by an unobserved key of at most `max_classes` levels are not a series.
        """
        for originals, sort_keys in self._sequences:
            series = [dependence.sketch_matrix(variable[originals]) for variable in variables]
            keys = np.hstack([sort_keys, *(m[:, autocorrelation.is_sorted(m)] for m in series)])
            time = autocorrelation.estimate_autocorrelation_time(series, keys, max_classes)
            if time is not None:
                positions = np.argsort(self.groups.ids[originals])[self.groups.ids]
                order = np.argsort(positions, kind="stable")
                return order, dependence.group_by_time(SampleGroups(positions[order]), time)
        return None
