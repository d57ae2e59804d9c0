"""`layer_information` on networks whose information is known."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers
from scipy import special

import mine_ib

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("units", [3, 100])
def test_bounds_enclose_the_rate_of_a_linear_network_at_any_scale(units):
    x = np.random.default_rng(0).standard_normal((3000, 2))
    inner = keras.Sequential([layers.Dense(units, name="first"), layers.Lambda(lambda t: 1e3 * t)])
    result = mine_ib.layer_information(keras.Sequential([inner]), x)
    spectrum = np.linalg.svd(inner.layers[0].kernel.numpy(), compute_uv=False) ** 2
    exact = 0.5 * np.log1p(spectrum / (0.25**2 * spectrum.sum())).sum()
    assert len(result) == 2
    assert ((result.rate_lower <= exact) & (exact <= result.rate_upper)).all()
    assert (result.rate_upper - result.rate_lower).max() < 0.15
    assert "call" not in vars(inner.layers[0])


def test_bounds_match_an_enumeration_of_all_inputs():
    rng = np.random.default_rng(0)
    all_inputs = np.array(list(itertools.product([-1.0, 1.0], repeat=12)), "float32")
    labels = all_inputs[:, :5].sum(axis=1) > 0
    network = keras.Sequential([layers.Dense(3, "tanh")])
    t = keras.ops.convert_to_numpy(network(all_inputs)).astype(float)
    t /= 0.25 * np.sqrt(t.var(axis=0).sum())
    noise = rng.standard_normal(t.shape)
    z = t + noise
    log_densities = z @ t.T - 0.5 * (np.square(z).sum(axis=1)[:, None] + np.square(t).sum(axis=1))
    marginal = special.logsumexp(log_densities, axis=1) - np.log(4096)
    conditional = special.logsumexp(log_densities, axis=1, b=labels[:, None] == labels) - np.log(
        2048
    )
    rate = np.mean(-0.5 * np.square(noise).sum(axis=1) - marginal)
    relevance = np.mean(conditional - marginal)
    rows = rng.integers(0, 4096, 3000)
    result = mine_ib.layer_information(network, all_inputs[rows], labels[rows]).iloc[0]
    assert result.rate_lower < rate < result.rate_upper < result.rate_lower + 0.15
    assert (
        result.relevance_lower < relevance < result.relevance_upper < result.relevance_lower + 0.06
    )


def test_shared_convolution_reports_each_call_and_saturation():
    x = np.random.default_rng(0).random((200, 6, 6, 2))
    shared = layers.Conv2D(2, 3, padding="same", name="shared")
    inputs = keras.Input((6, 6, 2))
    model = keras.Model(inputs, shared(shared(inputs)))
    result = mine_ib.layer_information(model, x, noise=0.02)
    assert (list(result.index), list(result.units)) == (["shared", "shared #2"], [72, 72])
    assert result.saturated.all()
    assert not mine_ib.layer_information(model, x, noise=1).saturated.any()
    with pytest.raises(ValueError, match="No layer is named 'x'"):
        mine_ib.layer_information(model, x, layers=["x"])
