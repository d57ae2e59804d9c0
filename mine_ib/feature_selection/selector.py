"""A scikit-learn feature selector based on the distributed bottleneck."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from mine_ib.feature_selection import regularization_path, screening
from mine_ib.feature_selection.problem import SelectionProblem
from mine_ib.utils.checks import check_count, check_number

VALIDATION_FRACTION = 0.2
"""The fraction of the rows that is held out to select `k` when it is None."""

CANDIDATES_PER_COLUMN = 2
"""Screening keeps at least this multiple of `k`, so that the path can discard redundant columns."""

SELECTED_SNAPSHOT_WEIGHT = 3
"""Ranking weight of the snapshot selected by validation, relative to that of the whole path.

It puts the channels that are open in that snapshot first. With a fixed `k`, the last snapshot has
weight 1.
"""


class BottleneckSelector(SelectorMixin, BaseEstimator):
    """Selects the columns whose channels stay open longest as β rises.

    Unlike a univariate filter, it finds pure interactions and keeps one of two duplicate columns.
    Of more than 1,000 columns, it compares those with the largest marginal effects.

    Args:
        k: The number of columns to keep. By default, the fewest that satisfy `tolerance`.
        tolerance: The fraction of the best improvement over a constant predictor that may be lost.
        task: "classification" or "regression". By default it is inferred from the targets.
        kinds: Maps column names to "number", "category", "time" or "identifier".
        random_state: The seed of the training.

    Attributes:
        ranking_: The rank of each column, from 1 for the best.

    Example:
        >>> x, y, _ = mine_ib.synthetic.interaction(2000, order=2, idle=8)
        >>> mine_ib.BottleneckSelector(k=2).fit(x, y).get_support(indices=True)  # doctest: +SKIP
        array([0, 1])
    """

    def __init__(
        self,
        k: int | None = None,
        *,
        tolerance: float = 0.05,
        task: str | None = None,
        kinds: dict[Any, str] | None = None,
        random_state: Any = None,
    ) -> None:
        self.k = k
        self.tolerance = tolerance
        self.task = task
        self.kinds = kinds
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.target_tags.required = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rank the columns. `groups` are ids of rows that the validation split keeps together."""
        validate_data(self, X, y, skip_check_array=True)
        k = self.k and check_count("k", self.k)
        tolerance = check_number("tolerance", self.tolerance)
        if k is not None and not 1 <= k <= self.n_features_in_:
            raise ValueError(
                f"`k` must be from 1 to {self.n_features_in_}, the column count. Received: k={k}"
            )
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        fraction = 0 if k else VALIDATION_FRACTION
        problem = SelectionProblem(X, y, self.task, groups, fraction, rng, kinds=self.kinds)
        channels = np.arange(len(problem.encoder.channels))
        candidate_count = max(screening.MAX_PATH_CHANNELS, CANDIDATES_PER_COLUMN * (k or 0))
        if len(channels) > candidate_count:
            channels = screening.rank_by_marginal_effect(problem)
        config = regularization_path.PathConfig(final_count=k or 1)
        path = problem.fit_path(channels[:candidate_count], problem.development_rows, config)
        snapshots = path.snapshots
        selected = snapshots[-1]
        if not k:
            losses = problem.compute_path_losses(path, problem.holdout_rows)
            selected = snapshots[problem.select_snapshot(losses, problem.holdout_rows, tolerance)]
        weight = 1 if k else SELECTED_SNAPSHOT_WEIGHT
        order = regularization_path.rank_channels(snapshots + [selected] * weight * len(snapshots))
        order = np.r_[path.subset.channels[order], channels[candidate_count:]]
        indices = {column.name: index for index, column in enumerate(problem.schema.columns)}
        ranked = [indices.pop(name) for name in np.array(problem.encoder.channels, object)[order]]
        self.ranking_ = np.argsort([*ranked, *indices.values()]) + 1
        self.k_ = k or max(int(np.sum(selected.capacities > regularization_path.OPEN_CAPACITY)), 1)
        return self

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self, "ranking_")
        return self.ranking_ <= self.k_
