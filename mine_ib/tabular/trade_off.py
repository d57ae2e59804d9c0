"""The fairness-accuracy trade-off: one certified model for each weight of the fairness penalty."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import pandas as pd

from mine_ib.fairness.certificate import SIGNIFICANCE
from mine_ib.utils.checks import check_number

_LEAKAGE_FIELDS = ("gap", "gap_upper", "mi_lower", "mi_upper")


def trade_off(
    build: Callable[[float], Any],
    train: tuple[Any, Any, Any],
    held_out: tuple[Any, Any, Any],
    weights: Iterable[float] = (0, 0.3, 1, 3, 10),
    **fit_options: Any,
) -> pd.DataFrame:
    """Train and certify a model for each `hide_weight`.

    The certificates have a Bonferroni correction and hold jointly at 95% confidence, so they remain
    valid for a model that is selected by them.

    Args:
        build: Maps a weight to a new estimator, or to a compiled `InformationBottleneck`.
        train: `(x, y, sensitive_features)`.
        held_out: The same tuple for the test set, which gives the metrics and the certificates.
        weights: The values of `hide_weight`.
        **fit_options: Passed to each `fit`.

    Returns:
        One row for each weight, with the bounds of `Leakage`, the metrics of sampled codes, and the
        `model`. `plots.trade_off` plots it.

    Example:
        >>> build = lambda weight: mine_ib.BottleneckClassifier(hide_weight=weight)
        >>> table = mine_ib.trade_off(build, (x, y, s), (new_x, new_y, new_s))  # doctest: +SKIP
    """
    weights = sorted({check_number("weights", weight) for weight in weights})
    rows = []
    for weight in weights:
        model = build(weight)
        options: dict[str, Any] = {"verbose": 0, "certify_on": held_out}
        if not isinstance(model, keras.Model):
            options = dict(zip(("X_val", "y_val", "sensitive_features_val"), held_out, strict=True))
        model.fit(*train[:2], sensitive_features=train[2], **options | fit_options)
        confidence = 1 - SIGNIFICANCE / len(weights)
        leakage = model.leakage(
            *held_out[:2], sensitive_features=held_out[2], confidence=confidence
        )
        bounds = {name: getattr(leakage, name) for name in _LEAKAGE_FIELDS}
        # The certificate of `fit` also covers the training rows.
        certificate = model.certificate if isinstance(model, keras.Model) else model.certificate_
        bounds["gap_upper"] = max(leakage.gap_upper, certificate.gap_upper)
        information = model.information(*held_out[:2])
        metrics = {"task_loss": information.task_loss, **information.metrics}
        rows.append({"hide_weight": weight, **bounds, **metrics, "model": model})
    return pd.DataFrame(rows)
