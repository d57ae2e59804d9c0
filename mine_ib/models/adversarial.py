"""The training step of both GANs: the adversarial losses, and a clipped MI term."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.bottleneck.beta_state import BetaState
from mine_ib.data import batching
from mine_ib.layers.critics import SeparableCritic
from mine_ib.layers.mine import MINE
from mine_ib.ops import sampling
from mine_ib.training import gradients, invalid_batches, steps
from mine_ib.training.optimizers import Optimizer, combine_optimizers, get_main_optimizer
from mine_ib.training.trainer import Trainer
from mine_ib.utils.checks import check_layer
from mine_ib.utils.keras_internals import BuildFromBatchMixin, clear_losses
from mine_ib.utils.tensors import Nest, Tensor

LOG_NAMES = ("generator_loss", "discriminator_loss", "mi", "beta")

INFERENCE_BATCH_SIZE = 1000
"""Uncompiled inference has a high overhead per batch, so it uses large batches."""

CRITIC_UNITS = (64, 64)
"""The hidden layers of the default critic, which are small so that it adds little to a step."""

ADAM_ARGUMENTS = {"learning_rate": 5e-4, "beta_1": 0.5}
"""The default optimizer of each network. Low momentum is usual for adversarial training."""


class ForwardPass(NamedTuple):
    """The generative networks' outputs for one batch.

    Attributes:
        real: The discriminator's input for the data.
        fake: The discriminator's input for the generated samples.
        pair: The two tensors that train the critic. The first network maximizes their MI.
        second_pair: Two tensors on which the second network maximizes the same critic's bound.
    """

    real: Nest
    fake: Nest
    pair: tuple[Tensor, Tensor]
    second_pair: tuple[Tensor, Tensor] | None = None


class Price(BetaState):
    """A GAN's `BetaState`. Stored files hold its variables under this class name."""


class AdversarialModel(BuildFromBatchMixin, Trainer):
    """Base class of `MineGAN` and `MineBiGAN`. One forward pass updates all networks."""

    has_real_term = False
    """Whether the generator loss also rewards classifying real inputs as fake."""

    def __init__(
        self,
        generator: keras.layers.Layer,
        discriminator: keras.layers.Layer,
        beta: float | Schedule,
        critic: str | keras.layers.Layer | None,
        adaptive_clipping: bool,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.generator = check_layer("generator", generator)
        self.discriminator = check_layer("discriminator", discriminator)
        self.mine = MINE(
            SeparableCritic(CRITIC_UNITS) if critic is None else critic,
            seed=None if seed is None else seed + 1,
        )
        self.price = Price(
            beta, None
        )  # This attribute must sort after "layers", as in stored files.
        self._attach_beta_state(self.price)
        self.adaptive_clipping = adaptive_clipping
        self.seed = seed
        self.noise_source = sampling.NoiseSource(seed)
        self.trackers = [keras.metrics.Mean(name) for name in LOG_NAMES]

    def _run_networks(
        self, x: Tensor, seed_generator: keras.random.SeedGenerator, training: bool
    ) -> ForwardPass:
        raise NotImplementedError

    def _list_generative_networks(self) -> Sequence[keras.layers.Layer]:
        """Return the networks that minimize the generator loss."""
        return [self.generator]

    @property
    def critic(self) -> keras.layers.Layer:
        return self.mine.critic

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return list(self.trackers)

    def get_config(self) -> dict[str, Any]:
        beta = keras.saving.serialize_keras_object(self.price.get_arguments()["beta"])
        return {**super().get_config(), "beta": beta}

    def _build_discriminator_and_critic(self, example: ForwardPass) -> None:
        real_shape = keras.tree.map_structure(lambda t: tuple(t.shape[1:]), example.real)
        fake_shape = keras.tree.map_structure(lambda t: tuple(t.shape[1:]), example.fake)
        if real_shape != fake_shape:
            raise ValueError(
                f"The generator's sample shape must be {real_shape}. Received: {fake_shape}"
            )
        logits = self.discriminator(example.real)
        if math.prod(logits.shape[1:]) != 1:
            raise ValueError(
                f"The discriminator must return one logit per sample. Received: {logits.shape}"
            )
        self.mine.build(*(t.shape for t in example.pair))

    def compile(
        self,
        optimizer: str | Optimizer | None = None,
        discriminator_optimizer: str | Optimizer | None = None,
        critic_optimizer: str | Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        """Each optimizer defaults to Adam at 5e-4 with β₁ = 0.5. The losses are built in.

        Args:
            optimizer: The optimizer of the generator, and of the encoder if there is one.
            discriminator_optimizer: The optimizer of the discriminator.
            critic_optimizer: The optimizer of MINE's critic.
            **kwargs: `jit_compile`, `steps_per_execution` and `run_eagerly`.
        """
        unknown = sorted(set(kwargs) - {"jit_compile", "steps_per_execution", "run_eagerly"})
        if unknown:
            raise ValueError(f"A GAN has built-in losses and metrics, and takes no {unknown}.")
        if self.dtype_policy.name == "mixed_float16" or self._count_replicas() > 1:
            raise ValueError("The GANs train on one device, in float32 or mixed_bfloat16.")
        names = ("optimizer", "discriminator_optimizer", "critic_optimizer")
        optimizers = [
            get_main_optimizer(value or keras.optimizers.Adam(**ADAM_ARGUMENTS))
            for value in (optimizer, discriminator_optimizer, critic_optimizer)
        ]
        if len(set(map(id, optimizers))) < len(optimizers):
            raise ValueError(f"{', '.join(names)} must be separate optimizer objects.")
        main, *others = optimizers
        combined = combine_optimizers(main, others, lambda: [[self.discriminator], [self.mine]])
        self._compile(combined, dict(zip(names, optimizers, strict=True)), **kwargs)

    def build_from_batch(self, batch: Nest) -> None:
        self.build_for_data(keras.utils.unpack_x_y_sample_weight(batch)[0])

    def train_step(self, *state_and_data: Any) -> Any:
        self.build_for_data(_unpack_inputs(state_and_data[-1]))
        step = functools.partial(steps.run_step, self._train_batch, self)
        return steps.run_with_rollback(step, self, self.fault_counter, *state_and_data)

    def test_step(self, *state_and_data: Any) -> Any:
        return steps.run_step(self._evaluate_batch, self, *state_and_data)

    def _list_mi_terms(self) -> Sequence[str]:
        """Return the name of the MI term of each generative network that has one, in order."""
        return ["mi"]

    def _compute_losses(self, x: Tensor, training: bool) -> gradients.Losses:
        clear_losses(self)
        outputs = self._run_networks(x, self.noise_source.get_seed_generator(training), training)
        real_logits = ops.cast(self.discriminator(outputs.real, training=training), "float32")
        fake_logits = ops.cast(self.discriminator(outputs.fake, training=training), "float32")
        generator_loss = ops.mean(ops.softplus(-fake_logits))
        if self.has_real_term:
            generator_loss += ops.mean(ops.softplus(real_logits))
        discriminator_loss = ops.mean(ops.softplus(-real_logits))
        discriminator_loss += ops.mean(ops.softplus(fake_logits))
        losses = {
            "generator_loss": generator_loss + _sum_losses(self._list_generative_networks()),
            "discriminator_loss": discriminator_loss + _sum_losses([self.discriminator]),
            "mi": self.mine.bound(*outputs.pair, training),
        }
        if outputs.second_pair is not None and "second_mi" in self._list_mi_terms():
            losses["second_mi"] = self.mine.bound(*outputs.second_pair, slack=None)
        return losses

    def _train_batch(self, data: Nest) -> dict[str, Tensor]:
        x, has_non_finite = invalid_batches.replace_non_finite(_unpack_inputs(data))
        groups = [network.trainable_variables for network in self._list_generative_networks()]
        mi_groups = dict(zip(self._list_mi_terms(), groups, strict=False))
        generator_variables = [variable for group in groups for variable in group]
        discriminator_variables = self.discriminator.trainable_variables
        critic_variables = self.mine.trainable_variables
        variables_by_loss = {
            "generator_loss": generator_variables,
            "discriminator_loss": discriminator_variables,
            **mi_groups,
            "mi": [*mi_groups["mi"], *critic_variables],
        }
        losses, grads = gradients.compute_gradients(
            lambda: self._compute_losses(x, True), variables_by_loss, self
        )

        beta = self.price.controller.compute_beta()
        updates = [*grads["generator_loss"], *grads["discriminator_loss"]]
        start = 0
        for name, group in mi_groups.items():
            span = slice(start, start + len(group))
            start = span.stop
            mi_grads = [-beta * gradient for gradient in grads[name][: len(group)]]
            if self.adaptive_clipping and group:
                mi_grads = gradients.clip_by_reference_norm(updates[span], mi_grads)
            updates[span] = [a + b for a, b in zip(updates[span], mi_grads, strict=True)]
        updates += [-gradient for gradient in grads["mi"][len(mi_groups["mi"]) :]]
        variables = [*generator_variables, *discriminator_variables, *critic_variables]
        is_valid = self._log_losses({**losses, "beta": beta}, x, has_non_finite, training=True)
        # One NaN gradient makes the optimizer skip the update of every network.
        updates[-1] = ops.where(is_valid, updates[-1], math.nan)
        with gradients.disable_gradient_tracking():
            self.optimizer.apply(updates, variables)
        self.price.record_step(losses["mi"], self.price.controller)
        return self.get_metrics_result()

    def _evaluate_batch(self, data: Nest) -> dict[str, Tensor]:
        x, has_non_finite = invalid_batches.replace_non_finite(_unpack_inputs(data))
        logs = {**self._compute_losses(x, False), "beta": self.price.controller.compute_beta()}
        self._log_losses(logs, x, has_non_finite, training=False)
        return self.get_metrics_result()

    def _log_losses(
        self, logs: gradients.Losses, x: Tensor, has_non_finite: Tensor, training: bool
    ) -> Tensor:
        values = {tracker: logs[tracker.name] for tracker in self.trackers}
        return self._log_batch(values, ops.shape(x)[0], training, not_finite=has_non_finite)


def predict_in_batches(network: keras.layers.Layer, x: Any) -> np.ndarray:
    """Return the outputs of `network` in inference mode for the array `x`."""
    return batching.map_batches(
        lambda batch: network(ops.convert_to_tensor(batch, "float32"), training=False),
        x,
        INFERENCE_BATCH_SIZE,
    )


def _unpack_inputs(data: Nest) -> Tensor:
    x, _, sample_weight = keras.utils.unpack_x_y_sample_weight(data)  # A GAN ignores labels.
    if sample_weight is not None or keras.tree.is_nested(x):
        raise ValueError("A GAN trains on a single input array, without `sample_weight`.")
    return ops.cast(x, "float32")


def _sum_losses(networks: Sequence[keras.layers.Layer]) -> Tensor:
    return sum(
        ops.sum(ops.cast(loss, "float32")) for network in networks for loss in network.losses
    )
