"""`fit_codec`, which samples an encoder's codes and fits a codebook of the requested size."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from mine_ib.compression.codebook import CodeBatch, Codebook
from mine_ib.compression.codec import Codec
from mine_ib.compression.mask_coder import MaskCoder
from mine_ib.compression.quantizer import Quantizer
from mine_ib.compression.quantizer_fit import QuantizerFitter, Rows, SizeTarget
from mine_ib.compression.source import CodeSource
from mine_ib.data import batching, input_checks
from mine_ib.evaluation.gaussian_rate import compute_gaussian_rates
from mine_ib.evaluation.reservoir import Reservoir
from mine_ib.models.bottleneck_model import INFERENCE_BATCH_SIZE
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.utils.checks import check_count, check_number
from mine_ib.utils.tensors import flatten_samples, to_numpy

MIN_SAMPLES = 16

MAX_ROWS = 50_000
"""The codes that are fitted. A per-position encoder still contributes `MIN_POSITION_SAMPLES`."""

MIN_POSITION_SAMPLES = 256

VALIDATION_FRACTION = 1 / 8
"""The samples that are held out from the components, to fit the tables and to measure the size."""

RATE_ROWS = 10_000
"""The rows on which the default size is bounded, as in `information`."""

RATE_MARGIN = 1.05
"""The default size relative to the rate. A real quantizer needs more bits than an ideal one."""

DEFAULT_LOG_WEIGHT_RANGE = (0.0, 6.0)
"""The default error is at most that of the encoder's noise, and at least an eighth of it."""

LOG_WEIGHT_RANGE = (-40.0, 40.0)
"""With `max_bytes`, the range reaches the precision of float32 in both directions."""

NOISE_COMPONENTS = 64
OUTPUT_COMPONENTS = 256
"""The default number of components. A linearized `output_function` needs smaller cells."""

DEFAULT_AXIS_VALUES = 2**23
MAX_AXIS_VALUES = 2**27
"""The default and the hard limit of components · latent_dim², which set the time and the memory."""

MAX_COMPONENTS = 4096
MAX_LATENT_DIM = 2048


def fit_codec(
    model: Any,
    x: Any,
    *,
    max_bytes: float | None = None,
    output_function: Callable[[np.ndarray], Any] | None = None,
    component_count: int | None = None,
    batch_size: int = INFERENCE_BATCH_SIZE,
    accept_gap: float | None = None,
    seed: int = 0,
) -> Codec:
    """Fit a codec to the codes of a trained encoder. The model is not changed.

    By default a stream takes about as many bits per sample as the rate of the sampled codes, and
    each code's error is scaled by its σ.

    Args:
        model: An `InformationBottleneck`, a `MultiViewBottleneck`, a `Bottleneck` layer, or an
            encoder with a density. Pass a model that hides an attribute, and not its encoder.
        x: Training inputs, as for `encode`. At most 50,000 random codes are used.
        max_bytes: The mean length of a message from `compress`, as measured on held-out samples of
            `x`. It may be fractional. Below 1, some messages are empty and accuracy falls steeply.
        output_function: With `max_bytes`, maps an array of codes to the values whose squared error
            is minimized, such as class probabilities. The codes lose what it does not depend on.
            Only the fit calls it. It does not apply to per-position codes.
        component_count: The maximum number of mixture components. More save bits on clustered
            codes, and take more time and space. The default is 64, or 256 with `output_function`.
        batch_size: The number of array rows per call of the encoder.
        accept_gap: As in `encode`. Each call of `compress` needs it too.
        seed: The seed of the subsample and of the initial components.

    Returns:
        A `Codec`.

    Example:
        >>> x = np.random.default_rng(0).normal(0, 9, (400, 3))
        >>> codec = mine_ib.fit_codec(mine_ib.GaussianEncoder(None, 2), x, max_bytes=2)
        >>> messages = codec.compress(x)
        >>> round(sum(map(len, messages)) / len(x)), codec.decompress(messages).shape
        (2, (400, 2))
    """
    source = CodeSource.from_model(model)
    if max_bytes is not None:
        check_number("max_bytes", max_bytes, above=True)
    if output_function is not None and (max_bytes is None or source.encoder.per_position):
        raise ValueError(
            "`output_function` needs `max_bytes`, and codes that are not per-position."
        )
    default_count = NOISE_COMPONENTS if output_function is None else OUTPUT_COMPONENTS
    component_count = _choose_component_count(component_count, default_count, source)
    rng = np.random.default_rng(check_count("seed", seed, 0))
    samples, min_shape = _sample_codes(source, x, batch_size, accept_gap, rng)

    scale = source.compute_scale(*samples.select_rows())
    if not source.has_sample_stddev:
        samples = samples._replace(stddev=None)
    mask_coder = MaskCoder.from_masks(samples.mask, min_shape) if len(min_shape) else None
    validation_count = int(VALIDATION_FRACTION * len(samples.codes))
    validation = batching.take_rows(samples, slice(validation_count))
    training = batching.take_rows(samples, slice(validation_count, None)).select_rows()
    if len(training.codes) < MIN_SAMPLES // 2 or not validation.mask.any():
        raise ValueError(f"`x` has too few unmasked positions. Received: {samples.mask.sum()}")
    training = batching.take_rows(training, rng.permutation(len(training.codes))[:MAX_ROWS])

    if max_bytes is None:
        target = _make_rate_target(samples.select_rows(), validation.select_rows(), scale, rng)
    else:
        target = _make_message_target(validation, mask_coder, max_bytes)
    fitter = QuantizerFitter(training, validation.select_rows(), scale, target, rng)
    if output_function is None:
        quantizer = fitter.fit_to_noise(component_count)
    else:
        quantizer = fitter.fit_to_outputs(
            component_count, lambda codes: _compute_outputs(output_function, codes, batch_size)
        )
    if max_bytes is not None and (size := target.measure_size(quantizer)) > max_bytes:
        raise ValueError(
            f"The smallest messages take {size:.3g} bytes on average, since a mask is stored "
            f"without loss. Received: max_bytes={max_bytes}"
        )
    codebook = Codebook(quantizer, mask_coder, source.compute_digest())
    return Codec(codebook, source, _list_output_layers(model))


def _list_output_layers(model: Any) -> list[keras.layers.Layer]:
    if not isinstance(model, InformationBottleneck):
        return []
    if not model.built:
        model.build(model.encoder.get_build_config()["input_shape"])
    return [model.decoder, *(model.target_scale.to_keras_layers() if model.target_scale else [])]


def _choose_component_count(requested: int | None, default: int, source: CodeSource) -> int:
    latent_dim = source.encoder.latent_dim
    if latent_dim > MAX_LATENT_DIM:
        raise ValueError(
            f"A codec supports a `latent_dim` of at most {MAX_LATENT_DIM}. "
            f"Received: latent_dim={latent_dim}"
        )
    if requested is None:
        return min(default, DEFAULT_AXIS_VALUES // latent_dim**2)
    limit = min(MAX_COMPONENTS, MAX_AXIS_VALUES // latent_dim**2)
    if check_count("component_count", requested) > limit:
        raise ValueError(
            f"`component_count` must be at most {limit} for latent_dim={latent_dim}. "
            f"Received: component_count={requested}"
        )
    return requested


def _sample_codes(
    source: CodeSource, x: Any, batch_size: int, accept_gap: float | None, rng: np.random.Generator
) -> tuple[CodeBatch, np.ndarray]:
    """Return shuffled samples with their noise, and the shape to pad decoded positions to."""
    # A released code takes its noise from system entropy, which `seed` must not reproduce.
    encode_batch = source.make_batch_encoder(None, accept_gap)
    x = source.prepare_inputs(x)
    if input_checks.is_array_data(x):
        x = batching.to_arrays(x)
        if (sample_count := batching.count_rows(x)) > MAX_ROWS:
            x = batching.take_rows(x, np.sort(rng.choice(sample_count, MAX_ROWS, replace=False)))
    generator = keras.random.SeedGenerator(int(rng.integers(2**31)))
    reservoir = Reservoir(MAX_ROWS, rng, batching.concatenate_padded)
    shapes = set()
    is_padded = False
    for inputs, _ in batching.iterate_batches(x, None, check_count("batch_size", batch_size)):
        batch = source.attach_noise(encode_batch(inputs), inputs, generator)
        shapes.add(batch.mask.shape[1:])
        is_padded |= not batch.mask.all()
        max_size = max(MAX_ROWS // math.prod(batch.mask.shape[1:]), MIN_POSITION_SAMPLES)
        reservoir.size = min(reservoir.size, max_size)
        reservoir.add_batch(batch)
    if reservoir.row_count < MIN_SAMPLES:
        raise ValueError(
            f"`x` must have at least {MIN_SAMPLES} samples. Received: {reservoir.row_count}"
        )
    min_shape = np.array(list(shapes), int).min(axis=0) * is_padded
    return reservoir.select_rows()[1], min_shape


def _make_rate_target(
    rows: Rows, validation: Rows, scale: np.ndarray, rng: np.random.Generator
) -> SizeTarget:
    """The bits per row in a stream, without masks, relative to the upper bound on the rate."""
    codes, stddev = batching.take_rows(rows, rng.permutation(len(rows.codes))[:RATE_ROWS])
    stddev = np.broadcast_to(scale, codes.shape) if stddev is None else stddev
    nats = compute_gaussian_rates(codes, stddev, np.arange(len(codes)), rng).upper.mean()
    batch = CodeBatch(*validation, np.ones(len(validation.codes), bool))

    def measure_bits(quantizer: Quantizer) -> float:
        chunks = Codebook(quantizer, None, b"").pack_chunks(batch)
        return 8 * sum(len(payload) for _, payload in chunks) / len(batch.codes)

    return SizeTarget(measure_bits, RATE_MARGIN * nats / math.log(2), DEFAULT_LOG_WEIGHT_RANGE)


def _make_message_target(
    validation: CodeBatch, mask_coder: MaskCoder | None, max_bytes: float
) -> SizeTarget:
    def measure_bytes(quantizer: Quantizer) -> float:
        messages = Codebook(quantizer, mask_coder, b"").pack_messages(validation)
        return sum(map(len, messages)) / len(messages)

    return SizeTarget(measure_bytes, max_bytes, LOG_WEIGHT_RANGE)


def _compute_outputs(
    output_function: Callable[[np.ndarray], Any], codes: np.ndarray, batch_size: int
) -> np.ndarray:
    outputs = batching.map_batches(output_function, codes, batch_size)
    matrix = to_numpy(flatten_samples(outputs)).astype(float)
    if len(matrix) != len(codes) or not np.isfinite(matrix).all():
        raise ValueError("`output_function` must return finite values, with one row for each code.")
    return matrix
