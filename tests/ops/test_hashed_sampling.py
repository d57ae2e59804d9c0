"""The counter-based random numbers."""

import keras
import numpy as np
import pytest
from helpers import to_numpy
from keras import ops
from scipy import stats

from mine_ib.ops import sampling

pytestmark = pytest.mark.contract


def to_tensor(values):
    return ops.convert_to_tensor(np.asarray(values, "float32"))


def test_normal_quantile_matches_scipy_in_the_tails():
    tail = 1 - 2.0 ** -np.linspace(0.01, 23, 500)
    x = np.r_[tail, -tail, 2.0**-23].astype("float32")
    expected = stats.norm.ppf((1 + x.astype(float)) / 2)
    np.testing.assert_allclose(
        to_numpy(sampling.compute_normal_quantile(to_tensor(x))), expected, rtol=2e-6
    )


def test_noise_is_normal_and_independent():
    seed_generator = keras.random.SeedGenerator(1)
    first, second = (to_numpy(sampling.sample_normal((200_000,), seed_generator)) for _ in range(2))
    next_seed = to_numpy(sampling.sample_normal((200_000,), keras.random.SeedGenerator(2)))
    assert stats.kstest(first, "norm").pvalue > 0.01
    series = np.array(
        [first, second, next_seed, np.roll(first, 1), np.roll(first, 32), np.roll(second, 1)]
    )
    for values in (series, series**2):
        assert np.abs(np.corrcoef(values) - np.eye(6)).max() < 0.01
