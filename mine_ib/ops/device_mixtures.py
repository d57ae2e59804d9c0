"""Sums of posterior density ratios on an accelerator, in blocks of one compiled shape."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from mine_ib.ops import backend, gaussian
from mine_ib.utils.tensors import Tensor

BLOCK_SIZE = 2048
"""The codes and the samples of one call. Padding to this size avoids compiling for each shape."""

MIN_PAIRS = 2 * 10**7
"""NumPy takes 0.1 s for this many pairs, which a few calls must save to repay the compilation."""

MAX_SIGNAL_TO_NOISE = 1e4
"""Beyond this ratio of a mean to its stddev, float32 rounds away a thousandth of the noise."""


def sum_density_ratios(
    mean: np.ndarray,
    stddev: np.ndarray,
    noise: np.ndarray,
    sources: np.ndarray,
    membership: np.ndarray,
    groups: np.ndarray,
    group_radius: int = 0,
    block_size: int = 128,
) -> tuple[np.ndarray, np.ndarray]:
    """As `gaussian.sum_density_ratios`, on the accelerator if that is faster and as accurate."""
    arguments = (mean, stddev, noise, sources, membership, groups, group_radius)
    if (
        len(sources) * len(mean) >= MIN_PAIRS
        and backend.has_accelerator()
        and np.abs(mean / stddev).max() < MAX_SIGNAL_TO_NOISE
    ):
        return _sum_in_blocks(*arguments)
    return gaussian.sum_density_ratios(*arguments, block_size)


def _sum_in_blocks(
    mean: np.ndarray,
    stddev: np.ndarray,
    noise: np.ndarray,
    sources: np.ndarray,
    membership: np.ndarray,
    groups: np.ndarray,
    group_radius: int,
) -> tuple[np.ndarray, np.ndarray]:
    z = mean[sources] + stddev[sources] * noise
    log_q = gaussian.compute_numpy_log_density(noise, stddev[sources])
    # A padded sample belongs to no mixture, and a padded code is dropped from the result.
    sample_blocks = _split_blocks(mean, stddev**2, np.arange(len(mean)), groups)
    membership_blocks = _split_blocks(membership, mode="constant")
    radius = ops.convert_to_tensor(group_radius, "int32")
    kernel = _compile_kernel()
    sums = [
        [
            kernel(codes, samples, block[0], radius)
            for samples, block in zip(sample_blocks, membership_blocks, strict=True)
        ]
        for codes in _split_blocks(z, log_q, sources, groups[sources])
    ]
    totals = [sum(ops.convert_to_numpy(block).astype(float) for block in row) for row in sums]
    dependent, independent = np.concatenate(totals, axis=1)[:, : len(sources)]
    return dependent + membership[sources], independent


def _split_blocks(*arrays: np.ndarray, mode: Any = "edge") -> list[tuple[Tensor, ...]]:
    """Pad the rows of `arrays` to a multiple of `BLOCK_SIZE`, and copy each block to the device."""

    def split_array(array: np.ndarray) -> list[Tensor]:
        padding = [(0, -len(array) % BLOCK_SIZE)] + [(0, 0)] * (array.ndim - 1)
        padded = np.pad(array, padding, mode).astype(
            "float32" if array.dtype.kind == "f" else "int32"
        )
        return [ops.convert_to_tensor(b) for b in np.split(padded, len(padded) // BLOCK_SIZE)]

    return list(zip(*map(split_array, arrays), strict=True))


@functools.cache
def _compile_kernel() -> Callable[..., Tensor]:
    return backend.compile_function(_sum_block)


def _sum_block(codes: Any, samples: Any, membership: Tensor, radius: Tensor) -> Tensor:
    """Return the dependent and independent sums, without the term of each code's own source."""
    z, log_q, sources, source_groups = codes
    mean, variance, indices, groups = samples
    log_ratios = gaussian.compute_pairwise_log_density(z, mean, variance) - log_q[:, None]
    ratios = ops.exp(ops.clip(log_ratios, *gaussian.LOG_RATIO_RANGE))
    ratios = ops.where(ops.equal(sources[:, None], indices), 0.0, ratios)
    is_dependent = ops.abs(source_groups[:, None] - groups) <= radius
    parts = ops.stack([ops.where(is_dependent, ratios, 0.0), ops.where(is_dependent, 0.0, ratios)])
    return ops.sum(parts[..., None] * membership, axis=2)  # A matrix product would round to TF32.
