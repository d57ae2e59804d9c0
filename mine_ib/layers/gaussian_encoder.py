"""The encoder with a diagonal Gaussian posterior."""

from typing import Any

import keras
from keras import ops

from mine_ib.layers import gaussian_head, positions
from mine_ib.layers.encoders import Code, StochasticEncoder
from mine_ib.saving.serialization import register_serializable
from mine_ib.utils.checks import check_count, check_number
from mine_ib.utils.keras_internals import get_mask
from mine_ib.utils.tensors import Nest, Tensor, make_symbolic_inputs


@register_serializable
class GaussianEncoder(StochasticEncoder):
    """z = μ(x) + σ(x)·ε, the encoder whose rate has tight lower and upper bounds.

    Args:
        backbone: Any layer or model that maps the input to features, or None for the input itself.
        latent_dim: The dimension of the code.
        stddev: A fixed σ. By default σ is learned for each sample and latent dimension.
        stddev_rank: The rank of the linear map to σ. A low rank saves time for wide codes.
        seed: The seed of the noise.
        per_position: Give each token or cell its own code. Features of shape (samples,
            *positions, channels) then give codes of shape (samples, *positions, latent_dim). The
            codes keep the features' Keras mask, and are zero at masked positions.

    Example:
        >>> encoder = GaussianEncoder(keras.layers.Dense(8, "relu"), latent_dim=2)
        >>> mean, stddev = encoder.posterior(ops.ones((5, 3)))
        >>> tuple(mean.shape)
        (5, 2)
        >>> GaussianEncoder(None, 2, per_position=True).encode(np.ones((5, 7, 3))).shape
        (5, 7, 2)
    """

    has_density = True

    def __init__(
        self,
        backbone: keras.layers.Layer | None = None,
        latent_dim: int = 32,
        stddev: float | None = None,
        stddev_rank: int = gaussian_head.DEFAULT_STDDEV_RANK,
        seed: int | None = None,
        per_position: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, latent_dim, seed, **kwargs)
        self.per_position = self.supports_masking = bool(per_position)
        self.stddev = None if stddev is None else check_number("stddev", stddev, above=True)
        self.stddev_rank = check_count("stddev_rank", stddev_rank)
        self.stddev_head = (
            [] if stddev else gaussian_head.make_stddev_layers(latent_dim, stddev_rank)
        )

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if not self.per_position:  # The digests of stored sweeps cover the config without this key.
            config.pop("per_position", None)
        return config

    def build(self, input_shape: Nest) -> None:
        self._compute_posterior(self.features(make_symbolic_inputs(input_shape), training=False))

    def compute_output_shape(self, input_shape: Nest) -> tuple[int | None, ...]:
        if not self.per_position:
            return super().compute_output_shape(input_shape)
        features = self.features(make_symbolic_inputs(input_shape), training=False)
        return (*features.shape[:-1], self.latent_dim)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches the mask of the features, which can differ from the input's.

    def features(self, x: Nest, training: bool) -> Tensor:
        """The backbone's output. It is flattened unless `per_position` is set."""
        if not self.per_position:
            return super().features(x, training)
        if self.backbone is not None:
            x = positions.call_with_mask(self.backbone, x, training)
        return positions.check_features(x)

    def center(self, x: Nest) -> Tensor:
        features = self.features(x, training=False)
        return positions.fill_masked(self.mean_head(features), self._get_mask(features))

    def posterior(self, x: Nest) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of q(Z|X) in inference mode.

        Args:
            x: A batch of inputs.

        Returns:
            Two tensors with the shape of the code. They are 0 and 1 at masked positions.
        """
        x = keras.tree.map_structure(ops.convert_to_tensor, x)
        if not self.built:
            self(x)
        return self._compute_posterior(self.features(x, training=False))

    @property
    def heads(self) -> list[keras.layers.Layer]:
        return [self.mean_head, *self.stddev_head]

    def draw(self, x: Nest, stream: keras.random.SeedGenerator, training: bool = False) -> Code:
        features = self.features(x, training)
        mask = self._get_mask(features)
        code = gaussian_head.sample_code(x, *self._compute_posterior(features), stream)
        return code._replace(z=positions.fill_masked(code.z, mask), mask=mask)

    def _get_mask(self, features: Tensor) -> Tensor:
        mask = get_mask(features) if self.per_position else None
        return None if mask is None else ops.cast(mask, "bool")

    def _compute_posterior(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean_head(features)
        if self.stddev is None:
            stddev = gaussian_head.compute_stddev(self.stddev_head, features)
        else:
            stddev = self.stddev * ops.ones_like(mean)
        mask = self._get_mask(features)
        return positions.fill_masked(mean, mask), positions.fill_masked(stddev, mask, 1.0)
