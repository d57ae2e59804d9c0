"""The training defaults work for any target scale, sample order and data container."""

import math

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    CROSS_ENTROPY,
    NO_XLA,
    TOLERANCE,
    get_state,
    make_blobs,
    make_classifier,
    run_python,
    to_numpy,
)
from keras import layers
from scipy import sparse

import mine_ib
from mine_ib.training import data_adapter

X, Y = make_blobs()
requires_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="Requires TensorFlow"
)


class Loader(keras.utils.PyDataset):
    """A dataset that defines `num_batches` and no `__len__`."""

    num_batches = 4

    def __getitem__(self, index):
        return X[64 * index :][:64], Y[64 * index :][:64]


def make_regression_data(rows, seed, noise=0.1):
    x, error = np.random.default_rng(seed).standard_normal((2, rows, 3)).astype("float32")
    return x, math.sqrt(1 - noise**2) * x[:, :1] + noise * error[:, :1]


@pytest.mark.contract
class TestEncode:
    def test_codes_are_drawn_from_the_posterior_with_fresh_noise(self):
        model = make_classifier(penalty="vib")
        x = make_blobs(2500)[0]
        mean, stddev = map(to_numpy, model.encoder.posterior(x))
        noises = []
        for _ in range(2):
            keras.utils.set_random_seed(0)
            noises.append((model.encode(x) - mean) / stddev)
        # The noise has unit variance, and is uncorrelated across calls and batches.
        parts = [noises[0][:1000].ravel(), noises[0][1000:2000].ravel(), noises[1][:1000].ravel()]
        np.testing.assert_allclose(np.cov(parts), np.eye(3), atol=0.13)
        np.testing.assert_allclose(model.encode(x, sample=False), mean, atol=TOLERANCE)
        np.testing.assert_array_equal(model.encode(x, seed=3), model.encode(x, seed=3))

    def test_encode_accepts_every_input_of_predict(self):
        model = make_classifier(penalty="vib")
        expected = model.encode(X, sample=False)
        batches = ((part,) for part in np.split(X, 4))
        for x in (pd.DataFrame(X), sparse.coo_matrix(X), Loader(), batches, X.astype(float)):
            np.testing.assert_allclose(model.encode(x, sample=False), expected, atol=TOLERANCE)
        with pytest.raises(ValueError, match="Row 0 holds nan"):
            model.encode(X * np.nan)

    def test_encoder_without_a_density_adds_noise(self):
        encoder = mine_ib.AdditiveNoiseEncoder(None, 6, stddev=0.5, output_noise=False)
        encoder.build((None, 6))
        encoder.mean_head.set_weights([np.eye(6), np.zeros(6)])
        assert np.std(encoder.encode(X) - X) == pytest.approx(0.5, abs=0.05)


@pytest.mark.contract
def test_epoch_order_follows_the_seed_and_survives_a_resume(tmp_path, monkeypatch):
    seen_orders = {}
    get_batch = data_adapter.ArrayDataset.__getitem__

    def record_order(dataset, index):
        seen_orders[tuple(dataset.indices)] = True
        return get_batch(dataset, index)

    def collect_orders(model, epochs):
        seen_orders.clear()
        model.fit(X, Y, batch_size=32, epochs=epochs, verbose=0)
        return [order for order in seen_orders if order != tuple(range(256))]

    def make_seeded_model(seed):
        keras.utils.set_random_seed(seed)
        return make_classifier(penalty="vib", xla=seed == 0)

    monkeypatch.setattr(data_adapter.ArrayDataset, "__getitem__", record_order)
    uninterrupted = make_seeded_model(0)
    expected = collect_orders(uninterrupted, 5)
    assert len(expected) == 5
    assert all(sorted(order) == list(range(256)) for order in expected)
    assert collect_orders(make_seeded_model(1), 1)[0] not in expected
    stopped = make_seeded_model(0)
    first = collect_orders(stopped, 2)
    stopped.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert first + collect_orders(resumed, 3) == expected
    np.testing.assert_allclose(
        resumed.decoder.kernel.numpy(), uninterrupted.decoder.kernel.numpy(), 1e-5
    )


@pytest.mark.contract
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"validation_split": None}, 8),
        ({"validation_split": 0.25, "sample_weight": np.ones(256)}, 6),
        ({"steps_per_epoch": 3, "batch_size": 16, "class_weight": {0: 2.0}}, 3),
    ],
)
def test_fit_options_behave_as_in_keras(options, steps):
    model = make_classifier(penalty="vib", xla=True)
    history = model.fit(X, pd.Series(Y), epochs=2, verbose=0, **options).history
    assert model.optimizer.iterations.numpy() == 2 * steps
    if options.get("validation_split"):
        loss = model.evaluate(X[192:], Y[192:], verbose=0)[0]
        assert history["val_loss"][-1] == pytest.approx(loss, rel=1e-3)


@pytest.mark.contract
@pytest.mark.parametrize(("loss", "power"), [("mse", 2), (keras.losses.MeanAbsoluteError(), 1)])
@pytest.mark.long
def test_default_beta_is_invariant_to_the_target_scale(loss, power, tmp_path):
    x, y = make_regression_data(2000, 0, 0.3)
    test_x, test_y = make_regression_data(2000, 1, 0.3)
    encoder = mine_ib.GaussianEncoder(layers.Dense(16, "relu"), 2)
    model = mine_ib.InformationBottleneck(encoder, layers.Dense(1), penalty="vib")
    model.compile(keras.optimizers.Adam(1e-2), loss)
    model.build_for_data(x)
    initial_state = get_state(model)
    results = []
    for scale in (1, 0.05, 1000):
        variables = [*model.variables, *model.optimizer.variables]
        for variable, value in zip(variables, initial_state, strict=True):
            variable.assign(value)
        model.fit(x, scale * (y + 5), batch_size=100, epochs=8, verbose=0)
        assert model.beta == pytest.approx(0.01 * (scale * y.std()) ** power, rel=1e-3)
        predicted = model.predict(test_x, 2000, verbose=0)
        r_squared = 1 - np.mean((predicted / scale - 5 - test_y) ** 2)
        results.append((r_squared, model.information(test_x[:500]).rate_upper))
    assert results[0][0] > 0.88
    np.testing.assert_allclose(results, [results[0]] * 3, atol=0.02)
    model.save(tmp_path / "model.keras")
    for copy in (keras.saving.load_model(tmp_path / "model.keras"), model.predictor()):
        np.testing.assert_allclose(to_numpy(copy(test_x)), predicted, rtol=TOLERANCE)


def test_generator_scales_only_the_default_beta_and_loses_no_batch():
    x, y = make_regression_data(400, 0)
    for beta, expected in ((None, 100 * y.var()), (0.3, 0.3)):
        model = mine_ib.InformationBottleneck(
            mine_ib.GaussianEncoder(None, 1), layers.Dense(1), beta, "vib"
        )
        model.compile("adam", "mse", run_eagerly=True)
        batches = (pair for pair in zip(np.split(x, 8), np.split(100 * y, 8), strict=True))
        model.fit(batches, verbose=0, shuffle=False)
        assert model.optimizer.iterations.numpy() == 8
        assert model.beta == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_gaussian_decoder_learns_its_stddev(optimizer):
    x, y = make_regression_data(5000, 0, 0.1 if optimizer == "adam" else 0.5)
    encoder = mine_ib.GaussianEncoder(layers.Dense(64, "relu"), 4)
    model = mine_ib.InformationBottleneck(encoder, mine_ib.GaussianDecoder(1), penalty="vib")
    model.compile(optimizer, mine_ib.GaussianNLL())
    model.fit(x, y, batch_size=100, epochs=30, verbose=0)
    mean, stddev = to_numpy(model.decode(model.encode(x, seed=0))).T
    assert stddev[0] == pytest.approx(np.std(y[:, 0] - mean), rel=0.15)
    assert math.isfinite(
        model.information(x, np.round(y).astype(int)).task_loss
    )  # Integer targets.


def test_sweep_with_sample_weights_trains_at_beta_one():
    def build_model(beta):
        return make_classifier(beta, penalty="vib")

    train = (X, Y, np.full(256, 10.0))
    curve = mine_ib.sweep(
        build_model, train, (X, Y), betas=[1], epochs=20, batch_size=32, verbose=False
    )
    assert curve.to_frame().accuracy[0] > 0.8


def test_weight_decay_can_be_excluded():
    model = make_classifier(penalty="vib", optimizer=keras.optimizers.SGD(0.1, weight_decay=10.0))
    model.run_eagerly = True
    model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    model.train_on_batch(X, Y)  # A decayed weight is multiplied by zero.
    assert np.abs(model.decoder.kernel.numpy()).mean() > 0.2


def make_text_data():
    backbone = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            layers.TextVectorization(vocabulary=["café", "thé"], encoding="utf-8"),
            layers.Embedding(4, 4),
            layers.GlobalAveragePooling1D(),
        ]
    )
    return ([f"{['café', 'thé'][label % 2]} {i}" for i, label in enumerate(Y)], Y), backbone


CONTAINERS = {
    "mixed table": lambda: ((pd.DataFrame(X).assign(flag=Y > 1), Y), layers.Dense(4)),
    "sparse": lambda: ((sparse.csr_matrix(np.maximum(X, 0)), Y), layers.Dense(4)),
    "loader": lambda: (Loader(), layers.Dense(4)),
    "sentences": make_text_data,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The rate is about")
@pytest.mark.parametrize(
    "name", [*list(CONTAINERS)[:3], pytest.param("sentences", marks=requires_tensorflow)]
)
def test_container_supports_information_sweep_and_target_rate(name):
    def build_model(rate):
        encoder = mine_ib.GaussianEncoder(CONTAINERS[name]()[1], 2)
        critic = mine_ib.AnchoredCritic(2, hidden=())
        model = mine_ib.InformationBottleneck(
            encoder, layers.Dense(4), critic=critic, target_rate=rate
        )
        model.compile(keras.optimizers.Adam(0.05), CROSS_ENTROPY, **NO_XLA)
        return model

    data = CONTAINERS[name]()[0]
    curve = mine_ib.sweep(build_model, data, data, target_rates=[1], epochs=15, verbose=False)
    model = curve.model(1)
    arrays = data if isinstance(data, tuple) else (data,)
    assert model.information(*arrays).relevance == curve.to_frame().relevance[0] > 0.2
    assert model.encode(arrays[0]).shape == (256, 2)
    assert model.predict(arrays[0], verbose=0).shape == (256, 4)
    assert "val_mi" in model.fit(*arrays, validation_data=data, verbose=0).history


@requires_tensorflow
@pytest.mark.slow
def test_op_determinism_disables_xla_without_retracing():
    run_python(
        """
import warnings, tensorflow as tf
from helpers import make_blobs, make_classifier
tf.config.experimental.enable_op_determinism()
import keras; keras.utils.set_random_seed(0)
warnings.filterwarnings("error", ".*jit_compile")
model = make_classifier(penalty="vib", xla=True)
model.fit(*make_blobs(), verbose=0)
model.predict(make_blobs()[0], verbose=0)
model.bottleneck.call = None
model.fit(*make_blobs(), verbose=0)
model.predict(make_blobs()[0], verbose=0)
assert model.optimizer.iterations.numpy() == 16
"""
    )


def sum_binary_crossentropy(labels, predictions):
    return keras.ops.sum(keras.ops.binary_crossentropy(labels, predictions), axis=-1)


@pytest.mark.contract
@pytest.mark.parametrize(
    ("loss", "output_shape", "label_shape", "term_count"),
    [
        ("binary_crossentropy", (784,), (784,), 784),
        (keras.losses.BinaryFocalCrossentropy(), (4, 5, 3), (4, 5, 3), 60),
        ("poisson", (7,), (7,), 7),
        ("mse", (8,), (8,), 8 / 0.25),  # The labels have a variance of 0.25.
        (CROSS_ENTROPY, (6, 3), (6,), 6),
        (keras.losses.SparseCategoricalCrossentropy(ignore_class=0), (6, 3), (6,), 3),
        (mine_ib.GaussianNLL(), (5, 4), (5, 2), 5),
        ("categorical_crossentropy", (2,), (2,), 1),
        (sum_binary_crossentropy, (8,), (8,), 1),
        ("cosine_similarity", (8,), (8,), 1),
    ],
)
def test_default_beta_refers_to_the_loss_of_a_whole_sample(
    loss, output_shape, label_shape, term_count
):
    labels = (np.indices((8, *label_shape)).sum(axis=0) % 2).astype("float32")
    for beta, expected in ((None, 0.01 / term_count), (0.3, 0.3)):
        decoder = keras.Sequential(
            [layers.Dense(math.prod(output_shape), "sigmoid"), layers.Reshape(output_shape)]
        )
        model = mine_ib.InformationBottleneck(
            mine_ib.GaussianEncoder(None, 2), decoder, beta, "vib"
        )
        model.compile("adam", loss, **NO_XLA)
        for _ in range(2):  # A repeated call must not scale beta again.
            model.fit(X[:8], labels, epochs=0, verbose=0)
            assert model.beta == pytest.approx(expected, rel=1e-4)


def test_information_prints_a_per_class_metric():
    model = make_classifier(penalty="vib")
    model.compile(
        "adam", keras.losses.CategoricalCrossentropy(True), metrics=[keras.metrics.F1Score()]
    )
    information = model.information(X[:64], np.eye(4)[Y[:64]])
    assert f"f1_score [{information.metrics['f1_score'][0]:.4f}, " in str(information)
