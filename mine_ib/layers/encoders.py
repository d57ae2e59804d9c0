"""The base class of stochastic encoders q(Z|X), and the batch of codes that they sample."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.layers import BatchNormalization, Dense

from mine_ib.data import batching
from mine_ib.ops import sampling
from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.checks import check_count, check_layer
from mine_ib.utils.keras_internals import attach_mask, flatten_layers, get_mask
from mine_ib.utils.tensors import Nest, Tensor, make_symbolic_inputs, to_numpy, to_tensors


class Code(NamedTuple):
    """One sampled code per sample of a batch, with the inputs that a penalty may require.

    Attributes:
        x: The encoder's input.
        z: The codes, of shape (samples, latent_dim).
        mean: The mean of q(z|x). Encoders with a density only.
        stddev: The standard deviation of q(z|x). Encoders with a density only.
        noise: (z - mean) / stddev, without rounding error. Encoders with a density only.
        second: An independent second code per sample, if the penalty sets `needs_second_draw`.
        y: The labels, inside `InformationBottleneck`, if the penalty sets `needs_labels`.
        mask: For a per-position encoder, whose tensors have shape (samples, *positions,
            latent_dim), the Keras mask of the positions or None. A penalty receives a sample of
            the unmasked positions as its rows.

    Example:
        >>> encoder = mine_ib.GaussianEncoder(None, 2)
        >>> code = encoder.draw(keras.ops.ones((5, 3)), keras.random.SeedGenerator(0))
        >>> tuple(code.stddev.shape)
        (5, 2)
    """

    x: Nest
    z: Tensor
    mean: Tensor = None
    stddev: Tensor = None
    noise: Tensor = None
    second: Tensor = None
    y: Tensor = None
    mask: Tensor = None


class _MaskedInputs(NamedTuple):
    """Inputs, and the Keras masks of their leaves by index, which slicing into batches keeps."""

    values: Nest
    masks: dict[int, Tensor]


class StochasticEncoder(Float32Layer):
    """The base class of encoders q(Z|X): a backbone and a linear map to `latent_dim` units.

    A subclass implements `draw`. It also overrides `center` unless its noise-free code is that
    linear map. If q(z|x) is a diagonal Gaussian, it sets `has_density` and fills `mean`, `stddev`
    and `noise` in each `Code`, which enables every penalty, `target_rate` and tight bounds. If that
    Gaussian depends on further noise, such as input noise, it also sets `has_inner_noise`.

    Calling an encoder returns a sampled code in training and the noise-free code otherwise. The
    rate bounds do not apply to the noise-free code, so call `encode` to export codes.

    Args:
        backbone: Any layer or model that maps the input to features, or None for the input itself.
        latent_dim: The dimension of the code.
        seed: The seed of the noise.

    Example:
        >>> class Uniform(mine_ib.StochasticEncoder):
        ...     def draw(self, x, stream, training=False):
        ...         mean = self.mean_head(self.features(x, training))
        ...         noise = keras.random.uniform(keras.ops.shape(mean), -1, 1, seed=stream)
        ...         return mine_ib.Code(x, mean + noise)
        >>> Uniform(None, 2).encode(np.eye(5)).shape
        (5, 2)
    """

    has_density = False
    has_inner_noise = False
    per_position = False

    MAX_LATENT_DIM = 8192
    """Evaluation fits full covariance matrices, whose memory is quadratic in `latent_dim`."""

    GAUSSIAN_KERNEL_SCALE = 0.04
    """The initial variance scale of `mean_head` in an encoder with a density. A larger one starts
    at a high rate of irrelevant information, which training removes only partly."""

    def __init__(
        self,
        backbone: keras.layers.Layer | None = None,
        latent_dim: int = 32,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.backbone = None if backbone is None else check_layer("backbone", backbone)
        self.latent_dim = check_count("latent_dim", latent_dim)
        if latent_dim > self.MAX_LATENT_DIM:
            raise ValueError(
                f"`latent_dim` must be at most {self.MAX_LATENT_DIM}. "
                f"Received: latent_dim={latent_dim}"
            )
        self.seed = seed
        self.noise_source = sampling.NoiseSource(seed)
        kernel_scale = self.GAUSSIAN_KERNEL_SCALE if self.has_density else 1.0
        initializer = keras.initializers.VarianceScaling(kernel_scale, "fan_avg", "uniform")
        self.mean_head = Dense(
            self.latent_dim, kernel_initializer=initializer, dtype="float32", name="mean"
        )

    def center(self, x: Nest) -> Tensor:
        """The noise-free code, which `predict` uses."""
        return self.mean_head(self.features(x, training=False))

    def draw(self, x: Nest, stream: keras.random.SeedGenerator, training: bool = False) -> Code:
        """Sample one code per input from the seed generator `stream`.

        `training` is passed to the backbone.
        """
        raise NotImplementedError

    def default_penalty(self) -> Any:
        """The penalty that `penalty="mine"` selects for this encoder, or None for the default."""
        return None

    def get_noisy_input(self, x: Nest) -> tuple[Tensor, float] | None:
        """The matrix v and the σ for which the code is a function of v + σ·ε, or None."""
        return None

    @property
    def heads(self) -> list[keras.layers.Layer]:
        """The layers between the backbone and the code."""
        return [self.mean_head]

    def encode(
        self, x: Any, *, sample: bool = True, batch_size: int = 1000, seed: int | None = None
    ) -> np.ndarray:
        """The code of each sample. See `InformationBottleneck.encode`."""
        encode_batch = self.make_batch_encoder(sample, seed)
        return batching.map_batches(encode_batch, self.pack_masks(x), batch_size)

    def pack_masks(self, x: Any) -> Any:
        """Return `x` in a form whose batches give `draw_from_arrays` the masks of its tensors."""
        leaves = keras.tree.flatten(x) if self.per_position else []
        masks = {i: mask for i, leaf in enumerate(leaves) if (mask := get_mask(leaf)) is not None}
        return _MaskedInputs(x, masks) if masks else x

    def make_batch_encoder(self, sample: bool, seed: int | None) -> Callable[[Nest], np.ndarray]:
        """The function that `encode` applies to each batch of arrays."""
        seed_generator = sampling.make_seed_generator(seed) if sample else None

        def encode_batch(inputs: Nest) -> np.ndarray:
            code = self.draw_from_arrays(inputs, seed_generator)
            if sample and seed is None and self.has_density:
                mean, stddev, mask = to_numpy((code.mean, code.stddev, code.mask))
                stddev = stddev if mask is None else stddev * mask[..., None]
                return sampling.sample_from_entropy(mean, stddev).astype(np.float32)
            return to_numpy(code.z)

        return encode_batch

    def draw_from_arrays(
        self, arrays: Nest, seed_generator: keras.random.SeedGenerator | None
    ) -> Code:
        """`draw` for a batch of NumPy arrays. `seed_generator=None` gives the noise-free code."""
        x = to_tensors(arrays)
        if isinstance(x, _MaskedInputs):
            x, masks = x
            for index, mask in masks.items():
                attach_mask(keras.tree.flatten(x)[index], mask)
        if not self.built:
            self(x)
        code = Code(x, self.center(x)) if seed_generator is None else self.draw(x, seed_generator)
        if not np.isfinite(to_numpy(code.z)).all():
            raise ValueError(
                "The encoder's output is not finite. Scale the inputs, or train again."
            )
        return code

    def call(self, x: Nest, training: bool = False) -> Tensor:
        if training:
            return self.draw(x, self.noise_source.training_generator, training=True).z
        return self.center(x)

    def build(self, input_shape: Nest) -> None:
        self.center(make_symbolic_inputs(input_shape))

    def compute_output_shape(self, input_shape: Nest) -> tuple[int | None, ...]:
        return (None, self.latent_dim)

    def differs_in_training(self, as_frozen: bool = False) -> bool:
        """Whether a layer such as dropout or batch normalisation changes q(z|x) in training mode.

        With `as_frozen=True`, batch normalisation layers that are not trainable are ignored.
        """
        return any(
            _has_training_behavior(layer)
            for layer in flatten_layers(self)
            if layer is not self
            and not (as_frozen and type(layer) is BatchNormalization and not layer.trainable)
        )

    def features(self, x: Nest, training: bool) -> Tensor:
        """The backbone's output, flattened to shape (samples, features)."""
        features = x if self.backbone is None else self.backbone(x, training=training)
        if keras.tree.is_nested(features) or None in tuple(features.shape[1:]):
            shape = keras.tree.map_structure(lambda t: tuple(t.shape), features)
            raise ValueError(
                "`backbone` must return one tensor with a fixed size per sample: concatenate "
                "multiple outputs, and pool a sequence or use a GaussianEncoder with "
                f"per_position=True. Received: shape={shape}"
            )
        if len(features.shape) == 2:
            return features
        return ops.reshape(features, (-1, math.prod(features.shape[1:])))


def _has_training_behavior(layer: keras.layers.Layer) -> bool:
    """Whether the output of `layer` can depend on its `training` argument."""
    if not type(layer).__module__.startswith("keras."):
        return "training" in inspect.signature(layer.call).parameters
    if isinstance(layer, BatchNormalization | keras.layers.SpectralNormalization):
        return True
    is_random = any(isinstance(v, keras.random.SeedGenerator) for v in vars(layer).values())
    rates = [
        getattr(layer, n) for n in ("rate", "dropout", "recurrent_dropout") if hasattr(layer, n)
    ]
    return is_random and (any(rates) or not rates)
