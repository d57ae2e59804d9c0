"""Points that train together equal their own `fit`, in threads and as one batched model."""

import logging

import keras
import numpy as np
import pytest
from helpers import CROSS_ENTROPY, TOLERANCE, assert_same_state, make_blobs, make_classifier

import mine_ib
from mine_ib.models.target_calibration import TargetCalibration
from mine_ib.ops import backend
from mine_ib.sweeps import group_training, hashing
from mine_ib.training.fit_options import FitOptions
from mine_ib.training.vectorized import VectorizedTrainer

X, Y = make_blobs(100)
OPTIONS = FitOptions(X, Y, batch_size=16, epochs=3, verbose=0, sample_weight=1.0 + Y)
requires_xla = pytest.mark.skipif(keras.backend.backend() == "torch", reason="Requires XLA")


def build_model(beta, seed=0, **options):
    keras.utils.set_random_seed(seed)
    stack = [keras.layers.BatchNormalization(center=False), keras.layers.Dropout(0.1)]
    optimizer = keras.optimizers.SGD(0.05, weight_decay=0.1, global_clipnorm=2.0, use_ema=True)
    model = make_classifier(
        beta, stack, optimizer=optimizer, **{"penalty": "vib", "xla": True} | options
    )
    model.build_for_data(X)
    return model


@pytest.fixture(scope="module")
def reference():
    model = build_model(0.3, seed=3)
    return model, model.fit(**vars(OPTIONS)).history


@requires_xla
@pytest.mark.contract
@pytest.mark.parametrize("is_batched", [False, True])
def test_each_point_equals_its_own_fit(is_batched, reference, monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: is_batched)
    models = [build_model(0.01), build_model(0.3, seed=3)]
    logs = group_training.GroupTrainer(build_model(0.1), OPTIONS).train_together(models)
    assert_same_state(models[1], reference[0], atol=10 * TOLERANCE, rtol=1e-3)
    assert logs[1].keys() == reference[1].keys()
    for name, values in reference[1].items():
        np.testing.assert_allclose(logs[1][name], values, rtol=10 * TOLERANCE)
    assert logs[0]["beta"] == pytest.approx([0.01] * 3)


@requires_xla
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_multi_view_point_with_a_target_rate_equals_its_own_fit(monkeypatch):
    def build(target_rate):
        keras.utils.set_random_seed(1)
        encoder, noise = mine_ib.GaussianEncoder(None, 2), keras.layers.GaussianNoise(0.5)
        critic = mine_ib.AnchoredCritic(2, hidden=())
        model = mine_ib.MultiViewBottleneck(encoder, noise, target_rate=target_rate, penalty=critic)
        model.compile(keras.optimizers.SGD(0.05), jit_compile=True)
        model.build_for_data(X)
        return model

    monkeypatch.setattr(TargetCalibration, "update_interval", 10)
    monkeypatch.setattr(TargetCalibration, "_get_period", lambda self: self.model.step_count // 10)
    options = FitOptions(X, batch_size=16, epochs=4, verbose=0)
    point, expected = build(1.0), build(1.0)
    (logs,) = group_training.GroupTrainer(build(3.0), options).train_together([point])
    assert logs["beta"] == pytest.approx(expected.fit(**vars(options)).history["beta"], rel=1e-3)
    assert point.bottleneck.price.rate_bias.numpy() != 0
    assert_same_state(point, expected, atol=100 * TOLERANCE, rtol=1e-3)


@pytest.mark.contract
def test_points_that_train_alone_inherit_no_state():
    def build(beta):
        keras.utils.set_random_seed(3)
        model = make_classifier(beta, penalty="vib")
        model.build_for_data(X)
        return model

    trainer = group_training.GroupTrainer(build(0.1), OPTIONS)
    models = [build(0.01), build(0.3), build(0.3)]
    logs = [trainer.train_alone(model) for model in models[:2]]
    assert logs[1]["loss"] == pytest.approx(models[2].fit(**vars(OPTIONS)).history["loss"])
    assert_same_state(*models[1:], atol=TOLERANCE)


@requires_xla
def test_group_is_halved_until_it_fits_in_memory(monkeypatch):
    sizes = []

    def train_models(self, models, epochs):
        sizes.append(len(models))
        if len(models) > 2:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return [{"beta": [model.beta]} for model in models]

    monkeypatch.setattr(VectorizedTrainer, "train_models", train_models)
    betas = [0.1, 0.2, 0.3, 0.4, 0.5]
    trainer = group_training.GroupTrainer(build_model(0.1), OPTIONS)
    logs = trainer.train_together([build_model(beta) for beta in betas])
    assert (sizes, [point["beta"][0] for point in logs]) == ([5, 2, 2, 1], betas)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="JAX raises in any fit")
def test_step_with_state_outside_the_model_is_not_vectorized(caplog):
    class GlobalNoise(keras.layers.Layer):
        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x))

    models = [make_classifier(0.1, [GlobalNoise()], penalty="vib", xla=True) for _ in range(2)]
    with caplog.at_level(logging.INFO):
        assert group_training.GroupTrainer(models[0], OPTIONS).train_together(models[1:]) == [None]
    assert "not part of the model" in caplog.text


@pytest.mark.slow
def test_overflow_fails_only_its_own_point():
    def build(beta):
        model = make_classifier(beta, penalty="vib")
        model.compile(keras.optimizers.SGD(), CROSS_ENTROPY, jit_compile=True)
        model.build_for_data(X)
        kernel = model.encoder.mean_head.kernel
        kernel.assign(kernel * (1e30 if beta == 0.2 else 1.0))
        return model

    with pytest.warns(RuntimeWarning, match="1 of 2 points failed.*overflowed"):
        curve = mine_ib.sweep(
            build, (X, Y), (X, Y), betas=[0.1, 0.2], epochs=2, batch_size=16, verbose=False
        )
    assert list(curve.to_frame().error.isna()) == [True, False]


def test_step_digest_ignores_beta_but_not_constants_outside_the_config():
    class ScaledLoss(keras.losses.Loss):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

    def compute_digest(beta, loss, seed=0):
        model = build_model(beta, seed, penalty="mine")
        model.compile("adam", loss, metrics=["accuracy"])
        return hashing.compute_step_digest(model)

    def make_closure(scale):
        def compute_loss(y, logits):
            return scale * CROSS_ENTROPY(y, logits)

        return compute_loss

    for make_loss in (ScaledLoss, make_closure):
        digest = compute_digest(0.1, make_loss(1.0))
        assert digest == compute_digest(0.2, make_loss(1.0), seed=1)
        assert digest != compute_digest(0.1, make_loss(2.0))
