"""The accelerator's kernel agrees with NumPy's."""

import numpy as np
import pytest

from mine_ib.ops import backend, device_mixtures, gaussian

pytestmark = pytest.mark.contract


@pytest.mark.parametrize(("scale", "radius"), [(1.0, 0), (1.0, 1), (0.05, 0), (1e-7, 0)])
def test_blocks_match_numpy(scale, radius, monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    monkeypatch.setattr(device_mixtures, "MIN_PAIRS", 0)
    monkeypatch.setattr(device_mixtures, "BLOCK_SIZE", 32)
    rng = np.random.default_rng(0)
    mean = rng.standard_normal((75, 3))
    stddev = scale * rng.uniform(0.5, 1, mean.shape)
    membership = np.eye(2, dtype="float32")[rng.integers(2, size=75)]
    sources, groups = rng.integers(75, size=40), rng.integers(20, size=75)
    arguments = (mean, stddev, rng.standard_normal((40, 3)), sources, membership, groups, radius)
    actual = device_mixtures.sum_density_ratios(*arguments)
    np.testing.assert_allclose(actual, gaussian.sum_density_ratios(*arguments), 5e-3, 1e-20)
