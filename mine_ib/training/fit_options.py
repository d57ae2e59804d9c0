"""The arguments of one `fit` call, and the sizes that follow from them."""

import dataclasses
import math
from typing import Any

import keras

from mine_ib.data import batching, input_checks
from mine_ib.training import data_adapter
from mine_ib.utils.tensors import Nest


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitOptions:
    """The parameters of `keras.Model.fit`, with the same order and defaults."""

    x: Any = None
    y: Nest = None
    batch_size: int | None = None
    epochs: int = 1
    verbose: int | str = "auto"
    callbacks: Any = None
    validation_split: float | None = 0.0
    validation_data: Any = None
    shuffle: bool | str = True
    class_weight: dict[int, float] | None = None
    sample_weight: Nest = None
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    validation_freq: int | list[int] = 1

    @classmethod
    def from_arguments(cls, *args: Any, **kwargs: Any) -> FitOptions:
        """Bind the arguments of `fit`, and convert text and tables to arrays that Keras accepts."""
        options = cls(*args, **kwargs)
        validation = options.validation_data
        if isinstance(validation, tuple):
            validation = (batching.to_keras_input(validation[0]), *validation[1:])
        x = batching.to_keras_input(options.x)
        return dataclasses.replace(options, x=x, validation_data=validation)

    @property
    def has_arrays(self) -> bool:
        return input_checks.is_array_data(self.x)

    @property
    def validation_arrays(self) -> tuple[Nest, Nest, Nest] | None:
        """`validation_data` as `(x, y, sample_weight)`, or None for a dataset."""
        is_sequence = isinstance(self.validation_data, tuple | list)
        return keras.utils.unpack_x_y_sample_weight(self.validation_data) if is_sequence else None

    @property
    def remaining_epochs(self) -> int:
        return max(self.epochs - self.initial_epoch, 1)

    @property
    def array_batch_size(self) -> int:
        """The number of samples per batch if `x` holds arrays."""
        row_count = batching.count_rows(self.x)
        default = math.ceil(row_count / self.steps_per_epoch) if self.steps_per_epoch else None
        return min(self.batch_size or default or data_adapter.DEFAULT_BATCH_SIZE, row_count)

    @property
    def epoch_rows(self) -> int:
        """Shuffled arrays are padded to whole batches, since a short batch would compile again."""
        row_count = batching.count_rows(self.x)
        padding = -row_count % self.array_batch_size if self.shuffle is True else 0
        return row_count + padding

    @property
    def epoch_steps(self) -> float:
        """The number of training steps per epoch, or infinity if it is unknown."""
        return data_adapter.count_steps(self.x, self.batch_size, self.steps_per_epoch)

    @property
    def total_validation_steps(self) -> float:
        """The number of validation steps in all epochs, or infinity if it is unknown."""
        if self.validation_data is None:
            return 0
        x = self.validation_arrays[0] if self.validation_arrays else self.validation_data
        batch_size = self.validation_batch_size or self.batch_size
        return self.remaining_epochs * data_adapter.count_steps(
            x, batch_size, self.validation_steps
        )

    def apply_validation_split(self) -> FitOptions:
        """Move the last `validation_split` of the rows to `validation_data`, if that is None."""
        if not self.validation_split or self.validation_data is not None:
            return dataclasses.replace(self, validation_split=0.0)
        data = data_adapter.to_arrays((self.x, self.y, self.sample_weight))
        row_count = batching.count_rows(data)
        train_count = math.floor(row_count * (1.0 - self.validation_split))
        if not 0 < train_count < row_count:
            raise ValueError(
                f"validation_split={self.validation_split} leaves the training or validation set "
                f"empty. Received: {row_count} rows"
            )
        x, y, weights = batching.take_rows(data, slice(train_count))
        validation = tuple(batching.take_rows(data, slice(train_count, None)))
        return dataclasses.replace(
            self, x=x, y=y, sample_weight=weights, validation_data=validation, validation_split=0.0
        )
