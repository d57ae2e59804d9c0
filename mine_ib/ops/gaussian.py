"""Log-densities of diagonal Gaussians and of their mixtures, in nats.

The first group of functions takes Keras tensors, for training. The second takes NumPy arrays, for
evaluation.
"""

import math

import numpy as np
from keras import ops

from mine_ib.utils.tensors import Tensor

LOG_2PI = math.log(2 * math.pi)

MAX_EINSUM_SIZE = 2**18
"""The largest tensor that `sum_weighted` reduces with `einsum`, which is faster than XLA's fused
sum but materializes its input."""

MAX_FLOAT32_TERM = 1e4
"""The terms of an expanded square cancel. Below this size float32 keeps three decimals."""

LOG_RATIO_RANGE = (-80, 70)
"""Log density ratios are clipped to this range, in which float32 sums of their exponentials are
finite and avoid slow subnormal arithmetic."""


def compute_log_density(noise: Tensor, stddev: Tensor) -> Tensor:
    """log N(z; mean, stddev²) for each sample, where `noise` is (z - mean) / stddev."""
    return -ops.sum(0.5 * (ops.square(noise) + LOG_2PI) + ops.log(stddev), axis=-1)


def compute_kl_divergence(mean: Tensor, stddev: Tensor) -> Tensor:
    """KL(N(mean, stddev²) ‖ N(0, I)) for each sample."""
    return ops.sum(0.5 * (ops.square(mean) + ops.square(stddev) - 1.0) - ops.log(stddev), axis=-1)


def compute_squared_differences(z: Tensor, mean: Tensor) -> Tensor:
    """(z[i] - mean[j])², of shape (components, samples, latent_dim)."""
    return ops.square(mean[:, None] - z[None])


def sum_weighted(squares: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Sum squared differences over samples (`axis=1`) or latent dimensions (`axis=2`).

    `weights` has shape (components, size of that axis).
    """
    if None in tuple(squares.shape) or math.prod(squares.shape) > MAX_EINSUM_SIZE:
        return ops.sum(squares * ops.expand_dims(weights, 3 - axis), axis=axis)
    return ops.einsum("kru,kr->ku" if axis == 1 else "kru,ku->kr", squares, weights)


def compute_pairwise_log_density(z: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """log N(z[i]; mean[j], variance[j]), of shape (samples, components).

    It subtracts before it squares. At small variances the expanded square suffers catastrophic
    cancellation: several nats in the TF32 format of GPU matrix products.
    """
    distances = sum_weighted(compute_squared_differences(z, mean), 1.0 / variance, axis=2)
    return -0.5 * (ops.transpose(distances) + ops.sum(ops.log(variance) + LOG_2PI, axis=-1))


def compute_overlapping_log_density(z: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
    """`compute_pairwise_log_density`, from one matrix product of the expanded square.

    With its gradient it is 17 times faster on a CPU, for 128 codes of 32 dimensions and 1,024
    components. It is accurate only if the components overlap, as a fair encoder's posteriors do.
    """
    center = ops.stop_gradient(ops.mean(z, axis=0))
    z = z - center
    mean = mean - center
    precision = 1.0 / ops.square(stddev)
    offset = ops.sum(0.5 * (ops.square(mean) * precision + LOG_2PI) + ops.log(stddev), axis=1)
    factors = ops.concatenate([-0.5 * precision, mean * precision], axis=1)
    return ops.matmul(ops.concatenate([ops.square(z), z], axis=1), ops.transpose(factors)) - offset


def compute_numpy_log_density(noise: np.ndarray, stddev: np.ndarray) -> np.ndarray:
    """`compute_log_density` for NumPy arrays."""
    squared_norms = np.einsum("ij,ij->i", noise, noise)
    return -0.5 * (squared_norms + noise.shape[1] * LOG_2PI) - np.log(stddev).sum(axis=-1)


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
    """Evaluate mixtures of posteriors at sampled codes, relative to each code's source posterior.

    Code i is z_i = mean[s] + stddev[s]·noise[i], with s = sources[i]. Its result for mixture k is
    Σ_j membership[j, k]·q(z_i|x_j) / q(z_i|x_s). The square is expanded, in float64 where float32
    would cancel, since this is quadratic in the number of samples.

    Args:
        mean: The posterior means, of shape (samples, latent_dim).
        stddev: The posterior standard deviations, of the same shape.
        noise: Standard normal noise, of shape (codes, latent_dim).
        sources: For each code, the index of the sample that it is drawn from.
        membership: A float32 indicator matrix of shape (samples, mixtures).
        groups: Each sample's group id.
        group_radius: Samples are dependent if their group ids differ by at most this.
        block_size: The number of codes in one matrix product.

    Returns:
        The sums over the samples that are dependent on the source, itself included, and the sums
        over the other samples. Both have shape (codes, mixtures).
    """
    precision = 1 / np.square(stddev)
    weighted_mean = mean * precision
    offset = compute_numpy_log_density(mean / stddev, stddev)
    largest_term = np.einsum("ij,ij->i", mean, weighted_mean).max()
    dtype: type[np.floating] = np.float32 if largest_term < MAX_FLOAT32_TERM else np.float64
    z = mean[sources] + stddev[sources] * noise
    log_q = compute_numpy_log_density(noise, stddev[sources])
    # code_terms[i] @ posterior_terms[j] is log q(z_i|x_j) - log_q[i].
    code_terms = np.hstack([z**2, z, np.ones((len(z), 1)), -log_q[:, None]], dtype=dtype)
    posterior_terms = np.hstack(
        [-0.5 * precision, weighted_mean, offset[:, None], np.ones((len(mean), 1))], dtype=dtype
    )
    dependent = membership[sources].astype(float)
    independent = np.empty_like(dependent)

    # With the columns sorted by group, the dependent samples of each code are one slice.
    order = np.argsort(groups)
    posterior_terms = posterior_terms[order].T
    membership = membership[order]
    source_columns = np.argsort(order)[sources]
    starts = np.searchsorted(groups[order], groups[sources] - group_radius, "left")
    stops = np.searchsorted(groups[order], groups[sources] + group_radius, "right")
    for first in range(0, len(z), block_size):
        block = slice(first, first + block_size)
        ratios = (code_terms[block] @ posterior_terms).astype(np.float32, copy=False)
        np.exp(np.clip(ratios, *LOG_RATIO_RANGE, out=ratios), out=ratios)
        ratios[np.arange(len(ratios)), source_columns[block]] = 0
        for row in np.flatnonzero(stops[block] - starts[block] > 1):
            columns = slice(starts[first + row], stops[first + row])
            dependent[first + row] += ratios[row, columns] @ membership[columns]
            ratios[row, columns] = 0
        independent[block] = ratios @ membership
    return dependent, independent
