"""Bounds on I(X;Z) given the mask, for a code with independent noise at each position."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from mine_ib.data import dependence
from mine_ib.evaluation import contrastive, gaussian_rate
from mine_ib.layers import positions
from mine_ib.layers.encoders import Code
from mine_ib.ops import device_mixtures
from mine_ib.ops.statistics import compute_grouped_mean

MAX_STORED_VALUES = 1024
"""The code values of one sample that each bound reads. This limits the memory use."""

MAX_POSITIONS = 32_000
"""The approximate number of positions, over all samples, that the upper bound evaluates."""

POSITION_BLOCK_SIZE = 8000
"""The positions that share one fitted marginal, whose cost is quadratic in their number."""

SAMPLE_BLOCK_SIZE = 1000
"""The samples that the lower bound compares at once. It cannot exceed the logarithm of this."""


@dataclasses.dataclass(frozen=True)
class SamplePositions:
    """The posteriors of one sample, as arrays of shape (2, positions, latent_dim): μ and σ.

    Attributes:
        count: The number of unmasked positions.
        mask_digest: Equal for samples with the same unmasked positions.
        random_subset: The posteriors of random positions, in random order.
        fixed_subset: Those of evenly spaced positions, which depend only on the mask.
    """

    count: int
    mask_digest: bytes
    random_subset: np.ndarray
    fixed_subset: np.ndarray


def summarize_positions(code: Code, rng: np.random.Generator) -> np.ndarray:
    """An object array with the `SamplePositions` of each sample of a batch."""
    mean, stddev, masks = positions.to_masked_posterior(code)
    max_count = max(MAX_STORED_VALUES // mean.shape[-1], 1)
    samples = np.empty(len(masks), object)
    for index, mask in enumerate(masks):
        posterior = np.stack([mean[index][mask], stddev[index][mask]])
        count = posterior.shape[1]
        size = min(count, max_count)
        samples[index] = SamplePositions(
            count,
            hashlib.sha256(np.argwhere(mask).tobytes()).digest(),
            posterior[:, rng.choice(count, size, replace=False)],
            posterior[:, np.arange(size) * count // max(size, 1)],
        )
    return samples


def compute_position_fields(
    samples: Sequence[SamplePositions],
    groups: np.ndarray,
    rng: np.random.Generator,
    are_time_blocks: bool,
) -> dict[str, float]:
    """The rate fields of `Information`."""
    counts = np.array([sample.count for sample in samples])
    group_count = len(np.unique(groups[counts > 0]))
    if group_count < dependence.MIN_GROUPS:
        raise ValueError(
            f"Bounding the rate needs at least {dependence.MIN_GROUPS} distinct rows or groups "
            f"with an unmasked position. Received: {group_count}"
        )
    terms, caps = _compute_lower_terms(samples, rng)
    lower = compute_grouped_mean(terms, groups)
    upper = compute_grouped_mean(_sum_position_rates(samples, groups, rng, are_time_blocks), groups)
    return {
        "rate_lower": max(lower.value, 0.0),
        "rate_upper": max(upper.value, lower.value, 0.0),
        "rate_lower_stderr": lower.stderr,
        "rate_upper_stderr": upper.stderr,
        "rate_cap": float(caps.mean()),
        "position_count": float(counts.mean()),
    }


def _sum_position_rates(
    samples: Sequence[SamplePositions],
    groups: np.ndarray,
    rng: np.random.Generator,
    are_time_blocks: bool,
) -> np.ndarray:
    """An unbiased estimate of Σ log q(z_t|x) - log m(z_t) over the positions t of each sample.

    The product of m over the positions is a density of the whole code, so the mean is an upper
    bound. m is fitted without the sample's group, and so without its other positions.
    """
    counts = np.array([sample.count for sample in samples])
    fraction = MAX_POSITIONS / counts.sum()
    subsets = [s.random_subset[:, : math.ceil(fraction * s.count)] for s in samples]
    sizes = np.array([subset.shape[1] for subset in subsets])
    owners = np.repeat(np.arange(len(samples)), sizes)
    mean, stddev = np.concatenate(subsets, axis=1)
    rates = np.empty(len(owners))
    for block in contrastive.split_blocks(np.zeros(len(owners)), POSITION_BLOCK_SIZE, rng):
        rates[block] = gaussian_rate.compute_gaussian_rates(
            mean[block], stddev[block], groups[owners[block]], rng, are_time_blocks
        ).upper
    return np.bincount(owners, rates, len(samples)) * counts / np.maximum(sizes, 1)


def _compute_lower_terms(
    samples: Sequence[SamplePositions], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's InfoNCE term among samples with its mask, and the maximum of that term.

    The positions form one code here. A sum of their separate bounds would count shared
    information more than once. Omitting positions can only lower the bound.
    """
    terms, caps = np.zeros((2, len(samples)))
    strata = np.array([sample.mask_digest for sample in samples])
    for block in contrastive.split_blocks(strata, SAMPLE_BLOCK_SIZE, rng):
        count = len(block)
        if count == 1 or not samples[block[0]].count:
            continue
        posterior = np.stack([samples[index].fixed_subset.reshape(2, -1) for index in block], 1)
        mean, stddev = gaussian_rate.standardize_posterior(*posterior)
        indices = np.arange(count)
        membership = np.ones((count, 1), np.float32)
        noise = rng.standard_normal(mean.shape)
        own, others = device_mixtures.sum_density_ratios(
            mean, stddev, noise, indices, membership, indices
        )
        terms[block] = -np.log((own + others)[:, 0] / count)
        caps[block] = math.log(count)
    return terms, caps
