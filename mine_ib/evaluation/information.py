"""Bounds on the rate and relevance of a trained encoder, from held-out samples."""

import math
from typing import Any

import keras
import numpy as np

from mine_ib.data import batching, dependence, input_checks
from mine_ib.evaluation import gaussian_rate, inner_noise, position_rate, sampled_rate
from mine_ib.evaluation.relevance import TaskEvaluator
from mine_ib.evaluation.reservoir import Reservoir
from mine_ib.evaluation.result import Information
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.ops.statistics import Estimate
from mine_ib.utils.checks import check_count, check_number
from mine_ib.utils.tensors import Nest, to_numpy, to_tensors

MAX_ROWS = 200_000
"""The limit on `max_rows`, whose cost is quadratic."""

MAX_ROWS_WITHOUT_DENSITY = 2500
"""The reservoir size for an encoder without a density, which encodes each sample many times."""

DRAWS_WITHOUT_DENSITY = 96
"""The codes per sample for such an encoder: three times the dimension of the fitted covariance."""

MAX_INPUT_DIM = 2048
"""The largest input whose additive-noise channel is bounded. That takes cubic time in its size."""


class TooFewRowsError(ValueError):
    """The data have too few independent samples for a standard error."""


def _concatenate_batches(*batches: np.ndarray) -> np.ndarray:
    if len({batch.shape[1:] for batch in batches}) > 1:
        raise ValueError("For an encoder with noise on its input, pad all batches to one length.")
    return np.concatenate(batches)


def evaluate_information(
    encoder: StochasticEncoder,
    x: Any,
    y: Nest = None,
    *,
    model: keras.Model | None = None,
    groups: Any = None,
    label_entropy: float | None = None,
    max_rows: int = 10_000,
    batch_size: int = 1000,
    seed: int = 0,
    source_summary: batching.StreamSummary | None = None,
) -> Information:
    """See `InformationBottleneck.information`. `model` supplies the decoder, loss and metrics.

    If `x` yields random views, `source_summary` describes the samples that they are views of.
    """
    if check_count("max_rows", max_rows, dependence.MIN_GROUPS) > MAX_ROWS:
        raise ValueError(f"`max_rows` is at most {MAX_ROWS:,}. Received: max_rows={max_rows}")
    if label_entropy is not None:
        check_number("label_entropy", label_entropy, -math.inf)
    rng = np.random.default_rng(seed)
    seed_generator = keras.random.SeedGenerator(int(rng.integers(2**31)))
    has_density = encoder.has_density
    size = max_rows if has_density else min(max_rows, MAX_ROWS_WITHOUT_DENSITY)
    reservoir = Reservoir(size, rng, _concatenate_batches)
    evaluator = (
        TaskEvaluator(model, max_rows, seed) if model is not None and model.compiled else None
    )
    summary = batching.StreamSummary()

    for inputs, labels in batching.iterate_batches(x, y, check_count("batch_size", batch_size)):
        code = encoder.draw_from_arrays(inputs, seed_generator)
        posterior: Any = ()
        if encoder.per_position:
            posterior = position_rate.summarize_positions(code, rng)
        elif has_density:
            posterior = to_numpy((code.mean, code.stddev))
        needs_inputs = encoder.has_inner_noise or not has_density
        reservoir.add_batch((posterior, inputs if needs_inputs else ()))
        if source_summary is None:
            summary.add_batch(inputs, labels)
        if labels is not None:
            if evaluator is None:
                raise ValueError("Evaluating `y` needs a loss. Call `compile`, or omit `y`.")
            evaluator.add_batch(code.z, labels)

    sample_groups, fingerprints = find_evaluation_groups(source_summary or summary, groups)
    indices, (posterior, inputs) = reservoir.select_rows()
    group_ids = sample_groups.ids[indices]
    check_group_count(group_ids)
    are_time_blocks = sample_groups.is_time_ordered
    fields: dict[str, Any] = {"rows": reservoir.row_count, "notes": sample_groups.notes}
    if evaluator and evaluator.sample_count:
        fields |= evaluator.compute_fields(label_entropy, sample_groups.ids)
    if encoder.per_position:
        fields |= position_rate.compute_position_fields(posterior, group_ids, rng, are_time_blocks)
        return Information(**fields)
    upper: Estimate | None
    if has_density:
        mean, stddev = posterior
        rates = gaussian_rate.compute_gaussian_rates(mean, stddev, group_ids, rng, are_time_blocks)
        if encoder.has_inner_noise:
            posteriors = (
                compute_posteriors(encoder, inputs, seed_generator, batch_size)
                for _ in range(inner_noise.DRAW_COUNT)
            )
            rates = inner_noise.subtract_inner_rate(rates, posteriors)
        lower, upper = rates.compute_bounds(group_ids)
        rate_cap = math.log(len(np.unique(fingerprints[indices])))
    else:
        draws = _sample_repeated_codes(encoder, inputs, seed_generator, batch_size)
        lower = sampled_rate.estimate_sampled_rate(draws, group_ids, rng)
        upper = _bound_input_channel(encoder, inputs, group_ids, rng, are_time_blocks)
        rate_cap = math.log((1 - 1 / sampled_rate.FOLD_COUNT) * len(group_ids))
    return Information(
        rate_lower=max(lower.value, 0.0),
        rate_upper=None if upper is None else max(upper.value, 0.0),
        rate_lower_stderr=lower.stderr,
        rate_upper_stderr=None if upper is None else upper.stderr,
        rate_cap=rate_cap,
        **fields,
    )


def find_evaluation_groups(
    summary: batching.StreamSummary, groups: Any
) -> tuple[dependence.SampleGroups, np.ndarray]:
    """`summary.find_groups`, undoing a sort by label, and with a warning for each note."""
    result, fingerprints = summary.find_groups(groups)
    if summary.label_keys and result.is_time_ordered:
        labels = np.concatenate(summary.label_keys)
        result = dependence.regroup_within_classes(result, np.concatenate(summary.sketches), labels)
    dependence.warn_about_rows(result.notes)
    return result, fingerprints


def check_group_count(group_ids: np.ndarray) -> int:
    """Return the number of distinct `group_ids`, if it suffices for a standard error."""
    group_count = len(np.unique(group_ids))
    if group_count < dependence.MIN_GROUPS:
        raise TooFewRowsError(
            f"Bounding the rate needs at least {dependence.MIN_GROUPS} distinct rows or groups. "
            f"Received: {group_count}"
        )
    return group_count


def compute_posteriors(
    encoder: StochasticEncoder, x: Any, seed_generator: keras.random.SeedGenerator, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of q(z|x) for each sample, for one draw of inner noise."""
    codes = (
        encoder.draw_from_arrays(inputs, seed_generator)
        for inputs, _ in batching.iterate_batches(x, None, batch_size)
    )
    means, stddevs = zip(*(to_numpy((code.mean, code.stddev)) for code in codes), strict=True)
    return np.concatenate(means), np.concatenate(stddevs)


def _sample_repeated_codes(
    encoder: StochasticEncoder, x: Nest, seed_generator: keras.random.SeedGenerator, batch_size: int
) -> np.ndarray:
    """Independent codes of shape (samples, `DRAWS_WITHOUT_DENSITY`, latent_dim)."""
    batches = [inputs for inputs, _ in batching.iterate_batches(x, None, batch_size)]
    draws = [
        np.concatenate([to_numpy(encoder.draw_from_arrays(b, seed_generator).z) for b in batches])
        for _ in range(DRAWS_WITHOUT_DENSITY)
    ]
    return np.stack(draws, axis=1)


def _bound_input_channel(
    encoder: StochasticEncoder,
    x: Nest,
    groups: np.ndarray,
    rng: np.random.Generator,
    are_time_blocks: bool,
) -> Estimate | None:
    """An upper bound on I(X; X + noise), and so on I(X;Z) by the data processing inequality."""
    channel = encoder.get_noisy_input(to_tensors(x))
    if channel is None or channel[0].shape[1] > MAX_INPUT_DIM:
        return None
    mean = to_numpy(channel[0])
    stddev = np.full_like(mean, channel[1])
    rates = gaussian_rate.compute_gaussian_rates(mean, stddev, groups, rng, are_time_blocks)
    return rates.compute_bounds(groups)[1]


def rate_bounds(encoder: StochasticEncoder, x: Any, **options: Any) -> Information:
    """Bound the rate of any encoder, such as that of a `Bottleneck` layer in your own model.

    Args:
        encoder: The encoder, for example `layer.encoder`.
        x: Its held-out inputs: arrays, or a batched dataset without labels. A per-position
            encoder also reads the Keras mask of a tensor.
        **options: `groups`, `max_rows`, `batch_size` and `seed`, as in
            `InformationBottleneck.information`.

    Returns:
        An `Information` without the fields that need labels.

    Example:
        >>> x = np.random.default_rng(0).standard_normal((500, 3))
        >>> result = mine_ib.rate_bounds(mine_ib.GaussianEncoder(None, 2), x)
        >>> result.rows, result.relevance
        (500, None)
    """
    x = encoder.pack_masks(batching.to_keras_input(x))
    if input_checks.is_array_data(x):
        input_checks.check_finite(x=x)
    return evaluate_information(encoder, x, **options)
