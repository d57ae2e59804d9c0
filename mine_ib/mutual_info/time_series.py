"""Lagged mutual information and transfer entropy between time series."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_predict

from mine_ib.data.row_order import RowStructure
from mine_ib.mutual_info import inputs, ranking
from mine_ib.mutual_info.alignment import AlignedSeries
from mine_ib.mutual_info.estimate import finalize_estimate
from mine_ib.mutual_info.pair_estimator import PairEstimator
from mine_ib.mutual_info.result import MIEstimate
from mine_ib.utils.checks import check_count

MAX_LAG = 10_000

MAX_HISTORY = 8
MAX_HISTORY_ROWS = 20_000
MAX_HISTORY_CHANNELS = 32
"""These three limits bound the time of the search for a history length."""

MIN_STEP_FRACTION = 0.75
"""A selected history fits before this fraction of the steps, given the trials and the gaps."""


def lagged_mi(
    x: Any,
    y: Any,
    lags: Iterable[int] = range(-10, 11),
    *,
    given: Any = None,
    trials: Any = None,
    seed: int = 0,
    verbose: bool | None = None,
) -> pd.DataFrame:
    """I(x[t - lag]; y[t]) for each lag. A peak at a positive lag means that x leads y.

    A time index or a date column orders the rows and aligns the series. Missing values and missing
    timestamps are gaps: a pair with a value in a gap is left out. Both are reported as warnings.

    Args:
        x: A series, with one row per time step and one column per channel.
        y: A second series, with the same steps or with timestamps.
        lags: The lags, in steps. Apart from gaps, all lags use the same steps of y.
        given: Series to condition on, at the step of y.
        trials: One id per step, if the rows hold several recordings. No lag spans two trials.
        seed: The random seed.
        verbose: Whether to show a progress bar. By default it appears after two seconds.

    Returns:
        One row per lag, with the columns of `mi_ranking`. `plots.lags` plots the table.

    Example:
        >>> x, noise = np.random.default_rng(0).standard_normal((2, 1000))
        >>> int(mine_ib.lagged_mi(x, np.roll(x, 3) + noise, range(-5, 6)).nats.idxmax())
        3
    """
    lags = sorted({check_count("lags", lag, -MAX_LAG) for lag in lags})
    if not lags:
        raise ValueError("`lags` is empty.")
    series = AlignedSeries({"x": x, "y": y, "given": given}, trials)
    inner_steps = series.find_inner_steps(max(lags[-1], 0), max(-lags[0], 0))

    def estimate_lag(lag: int) -> MIEstimate:
        steps = np.intersect1d(inner_steps, series.find_steps({"x": [lag], "y": [0], "given": [0]}))
        groups = series.group_steps(steps, {"x": lag, "y": 0}, 1)
        x, y = series.get_values(steps, {"x": [lag]}), series.get_values(steps, {"y": [0]})
        condition = None if given is None else series.get_values(steps, {"given": [0]})
        estimator = PairEstimator(
            RowStructure([x.values], groups), condition, seed, is_screening=True
        )
        return estimator.estimate_pair(x, y)

    estimates = map(estimate_lag, ranking.show_progress(lags, verbose))
    table = ranking.build_table(estimates, pd.Index(lags, name="lag"))
    return ranking.attach_notes(table, series.notes + series.describe_common_period())


def transfer_entropy(
    source: Any,
    target: Any,
    lag: int = 1,
    history: int | None = None,
    *,
    given: Any = None,
    trials: Any = None,
    seed: int = 0,
) -> MIEstimate:
    """I(source[t - lag]; target[t] | the target's previous `history` steps).

    Timestamps and gaps are treated as in `lagged_mi`.

    Args:
        source: A series, with one row per time step and one column per channel.
        target: A second series, with the same steps or with timestamps.
        lag: The number of steps by which the source's value precedes the target's.
        history: The number of past target steps to condition on. By default, cross-validation
            selects the smallest number, up to 8, that predicts the target as well as larger ones.
        given: Further series whose past is conditioned on, such as a common driver. That past
            extends `history` steps back from the source's value.
        trials: One id per step, if the rows hold several recordings. No lag spans two trials.
        seed: The random seed.

    Returns:
        An `MIEstimate`. Its `pointwise` values follow the target's rows, and are NaN for the steps
        without a complete history.

    Example:
        >>> source = np.random.default_rng(0).integers(0, 2, 3000)
        >>> round(mine_ib.transfer_entropy(source, np.roll(source, 1), history=1).bits, 1)
        1.0

    Reference: Schreiber 2000, "Measuring information transfer".
    """
    lag = check_count("lag", lag)
    series = AlignedSeries({"source": source, "target": target, "given": given}, trials)
    notes = []
    if history is None:
        history = _select_history(series, np.random.default_rng(check_count("seed", seed, 0)))
        notes.append(f"Cross-validation selected a history of {history}.")
    history = check_count("history", history)
    max_lag = max(lag, history) if given is None else lag + history
    past = {"target": range(1, history + 1), "given": range(1, max_lag + 1)}
    steps = series.find_steps({**past, "source": [lag], "target": range(history + 1)})
    groups = series.group_steps(steps, {"source": lag, "target": 0}, max_lag)
    present = series.get_values(steps, {"target": [0]})
    rows = RowStructure([present.values], groups)
    estimator = PairEstimator(rows, series.get_values(steps, past), seed)
    result = finalize_estimate(
        estimator.estimate_pair(present, series.get_values(steps, {"source": [lag]})),
        series.get_rows("target", steps),
        len(series.features["target"]),
        series.notes + series.describe_common_period(),
    )
    return dataclasses.replace(result, notes=(*result.notes, *notes))


def _select_history(
    series: AlignedSeries,
    rng: np.random.Generator,
    feature_count: int = 100,
    tolerance: float = 0.005,
) -> int:
    """The shortest history whose cross-validated error is within `tolerance` of the lowest.

    The predictor is a ridge regression on the lagged values and, for nonlinear dynamics, on
    `feature_count` / history random Fourier features for each history length.
    """
    present = steps = series.find_steps({"target": [0]})
    max_history = 0
    while max_history < MAX_HISTORY:
        remaining = steps[series.get_rows("target", steps, max_history + 1) >= 0]
        if len(remaining) < max(MIN_STEP_FRACTION * len(present), inputs.MIN_ROWS):
            break
        steps = remaining
        max_history += 1
    if max_history <= 1:
        return 1
    target = series.features["target"].to_variable(series.get_rows("target", present))
    if not target.width:
        return 1
    scores = target.rank_representations[0][:, :MAX_HISTORY_CHANNELS]
    steps = np.searchsorted(present, steps[:MAX_HISTORY_ROWS])
    ridge = RidgeCV(np.geomspace(0.01, 1000, 6))
    errors = []
    features = []
    for history in range(1, max_history + 1):
        past = np.hstack([scores[steps - lag] for lag in range(1, history + 1)])
        count = feature_count // history
        angles = past @ rng.normal(0, 1.5 / np.sqrt(past.shape[1]), (past.shape[1], count))
        angles += rng.uniform(0, 2 * np.pi, count)
        features += [scores[steps - history], 0.3 * np.cos(angles)]
        predictions = cross_val_predict(ridge, np.hstack(features), scores[steps], cv=3)
        errors.append(np.mean(np.square(predictions.reshape(len(steps), -1) - scores[steps])))
    return int(np.argmax(np.array(errors) <= (1 + tolerance) * min(errors))) + 1
