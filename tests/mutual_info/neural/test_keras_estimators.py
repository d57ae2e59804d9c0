"""`estimate_mi` with the published methods, which train a Keras critic."""

import dataclasses

import keras
import numpy as np
import pytest

from mine_ib import estimate_mi, synthetic
from mine_ib.mutual_info.neural import keras_estimators

X, Y, NATS = synthetic.gaussian(5000, 0.8)


def limit_rounds(monkeypatch, max_rounds):
    config = dataclasses.replace(keras_estimators.TRAINING, max_rounds=max_rounds)
    monkeypatch.setattr(keras_estimators, "TRAINING", config)


@pytest.mark.slow
@pytest.mark.parametrize("method", keras_estimators.METHODS)
def test_published_method_matches_the_exact_value(method, monkeypatch):
    limit_rounds(monkeypatch, 6)
    assert estimate_mi(X[:2500], Y[:2500], method=method).nats == pytest.approx(NATS, abs=0.07)


@pytest.mark.contract
@pytest.mark.long
def test_custom_critic_is_used_and_its_weights_are_restored():
    inputs = [keras.Input((1,)), keras.Input((1,))]
    critic = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(inputs)))
    weights = critic.get_weights()
    result = estimate_mi(X[:500], Y[:500], method="dv", critic=critic)
    assert result.nats < 0.02  # An additive critic cannot represent dependence.
    np.testing.assert_array_equal(critic.get_weights()[0], weights[0])


@pytest.mark.slow
def test_cached_model_gives_the_same_result_after_training_on_other_data(monkeypatch):
    limit_rounds(monkeypatch, 2)
    expected = estimate_mi(X[:400], Y[:400], method="mine")
    assert expected.nats > 0.2
    assert expected.still_rising
    monkeypatch.setattr(keras_estimators, "get_critic", None)  # Building a model would now fail.
    estimate_mi(*synthetic.gaussian(500, idle=6)[:2], method="mine")
    assert estimate_mi(X[:400], Y[:400], method="mine") == expected
