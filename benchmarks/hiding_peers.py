"""Baselines for fair representations. Each fits on (x, label y, group s) and returns an encoder."""

import heapq
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import mine_ib
from experiments.common import LOSS
from mine_ib.ops import mi_bounds

Encoder = Callable[[np.ndarray], np.ndarray]


def fit_fair_tree(
    x: np.ndarray,
    y: np.ndarray,
    s: np.ndarray,
    fairness: float,
    max_leaves: int = 30,
    min_leaf_size: int = 100,
) -> Encoder:
    """Grow a decision tree best-first, as in FARE, and encode a row as its one-hot leaf.

    The impurity is (1 - γ)·Gini(y) + γ·(½ - Gini(s)) with γ = `fairness`. The tree has at most
    `max_leaves` leaves of at least `min_leaf_size` rows each.
    """

    def compute_impurity(count: Any, positives: Any, members: Any) -> Any:
        gini = [2 * a * (count - a) / count for a in (positives, members)]
        return (1 - fairness) * gini[0] + fairness * (count / 2 - gini[1])

    candidates = [
        (column, threshold)
        for column in range(x.shape[1])
        for threshold in np.unique(np.quantile(x[:, column], np.linspace(0, 1, 41), method="lower"))
    ]
    is_left = np.column_stack([x[:, column] <= threshold for column, threshold in candidates])
    indicators = np.column_stack([np.ones(len(y)), y, s])

    def find_best_split(rows: np.ndarray, leaf: int) -> tuple[float, int, int, np.ndarray]:
        total = indicators[rows].sum(axis=0)
        left = indicators[rows].T @ is_left[rows]
        with np.errstate(all="ignore"):
            change = (
                compute_impurity(*left)
                + compute_impurity(*(total[:, None] - left))
                - compute_impurity(*total)
            )
        change[np.minimum(left[0], total[0] - left[0]) < min_leaf_size] = np.inf
        return change.min(), leaf, int(change.argmin()), rows

    heap = [find_best_split(np.arange(len(y)), 0)]
    splits = []
    while len(splits) < max_leaves - 1 and heap[0][0] < 0:
        _, leaf, index, rows = heapq.heappop(heap)
        splits.append((leaf, *candidates[index]))
        heapq.heappush(heap, find_best_split(rows[~is_left[rows, index]], leaf))
        heapq.heappush(heap, find_best_split(rows[is_left[rows, index]], len(splits)))

    def encode_rows(inputs: np.ndarray) -> np.ndarray:
        leaves = np.zeros(len(inputs), int)
        for child, (parent, column, threshold) in enumerate(splits, 1):
            leaves[(leaves == parent) & (inputs[:, column] <= threshold)] = child
        return np.eye(len(splits) + 1)[leaves]

    return encode_rows


def fit_leace(x: np.ndarray, y: np.ndarray, s: np.ndarray) -> Encoder:
    """Fit LEACE, a linear erasure of `s`. It requires `pip install concept-erasure`."""
    import torch
    from concept_erasure import LeaceEraser

    eraser = LeaceEraser.fit(torch.tensor(x), torch.tensor(s, dtype=torch.float64))
    return lambda rows: eraser(torch.tensor(rows)).numpy()


class _GradientReversal(layers.Layer):
    def call(self, z: Any) -> Any:
        return mi_bounds.scale_gradient(z, -1.0)

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


def fit_penalized_network(
    x: np.ndarray, y: np.ndarray, s: np.ndarray, against: str, weight: float
) -> Encoder:
    """Train an 8-dimensional code with a penalty of strength `weight` on its information about `s`.

    `against` is "adversary" for a classifier behind a gradient reversal, or "mine" for `MINE`.
    """
    inputs = keras.Input(x.shape[1:])
    group = keras.Input((1,))
    z = layers.Dense(8, "tanh")(layers.Dense(64, "relu")(layers.Dense(128, "relu")(inputs)))
    if against == "adversary":
        group_logits = layers.Dense(2)(layers.Dense(64, "relu")(_GradientReversal()(z)))
        model = keras.Model([inputs, group], [layers.Dense(2)(z), group_logits])
        targets = [y, s]
        model.compile("adam", [LOSS, LOSS], loss_weights=[1, weight])
    else:
        penalized_code = mine_ib.MINE(beta=weight, passthrough=True)(group, z)
        model = keras.Model([inputs, group], layers.Dense(2)(penalized_code))
        targets = y
        model.compile("adam", LOSS)
    model.fit([x, s[:, None].astype("float32")], targets, batch_size=256, epochs=15, verbose=0)
    return lambda rows: keras.Model(inputs, z).predict(rows, batch_size=len(rows), verbose=0)
