"""Estimates for many pairs: each column against a target, or all pairs of columns."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control
from tqdm.auto import tqdm

from mine_ib.data import dependence, schema
from mine_ib.mutual_info import inputs
from mine_ib.mutual_info.inputs import Feature
from mine_ib.mutual_info.pair_estimator import PairEstimator
from mine_ib.mutual_info.result import MIEstimate

MAX_PAIRS = 10**6
"""A larger matrix would take hours."""


def build_table(estimates: Iterable[MIEstimate], index: pd.Index) -> pd.DataFrame:
    """One row per estimate, with Benjamini-Hochberg q-values."""
    rows = [(estimate.nats, *estimate.interval, estimate.p_value) for estimate in estimates]
    table = pd.DataFrame(rows, index, ["nats", "low", "high", "p_value"])
    table["q_value"] = false_discovery_control(table.p_value)
    return table


def attach_notes(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Issue `notes` as warnings, and store them in the table's `attrs`."""
    dependence.warn_about_rows(notes)
    table.attrs["notes"] = tuple(notes)
    return table


def show_progress[T](items: list[T], verbose: bool | None) -> Iterable[T]:
    """With `verbose=None`, the progress bar appears after two seconds."""
    return tqdm(items, disable=verbose is False, delay=0 if verbose else 2, leave=False)


def _read_features(frame: pd.DataFrame) -> list[Feature]:
    return [Feature.parse(frame.iloc[:, [index]], "x") for index in range(frame.shape[1])]


def mi_ranking(
    x: Any,
    y: Any,
    *,
    given: Any = None,
    groups: Any = None,
    seed: int = 0,
    verbose: bool | None = None,
) -> pd.DataFrame:
    """Each column's mutual information with y, in descending order.

    The nats of single columns are the same in any row order. What is inferred about the rows is
    issued as a warning, and stored in the table's `attrs["notes"]`.

    Args:
        x: A table or an array. Cells may be numbers, text, times, vectors or missing.
        y: The target, in the same formats. Rows in which it is missing are left out.
        given: Variables to condition on. This trains networks, and takes seconds per column.
        groups: Ids of dependent rows, as in `estimate_mi`. By default duplicates are grouped, and
            time blocks give the p-value and the interval if y and a column are both series.
        seed: The random seed.
        verbose: Whether to show a progress bar. By default it appears after two seconds.

    Returns:
        One row per column: `nats`, the 95% interval from `low` to `high`, `p_value` and `q_value`.
        Selecting the columns with `q_value < 0.05` has a false discovery rate of at most about 5%.
        `plots.ranking` plots the table.

    Example:
        >>> table = mine_ib.synthetic.patients(2000)
        >>> ranking = mine_ib.mi_ranking(table.drop(columns="ill"), table.ill)
        >>> sorted(ranking.index[:2])
        ['age', 'marker']
    """
    table = _score_columns(x, y, given, groups, seed, verbose)
    return table.sort_values("nats", ascending=False, kind="stable")


def _score_columns(
    x: Any,
    y: Any,
    given: Any = None,
    groups: Any = None,
    seed: int = 0,
    verbose: bool | None = False,
) -> pd.DataFrame:
    frame = schema.to_frame(x)
    target = Feature.parse(y, "y")
    conditions = {} if given is None else {"given": Feature.parse(given, "given")}
    inputs.check_equal_lengths({"x": frame, "y": target, **conditions})
    features = [*_read_features(frame), target, *conditions.values()]
    is_kept = target.is_complete
    if not is_kept.all():
        features = [feature.take(np.flatnonzero(is_kept)) for feature in features]
    columns = features[: frame.shape[1]]
    target = features[len(columns)]
    condition = features[-1] if conditions else None
    matrices = [np.hstack([column.values for column in columns])]
    matrices += [feature.values for feature in features[len(columns) :]]
    rows, notes = inputs.analyze_rows({"x": x, "y": y, "given": given}, matrices, groups, is_kept)
    if not is_kept.all():
        notes.append(f"{np.sum(~is_kept):,} rows have no target, and were left out.")
    estimator = PairEstimator(rows, condition, seed, is_screening=True)
    estimates = (estimator.estimate_pair(item, target) for item in show_progress(columns, verbose))
    table = build_table(estimates, frame.columns.rename("column"))
    return attach_notes(table, notes + estimator.notes)


def mi_scores(x: Any, y: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """A score function for scikit-learn's univariate selectors, such as `SelectKBest`.

    Args:
        x: The columns.
        y: The target.
        **options: `given`, `groups` and `seed`, as in `mi_ranking`.

    Returns:
        Each column's nats, and its p-value.

    Example:
        >>> from sklearn.feature_selection import SelectKBest
        >>> x = np.random.default_rng(0).standard_normal((500, 4))
        >>> SelectKBest(mine_ib.mi_scores, k=1).fit(x, x[:, 2] ** 2 > 1).get_support(indices=True)
        array([2])
    """
    table = _score_columns(x, y, **options)
    return table.nats.to_numpy(), table.p_value.to_numpy()


def mi_matrix(
    x: Any,
    *,
    given: Any = None,
    groups: Any = None,
    pairs: bool = False,
    seed: int = 0,
    verbose: bool | None = None,
) -> pd.DataFrame:
    """The mutual information of each pair of columns.

    Args:
        x: A table or an array, as for `mi_ranking`.
        given: Variables to condition on. This trains networks, and takes seconds per pair.
        groups: Ids of dependent rows. By default duplicates are grouped, and time blocks give the
            p-value and the interval of the pairs in which both columns are series.
        pairs: Whether to return one row per pair, with the columns of `mi_ranking`.
        seed: The random seed.
        verbose: Whether to show a progress bar. By default it appears after two seconds.

    Returns:
        A symmetric table of nats, with NaN on its diagonal. `plots.matrix` plots it.

    Example:
        >>> table = mine_ib.synthetic.patients(1000)[["sex", "height", "age"]]
        >>> mine_ib.mi_matrix(table).sex.idxmax()
        'height'
    """
    frame = schema.to_frame(x)
    count = frame.shape[1] * (frame.shape[1] - 1) // 2
    if not 1 <= count <= MAX_PAIRS:
        raise ValueError(f"`x` must have 1 to {MAX_PAIRS:,} pairs of columns. Received: {count:,}")
    features = _read_features(frame)
    matrices = [np.hstack([feature.values for feature in features])]
    condition = None if given is None else Feature.parse(given, "given")
    if condition is not None:
        inputs.check_equal_lengths({"x": frame, "given": condition})
        matrices.append(condition.values)
    is_kept = np.ones(len(frame), bool)
    rows, notes = inputs.analyze_rows({"x": x, "given": given}, matrices, groups, is_kept)
    missing_counts = np.sum([~feature.is_complete for feature in features], axis=0)
    if shared_count := np.sum(missing_counts > 1):
        notes.append(
            f"{shared_count:,} rows have missing values in several columns. Missing is a separate "
            "value, so those columns share information."
        )
    estimator = PairEstimator(rows, condition, seed, is_screening=True)
    feature_pairs = show_progress(list(itertools.combinations(features, 2)), verbose)
    index = pd.MultiIndex.from_tuples(itertools.combinations(frame.columns, 2), names=["x", "y"])
    table = build_table(itertools.starmap(estimator.estimate_pair, feature_pairs), index)
    table = attach_notes(table, notes + estimator.notes)
    return table if pairs else to_square_matrix(table, frame.columns)


def to_square_matrix(table: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    """Convert the result of `mi_matrix(pairs=True)` to the symmetric matrix."""
    matrix = np.full((len(names),) * 2, np.nan)
    upper = np.triu_indices(len(names), 1)
    matrix[upper] = matrix.T[upper] = table.nats
    return pd.DataFrame(matrix, names, names)
