"""An adapter that gives a model of arrays the inference methods of the table estimators."""

from typing import Any

import numpy as np
from scipy.special import softmax

from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.utils.tensors import to_numpy

BATCH_SIZE = 4096
"""The samples that are encoded at once, which bounds the memory."""


class ArrayPredictor:
    """Wraps a trained model. The keyword options of each method are those of `encode`.

    Args:
        model: The model.
        classes: The class labels, or None for a regression.
        features: The input names of a run on a table that has no stored schema.
    """

    def __init__(
        self, model: InformationBottleneck, classes: Any, features: list[str] | None = None
    ) -> None:
        self.model_ = model
        self.classes_ = classes
        self.features = features

    def transform(self, x: np.ndarray, sample: bool = True, **options: Any) -> np.ndarray:
        return self.model_.encode(x, sample=sample, batch_size=BATCH_SIZE, **options)

    def predict(self, x: np.ndarray, **options: Any) -> np.ndarray:
        return self._predict_outputs(x, **options)[:, 0]

    def predict_proba(self, x: np.ndarray, **options: Any) -> np.ndarray:
        return softmax(self._predict_outputs(x, **options), axis=1)

    def _predict_outputs(self, x: np.ndarray, sample: bool = False, **options: Any) -> np.ndarray:
        return to_numpy(self.model_.decode(self.transform(x, sample, **options))).astype(float)
