"""The InfoNCE bound on held-out pairs: its blocks of rows, and its form for a separable critic."""

import math
from typing import Any

import numpy as np

from mine_ib.ops.statistics import compute_grouped_mean

MAX_BLOCK_SIZE = 2000
"""The number of pairs that are compared at once. The bound cannot exceed its logarithm."""


def split_blocks(strata: np.ndarray, max_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Partition the row indices at random into blocks of at most `max_size` within each stratum."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    starts = np.unique(strata[order], return_index=True)[1]
    return [
        block
        for rows in np.split(order, starts[1:])
        for block in np.array_split(rows, math.ceil(len(rows) / max_size))
    ]


def compute_contrastive_fields(
    queries: np.ndarray, keys: np.ndarray, group_ids: np.ndarray, rng: np.random.Generator
) -> dict[str, Any]:
    """The fields of `Information` for the critic T(i, j) = queries[i]·keys[j].

    The rows are shuffled into blocks, so that a row's negatives are a random sample in any order.
    """
    losses, bounds = np.empty((2, len(queries)))
    for rows in split_blocks(np.zeros(len(queries)), MAX_BLOCK_SIZE, rng):
        scores = queries[rows] @ keys[rows].T
        scores -= scores.max(axis=1, keepdims=True)
        losses[rows] = np.log(np.exp(scores).sum(axis=1)) - scores.diagonal()
        bounds[rows] = math.log(len(rows)) - losses[rows]
    relevance = compute_grouped_mean(bounds, group_ids)
    return {
        "relevance": relevance.value,
        "relevance_stderr": relevance.stderr,
        "task_loss": float(losses.mean()),
    }
