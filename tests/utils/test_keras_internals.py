"""One test for each private name of Keras that the package relies on."""

import ast

import keras
import numpy as np
import pytest
from helpers import ROOT, to_numpy
from keras import layers, ops

from mine_ib.utils import keras_internals as internals

pytestmark = pytest.mark.contract
X = np.ones((4, 3), "float32")


def compile_model(*stack, **options):
    model = keras.Sequential([keras.Input((3,)), *stack])
    model.compile("sgd", "mse", **options)
    return model


def test_no_other_module_uses_private_keras_names():
    defined = set()
    used = {}
    for file in set((ROOT / "mine_ib").rglob("*.py")) - {ROOT / "mine_ib/utils/keras_internals.py"}:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_":
                used[node.attr] = file.name
                defined |= {node.attr} if isinstance(node.ctx, ast.Store) else set()
            elif isinstance(node, ast.ImportFrom):
                assert not node.module.startswith("keras.src"), file
    assert {name: used[name] for name in used.keys() - defined - {"_replace", "_repr_html_"}} == {}
    assert not {name for name in defined if name[0] == "_" != name[-1]} & set(
        dir(compile_model(layers.Dense(1)))
    )


def test_flatten_layers():
    dense = layers.Dense(1)
    inner = keras.Sequential([dense])
    outer = keras.Sequential([inner])
    assert internals.flatten_layers(outer) == [outer, inner, dense]


def test_get_own_variables():
    layer = layers.BatchNormalization()
    model = compile_model(layer)
    names = [v.name for v in internals.get_own_variables(layer)]
    assert names == ["gamma", "beta", "moving_mean", "moving_variance"]
    assert [v.name for v in internals.get_own_non_trainable_variables(layer)] == names[2:]
    assert internals.get_own_variables(model) == []


def test_get_seed_states():
    (state,) = internals.get_seed_states(compile_model(layers.Dropout(0.5, seed=7)))
    assert list(state.numpy()) == [7, 0]


def test_clear_losses():
    layer = layers.ActivityRegularization(l1=1.0)
    layer(X)
    assert len(layer.losses) == 1
    internals.clear_losses(layer)
    assert layer.losses == []


def test_copy_mask():
    masked = layers.Embedding(3, 1, mask_zero=True, embeddings_initializer="ones")(
        np.array([[1, 0]])
    )
    other = ops.convert_to_tensor([[[2.0], [8.0]]])
    internals.copy_mask(masked, other)
    assert to_numpy(layers.GlobalAveragePooling1D()(other)).item() == 2


def test_attach_mask():
    tensor = internals.attach_mask(ops.array([[[2.0], [8.0]]]), ops.array([[False, True]]))
    assert to_numpy(layers.GlobalAveragePooling1D()(tensor)).item() == 8


def test_list_output_losses_and_unwrap_loss():
    model = keras.Sequential([layers.Dense(1)])
    huber = keras.losses.Huber()
    model.compile("sgd", {"a": "mse", "b": huber})
    outputs = {"a": ops.ones((2, 1)), "b": ops.ones((2, 1))}
    internals.get_compiled_loss(model)(outputs, outputs)
    losses = {path: internals.unwrap_loss(v) for path, v in internals.list_output_losses(model)}
    assert losses == {("a",): keras.losses.mean_squared_error, ("b",): huber}


def test_get_compiled_loss_and_metrics():
    model = compile_model(layers.Dense(3, kernel_regularizer="l2"), metrics=["mae"])
    y = ops.ones((4, 3))
    output = 3 * ops.ones((4, 3))
    assert to_numpy(internals.get_compiled_loss(model)(y, output)) == 4
    internals.get_compiled_metrics(model).update_state(y, output)
    assert to_numpy(internals.get_compiled_metrics(model).result()["mae"]) == 2


def test_resolve_auto_jit_compile():
    model = compile_model(layers.Dense(1), jit_compile="auto")
    assert internals.resolve_auto_jit_compile(model) is model.jit_compile


def test_is_validation_call(monkeypatch):
    model = compile_model(layers.Dense(3))
    calls = []
    monkeypatch.setattr(model, "evaluate", lambda **kwargs: calls.append(kwargs) or {})
    model.fit(X, X, validation_data=(X, X), verbose=0)
    assert internals.is_validation_call(calls[0])


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires TensorFlow")
def test_is_profiling_batches(tmp_path):
    callbacks = (keras.callbacks.TensorBoard(tmp_path, profile_batch=batch) for batch in (0, 2))
    assert list(map(internals.is_profiling_batches, callbacks)) == [False, True]


def test_get_loss_tracker():
    model = compile_model(layers.Dense(1))
    loss = model.evaluate(X, X[:, :1], verbose=0)
    assert to_numpy(internals.get_loss_tracker(model).result()) == pytest.approx(loss)


def test_stateless_scope_counts_mapped_and_assigned_variables():
    mapped, other = keras.Variable(0.0), keras.Variable(0.0)
    assert not internals.is_stateless()
    with keras.StatelessScope([(mapped, 1.0)]):
        assert (internals.is_stateless(), internals.count_scope_variables()) == (True, 1)
        other.assign(2.0)
        assert internals.count_scope_variables() == 2


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Requires TensorFlow")
def test_use_stateless_updates():
    variable = keras.Variable([1.0])
    optimizer = keras.optimizers.SGD(0.5, weight_decay=0.2)
    optimizer.build([variable])
    mapping = [(v, v.numpy()) for v in (variable, *optimizer.variables)]
    with keras.StatelessScope(mapping), internals.use_stateless_updates(optimizer):
        optimizer.apply([ops.ones(1)], [variable])
        assert to_numpy(variable.value) == pytest.approx([1 - 0.1 - 0.5])
    optimizer.apply([ops.zeros(1)], [variable])
    assert variable.numpy() == pytest.approx([0.9])


@pytest.mark.skipif(
    keras.backend.backend() == "jax",
    reason="On JAX, fused steps are compiled without this function.",
)
def test_make_train_function():
    model = compile_model(layers.Dense(3))
    internals.make_train_function(model, lambda data: {"loss": ops.sum(data[0])})
    assert model.train_on_batch(X, X) == 12
    assert "train_step" not in vars(model)


@pytest.mark.skipif(
    keras.backend.backend() == "tensorflow", reason="TensorFlow builds inside the train step."
)
def test_mixin_builds_from_a_batch():
    class RaisingModel(internals.BuildFromBatchMixin, keras.Model):
        def build_from_batch(self, batch):
            raise LookupError(tuple(batch[0].shape))

    model = RaisingModel()
    model.compile("sgd")
    with pytest.raises(LookupError, match="4, 3"):
        model.fit(X, X, verbose=0)


def test_is_symbolic_call():
    assert not internals.is_symbolic_call()
    with keras.SymbolicScope():
        assert internals.is_symbolic_call()


def test_get_optimized_variables():
    variable = keras.Variable([1.0])
    optimizer = keras.optimizers.SGD()
    optimizer.build([variable])
    assert [id(v) for v in internals.get_optimized_variables(optimizer)] == [id(variable)]


def test_loss_read_hook_is_called_by_a_parent():
    calls = []

    class HookedLayer(internals.LossReadHook, keras.layers.Identity):
        def on_losses_read(self):
            calls.append(True)

    model = keras.Sequential([HookedLayer()])
    model(keras.ops.ones((1, 1)))
    assert not calls
    assert model.losses == []
    assert calls
