"""`feature_information`: a ranking of the columns, with bounds on the bits used from each."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mine_ib.feature_selection.channel_bounds import compute_channel_bounds
from mine_ib.feature_selection.forward_selection import Selection, select_channels
from mine_ib.feature_selection.problem import SelectionProblem
from mine_ib.feature_selection.regularization_path import Path, PathConfig
from mine_ib.feature_selection.result import FeatureInformation
from mine_ib.feature_selection.screening import MAX_CANDIDATES, MAX_PATH_CHANNELS, screen_channels
from mine_ib.feature_selection.substitutes import find_substitutes
from mine_ib.utils.checks import check_count

TEST_FRACTION = 0.15
"""The fraction of the rows that gives the bounds and the reported loss, and selects nothing."""

ROWS_PER_STEP = 200
MIN_STEPS_PER_EPOCH = 8
"""An epoch of a path has a step for this many rows, since few rows need few steps."""

LOSS_TOLERANCE = 0.05
"""The fraction of the best improvement in validation loss that the default budget may lose."""

NETWORK_CONFIG = PathConfig(
    hidden=(64, 64),
    shrink_slopes=False,
    encoder_gain=3.0,
    code_scale=0.1,
    integral_limits=(-0.25, 0.25),
    proportional_gain=12.0,
    proportional_limits=(-4.0, 4.0),
)
"""Selected columns are informative, so their codes start at a high rate and are shrunk less. The
controller is stiff, since a regression's rate collapses within a narrow range of β."""

LINEAR_CONFIG = dataclasses.replace(NETWORK_CONFIG, hidden=(), code_scale=0.2, min_z_score=0.5)
"""A linear model overfits little, so it keeps the categories that have weak evidence."""

TRAIN_SAMPLE_SIZE = 4000
"""Number of training rows used for the upper bounds and for the search for substitutes."""


def feature_information(
    x: Any,
    y: Any,
    *,
    task: str | None = None,
    feature_groups: Mapping[str, Sequence[Any]] | None = None,
    kinds: Mapping[Any, str] | None = None,
    groups: Any = None,
    repeats: int = 2,
    seed: int = 0,
    verbose: bool = False,
) -> FeatureInformation:
    """Rank the columns by forward selection, and bound the bits that a model uses from each.

    Each selected column is encoded in a noisy channel, and β rises until every rate is 0.

    Args:
        x: A DataFrame or an array, as for `BottleneckClassifier`.
        y: One class or number per row.
        task: "classification" or "regression". By default it is inferred from `y`.
        feature_groups: Maps a name to columns that are ranked as one feature.
        kinds: Maps column names to "number", "category", "time" or "identifier".
        groups: Group ids of dependent rows. By default duplicates and time blocks are detected.
        repeats: The number of ranking runs. The first gives the ranking, and all give its range.
        seed: The same seed gives the same result.
        verbose: Whether to show a progress bar.

    Returns:
        A `FeatureInformation`, which prints as a table of the columns.

    Example:
        >>> x = mine_ib.synthetic.patients(2000)
        >>> y = x.pop("ill")
        >>> result = mine_ib.feature_information(x, y)  # doctest: +SKIP
        >>> sorted(result.ranking[:3])  # doctest: +SKIP
        ['age', 'marker', 'smoking']
    """
    rng = np.random.default_rng(check_count("seed", seed, 0))
    repeats = check_count("repeats", repeats)
    problem = SelectionProblem(
        x, y, task, groups, TEST_FRACTION, rng, feature_groups=feature_groups, kinds=kinds
    )
    train_sample = problem.matrix[problem.development_rows[:TRAIN_SAMPLE_SIZE]]
    with tqdm(total=repeats + 2, unit="pass", disable=not verbose) as progress_bar:
        screened = screen_channels(problem)
        progress_bar.update()
        selections = []
        for _ in range(repeats):
            selections.append(select_channels(problem, screened[:MAX_CANDIDATES]))
            progress_bar.update()
        path, selected = _cross_validate_path(problem, selections[0], screened)
        steps = _evaluate_path(problem, path, train_sample)
        bounds = steps[steps.step == selected].set_index("column")[["bits_lower", "bits_upper"]]
        means = path.subset.compute_means(train_sample, path.snapshots[selected].kernel)
        substitutes = find_substitutes(
            problem.encoder, path.subset, means, bounds.bits_upper.to_numpy(), train_sample
        )
        summary = _build_summary(problem, bounds, selections, screened, substitutes)
        progress_bar.update()
    return FeatureInformation(problem, path, steps, selected, summary)


def _cross_validate_path(
    problem: SelectionProblem, selection: Selection, screened: np.ndarray
) -> tuple[Path, int]:
    """Return the first fold's path, and its snapshot, that all folds' validation losses select."""
    channels = selection.order[: len(selection.losses)]
    configs = [LINEAR_CONFIG] if selection.is_linear else [LINEAR_CONFIG, NETWORK_CONFIG]
    options = [(channels, config) for config in configs]
    # Each of the two screening orders supplies half of the candidates. If more are selected, the
    # signal may extend beyond the candidates.
    is_dense = len(screened) > MAX_CANDIDATES and len(channels) > MAX_CANDIDATES // 2
    # Screening reads the validation rows. If it has kept more channels than there are rows, out of
    # even more, their noise alone predicts those rows.
    is_overfitted = (
        len(problem.development_rows) < MAX_PATH_CHANNELS < len(problem.encoder.channels)
    )
    if is_dense and not is_overfitted:
        options.append((screened, PathConfig(hidden=configs[-1].hidden)))
    folds = problem.split_folds()
    path, losses = min(
        (_fit_fold_paths(problem, folds, *option) for option in options),
        key=lambda result: result[1].min(),
    )
    rows = np.concatenate([validation for _, validation in folds])
    return path, problem.select_snapshot(losses, rows, LOSS_TOLERANCE)


def _fit_fold_paths(
    problem: SelectionProblem,
    folds: list[tuple[np.ndarray, np.ndarray]],
    channels: np.ndarray,
    config: PathConfig,
) -> tuple[Path, np.ndarray]:
    """Return the first fold's path, and each snapshot's validation loss over all folds.

    The controller gives the snapshots at one index about the same rate in every fold.
    """
    step_count = max(len(folds[0][0]) // ROWS_PER_STEP, MIN_STEPS_PER_EPOCH)
    config = dataclasses.replace(config, steps_per_epoch=min(step_count, config.steps_per_epoch))
    config = problem.limit_batch_size(config, len(channels))
    paths = [problem.fit_path(channels, train, config) for train, _ in folds]
    validation_sets = [validation for _, validation in folds]
    losses = list(map(problem.compute_path_losses, paths, validation_sets, strict=True))
    return paths[0], np.average(losses, axis=0, weights=list(map(len, validation_sets)))


def _evaluate_path(problem: SelectionProblem, path: Path, train_sample: np.ndarray) -> pd.DataFrame:
    """Return the test loss and the bounds in bits, with one row per snapshot and channel."""
    subset, rows = path.subset, problem.holdout_rows
    losses = problem.compute_path_losses(path, rows)
    features = [subset.expand_features(x) for x in (problem.matrix[rows], train_sample)]
    names = problem.encoder.channels
    frames = []
    for step, snapshot in enumerate(path.snapshots):
        means, train_means = (subset.project_features(x, snapshot.kernel)[0] for x in features)
        nats = np.zeros((2, len(names)))
        nats[:, subset.channels] = compute_channel_bounds(
            means, train_means, subset.unit_channels, problem.groups.ids[rows]
        )
        lower, upper = nats / math.log(2)
        totals = {"step": step, "budget": upper.sum(), "loss": losses[step]}
        channels = {"column": names, "bits_lower": lower, "bits_upper": upper}
        frames.append(pd.DataFrame(totals | channels))
    return pd.concat(frames, ignore_index=True)


def _build_summary(
    problem: SelectionProblem,
    bounds: pd.DataFrame,
    selections: list[Selection],
    screened: np.ndarray,
    substitutes: list[tuple[str, ...]],
) -> pd.DataFrame:
    """Add the other columns of the summary to `bounds`, sort it, and append the identifiers."""
    bits = bounds.bits_upper.to_numpy()
    rankings = []
    for selection in selections:
        order = list(dict.fromkeys([*selection.order, *screened, *range(len(bounds))]))
        count = len(selection.losses)
        rankings.append(order[:count] + sorted(order[count:], key=lambda channel: -bits[channel]))
    ranks = np.argsort(rankings, axis=1) + 1
    summary = bounds.assign(
        best_rank=ranks.min(axis=0), worst_rank=ranks.max(axis=0), stand_ins=substitutes
    ).iloc[rankings[0]]
    names = pd.Index(problem.schema.identifier_names, dtype=summary.index.dtype, name="column")
    last_rank = len(summary) + 1
    rows = [(0.0, 0.0, last_rank, last_rank, ())] * len(names)
    identifiers = pd.DataFrame(rows, names, summary.columns).astype(summary.dtypes)
    summary = pd.concat([summary, identifiers])
    losses = selections[0].losses
    return summary.assign(cv_loss=np.r_[losses, np.full(len(summary) - len(losses), np.nan)])
