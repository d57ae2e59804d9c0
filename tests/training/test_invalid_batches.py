"""An invalid batch changes no weight and no optimizer variable."""

import keras
import numpy as np
import pytest
from helpers import CROSS_ENTROPY, NO_XLA, make_blobs, make_classifier, run_python
from keras import layers, optimizers

import mine_ib
from mine_ib.training import step_fusion

pytestmark = pytest.mark.contract
X, Y = make_blobs(16)
OPTIMIZERS = {
    "adamw_ema": lambda: optimizers.AdamW(0.1, weight_decay=0.1, use_ema=True),
    "accumulation": lambda: optimizers.Adam(0.1, gradient_accumulation_steps=2),
    "loss_scale": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1)),
}


def copy_state(model):
    """Copy all weights except the step counter, and all optimizer variables."""
    weights = [weight for weight in model.weights if weight.name != "step"]
    return [variable.numpy().copy() for variable in (*weights, *model.optimizer.variables)]


def fit_batches(model, *batches):
    model.fit((batch for batch in batches), verbose=0, shuffle=False)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_bottleneck_skips_the_whole_update(optimizer):
    model = make_classifier(
        layers=[layers.BatchNormalization()], optimizer=OPTIMIZERS[optimizer](), penalty="vib"
    )
    fit_batches(model, *[(X, Y)] * 3)
    expected = copy_state(model)
    for batch, message in (((X * np.nan, Y), "NaN"), ((X, Y + 4), "from 0 to 3")):
        with pytest.raises(ValueError, match=message):
            fit_batches(model, batch)
        np.testing.assert_equal(copy_state(model), expected)
    with pytest.warns(RuntimeWarning, match="overflowed in 1 of 1"):
        fit_batches(model, (np.sign(X) * 3e38, Y))
    np.testing.assert_equal(copy_state(model), expected)
    assert (model.step_count, model.optimizer.iterations.numpy()) == (6, 3)


@pytest.mark.slow
def test_fused_steps_skip_and_report_a_gradient_overflow_with_a_finite_loss(monkeypatch):
    step_counts = []
    monkeypatch.setattr(step_fusion, "check_steps", lambda *counts: step_counts.append(counts))
    encoder = mine_ib.GaussianEncoder(None, 2)
    model = mine_ib.InformationBottleneck(encoder, layers.Dense(1), 0.1, "vib")
    model.compile("adam", "mse")
    model.set_expected_steps(10**6)
    x, y = make_blobs(40)
    x[-1] *= 1e12
    with pytest.warns(RuntimeWarning, match="overflowed in 1 of 10"):
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 9
    assert step_counts == ([] if keras.backend.backend() == "torch" else [(10, 10)])


@pytest.mark.parametrize("penalty", ["mine", "leave_one_out", "club"])
def test_a_batch_of_one_sample_is_valid(penalty):
    model = make_classifier(penalty=penalty)
    model.compile("adam", CROSS_ENTROPY, run_eagerly=keras.backend.backend() != "jax")
    fit_batches(model, (X, Y), (X[:1], Y[:1]))
    assert model.optimizer.iterations.numpy() == 2


def test_gan_skips_the_whole_update():
    discriminator = keras.Sequential([layers.BatchNormalization(), layers.Dense(1)])
    model = mine_ib.MineGAN(layers.Dense(6), discriminator, 1, 1)
    model.compile(**NO_XLA)
    fit_batches(model, (X,), (X[:1],))
    expected = copy_state(model)
    with pytest.raises(ValueError, match="NaN"):
        fit_batches(model, (X * np.nan,))
    np.testing.assert_equal(copy_state(model), expected)
    assert model.optimizer.iterations.numpy() == 2


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires tf.distribute")
def test_replicas_draw_different_noise_and_skip_an_update_together():
    run_python(
        """
import numpy as np, pytest, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras
from helpers import make_blobs, make_classifier
from mine_ib.ops import sampling
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    source = sampling.NoiseSource(3)
sample_noise = lambda: sampling.sample_normal((8,), source.get_seed_generator(True))
draws = tf.function(lambda: strategy.run(sample_noise))()
first, second = strategy.experimental_local_results(draws)
expected = sampling.sample_normal((8,), keras.random.SeedGenerator(3))
np.testing.assert_allclose(first, expected, atol=1e-6)
assert not np.isclose(first, second).any()

x, y = make_blobs(16)
invalid_x = x.copy()
invalid_x[-1] = np.nan  # Only the second replica receives this sample.
for wrap in (lambda optimizer: optimizer, keras.optimizers.LossScaleOptimizer):
    with strategy.scope():
        model = make_classifier(penalty="vib", optimizer=wrap(keras.optimizers.Adam(0.1)))
    model.fit(tf.data.Dataset.from_tensors((x, y)), verbose=0, shuffle=False)
    assert model.optimizer.iterations.numpy() == 1
    variables = [*model.trainable_weights, *model.optimizer.variables]
    expected = [variable.numpy() for variable in variables]
    with pytest.raises(ValueError, match="NaN"):
        model.fit(tf.data.Dataset.from_tensors((invalid_x, y)), verbose=0, shuffle=False)
    np.testing.assert_equal([variable.numpy() for variable in variables], expected)
"""
    )
