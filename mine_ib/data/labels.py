"""Task inference and label encoding."""

from typing import Any

import numpy as np

from mine_ib.data import input_checks
from mine_ib.data.columns import CATEGORY, Column
from mine_ib.data.formats import describe_first_match

MAX_CLASSES = 2000

MAX_INTEGER_CLASSES = 20
"""More distinct integers are a regression target, unless they are balanced class indices."""

MAX_IMBALANCE = 10
"""Class indices differ in frequency by at most this ratio. Count data have a longer tail."""


def _infer_task(values: np.ndarray, counts: np.ndarray) -> str:
    """Infer the task from the sorted distinct `values` of a numeric target and their `counts`."""
    is_integer = bool((values == np.round(values)).all())
    is_index = np.ptp(values.astype(float)) == len(values) - 1 and values[0] in (0, 1)
    is_balanced = counts.min() >= max(counts.max() / MAX_IMBALANCE, 2)
    is_discrete = len(values) <= MAX_INTEGER_CLASSES or (is_index and is_balanced)
    return "classification" if (is_integer and is_discrete) or len(values) == 2 else "regression"


def encode_labels(y: np.ndarray, task: str | None) -> tuple[np.ndarray, list[Any] | None]:
    """Encode the target `y` for `task`, which is inferred if it is None.

    Returns:
        int32 class indices and the label of each index, or float32 values and None.
    """
    classes, indices, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(classes) < 2:
        raise ValueError(
            f"Every row has the label {classes.tolist()[0]!r}, so there is nothing to predict."
        )
    is_numeric = y.dtype.kind in "biuf"
    if task is None and is_numeric:
        task = _infer_task(classes, counts)
    if task == "regression":
        if not is_numeric:
            raise ValueError(f"A regression requires a numeric target. Received: {classes[0]!r}")
        input_checks.check_scales(y, lambda _: "The target")
        return y.astype(np.float32), None
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"The limit is {MAX_CLASSES} classes. Received: {len(classes)}")
    labels = [label.decode() if isinstance(label, bytes) else label for label in classes.tolist()]
    return indices.astype(np.int32), labels


def lookup_class_indices(values: Any, classes: list[Any]) -> np.ndarray:
    """Return the index in `classes` of each label in the Series `values`, ignoring formatting."""
    column = Column(str(values.name), CATEGORY, tuple(str(label).strip() for label in classes))
    indices = column.parse_values(values)
    if np.isnan(indices).any():
        raise ValueError(
            f"The label in {describe_first_match(values, np.isnan(indices))} is none of the "
            f"classes of the training data: {', '.join(map(repr, classes[:20]))}."
        )
    return indices.astype(np.int32)


def to_class_indices(labels: Any) -> np.ndarray:
    """Return one class per row, from a column of labels or from one-hot labels."""
    matrix = np.asarray(labels).reshape(len(labels), -1)
    return matrix.argmax(axis=1) if matrix.shape[1] > 1 else matrix[:, 0]
