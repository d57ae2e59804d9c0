"""Forward selection of channels by cross-validated loss, with a linear model and a network."""

import math
from typing import NamedTuple

import numpy as np

from mine_ib.data.preprocessing import RAMP
from mine_ib.feature_selection.channel_subset import ChannelSubset
from mine_ib.feature_selection.problem import SelectionProblem
from mine_ib.feature_selection.subset_models import (
    RIDGE_PENALTIES,
    Fold,
    LinearSubsetModel,
    MaskedNetwork,
)
from mine_ib.tabular.calibration import compute_log_loss

MAX_TRAIN_ROWS = 30_000
"""Limit on the training rows of a fold, whose expanded features are held in memory."""

MAX_LINEAR_FEATURES = 40
"""The linear model reads this many of a channel's most frequent categories. Its cost is cubic."""


class Selection(NamedTuple):
    """The result of forward selection.

    Attributes:
        order: The selected channels as they entered, then the other candidates, best first.
        losses: For each selected channel, the lowest loss in nats up to the step that added it.
        is_linear: Whether the linear model has the lower loss on the selected channels.
    """

    order: np.ndarray
    losses: np.ndarray
    is_linear: bool


class SubsetScorer:
    """Computes the cross-validated loss of any subset of the channels of `subset`."""

    def __init__(self, problem: SelectionProblem, subset: ChannelSubset) -> None:
        channels = subset.feature_channels
        is_knot = subset.basis == RAMP
        linear = np.flatnonzero(~is_knot)
        offsets = np.arange(len(linear)) - np.searchsorted(channels[linear], channels[linear])
        linear = linear[offsets < MAX_LINEAR_FEATURES]
        self.linear_models = []
        self.networks = []
        targets = []
        for train, validation in problem.split_folds():
            train = train[:MAX_TRAIN_ROWS]
            x, x_validation = (
                subset.expand_features(problem.matrix[rows]) for rows in (train, validation)
            )
            fold = Fold(x, problem.y[train], x_validation, problem.y[validation])
            linear_fold = fold._replace(x_train=x[:, linear], x_validation=x_validation[:, linear])
            self.linear_models.append(
                LinearSubsetModel(linear_fold, channels[linear], problem.output_count)
            )
            self.networks.append(
                MaskedNetwork(fold, channels, is_knot, problem.output_count, problem.rng)
            )
            targets.append(fold.y_validation)
        self.y = np.concatenate(targets)

    def compute_losses(self, is_included: np.ndarray) -> list[float]:
        """Return the linear model's loss at each ridge penalty, and last the network's loss."""
        scores = [
            [model.predict_scores(is_included, penalty) for model in self.linear_models]
            for penalty in RIDGE_PENALTIES
        ]
        scores.append([model.predict_scores(is_included) for model in self.networks])
        return [compute_log_loss(np.concatenate(folds), self.y) for folds in scores]

    def compute_toggled_losses(self, is_included: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """Return the lowest loss after adding or removing each of `channels` on its own."""
        masks = is_included ^ (channels[:, None] == np.arange(len(is_included)))
        return np.array([min(self.compute_losses(mask)) for mask in masks])


def select_channels(problem: SelectionProblem, candidates: np.ndarray) -> Selection:
    """Add the candidate whose gain in loss exceeds its cost by most, until none does.

    To name one of p columns takes log p nats. Charging that, as the risk inflation criterion does,
    keeps the best of many noise features out. The cost of d categories adds √(d - 1) nats, the
    order of the standard deviation of their gain if they are noise.

    A column of a pure interaction gains nothing alone, so each step also considers the candidate
    whose removal from the full set loses most. It is added if it starts a pair with a higher net
    gain per column, or if only the full set has a net gain.
    """
    subset = ChannelSubset(problem.encoder, candidates)
    scorer = SubsetScorer(problem, subset)
    indices = np.arange(len(candidates))
    term_counts = np.bincount(subset.feature_channels, subset.basis != RAMP)
    costs = (math.log(len(problem.encoder.channels)) + np.sqrt(term_counts - 1)) / len(scorer.y)
    is_included = np.zeros(len(candidates), bool)
    joint_loss = min(scorer.compute_losses(~is_included))
    removal_losses = scorer.compute_toggled_losses(~is_included, indices) - costs
    losses = [min(scorer.compute_losses(is_included))]
    order: list[int] = []
    while len(remaining := np.flatnonzero(~is_included)):
        next_losses = scorer.compute_toggled_losses(is_included, remaining)
        gains = losses[-1] - next_losses - costs[remaining]
        essential = remaining[removal_losses[remaining].argmax()]
        partners = remaining[remaining != essential]
        if essential == remaining[gains.argmax()] and gains.max() > 0:
            partners = partners[:0]  # It is added whatever its pairs gain.
        pair_losses = scorer.compute_toggled_losses(is_included | (indices == essential), partners)
        target_loss = losses[-1] - costs[essential]
        pair_gain = (target_loss - np.min(pair_losses + costs[partners], initial=np.inf)) / 2
        if gains.max() > max(pair_gain, 0):
            channel = remaining[gains.argmax()]
        elif pair_gain > 0 or joint_loss < target_loss or not order:
            channel = essential
        else:
            remaining = remaining[np.argsort(-gains, kind="stable")]
            break
        order.append(channel)
        is_included[channel] = True
        losses.append(min(next_losses[remaining == channel][0], losses[-1]))
    *linear_losses, network_loss = scorer.compute_losses(is_included)
    return Selection(
        subset.channels[[*order, *remaining]],
        np.array(losses[1:]) + math.log(problem.target_moments[1]),
        min(linear_losses) <= network_loss,
    )
