"""Independent fits of models with one config, which share a compiled step."""

import logging
import os
from collections.abc import Sequence

import keras

from mine_ib.models.bottleneck_model import BottleneckModel
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.models.multi_view import MultiViewBottleneck
from mine_ib.models.target_calibration import TargetCalibration
from mine_ib.ops import backend
from mine_ib.training import steps
from mine_ib.training.fit_options import FitOptions
from mine_ib.training.vectorized import Logs, VectorizedTrainer

MAX_GROUP_SIZE = 32
"""A group is stored when it finishes, so this also limits the work that an interruption loses."""

_logger = logging.getLogger(__name__)


def select_group_size(is_on_worker: bool) -> int:
    """Return the number of points that train at the same time on this process's device."""
    if backend.has_accelerator():
        return MAX_GROUP_SIZE
    return 1 if is_on_worker else min(os.process_cpu_count() or 1, MAX_GROUP_SIZE)


class GroupTrainer:
    """Trains models like `template`, each exactly as its own `fit(**options)` would.

    Args:
        template: A built model, whose step is compiled. Its variables are overwritten.
        options: The data, the batch size and the number of epochs.
    """

    def __init__(self, template: BottleneckModel, options: FitOptions) -> None:
        self.template = template
        self.options = options
        self._vectorized: VectorizedTrainer | None = None
        self._max_size = MAX_GROUP_SIZE
        # A subclass can override `fit`, and a fairness constraint needs its own splits.
        self._can_vectorize = (
            type(template) in (InformationBottleneck, MultiViewBottleneck)
            and not getattr(template, "hiding", None)
            and options.has_arrays
            and template.uses_xla_on_one_device(options)
        )

    def train_together(self, models: Sequence[BottleneckModel]) -> list[Logs | None]:
        """Train `models` at the same time, in smaller groups if the memory requires it.

        Returns:
            The logs of each model, or None for one whose state is now undefined. Pass a new copy of
            that one to `train_alone`, which reports any error in the model or the data.
        """
        results: list[Logs | None] = []
        while self._can_vectorize and (group := models[len(results) :][: self._max_size]):
            try:
                results += self._train_vectorized(group)
            except Exception as error:
                # The first segment is as large as any other, so no model has been trained.
                if backend.is_out_of_memory(error) and len(group) > 1 and not group[0].step_count:
                    self._max_size = len(group) // 2
                else:
                    _logger.info("The points train one at a time, with `fit`.", exc_info=True)
                    self._can_vectorize = False
                    self._vectorized = None
        return results + [None] * (len(models) - len(results))

    def train_alone(self, model: BottleneckModel) -> Logs:
        """Train `model` with the `fit` of the template, and return its logs."""
        self._check_separate_layers(model)
        _copy_state(model, self.template)
        logs = self.template.fit(**vars(self.options)).history
        _copy_state(self.template, model)
        return logs

    def _train_vectorized(self, models: Sequence[BottleneckModel]) -> list[Logs | None]:
        if self._vectorized is None:
            self._vectorized = VectorizedTrainer(
                self.template, self.template.prepare_training(self.options)[0]
            )
        calibrations = []
        for model in models:
            self._check_separate_layers(model)
            if calibration := model.prepare_training(self.options)[1]:
                calibration.set_model(model)
                calibrations.append(calibration)
        callbacks = keras.callbacks.CallbackList(calibrations)
        callbacks.on_train_begin()
        results: list[Logs | None] = [{} for _ in models]
        for epochs in self._split_epochs(bool(calibrations)):
            callbacks.on_epoch_begin(0)
            segment_logs = self._vectorized.train_models(models, epochs)
            callbacks.on_epoch_end(0)
            results = [
                None if old is None or new is None else {n: old.get(n, []) + new[n] for n in new}
                for old, new in zip(results, segment_logs, strict=True)
            ]
        for model in models:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end()
        return results

    def _split_epochs(self, has_target_rate: bool) -> list[int]:
        """Return the epochs between two updates of `TargetCalibration`, which reads the models."""
        if not has_target_rate:
            return [self.options.epochs]
        periods = [
            epoch * self.options.epoch_steps // TargetCalibration.update_interval
            for epoch in range(self.options.epochs)
        ]
        return [periods.count(period) for period in dict.fromkeys(periods)]

    def _check_separate_layers(self, model: BottleneckModel) -> None:
        if {*map(id, self.template.trainable_weights)} & {*map(id, model.trainable_weights)}:
            raise ValueError(
                "`build` must create new layers on each call, or freeze the shared ones."
            )


def _copy_state(source: BottleneckModel, target: BottleneckModel) -> None:
    """Copy the variables of the model and its optimizer."""
    sources, targets = map(steps.list_persistent_variables, (source, target))
    for source_variable, variable in zip(sources, targets, strict=True):
        variable.assign(source_variable.numpy())
