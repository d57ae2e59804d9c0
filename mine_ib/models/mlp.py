"""The MLP bottleneck that the commands, the table estimators and the experiments train."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from mine_ib.data import input_checks
from mine_ib.datasets import Dataset
from mine_ib.layers.decoders import GaussianDecoder, GaussianNLL
from mine_ib.layers.gaussian_encoder import GaussianEncoder
from mine_ib.layers.noise_encoders import AdditiveNoiseEncoder, PropagatedNoiseEncoder
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.utils.checks import check_count, check_number, create_by_name

MIN_EPOCHS = 8
MAX_EPOCHS = 100
MIN_STEPS = 1500
"""The default epoch count gives about this many steps, within `MIN_EPOCHS` and `MAX_EPOCHS`."""

MAX_WEIGHTS = 10**9
"""Larger networks raise an error before their weights can exhaust the memory."""

INPUT_STDDEV = 0.3
"""The root mean square of the scaled columns' standard deviations, as of pixels in [0, 1]."""

MAX_SCALING_ROWS = 20_000
"""The subsample that estimates the columns' variances, which bounds the time and memory."""

DECODER_INIT_SCALE = 0.1
"""The decoder's initial variance, relative to Glorot's. Large initial logits would spread the codes
in random directions early in training."""


def compute_input_scaling(x: np.ndarray) -> tuple[list[float], list[float]]:
    """A factor and an offset for each column of `x`, which map all to ranges of equal length.

    Unlike standardisation, this does not amplify a pixel that is almost always 0. Each range
    contains 0, and an input of 0 maps to 0, since networks learn better from sparse inputs.
    """
    flat = x.reshape(len(x), -1)
    sample = flat[:: len(flat) // MAX_SCALING_ROWS + 1]
    low = flat.min(axis=0).astype(float)
    high = flat.max(axis=0).astype(float)
    span = high - low
    is_varying = span > input_checks.MIN_VARIATION
    factor = is_varying / np.where(is_varying, span, 1.0)
    stddev = math.sqrt(np.mean((sample.var(axis=0, dtype=float) * factor**2)[is_varying]))
    factor *= INPUT_STDDEV / (stddev or 1.0)
    return factor.tolist(), (-np.clip(0, low, high) * factor).tolist()


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A model factory: calling it with β returns a compiled model, as `sweep` requires.

    It holds statistics of the data and no samples, so it is cheap to send to workers. A sweep's
    columns.json stores the field names. The fields that are not listed here are passed to the
    encoder and to `InformationBottleneck`.

    Attributes:
        input_shape: The shape of one sample.
        input_moments: The scale and the offset of the `Rescaling` layer.
        classes: The number of classes, or None for a regression.
        target_moments: The mean and the standard deviation of a regression's target.
        steps_per_epoch: With `epochs`, the length of the cosine decay of `learning_rate`.
        hidden: The widths of the hidden layers.
    """

    input_shape: tuple[int, ...]
    input_moments: tuple[Any, Any]
    classes: int | None
    target_moments: tuple[float, float]
    steps_per_epoch: int
    epochs: int
    hidden: Sequence[int] = (256, 256)
    latent_dim: int = 32
    dropout: float = 0.0
    batch_norm: bool = False
    encoder: str = "gaussian"
    penalty: Any = "mine"
    critic: Any = None
    learning_rate: float = 1e-3
    max_gap: float | None = None
    hide_weight: float | None = None
    given_label: bool = False

    @classmethod
    def from_data(
        cls, data: Dataset, batch_size: int = 100, epochs: int | None = None, **options: Any
    ) -> ModelConfig:
        """The config for `data.train`. `options` sets the remaining fields."""
        x, y = data.train
        steps = math.ceil(len(x) / check_count("batch_size", batch_size, 2))
        if epochs is None:
            epochs = min(max(MIN_EPOCHS, MIN_STEPS // steps), MAX_EPOCHS)
        return cls(
            input_shape=x.shape[1:],
            input_moments=compute_input_scaling(x),
            classes=data.classes and len(data.classes),  # type: ignore[arg-type]
            target_moments=(float(y.mean(dtype=float)), float(y.std(dtype=float)) or 1.0),
            steps_per_epoch=steps,
            epochs=check_count("epochs", epochs),
            **options,
        )

    def __call__(
        self,
        beta: float | None = None,
        target_rate: float | None = None,
        input_layer: keras.layers.Layer | None = None,
    ) -> InformationBottleneck:
        """Build and compile a model. `input_layer` maps its inputs to `input_shape`."""
        widths = [math.prod(self.input_shape), *(check_count("hidden", n) for n in self.hidden)]
        if sum(map(math.prod, itertools.pairwise([*widths, self.latent_dim]))) > MAX_WEIGHTS:
            raise ValueError(f"The limit is {MAX_WEIGHTS:,} weights. Received: layers of {widths}")
        if self.classes:
            kernel = keras.initializers.VarianceScaling(DECODER_INIT_SCALE, "fan_avg", "uniform")
            decoder = keras.layers.Dense(self.classes, kernel_initializer=kernel)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        else:
            decoder = GaussianDecoder(1, *self.target_moments)
            loss = GaussianNLL()
        model = InformationBottleneck(
            self._build_encoder(input_layer),
            decoder,
            beta,
            self.penalty,
            self.critic,
            target_rate,
            max_gap=self.max_gap,
            hide_weight=self.hide_weight,
            given_label=self.given_label,
        )
        rate = check_number("learning_rate", self.learning_rate, above=True)
        decay = keras.optimizers.schedules.CosineDecay(rate, self.epochs * self.steps_per_epoch)
        metrics = ["accuracy"] if self.classes else None
        model.compile(keras.optimizers.Adam(decay), loss, metrics=metrics)
        return model

    def build_layers(self) -> tuple[list[keras.layers.Layer], list[keras.layers.Layer]]:
        """Build the input scaling layers and the hidden layers."""
        scaling = [keras.layers.Flatten(), keras.layers.Rescaling(*self.input_moments)]
        hidden = []
        for width in self.hidden:
            hidden.append(keras.layers.Dense(width))
            hidden += [keras.layers.BatchNormalization()] * self.batch_norm + [keras.layers.ReLU()]
            hidden += [keras.layers.Dropout(self.dropout)] * bool(self.dropout)
        return scaling, hidden

    def _build_encoder(self, input_layer: keras.layers.Layer | None) -> Any:
        scaling, hidden = self.build_layers()
        if input_layer is not None:
            scaling.insert(0, input_layer)

        def build_noise_encoder(cls: Any, output_noise: bool = True) -> Any:
            backbone = keras.Sequential(hidden) if hidden else None
            embedding = keras.Sequential(scaling)
            return cls(backbone, self.latent_dim, embedding=embedding, output_noise=output_noise)

        factories = {
            "gaussian": lambda: GaussianEncoder(
                keras.Sequential(scaling + hidden), self.latent_dim
            ),
            "additive": lambda: build_noise_encoder(AdditiveNoiseEncoder),
            "propagated": lambda: build_noise_encoder(PropagatedNoiseEncoder),
            "paper-additive": lambda: build_noise_encoder(AdditiveNoiseEncoder, False),
            "paper-propagated": lambda: build_noise_encoder(PropagatedNoiseEncoder, False),
        }
        return create_by_name("encoder", self.encoder, factories)
