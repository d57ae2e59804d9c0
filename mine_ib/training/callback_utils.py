"""Keras callbacks when one call of the train function runs several steps."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras.callbacks import Callback, CallbackList, ProgbarLogger

from mine_ib.utils.keras_internals import is_profiling_batches


class FusedProgbarLogger(ProgbarLogger):
    """Keras's progress bar, which counts `fused_steps` steps for each batch hook."""

    async_safe = True  # Keras treats its own progress bar in the same way.

    def __init__(self, fused_steps: int) -> None:
        super().__init__()
        self.fused_steps = fused_steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(self._get_last_step(batch), logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_test_batch_end(self._get_last_step(batch), logs)

    def _get_last_step(self, batch: int) -> int:
        step_count = (batch + 1) * self.fused_steps
        return min(step_count, self.target or step_count) - 1


def merge_callbacks(
    internal: Sequence[Callback], user: Any, verbose: Any, fused_steps: int = 1
) -> list[Callback] | CallbackList:
    """Return the `internal` callbacks, then the `user`'s, then a progress bar if one is due."""
    merged = [*internal, *flatten_callbacks(user)]
    if isinstance(user, CallbackList):
        user = copy.copy(user)
        user.callbacks = merged
        return user
    has_progress_bar = any(isinstance(callback, ProgbarLogger) for callback in merged)
    return (
        merged if has_progress_bar or verbose == 0 else [*merged, FusedProgbarLogger(fused_steps)]
    )


def flatten_callbacks(callbacks: Any) -> Iterable[Callback]:
    if isinstance(callbacks, CallbackList):
        return callbacks.callbacks
    return keras.tree.flatten(callbacks or [])


def has_batch_hooks(callback: Callback) -> bool:
    """Whether `callback` must be called for every batch."""
    callback_type = type(callback)
    if callback_type in (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore):
        return callback.save_freq != "epoch"
    if callback_type is keras.callbacks.TensorBoard:
        return callback.update_freq != "epoch" or is_profiling_batches(callback)
    return callback_type is not ProgbarLogger and any(
        getattr(getattr(callback, name), "__func__", None) is not default_hook
        for name, default_hook in vars(Callback).items()
        if "_batch_" in name
    )
