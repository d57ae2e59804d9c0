"""The likelihood model that a compiled loss implies, and validation of its labels."""

import math
import warnings
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from mine_ib.layers.decoders import GaussianNLL
from mine_ib.utils.tensors import Tensor

PROBE_SAMPLES = 8
"""The number of samples on which `count_loss_terms` evaluates the loss."""


_FAMILIES = {
    keras.losses.SparseCategoricalCrossentropy: "sparse",
    keras.losses.sparse_categorical_crossentropy: "sparse",
    keras.losses.CategoricalCrossentropy: "categorical",
    keras.losses.categorical_crossentropy: "categorical",
    keras.losses.BinaryCrossentropy: "binary",
    keras.losses.binary_crossentropy: "binary",
    GaussianNLL: "gaussian",
}


class Likelihood(NamedTuple):
    """The distribution family p(y|z) that a compiled loss implies.

    Attributes:
        family: "sparse", "categorical", "binary", "gaussian", or None for any other loss.
        output_dim: The last dimension of the model's output.
        config: The loss's arguments.
    """

    family: str | None = None
    output_dim: int = 0
    config: Mapping[str, Any] = MappingProxyType({})

    @classmethod
    def from_loss(cls, loss: Any, output: Any) -> Likelihood:
        if loss is None or keras.tree.is_nested(loss) or keras.tree.is_nested(output):
            return cls()
        loss = keras.losses.get(loss)
        is_object = isinstance(loss, keras.losses.Loss)
        family = _FAMILIES.get(type(loss) if is_object else loss)
        config = loss.get_config() if family and is_object else {}
        if config.get("axis", -1) != -1:
            return cls()
        return cls(family, output.shape[-1], config)

    @property
    def label_requirement(self) -> str:
        """The requirement on the labels, for error messages."""
        if self.family == "sparse":
            return f"Labels must be whole numbers from 0 to {self.output_dim - 1} (class indices)"
        return "Labels must lie between 0 and 1"

    def find_invalid_labels(self, y: Tensor) -> Tensor | None:
        """A mask of the labels outside the loss's domain, or None if every value is valid."""
        if self.family not in ("sparse", "categorical", "binary") or keras.tree.is_nested(y):
            return None
        y = ops.cast(y, "float32")
        if self.family != "sparse":
            return ops.logical_or(y < 0, y > 1)
        is_invalid = ops.not_equal(y, ops.clip(ops.round(y), 0, self.output_dim - 1))
        ignored_class = self.config.get("ignore_class")
        if ignored_class is None:
            return is_invalid
        return ops.logical_and(is_invalid, ops.not_equal(y, ignored_class))

    def check_labels(self, y: Any) -> None:
        """Raise for the first label of `y` that is outside the loss's domain."""
        mask = None if y is None else self.find_invalid_labels(_check_numeric(y))
        indices: Any = [] if mask is None else np.argwhere(ops.convert_to_numpy(mask))
        if len(indices):
            value = ops.convert_to_numpy(y)[tuple(indices[0])]
            raise ValueError(f"{self.label_requirement}. Row {indices[0][0]} holds {value}.")

    @property
    def is_exact(self) -> bool:
        """Whether the loss is the mean of -log p(y|z), without smoothing or ignored classes."""
        return (
            self.family is not None
            and not self.config.get("label_smoothing")
            and self.config.get("ignore_class") is None
            and self.config.get("reduction", "mean") in ("mean", "sum_over_batch_size")
            and (self.family != "binary" or self.output_dim == 1)
        )

    def is_normalized_for(self, y: np.ndarray) -> bool:
        """Whether the unreduced loss is -log of a probability or density of each label in `y`."""
        if self.config.get("label_smoothing") or self.config.get("ignore_class") is not None:
            return False
        if self.family not in ("categorical", "binary"):
            return self.family is not None
        is_one_hot = self.family == "binary" or (y.sum(axis=-1) == 1).all()
        return bool(is_one_hot and np.isin(y, (0, 1)).all())

    def to_class_indices(self, y: np.ndarray) -> np.ndarray | None:
        """One class index per sample, or None for soft, continuous or multiple labels."""
        labels = y.reshape(len(y), -1)
        is_binary = bool(np.isin(labels, (0, 1)).all())
        if self.family == "categorical" and is_binary and (labels.sum(axis=1) == 1).all():
            return labels.argmax(axis=1)
        is_index = self.family == "sparse" or (self.family == "binary" and is_binary)
        return labels[:, 0].astype(int) if is_index and labels.shape[1] == 1 else None


def count_loss_terms(
    loss: Any, label_batches: Sequence[np.ndarray], output: Any, unmasked_fraction: float = 1.0
) -> float:
    """The mean number of outputs or positions of one sample that `loss` averages over.

    `unmasked_fraction` is the mean of the output's Keras mask.
    """
    likelihood = Likelihood.from_loss(loss, output)
    labels = label_batches[0]
    ignored_class = likelihood.config.get("ignore_class")
    if ignored_class is not None and likelihood.config.get("reduction") != "sum":
        counts = [(b != ignored_class).reshape(len(b), -1).sum(axis=1) for b in label_batches]
        unmasked_count = unmasked_fraction * sum(b.size for b in label_batches)
        row_counts = np.concatenate(counts)
        return float(min(row_counts.sum(), unmasked_count) / len(row_counts))
    rank = len(output.shape)
    if labels.ndim not in (rank - 1, rank):
        return 1.0
    labels = labels[:PROBE_SAMPLES]
    sizes = [size or (*labels.shape, 1)[axis] for axis, size in enumerate(output.shape)]
    predictions = np.random.default_rng(0).uniform(0.1, 0.9, (len(labels), *sizes[1:]))
    # The last axis of these families holds the parameters of one distribution.
    has_parameter_axis = likelihood.family in ("sparse", "categorical", "gaussian")
    axes = [
        axis
        for axis in range(1, min(labels.ndim, rank - has_parameter_axis))
        if labels.shape[axis] == sizes[axis] and _is_mean_over_axis(loss, labels, predictions, axis)
    ]
    counts = [math.prod(batch.shape[axis] for axis in axes) for batch in label_batches]
    return unmasked_fraction * float(np.average(counts, weights=list(map(len, label_batches))))


def _is_mean_over_axis(loss: Any, labels: np.ndarray, predictions: np.ndarray, axis: int) -> bool:
    """Whether the loss equals the weighted mean of its values on two slices of `axis`.

    This numerical test also covers custom losses, which may either sum or average.
    """

    def compute_loss(indices: np.ndarray) -> float:
        pair = (ops.array(a.take(indices, axis), "float32") for a in (labels, predictions))
        return float(np.mean(ops.convert_to_numpy(keras.losses.get(loss)(*pair))))

    indices = np.arange(labels.shape[axis])
    if len(indices) < 2:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            slice_sum = sum(len(s) * compute_loss(s) for s in np.array_split(indices, 2))
            return math.isclose(slice_sum / len(indices), compute_loss(indices), rel_tol=1e-4)
    except Exception:  # A custom loss may require the full shape, and can raise any error.
        return False


def _check_numeric(y: Any) -> Any:
    has_several_outputs = isinstance(y, list | tuple) and all(getattr(a, "ndim", 0) for a in y)
    if has_several_outputs or isinstance(y, dict) or ops.is_tensor(y):
        return y
    array = np.asarray(y)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"Labels must be numbers: encode them first. Received: {array.flat[0]!r}")
    return array
