"""The callback that adjusts the fairness penalty's weight until `max_gap` is met."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.data import batching, input_checks
from mine_ib.data.dependence import SampleGroups
from mine_ib.evaluation.information import compute_posteriors
from mine_ib.fairness.certificate import SIGNIFICANCE
from mine_ib.fairness.splits import FairnessSplits, GroupedData
from mine_ib.fairness.total_variation import estimate_total_variations
from mine_ib.layers.encoders import StochasticEncoder


@dataclasses.dataclass(frozen=True)
class ControllerConfig:
    """The constants of `FairnessWeightController`.

    Attributes:
        update_interval: Training steps between updates. An update costs about as much as these.
        max_samples: The validation samples that an update reads, apart from rare strata.
        min_stratum_size: Strata with fewer samples than this are never subsampled.
        draw_count: Monte Carlo codes for each group.
        gain: The exponent on the ratio of measured to target gap. Higher values oscillate.
        weight_range: The limits of the weight, in units of the task loss.
        safety_factor: The fraction of the sampling margin that the target leaves for the random
            error of the certification samples. A margin is 2.5 standard errors for two groups.
        min_target_fraction: The lowest target, as a fraction of `max_gap` less the margin. The
            measured gap is never 0, so a lower target would collapse the code.
        validation_resolution: The lowest target for a small validation set, as a fraction of its
            own margin: one standard error. Training cannot remove that set's sampling error.
    """

    update_interval: int = 50
    max_samples: int = 24_000
    min_stratum_size: int = 1000
    draw_count: int = 400
    gain: float = 0.35
    weight_range: tuple[float, float] = (1e-2, 1e3)
    safety_factor: float = 0.55
    min_target_fraction: float = 1 / 3
    validation_resolution: float = 0.4


class FairnessWeightController(keras.callbacks.Callback):
    """Scales `weight` so that the validation gap predicts a certificate within `max_gap`."""

    def __init__(
        self,
        encoder: StochasticEncoder,
        weight: keras.Variable,
        max_gap: float,
        splits: FairnessSplits,
        config: ControllerConfig | None = None,
    ) -> None:
        super().__init__()
        assert splits.validation is not None
        self.encoder = encoder
        self.weight = weight
        self.config = config = config or ControllerConfig()
        # Only the sizes of the certification strata are read, never their inputs.
        self.certification_size = splits.certification.row_count
        margins = splits.certification.compute_margins()
        validation = self._subsample(splits.validation, config.max_samples)
        self.monitored = [validation]
        x = splits.training[0]
        is_small = validation.row_count < self.certification_size
        if is_small and input_checks.is_array_data(x) and x is not splits.validation.x:
            # A small validation set can miss a gap that the training samples show.
            relations = SampleGroups(np.arange(batching.count_rows(x)))
            training = GroupedData(x, splits.training_groups, relations)
            self.monitored.append(self._subsample(training, self.certification_size))
        budget = max_gap - margins
        error_scale = math.sqrt(1 + self.certification_size / validation.row_count)
        reserve = config.safety_factor * margins * error_scale
        target = np.maximum(budget - reserve, config.min_target_fraction * budget)
        self.targets = np.array([target] * len(self.monitored))
        if len(self.monitored) > 1:
            resolution = config.validation_resolution * validation.compute_margins()
            self.targets[0] = np.maximum(target, resolution)

    def _subsample(self, data: GroupedData, size: int) -> GroupedData:
        strata = data.sensitive.strata
        is_sampled = np.random.default_rng(0).permutation(len(strata)) < size
        return data.take(is_sampled | (np.bincount(strata)[strata] < self.config.min_stratum_size))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._period = self.model.step_count // self.config.update_interval
        self._last_batch = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if (batch - self._last_batch) * self.model.fused_steps >= self.config.update_interval:
            self._last_batch = batch
            self._update_weight()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._update_weight()
        if logs is not None:
            logs["hide_weight"] = float(ops.convert_to_numpy(self.weight))

    def _update_weight(self) -> None:
        period = self.model.step_count // self.config.update_interval
        if period == self._period:
            return
        self._period = period
        rng = np.random.default_rng(period)
        gaps = np.array([self._predict_certification_gaps(data, rng) for data in self.monitored])
        factor = np.clip(np.max(gaps / self.targets), 0.5, 4.0) ** self.config.gain
        weight = np.clip(ops.convert_to_numpy(self.weight) * factor, *self.config.weight_range)
        self.weight.assign(np.float32(weight))

    def _predict_certification_gaps(
        self, data: GroupedData, rng: np.random.Generator
    ) -> np.ndarray:
        x, sensitive, _ = data
        posterior = compute_posteriors(self.encoder, x, keras.random.SeedGenerator(0), 8000)
        clusters = np.arange(data.row_count)

        def measure_gaps(indices: np.ndarray) -> np.ndarray:
            groups = sensitive._replace(indices=indices)
            return estimate_total_variations(
                posterior, groups, clusters, self.config.draw_count, SIGNIFICANCE, rng
            ).values

        gaps = measure_gaps(sensitive.indices)
        size_ratio = data.row_count / self.certification_size
        if size_ratio >= 1:
            return gaps
        # The squared bias of a sample's gap is proportional to 1 / n. Permuting the groups within
        # each class measures it, and the part that the larger certification set lacks is removed.
        order = np.lexsort((rng.random(len(clusters)), sensitive.classes))
        permuted = sensitive.indices.copy()
        permuted[np.argsort(sensitive.classes, kind="stable")] = sensitive.indices[order]
        squared_bias = (1 - size_ratio) * measure_gaps(permuted) ** 2
        return np.sqrt(np.maximum(gaps**2 - squared_bias, 0))
