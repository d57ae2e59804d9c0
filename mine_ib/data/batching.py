"""Batch iteration over arrays and datasets, and row hashes and sketches of the batches."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from mine_ib.data import dependence, input_checks
from mine_ib.utils.checks import check_count
from mine_ib.utils.tensors import Nest, is_mixed_dtype_frame, to_array, to_numpy

_INFINITE_CARDINALITY = -1
"""The value of `tf.data.INFINITE_CARDINALITY`, without importing TensorFlow."""


def to_keras_input(x: Any) -> Any:
    """Convert string lists, fixed-width strings and mixed-dtype frames to arrays for Keras."""
    if is_mixed_dtype_frame(x):
        return to_array(x)
    if isinstance(x, list) and x and isinstance(x[0], str):
        return np.array(x, object)
    return x.astype(object) if isinstance(x, np.ndarray) and x.dtype.kind == "U" else x


def take_rows(data: Nest, index: Any) -> Nest:
    return keras.tree.map_structure(lambda leaf: leaf if leaf is None else leaf[index], data)


def count_rows(data: Nest) -> int:
    lengths = {leaf.shape[0] for leaf in keras.tree.flatten(data) if leaf is not None}
    if len(lengths) != 1:
        raise ValueError(
            "All arrays must have the same number of rows (cardinality). "
            f"Received: {sorted(lengths)}"
        )
    return lengths.pop()


def to_arrays(data: Nest) -> Nest:
    """Convert each leaf to a NumPy array, or to CSR format if it is sparse."""
    if isinstance(data, list) and data and np.isscalar(data[0]):
        return np.asarray(data)
    return keras.tree.map_structure(
        lambda a: a if a is None else a.tocsr() if input_checks.is_sparse(a) else to_array(a), data
    )


def to_dense(data: Nest) -> Nest:
    return keras.tree.map_structure(lambda a: a.toarray() if input_checks.is_sparse(a) else a, data)


def iterate_batches(x: Any, y: Nest, batch_size: int) -> Iterator[tuple[Nest, Nest]]:
    """Yield one epoch of arrays or a finite dataset as NumPy `(x, y)`, without sample weights."""
    if input_checks.is_array_data(x):
        data = (to_arrays(x), to_arrays(y))
        for start in range(0, count_rows(data), batch_size):
            yield to_dense(take_rows(data, slice(start, start + batch_size)))
        return
    if y is not None:
        raise ValueError("`y` must be None when `x` is a dataset, which yields the labels.")
    is_infinite = isinstance(x, keras.utils.PyDataset) and x.num_batches is None
    if is_infinite or (hasattr(x, "cardinality") and int(x.cardinality()) == _INFINITE_CARDINALITY):
        raise ValueError("The dataset `x` repeats for ever. Pass a finite dataset of one epoch.")
    yield from iterate_dataset(x)


def repeat_shuffled_batches(
    rows: np.ndarray, size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of `size` from `rows`, reshuffled in each epoch. A batch may span epochs."""
    pending = rows[:0]
    while True:
        epochs = [rng.permutation(rows) for _ in range(-((len(pending) - size) // len(rows)))]
        pending = np.concatenate([pending, *epochs]) if epochs else pending
        yield pending[:size]
        pending = pending[size:]


def map_batches(
    function: Callable[[Nest], Nest], x: Any, batch_size: int, steps: int | None = None
) -> Nest:
    """Apply `function` to the inputs of at most `steps` batches, and concatenate its outputs."""
    x = to_keras_input(x)
    check_count("batch_size", batch_size)
    batches = iterate_batches(x, None, batch_size)
    if input_checks.is_array_data(x):
        input_checks.check_finite(x=x)
    elif steps is not None:  # `steps` makes an infinite dataset acceptable.
        batches = iterate_dataset(x)
    outputs = [to_numpy(function(inputs)) for inputs, _ in itertools.islice(batches, steps)]
    if not outputs:
        raise ValueError("`x` has no rows.")
    return keras.tree.map_structure(concatenate_padded, *outputs)


def concatenate_padded(*batches: np.ndarray) -> np.ndarray:
    """Concatenate `batches`, after padding the end of their other axes with zeros to one size."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return np.concatenate(batches)
    shapes = np.array([batch.shape[1:] for batch in batches])
    paddings = (shapes.max(axis=0) - shapes).tolist()
    padded = [
        np.pad(batch, [(0, size) for size in (0, *padding)])
        for batch, padding in zip(batches, paddings, strict=True)
    ]
    return np.concatenate(padded)


def _make_iterator(dataset: Any) -> Iterator[Any]:
    if not isinstance(dataset, keras.utils.PyDataset):
        return iter(dataset)
    return (dataset[i] for i in itertools.islice(itertools.count(), dataset.num_batches))


def peek_batches(dataset: Any, row_count: int = 1) -> tuple[list[tuple[Nest, Nest]], Any]:
    """Read batches until they contain `row_count` rows or the dataset is exhausted.

    Returns:
        Those batches as `(x, y)`, and a dataset that still starts at its first batch.
    """
    iterator = _make_iterator(dataset)
    batches = []
    for batch in iterator:
        batches.append(batch)
        row_count -= keras.tree.flatten(batch)[0].shape[0]
        if row_count <= 0:
            break
    if iterator is dataset:  # Keras accepts a generator, but not `itertools.chain` itself.
        dataset = (batch for batch in itertools.chain(batches, iterator))
    return [keras.utils.unpack_x_y_sample_weight(batch)[:2] for batch in batches], dataset


def iterate_dataset(dataset: Any) -> Iterator[tuple[Nest, Nest]]:
    """Yield the validated NumPy `(x, y)` batches of a dataset, which may be infinite."""
    for batch in _make_iterator(dataset):
        inputs, labels, _ = keras.utils.unpack_x_y_sample_weight(to_dense(to_arrays(batch)))
        if any(a is not None and not a.ndim for a in keras.tree.flatten((inputs, labels))):
            raise ValueError("The dataset must yield batches. Call `.batch(...)` on it.")
        input_checks.check_finite(x=inputs, y=labels)
        yield inputs, labels


def hash_rows(x: Nest) -> np.ndarray:
    """Return an int64 hash of each row. A collision only merges two groups.

    Saved models contain these hashes, so the function must not change.
    """
    hashes = np.zeros(count_rows(x), np.int64)
    for leaf in keras.tree.flatten(x):
        leaf = np.ascontiguousarray(_to_bytes(leaf) if leaf.dtype == object else leaf)
        rows: Any = leaf.reshape(len(leaf), -1).view(np.uint8)
        if leaf.dtype.kind != "f":  # The zero padding of text and tokens varies between batches.
            rows = [row.tobytes().rstrip(b"\0") for row in rows]
        hashes = hashes * 1_000_003 + np.fromiter(map(zlib.crc32, rows), np.int64, len(rows))
    return hashes


def _to_bytes(objects: np.ndarray) -> np.ndarray:
    encoded = [item if isinstance(item, bytes) else str(item).encode() for item in objects.flat]
    return np.array(encoded).reshape(objects.shape)


def _sketch_rows(x: Nest) -> np.ndarray:
    """Return a distance-preserving sketch whose width is the same for every batch."""
    sketches = []
    for leaf in keras.tree.flatten(x):
        is_text = leaf.dtype.kind in "OUS"
        matrix = hash_rows(leaf)[:, None] if is_text else leaf.reshape(len(leaf), -1)
        sketch = dependence.sketch_matrix(matrix).astype(np.float32)
        sketches.append(np.pad(sketch, [(0, 0), (0, dependence.SKETCH_WIDTH - sketch.shape[1])]))
    return np.hstack(sketches)


class StreamSummary:
    """Accumulates row hashes and sketches, to find dependent samples after a single pass."""

    def __init__(self) -> None:
        self.hashes: list[np.ndarray] = []
        self.sketches: list[np.ndarray] = []
        self.label_keys: list[np.ndarray] = []

    def add_batch(self, inputs: Nest, labels: Nest = None) -> None:
        self.hashes.append(hash_rows(inputs))
        self.sketches.append(_sketch_rows(inputs))
        if labels is not None:
            self.label_keys.append(_sketch_rows(labels)[:, :1])

    def find_groups(self, groups: Any) -> tuple[dependence.SampleGroups, np.ndarray]:
        """Return the sample groups under the `groups` argument, and the hash of each row."""
        if not self.hashes:
            raise ValueError("`x` has no rows.")
        hashes = np.concatenate(self.hashes)
        sketches = np.concatenate(self.sketches)
        is_used = sketches.any(axis=0) | (np.arange(sketches.shape[1]) == 0)
        labels = np.concatenate(self.label_keys) if self.label_keys else None
        return dependence.find_sample_groups(
            [sketches[:, is_used]], groups, labels=labels, fingerprints=hashes
        ), hashes


def find_input_groups(
    x: Any, y: Nest, groups: Any, batch_size: int = 4000
) -> dependence.SampleGroups:
    """Find the sample groups of arrays or a dataset. `batch_size` only bounds the memory use."""
    summary = StreamSummary()
    for batch in iterate_batches(x, y, batch_size):
        summary.add_batch(*batch)
    return summary.find_groups(groups)[0]
