"""The critic of `MINE` receives its gradient exactly once, in `fit` and in a custom loop."""

import keras
import numpy as np
import pytest
from helpers import NO_XLA, compute_variable_gradients
from keras import ops

import mine_ib

pytestmark = pytest.mark.contract
X, Z = (ops.array(a, "float32") for a in mine_ib.synthetic.gaussian(32, 0.9)[:2])


def build_layer(**options):
    keras.utils.set_random_seed(0)
    layer = mine_ib.MINE(mine_ib.SeparableCritic((4,), 2), **options)
    layer.build(X.shape, Z.shape)
    return layer


def compute_critic_gradient(compute_loss):
    layer = build_layer()
    gradients = compute_variable_gradients(
        lambda: compute_loss(layer), layer.trainable_variables, layer
    )
    return np.concatenate(gradients, axis=None)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda layer: -layer(X, Z),
        lambda layer: layer(X, Z),
        lambda layer: -layer(X, Z, training=True),
        lambda layer: -layer(X, Z, training=True) + sum(layer.losses),
    ],
)
def test_critic_gradient_maximises_the_bound(compute_loss):
    expected = compute_critic_gradient(lambda layer: -layer.bound(X, Z))
    assert expected.any()
    np.testing.assert_allclose(compute_critic_gradient(compute_loss), expected, atol=1e-5)


def test_fit_applies_the_critic_gradient_once():
    expected = compute_critic_gradient(lambda layer: -layer.bound(X, Z))
    layer = build_layer()
    inputs = [keras.Input((1,)), keras.Input((1,))]
    model = keras.Model(inputs, ops.zeros_like(inputs[0]) + layer(*inputs))
    model.compile(keras.optimizers.SGD(1.0), lambda _, bound: -bound, **NO_XLA)
    before = np.concatenate([v.numpy() for v in layer.trainable_variables], axis=None)
    model.train_on_batch([X, Z], np.zeros((32, 1)))
    after = np.concatenate([v.numpy() for v in layer.trainable_variables], axis=None)
    np.testing.assert_allclose(before - after, expected, atol=1e-5)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires tf.GradientTape")
def test_gradient_tape_loop_estimates_a_gaussian_pair():
    tf = pytest.importorskip("tensorflow")
    keras.utils.set_random_seed(0)
    x, z, expected = mine_ib.synthetic.gaussian(20_000, 0.9)
    layer = mine_ib.MINE(mine_ib.ConcatCritic((32,)))
    optimizer = keras.optimizers.Adam(0.02)

    @tf.function
    def train_step(x, z):
        with tf.GradientTape() as tape:
            loss = -layer(x, z)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    for indices in np.random.default_rng(0).integers(len(x), size=(200, 256)):
        train_step(x[indices], z[indices])
    assert float(layer(x, z)) == pytest.approx(expected, abs=0.08)
