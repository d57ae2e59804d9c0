"""The encoders and the `Bottleneck` layer as Keras layers."""

import keras
import numpy as np
import pytest
from helpers import (
    make_blobs,
    to_numpy,
)
from keras import layers, ops

import mine_ib

pytestmark = pytest.mark.contract

LAYER_FACTORIES = {
    "gaussian": lambda: mine_ib.GaussianEncoder(layers.Dense(5), 3, stddev_rank=2),
    "additive": lambda: mine_ib.AdditiveNoiseEncoder(layers.Dense(5), 3),
    "propagated": lambda: mine_ib.PropagatedNoiseEncoder(layers.Dense(5), 3, noise_dim=2),
    "bottleneck": lambda: mine_ib.Bottleneck(3, beta=0.2),
    "bottleneck with a critic": lambda: mine_ib.Bottleneck(
        3, critic=mine_ib.ConcatCritic((4,), stddevs=(1, 1))
    ),
}


@pytest.mark.parametrize("name", LAYER_FACTORIES)
def test_layer_samples_in_training_and_reloads_its_seed_state(name, tmp_path):
    x = make_blobs(16)[0]
    model = keras.Sequential([keras.Input((6,)), LAYER_FACTORIES[name]()])
    assert model.output_shape == (None, 3)
    assert not np.allclose(to_numpy(model(x, training=True)), to_numpy(model(x, training=True)))
    np.testing.assert_array_equal(to_numpy(model(x)), to_numpy(model(x)))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        to_numpy(loaded(x, training=True)), to_numpy(model(x, training=True))
    )


@pytest.mark.parametrize(
    "encoder_class",
    [mine_ib.GaussianEncoder, mine_ib.AdditiveNoiseEncoder, mine_ib.PropagatedNoiseEncoder],
)
def test_encoders_accept_images_dicts_and_masked_tokens(encoder_class):
    class ConcatenateDict(layers.Layer):
        def call(self, x):
            return ops.concatenate([x["a"], x["b"]], axis=1)

    images = np.ones((4, 5, 5, 1), "float32")
    assert encoder_class(layers.Conv2D(2, 3), 3)(images, training=True).shape == (4, 3)
    features = {"a": ops.ones((4, 2)), "b": ops.ones((4, 1))}
    assert encoder_class(ConcatenateDict(), 3)(features, training=True).shape == (4, 3)
    embedding = layers.Embedding(9, 4, mask_zero=True)
    pool = layers.GlobalAveragePooling1D()
    if encoder_class is mine_ib.GaussianEncoder:
        encoder = encoder_class(keras.Sequential([embedding, pool]), 3)
    else:
        encoder = encoder_class(pool, 3, embedding=embedding)
    short, padded = (to_numpy(encoder(np.array([tokens]))) for tokens in ([1, 2], [1, 2, 0, 0]))
    np.testing.assert_allclose(short, padded, atol=1e-6)


@pytest.mark.parametrize("kind", ["full rank", "low rank", "lora", "int8", "bfloat16 features"])
def test_posterior_matches_the_outputs_of_the_heads(kind):
    backbone = layers.Identity(dtype="mixed_bfloat16" if "bfloat16" in kind else None)
    encoder = mine_ib.GaussianEncoder(backbone, 3, stddev_rank=2 if kind == "low rank" else 3)
    encoder.build((None, 6))
    if kind == "lora":
        encoder.mean_head.enable_lora(2)
    rng = np.random.default_rng(0)
    encoder.set_weights([rng.standard_normal(w.shape) for w in encoder.weights])
    if kind == "int8":
        encoder.mean_head.quantize("int8")
    x = ops.convert_to_tensor(make_blobs(8)[0])
    mean, stddev = map(to_numpy, encoder.posterior(x))
    preactivation = to_numpy(keras.Sequential(encoder.stddev_head)(backbone(x)))
    np.testing.assert_allclose(mean, to_numpy(encoder(x)), atol=1e-5)
    np.testing.assert_allclose(
        stddev,
        np.where(preactivation < 0, np.exp(preactivation), 1 + preactivation) + 1e-6,
        rtol=1e-4,
    )


def test_additive_noise_has_the_configured_stddev():
    encoder = mine_ib.AdditiveNoiseEncoder(None, 1, stddev=0.7, output_noise=False)
    encoder.build((None, 1))
    encoder.mean_head.set_weights([np.ones((1, 1)), np.zeros(1)])
    codes = to_numpy(encoder(np.zeros((20_000, 1), "float32"), training=True))
    assert codes.std() == pytest.approx(0.7, rel=0.02)


@pytest.mark.parametrize(
    ("layer", "differs"),
    [
        (lambda: layers.Dense(2), False),
        (lambda: layers.Dropout(0.0), False),
        (lambda: layers.LSTM(2), False),
        (lambda: layers.LSTM(2, dropout=0.1), True),
        (lambda: layers.Dropout(0.1), True),
        (lambda: layers.GaussianNoise(0.1), True),
        (layers.BatchNormalization, True),
    ],
)
def test_training_dependent_layers_are_detected(layer, differs):
    assert mine_ib.GaussianEncoder(keras.Sequential([layer()]), 2).differs_in_training() == differs


@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: mine_ib.Bottleneck(2, beta=-1), "beta=-1"),
        (lambda: mine_ib.Bottleneck(2, beta=float("nan")), "beta=nan"),
        (lambda: mine_ib.Bottleneck(2, beta=1, target_rate=1), "not both"),
        (lambda: mine_ib.Bottleneck(2, target_rate=1, penalty="vib"), "true rate"),
        (lambda: mine_ib.Bottleneck(2, penalty="kl"), "one of"),
        (lambda: mine_ib.Bottleneck(2, penalty="vib", critic="paper"), "`critic` requires"),
        (lambda: mine_ib.Bottleneck(2, penalty="ceb")(ops.ones((2, 2))), "labels"),
        (lambda: mine_ib.Bottleneck(layers.Dense(2)), "stochastic encoder"),
        (
            lambda: mine_ib.Bottleneck(
                mine_ib.AdditiveNoiseEncoder(output_noise=False), penalty="vib"
            ),
            "density",
        ),
        (lambda: mine_ib.GaussianEncoder(None, 0), "latent_dim=0"),
        (lambda: mine_ib.AdditiveNoiseEncoder(layers.Embedding(3, 2)), "embedding="),
        (lambda: mine_ib.GaussianEncoder()(keras.Input((None, 3))), "pool a sequence"),
        (
            lambda: mine_ib.MINE(layers.Concatenate())(ops.ones((4, 2)), ops.ones((4, 2))),
            "one score",
        ),
    ],
)
def test_invalid_arguments_raise(make_layer, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_layer()
