"""Per-row values of the mutual information bounds, from a critic's scores of all pairs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mine_ib.ops.statistics import compute_grouped_mean

SMILE_CLIP = 5.0
"""The τ of SMILE (Song and Ermon 2020), which clips the scores of the negative pairs."""

MIN_BLOCK_SIZE = 256
MAX_BLOCK_SIZE = 2048
"""Validation scores blocks of the minimum size. The cost per row is linear in the size."""

MIN_GAIN = 0.002
"""A smaller improvement, in nats, is ignored in model selection and early stopping."""

UNIFORM_WEIGHT = 0.2
"""Divided by the block size, the weight of a constant critic that is mixed into InfoNCE. The bound
stays valid, and one outlier cannot dominate it."""

type PairScorer = Callable[[np.ndarray], np.ndarray]
"""Maps row indices to the critic's matrix of scores T(x[i], y[j])."""


class RowScores(NamedTuple):
    """One value for each row in each field.

    Attributes:
        bound: Its mean is the method's estimate.
        leave_one_out: InfoNCE without the positive pair in the denominator. Its upward bias is
            about equal to the downward bias of InfoNCE.
        joint: The score of the positive pair.
        swap: The positive pair's InfoNCE value minus that of the pair with an exchanged y.
    """

    bound: np.ndarray
    leave_one_out: np.ndarray
    joint: np.ndarray
    swap: np.ndarray


def concatenate_scores(parts: list[RowScores]) -> RowScores:
    return RowScores(*map(np.concatenate, zip(*parts, strict=True)))


def score_rows(
    critic: PairScorer,
    rows: np.ndarray,
    block_size: int = MIN_BLOCK_SIZE,
    method: str = "auto",
    row_limit: float = math.inf,
) -> RowScores:
    """Score the blocks of `rows` starting before `row_limit`. Rows 2k and 2k + 1 are paired."""
    starts = np.arange(0, len(rows), 2)
    blocks = np.array_split(starts, math.ceil(len(starts) / (block_size // 2)))
    matrices = (critic(rows[block[0] : block[-1] + 2]) for block in blocks if block[0] < row_limit)
    return concatenate_scores([_score_block(matrix, method) for matrix in matrices])


def select_block_size(critic: PairScorer, rows: np.ndarray, max_bias: float = 0.02) -> int:
    """The size at which the bias of InfoNCE, which is inverse to the size, is `max_bias` nats."""
    scores = score_rows(critic, rows)
    bias = np.mean(scores.leave_one_out - scores.bound)
    return int(np.clip(MIN_BLOCK_SIZE * bias / max_bias, MIN_BLOCK_SIZE, MAX_BLOCK_SIZE))


def is_significant(gains: np.ndarray, group_ids: np.ndarray, z_score: float) -> bool:
    """Whether the mean gain exceeds `z_score` standard errors, which allows for selection bias."""
    mean, stderr = compute_grouped_mean(gains, group_ids)
    return mean > z_score * max(stderr, gains.std() / math.sqrt(len(gains))) + MIN_GAIN


def _score_block(scores: np.ndarray, method: str) -> RowScores:
    """Evaluate the bound on a square matrix of scores, which is overwritten."""
    count = len(scores)
    index = np.arange(count)
    joint = scores[index, index].astype(float)
    swapped = scores[index, np.minimum(index ^ 1, count - 1)].astype(float)
    if method == "smile":
        scores = np.clip(scores, -SMILE_CLIP, SMILE_CLIP)
    # An in-place float32 log-mean-exp, since this loop dominates the scoring time.
    scores[index, index] = -np.inf
    maximum = scores.max(axis=1)
    scores -= maximum[:, None]
    scores = np.maximum(scores, -60, out=scores).astype(np.float32, copy=False)
    totals = np.exp(scores, out=scores).sum(axis=1)
    log_negatives = np.log(totals / (count - 1), dtype=float) + maximum

    def smooth_ratio(log_ratio: np.ndarray) -> np.ndarray:
        weight = UNIFORM_WEIGHT / count
        return np.logaddexp(log_ratio + math.log1p(-weight), math.log(weight))

    log_all = np.logaddexp(joint, log_negatives + math.log(count - 1)) - math.log(count)
    bound = info_nce = smooth_ratio(joint - log_all)
    if method in ("nwj", "js"):  # The optimal NWJ critic is the log ratio plus one.
        shift = 1.0 if method == "js" else 0.0
        bound = joint + shift - np.exp(np.minimum(log_negatives + shift - 1, 50))
    elif method in ("mine", "dv", "smile"):  # Donsker-Varadhan, linearized over the rows.
        log_partition = np.logaddexp.reduce(log_negatives) - math.log(count)
        bound = joint - log_partition - np.expm1(log_negatives - log_partition)
    swap = info_nce - smooth_ratio(swapped - log_all)
    return RowScores(bound, smooth_ratio(joint - log_negatives), joint, swap)
