"""The `MINE` layer, its negative sampling and its moving average."""

import math

import keras
import numpy as np
import pytest
from helpers import (
    compute_gradient,
    compute_variable_gradients,
    make_blobs,
    to_numpy,
)
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from scipy import special

import mine_ib
from mine_ib import synthetic
from mine_ib.layers.mine import LogPartitionEMA, compute_critic_scores
from mine_ib.ops import mi_bounds

pytestmark = pytest.mark.contract


def test_mine_in_inference_mode_has_only_input_gradients():
    layer = mine_ib.MINE("separable")
    x, z = (ops.convert_to_tensor(make_blobs(32, seed=seed)[0]) for seed in (0, 1))
    layer(x, z)
    weights = layer.trainable_variables
    assert not any(
        g.any()
        for g in compute_variable_gradients(
            lambda: layer(x, z, training=False) + 0 * ops.sum(weights[0]), weights, layer
        )
    )
    assert compute_gradient(lambda t: layer(x, t), to_numpy(z))[0].any()
    assert float(to_numpy(layer(x[:1], z[:1], training=True))) == 0


def test_mine_maximises_information_in_a_functional_model():
    sample = synthetic.gaussian(2048, 0.9, idle=2)
    x = keras.Input((3,))
    y = keras.Input((3,))
    projection = layers.Dense(1, kernel_initializer="ones")
    output = mine_ib.MINE(mine_ib.ConcatCritic((32,)), beta=-1.0, passthrough=True)(
        x, projection(y)
    )
    model = keras.Model([x, y], output)
    model.compile(keras.optimizers.Adam(0.03))
    history = model.fit([sample.x, sample.y], batch_size=256, epochs=15, verbose=0).history
    assert -history["loss"][-1] == pytest.approx(sample.nats, abs=0.2)
    kernel = np.abs(projection.kernel.numpy())
    assert kernel[0] > 4 * kernel[1:].max()


def to_tensor(values):
    return ops.convert_to_tensor(np.asarray(values, "float32"))


def compute_corrected_gradient(layer, compute_log_partition, value):
    """The gradient through `layer` in training mode, which also updates its moving average."""
    gradient = compute_gradient(lambda v: layer(compute_log_partition(v), training=True), value)
    return gradient[0]


def test_moving_average_changes_the_gradient_and_not_the_value():
    layer = LogPartitionEMA(0.5)
    assert float(layer(to_tensor(math.log(6)), training=True)) == pytest.approx(math.log(6))
    # mean exp T is 2 in this batch, so the average becomes (6 + 2) / 2 = 4.
    gradient = compute_corrected_gradient(layer, mi_bounds.compute_log_mean_exp, np.log([1, 3]))
    np.testing.assert_allclose(gradient, [0.125, 0.375], rtol=1e-5)
    assert float(layer(to_tensor(math.log(2)), training=True)) == pytest.approx(math.log(2))


def test_moving_average_reduces_the_gradient_bias_of_small_batches():
    features = np.random.default_rng(0).standard_normal((300, 8))
    expected = np.sum(features * special.softmax(1.5 * features))  # T = 1.5·feature.
    uncorrected = np.sum(features * special.softmax(1.5 * features, axis=1), axis=1).mean()
    layer = LogPartitionEMA()

    def compute_mean_log_partition(weight):
        log_partitions = ops.unstack(
            mi_bounds.compute_log_mean_exp(weight * to_tensor(features), axis=1)
        )
        return ops.mean(ops.stack([layer(value, training=True) for value in log_partitions]))

    (corrected,) = compute_gradient(compute_mean_log_partition, 1.5)
    assert abs(corrected - expected) < 0.4 * abs(uncorrected - expected)


@pytest.mark.parametrize("invalid", [math.inf, math.nan, mi_bounds.MASKED_SCORE])
def test_moving_average_skips_invalid_batches(invalid):
    layer = LogPartitionEMA(0.5)
    for value in (math.log(2), invalid, math.log(6)):
        layer(to_tensor(value), training=True)
    assert float(layer.log_average.numpy()) == pytest.approx(math.log(4))


@given(st.integers(2, 40), st.integers(0, 1000))
def test_negatives_are_a_derangement_of_the_batch(count, seed):
    critic_inputs = []

    def record_inputs(pair, training):
        critic_inputs.extend(map(to_numpy, pair))
        return pair[0][:, 0]

    samples = np.arange(count)[:, None] + np.array([0, 0.25, 0.5])
    batch = to_tensor(samples)
    compute_critic_scores(record_inputs, batch, batch, keras.random.SeedGenerator(seed))
    x, z = (inputs[count:] for inputs in critic_inputs)
    assert (x[:, 0] != z[:, 0]).all()
    np.testing.assert_array_equal(z[np.argsort(z[:, 0])], samples)
