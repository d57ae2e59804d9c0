"""The values and gradients of the penalties."""

import keras
import numpy as np
import pytest
from helpers import (
    CROSS_ENTROPY,
    compute_variable_gradients,
    make_blobs,
    make_linear_channel,
    to_numpy,
)
from keras import layers, ops
from scipy import special, stats

import mine_ib

pytestmark = pytest.mark.contract


def make_random_code(sample_count=12, latent_dim=3):
    mean, preactivation, epsilon = (
        np.random.default_rng(0).standard_normal((3, sample_count, latent_dim)).astype("float32")
    )
    stddev = np.exp(0.3 * preactivation)
    return mine_ib.Code(
        *map(ops.convert_to_tensor, (mean, mean + stddev * epsilon, mean, stddev, epsilon))
    )


def test_penalties_match_their_definitions():
    code = make_random_code()
    z, mean, stddev = (to_numpy(t).astype(float) for t in code[1:4])
    pairs = stats.norm.logpdf(z[:, None], mean, stddev).sum(axis=-1)
    log_marginal = special.logsumexp(pairs, b=(1 - np.eye(12)) / 11, axis=1)
    assert float(mine_ib.LeaveOneOut()(code)) == pytest.approx(
        np.mean(np.diag(pairs) - log_marginal), abs=1e-4
    )

    draws = mean + stddev * np.random.default_rng(1).standard_normal((4000, 12, 3))
    joint = stats.norm.logpdf(draws, mean, stddev).sum(axis=-1).mean()
    marginal = stats.norm.logpdf(draws[:, :, None], mean, stddev).sum(axis=-1).mean()
    assert float(mine_ib.VIB()(code)) == pytest.approx(
        joint - stats.norm.logpdf(draws).sum(axis=-1).mean(), rel=0.02
    )
    assert float(mine_ib.CLUB()(code)) == pytest.approx(joint - marginal, rel=0.02)


def test_critic_step_increases_the_bound_and_encoder_step_decreases_it():
    x = ops.convert_to_tensor(make_blobs(64)[0])
    layer = mine_ib.Bottleneck(2, beta=1.0, critic="separable")
    layer(x)

    def compute_loss():
        layer(x, training=True)
        return layer.losses[0]

    def measure_bound_change(variables):
        layer.penalty.recent_bound.assign(
            1.0
        )  # A negative bound would zero the encoder's gradient.
        initial_values = [v.numpy().copy() for v in layer.variables]

        def restore_variables(excluded):
            for variable, value in zip(layer.variables, initial_values, strict=True):
                if not any(variable is v for v in excluded):
                    variable.assign(value)

        before = float(to_numpy(compute_loss()))
        restore_variables(())
        for variable, gradient in zip(
            variables, compute_variable_gradients(compute_loss, variables, layer), strict=True
        ):
            variable.assign(variable.numpy() - 5e-3 * gradient)
        restore_variables(variables)
        return float(to_numpy(compute_loss())) - before

    assert measure_bound_change(layer.penalty.trainable_variables) > 1e-4
    assert measure_bound_change(layer.encoder.trainable_variables) < -5e-7


def test_anchored_gradient_matches_the_analytic_derivative():
    # Z = g·X + N(0, 0.25) has the rate ½·log(1 + 4g²), whose derivative at g = 1 is 0.8.
    layer = mine_ib.Bottleneck(
        make_linear_channel(1, 0.5), beta=0.5, critic=mine_ib.AnchoredCritic(1)
    )
    batches = np.random.default_rng(0).standard_normal((21, 4000, 1)).astype("float32")
    for batch in batches[1:]:
        layer(batch, training=True)

    def compute_loss():
        layer(batches[0], training=True)
        return layer.losses[0]

    assert float(to_numpy(compute_loss())) == pytest.approx(0.5 * 0.8047, rel=0.05)
    (gradient,) = compute_variable_gradients(compute_loss, [layer.encoder.mean_head.kernel], layer)
    assert gradient.item() == pytest.approx(0.4, rel=0.1)


@pytest.mark.parametrize("stddev", [0.01, 0.05])
def test_rate_estimate_tolerates_tf32_products(stddev, monkeypatch):
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((4, 32))
    batches = (
        centers[rng.integers(0, 4, (30, 100))] + stddev * rng.standard_normal((30, 100, 32))
    ).astype("float32")

    def estimate_rate():
        keras.utils.set_random_seed(0)
        layer = mine_ib.Bottleneck(
            make_linear_channel(32, stddev), critic=mine_ib.AnchoredCritic(8)
        )
        for batch in batches:
            layer(batch, training=True)
        return layer.rate

    def round_to_tf32(x):
        mantissa, exponent = np.frexp(to_numpy(x))
        return np.ldexp(np.round(mantissa * 2**11), exponent - 11).astype("float32")

    exact = estimate_rate()
    matmul = ops.matmul
    einsum = ops.einsum
    monkeypatch.setattr(
        ops, "einsum", lambda form, a, b: einsum(form, round_to_tf32(a), round_to_tf32(b))
    )
    monkeypatch.setattr(ops, "matmul", lambda a, b: matmul(round_to_tf32(a), round_to_tf32(b)))
    assert 0 < abs(estimate_rate() - exact) < 0.05


def test_bottleneck_layer_compresses_in_a_sequential_model():
    x, y = make_blobs(1024)
    layer = mine_ib.Bottleneck(4, beta=0.0)
    model = keras.Sequential([keras.Input((6,)), layer, layers.Dense(4)])
    model.compile(keras.optimizers.Adam(0.03), CROSS_ENTROPY)
    rates = []
    for layer.beta in (0.0, 0.4):
        history = model.fit(x, y, batch_size=64, epochs=8, verbose=0).history
        rates.append(mine_ib.rate_bounds(layer.encoder, x))
    assert rates[1].rate_upper < min(rates[0].rate_lower - 1, 2.2)
    assert layer.rate == pytest.approx(rates[1].rate_upper, abs=0.3)
    assert ("mi" in history) == (keras.backend.backend() != "jax")
