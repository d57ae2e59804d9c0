"""The codes that a codec compresses: an encoder's means, or a fair model's released codes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from mine_ib.compression.codebook import CodeBatch
from mine_ib.data import batching, input_checks
from mine_ib.fairness.constraint import FairnessConstraint
from mine_ib.fairness.record import compute_weights_digest
from mine_ib.fairness.release import release_codes
from mine_ib.layers import gaussian_head, positions
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.layers.gaussian_encoder import GaussianEncoder
from mine_ib.models import export
from mine_ib.ops import sampling
from mine_ib.utils.checks import check_count
from mine_ib.utils.tensors import Nest, to_numpy, to_tensors

MERGED_ROWS = 8192
"""Batches are merged up to this many rows, which amortizes the quantizer and a chunk's header."""

RELEASE_ERROR_VARIANCE = 0.1
"""Released codes already hold their noise. Quantization may add this fraction of its variance."""

MIN_SIGNAL_FRACTION = 1e-6
"""The lower limit of the fraction of a released dimension's variance that is not noise."""


@dataclasses.dataclass(frozen=True)
class CodeSource:
    """An encoder, and the constraint of its model if that hides an attribute."""

    encoder: StochasticEncoder
    fairness: FairnessConstraint | None = None

    @classmethod
    def from_model(cls, model: Any) -> CodeSource:
        is_encoder = isinstance(model, StochasticEncoder)
        encoder = model if is_encoder else getattr(model, "encoder", None)
        if not isinstance(encoder, StochasticEncoder):
            raise TypeError(
                "`model` must be a bottleneck model, a Bottleneck layer or a stochastic encoder. "
                "For a table estimator, pass its `model_` with the inputs `inputs_(frame)`. "
                f"Received: model={type(model).__name__}"
            )
        if not encoder.has_density:
            raise ValueError(
                "A codec needs an encoder with a density, whose noise sets the precision. "
                f"Received: {type(encoder).__name__} without one"
            )
        return cls(encoder, getattr(model, "hiding", None))

    @property
    def has_sample_stddev(self) -> bool:
        """Whether the quantizer reads each sample's σ. It is random, or not released, otherwise."""
        return not (self.fairness or self.encoder.has_inner_noise)

    def compute_digest(self) -> bytes:
        return bytes.fromhex(compute_weights_digest(self.encoder.weights))

    def prepare_inputs(self, x: Any) -> Any:
        x = self.encoder.pack_masks(batching.to_keras_input(x))
        if input_checks.is_array_data(x):
            input_checks.check_finite(x=x)
        return x

    def iterate_codes(
        self, x: Any, batch_size: int, seed: int | None = None, accept_gap: float | None = None
    ) -> Iterator[CodeBatch]:
        encode_batch = self.make_batch_encoder(seed, accept_gap)
        x = self.prepare_inputs(x)
        batches = batching.iterate_batches(x, None, check_count("batch_size", batch_size))
        return merge_batches(encode_batch(inputs) for inputs, _ in batches)

    def make_batch_encoder(
        self, seed: int | None, accept_gap: float | None
    ) -> Callable[[Nest], CodeBatch]:
        """Return the function from a batch of arrays to what is compressed."""
        encoder = self.encoder
        policy = self.fairness and self.fairness.authorize_release(accept_gap)
        generator = None if seed is None else sampling.make_seed_generator(seed)
        unused_noise = keras.random.SeedGenerator(0)

        def encode_batch(inputs: Nest) -> CodeBatch:
            if self.has_sample_stddev:
                code = encoder.draw_from_arrays(inputs, unused_noise)
                return CodeBatch(*positions.to_masked_posterior(code))
            if policy:
                codes = to_numpy(release_codes(encoder, to_tensors(inputs), policy, generator))
            else:
                codes = to_numpy(encoder.draw_from_arrays(inputs, None).z)
            return CodeBatch(codes, None, np.ones(len(codes), bool))

        return encode_batch

    def attach_noise(self, batch: CodeBatch, inputs: Nest, generator: Any) -> CodeBatch:
        """Give a batch without σ the magnitude of its noise, for `compute_scale`."""
        if self.has_sample_stddev:
            return batch
        code = self.encoder.draw_from_arrays(inputs, generator)
        mean, stddev = to_numpy((code.mean, code.stddev))
        inner_noise = 0.0 if self.fairness else mean - batch.codes
        return batch._replace(stddev=np.hypot(stddev, inner_noise))

    def compute_scale(self, codes: np.ndarray, stddev: Any) -> np.ndarray:
        """Return the typical error that each dimension tolerates, from rows of `attach_noise`."""
        variances = np.square(stddev, dtype=float)
        if self.has_sample_stddev:
            return np.mean(1 / variances, axis=0) ** -0.5
        noise = variances.mean(axis=0)
        if not self.fairness:
            return np.sqrt(noise)
        # The information that an error removes is proportional to the signal's fraction.
        signal_fraction = 1 - noise / np.maximum(codes.var(axis=0, dtype=float), noise)
        signal_fraction = np.maximum(signal_fraction, MIN_SIGNAL_FRACTION)
        return np.sqrt(RELEASE_ERROR_VARIANCE * noise / signal_fraction)

    def build_keras_model(self, accept_gap: float | None) -> keras.Model:
        """See `Codec.export_encoder`."""
        encoder = self.encoder
        sampler = self.fairness and export.build_sampler(encoder, self.fairness, accept_gap)
        input_shape = encoder.get_build_config()["input_shape"]
        model = export.build_predictor(input_shape, encoder, sampler, [])
        outputs = {"codes": model.output}
        has_stddev_head = isinstance(encoder, GaussianEncoder) and encoder.stddev_head
        if has_stddev_head and self.has_sample_stddev and not encoder.per_position:
            features = encoder.features(model.input, training=False)
            outputs["codes"] = encoder.mean_head(features)
            outputs["stddev"] = gaussian_head.compute_stddev(encoder.stddev_head, features)
        return keras.Model(model.input, outputs)


def _concatenate_batches(batches: list[CodeBatch]) -> CodeBatch:
    fields = zip(*batches, strict=True)
    return CodeBatch(*(None if f[0] is None else batching.concatenate_padded(*f) for f in fields))  # type: ignore[arg-type]


def merge_batches(batches: Iterable[CodeBatch]) -> Iterator[CodeBatch]:
    pending: list[CodeBatch] = []
    row_count = 0
    for batch in batches:
        pending.append(batch)
        row_count += batch.mask.size
        if row_count >= MERGED_ROWS:
            yield _concatenate_batches(pending)
            pending, row_count = [], 0
    if pending:
        yield _concatenate_batches(pending)
