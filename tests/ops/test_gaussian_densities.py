"""Gaussian log-densities against SciPy."""

import numpy as np
import pytest
from helpers import to_numpy
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import stats

from mine_ib.ops import gaussian

pytestmark = pytest.mark.contract


def to_tensor(values):
    return ops.convert_to_tensor(np.asarray(values, "float32"))


@given(st.integers(0, 1000), st.sampled_from([1e-3, 0.05, 1, 30]))
def test_pair_log_density_matches_scipy(seed, stddev):
    rng = np.random.default_rng(seed)
    mean = (5 + stddev * rng.standard_normal((3, 4))).astype("float32")
    z = (5 + stddev * rng.standard_normal((5, 4))).astype("float32")
    expected = stats.norm.logpdf(z[:, None].astype(float), mean, stddev).sum(axis=-1)
    actual = gaussian.compute_pairwise_log_density(
        to_tensor(z), to_tensor(mean), to_tensor(np.full((3, 4), stddev**2))
    )
    np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-3)


@pytest.mark.parametrize("max_einsum_size", [0, 60])
def test_einsum_and_fused_sum_agree(max_einsum_size, monkeypatch):
    monkeypatch.setattr(gaussian, "MAX_EINSUM_SIZE", max_einsum_size)
    rng = np.random.default_rng(0)
    squares = rng.random((3, 5, 4))
    sample_weights = rng.random((3, 5))
    dimension_weights = rng.random((3, 4))
    for axis, weights, broadcast in (
        (1, sample_weights, sample_weights[:, :, None]),
        (2, dimension_weights, dimension_weights[:, None]),
    ):
        actual = gaussian.sum_weighted(to_tensor(squares), to_tensor(weights), axis)
        np.testing.assert_allclose(to_numpy(actual), (squares * broadcast).sum(axis), rtol=1e-5)


def test_overlapping_log_density_matches_scipy_far_from_the_origin():
    z = np.array([[1000.0], [1001.0], [1002.0]])
    mean = z[:2] + 0.5
    stddev = np.array([[1.0], [2.0]])
    actual = gaussian.compute_overlapping_log_density(*map(to_tensor, (z, mean, stddev)))
    np.testing.assert_allclose(to_numpy(actual), stats.norm.logpdf(z, mean.T, stddev.T), atol=2e-3)


@pytest.mark.parametrize("radius", [0, 1])
@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_density_ratio_sums_match_scipy(radius, offset):
    rng = np.random.default_rng(0)
    mean = offset + rng.standard_normal((6, 2))
    stddev = rng.uniform(0.5, 2, (6, 2))
    sources = np.array([5, 0, 0, 3, 2])
    noise = rng.standard_normal((5, 2))
    groups = np.array([2, 0, 2, 1, 0, 4])
    membership = np.eye(2, dtype="float32")[[0, 1, 1, 0, 0, 1]]
    z = mean[sources] + stddev[sources] * noise
    densities = stats.norm.pdf(z[:, None], mean, stddev).prod(axis=-1)
    ratios = densities / densities[np.arange(5), sources, None]
    is_dependent = np.abs(groups - groups[sources, None]) <= radius
    actual = gaussian.sum_density_ratios(
        mean, stddev, noise, sources, membership, groups, radius, 2
    )
    expected = [(ratios * mask) @ membership for mask in (is_dependent, ~is_dependent)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-12)
