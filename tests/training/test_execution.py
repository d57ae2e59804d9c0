"""Fused steps make the same updates as Keras's loop, on every backend."""

import inspect

import keras
import numpy as np
import pytest
from helpers import CROSS_ENTROPY, NO_XLA, TOLERANCE, assert_same_state, make_blobs, make_classifier

import mine_ib
from mine_ib.ops import sampling
from mine_ib.training import data_adapter, step_fusion
from mine_ib.training.fit_options import FitOptions

pytestmark = pytest.mark.contract
requires_xla = pytest.mark.skipif(keras.backend.backend() == "torch", reason="Requires XLA")


def test_train_on_batch_ignores_steps_per_execution():
    x, y = make_blobs(4)
    model = make_classifier(penalty="vib")
    model.compile("adam", CROSS_ENTROPY, **{**NO_XLA, "steps_per_execution": 4})
    model.train_on_batch(x, y)
    assert model.optimizer.iterations.numpy() == 1
    assert model.predict_on_batch(x).shape == (4, 4)


def test_fit_options_match_the_signature_of_keras():
    expected = list(inspect.signature(keras.Model.fit).parameters.values())[1:]
    actual = inspect.signature(FitOptions).parameters.values()
    assert [(p.name, p.default) for p in actual] == [(p.name, p.default) for p in expected]


@requires_xla
@pytest.mark.parametrize(
    ("batches", "shuffle"), [(24, False), (24, True), (52, True)]
)  # 53 steps have no divisor to fuse.
def test_fused_steps_match_single_steps_and_report_the_step_count(batches, shuffle, capsys):
    x, y = make_blobs(8 * batches + 3)
    models = []
    histories = []
    for steps in ("auto", 1):
        keras.utils.set_random_seed(0)
        models.append(make_classifier(penalty="vib"))
        models[-1].compile("adam", CROSS_ENTROPY, steps_per_execution=steps)
        models[-1].set_expected_steps(10**6)
        histories.append(models[-1].fit(x, y, 8, 2, verbose=int(steps == "auto"), shuffle=shuffle))
    assert models[0].optimizer.iterations.numpy() == 2 * (batches + 1)
    assert_same_state(*models, atol=10 * TOLERANCE, rtol=1e-4)
    np.testing.assert_allclose(*(h.history["loss"] for h in histories), rtol=10 * TOLERANCE)
    assert histories[0].params["steps"] == batches + 1
    output = capsys.readouterr().out
    assert f"{batches + 1}/{batches + 1}" in output
    assert f"{2 * batches}/" not in output


@requires_xla
def test_fused_batches_run_as_one_step_raise(monkeypatch):
    """With NNX, Keras ignores the replaced `train_step` and raises no error."""
    train_function = step_fusion.make_train_function
    monkeypatch.setattr(
        step_fusion, "make_train_function", lambda model, _: train_function(model, 96)
    )
    with pytest.raises(RuntimeError, match="made 1 updates where it should have made 12"):
        make_classifier(penalty="vib", xla=True).fit(*make_blobs(96), batch_size=8, verbose=0)


@requires_xla
def test_padded_last_batch_needs_no_second_trace():
    sizes = []

    class RecordingVIB(mine_ib.VIB):
        def call(self, code, training=False):
            sizes.extend([code.z.shape[0]] * training)
            return super().call(code)

    model = make_classifier(penalty=RecordingVIB(), xla=True)
    model.fit(*make_blobs(100), batch_size=8, epochs=2, verbose=0)
    assert (sizes, model.step_count) == ([8], 26)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires TensorFlow")
@pytest.mark.parametrize(("batch_size", "expected"), [(64, False), (4096, True)])
def test_short_fit_uses_xla_only_for_large_batches(batch_size, expected):
    x, y = make_blobs(batch_size)
    model = make_classifier()
    model.build_for_data(x)
    model.compile("adam", model.loss, jit_compile="auto")
    config = model._select_fit_config(FitOptions(x, y, batch_size, epochs=200))
    assert config.jit_compile == expected


def test_epoch_contains_every_row_and_pads_with_different_rows():
    batches = data_adapter.ArrayDataset(
        (np.arange(10), None, None), 4, iter(range(9)).__next__, epoch_rows=12
    )
    paddings = set()
    for _ in range(5):
        batches.on_epoch_begin()
        seen = np.concatenate([batches[index] for index in range(len(batches))])
        assert sorted(seen[:10]) == list(range(10))
        paddings.add(tuple(seen[10:]))
    assert len(paddings) == 5


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires TensorFlow")
def test_noise_operations_have_gpu_kernels_with_device_outputs():
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    seed_generator = keras.random.SeedGenerator(0)
    graph = (
        tf.function(lambda: sampling.sample_normal((100, 32), seed_generator))
        .get_concrete_function()
        .graph
    )
    large_ops = [op for op in graph.get_operations() if any(t.shape == [3200] for t in op.outputs)]
    assert len(large_ops) > 20
    for op in large_ops:
        (kernel,) = (
            kernel
            for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
            if kernel.device_type == "GPU"
            and all(op.get_attr(c.name) in c.allowed_values.list.type for c in kernel.constraint)
        )
        assert not {arg.name for arg in op.op_def.output_arg} & set(kernel.host_memory_arg)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires TensorFlow")
def test_fused_batches_of_a_dataset_match_single_steps():
    import tensorflow as tf

    batches = tf.data.Dataset.from_tensor_slices(make_blobs(243)).batch(8)
    dataset = batches.concatenate(batches)  # It has a short batch in the middle and at the end.
    models = []
    for options in ({}, NO_XLA):
        keras.utils.set_random_seed(0)
        models.append(make_classifier(penalty="vib", xla=True))
        models[-1].compile("sgd", CROSS_ENTROPY, **options)
        models[-1].set_expected_steps(10**6)
        models[-1].fit(dataset, epochs=2, verbose=0, shuffle=False)
    assert models[0]._select_fit_config(FitOptions(dataset)).fuses_batches
    assert models[0].step_count == 124
    assert_same_state(*models, atol=10 * TOLERANCE, rtol=1e-4)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires TensorFlow")
def test_validation_is_traced_once_its_steps_repay_it():
    import tensorflow as tf

    modes = []

    class RecordingVIB(mine_ib.VIB):
        def call(self, code, training=False):
            modes.extend([tf.executing_eagerly()] * (not training))
            return super().call(code)

    data = make_blobs(48)
    model = make_classifier(penalty=RecordingVIB(), optimizer=keras.optimizers.SGD(0.0))
    model.build_for_data(data[0])
    modes.clear()
    losses = [
        model.fit(*data, 8, verbose=0, validation_data=data).history["val_loss"] for _ in range(2)
    ]
    assert modes == [True] * 6 + [False]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
