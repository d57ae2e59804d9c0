"""The training penalty on the rates of a `FeatureEncoder`'s channels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from mine_ib.layers.encoders import Code
from mine_ib.ops import gaussian, mi_bounds
from mine_ib.penalties.base import Penalty, Reading
from mine_ib.saving.serialization import register_serializable
from mine_ib.utils.tensors import Tensor

PAIR_BUDGET = 100_000
"""Approximate number of sample pairs per step, summed over units, which bounds the step time."""

MAX_QUERY_COUNT = 32
"""Limit on the samples at which the mixture density is evaluated in one step."""

COMPONENTS_PER_QUERY = 4
"""Ratio of mixture components to query samples. More components reduce the downward bias."""

CAPACITY_WEIGHT = 0.25
"""Weight of the Gaussian capacity, which has a gradient even where codes do not overlap."""

CAPACITY_MOMENTUM = 0.9
"""Momentum of the moving average of the capacities, short enough to settle within an epoch."""


@register_serializable
class ChannelRates(Penalty):
    """The sum of the channels' rates, for codes with unit noise.

    The gradient is that of k·log(1 + r / k) for a rate r. A small k favours a few high-rate
    channels over many low-rate ones, and therefore keeps only one of two duplicate columns.

    Args:
        units: The number of latent units of each channel.
        knee: The initial value of k, in nats.

    Attributes:
        capacities: A moving average of each channel's Gaussian capacity, in nats.
    """

    tracks_rate = True

    def __init__(self, units: Sequence[int], knee: float = 2.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = np.array(units)
        self.unit_channels = np.repeat(np.arange(len(units)), units)
        self._initial_knee = knee
        self.knee = self.add_state("knee", value=knee)
        self.capacities = self.add_state("recent", (len(units),))

    def get_config(self) -> dict[str, Any]:
        return {"units": self.units.tolist(), "knee": self._initial_knee, "name": self.name}

    def call(self, code: Code, training: bool = False) -> Reading:
        count = _compute_query_count(len(self.unit_channels))
        # `compute_pairwise_log_density` sums over the units, but each needs a separate mixture.
        squares = gaussian.compute_squared_differences(
            code.z[:count], code.mean[: COMPONENTS_PER_QUERY * count]
        )
        log_ratios = 0.5 * (ops.square(code.noise[:count]) - squares)
        # The mixture includes each query's posterior, so the mean ratio cannot underflow to 0.
        log_mixture = ops.log(ops.mean(ops.exp(log_ratios), axis=0))
        rates = self._sum_by_channel(-ops.mean(log_mixture, axis=0))
        capacities = self._sum_by_channel(0.5 * ops.log1p(ops.var(code.mean, axis=0)))
        detached = ops.stop_gradient(capacities)
        if training:
            average = CAPACITY_MOMENTUM * self.capacities + (1 - CAPACITY_MOMENTUM) * detached
            self.capacities.assign(ops.where(ops.isfinite(average), average, self.capacities.value))
        losses = rates + CAPACITY_WEIGHT * (capacities - rates)
        slopes = 1.0 / (1.0 + detached / self.knee)
        return Reading(ops.sum(rates), ops.sum(mi_bounds.scale_gradient(losses, slopes)))

    def _sum_by_channel(self, values: Tensor) -> Tensor:
        if len(self.unit_channels) == len(self.units):
            return values
        return ops.segment_sum(values, self.unit_channels, len(self.units))


def compute_rate_gradient(
    means: np.ndarray, noise: np.ndarray, unit_channels: np.ndarray, knee: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient of the loss of `ChannelRates` for `means`, and the capacities, in NumPy.

    Args:
        means: The code means of a batch, of shape (samples, units).
        noise: The noise that is added to them.
        unit_channels: The channel index of each unit.
        knee: As for `ChannelRates`.
    """
    count = min(_compute_query_count(len(unit_channels)), len(means))
    # The unit axis is first, since NumPy is slow along a short last axis.
    queries = (means[:count] + noise[:count]).T.copy()
    components = means[: COMPONENTS_PER_QUERY * count].T.copy()
    differences = queries[:, :, None] - components[:, None]
    # The limit avoids subnormal densities, which are slow to multiply.
    densities = np.exp(-0.5 * np.minimum(np.square(differences), 80))
    scale = (1 - CAPACITY_WEIGHT) / count / densities.sum(axis=2, keepdims=True)
    terms = differences * densities * scale
    centered = means - means.mean(axis=0)
    variances = np.mean(np.square(centered), axis=0)
    gradient = centered * (CAPACITY_WEIGHT / len(means) / (1 + variances))
    gradient[:count] += terms.sum(axis=2).T
    gradient[: components.shape[1]] -= terms.sum(axis=1).T
    capacities = np.bincount(unit_channels, 0.5 * np.log1p(variances)).astype("float32")
    return gradient / (1 + capacities[unit_channels] / knee), capacities


def _compute_query_count(unit_count: int) -> int:
    affordable_count = math.sqrt(PAIR_BUDGET / unit_count / COMPONENTS_PER_QUERY)
    return int(min(max(affordable_count, 2), MAX_QUERY_COUNT))
