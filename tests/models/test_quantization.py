"""A quantized model loads, and predicts as it did before saving."""

import keras
import numpy as np
import pytest
from helpers import NO_XLA, make_blobs, make_classifier, to_numpy

import mine_ib

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("ignore:.*were skipped")]
X, Y = make_blobs(16)


def build_gan():
    model = mine_ib.MineGAN(keras.layers.Dense(6), keras.layers.Dense(1), 1, 1)
    model.compile(**NO_XLA)
    return model


def build_sequential():
    return keras.Sequential([keras.Input((6,)), mine_ib.Bottleneck(2), keras.layers.Dense(1)])


@pytest.mark.parametrize(
    ("build_model", "mode"),
    [
        (make_classifier, "int8"),
        (make_classifier, "int4"),
        (build_gan, "int8"),
        (build_sequential, "int8"),
    ],
)
def test_quantized_model_round_trips(build_model, mode, tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Keras calls it for each quantized layer.
    model = build_model()
    if hasattr(model, "build_for_data"):
        model.build_for_data(X)
    model.quantize(mode, verbose=False)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(to_numpy(loaded(X)), to_numpy(model(X)))
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
