"""The arithmetic of the β controllers, and switching between them."""

import keras
import numpy as np
import pytest
from helpers import NO_XLA, make_blobs, make_classifier, to_numpy
from keras.optimizers.schedules import CosineDecay, PolynomialDecay

import mine_ib
from mine_ib.bottleneck import beta_controllers
from mine_ib.bottleneck.beta_state import BetaState

pytestmark = pytest.mark.contract
X, Y = make_blobs(16)


@pytest.mark.parametrize(("rate", "error"), [(0.5, -1.0), (2.6, 0.1), (9.0, 0.3)])
def test_target_rate_controller_applies_its_gains_to_the_clipped_error(rate, error):
    state = BetaState(None, 2.0)
    state.running_rate.assign(rate)
    state.rate_bias.assign(0.5)
    assert state.get_beta() == pytest.approx(0.02 * np.exp(2 * error), rel=1e-5)
    state.record_step(keras.ops.array(rate), state.controller)
    assert state.base_beta.numpy() == pytest.approx(0.02 * np.exp(0.02 * error), rel=1e-5)


def test_switched_controller_follows_the_active_controller():
    state = BetaState(PolynomialDecay(0.4, 10), None)
    switched = state.build_switched_controller()
    betas = [to_numpy(switched.compute_beta()).item()]
    state.set_beta(0.3)
    betas.append(to_numpy(switched.compute_beta()).item())
    state.set_target_rate(5.0)
    betas.append(to_numpy(switched.compute_beta()).item())
    assert betas == pytest.approx([0.4, 0.3, 0.3 * np.exp(-2)])


def test_model_runs_only_the_active_controller_and_retraces_when_it_changes(monkeypatch):
    model = make_classifier(0.3, penalty="vib")
    with monkeypatch.context() as patch:
        patch.setattr(beta_controllers.TabulatedBeta, "compute_beta", None)
        patch.setattr(beta_controllers.TargetRateController, "compute_beta", None)
        assert model.train_on_batch(X, Y, return_dict=True)["beta"] == pytest.approx(0.3)

    def set_beta(epoch, logs):
        if epoch == 1:
            model.beta = PolynomialDecay(0.0, 10, 1.0)

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=set_beta)
    history = model.fit(X, Y, epochs=3, callbacks=[callback], verbose=0).history
    assert history["beta"] == pytest.approx([0.3, 0.2, 0.3])


def test_copying_weights_activates_their_controller():
    source = make_classifier(None, target_rate=5.0, critic=mine_ib.AnchoredCritic(1, hidden=()))
    model = make_classifier(0.3, critic=mine_ib.AnchoredCritic(1, hidden=()))
    source.build_for_data(X)
    model.build_for_data(X)
    model.set_weights(source.get_weights())
    model.run_eagerly = True
    assert model.test_on_batch(X, Y, return_dict=True)["beta"] == pytest.approx(0.02 * np.exp(-2))


def test_weights_saved_under_a_schedule_keep_a_constant_beta(tmp_path):
    scheduled = make_classifier(CosineDecay(0.5, 9), penalty="vib")
    constant = make_classifier(0.2, penalty="vib")
    scheduled.build_for_data(X)
    constant.build_for_data(X)
    scheduled.save_weights(tmp_path / "model.weights.h5")
    constant.load_weights(tmp_path / "model.weights.h5")
    assert constant.beta == constant.get_config()["beta"] == 0.2


def test_layer_in_a_compiled_model_accepts_a_schedule_and_then_a_number():
    layer = mine_ib.Bottleneck(2, beta=0.5, penalty="vib")
    model = keras.Sequential([keras.Input((6,)), layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), lambda y, output: 0.0 * output, **NO_XLA)
    model.fit(X, Y, verbose=0)
    layer.beta = PolynomialDecay(0.0, 100, 1.0)
    losses = model.fit(X, Y, epochs=5, verbose=0).history["loss"]
    np.testing.assert_allclose(np.divide(losses, layer.rate), np.arange(1, 6) / 100, rtol=5e-3)
    layer.beta = 0.7
    assert model.fit(X, Y, verbose=0).history["loss"][0] == pytest.approx(0.7 * layer.rate, 1e-4)
