"""Statistics networks T(x, z) that score pairs of any two tensors.

A critic is any Keras layer or model that maps the list `[x, z]` to one score per sample.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mine_ib.ops import sampling
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.utils.checks import check_count, check_layer, check_number, create_by_name
from mine_ib.utils.tensors import Nest, Tensor, apply_layers, flatten_samples

NORM_EPSILON = 1e-12
"""Added to a squared norm, so that normalizing a zero embedding is finite."""


def make_dense_layers(
    hidden: Sequence[int], activation: str, output_dim: int, initializer: str = "glorot_uniform"
) -> list[keras.layers.Dense]:
    """The float32 layers of an MLP. `initializer` applies to the kernel of the output layer."""
    layers = [
        keras.layers.Dense(check_count("hidden", n), activation, dtype="float32") for n in hidden
    ]
    output_layer = keras.layers.Dense(output_dim, kernel_initializer=initializer, dtype="float32")
    return [*layers, output_layer]


def build_dense_layers(layers: Sequence[keras.layers.Dense], input_dim: int) -> None:
    for layer in layers:
        layer.build((None, input_dim))
        input_dim = layer.units


def _count_features(shapes: Nest) -> int:
    sizes = keras.tree.map_shape_structure(lambda shape: math.prod(shape[1:]), shapes)
    return sum(keras.tree.flatten(sizes))


@register_serializable
class ConcatCritic(Float32Layer):
    """An MLP on the concatenation of x and z, as in the MINE paper.

    Args:
        hidden: The widths of the hidden layers.
        activation: The hidden layers' activation.
        stddevs: The standard deviations of training noise on the input and on each hidden layer.
        seed: The seed of that noise.

    Example:
        >>> critic = mine_ib.ConcatCritic(hidden=(16,))
        >>> tuple(critic([keras.ops.ones((5, 3)), keras.ops.ones((5, 2))]).shape)
        (5,)
    """

    def __init__(
        self,
        hidden: Sequence[int] = (128, 128),
        activation: str = "relu",
        stddevs: Sequence[float] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if stddevs is not None and len(stddevs) != len(hidden) + 1:
            raise ValueError(
                f"`stddevs` requires {len(hidden) + 1} values: one for the input and one for each "
                f"hidden layer. Received: stddevs={stddevs}"
            )
        self.hidden = list(hidden)
        self.activation = activation
        self.stddevs = stddevs and [check_number("stddevs", s) for s in stddevs]
        self.seed = seed
        self.seed_generator = sampling.ReplicaSeedGenerator(seed)
        self.network = make_dense_layers(hidden, activation, 1)

    @classmethod
    def paper(cls, **kwargs: Any) -> ConcatCritic:
        """The noisy 512-512 ELU network of the paper's bottleneck experiment."""
        return cls((512, 512), "elu", (0.3, 0.5, 0.5), **kwargs)

    def build(self, input_shape: Nest) -> None:
        build_dense_layers(self.network, _count_features(input_shape))

    def call(self, pair: Sequence[Nest], training: bool = False) -> Tensor:
        hidden = flatten_samples(pair)
        for index, layer in enumerate(self.network):
            if training and self.stddevs:
                noise = sampling.sample_normal(ops.shape(hidden), self.seed_generator)
                hidden = hidden + self.stddevs[index] * noise
            hidden = layer(hidden)
        return hidden[:, 0]


@register_serializable
class SeparableCritic(Float32Layer):
    """T(x, z) = f(x)·g(z), which scores all pairs of a batch in one matrix product.

    Args:
        hidden: The widths of the hidden layers of f and of g.
        embedding_dim: The width of their outputs.
        activation: The hidden layers' activation.

    Example:
        >>> critic = mine_ib.SeparableCritic(hidden=(16,))
        >>> tuple(critic([keras.ops.ones((5, 3)), keras.ops.ones((5, 2))]).shape)
        (5,)
    """

    def __init__(
        self,
        hidden: Sequence[int] = (128, 128),
        embedding_dim: int = 32,
        activation: str = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.hidden = list(hidden)
        self.embedding_dim = check_count("embedding_dim", embedding_dim)
        self.activation = activation
        self.x_network = make_dense_layers(hidden, activation, embedding_dim)
        self.z_network = make_dense_layers(hidden, activation, embedding_dim)

    def build(self, input_shape: Nest) -> None:
        build_dense_layers(self.x_network, _count_features(input_shape[0]))
        build_dense_layers(self.z_network, _count_features(input_shape[1]))

    def embed(self, x: Nest, z: Nest) -> tuple[Tensor, Tensor]:
        """The embeddings f(x) and g(z), each of shape (samples, embedding_dim)."""
        x_embedding = apply_layers(self.x_network, flatten_samples(x))
        return x_embedding, apply_layers(self.z_network, flatten_samples(z))

    def call(self, pair: Sequence[Nest]) -> Tensor:
        f, g = self.embed(*pair)
        return ops.sum(f * g, axis=-1)


@register_serializable
class CosineCritic(SeparableCritic):
    """T(x, z) = scale·cos(f(x), g(z)): a separable critic for maximising MI.

    Its scores are bounded, so the gradient has low variance at any MI, whereas single pairs
    dominate that of an unbounded critic. In exchange, the MI bound cannot exceed 2·scale nats.

    Args:
        hidden: The widths of the hidden layers of f and of g. By default both are linear.
        embedding_dim: The width of their outputs.
        activation: The hidden layers' activation.
        scale: The maximum score.

    Example:
        >>> critic = mine_ib.CosineCritic(hidden=(16,))
        >>> tuple(critic([keras.ops.ones((5, 3)), keras.ops.ones((5, 2))]).shape)
        (5,)
    """

    def __init__(
        self,
        hidden: Sequence[int] = (),
        embedding_dim: int = 64,
        activation: str = "relu",
        scale: float = 3.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden, embedding_dim, activation, **kwargs)
        self.scale = check_number("scale", scale, above=True)

    def embed(self, x: Nest, z: Nest) -> tuple[Tensor, Tensor]:
        f, g = (
            vectors * ops.rsqrt(ops.sum(ops.square(vectors), axis=1, keepdims=True) + NORM_EPSILON)
            for vectors in super().embed(x, z)
        )
        return self.scale * f, g


def get_critic(critic: str | keras.layers.Layer) -> keras.layers.Layer:
    if not isinstance(critic, str):
        return check_layer("critic", critic)
    choices = {"concat": ConcatCritic, "paper": ConcatCritic.paper, "separable": SeparableCritic}
    return create_by_name("critic", critic, choices)
