"""The callback that corrects the bias of the rate estimate for the `TargetRateController`."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from mine_ib.bottleneck.beta_state import to_float
from mine_ib.bottleneck.layer import Bottleneck
from mine_ib.data import batching, input_checks
from mine_ib.evaluation.information import TooFewRowsError, evaluate_information
from mine_ib.utils.tensors import Nest


@dataclasses.dataclass(eq=False, repr=False)
class TargetCalibration(keras.callbacks.Callback):
    """Sets `rate_bias` from rate bounds on training samples, and warns if the target is missed.

    The critic's estimate is about 0.3 nats too high at a rate of 5. `fit` adds this callback.

    Attributes:
        bottleneck: The layer that has a `target_rate`.
        x: The training inputs. A generator cannot be read twice, so it gets no calibration.
        make_view: Maps a batch of `x` to the inputs of the encoder.
        sample_count: The number of samples for the bounds. The lower bound is at most its log.
        batch_size: The number of array rows that are encoded at once.
        update_interval: The minimum number of steps between updates, which limits their cost.
        max_bound_gap: Bounds that are closer than this many nats determine the true rate.
        tolerance: The absolute and relative error of the final rate that raises no warning.
    """

    bottleneck: Bottleneck
    x: Any
    make_view: Callable[[Nest], Nest] = lambda inputs: inputs
    sample_count: int = 8000
    batch_size: int = 1000
    update_interval: int = 300
    max_bound_gap: float = 0.6
    tolerance: float = 0.1

    def __post_init__(self) -> None:
        super().__init__()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._period = self._get_period()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        bounds = None if self._get_period() == self._period else self._compute_bounds()
        if bounds is None:
            return
        lower, upper = bounds
        estimate = self.bottleneck.rate
        rate = (lower + upper) / 2 if upper - lower < self.max_bound_gap else min(estimate, upper)
        bias = self.bottleneck.price.rate_bias
        bias.assign(0.5 * (to_float(bias) + estimate - rate))  # The mean of the old and new bias.

    def on_train_end(self, logs: Any = None) -> None:
        target = self.bottleneck.target_rate
        if target is None:
            return
        rate = self.bottleneck.rate - to_float(self.bottleneck.price.rate_bias)
        # On few samples the critic's estimate is unreliable, so the bounds take precedence.
        bounds = self._compute_bounds()
        if bounds is not None:
            is_tight = bounds[1] - bounds[0] < self.max_bound_gap
            candidates = bounds if is_tight else [np.clip(rate, *bounds)]
            rate = max(candidates, key=lambda candidate: abs(candidate - target))
        if abs(rate - target) > self.tolerance * max(1, target):
            warnings.warn(
                f"The rate is about {rate:.2f} nats, not the target of {target:g}. "
                "β needs about 1,500 steps to converge: train for longer, or on more samples.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _compute_bounds(self) -> tuple[float, float] | None:
        if isinstance(self.x, Iterator):
            return None
        try:
            result = evaluate_information(
                self.bottleneck.encoder, self._iterate_inputs(), seed=self._get_period()
            )
        except TooFewRowsError:
            return None
        return result.rate_lower, result.rate_upper or 0.0

    def _iterate_inputs(self) -> Iterator[tuple[Any]]:
        """Yield about `sample_count` inputs: random rows of arrays, or a dataset's first ones."""
        batches = batching.iterate_dataset(self.x)
        if input_checks.is_array_data(self.x):
            x = batching.to_arrays(self.x)
            indices = np.random.default_rng(0).permutation(batching.count_rows(x))
            sample = batching.take_rows(x, indices[: self.sample_count])
            batches = batching.iterate_batches(sample, None, self.batch_size)
        row_count = 0
        for inputs, _ in batches:
            yield (self.make_view(inputs),)
            row_count += batching.count_rows(inputs)
            if row_count >= self.sample_count:
                return

    def _get_period(self) -> int:
        return self.model.step_count // self.update_interval
