"""An InfoNCE bound on I(Z;Y) for any target, whose critic is the negative task loss.

For a row's target y and K codes, of which one is the row's own, any probability p that a rule
assigns to the own code gives I(Z;Y) >= E[log(K·p)]. Here p is the softmax over the codes of
-Σ multiplier·loss(y, decoder(z)), with one multiplier for each output. The bound therefore needs
neither H(Y) nor a normalized likelihood, and it is tight if the loss is proportional to the true
-log p(y|z) and the relevance is well below log K.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from mine_ib.data import batching
from mine_ib.evaluation.contrastive import split_blocks
from mine_ib.evaluation.gaussian_rate import select_fold
from mine_ib.ops.gaussian import LOG_RATIO_RANGE
from mine_ib.ops.statistics import compute_grouped_mean
from mine_ib.utils.tensors import Nest, to_numpy

BLOCK_SIZE_RANGE = (16, 1000)
"""The limits of K. Large outputs get a small K, so that `MAX_SCORED_VALUES` covers enough rows."""

MAX_SCORED_VALUES = 50_000_000
"""The approximate number of output values that the losses read, which limits the time."""

MAX_CALL_VALUES = 2**20
"""The output values in one call of a loss, which limits the memory use."""

MIN_TARGET_COUNT = 256
"""The number of rows whose targets are scored regardless of the time, if that many are stored."""

MAX_TUNING_ROWS = 500
"""The rows of one fold on which the multipliers of the other fold are selected."""

COARSE_MULTIPLIERS = 2.0 ** np.arange(-8, 21, 2)
"""The first candidates for a multiplier, divided by the standard deviation of its losses."""

REFINEMENTS = (2.0 ** np.linspace(-1.5, 1.5, 7), 2.0 ** np.linspace(-0.3, 0.3, 5))
"""The candidates of each later pass of the coordinate ascent, relative to the current value."""


class UnscorableLossError(ValueError):
    """A loss has no finite value for each pair of a target and an output."""


class OutputRows(NamedTuple):
    """The arrays of one loss: the targets, the decoder's outputs and the mask of the outputs."""

    targets: Nest
    outputs: Nest
    mask: np.ndarray


class _FoldLosses(NamedTuple):
    """The losses of each scored row's target under the codes of its block.

    Attributes:
        rows: The indices of the scored rows.
        excess: Each loss minus that of the row's own code, of shape (losses, rows, largest K).
        sizes: The K of each row. Later columns are padding.
    """

    rows: np.ndarray
    excess: np.ndarray
    sizes: np.ndarray

    def compute_terms(self, multipliers: np.ndarray, uniform_weight: float) -> np.ndarray:
        """log(K·p). Mixing p with 1/K limits the cost of a confident error."""
        logits = np.tensordot(-multipliers.astype(np.float32), self.excess, 1)
        logits[np.arange(logits.shape[1]) >= self.sizes[:, None]] = -np.inf
        largest = logits.max(axis=1)
        # Clipping avoids slow subnormal arithmetic, and can only lower the bound.
        logits = np.maximum(logits - largest[:, None], LOG_RATIO_RANGE[0])
        total = np.exp(logits).sum(axis=1, dtype=float)
        ratios = self.sizes * np.exp(-largest) / total
        return np.log((1 - uniform_weight) * ratios + uniform_weight)


def compute_loss_critic_fields(
    losses: Sequence[keras.losses.Loss],
    data: Sequence[OutputRows],
    groups: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """The relevance fields of `Information`, for rows in random order.

    Each of two folds uses the multipliers that are best on the other. Rows are compared only with
    rows of the same mask, which bounds I(Z;Y) given the mask, and so I(Z;Y) too.
    """
    masks = np.hstack([rows.mask.reshape(len(groups), -1) for rows in data])
    strata = np.array([row.tobytes() for row in np.packbits(masks, axis=1)])
    row_values = count_row_values([rows.outputs for rows in data])
    max_pairs = MAX_SCORED_VALUES // row_values
    block_size = int(np.clip(max_pairs // MIN_TARGET_COUNT, *BLOCK_SIZE_RANGE))
    is_first = select_fold(groups, 2, rng)
    fold_blocks = [
        [rows[block] for block in split_blocks(strata[rows], block_size, rng)]
        for rows in (np.flatnonzero(is_first), np.flatnonzero(~is_first))
    ]
    pair_count = sum(len(block) ** 2 for blocks in fold_blocks for block in blocks)
    fraction = max(max_pairs / pair_count, MIN_TARGET_COUNT / len(groups))
    is_scored = np.zeros(len(groups), bool)
    for rows in map(np.concatenate, fold_blocks):
        is_scored[np.sort(rows)[: math.ceil(fraction * len(rows))]] = True
    folds = [_score_fold(losses, data, blocks, is_scored) for blocks in fold_blocks]
    terms = [
        fold.compute_terms(*_select_multipliers(other))
        for fold, other in zip(folds, folds[::-1], strict=True)
    ]
    scored_rows = np.concatenate([fold.rows for fold in folds])
    relevance = compute_grouped_mean(np.concatenate(terms), groups[scored_rows])
    return {
        "relevance": max(relevance.value, 0.0),
        "relevance_stderr": relevance.stderr,
        "relevance_cap": float(np.log(np.concatenate([fold.sizes for fold in folds])).mean()),
    }


def count_row_values(arrays: Nest) -> int:
    return sum(math.prod(array.shape[1:]) for array in keras.tree.flatten(arrays))


def compute_row_losses(loss: keras.losses.Loss, rows: OutputRows) -> np.ndarray:
    """The unreduced `loss` of each row, summed over its unmasked positions."""
    try:
        pair = keras.tree.map_structure(lambda a: ops.convert_to_tensor(a, "float32"), rows[:2])
        values = to_numpy(loss.call(*pair))
    except Exception as error:  # A custom loss may require its batch size, and can raise any error.
        raise UnscorableLossError(
            f"the loss {loss.name!r} raised {type(error).__name__} for other pairs of rows"
        ) from error
    if values.shape[:1] != rows.mask.shape[:1]:
        raise UnscorableLossError(
            f"the loss {loss.name!r} has one value for a batch, and not one for each row"
        )
    if values.shape[: rows.mask.ndim] == rows.mask.shape:
        values = np.where(rows.mask.T, values.T, 0.0).T
    if not np.isfinite(values).all():
        raise UnscorableLossError(f"the loss {loss.name!r} is not finite for some pairs of rows")
    return values.reshape(len(values), -1).sum(axis=1, dtype=float)


def _score_fold(
    losses: Sequence[keras.losses.Loss],
    data: Sequence[OutputRows],
    blocks: list[np.ndarray],
    is_scored: np.ndarray,
) -> _FoldLosses:
    # Each row's candidates start with the row itself.
    candidates = [
        np.roll(block, -index) for block in blocks for index in np.flatnonzero(is_scored[block])
    ]
    candidates.sort(key=lambda indices: indices[0])
    rows = np.array([indices[0] for indices in candidates])
    sizes = np.array([len(indices) for indices in candidates])
    target_rows, code_rows = np.repeat(rows, sizes), np.concatenate(candidates)
    is_candidate = np.arange(sizes.max()) < sizes[:, None]
    excess = np.zeros((len(losses), *is_candidate.shape), np.float32)
    for loss, (targets, outputs, mask), result in zip(losses, data, excess, strict=True):
        call_size = max(MAX_CALL_VALUES // count_row_values(outputs), 1)
        values = np.empty(len(code_rows))
        for start in range(0, len(values), call_size):
            pairs = slice(start, start + call_size)
            paired_rows = OutputRows(
                batching.take_rows(targets, target_rows[pairs]),
                *batching.take_rows((outputs, mask), code_rows[pairs]),
            )
            values[pairs] = compute_row_losses(loss, paired_rows)
        result[is_candidate] = values - np.repeat(values[np.cumsum(sizes) - sizes], sizes)
    return _FoldLosses(rows, excess, sizes)


def _select_multipliers(fold: _FoldLosses) -> tuple[np.ndarray, float]:
    """The multipliers that maximise the bound on `fold`, and the weight of the uniform rule.

    That weight is the frequency of errors that the tuning rows are too few to show.
    """
    count = min(len(fold.rows), MAX_TUNING_ROWS)
    fold = _FoldLosses(fold.rows[:count], fold.excess[:, :count], fold.sizes[:count])
    uniform_weight = 1 / (count + 1)
    scales = fold.excess.std(axis=(1, 2), dtype=float)
    multipliers = np.zeros(len(scales))
    for factors in (None, *REFINEMENTS):
        for index in np.flatnonzero(scales):
            if factors is None:
                values = np.append(0.0, COARSE_MULTIPLIERS / scales[index])
            else:
                values = multipliers[index] * factors
            candidates = np.tile(multipliers, (len(values), 1))
            candidates[:, index] = values
            bounds = [fold.compute_terms(c, uniform_weight).mean() for c in candidates]
            multipliers = candidates[np.argmax(bounds)]
    return multipliers, uniform_weight
