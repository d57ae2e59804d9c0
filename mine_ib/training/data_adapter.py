"""Batches of arrays for `fit`, reshuffled in each epoch.

Keras's array adapter ignores the seed, and on TensorFlow it repeats one order in every epoch.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from mine_ib.data import batching, input_checks
from mine_ib.utils.tensors import Nest

DEFAULT_BATCH_SIZE = 32
"""Keras's default."""


class ArrayDataset(keras.utils.PyDataset):
    """Batches of `(x, y, sample_weight)`.

    Args:
        data: The three arrays or nests of arrays. The last two may be None.
        batch_size: The number of samples per batch.
        get_seed: Returns the shuffle seed at the start of each epoch. None disables shuffling.
        max_steps: The maximum number of batches per epoch.
        epoch_rows: The number of samples per epoch. Beyond the size of `data`, the order repeats.
    """

    def __init__(
        self,
        data: tuple[Nest, ...],
        batch_size: int,
        get_seed: Callable[[], Any] | None = None,
        max_steps: int | None = None,
        epoch_rows: int | None = None,
    ) -> None:
        super().__init__()
        self.data = keras.utils.pack_x_y_sample_weight(*to_arrays(data))
        self.row_count = batching.count_rows(self.data)
        self.indices = np.resize(np.arange(self.row_count), epoch_rows or self.row_count)
        self.batch_size = batch_size
        self.get_seed = get_seed
        self.step_count = int(count_steps(self.indices, batch_size, max_steps))

    def __len__(self) -> int:
        return self.step_count

    def on_epoch_begin(self) -> None:
        if self.get_seed is not None:
            self.indices = shuffle_indices(self.get_seed(), self.row_count, len(self.indices))

    def __getitem__(self, index: int) -> Nest:
        indices = self.indices[index * self.batch_size : (index + 1) * self.batch_size]
        batch = batching.to_dense(batching.take_rows(self.data, indices))
        return keras.tree.map_structure(cast_for_backend, batch)

    def to_backend_dataset(self) -> Any:
        """Return a prefetching `tf.data.Dataset` on TensorFlow, and this dataset elsewhere."""
        if keras.backend.backend() != "tensorflow":
            return self
        tf = importlib.import_module("tensorflow")

        # A static batch size makes the traced step faster.
        static_size = None if len(self.indices) % self.batch_size else self.batch_size
        example = keras.tree.lists_to_tuples(self[0])
        leaves = [leaf for leaf in keras.tree.flatten(example) if leaf is not None]

        def read_arrays(index: int) -> list[np.ndarray]:
            if not index:
                self.on_epoch_begin()
            return [leaf for leaf in keras.tree.flatten(self[index]) if leaf is not None]

        @tf.autograph.experimental.do_not_convert
        def read_batch(index: Any) -> Nest:
            dtypes = [tf.as_dtype(leaf.dtype) for leaf in leaves]
            tensors = iter(tf.numpy_function(read_arrays, [index], dtypes))
            return keras.tree.map_structure(
                lambda a: tf.ensure_shape(next(tensors), (static_size, *a.shape[1:])),
                example,
                none_is_leaf=False,
            )

        options = tf.data.Options()
        options.autotune.enabled = False  # Each epoch would wait for the autotuning thread.
        options.experimental_warm_start = False  # `get_seed` must run when the epoch starts.
        options.experimental_optimization.apply_default_optimizations = False
        # `from_generator` would take 20 ms longer to start each epoch.
        dataset = tf.data.Dataset.range(len(self)).map(read_batch)
        return (dataset.prefetch(2) if len(self) > 1 else dataset).with_options(options)


def shuffle_indices(seed: np.ndarray, row_count: int, epoch_rows: int) -> np.ndarray:
    """Return a permutation of `row_count` indices, repeated up to the length `epoch_rows`."""
    rng = np.random.default_rng(np.atleast_1d(seed).astype(np.uint32))
    return np.resize(rng.permutation(row_count), epoch_rows)


def count_steps(data: Any, batch_size: int | None, steps: int | None = None) -> float:
    """Return the number of batches in an epoch of at most `steps`, or infinity if it is unknown."""
    if input_checks.is_array_data(data):
        batch_count = math.ceil(batching.count_rows(data) / (batch_size or DEFAULT_BATCH_SIZE))
        return min(steps or math.inf, batch_count)
    try:
        return steps or len(data)
    except TypeError, NotImplementedError:
        return getattr(data, "num_batches", None) or math.inf


def to_arrays(data: Sequence[Nest]) -> list[Nest]:
    """Convert `(x, y, sample_weight)` to arrays. As in Keras, a Series in `x` is one column."""
    x = keras.tree.map_structure(lambda a: a.to_frame() if hasattr(a, "to_frame") else a, data[0])
    return [batching.to_arrays(part) for part in (x, *data[1:])]


def cast_for_backend(array: Any) -> Any:
    """Convert text to objects and other non-integer arrays to Keras's float type."""
    if array is None or array.dtype.kind in "biu":
        return array
    if array.dtype.kind in "OUS" and isinstance(array.flat[0], str | bytes):
        return array.astype(object)
    return array.astype(keras.config.floatx(), copy=False)
