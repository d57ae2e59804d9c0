"""Merging of latent units that carry the same code, which gradient descent does only slowly."""

import numpy as np


def merge_duplicate_units(
    means: np.ndarray, decoder_kernel: np.ndarray, max_units: int = 300, max_loss_ratio: float = 0.1
) -> np.ndarray:
    """Return unit gains that zero each duplicate of an earlier unit, and give that their joint SNR.

    Args:
        means: Code means, from which the covariance of the codes is estimated.
        decoder_kernel: The decoder's first kernel, which is updated in place to match the gains.
        max_units: Only this many highest-variance units are compared, as the cost is quadratic.
        max_loss_ratio: The information that a merge may lose per nat of rate that it saves.
    """
    units = np.sort(np.argsort(-means.var(axis=0))[:max_units])
    covariance = np.atleast_2d(np.cov(means[:, units].T))
    variance = np.diag(covariance) + 1e-9
    slopes = covariance / variance[:, None]
    explained = slopes * covariance
    information_loss = np.log1p(np.maximum(variance - explained, 0))
    merged_rate = np.log1p(variance[:, None] + explained)
    rate_saving = np.log1p(variance[:, None]) + np.log1p(explained) - merged_rate
    gains = np.ones(means.shape[1], "float32")
    for i, j in np.argwhere(np.triu(information_loss < max_loss_ratio * rate_saving, 1)):
        kept, removed = units[[i, j]]
        if gains[kept] == gains[removed] == 1:
            gains[kept] = np.hypot(1, slopes[i, j])
            gains[removed] = 0
            decoder_kernel[kept] += slopes[i, j] * decoder_kernel[removed]
            decoder_kernel[kept] /= gains[kept]
            decoder_kernel[removed] = 0
    return gains
