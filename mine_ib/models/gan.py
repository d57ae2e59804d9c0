"""A GAN and a bidirectional GAN with a mutual information term (Belghazi et al. 2018)."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule as Schedule
from keras.random import SeedGenerator

from mine_ib.layers.critics import CosineCritic
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.models.adversarial import AdversarialModel, ForwardPass, predict_in_batches
from mine_ib.ops import sampling
from mine_ib.saving.serialization import register_serializable
from mine_ib.utils.checks import check_count, check_layer, check_number
from mine_ib.utils.tensors import Nest, Tensor, make_symbolic_inputs


@register_serializable
class MineGAN(AdversarialModel):
    """The generator maximises E[log D(G([ε, c]))] + β·I(G([ε, c]); c).

    `fit(x)` logs `generator_loss`, `discriminator_loss`, `beta`, and `mi`, a lower bound in nats.

    Args:
        generator: Maps [noise, code], concatenated to width `noise_dim + code_dim`, to a sample.
        discriminator: Maps a sample to one logit.
        noise_dim: The number of unit normal values in ε. It may be 0.
        code_dim: The width of the code c: its number of classes, if categorical.
        beta: The weight of the MI term: a number, or a Keras schedule. 0 is a plain GAN.
        code: "continuous" (unit normal) or "categorical" (one-hot, uniform).
        critic: MINE's critic, as in `MINE`. By default a small separable one.
        adaptive_clipping: Clip the MI term's gradient to the norm of the adversarial one.
        seed: The seed of the noise.

    Example:
        >>> gan = mine_ib.MineGAN(keras.layers.Dense(2), keras.layers.Dense(1), 2, code_dim=3)
        >>> gan.generate(5).shape
        (5, 2)
    """

    def __init__(
        self,
        generator: keras.layers.Layer,
        discriminator: keras.layers.Layer,
        noise_dim: int,
        code_dim: int,
        beta: float | Schedule = 1.0,
        code: str = "continuous",
        critic: str | keras.layers.Layer | None = None,
        adaptive_clipping: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, discriminator, beta, critic, adaptive_clipping, seed, **kwargs)
        if code not in ("continuous", "categorical"):
            raise ValueError(
                f'`code` must be "continuous" or "categorical". Received: code={code!r}'
            )
        self.noise_dim = check_count("noise_dim", noise_dim, 0)
        self.code_dim = check_count("code_dim", code_dim, 2 if code == "categorical" else 1)
        self.code = code

    def build(self, input_shape: Nest) -> None:
        fake = self.generator(keras.KerasTensor((None, self.noise_dim + self.code_dim)))
        pair = (fake, keras.KerasTensor((None, self.code_dim)))
        real = make_symbolic_inputs(input_shape)
        self._build_discriminator_and_critic(ForwardPass(real, fake, pair))

    def call(self, x: Tensor) -> Tensor:
        """Return the discriminator's logit."""
        return self.discriminator(x)

    def generate(self, count: int, code: Any = None, seed: int | None = None) -> np.ndarray:
        """Generate `count` samples.

        Args:
            count: The number of samples.
            code: A fixed c: a class index or a vector, shared or one per sample.
            seed: Makes the samples reproducible.

        Returns:
            An array of `count` rows.
        """
        latents = self._sample_latents(check_count("count", count), SeedGenerator(seed))
        if code is not None:
            noise = latents[:, : self.noise_dim]
            latents = ops.concatenate([noise, self._broadcast_code(code, count)], axis=1)
        return predict_in_batches(self.generator, latents)

    def _broadcast_code(self, code: Any, count: int) -> Tensor:
        values = np.asarray(code, np.float32)
        if self.code == "categorical":
            if not np.isin(values, np.arange(self.code_dim)).all():
                raise ValueError(
                    f"`code` must be classes from 0 to {self.code_dim - 1}. Received: code={code}"
                )
            values = np.eye(self.code_dim, dtype=np.float32)[values.astype(int)]
        return ops.convert_to_tensor(np.broadcast_to(values, (count, self.code_dim)).copy())

    def _sample_latents(self, count: Any, seed_generator: SeedGenerator) -> Tensor:
        if self.code == "continuous":
            return sampling.sample_normal((count, self.noise_dim + self.code_dim), seed_generator)
        classes = ops.cast(
            sampling.sample_uniform((count,), seed_generator) * self.code_dim, "int32"
        )
        code = ops.one_hot(ops.minimum(classes, self.code_dim - 1), self.code_dim, dtype="float32")
        noise = sampling.sample_normal((count, self.noise_dim), seed_generator)
        return ops.concatenate([noise, code], axis=1)

    def _run_networks(
        self, x: Tensor, seed_generator: SeedGenerator, training: bool
    ) -> ForwardPass:
        latents = self._sample_latents(ops.shape(x)[0], seed_generator)
        fake = self.generator(latents, training=training)
        return ForwardPass(x, fake, (fake, latents[:, self.noise_dim :]))


@register_serializable
class MineBiGAN(AdversarialModel):
    """ALI with MINE: the encoder and generator are trained against a discriminator of (x, z).

    Both also maximise β·I(x; z), with one critic that is trained on the encoder's pairs. There is
    no reconstruction loss. The logs are `MineGAN`'s.

    Args:
        encoder: Maps x to a code of one axis: a stochastic encoder, or any layer or model.
        generator: Maps a code, unit normal in its prior, to a sample.
        discriminator: Maps the list `[x, z]` to one logit.
        beta: The weight of the MI term: a number, or a Keras schedule. 0 is plain ALI.
        critic: MINE's critic, as in `MINE`. By default a `CosineCritic`.
        adaptive_clipping: Clip each network's MI gradient to the norm of its adversarial one.
        seed: The seed of the prior's noise.
        reward_generator: Whether the generator maximises the critic's bound on generated pairs,
            which moves it towards the encoder's inverse. False is the paper's algorithm.
        critic_noise: The Gaussian noise added to the critic's x, in standard deviations of the
            data. Without it, low-variance directions count as much as high-variance ones.

    Example:
        >>> pair = [keras.Input((4,)), keras.Input((2,))]
        >>> logit = keras.layers.Dense(1)(keras.layers.concatenate(pair))
        >>> discriminator = keras.Model(pair, logit)
        >>> gan = mine_ib.MineBiGAN(keras.layers.Dense(2), keras.layers.Dense(4), discriminator)
        >>> gan.reconstruct(np.eye(4)).shape
        (4, 4)
    """

    has_real_term = True

    def __init__(
        self,
        encoder: keras.layers.Layer,
        generator: keras.layers.Layer,
        discriminator: keras.layers.Layer,
        beta: float | Schedule = 1.0,
        critic: str | keras.layers.Layer | None = None,
        adaptive_clipping: bool = True,
        seed: int | None = None,
        reward_generator: bool = True,
        critic_noise: float = 0.5,
        **kwargs: Any,
    ) -> None:
        critic = CosineCritic() if critic is None else critic
        super().__init__(generator, discriminator, beta, critic, adaptive_clipping, seed, **kwargs)
        self.reward_generator = reward_generator
        self.critic_noise = check_number("critic_noise", critic_noise)
        self.encoder = check_layer("encoder", encoder)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> MineBiGAN:
        # Files of version 0.1 lack these two arguments, and were trained with these values.
        return super().from_config({"reward_generator": False, "critic_noise": 0.0, **config})

    def build(self, input_shape: Nest) -> None:
        x = make_symbolic_inputs(input_shape)
        z = self.encoder(x)
        if len(z.shape) != 2:
            raise ValueError(
                f"The encoder must return (samples, latent_dim). Received: shape={z.shape}"
            )
        self.latent_dim = z.shape[1]
        self._build_discriminator_and_critic(ForwardPass([x, z], [self.generator(z), z], (x, z)))

    def call(self, x: Tensor) -> Tensor:
        """Return the reconstruction of `x`."""
        return self.generator(self.encoder(x))

    def encode(self, x: Any) -> np.ndarray:
        """Return the codes of `x`, without noise."""
        return predict_in_batches(self.encoder, x)

    def reconstruct(self, x: Any) -> np.ndarray:
        """Return the generator's output for the noise-free codes of `x`."""
        return predict_in_batches(self, x)

    def generate(self, count: int, seed: int | None = None) -> np.ndarray:
        """Generate `count` samples, which `seed` makes reproducible."""
        if not self.built:
            raise ValueError("Train, load or call the model first, which sets `latent_dim`.")
        shape = (check_count("count", count), self.latent_dim)
        latents = sampling.sample_normal(shape, SeedGenerator(seed))
        return predict_in_batches(self.generator, latents)

    def _run_networks(
        self, x: Tensor, seed_generator: SeedGenerator, training: bool
    ) -> ForwardPass:
        if isinstance(self.encoder, StochasticEncoder):
            z = self.encoder.draw(x, seed_generator, training).z
        else:
            z = self.encoder(x, training=training)
        prior = sampling.sample_normal((ops.shape(x)[0], self.latent_dim), seed_generator)
        fake = self.generator(prior, training=training)
        critic_real = x
        critic_fake = fake
        if self.critic_noise:
            stddev = self.critic_noise * ops.sqrt(ops.mean(ops.var(x, axis=0)))
            noise = stddev * sampling.sample_normal(ops.shape(x), seed_generator)
            critic_real = x + noise
            critic_fake = ops.cast(fake, "float32") + noise
        return ForwardPass([x, z], [fake, prior], (critic_real, z), (critic_fake, prior))

    def _list_mi_terms(self) -> Sequence[str]:
        return ["mi", "second_mi"] if self.reward_generator else ["mi"]

    def _list_generative_networks(self) -> Sequence[keras.layers.Layer]:
        return [self.encoder, self.generator]
