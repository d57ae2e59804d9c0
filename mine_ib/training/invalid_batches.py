"""Detects invalid batches of a dataset inside the compiled step.

XLA drops assertions, so the step counts and skips invalid batches, and a callback raises.
"""

import time
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.keras_internals import flatten_layers, get_own_non_trainable_variables
from mine_ib.utils.tensors import Nest, Tensor

COUNT_NAMES = ("batches", "single_row", "not_finite", "bad_label", "overflow")

MIN_BATCHES_FOR_RATIO = 100
"""Within an epoch, a ratio of counts raises only from this many batches, so that a few overflows
in the first steps do not end a fit."""

CHECK_INTERVAL_SECONDS = 2.0
"""Reading the counts waits for the device, so it happens at this interval and not in each step."""


def replace_non_finite(data: Nest) -> tuple[Nest, Tensor]:
    """Return `data` with zeros for NaN and infinity, and whether it contained any."""
    flags = [ops.convert_to_tensor(False)]

    def replace_in_tensor(leaf: Tensor) -> Tensor:
        is_sparse = hasattr(leaf, "dense_shape") or hasattr(leaf, "nse")  # TensorFlow or JAX.
        if is_sparse or not ops.is_tensor(leaf) or not keras.backend.is_float_dtype(leaf.dtype):
            return leaf
        is_finite = ops.isfinite(leaf)
        flags.append(ops.logical_not(ops.all(is_finite)))
        return ops.where(is_finite, leaf, ops.zeros_like(leaf))

    return keras.tree.map_structure(replace_in_tensor, data), ops.any(ops.stack(flags))


def has_unguarded_state(model: keras.Model) -> bool:
    """Whether a layer from outside this package has non-trainable variables that NaN can reach."""
    return any(
        get_own_non_trainable_variables(layer) and not type(layer).__module__.startswith("mine_ib.")
        for layer in flatten_layers(model)
    )


class InvalidBatchCounter(Float32Layer):
    """Holds one count of batches for each of `COUNT_NAMES`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = self.add_state("counts", (len(COUNT_NAMES),))
        self.built = True

    def record_flags(self, **flags: Tensor) -> None:
        """Increment the counts whose flags are true."""
        increments = [ops.cast(flags.get(name, False), "float32") for name in COUNT_NAMES]
        self.counts.assign_add(ops.stack(increments))

    def count_invalid(self) -> Tensor:
        """Sum the counts that make a batch invalid. A batch of one sample is valid."""
        return ops.sum(self.counts[COUNT_NAMES.index("not_finite") :])

    def reset_counts(self) -> None:
        self.counts.assign(np.zeros(len(COUNT_NAMES), "float32"))

    def check_counts(self, label_requirement: str, is_final: bool) -> None:
        """Raise or warn about the batches since the last final check.

        Args:
            label_requirement: The sentence that describes valid labels.
            is_final: Whether the epoch or call has ended. The counts are then reset.
        """
        counts = np.ceil(ops.convert_to_numpy(self.counts)).astype(int)
        total, single_row, not_finite, bad_label, overflow = counts
        has_enough_batches = is_final or total >= MIN_BATCHES_FOR_RATIO
        overflow_message = (
            f"The loss or its gradient overflowed in {overflow} of {total} batches, "
            "which were skipped. Scale the inputs, or lower the learning rate."
        )
        error = None
        if not_finite:
            error = f"The data contain NaN or infinity, in {not_finite} of {total} batches."
        elif bad_label:
            error = f"{label_requirement}, which fails in {bad_label} of {total} batches."
        elif has_enough_batches and single_row == total > 1:
            error = "Every batch has one sample. Use a batch size of at least 2."
        elif has_enough_batches and overflow > max(total / 2, 1):
            error = overflow_message
        if is_final or error:
            self.reset_counts()
        if error:
            raise ValueError(error)
        if is_final and overflow:
            warnings.warn(overflow_message, RuntimeWarning, stacklevel=2)


class InvalidBatchCheck(keras.callbacks.Callback):
    """Checks the counts periodically, and before the other callbacks at the end of an epoch."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._next_check_time = time.monotonic() + CHECK_INTERVAL_SECONDS

    # With `on_train_batch_end`, Keras would wait for each step before it reads the next batch.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if time.monotonic() > self._next_check_time:
            self.on_train_begin()
            self.model.check_invalid_batches(is_final=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.check_invalid_batches()
