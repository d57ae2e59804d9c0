"""The encoders whose noise passes through the backbone."""

from typing import Any

import keras
from keras import ops

from mine_ib.layers import gaussian_head
from mine_ib.layers.encoders import Code, StochasticEncoder
from mine_ib.ops import sampling
from mine_ib.saving import stored_formats
from mine_ib.saving.serialization import register_serializable
from mine_ib.utils.checks import check_count, check_layer, check_number
from mine_ib.utils.keras_internals import copy_mask, flatten_layers, get_mask
from mine_ib.utils.tensors import Nest, Tensor, apply_layers, flatten_samples, make_symbolic_inputs


class InputNoiseEncoder(StochasticEncoder):
    """Base class of the encoders whose noise passes through the backbone.

    With `output_noise`, the density of the code is known given the input noise ε. Training then
    penalises I(X, ε; Z), an upper bound on the rate whose gradient makes Z invariant to ε.
    """

    has_inner_noise = True

    def __init__(
        self,
        backbone: keras.layers.Layer | None,
        latent_dim: int,
        embedding: keras.layers.Layer | None,
        seed: int | None,
        output_noise: bool,
        **kwargs: Any,
    ) -> None:
        self.output_noise = self.has_density = output_noise
        super().__init__(backbone, latent_dim, seed, **kwargs)
        self.stddev_head = gaussian_head.make_stddev_layers(latent_dim) if output_noise else []
        self.embedding = None if embedding is None else check_layer("embedding", embedding)
        sublayers = [] if backbone is None else flatten_layers(backbone)
        has_embedding = any(isinstance(layer, keras.layers.Embedding) for layer in sublayers)
        if has_embedding and embedding is None:
            raise ValueError(
                "`backbone` contains an Embedding layer, and noise cannot be applied to token ids. "
                "Pass that layer as `embedding=`, so that the noise is applied to its output."
            )

    def get_config(self) -> dict[str, Any]:
        return stored_formats.omit_output_noise(super().get_config())

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return super().from_config(stored_formats.restore_output_noise(config))

    @property
    def heads(self) -> list[keras.layers.Layer]:
        return [self.mean_head, *self.stddev_head]

    def build(self, input_shape: Nest) -> None:
        features = self._compute_noisy_features(
            make_symbolic_inputs(input_shape), None, training=False
        )
        self.mean_head(features)
        apply_layers(self.stddev_head, features)

    def embed(self, x: Nest, training: bool = False) -> Nest:
        """The tensors to which the noise is applied: `x`, or its embedding."""
        return x if self.embedding is None else self.embedding(x, training=training)

    def center(self, x: Nest) -> Tensor:
        return self.mean_head(self._compute_noisy_features(x, None, training=False))

    def draw(self, x: Nest, stream: keras.random.SeedGenerator, training: bool = False) -> Code:
        features = self._compute_noisy_features(x, stream, training)
        mean = self.mean_head(features)
        if not self.output_noise:
            return Code(x, mean)
        stddev = gaussian_head.compute_stddev(self.stddev_head, features)
        return gaussian_head.sample_code(x, mean, stddev, stream)

    def _compute_noisy_features(
        self, x: Nest, seed_generator: keras.random.SeedGenerator | None, training: bool
    ) -> Tensor:
        def perturb_tensor(clean: Tensor) -> Tensor:
            perturbed = self._apply_noise(ops.cast(clean, "float32"), seed_generator)
            copy_mask(clean, perturbed)
            return perturbed

        noisy = keras.tree.map_structure(perturb_tensor, self.embed(x, training))
        return self.features(noisy, training)

    def _apply_noise(self, x: Tensor, seed_generator: keras.random.SeedGenerator | None) -> Tensor:
        """Apply noise to one input tensor. With `seed_generator=None` the noise is zero."""
        raise NotImplementedError


@register_serializable
class AdditiveNoiseEncoder(InputNoiseEncoder):
    """z = enc(x + σ·ε), plus Gaussian noise with a learned scale.

    Args:
        backbone: The network that receives the noisy input.
        latent_dim: The dimension of the code.
        stddev: σ, in the units of the input.
        embedding: A layer that is applied before the noise, such as a token Embedding.
        seed: The seed of the noise.
        output_noise: False gives the MINE paper's form, whose rate has no useful upper bound.

    Example:
        >>> encoder = mine_ib.AdditiveNoiseEncoder(keras.layers.Dense(8, "relu"), 2, stddev=0.1)
        >>> encoder.encode(np.eye(5)).shape
        (5, 2)
    """

    def __init__(
        self,
        backbone: keras.layers.Layer | None = None,
        latent_dim: int = 32,
        stddev: float = 0.3,
        embedding: keras.layers.Layer | None = None,
        seed: int | None = None,
        output_noise: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, latent_dim, embedding, seed, output_noise, **kwargs)
        self.stddev = check_number("stddev", stddev, above=True)

    def get_noisy_input(self, x: Nest) -> tuple[Tensor, float] | None:
        embedded = self.embed(x)
        if any(get_mask(tensor) is not None for tensor in keras.tree.flatten(embedded)):
            return None  # The mask carries information that bypasses the noise.
        return flatten_samples(embedded), self.stddev

    def _apply_noise(self, x: Tensor, seed_generator: keras.random.SeedGenerator | None) -> Tensor:
        if seed_generator is None:
            return x
        return x + self.stddev * sampling.sample_normal(ops.shape(x), seed_generator)


@register_serializable
class PropagatedNoiseEncoder(InputNoiseEncoder):
    """z = enc([x, ε]), plus Gaussian noise with a learned scale.

    Args:
        backbone: The network. Its input is `noise_dim` wider than x on the last axis.
        latent_dim: The dimension of the code.
        noise_dim: The number of standard normal values appended to the last axis of each input.
        embedding: A layer that is applied before the noise, such as a token Embedding.
        seed: The seed of the noise.
        output_noise: False gives the MINE paper's form, whose rate has no useful upper bound.

    Example:
        >>> encoder = mine_ib.PropagatedNoiseEncoder(keras.layers.Dense(8, "relu"), 2, noise_dim=4)
        >>> encoder.encode(np.eye(5)).shape
        (5, 2)
    """

    def __init__(
        self,
        backbone: keras.layers.Layer | None = None,
        latent_dim: int = 32,
        noise_dim: int = 64,
        embedding: keras.layers.Layer | None = None,
        seed: int | None = None,
        output_noise: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, latent_dim, embedding, seed, output_noise, **kwargs)
        self.noise_dim = check_count("noise_dim", noise_dim)

    def _apply_noise(self, x: Tensor, seed_generator: keras.random.SeedGenerator | None) -> Tensor:
        if seed_generator is None:
            return ops.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, self.noise_dim)])
        epsilon = sampling.sample_normal((*ops.shape(x)[:-1], self.noise_dim), seed_generator)
        return ops.concatenate([x, epsilon], axis=-1)
