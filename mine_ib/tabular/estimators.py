"""The scikit-learn classifier and regressor for raw tables."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from mine_ib.data import labels
from mine_ib.tabular.arguments import normalize_weights, to_target_vector
from mine_ib.tabular.base_estimator import TableEstimator

_PARAMETER_DOCS = """
    Args:
        beta: The weight of the rate in the loss. By default, the highest candidate whose validation
            loss is close to the backbone's.
        target_rate: A rate in nats that a controller maintains, instead of a fixed `beta`.
        max_gap: The total variation distance to certify between the codes of any two groups of
            `sensitive_features`. All outputs then use sampled codes. The default is 0.1 if `fit`
            receives `sensitive_features`.
        hide_weight: A fixed weight of the fairness penalty, instead of `max_gap`.
        given_label: Whether fairness is conditional on the class, as in equalised odds.
        kinds: Maps column names to "number", "category", "time", "text" or "identifier".
        hidden: The widths of the backbone's hidden layers.
        latent_dim: The dimension of the code. By default it depends on the number of classes.
        regularization: A multiplier of the backbone's weight penalties. By default they are
            cross-validated.
        epochs: The backbone's training epochs. By default it uses early stopping.
        batch_size: The backbone's batch size. By default 128, or up to 256 on a large table.
        learning_rate: The backbone's initial learning rate. Default 0.01.
        dropout: The dropout rate of the backbone's hidden layers.
        encoder: "gaussian", "additive" or "propagated".
        penalty: The name of the rate penalty, as for `InformationBottleneck`.
        critic: The name of the penalty's critic, as for `InformationBottleneck`.
        random_state: Seeds the training. It does not seed the noise of sampled codes."""

_ATTRIBUTE_DOCS = """
    Attributes:
        model_: The Keras model, an `InformationBottleneck` on the matrix `inputs_(frame)`.
        schema_: The inferred type of each column.
        beta_: The final β.
        choices_: The backbone's hyperparameters, as selected by cross-validation.
        certificate_: The `Leakage` that `fit` certified, or None.
"""


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BottleneckClassifier(ClassifierMixin, TableEstimator):
    __doc__ = f"""Predicts classes from a table, through a code whose information is bounded.
{_PARAMETER_DOCS}
        class_weight: "balanced", or a dict from labels to weights. It multiplies `sample_weight`.
{_ATTRIBUTE_DOCS}
    Example:
        >>> table = mine_ib.synthetic.patients(300)
        >>> x, y = table.drop(columns="ill"), table.ill
        >>> model = mine_ib.BottleneckClassifier(0.01).fit(x, y)
        >>> model.predict_proba(x).shape
        (300, 2)
    """

    class_weight: str | dict[Any, float] | None = None

    def _compute_weights(self, y: np.ndarray, sample_weight: Any) -> np.ndarray:
        weights = super()._compute_weights(y, sample_weight)
        if self.class_weight is None:
            return weights
        class_weights = compute_class_weight(
            self.class_weight, classes=self.classes_, y=self.classes_[y], sample_weight=weights
        )
        # "balanced" gives an infinite weight to a class whose rows all have a weight of 0.
        class_weights[np.bincount(y, weights) == 0] = 0
        if not (
            np.isfinite(class_weights).all() and class_weights.min() >= 0 < class_weights.max()
        ):
            raise ValueError(
                "`class_weight` must hold finite weights, none negative and not all zero. "
                f"Received: class_weight={self.class_weight}"
            )
        return normalize_weights(weights * class_weights[y], len(y))

    def _fit_targets(self, y: Any) -> np.ndarray:
        y = to_target_vector(y)
        if pd.isna(y).any():
            raise ValueError(
                f"Input y contains NaN, first in row {pd.isna(y).argmax()}. Drop those rows."
            )
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if not 1 < len(self.classes_) <= labels.MAX_CLASSES:
            raise ValueError(
                f"A classifier requires 2 to {labels.MAX_CLASSES:,} classes. "
                f"Received: {len(self.classes_):,} class" + "es" * (len(self.classes_) > 1)
            )
        return indices

    def _encode_targets(self, y: Any) -> np.ndarray:
        values = pd.Series(to_target_vector(y), name="y")
        return labels.lookup_class_indices(values, self.classes_.tolist())

    def predict_proba(
        self,
        X: Any,
        *,
        sample: bool | None = None,
        seed: int | None = None,
        accept_gap: float | None = None,
    ) -> np.ndarray:
        """The class probabilities. By default only a model with a sensitive attribute samples."""
        return softmax(self._predict_outputs(X, sample, seed, accept_gap), axis=1)

    def predict(
        self,
        X: Any,
        *,
        sample: bool | None = None,
        seed: int | None = None,
        accept_gap: float | None = None,
    ) -> np.ndarray:
        """The most probable class of each row. The arguments are those of `predict_proba`."""
        indices = self._predict_outputs(X, sample, seed, accept_gap).argmax(axis=1)
        return self.classes_[indices]


class BottleneckRegressor(RegressorMixin, TableEstimator):
    __doc__ = f"""Predicts a number from a table, through a code whose information is bounded.
{_PARAMETER_DOCS}
{_ATTRIBUTE_DOCS}
    Example:
        >>> table = mine_ib.synthetic.patients(300)
        >>> x, y = table.drop(columns="age"), table.age
        >>> model = mine_ib.BottleneckRegressor(0.01).fit(x, y)
        >>> model.transform(x).shape
        (300, 1)
    """

    def predict(
        self,
        X: Any,
        *,
        sample: bool | None = None,
        seed: int | None = None,
        accept_gap: float | None = None,
    ) -> np.ndarray:
        """The expected target, which is at least 0 if no training target was negative.

        By default only a model with a sensitive attribute samples.
        """
        predictions = self._predict_outputs(X, sample, seed, accept_gap)[:, 0]
        return np.maximum(predictions, 0) if self._backbone.is_non_negative else predictions
