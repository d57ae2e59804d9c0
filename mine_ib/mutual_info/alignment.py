"""Places several series on one time axis, and finds the steps whose lagged values exist."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mine_ib.data import dependence, periodicity, timestamps
from mine_ib.mutual_info import inputs
from mine_ib.mutual_info.inputs import Feature

BREAK = 2**32
"""The distance, in steps, between trials and across a gap of unknown length. No lag spans it."""


class AlignedSeries:
    """Named series on one time axis, in one trial or in several.

    A step is an index into `positions`, which are in time order.

    Attributes:
        features: The parsed series, without their date columns.
        positions: The time of each step, in sampling intervals.
        trial_ids: The trial of each step.
        notes: What was inferred about the order of the rows and about gaps.
    """

    def __init__(self, series: Mapping[str, Any], trials: Any) -> None:
        self.features: dict[str, Feature] = {}
        self.notes: list[str] = []
        indexes = {}
        for name, value in series.items():
            if value is not None:
                index, columns = timestamps.find_timestamps(value)
                values = value.drop(columns=columns) if columns else value
                self.features[name] = Feature.parse(values, name)
                indexes[name] = index
        times, rows = self._align_rows(indexes, trials)
        step_count = max(map(len, rows.values()))
        ids = dependence.encode_group_ids(trials, step_count)
        ids = np.zeros(step_count, int) if ids is None else ids
        order = np.argsort(ids, kind="stable")
        self.trial_ids = ids[order]
        is_continued = np.diff(self.trial_ids) == 0
        distances = np.ones(len(is_continued), int)
        if times is not None:
            order, distances = self._sort_by_time(times, order, is_continued)
        self.positions = np.r_[0, np.cumsum(np.where(is_continued, distances, BREAK))]
        self._rows = {}  # For each step, the series' row, or -1 in a gap.
        for name, feature in self.features.items():
            indices = rows[name][order]
            self._rows[name] = np.where(feature.is_complete[indices], indices, -1)
            if missing_count := np.sum(~feature.is_complete):
                self.notes.append(
                    f"{missing_count:,} rows of {name} have missing values, and were left out."
                )

    def _align_rows(
        self, indexes: Mapping[str, pd.Index | None], trials: Any
    ) -> tuple[pd.Index | None, dict[str, np.ndarray]]:
        """The timestamps of all series, and each series' row at each of them, or -1."""
        timed = {name: index for name, index in indexes.items() if index is not None}
        if missing := [name for name, index in timed.items() if index.hasnans]:
            raise ValueError(f"The time index of `{missing[0]}` has a missing value.")
        times = next(iter(timed.values()), None)
        if times is None or all(index.equals(times) for index in timed.values()):
            inputs.check_equal_lengths(self.features)
            return times, {name: np.arange(len(item)) for name, item in self.features.items()}
        kinds = {(type(index), getattr(index, "tz", None) is None) for index in timed.values()}
        is_unique = all(index.is_unique for index in timed.values())
        if trials is not None or len(timed) < len(indexes) or len(kinds) > 1 or not is_unique:
            raise ValueError(
                f"The timestamps of {list(timed)} differ. Aligning them needs unique timestamps in "
                "every series, a time zone in all or none, and no `trials`."
            )
        for index in timed.values():
            times = times.union(index)
        rows = {name: index.get_indexer(times) for name, index in timed.items()}
        shared_count = np.sum(np.min(list(rows.values()), axis=0) >= 0)
        if shared_count < inputs.MIN_ROWS:
            raise ValueError(
                f"The series must share at least {inputs.MIN_ROWS} timestamps. Resample them to "
                f"one time grid. Received: {shared_count}"
            )
        self.notes.append(f"The series were aligned by time, and share {shared_count:,} steps.")
        return times, rows

    def _sort_by_time(
        self, times: pd.Index, order: np.ndarray, is_continued: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sort `order` by time within each trial, and count the steps between adjacent rows."""
        time_order = order[np.lexsort((times.asi8[order], self.trial_ids))]
        is_sorted = np.array_equal(time_order, order)
        distances = timestamps.count_steps(times[time_order], is_continued)
        is_repeated = is_continued & (distances == 0)
        if is_repeated.any():
            timestamp = times[time_order[is_repeated.argmax()]]
            if not is_sorted:
                raise ValueError(
                    f"The rows are not in time order, and the timestamp {timestamp} repeats. Sort "
                    "them, or pass `trials` (--groups) if they hold several recordings."
                )
            self.notes.append(
                f"Timestamps such as {timestamp} repeat, so each row is one step. Pass `trials` "
                "(--groups) if the rows hold several recordings."
            )
            distances = np.where(distances > 1, BREAK, 1)
        if not is_sorted:
            self.notes.append("The rows were not in time order, and were sorted by time.")
        if gap_count := np.sum(is_continued & (distances > 1)):
            self.notes.append(f"The timestamps have {gap_count:,} gaps, whose steps are missing.")
        return time_order, distances

    def get_rows(self, name: str, steps: np.ndarray, lag: int = 0) -> np.ndarray:
        """The row of the series `name` that is `lag` before each step, or -1 in a gap."""
        expected = self.positions[steps] - lag
        found = np.minimum(np.searchsorted(self.positions, expected), len(self.positions) - 1)
        return np.where(self.positions[found] == expected, self._rows[name][found], -1)

    def find_steps(self, lags: Mapping[str, Iterable[int]]) -> np.ndarray:
        """The steps at which each series in `lags` has a value at all of its lags."""
        steps = np.arange(len(self.positions))
        for name in self.features.keys() & lags.keys():
            for lag in lags[name]:
                steps = steps[self.get_rows(name, steps, lag) >= 0]
        return steps

    def find_inner_steps(self, before: int, after: int) -> np.ndarray:
        """The steps at least `before` from their trial's start and `after` from its end."""
        starts = self.positions[np.searchsorted(self.trial_ids, self.trial_ids)]
        ends = self.positions[np.searchsorted(self.trial_ids, self.trial_ids, "right") - 1]
        return np.flatnonzero(
            (self.positions - starts >= before) & (ends - self.positions >= after)
        )

    def get_values(self, steps: np.ndarray, lags: Mapping[str, Iterable[int]]) -> Feature:
        """The columns of each series in `lags`, at each of its lags before `steps`."""
        parts = [
            feature.take(self.get_rows(name, steps, lag))
            for name, feature in self.features.items()
            for lag in lags.get(name, ())
        ]
        table = pd.concat([part.table for part in parts], axis=1)
        return Feature(table, any(part.is_identifier for part in parts))

    def group_steps(
        self, steps: np.ndarray, lags: Mapping[str, int], window_length: int
    ) -> dependence.SampleGroups:
        """Group by trial if there are enough, else by time blocks for the two series in `lags`."""
        if len(steps) < inputs.MIN_ROWS:
            raise ValueError(
                f"At least {inputs.MIN_ROWS} steps must have all lagged values, within their trial "
                f"and outside gaps. Use shorter lags or longer series. Received: {len(steps)}"
            )
        trials, ids = np.unique(self.trial_ids[steps], return_inverse=True)
        if len(trials) >= dependence.MIN_TIME_BLOCKS:
            return dependence.SampleGroups(ids)
        matrices = [
            self.features[name].values[self.get_rows(name, steps, lag)]
            for name, lag in lags.items()
        ]
        return dependence.make_time_blocks(matrices, window_length)

    def describe_common_period(self) -> list[str]:
        """A note on a cycle of the first two series, in the longest stretch without a break."""
        segments = np.r_[0, np.cumsum(np.diff(self.positions) > len(self.positions))]
        steps = np.flatnonzero(segments == np.bincount(segments).argmax())
        offsets = self.positions[steps] - self.positions[steps[0]]
        is_near = offsets < 4 * len(offsets)  # This bounds the memory if gaps dominate.
        steps, offsets = steps[is_near], offsets[is_near]
        grids = []
        for name, feature in self.features.items():
            rows = self._rows[name][steps]
            values = feature.values[rows[rows >= 0], : periodicity.MAX_COLUMNS]
            if len(values) < inputs.MIN_ROWS:
                return []
            grids.append(np.full((offsets[-1] + 1, values.shape[1]), np.nan))
            grids[-1][offsets[rows >= 0]] = values
        return periodicity.describe_common_period(*grids)
