"""The task loss, metrics and relevance of sampled codes."""

import functools
import operator
from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.data import batching
from mine_ib.evaluation import loss_critic
from mine_ib.evaluation.loss_critic import OutputRows
from mine_ib.evaluation.reservoir import Reservoir
from mine_ib.layers.likelihood import Likelihood
from mine_ib.ops.statistics import compute_grouped_mean
from mine_ib.utils.keras_internals import (
    get_compiled_loss,
    get_compiled_metrics,
    get_mask,
    list_output_losses,
    unwrap_loss,
)
from mine_ib.utils.tensors import Nest, to_numpy, to_tensors

BATCH_SIZE = 2000
"""The batch size of `compute_sampled_loss`, which amortises the overhead of eager calls."""

MAX_STORED_VALUES = 20_000_000
"""The output values that are stored for the InfoNCE bound, which limits its memory use."""

MIN_STORED_ROWS = 32
"""The rows that are stored regardless of their size."""


class TaskEvaluator:
    """Accumulates the compiled loss and metrics of `model` over batches of sampled codes.

    It stores the outputs of at most `max_rows` random rows, which `compute_fields` needs.
    """

    def __init__(self, model: keras.Model, max_rows: int = 0, seed: int = 0) -> None:
        self.model = model
        self.rng = np.random.default_rng([seed, 1])  # Independent of the rate's generator.
        self.reservoir = Reservoir(max_rows, self.rng, batching.concatenate_padded)
        self.metrics = get_compiled_metrics(model)
        self.total_loss = 0.0
        self.sample_count = 0
        self.target_count = 0
        # These two lists stay empty unless the loss is an exact negative log-likelihood.
        self.sample_losses: list[np.ndarray] = []
        self.classes: list[Any] = []
        model.reset_metrics()

    def add_batch(self, z: Any, y: Nest) -> None:
        output = self.model.decode(z)
        likelihood = Likelihood.from_loss(self.model.loss, output)
        likelihood.check_labels(y)
        labels = to_tensors(y)
        self.total_loss += float(to_numpy(get_compiled_loss(self.model)(labels, output))) * len(z)
        self.sample_count += len(z)
        if self.metrics is not None:
            self.metrics.update_state(labels, output)
        if likelihood.is_exact:
            loss = keras.losses.get(self.model.loss)
            if likelihood.family == "gaussian":
                labels = ops.cast(labels, "float32")
            if likelihood.family == "binary":
                labels = ops.reshape(ops.cast(labels, "float32"), ops.shape(output))
            unreduced = getattr(loss, "call", loss)(labels, ops.cast(output, "float32"))
            self.sample_losses.append(to_numpy(unreduced))
            self.classes.append(likelihood.to_class_indices(y))
        if self.reservoir.size:
            self._store_outputs(y, output)

    def _store_outputs(self, y: Nest, output: Nest) -> None:
        paths = [path for path, _ in list_output_losses(self.model)]
        self.target_count = len(keras.tree.flatten(y))
        if self.target_count == len(keras.tree.flatten(output)) and not isinstance(y, dict):
            y = keras.tree.pack_sequence_as(output, keras.tree.flatten(y))
        elif isinstance(y, list | tuple) and len(y) == len(paths):  # Some outputs have no loss.
            y = {path[0]: targets for path, targets in zip(paths, y, strict=True)}
        data = []
        for path in paths:
            targets, outputs = (functools.reduce(operator.getitem, path, n) for n in (y, output))
            first = keras.tree.flatten(outputs)[0]
            mask = get_mask(first)
            mask = np.ones(first.shape[:-1] or first.shape) if mask is None else to_numpy(mask)
            outputs = to_numpy(keras.tree.map_structure(lambda t: ops.cast(t, "float32"), outputs))
            data.append(OutputRows(targets, outputs, mask.astype(bool)))
        max_size = max(MAX_STORED_VALUES // loss_critic.count_row_values(data), MIN_STORED_ROWS)
        self.reservoir.size = min(self.reservoir.size, max_size)
        self.reservoir.add_batch(data)

    def compute_fields(self, label_entropy: float | None, groups: np.ndarray) -> dict[str, Any]:
        """The label-dependent fields of `Information`, with errors clustered by `groups`."""
        metrics = {} if self.metrics is None else to_numpy(self.metrics.result())
        fields: dict[str, Any] = {
            "task_loss": self.total_loss / self.sample_count,
            "metrics": {name: value.tolist() for name, value in metrics.items()},
        }
        try:
            return fields | self._bound_relevance(label_entropy, groups)
        except loss_critic.UnscorableLossError as error:
            return fields | {"relevance_note": f"no bound, since {error}"}

    def _bound_relevance(self, label_entropy: float | None, groups: np.ndarray) -> dict[str, Any]:
        """H(Y) minus the negative log-likelihood if both are known, and otherwise InfoNCE.

        A sum of the entropies of several labels is an upper bound on H(Y), and cannot replace it.
        """
        if self.sample_losses and all(losses.ndim == 1 for losses in self.sample_losses):
            sample_losses = np.concatenate(self.sample_losses).astype(float)
            if label_entropy is not None:
                return _subtract_losses(label_entropy, sample_losses, groups)
            if all(batch is not None for batch in self.classes):
                self_information = compute_self_information(np.concatenate(self.classes))
                return _subtract_losses(self_information, sample_losses, groups)
        losses = [loss for _, loss in list_output_losses(self.model)]
        indices, data = self.reservoir.select_rows()
        if len(np.unique(groups[indices])) < 2:
            raise loss_critic.UnscorableLossError("the rows that fit in memory are of one group")
        note = ""
        if label_entropy is not None:
            joint_losses = self._compute_joint_losses(data)
            if joint_losses is not None:
                return _subtract_losses(label_entropy, joint_losses, groups[indices])
            note = "`label_entropy` is unused, since the loss is not a likelihood of all of y"
        fields = loss_critic.compute_loss_critic_fields(losses, data, groups[indices], self.rng)
        return fields | {"relevance_note": note}

    def _compute_joint_losses(self, data: list[OutputRows]) -> np.ndarray | None:
        """-log p(y|z) of each row's outputs and positions together, or None if it is unknown."""
        output_losses = list_output_losses(self.model)
        if not len({path for path, _ in output_losses}) == len(data) == self.target_count:
            return None
        total = np.zeros(len(data[0].mask))
        for (_, loss), rows in zip(output_losses, data, strict=True):
            likelihood = Likelihood.from_loss(unwrap_loss(loss), rows.outputs)
            if not (rows.mask.all() and likelihood.is_normalized_for(rows.targets)):
                return None
            # Binary cross-entropy is a mean over the last axis.
            term_count = likelihood.output_dim if likelihood.family == "binary" else 1
            total += term_count * loss_critic.compute_row_losses(loss, rows)
        return total


def _subtract_losses(
    self_information: Any, losses: np.ndarray, groups: np.ndarray
) -> dict[str, Any]:
    relevance = compute_grouped_mean(self_information - losses, groups)
    return {
        "relevance": relevance.value,
        "relevance_stderr": relevance.stderr,
        "label_entropy": float(np.mean(self_information)),
    }


def compute_self_information(classes: np.ndarray) -> np.ndarray:
    """-log p(y) for each class index, under the empirical class distribution."""
    return -np.log(np.bincount(classes)[classes] / len(classes))


def compute_sampled_loss(model: keras.Model, x: Any, y: Nest, seed: int) -> tuple[float, float]:
    """The task loss of one code per sample, and its standard error (0 unless a likelihood)."""
    evaluator = TaskEvaluator(model)
    seed_generator = keras.random.SeedGenerator(seed)
    for inputs, labels in batching.iterate_batches(x, y, BATCH_SIZE):
        evaluator.add_batch(model.encoder.draw_from_arrays(inputs, seed_generator).z, labels)
    losses = np.concatenate(evaluator.sample_losses or [np.zeros(1)], axis=None)
    return evaluator.total_loss / evaluator.sample_count, float(losses.std() / np.sqrt(len(losses)))
