"""The behaviour of `InformationBottleneck` on every backend."""

import functools

import keras
import numpy as np
import pytest
from helpers import (
    CROSS_ENTROPY,
    NO_XLA,
    TOLERANCE,
    assert_same_state,
    make_blobs,
    make_classifier,
    to_numpy,
)
from keras import layers

import mine_ib

pytestmark = pytest.mark.contract
X, Y = make_blobs()


def test_loss_is_the_sum_of_its_terms_and_beta_changes_without_retracing():
    model = make_classifier(0.05, xla=True)
    history = model.fit(X, Y, batch_size=32, epochs=10, validation_data=(X, Y), verbose=0).history
    assert {name for name in history if "val_" not in name} == {
        "loss",
        "task_loss",
        "mi",
        "beta",
        "accuracy",
    }
    for prefix in ("", "val_"):
        task, rate = (np.array(history[prefix + name]) for name in ("task_loss", "mi"))
        np.testing.assert_allclose(history[prefix + "loss"], task + 0.05 * rate, rtol=1e-4)
    assert history["accuracy"][-1] > 0.85

    if keras.backend.backend() != "torch":
        model.bottleneck.call = None  # A new trace would fail.
    beta_callback = keras.callbacks.LambdaCallback()
    beta_callback.on_epoch_begin = lambda epoch, logs: setattr(beta_callback.model, "beta", 3.0)
    later_history = model.fit(
        X, Y, batch_size=32, epochs=20, callbacks=[beta_callback], verbose=0
    ).history
    assert later_history["beta"][0] == pytest.approx(3.0)
    assert later_history["loss"][0] == pytest.approx(
        later_history["task_loss"][0] + 3 * later_history["mi"][0], rel=1e-4
    )
    assert later_history["mi"][-1] < 0.3 * history["mi"][-1]


def test_resuming_from_a_file_is_exact(tmp_path):
    def make_model():
        keras.utils.set_random_seed(1)
        schedule = keras.optimizers.schedules.PolynomialDecay(0.01, 16, 0.2)
        return make_classifier(
            schedule, [layers.BatchNormalization(), layers.Dropout(0.2, (None, 16))]
        )

    options = {"batch_size": 64, "shuffle": False, "verbose": 0}
    uninterrupted = make_model()
    save = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    history = uninterrupted.fit(X, Y, epochs=4, callbacks=[save], **options).history
    np.testing.assert_allclose(
        history["beta"], 0.01 + 0.19 * (1.5 + 4 * np.arange(4)) / 16, rtol=1e-4
    )
    resumed = keras.saving.load_model(tmp_path / "2.keras")
    resumed.fit(X, Y, epochs=2, **options)
    assert_same_state(uninterrupted, resumed)


def test_predict_has_no_noise_and_evaluate_is_reproducible():
    model = make_classifier(penalty="vib")
    mean, _ = model.encoder.posterior(X)
    logits = model.predict(X, batch_size=128, verbose=0)
    np.testing.assert_allclose(logits, to_numpy(model.decoder(mean)), atol=TOLERANCE)
    np.testing.assert_allclose(logits, to_numpy(model.predictor()(X)), atol=TOLERANCE)
    np.testing.assert_allclose(model.predict(X, 5, verbose=0), logits, atol=TOLERANCE)
    first, second = (model.evaluate(X, Y, 128, verbose=0, return_dict=True) for _ in range(2))
    assert first == second
    assert abs(first["task_loss"] - float(to_numpy(CROSS_ENTROPY(Y, logits)))) > 1e-3


@pytest.mark.parametrize(
    ("encoder", "options"),
    [
        (mine_ib.GaussianEncoder, {"penalty": "ceb"}),
        (mine_ib.GaussianEncoder, {"penalty": "leave_one_out"}),
        (mine_ib.GaussianEncoder, {"power": 2}),
        (mine_ib.AdditiveNoiseEncoder, {"critic": "concat"}),
        (functools.partial(mine_ib.PropagatedNoiseEncoder, output_noise=False), {}),
    ],
)
def test_variants_train_with_a_last_batch_of_one_row_and_reload(encoder, options, tmp_path):
    model = mine_ib.InformationBottleneck(
        encoder(layers.Dense(16, "relu"), 4), layers.Dense(4), 0.01, **options
    )
    model.compile(keras.optimizers.Adam(0.02), CROSS_ENTROPY, metrics=["accuracy"], **NO_XLA)
    history = model.fit(
        *make_blobs(257), batch_size=64, epochs=10, verbose=0, shuffle=False
    ).history
    assert np.isfinite(list(history.values())).all()
    assert history["accuracy"][-1] > 0.75
    assert ("mi" if model.encoder.has_density else "mi_lower") in history
    model.save(tmp_path / "model.keras")
    assert_same_state(model, keras.saving.load_model(tmp_path / "model.keras"))


def test_critic_trains_at_beta_zero_without_changing_the_encoder():
    models = []
    for options in ({"critic": "separable"}, {"penalty": "vib"}):
        keras.utils.set_random_seed(0)
        model = make_classifier(0.0, **options)
        models.append(model)
        model.compile(
            model.optimizer, CROSS_ENTROPY, critic_optimizer=keras.optimizers.Adam(3e-3), **NO_XLA
        )
        model.build_for_data(X)
        for variable, first in zip(
            model.encoder.variables + model.decoder.variables,
            models[0].encoder.variables + models[0].decoder.variables,
            strict=True,
        ):
            variable.assign(first.numpy())
    histories = [
        model.fit(X, Y, batch_size=64, epochs=10, shuffle=False, verbose=0).history
        for model in models
    ]
    assert histories[0]["mi"][-1] > max(histories[0]["mi"][0] + 0.5, 1.0)
    np.testing.assert_allclose(histories[0]["loss"], histories[1]["loss"], rtol=1e-3)


def test_custom_penalty_uses_the_critic_optimizer():
    class LearnedPrior(mine_ib.Penalty):
        def build(self, code_shape):
            self.center = self.add_weight(shape=code_shape.z[1:], initializer="zeros")

        def call(self, code):
            return keras.ops.mean(keras.ops.square(code.mean - 5 - self.center))

    model = make_classifier(penalty=LearnedPrior())
    model.compile(
        keras.optimizers.SGD(0.0),
        CROSS_ENTROPY,
        critic_optimizer=keras.optimizers.SGD(2.0),
        run_eagerly=True,
    )
    model.train_on_batch(X, Y)
    mean = to_numpy(model.encoder.posterior(X)[0]).mean(axis=0)
    np.testing.assert_allclose(model.penalty.center.numpy(), mean - 5, rtol=1e-4)


@pytest.mark.parametrize("rows", [9, 251])
def test_steps_per_execution_drops_no_sample(rows):
    x = X[:rows]
    y = Y[:rows]
    options = {"batch_size": 4, "verbose": 0}
    model = make_classifier(penalty="vib", xla=True)
    model.fit(x, y, **options)
    assert model.optimizer.iterations.numpy() == -(-rows // 4)
    np.testing.assert_allclose(model.predict(x, **options), to_numpy(model(x)), atol=TOLERANCE)
    batch_callbacks = [keras.callbacks.LambdaCallback(on_test_batch_end=lambda batch, logs: None)]
    assert model.evaluate(x, y, **options) == pytest.approx(
        model.evaluate(x, y, callbacks=batch_callbacks, **options), rel=1e-4
    )


class TestInvalidData:
    @pytest.mark.parametrize(
        ("x", "y", "options", "message"),
        [
            (np.where(np.arange(256)[:, None] == 7, np.nan, X), Y, {}, "Row 7 holds nan"),
            (np.where(np.arange(256)[:, None] == 9, None, X), Y, {}, "Row 9 holds nan"),
            (X.astype(float) * 1e39, Y, {}, "finite in float32"),
            (X, Y + 1, {}, "from 0 to 3.*holds 4"),
            (X, Y - 1, {}, "holds -1"),
            (X, Y / 2, {}, "whole numbers"),
            (X, Y.astype(str), {}, "must be numbers"),
            (X, Y, {"batch_size": 1}, "batch_size=1"),
            (X, Y, {"validation_data": (X, Y + 1)}, "from 0 to 3"),
            (X[:0], Y[:0], {}, "no rows"),
            (X[:100], Y, {}, "cardinality"),
        ],
    )
    def test_invalid_arrays_raise_before_training(self, x, y, options, message):
        model = make_classifier(penalty="vib")
        with pytest.raises(ValueError, match=message):
            model.fit(x, y, verbose=0, **options)
        assert model.optimizer.iterations.numpy() == 0

    def test_compiled_step_detects_invalid_batches(self):
        model = make_classifier(layers=[layers.BatchNormalization()], penalty="vib")
        model.compile("adam", CROSS_ENTROPY, jit_compile=keras.backend.backend() != "torch")
        valid_batch = (X[:32], Y[:32])
        invalid_x = X[:32].copy()
        invalid_x[3, 2] = np.nan
        for batches, message in (
            ([valid_batch, (invalid_x, Y[:32]), valid_batch], "NaN or infinity, in 1 of 3"),
            ([valid_batch, (X[:32], Y[:32] + 4), valid_batch], "from 0 to 3.*in 1 of 3"),
            ([(X[:1], Y[:1])] * 3, "batch size of at least 2"),
        ):
            with pytest.raises(ValueError, match=message):
                model.fit((batch for batch in batches), verbose=0, shuffle=False)
            assert all(np.isfinite(weight).all() for weight in model.get_weights())

    def test_non_finite_batch_changes_no_weight_without_batch_norm(self):
        model = make_classifier(optimizer=keras.optimizers.SGD(0.1))
        model.compile(model.optimizer, CROSS_ENTROPY, critic_optimizer="sgd", **NO_XLA)
        model.train_on_batch(X, Y)
        before = [v.numpy().copy() for v in model.trainable_weights]
        for value in (np.nan, np.inf):
            invalid_x = np.where(np.arange(6) == 2, value, X).astype("float32")
            with pytest.raises(ValueError, match="NaN or infinity"):
                model.fit((batch for batch in [(invalid_x, Y)] * 2), verbose=0, shuffle=False)
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
        for variable, value in zip(model.trainable_weights, before, strict=True):
            np.testing.assert_array_equal(variable.numpy(), value)

    def test_overflow_is_skipped_and_reported(self):
        model = make_classifier()
        model.run_eagerly = keras.backend.backend() != "jax"
        model.train_on_batch(X, Y)
        penalty_state = model.penalty.non_trainable_weights
        before = [v.numpy().copy() for v in penalty_state]
        with pytest.warns(RuntimeWarning, match="overflowed in 1 of 1"):
            logs = model.train_on_batch(X * 1e30, Y, return_dict=True)
        assert np.isfinite(list(logs.values())).all()
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
        for variable, value in zip(penalty_state, before, strict=True):
            np.testing.assert_array_equal(variable.numpy(), value)
