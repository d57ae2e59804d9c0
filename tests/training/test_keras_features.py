"""Callbacks, precision, replicas, export and step counts, on TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import CROSS_ENTROPY, assert_same_state, make_blobs, make_classifier, run_python
from keras import callbacks, layers

import mine_ib
from mine_ib.training import execution

X, Y = make_blobs()
FIT_OPTIONS = {"batch_size": 64, "shuffle": False, "verbose": 0}


def make_seeded_classifier(**options):
    keras.utils.set_random_seed(0)
    return make_classifier(**options)


def test_step_counts_are_exact():
    model = make_classifier(penalty="vib", xla=True)
    infinite = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(8)
    model.fit(infinite, steps_per_epoch=30, epochs=2, verbose=0, shuffle=False)
    assert model.optimizer.iterations.numpy() == 60
    assert len(model.predict(infinite, steps=3, verbose=0)) == 24
    seen = []
    model.fit(
        X,
        Y,
        batch_size=8,
        verbose=0,
        callbacks=[
            callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
        ],
    )
    assert seen == list(range(32))


@pytest.mark.slow
def test_dataset_of_unknown_length_with_an_inner_short_batch_loses_no_step():
    batched = tf.data.Dataset.from_tensor_slices(make_blobs(8 * 61 + 3)).batch(8)
    data = batched.concatenate(batched.take(9)).filter(lambda *_: True)
    multi_step = make_seeded_classifier(penalty="vib", xla=True)
    single_step = make_seeded_classifier(penalty="vib")
    for model in (multi_step, single_step):
        model.fit(data, epochs=2, shuffle=False, verbose=0)
    assert multi_step.optimizer.iterations.numpy() == 2 * 71
    assert_same_state(multi_step, single_step, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_backup_and_restore_continues_exactly(tmp_path):
    class Interrupt(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise KeyboardInterrupt

    uninterrupted = make_seeded_classifier(layers=[layers.Dropout(0.1)])
    resumed = make_seeded_classifier(layers=[layers.Dropout(0.1)])
    with pytest.raises(KeyboardInterrupt):
        uninterrupted.fit(
            X,
            Y,
            epochs=4,
            callbacks=[callbacks.BackupAndRestore(tmp_path), Interrupt()],
            **FIT_OPTIONS,
        )
    uninterrupted.fit(X, Y, epochs=2, **FIT_OPTIONS)
    history = resumed.fit(
        X, Y, epochs=4, callbacks=[callbacks.BackupAndRestore(tmp_path)], **FIT_OPTIONS
    )
    assert history.epoch == [2, 3]
    assert_same_state(uninterrupted, resumed)


def test_early_stopping_tensorboard_and_learning_rate_callbacks(tmp_path):
    model = make_classifier(0.0, penalty="vib")
    rates = callbacks.LearningRateScheduler(lambda epoch, rate: 0.01 if epoch < 3 else 5.0)
    stop = callbacks.EarlyStopping(
        "val_task_loss", mode="min", patience=1, restore_best_weights=True
    )
    path = mine_ib.InformationPath(X, Y, every=2)
    all_callbacks = [rates, path, stop, callbacks.TensorBoard(tmp_path)]
    history = model.fit(
        X, Y, epochs=20, validation_data=(X, Y), callbacks=all_callbacks, **FIT_OPTIONS
    ).history
    assert len(history["loss"]) == 4
    assert (
        model.evaluate(X, Y, 64, verbose=0, return_dict=True)["task_loss"]
        == history["val_task_loss"][2]
    )
    assert float(model.optimizer.learning_rate.numpy()) == 5.0
    assert float(model.optimizer.others[0].learning_rate.numpy()) == pytest.approx(3e-3)
    assert b"epoch_mi" in next((tmp_path / "train").glob("events*")).read_bytes()
    assert list(path.to_frame().epoch) == [2, 4]
    assert path.plot().collections


def test_weight_averaging():
    model = make_classifier(
        optimizer=keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5), penalty="vib"
    )
    kernels = []
    record = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: kernels.append(model.decoder.kernel.numpy())
    )
    history = model.fit(
        X, Y, validation_data=(X, Y), callbacks=[record, callbacks.SwapEMAWeights()], **FIT_OPTIONS
    ).history
    np.testing.assert_allclose(
        model.decoder.kernel.numpy(), np.tensordot([1, 1, 2, 4], kernels, 1) / 8, atol=1e-5
    )
    assert model.evaluate(X, Y, 64, verbose=0)[0] == pytest.approx(history["val_loss"][0], rel=1e-4)


def test_sample_weights_scale_only_the_task_loss():
    model = make_classifier(optimizer=keras.optimizers.SGD(0.0), penalty="vib")
    model.run_eagerly = True
    plain, doubled = (
        model.evaluate(X, Y, 64, 0, np.full(256, w), return_dict=True) for w in (1.0, 2.0)
    )
    assert (doubled["task_loss"], doubled["mi"]) == pytest.approx(
        (2 * plain["task_loss"], plain["mi"])
    )
    logs = model.fit(X, Y, class_weight=dict.fromkeys(range(4), 0.0), **FIT_OPTIONS).history
    assert logs["task_loss"] == [0]
    assert logs["loss"][0] == pytest.approx(0.05 * logs["mi"][0])


def test_regularisers_enter_the_loss_but_not_the_task_loss():
    layer = layers.Dense(3, kernel_regularizer=keras.regularizers.L2(1.0))
    model = make_classifier(layers=[layer], penalty="vib")
    logs = model.evaluate(X, Y, 64, verbose=0, return_dict=True)
    assert logs["loss"] - logs["task_loss"] - 0.05 * logs["mi"] == pytest.approx(
        np.sum(layer.kernel.numpy() ** 2), 1e-4
    )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    try:
        model = make_classifier()
    finally:
        keras.config.set_dtype_policy("float32")
    history = model.fit(X, Y, epochs=20, **FIT_OPTIONS).history
    assert model.encoder.backbone.compute_dtype == policy.removeprefix("mixed_")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (
        policy == "mixed_float16"
    )
    assert history["accuracy"][-1] > 0.85
    assert history["mi"][-1] == pytest.approx(model.information(X, Y).rate_upper, rel=0.25)
    model.save(tmp_path / "model.keras")
    assert_same_state(model, keras.saving.load_model(tmp_path / "model.keras"))


@pytest.mark.slow
def test_two_replicas_and_a_saved_model_in_a_new_process(tmp_path):
    model = make_classifier()
    model.build_for_data(X)
    model.save(tmp_path / "model.keras")
    run_python(
        """
import sys, numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, mine_ib
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = keras.saving.load_model(sys.argv[1], safe_mode=True)
    model.compile(keras.optimizers.Adam(0.01), model.loss)
from helpers import make_blobs
x, y = make_blobs(1024)
logs = {k: v[-1] for k, v in model.fit(x, y, batch_size=128, epochs=25, verbose=0).history.items()}
result = model.information(x, y)
assert abs(logs["loss"] - logs["task_loss"] - 0.05 * logs["mi"]) < 1e-4, logs
assert abs(logs["mi"] / result.rate_upper - 1) < 0.2 and result.rate_upper < 3.2, (logs, result)
assert abs(logs["task_loss"] - result.task_loss) < 0.04, (logs, result)
""",
        tmp_path / "model.keras",
    )


def test_export_excludes_the_critic(tmp_path):
    model = make_classifier()
    expected = model.predict(X, verbose=0)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    np.testing.assert_allclose(served.serve(X), expected, atol=1e-5)
    plain = model.predictor()
    assert plain.count_params() == (6 * 16 + 16) + (16 * 4 + 4) + (4 * 4 + 4)
    assert "mine_ib" not in plain.to_json()


def test_text_of_varying_length_and_dict_inputs_from_tf_data(tmp_path):
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    extra = keras.Input((1,), name="extra")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(12, 8, mask_zero=True)(tokens))
    backbone = keras.Model(
        {"tokens": tokens, "extra": extra}, layers.Concatenate()([pooled, extra])
    )
    model = mine_ib.InformationBottleneck(
        mine_ib.GaussianEncoder(backbone, 2), layers.Dense(2), 0.01, "vib"
    )
    model.compile(keras.optimizers.Adam(0.05), CROSS_ENTROPY, metrics=["accuracy"])
    rng = np.random.default_rng(0)
    rows = [
        ({"tokens": rng.integers(1, 6, rng.integers(2, 9)) + 5 * (i % 2), "extra": [0.0]}, i % 2)
        for i in range(128)
    ]
    spec = (
        {"tokens": tf.TensorSpec([None], tf.int32), "extra": tf.TensorSpec([1])},
        tf.TensorSpec([], tf.int32),
    )
    data = tf.data.Dataset.from_generator(lambda: iter(rows), output_signature=spec).padded_batch(
        16
    )
    assert not execution.is_xla_beneficial(model, data)
    model.fit(data, epochs=5, verbose=0, shuffle=False)
    assert model.information(data).metrics["accuracy"] > 0.9
    model.save(tmp_path / "model.keras")
    batch = next(iter(data))[0]
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "model.keras").predictor()(batch),
        model(batch),
        atol=1e-6,
    )


def test_sentences_as_a_list_or_as_numpy_text():
    y = np.arange(200) % 2
    sentences = [f"{'so ' * (i % 5)}{['bad', 'good'][label]} {i}" for i, label in enumerate(y)]
    backbone = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            layers.TextVectorization(vocabulary=["so", "bad", "good"]),
            layers.Embedding(5, 4, mask_zero=True),
            layers.GlobalAveragePooling1D(),
        ]
    )
    encoder = mine_ib.GaussianEncoder(backbone, 2)
    model = mine_ib.InformationBottleneck(encoder, layers.Dense(2), penalty="vib")
    model.compile(keras.optimizers.Adam(0.05), CROSS_ENTROPY)
    model.fit(sentences, y, 20, epochs=5, verbose=0, validation_data=(np.array(sentences), y))
    assert model.information(sentences, y).relevance > 0.6
    assert model.predict(["so good", "bad"], verbose=0).argmax(axis=1).tolist() == [1, 0]


def test_backbone_runs_once_per_step_if_frozen_and_twice_if_trainable():
    calls = []
    batch_norm = layers.BatchNormalization(trainable=False)
    model = make_classifier(
        layers=[batch_norm, layers.Lambda(lambda t: calls.append(1) or t, (16,))]
    )
    model.build_for_data(X)
    for trainable, passes in ((False, 1), (True, 2)):
        batch_norm.trainable = trainable
        model.compile("adam", CROSS_ENTROPY, run_eagerly=True)
        calls.clear()
        model.train_on_batch(X, Y)
        assert len(calls) == passes
