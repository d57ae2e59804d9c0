"""The bottleneck as one layer: a stochastic encoder, a rate penalty and its weight β."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.bottleneck.beta_controllers import BetaController
from mine_ib.bottleneck.beta_state import BetaState, to_float
from mine_ib.evaluation import rate_map
from mine_ib.layers import positions
from mine_ib.layers.encoders import Code, StochasticEncoder
from mine_ib.layers.gaussian_encoder import GaussianEncoder
from mine_ib.ops import gaussian, mi_bounds
from mine_ib.penalties.base import Penalty, Reading
from mine_ib.penalties.registry import get_penalty
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.utils.checks import check_number
from mine_ib.utils.tensors import Nest, Tensor, make_symbolic_inputs

INPUT_NOISE_SAMPLES = 24
"""The number of codes of one input from which each step estimates I(ε;Z|X)."""


class RateLoss(NamedTuple):
    """The rate term of a batch's loss, the rate estimate and β to log, and the sampled code."""

    loss: Tensor
    rate: Tensor
    beta: Tensor
    code: Code


class RateTracker(keras.metrics.Mean):
    """The mean rate estimate. Without updates, as in a plain `evaluate`, it is `running_rate`."""

    def __init__(self, name: str, running_rate: keras.Variable) -> None:
        super().__init__(name)
        # Keras would track a variable attribute as part of the metric's state, and reset it.
        self._get_running_rate = lambda: running_rate.value

    def result(self) -> Tensor:
        if keras.backend.backend() == "jax":  # On JAX a metric cannot read model variables.
            return super().result()
        return ops.where(self.count > 0, super().result(), self._get_running_rate())


@register_serializable
class Bottleneck(Float32Layer):
    """Samples a code in training and adds β·I(X;Z) to the loss of the model that contains it.

    Outside training it returns the code without noise. X is the layer's input.

    Args:
        encoder: A stochastic encoder, or the `latent_dim` of a `GaussianEncoder`.
        beta: The weight of the rate: a number, or a Keras schedule over training steps.
            Defaults to 0.01.
        penalty: "mine", "vib", "ceb", "leave_one_out", "club", or a `Penalty`.
        critic: For "mine": "anchored" (the default), "concat", "paper", "separable", an
            `AnchoredCritic`, or a layer that maps `[x, z]` to one score per sample.
        target_rate: The rate to maintain in nats, in place of `beta`.
        power: The penalty is β·rate^power. Where the label is a function of the input, 2 reaches
            the rates below H(Y) that 1 skips (Kolchinsky et al. 2019).
        per_position: Give each token or cell its own code, as in `GaussianEncoder`. It is implied
            by such an `encoder`. The penalty is then the sum of the unmasked positions' rates, an
            upper bound on I(X;Z) given the mask, and is logged as `mi_sum_bound`.

    Example:
        >>> layers = [Bottleneck(8, beta=0.1), keras.layers.Dense(10)]
        >>> tuple(keras.Sequential(layers)(ops.ones((5, 20))).shape)
        (5, 10)
    """

    state_class = BetaState

    def __init__(
        self,
        encoder: StochasticEncoder | int,
        beta: float | Schedule | None = None,
        penalty: str | Penalty = "mine",
        critic: str | keras.layers.Layer | None = None,
        target_rate: float | None = None,
        power: float = 1.0,
        per_position: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(encoder, int):
            encoder = GaussianEncoder(None, encoder, per_position=per_position)
        if not isinstance(encoder, StochasticEncoder):
            raise TypeError(
                "`encoder` must be a stochastic encoder, such as GaussianEncoder(backbone, 32), "
                f"or an integer `latent_dim`. Received: encoder={encoder!r}"
            )
        if per_position and not encoder.per_position:
            raise ValueError(
                "per_position=True needs an integer `latent_dim`, or a GaussianEncoder with "
                f"per_position=True. Received: encoder={type(encoder).__name__} without it"
            )
        self.encoder = encoder
        self.per_position = self.supports_masking = encoder.per_position
        self.penalty = get_penalty(penalty, critic, encoder)
        if self.penalty.needs_density and not encoder.has_density:
            raise ValueError(
                f"{type(self.penalty).__name__} needs an encoder with a density, such as "
                f'GaussianEncoder. Use penalty="mine". Received: encoder={type(encoder).__name__}'
            )
        if self.per_position and not self.penalty.supports_positions:
            raise ValueError(
                f"{type(self.penalty).__name__} has no model of the codes' density, which the rate "
                'of each position needs. With per_position=True, use the default penalty or "vib".'
            )
        self.critic = None  # `get_config` reads this attribute. The critic is part of `penalty`.
        self.power = check_number("power", power, 1.0)
        self.price = self.state_class(beta, target_rate)  # The name is a path in stored files.
        if target_rate is not None:
            self.target_rate = target_rate
        metric_name = "mi" if encoder.has_density else "mi_lower"
        if self.per_position:
            metric_name = "mi_sum_bound"
        self.rate_tracker = RateTracker(metric_name, self.price.running_rate)
        self.deployed_penalty: Penalty | None = None

    @property
    def beta(self) -> float:
        """The current β. Assigning a number replaces a schedule or a target rate."""
        return self.price.get_beta()

    @beta.setter
    def beta(self, value: float | Schedule) -> None:
        self.price.set_beta(value)

    @property
    def target_rate(self) -> float | None:
        """The rate in nats that β is adjusted to maintain, or None."""
        return self.price.get_arguments()["target_rate"]

    @target_rate.setter
    def target_rate(self, value: float) -> None:
        if not self.penalty.tracks_rate:
            raise ValueError(
                "`target_rate` needs a penalty that estimates the true rate: the default one, on "
                f"an encoder with a density. Received: penalty={type(self.penalty).__name__}"
            )
        self.price.set_target_rate(value)

    @property
    def rate(self) -> float:
        """The moving average of the penalty's rate estimate in training, in nats."""
        return to_float(self.price.running_rate)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        excluded = self.rate_tracker if keras.backend.backend() == "jax" else None
        return [metric for metric in super().metrics if metric is not excluded]

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config.pop("per_position", None)  # The encoder's config holds it.
        return config | keras.saving.serialize_keras_object(self.price.get_arguments())

    def build(self, input_shape: Nest) -> None:
        x = make_symbolic_inputs(input_shape)
        z = self.encoder(x)
        if self.per_position:  # The penalty's rows are positions.
            z = keras.KerasTensor((None, z.shape[-1]))
        if self.encoder.differs_in_training():
            # With dropout or batch normalization, the rate in training mode differs from the rate
            # in inference mode. `penalty` optimizes the first, and its copy logs the second.
            self.deployed_penalty = type(self.penalty).from_config(
                keras.saving.serialize_keras_object(self.penalty)["config"]
            )
        code = Code(x, z, z, z, z, z, keras.KerasTensor((None,)))
        for penalty in filter(None, (self.penalty, self.deployed_penalty)):
            penalty(code)

    def compute_output_shape(self, input_shape: Nest) -> tuple[int | None, ...]:
        return self.encoder.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # The encoder attaches the mask of its features.

    def compute_rate_map(self, x: Any, *, batch_size: int = 256) -> np.ndarray:
        """Return the rate of each position in nats, for a layer with `per_position=True`.

        A position's rate is KL(q(z|x) ‖ r), where r is the density that the penalty has fitted to
        the codes of all positions. The mean of a sample's sum is an upper bound on I(X;Z) given
        the mask.

        Args:
            x: Inputs of this layer: arrays, a tensor with its mask, or a finite, batched dataset.
            batch_size: The number of array rows per batch.

        Returns:
            An array of shape (samples, *positions), which is 0 at masked positions.

        Example:
            >>> layer = Bottleneck(2, per_position=True)
            >>> x = keras.layers.Embedding(9, 4, mask_zero=True)(np.array([[3, 5, 0]]))
            >>> _ = layer(x)
            >>> (layer.compute_rate_map(x) > 0).tolist()
            [[True, True, False]]
        """
        if not self.per_position:
            raise ValueError("`compute_rate_map` needs an encoder with per_position=True.")
        if not self.built:
            raise ValueError("Train, load or call the model before calling `compute_rate_map`.")
        penalty = self.deployed_penalty or self.penalty
        return rate_map.compute_rate_map(self.encoder, penalty, x, batch_size)

    def call(
        self,
        x: Nest,
        training: bool = False,
        labels: Tensor = None,
        return_loss: bool = False,
        return_code: bool = False,
    ) -> Any:
        """Return the code. With `return_loss`, sample in either mode and return a `RateLoss`.

        With `return_code`, a training call returns its `Code`, which includes the posterior.
        """
        if return_loss:
            return self._compute_rate_loss(x, labels, training, self.price.controller)
        if not training:
            return self.encoder.center(x)
        # The step belongs to a user's model, which is not retraced when the controller changes.
        result = self._compute_rate_loss(x, None, training, self.price.build_switched_controller())
        self.add_loss(result.loss)
        if keras.backend.backend() != "jax":  # On JAX a layer cannot update metrics.
            self.rate_tracker.update_state(result.rate, ops.shape(result.code.z)[0])
        return result.code if return_code else result.code.z

    def _compute_rate_loss(
        self, x: Nest, labels: Tensor, training: bool, controller: BetaController
    ) -> RateLoss:
        """Return a loss with the value β·rate^power and the gradient of the penalty's surrogate."""
        state = self.price
        beta = controller.compute_beta()
        if training:
            beta, kl_weight = state.apply_warm_up(beta)
        beta = ops.copy(beta)
        gradient_scale = beta / state.loss_normalizer
        if self.power != 1:
            gradient_scale *= self.power
            gradient_scale *= ops.relu(state.running_rate) ** (self.power - 1)

        code = self._sample_code(x, labels, training, backbone_training=training)
        penalty = self.penalty if training else self.deployed_penalty or self.penalty
        rows, row_count = self._select_penalty_rows(code, training)
        rate, surrogate = _call_penalty(penalty, rows, gradient_scale, training)
        if training and penalty.tracks_rate and penalty.needs_density:
            divergence = gaussian.compute_kl_divergence(rows.mean, rows.stddev)
            surrogate = surrogate + kl_weight / state.loss_normalizer * ops.mean(divergence)
        if training and self.deployed_penalty is not None:
            inference_code = self._sample_inference_code(x, labels, code)
            rows, _ = self._select_penalty_rows(inference_code, training)
            rate, critic_loss = _call_penalty(self.deployed_penalty, rows, None, training)
            surrogate = surrogate + critic_loss
        if self.per_position:
            rate, surrogate = row_count * rate, row_count * surrogate
        if self.encoder.has_inner_noise and penalty.tracks_rate:
            rate = rate - self._estimate_input_noise_rate(x, training)
        if training:
            state.record_step(rate, controller)

        value = beta * (rate if self.power == 1 else ops.relu(rate) ** self.power)
        loss = mi_bounds.replace_gradient(value, surrogate)
        # The logged rate becomes NaN if `surrogate` overflows, which marks the batch as invalid.
        rate = mi_bounds.replace_gradient(rate, ops.stop_gradient(surrogate))
        return RateLoss(loss, rate, beta, code._replace(x=None))

    def _select_penalty_rows(self, code: Code, training: bool) -> tuple[Code, Tensor]:
        """Return the penalty's input, and the number of such rows that one sample consists of."""
        if not self.per_position:
            return code, 1.0
        seed_generator = self.encoder.noise_source.get_seed_generator(training)
        return positions.sample_positions(code, seed_generator)

    def _estimate_input_noise_rate(self, x: Nest, training: bool) -> Tensor:
        """Return I(ε;Z|X), which the penalty's estimate includes. Training updates it from x[0]."""
        if training:
            copies = keras.tree.map_structure(
                lambda t: ops.repeat(t[:1], INPUT_NOISE_SAMPLES, 0), x
            )
            code = self.encoder.draw(copies, self.encoder.noise_source.training_generator)
            scores = gaussian.compute_pairwise_log_density(
                code.z, code.mean, ops.square(code.stddev)
            )
            rate = ops.mean(ops.diagonal(scores) - mi_bounds.compute_log_mean_exp(scores, axis=1))
            self.price.record_input_noise_rate(ops.stop_gradient(rate))
        return self.price.input_noise_rate

    def _sample_inference_code(self, x: Nest, labels: Tensor, training_code: Code) -> Code:
        if not self.encoder.differs_in_training(as_frozen=True):
            return training_code
        return self._sample_code(x, labels, training=True, backbone_training=False)

    def _sample_code(
        self, x: Nest, labels: Tensor, training: bool, backbone_training: bool
    ) -> Code:
        seed_generator = self.encoder.noise_source.get_seed_generator(training)
        code = self.encoder.draw(x, seed_generator, backbone_training)
        if self.penalty.needs_second_draw:
            code = code._replace(second=self.encoder.draw(x, seed_generator, backbone_training).z)
        if self.penalty.needs_labels and labels is None:
            raise ValueError(
                f"{type(self.penalty).__name__} needs labels, which only the `fit` and `evaluate` "
                "of an InformationBottleneck pass to it."
            )
        return code._replace(y=labels) if self.penalty.needs_labels else code


def _call_penalty(
    penalty: Penalty, code: Code, gradient_scale: Tensor | None, training: bool
) -> Reading:
    """Call `penalty`, and scale the encoder's gradient by `gradient_scale`. None stops it."""
    scaled = {
        name: ops.stop_gradient(value)
        if gradient_scale is None
        else mi_bounds.scale_gradient(value, gradient_scale)
        for name in ("z", "mean", "stddev", "second")
        if (value := getattr(code, name)) is not None
    }
    detached_x = keras.tree.map_structure(ops.stop_gradient, code.x)
    result = penalty(code._replace(x=detached_x, **scaled), training=training)
    rate, loss = result if isinstance(result, tuple) else (result, result)
    if len(rate.shape):
        raise ValueError(f"A penalty must return a scalar. Received: shape={rate.shape}")
    return Reading(ops.stop_gradient(rate), loss)
