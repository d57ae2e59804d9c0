"""Rank-based bins of one column, for the histogram estimator."""

import functools
import math
from typing import NamedTuple

import numpy as np

from mine_ib.mutual_info.encodings import compute_level_scores
from mine_ib.mutual_info.variables import Variable

MAX_LEVELS = 256
"""Rarer categories are merged into one bin, which bounds the size of a table."""

MAX_UNMERGED_VALUES = 64
"""A numeric column with at most this many distinct values has one bin for each."""

BIN_COUNT_RANGE = (40, 160)
BINS_PER_ROOT_ROW = 0.8
"""The bin count is this times √rows, so that a cell has one or two rows on average."""

MAX_FINE_BINS = 240
"""Refinement triples the bin count up to this limit, since the cost is cubic in it."""


class Bins(NamedTuple):
    """The bins of a column. Equal values are always in the same bin.

    Attributes:
        ids: The bin of each row.
        fractions: Each bin's fraction of the rows.
        centers: Each bin's mean rank, from 0 to 1. NaN for an unordered bin.
        scores: Each bin's mean normal score. 0 for an unordered bin.
        is_atomic: For each bin, whether it is unordered or holds a single value.
    """

    ids: np.ndarray
    fractions: np.ndarray
    centers: np.ndarray
    scores: np.ndarray
    is_atomic: np.ndarray

    @classmethod
    def from_variable(cls, variable: Variable, bin_count: int) -> Bins:
        """Bin a variable of one column. NaN is an additional, unordered value."""
        values = variable.values[:, 0].astype(float)
        levels, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
        is_ordered = ~np.isnan(levels) & ~variable.is_category
        ranks = (np.cumsum(counts) - counts / 2) / max(counts[is_ordered].sum(), 1)
        scores = np.zeros(len(counts))
        scores[is_ordered] = compute_level_scores(counts[is_ordered])
        if variable.is_category[0]:
            level_bins = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), MAX_LEVELS - 1)
        elif len(counts) <= max(bin_count, MAX_UNMERGED_VALUES):
            level_bins = np.arange(len(counts))
        else:
            # Bins are narrower in the tails, where a copula density is steepest.
            warped = np.arccos(np.clip(1 - 2 * ranks, -1, 1)) / math.pi + ranks
            is_edge = np.diff(np.floor(warped * bin_count / 2)) > 0
            # A value that fills half of an average bin gets a separate bin.
            is_separate = (counts > max(len(values) / bin_count / 2, 3)) | ~is_ordered
            level_bins = np.r_[0, np.cumsum(is_edge | is_separate[1:] | is_separate[:-1])]
        sizes = np.bincount(level_bins, counts)
        centers = np.bincount(level_bins, np.where(is_ordered, ranks, np.nan) * counts) / sizes
        scores = np.bincount(level_bins, scores * counts) / sizes
        is_atomic = (np.bincount(level_bins) == 1) | np.isnan(centers)
        return cls(level_bins[indices], sizes / len(values), centers, scores, is_atomic)

    def get_merged_starts(self, factor: int) -> np.ndarray:
        """The first index of each run of `factor` merged bins. Atomic bins are never merged."""
        is_start = (np.arange(len(self.fractions)) % factor == 0) | self.is_atomic
        return np.flatnonzero(is_start | np.r_[True, self.is_atomic[:-1]])

    def compute_kernel(self, bandwidth: float) -> np.ndarray:
        """Gaussian weights between bins, truncated to avoid slow subnormal numbers."""
        distances = np.square((self.centers[:, None] - self.centers) / bandwidth)
        np.fill_diagonal(distances, 0)
        weights = np.exp(-0.5 * np.fmin(distances, 30))
        return np.where(distances < 30, weights, 0).astype(np.float32)

    def compute_coarsening(self, count: int) -> np.ndarray:
        """The one-hot map to about `count` larger bins. Unordered bins are merged only if rare."""
        is_frequent = self.fractions * count > 0.25
        unordered = np.where(is_frequent, -2 - np.arange(len(self.fractions)), -1)
        keys = np.where(np.isnan(self.centers), unordered, np.floor(self.centers * count))
        return np.equal.outer(keys, np.unique(keys)).astype(float)


class BinnedVariable:
    """A variable of one column. Its default bins are cached for use in many pairs."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    @functools.cached_property
    def bins(self) -> Bins:
        count = np.clip(BINS_PER_ROOT_ROW * math.sqrt(len(self.variable.values)), *BIN_COUNT_RANGE)
        return Bins.from_variable(self.variable, int(count))

    @property
    def fine_bins(self) -> Bins:
        return Bins.from_variable(self.variable, min(MAX_FINE_BINS, 3 * len(self.bins.fractions)))

    def encode_rows(self, max_indicators: int = 16) -> np.ndarray:
        """Inputs of the covariance test: normal score, its absolute value, and indicators."""
        bins = self.bins
        indicators = np.eye(len(bins.fractions))[:, np.isnan(bins.centers)][:, :max_indicators]
        return np.column_stack([bins.scores, np.abs(bins.scores), indicators])[bins.ids]
