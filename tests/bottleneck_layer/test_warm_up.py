"""The warm-up of β in a model's first fit."""

import math

import keras
import numpy as np
import pytest
from helpers import assert_same_state, make_blobs, make_classifier, to_numpy

from mine_ib.bottleneck import warm_up

X, Y = make_blobs(400)
FIT_OPTIONS = {"batch_size": 4, "verbose": 0}


@pytest.mark.parametrize(
    ("epoch_steps", "expected"), [(10, 0), (30, 100), (100, 750), (10_000, 5000), (math.inf, 0)]
)
def test_warm_up_length(epoch_steps, expected):
    assert warm_up.count_warm_up_steps(10, epoch_steps, []) == expected


@pytest.mark.parametrize(
    ("beta", "expected"), [(0.004, (0.004, 0.006)), (0.5, (0.3, 0.01)), (2.0, (2.0, 0.0))]
)
def test_weights_at_the_middle_of_the_warm_up(beta, expected):
    weights = warm_up.compute_weights(keras.ops.array(beta), 0.0, 0.5, 1.0)
    assert [to_numpy(weight).item() for weight in weights] == pytest.approx(expected)


@pytest.mark.contract
@pytest.mark.long
def test_logs_show_the_effective_beta_and_a_resumed_fit_continues_the_warm_up(tmp_path):
    model = make_classifier(0.45, penalty="vib")
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    logs = model.fit(
        X, Y, epochs=4, validation_data=(X[:8], Y[:8]), callbacks=[checkpoint], **FIT_OPTIONS
    ).history
    initial_beta = warm_up.MAX_INITIAL_BETA
    epoch_means = initial_beta + (0.45 - initial_beta) * np.array([49.5, 149.5]) / 200
    np.testing.assert_allclose(logs["beta"], [*epoch_means, 0.45, 0.45], rtol=1e-4)
    np.testing.assert_allclose(logs["val_beta"], 0.45, rtol=1e-4)
    resumed = keras.saving.load_model(tmp_path / "1.keras")
    assert resumed.beta == 0.45
    resumed.fit(X, Y, initial_epoch=1, epochs=4, **FIT_OPTIONS)
    for first, second in zip(model.trainable_weights, resumed.trainable_weights, strict=True):
        np.testing.assert_array_equal(first.numpy(), second.numpy())
    assert_same_state(model, keras.saving.load_model(tmp_path / "4.keras"))


def test_early_stopping_or_warm_up_false_disables_the_warm_up():
    model = make_classifier(0.45, penalty="vib")
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1)
    for options in ({"callbacks": [stopping], "epochs": 1000}, {"warm_up": False, "epochs": 3}):
        model.bottleneck.price.step.assign(0)
        logs = model.fit(X, Y, **FIT_OPTIONS, **options).history
        np.testing.assert_allclose(logs["beta"], 0.45, rtol=1e-4)
