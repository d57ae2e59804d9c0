"""The information bottleneck without labels, whose relevance is the other view of a sample."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.callbacks import History
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.bottleneck.annealing import AnnealedBottleneck, count_annealing_steps
from mine_ib.bottleneck.layer import RateLoss
from mine_ib.data import batching, input_checks
from mine_ib.evaluation.contrastive import compute_contrastive_fields
from mine_ib.evaluation.information import evaluate_information
from mine_ib.evaluation.result import Information
from mine_ib.layers.critics import CosineCritic, SeparableCritic
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.models.bottleneck_model import INFERENCE_BATCH_SIZE, BottleneckModel
from mine_ib.models.target_calibration import TargetCalibration
from mine_ib.penalties.base import Penalty
from mine_ib.saving.serialization import register_serializable
from mine_ib.training import steps
from mine_ib.training.callback_utils import flatten_callbacks
from mine_ib.training.fit_options import FitOptions
from mine_ib.training.optimizers import Optimizer
from mine_ib.utils.checks import check_layer
from mine_ib.utils.tensors import (
    Nest,
    Tensor,
    get_batch_size,
    make_symbolic_inputs,
    to_numpy,
    to_tensors,
)

MIN_RELEVANCE = 0.01
"""A code whose relevance is below this many nats is reported as collapsed."""

COLLAPSE_MESSAGE = (
    "The code has collapsed: it carries {relevance:.3f} nats about the other view. Train for "
    "longer, lower `beta` or raise `target_rate`, and check that the views share information."
)


class _StepInput(NamedTuple):
    """The input of `call` in a step of `fit` or `evaluate`. `second` may be None."""

    first: Nest
    second: Nest
    has_non_finite: Tensor


class _StepOutput(NamedTuple):
    """For each pair, the cross-entropy of finding its other view within the batch."""

    losses: Tensor
    rate_loss: RateLoss


@register_serializable
class MultiViewBottleneck(BottleneckModel):
    """Trains a code Z of one view X on -I(Z; other view) + β·I(X;Z), without labels.

    The relevance is the InfoNCE bound, whose negatives are the other samples of a batch. `fit` and
    `evaluate` log `loss`, `task_loss`, `relevance`, `mi` and `beta`. `predict` returns the code
    without noise. A model's first `fit` raises β from almost zero over 70% of its steps.

    Args:
        encoder: A stochastic encoder with a density, such as a `GaussianEncoder`.
        augmentation: A layer or model that returns a random view of its input in training mode.
            `fit(x)` applies it twice to each sample. Without it, call `fit(first, second)`.
        second_encoder: For paired views of different kinds, a layer, model or encoder that maps
            the second view to features. It has no noise and no rate. By default `encoder` reads
            both views.
        beta: The weight of the rate: a number below 1, or a Keras schedule. Defaults to 0.01.
        target_rate: The rate to maintain in nats, in place of `beta`. Near the logarithm of the
            number of classes, the codes form clusters.
        penalty: "mine", "vib", "leave_one_out", "club", or a `Penalty`.
        relevance_critic: The `SeparableCritic` of InfoNCE. By default a `CosineCritic`.

    Example:
        >>> encoder = mine_ib.GaussianEncoder(keras.layers.Dense(16, "relu"), latent_dim=2)
        >>> noise = keras.layers.GaussianNoise(0.1)
        >>> model = mine_ib.MultiViewBottleneck(encoder, augmentation=noise, penalty="vib")
        >>> model.compile(keras.optimizers.Adam(0.02))
        >>> x = np.random.default_rng(0).standard_normal((400, 3))
        >>> history = model.fit(x, batch_size=50, epochs=5, verbose=0)
        >>> model.encode(x).shape, model.information(x).relevance > 0.5
        ((400, 2), True)
    """

    def __init__(
        self,
        encoder: StochasticEncoder,
        augmentation: keras.layers.Layer | None = None,
        second_encoder: keras.layers.Layer | None = None,
        beta: float | Schedule | None = None,
        target_rate: float | None = None,
        penalty: str | Penalty = "mine",
        relevance_critic: SeparableCritic | None = None,
        **kwargs: Any,
    ) -> None:
        if not getattr(encoder, "has_density", False):
            raise ValueError(
                "`encoder` must be a stochastic encoder with a density, such as GaussianEncoder. "
                f"Received: encoder={type(encoder).__name__}"
            )
        if encoder.per_position:
            raise ValueError(
                "A MultiViewBottleneck compares one code for each view. Pool in the backbone. "
                "Received: per_position=True"
            )
        if augmentation is not None and second_encoder is not None:
            raise ValueError(
                "Pass `augmentation` to make two views of each sample, or `second_encoder` for "
                "paired views of different kinds, not both."
            )
        if relevance_critic is not None and not isinstance(relevance_critic, SeparableCritic):
            raise TypeError(
                "`relevance_critic` must be a SeparableCritic or a CosineCritic. "
                f"Received: relevance_critic={relevance_critic!r}"
            )
        bottleneck = AnnealedBottleneck(encoder, beta, penalty, target_rate=target_rate)
        if bottleneck.penalty.needs_labels:
            raise ValueError(f"A MultiViewBottleneck has no labels. Received: penalty={penalty!r}")
        super().__init__(bottleneck, **kwargs)
        self.relevance_tracker = keras.metrics.Mean("relevance")
        self.augmentation = augmentation and check_layer("augmentation", augmentation)
        self.second_encoder = second_encoder and check_layer("second_encoder", second_encoder)
        if isinstance(second_encoder, StochasticEncoder) and second_encoder is not encoder:
            for head in second_encoder.heads:  # Only the mean is read, so σ has no gradient.
                head.trainable &= head is second_encoder.mean_head
        self.relevance_critic = relevance_critic or CosineCritic((128,), scale=5.0)
        self._second_shape: Nest = None

    def get_config(self) -> dict[str, Any]:
        names = ("encoder", "augmentation", "second_encoder", "penalty", "relevance_critic")
        arguments = {name: getattr(self, name) for name in names}
        arguments |= self.bottleneck.price.get_arguments()
        config = keras.Model.get_config(self) | keras.saving.serialize_keras_object(arguments)
        return config | {"dtype": self.dtype_policy.name}

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        return config and {**config, "second_shape": self._second_shape}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._set_second_shape(config["second_shape"])
        super().build_from_config(config)

    def _set_second_shape(self, shape: Nest) -> None:
        object.__setattr__(self, "_second_shape", shape)  # Keras would wrap a list or a dict.

    def build(self, input_shape: Nest) -> None:
        view = make_symbolic_inputs(input_shape)
        if self.augmentation is not None:
            view = self.augmentation(view, training=True)
        features = z = self.bottleneck(view)
        if self.second_encoder is not None:
            if self._second_shape is None:
                raise ValueError("Call `fit` first: it builds `second_encoder` from its data.")
            features = self._encode_second(make_symbolic_inputs(self._second_shape), False)
        self.relevance_critic([z, features])

    def build_for_data(self, x: Nest, y: Nest = None) -> None:
        if hasattr(x, "element_spec"):
            y = keras.utils.unpack_x_y_sample_weight(x.element_spec)[1]
        if y is not None and not self.built:
            self._set_second_shape(keras.tree.map_structure(lambda a: (None, *a.shape[1:]), y))
        super().build_for_data(x)

    def list_networks(self) -> list[keras.layers.Layer]:
        return list(filter(None, (self.encoder, self.second_encoder, self.relevance_critic)))

    def call(self, x: Nest, training: bool = False) -> Nest:
        if not isinstance(x, _StepInput):
            return self.bottleneck(x, training=training)
        first, second = self._make_views(x.first, x.second)
        if self.second_encoder is not None:
            rate_loss = self.bottleneck(first, training=training, return_loss=True)
            features = self._encode_second(second, training)
            losses = _compute_cross_entropy(
                *self.relevance_critic.embed(rate_loss.code.z, features)
            )
            return _StepOutput(losses, rate_loss)
        # One pass encodes both views, and each view's code is scored against the other's mean.
        both = keras.tree.map_structure(lambda *views: ops.concatenate(views), first, second)
        rate_loss = self.bottleneck(both, training=training, return_loss=True)
        embeddings = self.relevance_critic.embed(rate_loss.code.z, rate_loss.code.mean)
        queries, keys = (ops.split(matrix, 2) for matrix in embeddings)
        losses = _compute_cross_entropy(queries[0], keys[1])
        return _StepOutput((losses + _compute_cross_entropy(queries[1], keys[0])) / 2, rate_loss)

    def _make_views(self, first: Nest, second: Nest) -> tuple[Nest, Nest]:
        if self.augmentation is None:
            return first, second
        # Two calls, since a layer such as RandomCrop transforms a whole batch in one way.
        second = first if second is None else second
        return self.augmentation(first, training=True), self.augmentation(second, training=True)

    def _encode_second(self, second: Nest, training: bool) -> Tensor:
        encoder = self.second_encoder or self.encoder
        if not isinstance(encoder, StochasticEncoder):
            return encoder(second, training=training)
        if not encoder.built:
            encoder(second)
        return encoder.mean_head(encoder.features(second, training))

    def compile(
        self,
        optimizer: str | Optimizer = "adam",
        *,
        critic_optimizer: str | Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        """As `InformationBottleneck.compile`, without a loss or metrics."""
        for name in ("loss", "metrics", "weighted_metrics"):
            if kwargs.get(name):
                raise ValueError(f"The loss is InfoNCE, so `compile` takes no `{name}`.")
        self._compile_with_critic(optimizer, critic_optimizer, **kwargs)

    def fit(self, *args: Any, warm_up: bool = True, **kwargs: Any) -> History:
        """As `keras.Model.fit`, with the second view, if the data are paired, in place of `y`.

        Args:
            warm_up: False applies the full β from a new model's first step.

        Returns:
            The `History`. It warns if the code has collapsed.
        """
        options = FitOptions.from_arguments(*args, **kwargs)
        if options.class_weight:
            raise ValueError("A MultiViewBottleneck has no labels, so it takes no `class_weight`.")
        validation = options.validation_data
        if input_checks.is_array_data(validation) and not isinstance(validation, tuple | list):
            validation = (validation,)
        second = batching.to_keras_input(options.y)
        options = dataclasses.replace(options, y=second, validation_data=validation)
        history = self._fit_bottleneck(options, warm_up)
        for relevance in history.history.get("relevance", [])[-1:]:
            if relevance < MIN_RELEVANCE:
                message = COLLAPSE_MESSAGE.format(relevance=max(relevance, 0.0))
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return history

    def _count_warm_up_steps(self, options: FitOptions) -> int:
        callbacks = flatten_callbacks(options.callbacks)
        return count_annealing_steps(options.remaining_epochs, options.epoch_steps, callbacks)

    def _make_target_calibration(self, x: Any) -> TargetCalibration:
        return TargetCalibration(self.bottleneck, x, self._augment_arrays)

    def _augment_arrays(self, x: Nest) -> Nest:
        if self.augmentation is None:
            return x
        return to_numpy(self.augmentation(to_tensors(x), training=True))

    def _check_data(self, x: Nest, y: Nest, sample_weight: Nest) -> None:
        if input_checks.is_array_data(x):
            self._check_views(x, y)
            counts = [batching.count_rows(view) for view in (x, y) if view is not None]
            if len(set(counts)) > 1:
                raise ValueError(
                    f"The two views must have the same number of samples. Received: {counts}"
                )
            self.build_for_data(x, y)
        super()._check_data(x, y, sample_weight)

    def _check_views(self, first: Nest, second: Nest) -> None:
        if second is None and self.augmentation is None:
            raise ValueError(
                "A MultiViewBottleneck needs two views: pass the second as `y`, or construct the "
                "model with `augmentation`."
            )
        if second is None or self.second_encoder is not None:
            return
        shapes = [[tuple(a.shape[1:]) for a in keras.tree.flatten(v)] for v in (first, second)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                "One encoder reads both views, so their samples need the same shape. Pad them, or "
                f"pass `second_encoder`. `y` is the second view, not labels. Received: {shapes}"
            )

    def _pack_batch(self, data: Nest, has_non_finite: Tensor) -> tuple[_StepInput, Nest, Nest]:
        first, second, weights = keras.utils.unpack_x_y_sample_weight(data)
        self._check_views(first, second)
        if not self.built:
            self.build_for_data(first, second)
        return _StepInput(first, second, has_non_finite), None, weights

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        losses, rate_loss = y_pred
        if sample_weight is not None:
            losses = losses * ops.cast(ops.reshape(sample_weight, (-1,)), "float32")
        task_loss = ops.mean(losses)
        logs = {
            self.task_loss_tracker: task_loss,
            self.relevance_tracker: ops.log(get_batch_size(losses)) - ops.mean(y_pred.losses),
            self.bottleneck.rate_tracker: rate_loss.rate,
            self.beta_tracker: rate_loss.beta,
        }
        total = (task_loss + rate_loss.loss + self._sum_layer_losses()) / self._count_replicas()
        batch_size = ops.shape(losses)[0]
        is_valid = self._log_batch(logs, batch_size, training, not_finite=x.has_non_finite)
        return steps.mask_loss(total, is_valid)

    def encode(
        self,
        x: Any,
        *,
        sample: bool = True,
        batch_size: int = INFERENCE_BATCH_SIZE,
        seed: int | None = None,
    ) -> np.ndarray:
        """As `InformationBottleneck.encode`. The inputs are not augmented."""
        return self.encoder.encode(x, sample=sample, batch_size=batch_size, seed=seed)

    def information(
        self,
        x: Any,
        y: Nest = None,
        *,
        groups: Any = None,
        max_rows: int = 10_000,
        batch_size: int = INFERENCE_BATCH_SIZE,
        seed: int = 0,
    ) -> Information:
        """Bound the rate of the first view's code, and its relevance to the second view.

        With `augmentation`, both views are random, as in training. `mine_ib.rate_bounds` bounds
        the rate of `model.encoder` on inputs that are not augmented.

        Args:
            x: Held-out inputs: arrays, or a finite, batched dataset of inputs or of pairs.
            y: The second view, for paired arrays.
            groups: As in `InformationBottleneck.information`, as are the remaining arguments.
            max_rows: The largest sample on which the rate is bounded.
            batch_size: The number of array rows per batch.
            seed: The seed of the sampled codes. The augmentation has its own seed.

        Returns:
            An `Information`. Its relevance is an InfoNCE bound, and so at most 7.6 nats.
        """
        x, y = map(batching.to_keras_input, (x, y))
        self._check_data(x, y, None)
        seed_generator = keras.random.SeedGenerator(seed)
        summary = batching.StreamSummary()
        embeddings = []

        def iterate_first_views() -> Iterator[tuple[Nest]]:
            for first, second in batching.iterate_batches(x, y, batch_size):
                self._check_views(first, second)
                view = self._augment_arrays(first)
                second = self._augment_arrays(first if second is None else second)
                z = self.encoder.draw_from_arrays(view, seed_generator).z
                features = self._encode_second(to_tensors(second), training=False)
                embeddings.append(to_numpy(self.relevance_critic.embed(z, features)))
                summary.add_batch(first)
                yield (view,)

        result = evaluate_information(
            self.encoder,
            iterate_first_views(),
            groups=groups,
            max_rows=max_rows,
            seed=seed,
            source_summary=summary,
        )
        queries, keys = map(np.concatenate, zip(*embeddings, strict=True))
        group_ids = summary.find_groups(groups)[0].ids
        fields = compute_contrastive_fields(queries, keys, group_ids, np.random.default_rng(seed))
        notes = list(result.notes)
        if self.augmentation is not None:
            notes.append("X is an augmented view. `rate_bounds` covers unchanged inputs.")
        if fields["relevance"] < MIN_RELEVANCE:
            notes.append(COLLAPSE_MESSAGE.format(relevance=max(fields["relevance"], 0.0)))
        return dataclasses.replace(result, notes=tuple(notes), **fields)

    def compute_sampled_loss(self, x: Any, y: Nest, seed: int) -> tuple[float, float]:
        result = self.information(x, y, seed=seed)
        return result.task_loss or math.nan, result.relevance_stderr or 0.0


def _compute_cross_entropy(queries: Tensor, keys: Tensor) -> Tensor:
    """For each query, -log of the softmax probability of the key with the same index."""
    scores = ops.matmul(queries, ops.transpose(keys))
    return ops.logsumexp(scores, axis=1) - ops.sum(queries * keys, axis=1)
