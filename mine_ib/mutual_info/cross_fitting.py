"""Grouped cross-validation folds, and the scores of critics on their test rows."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from mine_ib.data import splitters
from mine_ib.data.dependence import SampleGroups
from mine_ib.mutual_info import scoring
from mine_ib.mutual_info.scoring import PairScorer, RowScores

MAX_FOLDS = 5
GROUPS_PER_FOLD = 20_000
"""There are 2 + this / groups folds: with many groups, a smaller training set loses little."""

MAX_TEST_ROWS = 100_000
"""A fold scores at most this many rows: the standard error is then about 0.002 nats."""

VALIDATION_FRACTION = 0.125
MIN_VALIDATION_ROWS = 400
MAX_VALIDATION_ROWS = 2048
MAX_INNER_FOLDS = 4
"""Below `MIN_VALIDATION_ROWS`, model selection is noisy, so an outer fold averages several
critics, each with a separate validation split."""

TRAINING_SCORE_ROWS = 4096
"""The training rows that each critic scores to measure its generalization gap."""


class Split(NamedTuple):
    """The training and validation rows of one inner fold.

    Attributes:
        validation_groups: The group id of each validation row.
        group_count: The number of groups among the training rows.
    """

    training: np.ndarray
    validation: np.ndarray
    validation_groups: np.ndarray
    group_count: int

    def score_validation(self, critic: PairScorer) -> np.ndarray:
        return scoring.score_rows(critic, self.validation).bound

    def is_better(self, critic: PairScorer, baseline: PairScorer, z_score: float = 1.5) -> bool:
        """Whether `critic` scores significantly higher than `baseline` on the validation rows."""
        gains = self.score_validation(critic) - self.score_validation(baseline)
        return scoring.is_significant(gains, self.validation_groups, z_score)


class Fold(NamedTuple):
    """One outer fold.

    Attributes:
        test: The row indices. Rows 2k and 2k + 1 are exchanged in the permutation test.
        swap_units: For each test row, the id of the pair of groups that is exchanged, or -1.
        splits: The inner folds of the remaining rows.
    """

    test: np.ndarray
    swap_units: np.ndarray
    splits: list[Split]


@dataclasses.dataclass
class CrossFit:
    """Collects the scores of each fold's critic.

    Attributes:
        block_size: The maximum number of rows whose pairs are scored together.
        test_scores: For each fold, the selected critic's scores on the test rows.
        training_scores: For each fold, the result of `score_training_rows` for that critic.
        learning_curves: The steps and the validation scores of each fold's first network.
        still_rising: Whether one of those networks had not converged.
        effective_size: The effective number of independent training rows.
        is_normal: Whether the representations of x and y pass a test of joint normality.
        linear_nats: The test score of the Gaussian critics.
        undetected_nats: The information that those may have missed in many weak correlations.
        copula_excess: For each row, the Gaussian log ratio minus its bound. None unless the
            variates pass the normality test.
        table_count: The number of folds that selected a contingency table as their critic.
    """

    folds: list[Fold]
    method: str
    block_size: int = 0
    test_scores: list[RowScores] = dataclasses.field(default_factory=list)
    training_scores: list[np.ndarray] = dataclasses.field(default_factory=list)
    learning_curves: dict[str, tuple[list[int], list[float]]] = dataclasses.field(
        default_factory=dict
    )
    still_rising: bool = False
    effective_size: float = 0.0
    is_normal: bool = False
    linear_nats: float = 0.0
    undetected_nats: float = 0.0
    copula_excess: np.ndarray | None = None
    table_count: int = 0

    def score_test_rows(self, critic: PairScorer, index: int) -> RowScores:
        return scoring.score_rows(critic, self.folds[index].test, self.block_size, self.method)

    def score_training_rows(self, critic: PairScorer, index: int) -> np.ndarray:
        """Score the next fold's first test blocks, which are mostly training rows of this fold."""
        rows = self.folds[(index + 1) % len(self.folds)].test
        options = (self.block_size, self.method, TRAINING_SCORE_ROWS)
        return scoring.score_rows(critic, rows, *options).bound

    def compute_generalization_gap(self) -> float:
        """The mean of training score minus test score, paired by row to cancel sampling error."""
        gains = []
        for index, scores in enumerate(self.training_scores):
            following = (index + 1) % len(self.folds)
            rows = self.folds[following].test[: len(scores)]
            differences = scores - self.test_scores[following].bound[: len(scores)]
            gains.append(differences[np.isin(rows, self.folds[index].splits[0].training)])
        return max(float(np.concatenate(gains).mean()), 0.0)


def rank_groups(groups: SampleGroups, rng: np.random.Generator) -> np.ndarray:
    """For each row, its group's rank. The rank modulo a fold count gives balanced folds.

    Time blocks keep their order, so that each fold covers every period. Other groups are ranked by
    size, with ties broken at random.
    """
    if groups.is_time_ordered:
        return groups.ids
    return splitters.assign_folds(groups.ids, np.zeros_like(groups.ids), groups.count, rng)


def split_folds(groups: SampleGroups, rng: np.random.Generator) -> list[Fold]:
    """Three to five outer folds that keep each group intact. No row is a test row twice."""
    count = min(2 + math.ceil(GROUPS_PER_FOLD / groups.count), MAX_FOLDS)
    rows = rng.permutation(len(groups.ids))
    ranks = rank_groups(groups, rng)[rows]
    folds = []
    for index in range(count):
        is_test = ranks % count == index
        test, units = _pair_rows(rows[is_test], ranks[is_test] // count, rng)
        units = np.where(units < 0, -1, units * count + index)
        splits = _split_validation(rows[~is_test], ranks[~is_test], rng)
        folds.append(Fold(test[:MAX_TEST_ROWS], units[:MAX_TEST_ROWS], splits))
    return folds


def _split_validation(rows: np.ndarray, ids: np.ndarray, rng: np.random.Generator) -> list[Split]:
    """Inner folds of `rows` with disjoint validation groups. `ids` holds each row's group."""
    distinct, ids = np.unique(ids, return_inverse=True)
    ids = rng.permutation(len(distinct))[ids]
    size = int(np.clip(round(VALIDATION_FRACTION * len(distinct)), 2, MAX_VALIDATION_ROWS))
    count = min(math.ceil(MIN_VALIDATION_ROWS / np.sum(ids < size)), MAX_INNER_FOLDS)
    splits = []
    for index in range(min(count, len(distinct) // size)):
        is_held_out = ids // size == index
        kept = np.flatnonzero(is_held_out)[:MAX_VALIDATION_ROWS]
        splits.append(Split(rows[~is_held_out], rows[kept], ids[kept], len(distinct) - size))
    return splits


def _pair_rows(
    rows: np.ndarray, ids: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pair the rows of group 2k with those of group 2k + 1, and shuffle the pairs.

    Returns:
        The reordered rows, and for each its k. Unpaired rows have -1.
    """
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    sizes = np.bincount(ids, minlength=ids[-1] + 2)
    offsets = np.arange(len(ids)) - np.searchsorted(ids, ids)
    first = np.flatnonzero((ids % 2 == 0) & (offsets < sizes[ids ^ 1]))
    paired = np.column_stack([first, first + sizes[ids[first]]]).ravel()
    indices = np.r_[paired, rng.permutation(np.setdiff1d(np.arange(len(ids)), paired))]
    units = np.where(np.arange(len(ids)) < len(paired), ids[indices] // 2, -1)
    shuffled = np.arange(len(ids))
    rng.shuffle(shuffled[: len(ids) // 2 * 2].reshape(-1, 2))
    return rows[order[indices[shuffled]]], units[shuffled]
