"""Reservoir sampling of the rows of a stream of batches."""

from collections.abc import Callable

import keras
import numpy as np

from mine_ib.data import batching
from mine_ib.utils.tensors import Nest


class Reservoir:
    """A uniform random sample of at most `size` rows. `concatenate` joins batches of one array."""

    def __init__(
        self, size: int, rng: np.random.Generator, concatenate: Callable[..., np.ndarray]
    ) -> None:
        self.size = size
        self.rng = rng
        self.concatenate = concatenate
        self.chunks: list[Nest] = []  # Each holds random sort keys, row indices and rows.
        self.row_count = 0
        self.buffered_count = 0

    def add_batch(self, data: Nest) -> None:
        count = batching.count_rows(data)
        self.chunks.append((self.rng.random(count), self.row_count + np.arange(count), data))
        self.row_count += count
        self.buffered_count += count
        if self.buffered_count > 2 * self.size:
            self.select_rows()

    def select_rows(self) -> tuple[np.ndarray, Nest]:
        """Discard all but the `size` rows with the lowest keys. Return their indices and data."""
        merged = keras.tree.map_structure(self.concatenate, *self.chunks)
        keys, indices, data = batching.take_rows(merged, np.argsort(merged[0])[: self.size])
        self.chunks = [(keys, indices, data)]
        self.buffered_count = len(keys)
        return indices, data
