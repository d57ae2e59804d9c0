"""`estimate_mi`: the mutual information of two variables, with its interval and p-value."""

import dataclasses
from typing import Any

import numpy as np

from mine_ib.data import dependence
from mine_ib.layers.critics import get_critic
from mine_ib.mutual_info import inputs
from mine_ib.mutual_info.inputs import Feature
from mine_ib.mutual_info.neural import keras_estimators
from mine_ib.mutual_info.pair_estimator import PairEstimator
from mine_ib.mutual_info.result import MIEstimate

METHODS = ("auto", *keras_estimators.METHODS)

MIN_P_VALUE = 0.001
"""The resolution of the permutation tests."""


def estimate_mi(
    x: Any,
    y: Any,
    *,
    given: Any = None,
    groups: Any = None,
    method: str = "auto",
    critic: Any = None,
    drop_missing: bool = False,
    seed: int = 0,
) -> MIEstimate:
    """Estimate I(X;Y), or I(X;Y | given), from paired rows.

    Two single columns give the value of `mi_ranking`, in any row order, unless bins cannot resolve
    their dependence: it is very sharp, or a sparse column has 256 categories or more. A network is
    then trained. What is inferred about the rows is also issued as a warning.

    Args:
        x: An array, sparse matrix, list, tensor, Series or DataFrame with one row per sample.
            Columns may hold numbers, categories or vectors. Images are flattened.
        y: The second variable, with the same rows in the same order.
        given: Variables to condition on, in the same formats.
        groups: One id per row, if rows are dependent (a subject, a day). By default, duplicates,
            near duplicates and autocorrelated rows are detected and grouped. False declares all
            rows independent.
        method: "auto", or a published estimator: "mine", "dv", "nwj", "infonce", "js", "smile".
        critic: For a published estimator: "concat", "paper", "separable", or a layer that maps
            `[x, y]`, as normal scores and indicator columns, to one score per row. Each fold starts
            from the layer's weights, which are restored afterwards.
        drop_missing: Whether to drop rows with a missing value. By default, missing is a value.
        seed: The random seed.

    Returns:
        An `MIEstimate`, which prints as the estimate, its interval and any warnings.

    Example:
        >>> x = np.random.default_rng(0).integers(0, 2, 2000)
        >>> round(estimate_mi(x, x).bits, 1)
        1.0
    """
    if method not in METHODS:
        raise ValueError(f"`method` must be one of {list(METHODS)}. Received: method={method!r}")
    if critic is not None:
        get_critic(critic)
        if method == "auto":
            raise ValueError('`critic` needs a method to train it, such as method="mine".')
    named = {"x": x, "y": y} | ({} if given is None else {"given": given})
    features = [Feature.parse(value, name) for name, value in named.items()]
    inputs.check_equal_lengths(dict(zip(named, features, strict=True)))
    is_complete = np.all([feature.is_complete for feature in features], axis=0)
    is_kept = is_complete | (not drop_missing)
    if not is_kept.all():
        features = [feature.take(np.flatnonzero(is_kept)) for feature in features]
    rows, notes = inputs.analyze_rows(named, [item.values for item in features], groups, is_kept)
    if not is_complete.all():
        action = "were dropped." if drop_missing else "were kept, with missing as a separate value."
        notes.append(f"{np.sum(~is_complete):,} rows with missing values {action}")
    condition = None if given is None else features[2]
    estimator = PairEstimator(rows, condition, seed, method, critic)
    result = estimator.estimate_pair(features[0], features[1])
    return finalize_estimate(result, np.flatnonzero(is_kept), len(is_kept), notes + estimator.notes)


def finalize_estimate(
    result: MIEstimate, indices: np.ndarray, row_count: int, row_notes: list[str]
) -> MIEstimate:
    """Issue and attach `row_notes`, and move the pointwise values to the input's rows `indices`."""
    dependence.warn_about_rows(row_notes)
    pointwise = np.full(row_count, np.nan)
    pointwise[indices] = result.pointwise
    return dataclasses.replace(
        result,
        p_value=max(round(result.p_value, 6), MIN_P_VALUE),
        notes=(*result.notes, *row_notes),
        pointwise=pointwise,
    )
