"""Selection of the pair of representations on which a Gaussian critic scores highest."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mine_ib.mutual_info.cca import GaussianCritic, WhitenedMatrix, fit_gaussian_critic
from mine_ib.mutual_info.cross_fitting import Split
from mine_ib.mutual_info.encodings import compute_normal_scores
from mine_ib.mutual_info.variables import Variable

MAX_INDEPENDENT_GROUP_SIZE = 1.5
"""Below this mean size, the effective sample size is taken to be the group count."""

SHRINKAGE_FACTORS = (0.9, 0.7, 0.4)
"""Tried in order on the correlations, which are too high if the variates are not Gaussian."""

MARGIN_RANGE = (0.01, 0.05)
RELATIVE_MARGIN = 0.1
"""Earlier representations suit the network better, so a later one must win by this margin."""

TRUNCATED_WIDTHS = (20, 5)
"""A redundant variable is cut to this many leading components if they hold its linear dependence.
Fewer components overfit less, and reveal weaker correlations."""

OVERRULING_Z_SCORE = 2.0
"""The validation gain, in standard errors, that overrules a higher penalized score. Heavy tails
inflate that score."""

VALIDATION_TOLERANCE = 0.01
"""The relative loss in validation score at which a higher penalized score is still trusted."""


class Candidate(NamedTuple):
    """A representation of each variable for all rows, with their Gaussian critic.

    Attributes:
        is_redundant: For x and y, whether it holds the leading components of a wide variable.
        sample_size: The effective number of independent training rows that the fit assumed.
        key: The index of each representation, and whether they are linear instead of rank-based.
    """

    x: np.ndarray
    y: np.ndarray
    gaussian: GaussianCritic
    is_redundant: tuple[bool, bool]
    sample_size: int
    key: tuple[int, int, bool]

    def score_pairs(self, rows: np.ndarray) -> np.ndarray:
        return self.gaussian.score_pairs(self.x[rows], self.y[rows])


def select_candidate(
    x: Variable, y: Variable, split: Split, previous: Candidate | None
) -> Candidate:
    """The best candidate for `split`. The representations of `previous` are reused if possible."""
    if previous is not None:
        for candidate in _fit_candidates(x, y, split, previous.sample_size, previous.key):
            return _calibrate_correlations(candidate, split)
    if len(split.training) < MAX_INDEPENDENT_GROUP_SIZE * split.group_count:
        return _search_candidates(x, y, split, split.group_count)
    # The effective sample size lies between these two, and the validation score decides.
    sizes = (split.group_count, len(split.training))
    candidates = [_search_candidates(x, y, split, size) for size in sizes]
    return max(candidates, key=lambda best: split.score_validation(best.score_pairs).mean())


def _search_candidates(x: Variable, y: Variable, split: Split, sample_size: int) -> Candidate:
    candidates = _fit_candidates(x, y, split, sample_size)
    best = _calibrate_correlations(next(candidates), split)
    for candidate in candidates:
        if _exceeds_by_margin(candidate.gaussian, best.gaussian):
            candidate = _calibrate_correlations(candidate, split)
            # Rare values that coincide by chance inflate the penalized score, so validate it.
            baseline = split.score_validation(best.score_pairs).mean()
            gain = split.score_validation(candidate.score_pairs).mean() - baseline
            if gain > -VALIDATION_TOLERANCE * abs(baseline):
                best = candidate
        elif split.is_better(candidate.score_pairs, best.score_pairs, OVERRULING_Z_SCORE):
            best = _calibrate_correlations(candidate, split)
    return best


def _exceeds_by_margin(critic: GaussianCritic, preferred: GaussianCritic) -> bool:
    nats = preferred.penalized_nats
    margin = min(MARGIN_RANGE[0] + RELATIVE_MARGIN * abs(nats), MARGIN_RANGE[1])
    return critic.penalized_nats > nats + margin


def _calibrate_correlations(best: Candidate, split: Split) -> Candidate:
    """Add the weak correlations, then shrink all of them, while the validation score improves."""
    if best.gaussian.extended is not None:
        candidate = best._replace(gaussian=best.gaussian.extended)
        if split.is_better(candidate.score_pairs, best.score_pairs):
            best = candidate
    gaussian = best.gaussian
    for factor in SHRINKAGE_FACTORS if gaussian.correlations.size else ():
        shrunk = dataclasses.replace(gaussian, correlations=factor * gaussian.correlations)
        candidate = best._replace(gaussian=shrunk)
        if not split.is_better(candidate.score_pairs, best.score_pairs):
            break
        best = candidate
    return best


def _fit_candidates(
    x: Variable, y: Variable, split: Split, size: int, key: tuple[int, int, bool] | None = None
) -> Iterator[Candidate]:
    """Fit the representations of `key`, or all pairs of them, at effective sample size `size`."""

    @functools.cache
    def whiten_representation(
        variable: Variable, index: int, is_linear: bool, width: int | None = None
    ) -> WhitenedMatrix:
        options = variable.linear_representations if is_linear else variable.rank_representations
        return WhitenedMatrix.from_rows(options[index][:, :width], split.training, size)

    for current in [key] if key else _enumerate_keys(x, y):
        x_index, y_index, is_linear = current
        a = whiten_representation(x, x_index, is_linear)
        b = whiten_representation(y, y_index, is_linear)
        gaussian = fit_gaussian_critic(a, b, split.validation, size)
        if not is_linear:
            is_redundant = (x.is_redundant and x_index == 0, y.is_redundant and y_index == 0)
            best = Candidate(a.values, b.values, gaussian, is_redundant, size, current)
            for width in TRUNCATED_WIDTHS if any(is_redundant) else ():
                first = whiten_representation(x, x_index, False, width) if is_redundant[0] else a
                second = whiten_representation(y, y_index, False, width) if is_redundant[1] else b
                truncated = fit_gaussian_critic(first, second, split.validation, size)
                if truncated.correlations.size and not _exceeds_by_margin(gaussian, truncated):
                    best = best._replace(x=first.values, y=second.values, gaussian=truncated)
            yield best
        elif gaussian.correlations.size:
            # Keep only the canonical directions. Normal scores make the variates Gaussian.
            u, v = map(compute_normal_scores, gaussian.compute_variates(a.values, b.values))
            first, second = (WhitenedMatrix.from_rows(w, split.training, size) for w in (u, v))
            widths = (a.projection.shape[1], b.projection.shape[1])
            refitted = fit_gaussian_critic(first, second, split.validation, size, widths)
            refitted = dataclasses.replace(refitted, undetected_nats=gaussian.undetected_nats)
            u = np.hstack([u, x.rank_representations[0]])
            v = np.hstack([v, y.rank_representations[0]])
            yield Candidate(u, v, refitted, (x.is_redundant, y.is_redundant), size, current)


def _enumerate_keys(x: Variable, y: Variable) -> Iterator[tuple[int, int, bool]]:
    indices = [range(len(variable.rank_representations)) for variable in (x, y)]
    yield from itertools.product(indices[0], indices[1], [False])
    if x.width > 1 or y.width > 1:
        indices = [range(len(variable.linear_representations)) for variable in (x, y)]
        yield from itertools.product(indices[0], indices[1], [True])
