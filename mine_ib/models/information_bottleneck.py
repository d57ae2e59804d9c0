"""The information bottleneck as a Keras model."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.callbacks import History
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.bottleneck.layer import Bottleneck, RateLoss
from mine_ib.data import batching, input_checks
from mine_ib.evaluation import relevance
from mine_ib.evaluation.information import evaluate_information
from mine_ib.evaluation.result import Information
from mine_ib.fairness.certificate import Leakage, compute_certificate, leakage
from mine_ib.fairness.constraint import FairnessConstraint
from mine_ib.fairness.groups import encode_groups
from mine_ib.fairness.record import CertificateRecord
from mine_ib.fairness.release import release_codes
from mine_ib.fairness.splits import FairnessSplits, split_fit_options, unpack_labels
from mine_ib.layers import positions
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.layers.likelihood import Likelihood
from mine_ib.layers.target_scale import TargetScale, find_linear_head
from mine_ib.models import export, loss_normalization
from mine_ib.models.bottleneck_model import INFERENCE_BATCH_SIZE, BottleneckModel
from mine_ib.ops import mi_bounds, sampling
from mine_ib.penalties.base import Penalty
from mine_ib.saving.serialization import register_serializable
from mine_ib.training import steps
from mine_ib.training.data_adapter import DEFAULT_BATCH_SIZE
from mine_ib.training.fit_options import FitOptions
from mine_ib.training.optimizers import Optimizer
from mine_ib.utils.checks import check_layer
from mine_ib.utils.keras_internals import get_compiled_metrics, get_mask, is_symbolic_call
from mine_ib.utils.tensors import Nest, Tensor, make_symbolic_inputs, to_tensors

FAIRNESS_ARGUMENTS = ("sensitive_features", "groups", "certify_on", "steer_on")


class _StepInput(NamedTuple):
    """The input of `call` in a step of `fit` or `evaluate`."""

    x: Nest
    labels: Tensor
    has_non_finite: Tensor
    groups: Tensor = None


class _StepOutput(NamedTuple):
    """The output of `call` for a `_StepInput`. `leakage` is the estimate of I(Z;S)."""

    output: Nest
    rate_loss: RateLoss
    leakage: Tensor = None


@register_serializable
class InformationBottleneck(BottleneckModel):
    """Trains a stochastic encoder and a decoder on task loss + β·I(X;Z), in nats.

    `fit` and `evaluate` use sampled codes, and log `loss`, `task_loss`, `mi` and `beta`.
    `predict` uses the code without noise. `encode` returns sampled codes, and `information` bounds
    their rate and relevance. With a per-position encoder, `mi_sum_bound` replaces `mi`: the sum of
    the positions' rates, which `compute_rate_map` shows.

    A model's first `fit` warms up a constant β over up to three quarters of its steps, and logs
    the effective β.

    Args:
        encoder: A `GaussianEncoder`, `AdditiveNoiseEncoder` or `PropagatedNoiseEncoder`.
        decoder: Any layer or model that maps a code to the output.
        beta: The weight of the rate: a number, or a Keras schedule over training steps. The
            default is 0.01 relative to the loss summed over a sample's outputs. For a loss such as
            "mse" it is relative to standardized targets.
        penalty: "mine", "vib", "ceb", "leave_one_out", "club", or a `Penalty`.
        critic: For "mine": "anchored" (the default), "concat", "paper", "separable", an
            `AnchoredCritic`, or a layer that maps `[x, z]` to one score per sample.
        target_rate: The rate to maintain in nats, in place of `beta`.
        power: The penalty is β·rate^power.
        max_gap: The maximum certified total variation between the codes of any two groups of
            `sensitive_features` in `fit`. All outputs then come from sampled codes.
        hide_weight: A constant weight of I(Z;S), in place of `max_gap`.
        given_label: Penalize I(Z;S|Y), which hides the attribute within each class.

    Example:
        >>> encoder = mine_ib.GaussianEncoder(keras.layers.Dense(16, "relu"), latent_dim=2)
        >>> model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(1), penalty="vib")
        >>> model.compile("adam", "mse")
        >>> x, y, _ = mine_ib.synthetic.gaussian(200)
        >>> history = model.fit(x, y, batch_size=50, verbose=0)
        >>> model.encode(x).shape, model.information(x, y).rows
        ((200, 2), 200)
    """

    def __init__(
        self,
        encoder: StochasticEncoder,
        decoder: keras.layers.Layer,
        beta: float | Schedule | None = None,
        penalty: str | Penalty = "mine",
        critic: str | keras.layers.Layer | None = None,
        target_rate: float | None = None,
        power: float = 1.0,
        max_gap: float | None = None,
        hide_weight: float | None = None,
        given_label: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(Bottleneck(encoder, beta, penalty, critic, target_rate, power), **kwargs)
        self.decoder = check_layer("decoder", decoder)
        self.target_scale: TargetScale | None = None
        self.hiding: FairnessConstraint | None = None
        if max_gap is not None or hide_weight is not None:
            self.hiding = FairnessConstraint(self.encoder, max_gap, hide_weight, given_label)
            self.leak_tracker = keras.metrics.Mean("leak")
        elif given_label:
            raise ValueError("`given_label` requires `max_gap` or `hide_weight`.")

    @property
    def certificate(self) -> Leakage | None:
        """The certificate of the encoder's current weights, or None. It is saved with the model."""
        return self.hiding and self.hiding.certificate

    def get_config(self) -> dict[str, Any]:
        config = keras.Model.get_config(self)
        config["decoder"] = keras.saving.serialize_keras_object(self.decoder)
        if self.hiding:
            config |= {**self.hiding.get_arguments(), "hiding_record": self.hiding.record.to_json()}
        return {**self.bottleneck.get_config(), "dtype": self.dtype_policy.name, **config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        model = super().from_config({k: v for k, v in config.items() if k != "hiding_record"})
        if model.hiding:
            model.hiding.record = CertificateRecord.from_json(config["hiding_record"])
        return model

    def build(self, input_shape: Nest) -> None:
        x = make_symbolic_inputs(input_shape)
        output = self.decoder(self.encoder(x))
        self.penalty.configure_task(keras.tree.flatten(output)[0].shape[-1], None)
        self.bottleneck(x)
        has_linear_head = not keras.tree.is_nested(output) and find_linear_head(self.decoder)
        if has_linear_head and self.target_scale is None:
            self.target_scale = TargetScale()
            self.target_scale.build(output.shape)
        self.output_shapes = keras.tree.map_structure(lambda t: tuple(t.shape), output)

    def call(self, x: Nest, training: bool = False) -> Nest:
        if not isinstance(x, _StepInput):
            if self.hiding and not training and not is_symbolic_call():
                return self.decode(release_codes(self.encoder, x, self.hiding.authorize_release()))
            return self.decode(self.bottleneck(x, training=training), training)
        rate_loss = self.bottleneck(x.x, training=training, labels=x.labels, return_loss=True)
        attribute_mi = None
        if self.hiding and x.groups is not None:
            code = rate_loss.code._replace(y=x.labels if self.hiding.given_label else None)
            attribute_mi = self.hiding.penalty(code, x.groups, training=training)
        return _StepOutput(self.decode(rate_loss.code.z, training), rate_loss, attribute_mi)

    def fit(self, *args: Any, warm_up: bool = True, **kwargs: Any) -> History:
        """As `keras.Model.fit`, with these additional keyword arguments.

        Args:
            warm_up: False applies the full β from a new model's first step.
            sensitive_features: With `max_gap` or `hide_weight`, each sample's group. Several
                columns are crossed, and a continuous one is binned. A dataset yields them in place
                of y, as `{"labels": y, "sensitive_features": s}`, numbered from 0.
            certify_on: Samples used only for the certificate, as `(x, sensitive_features)` or
                `(x, y, sensitive_features)`. By default they are split from the training data.
            steer_on: Validation samples on which the fairness weight is tuned for `max_gap`. By
                default they are also split from the training data.
            groups: IDs of dependent samples, which stay in the same split.

        Returns:
            The `History`. A model with a sensitive attribute also sets `certificate`.
        """
        fairness_arguments = {k: kwargs.pop(k) for k in FAIRNESS_ARGUMENTS if k in kwargs}
        options = FitOptions.from_arguments(*args, **kwargs)
        fairness = self.hiding
        if fairness is None:
            if fairness_arguments:
                name = next(iter(fairness_arguments))
                raise ValueError(f"`{name}` needs a model with `max_gap` or `hide_weight`.")
            return self._fit_bottleneck(options, warm_up)
        arguments = vars(options) | fairness_arguments
        schema = fairness.record.schema
        splits = split_fit_options(arguments, fairness.max_gap, fairness.given_label, schema)
        return self.fit_with_splits(splits, warm_up=warm_up, **arguments)

    def fit_with_splits(
        self, splits: FairnessSplits, warm_up: bool = True, **arguments: Any
    ) -> History:
        """`fit` for a model with a sensitive attribute, on samples that are already split."""
        assert self.hiding is not None
        callbacks = self.hiding.begin_fit(splits)
        history = self._fit_bottleneck(FitOptions(**arguments), warm_up, callbacks)
        self.hiding.end_fit(splits)
        return history

    def predict(
        self,
        x: Nest,
        *args: Any,
        sample: bool | None = None,
        seed: int | None = None,
        accept_gap: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """As `keras.Model.predict`, with the `sample`, `seed` and `accept_gap` of `encode`.

        By default the codes are sampled only if the model hides an attribute.
        """
        if not self.hiding and not sample:
            return super().predict(x, *args, **kwargs)
        options = inspect.signature(keras.Model.predict).bind(self, x, *args, **kwargs).arguments
        if options.get("callbacks"):
            raise ValueError("`callbacks` are supported only for noise-free, compiled prediction.")
        encode_batch = self._make_batch_encoder(sample is None or sample, seed, accept_gap)
        max_steps = options.get("steps")
        default_size = DEFAULT_BATCH_SIZE if max_steps else INFERENCE_BATCH_SIZE
        batch_size = options.get("batch_size") or default_size
        return batching.map_batches(
            lambda t: self.decode(encode_batch(t)), x, batch_size, max_steps
        )

    def predict_on_batch(self, x: Nest) -> Any:
        return self.predict(x) if self.hiding else super().predict_on_batch(x)

    def leakage(
        self, x: Any, y: Nest = None, *, sensitive_features: Any, **options: Any
    ) -> Leakage:
        """As `mine_ib.leakage`, on held-out samples.

        Args:
            x: The inputs.
            y: Their labels, which a model with `given_label` needs.
            sensitive_features: Their groups, which must be those of training.
            **options: `groups`, `confidence`, `batch_size` and `seed`.

        Returns:
            A `Leakage`, which prints as a short report.
        """
        if not self.hiding:
            return leakage(self.encoder, x, sensitive_features=sensitive_features, **options)
        if self.hiding.given_label and y is None:
            raise ValueError("This model hides the attribute given the label, so it needs `y`.")
        labels = y if self.hiding.given_label else None
        sensitive = encode_groups(sensitive_features, labels, self.hiding.record.schema)
        certificate = compute_certificate(self.encoder, x, sensitive, **options)
        return certificate.apply_erasure(self.hiding.erasure_probability)

    def certify(
        self, x: Any, y: Nest = None, *, sensitive_features: Any, groups: Any = None
    ) -> Leakage:
        """Compute the `certificate` of the current weights, such as those of a checkpoint.

        Args:
            x: Inputs that were used neither to train nor to select these weights.
            y: Their labels, which a model with `given_label` needs.
            sensitive_features: Their groups.
            groups: IDs of dependent samples, as in `information`.

        Returns:
            The new certificate.
        """
        if not self.hiding:
            raise ValueError("`certify` needs a model with `max_gap` or `hide_weight`.")
        certificate = self.leakage(x, y, sensitive_features=sensitive_features, groups=groups)
        notes = (*certificate.notes, "It does not cover the rows that the weights were trained on.")
        certificate = dataclasses.replace(certificate, notes=notes)
        self.hiding.store_certificate(self.hiding.record.schema, certificate)
        return certificate

    def encode(
        self,
        x: Any,
        *,
        sample: bool = True,
        batch_size: int = INFERENCE_BATCH_SIZE,
        seed: int | None = None,
        accept_gap: float | None = None,
    ) -> np.ndarray:
        """Sample one code for each input. These are the codes that `information` bounds.

        The bounds cover one code per input. Several codes of one input contain more information.

        Args:
            x: Any input of `predict`: arrays, text, or a finite, batched dataset.
            sample: False returns the code without noise, which can reveal any amount about x.
            batch_size: The number of array rows per batch.
            seed: Makes the noise reproducible, so anyone who knows it can subtract the noise. By
                default each call uses system entropy, regardless of any global seed.
            accept_gap: The highest certified gap to accept, for a model that missed its `max_gap`.

        Returns:
            An array of shape (rows, latent_dim). A per-position encoder gives (rows, *positions,
            latent_dim), with zeros at masked positions and after the end of a shorter batch.
        """
        return batching.map_batches(
            self._make_batch_encoder(sample, seed, accept_gap), x, batch_size
        )

    def _make_batch_encoder(
        self, sample: bool, seed: int | None, accept_gap: float | None
    ) -> Callable[[Nest], Tensor]:
        if not (self.hiding and sample):
            return self.encoder.make_batch_encoder(sample, seed)
        policy = self.hiding.authorize_release(accept_gap)
        generator = None if seed is None else sampling.make_seed_generator(seed)
        return lambda inputs: release_codes(self.encoder, to_tensors(inputs), policy, generator)

    def decode(self, z: Tensor, training: bool = False) -> Nest:
        """Return the model's output for the codes `z`, in the units of the targets.

        Args:
            z: Codes as from `encode`. In an array of per-position codes, zero codes are masked.
            training: Whether the decoder runs in training mode.

        Returns:
            The outputs of `predict` for inputs with these codes, as tensors.
        """
        if self.encoder.per_position:
            z = positions.restore_mask(z) if isinstance(z, np.ndarray) else z
            output = positions.call_with_mask(self.decoder, z, training)
        else:
            output = self.decoder(z, training=training)
        return output if self.target_scale is None else self.target_scale(output)

    def compute_rate_map(self, x: Any, *, batch_size: int = 256) -> np.ndarray:
        """Return the rate of each token or cell in nats, as `Bottleneck.compute_rate_map` does.

        Args:
            x: Any input of `predict`: arrays, text, or a finite, batched dataset.
            batch_size: The number of array rows per batch.

        Returns:
            An array of shape (samples, *positions), which is 0 at masked positions.

        Example:
            >>> backbone = keras.layers.Embedding(9, 4, mask_zero=True)
            >>> encoder = mine_ib.GaussianEncoder(backbone, 2, per_position=True)
            >>> model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(3))
            >>> model.build((None, None))
            >>> (model.compute_rate_map(np.array([[3, 5, 0]])) > 0).tolist()
            [[True, True, False]]
        """
        return self.bottleneck.compute_rate_map(x, batch_size=batch_size)

    def compile(
        self,
        optimizer: str | Optimizer = "adam",
        loss: Any = None,
        *,
        critic_optimizer: str | Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.compile`.

        Args:
            optimizer: The optimizer of the encoder and decoder.
            loss: The task loss: any Keras loss.
            critic_optimizer: The critic's optimizer. Defaults to Adam at `penalty.learning_rate`.
            **kwargs: Other arguments, such as `metrics`.
                `jit_compile` and `steps_per_execution` default to "auto", which enables them for
                each call where they are faster and safe.
        """
        if loss is None:
            raise ValueError("`compile` needs a task loss. Received: loss=None")
        self._compile_with_critic(optimizer, critic_optimizer, loss=loss, **kwargs)

    def list_networks(self) -> list[keras.layers.Layer]:
        return [self.encoder, self.decoder]

    def compute_sampled_loss(self, x: Any, y: Nest, seed: int) -> tuple[float, float]:
        return relevance.compute_sampled_loss(self, x, y, seed)

    def _pack_batch(self, data: Nest, has_non_finite: Tensor) -> tuple[_StepInput, Nest, Nest]:
        x, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
        if labels is None:
            raise ValueError("An InformationBottleneck needs labels. Received: y=None")
        if not self.built:
            self.build_for_data(x)
        labels, groups = unpack_labels(labels)
        needs_labels = self.penalty.needs_labels or (self.hiding and self.hiding.given_label)
        inputs = _StepInput(x, labels if needs_labels else None, has_non_finite, groups)
        return inputs, labels, weights

    def compute_metrics(self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest = None) -> Any:
        if isinstance(y_pred, _StepOutput):
            x = x.x
            y_pred = y_pred.output
        return super().compute_metrics(x, unpack_labels(y)[0], y_pred, sample_weight)

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        if not isinstance(y_pred, _StepOutput):
            y = unpack_labels(y)[0]
            return super().compute_loss(x, y, y_pred, sample_weight, training)

        output, rate_loss, attribute_mi = y_pred
        flags = {"not_finite": x.has_non_finite}
        is_bad_label = Likelihood.from_loss(self.loss, output).find_invalid_labels(y)
        if is_bad_label is not None:
            y = ops.where(is_bad_label, ops.zeros_like(y), y)
            flags["bad_label"] = ops.any(is_bad_label)
        # Keras divides its loss by the replica count, and sums the replicas' gradients.
        replica_count = self._count_replicas()
        keras_loss = super().compute_loss(x.x, y, output, sample_weight, training)
        logs = {
            self.task_loss_tracker: keras_loss * replica_count - self._sum_layer_losses(),
            self.bottleneck.rate_tracker: rate_loss.rate,
            self.beta_tracker: rate_loss.beta,
        }
        # Each term has its value in the units of the loss, and a normalized gradient.
        normalizer = self.bottleneck.price.loss_normalizer
        total = mi_bounds.scale_gradient(keras_loss, 1.0 / normalizer)
        total = total + rate_loss.loss / replica_count
        if self.hiding and attribute_mi is not None:
            fairness_loss = self.hiding.weight * attribute_mi / replica_count
            total = total + mi_bounds.replace_gradient(normalizer * fairness_loss, fairness_loss)
            logs[self.leak_tracker] = attribute_mi
        batch_size = ops.shape(keras.tree.flatten(output)[0])[0]
        return steps.mask_loss(total, self._log_batch(logs, batch_size, training, **flags))

    def _adapt_to_data(self, x: Any, y: Nest) -> Any:
        """Scale a default β to the number of outputs and to a regression's target variance."""
        state = self.bottleneck.price
        if not state.is_scalable() or keras.tree.is_nested(self.loss):
            return x
        if self.built and loss_normalization.is_normalized(self.loss, self._make_output_spec()):
            return x
        batches = [(x, y)]
        if not input_checks.is_array_data(x):
            batches, x = batching.peek_batches(x, loss_normalization.SAMPLE_COUNT)
            if not batches:
                return x
            self.build_for_data(batches[0][0])
        labels = [batching.to_arrays(unpack_labels(batch[1])[0]) for batch in batches]
        is_untrained = loss_normalization.has_untrained_linear_head(self.decoder)
        scale = self.target_scale if is_untrained else None
        output = self._make_output_spec()
        fraction = 1.0
        if self.encoder.per_position:
            inputs = [batch[0] for batch in batches]
            fraction = loss_normalization.estimate_unmasked_fraction(
                self._compute_output_mask, inputs
            )
        loss_normalization.normalize_loss(self.loss, labels, output, state, scale, fraction)
        return x

    def _compute_output_mask(self, arrays: Nest) -> Tensor:
        return get_mask(self.decode(self.encoder.draw_from_arrays(arrays, None).z))

    def _make_output_spec(self) -> Nest:
        return make_symbolic_inputs(self.output_shapes)

    def _get_likelihood(self) -> Likelihood:
        if not self.built:
            return Likelihood()
        return Likelihood.from_loss(self.loss, self._make_output_spec())

    def _describe_valid_labels(self) -> str:
        return self._get_likelihood().label_requirement

    def _check_data(self, x: Nest, y: Nest, sample_weight: Nest) -> None:
        super()._check_data(x, y, sample_weight)
        y = unpack_labels(y)[0]
        likelihood = self._get_likelihood()
        likelihood.check_labels(y)
        if not self.built:
            return
        output = self._make_output_spec()
        self.penalty.configure_task(keras.tree.flatten(output)[0].shape[-1], likelihood)
        is_single_replica = self._count_replicas() == 1
        metrics = get_compiled_metrics(self) if self.compiled and is_single_replica else None
        if metrics is not None and not metrics.built and isinstance(y, np.ndarray):
            # TensorFlow traces a step twice if the first trace creates variables.
            metrics.build(keras.KerasTensor((None, *y.shape[1:])), output)

    def information(
        self,
        x: Any,
        y: Nest = None,
        *,
        groups: Any = None,
        label_entropy: float | None = None,
        max_rows: int = 10_000,
        batch_size: int = INFERENCE_BATCH_SIZE,
        seed: int = 0,
    ) -> Information:
        """Bound the rate I(X;Z) and the relevance I(Z;Y) of the sampled codes from `encode`.

        Args:
            x: Held-out inputs: arrays, or a finite, batched dataset of `(x, y)`, in any order.
            y: The labels, for arrays. Without labels only the rate is bounded.
            groups: One ID per sample, equal for dependent samples such as those of one subject. By
                default duplicates, near-duplicates and autocorrelated samples are detected and
                grouped. False declares all samples independent.
            label_entropy: H(Y) in nats, the joint entropy of all of a sample's targets. Without
                it, the relevance of any target but one class label is an InfoNCE bound.
            max_rows: The rate is bounded on a random sample of at most this many rows. The lower
                bound cannot exceed its logarithm. The loss and metrics use every row.
            batch_size: The number of array rows per batch.
            seed: The seed of the sampled codes.

        Returns:
            An `Information`, which prints as a short report.
        """
        x = batching.to_keras_input(x)
        self._check_data(x, y, None)
        y = unpack_labels(y)[0]
        if self.hiding and not input_checks.is_array_data(x):
            x = (
                (inputs, unpack_labels(packed)[0])
                for inputs, packed in batching.iterate_batches(x, y, 1)
            )
        sizes: dict[str, Any] = {"max_rows": max_rows, "batch_size": batch_size, "seed": seed}
        result = evaluate_information(
            self.encoder, x, y, model=self, groups=groups, label_entropy=label_entropy, **sizes
        )
        return result.apply_erasure(self.hiding.erasure_probability) if self.hiding else result

    def predictor(self, sample: bool | None = None, accept_gap: float | None = None) -> keras.Model:
        """Return the encoder and decoder as a plain Keras model, without noise or critic.

        It shares this model's weights, and loads without `mine_ib` if the backbone and decoder do,
        unless the encoder is per-position.

        Args:
            sample: Whether it samples its codes, with noise from the system's entropy. It then
                needs `mine_ib` to load. By default it does so if the model hides an attribute.
            accept_gap: As in `encode`.

        Returns:
            A functional `keras.Model` with the same outputs as `predict`.
        """
        if not self.built:
            raise ValueError("Train, load or call the model before calling `predictor`.")
        sampler = None
        if sample or (sample is None and self.hiding):
            sampler = export.build_sampler(self.encoder, self.hiding, accept_gap)
        layers = [self.decoder, *(self.target_scale.to_keras_layers() if self.target_scale else [])]
        input_shape = self.get_build_config()["input_shape"]
        return export.build_predictor(input_shape, self.encoder, sampler, layers)

    def export(
        self, filepath: Any, *args: Any, accept_gap: float | None = None, **kwargs: Any
    ) -> None:
        """As `keras.Model.export`, for `predictor(accept_gap=accept_gap)`."""
        predictor = self.predictor(accept_gap=accept_gap)
        if self.hiding:
            export.check_noise_is_exportable()
        predictor.export(filepath, *args, **kwargs)
