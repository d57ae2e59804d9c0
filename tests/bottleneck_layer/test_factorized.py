"""`FactorizedBottleneck`: known total correlations, training, saving and invalid arguments."""

import math

import keras
import numpy as np
import pytest
from helpers import (
    NO_XLA,
    assert_same_state,
    compute_variable_gradients,
    make_linear_channel,
    to_numpy,
)
from keras import ops

import mine_ib
from mine_ib.ops.total_correlation import estimate_total_correlation


def make_bottleneck(encoder=1):
    return mine_ib.Bottleneck(encoder, beta=0.0, penalty="vib")


def make_channels(count=2, stddev=1.0, **options):
    """Z_k = X_k + noise."""
    bottlenecks = [make_bottleneck(make_linear_channel(1, stddev)) for _ in range(count)]
    return mine_ib.FactorizedBottleneck(bottlenecks, **options)


def sample_inputs(sample_count, correlation, count=2, seed=0):
    covariance = correlation + (1 - correlation) * np.eye(count)
    x = np.random.default_rng(seed).multivariate_normal(np.zeros(count), covariance, sample_count)
    return np.split(x.astype("float32"), count, axis=1)


def build_autoencoder(weight):
    inputs = keras.Input((2,))
    bottlenecks = [mine_ib.Bottleneck(1, 0.15, "vib") for _ in range(2)]
    layer = mine_ib.FactorizedBottleneck(bottlenecks, weight, name="codes")
    model = keras.Model(inputs, keras.layers.Concatenate()(layer(inputs)))
    model.compile(keras.optimizers.Adam(0.02), "mse", **NO_XLA)
    return model, layer


def test_estimate_and_bounds_of_two_samples_match_hand_arithmetic():
    log_densities = ops.log(ops.convert_to_tensor([[3.0, 1.0], [1.0, 3.0]]))
    result = estimate_total_correlation([log_densities] * 2)
    # A sample's own weight is 0.75 in each code's mixture, 0.9 in the joint one, and 0.5 by chance.
    correction = (2 * 0.75 * 1.75 - 0.9 * 1.9 - 0.5 * 1.5) / 2
    assert float(result.estimate) == pytest.approx(math.log(5 / 4) + correction, abs=1e-5)
    assert float(result.lower) == pytest.approx(math.log((3 / 2) ** 2 / 9))
    assert float(result.upper) == pytest.approx(math.log(3))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("count", "correlation"), [(2, 0.0), (2, 0.95), (3, 0.9)])
def test_logged_value_matches_the_gaussian_closed_form(count, correlation):
    layer = make_channels(count, stddev=0.7, independence_weight=3.0)
    for seed in range(6):
        layer(sample_inputs(512, correlation, count, seed), training=True)
    code_correlation = correlation / (1 + 0.7**2)
    expected = (
        -0.5 * np.linalg.slogdet(code_correlation + (1 - code_correlation) * np.eye(count))[1]
    )
    assert layer.total_correlation == pytest.approx(expected, abs=0.04)
    lower, upper = layer.total_correlation_bounds
    assert lower <= layer.total_correlation <= upper
    assert to_numpy(sum(layer.losses)) == pytest.approx(3 * expected, abs=0.3)


def test_high_rates_are_reported_and_the_bounds_contain_the_true_value():
    layer = make_channels(stddev=0.02)
    layer(sample_inputs(128, correlation=0.0), training=True)
    with pytest.warns(RuntimeWarning, match="rates are too high for the batch"):
        assert layer.total_correlation > 1  # The true value is 0.
    assert layer.total_correlation_bounds[0] == 0
    assert to_numpy(layer.trackers[1].result()) == (keras.backend.backend() != "jax")


def test_penalty_removes_dependence_in_fit_and_follows_a_fresh_estimate():
    x = np.hstack(sample_inputs(2048, correlation=0.8))
    model, layer = build_autoencoder(0.0)
    estimates = []
    for weight in (0.0, 3.0):  # The second weight reaches a step that is already compiled.
        layer.independence_weight = weight
        logs = model.fit(x, x, batch_size=256, epochs=14, verbose=0).history
        codes = [item.encoder.encode(x, seed=i) for i, item in enumerate(layer.bottlenecks)]
        estimates.append(mine_ib.estimate_mi(*codes).nats)
        assert layer.total_correlation == pytest.approx(estimates[-1], abs=0.06)
        if keras.backend.backend() != "jax":
            assert logs["total_correlation"][-1] == pytest.approx(estimates[-1], abs=0.06)
            assert logs["rates_too_high"][-1] == 0
            assert logs["mi_0"] != logs["mi_1"]
        assert (np.var(codes, axis=1) > 0.4).all()
    assert estimates[0] > 0.25
    assert estimates[1] < 0.03


@pytest.mark.parametrize("detached_codes", [[], [0]])
def test_custom_loop_has_a_gradient_for_each_code_that_is_not_detached(detached_codes):
    layer = make_channels(detached_codes=detached_codes)
    inputs = sample_inputs(256, correlation=0.95)
    layer(inputs)

    def compute_loss():
        layer(inputs, training=True)
        return sum(layer.losses)

    gains = [bottleneck.encoder.mean_head.kernel for bottleneck in layer.bottlenecks]
    first, second = compute_variable_gradients(compute_loss, gains, layer)
    assert second > 0.03  # A higher gain raises the dependence.
    assert first == 0 if detached_codes else first > 0.03


@pytest.mark.contract
def test_reloaded_model_resumes_with_the_same_schedule_and_noise(tmp_path):
    x = np.hstack(sample_inputs(128, correlation=0.8))
    model, layer = build_autoencoder(keras.optimizers.schedules.PolynomialDecay(0.0, 8, 4.0))
    options = {"batch_size": 64, "shuffle": False, "verbose": 0}
    model.fit(x, x, **options)
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert reloaded.get_layer("codes").total_correlation_bounds == layer.total_correlation_bounds
    assert layer.total_correlation_bounds[1] > 0
    for item in (model, reloaded):
        item.fit(x, x, **options)
        assert item.get_layer("codes").independence_weight == pytest.approx(2.0)
    assert_same_state(model, reloaded, atol=1e-5)


def test_config_holds_the_current_weight_and_the_detached_codes():
    layer = make_channels(detached_codes=[1])
    layer.independence_weight = 7.0
    clone = type(layer).from_config(layer.get_config())
    assert (clone.independence_weight, list(clone.detached_codes)) == (7.0, [1])


def test_inference_returns_the_means_and_accepts_one_sample():
    layer = make_channels()
    codes = layer([np.full((1, 1), 2.0), np.full((1, 1), 3.0)])
    assert [to_numpy(code).item() for code in codes] == [2.0, 3.0]
    assert not layer.losses


def test_default_penalties_train_on_inputs_of_different_shapes():
    layer = mine_ib.FactorizedBottleneck([mine_ib.Bottleneck(3), mine_ib.Bottleneck(2)])
    codes = layer([np.eye(8), np.ones((8, 2, 2))], training=True)
    assert [tuple(code.shape) for code in codes] == [(8, 3), (8, 2)]
    assert len(layer.losses) == 3
    assert np.isfinite(to_numpy(sum(layer.losses)))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Needs a dynamic batch size.")
def test_batch_of_one_sample_has_no_effect_if_its_size_is_unknown_in_the_graph():
    import tensorflow as tf

    layer = make_channels()
    layer(np.ones((2, 1)))

    @tf.function(input_signature=[tf.TensorSpec((None, 1))], autograph=False)
    def compute_loss_and_gradient(x):
        layer(x, training=True)
        return sum(layer.losses), tf.gradients(sum(layer.losses), x)[0]

    loss, gradient = compute_loss_and_gradient(tf.ones((1, 1)))
    assert (float(loss), to_numpy(gradient).item()) == (0, 0)
    assert layer.total_correlation_bounds == (0, 0)


@pytest.mark.parametrize(
    ("sample_counts", "message"),
    [
        ((1, 1), "at least 2 samples"),
        ((4, 5), r"same number of samples. Received: \[4, 5\]"),
        ((4, 4, 4), "a list of 2 with one for each. Received: a list of 3"),
    ],
)
def test_invalid_inputs_are_rejected(sample_counts, message):
    with pytest.raises(ValueError, match=message):
        make_channels()([np.ones((count, 1)) for count in sample_counts], training=True)


def test_invalid_arguments_are_rejected():
    valid = make_bottleneck()
    no_density = mine_ib.Bottleneck(mine_ib.AdditiveNoiseEncoder(None, 2, output_noise=False))
    per_position = make_bottleneck()
    per_position.encoder.per_position = True
    same_seed = [make_bottleneck(mine_ib.GaussianEncoder(None, 1, seed=3)) for _ in range(2)]
    for bottlenecks, message in [
        ([valid], "at least 2 layers"),
        ([valid, valid], "each of them once"),
        ([valid, no_density], r"with a density.*bottlenecks\[1\]"),
        ([per_position, valid], r"bottlenecks\[0\] with per_position=True"),
        (same_seed, "same `seed`"),
    ]:
        with pytest.raises(ValueError, match=message):
            mine_ib.FactorizedBottleneck(bottlenecks)
    with pytest.raises(TypeError, match="list of Bottleneck layers"):
        mine_ib.FactorizedBottleneck([valid, valid.encoder])
    with pytest.raises(ValueError, match="independence_weight=-1"):
        make_channels(independence_weight=-1)
    for detached_codes in ([2], [0, 1], 0):
        with pytest.raises(ValueError, match="`detached_codes` must list"):
            make_channels(detached_codes=detached_codes)
