"""Every output of a model with a sensitive attribute is covered by its certificate or refused."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import stored_sweeps
from fairness_data import make_fair_model, make_people
from helpers import CROSS_ENTROPY, NO_XLA, ROOT, run_python, to_numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

from mine_ib.fairness.record import NotCertifiedError
from mine_ib.fairness.release import GRID_STEP

STORED_MODEL = ROOT / "tests/stored/format1/max_gap.keras"
X = stored_sweeps.make_data(64, 0)[0]
requires_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="Tests a TensorFlow feature."
)
RELEASES = {
    "predict": lambda model, x: model.predict(x),
    "predict_on_batch": lambda model, x: model.predict_on_batch(x),
    "encode": lambda model, x: model.encode(x),
    "encode_with_seed": lambda model, x: model.encode(x, seed=0),
    "call": lambda model, x: to_numpy(model(x)),
    "predictor": lambda model, x: to_numpy(model.predictor()(x)),
}


@pytest.fixture
def model():
    return keras.saving.load_model(STORED_MODEL)


def perturb_weights(model):
    kernel = model.encoder.mean_head.kernel
    kernel.assign(kernel + 0.01)


@pytest.mark.contract
@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_release_needs_the_certified_weights_and_a_met_gap(model, release):
    assert len(release(model, X)) == 64
    weights = model.get_weights()
    perturb_weights(model)
    assert model.certificate is None
    with pytest.raises(NotCertifiedError, match="no certificate"):
        release(model, X)
    model.set_weights(weights)
    assert len(release(model, X)) == 64
    model.hiding.max_gap = 0.1
    with pytest.raises(NotCertifiedError, match="misses max_gap=0.1"):
        release(model, X)


@pytest.mark.contract
def test_compiled_predictor_verifies_the_weights_at_each_call(model):
    predictor = model.predictor()
    assert (predictor.predict(X, verbose=0) != predictor.predict(X, verbose=0)).mean() > 0.95
    perturb_weights(model)
    with pytest.raises(Exception, match="no certificate"):
        predictor.predict(X, verbose=0)


def test_quantizing_discards_the_certificate(model):
    model.quantize("int8")
    assert model.certificate is None


@requires_tensorflow
def test_export_needs_a_met_gap(model, tmp_path):
    model.hiding.max_gap = 0.1
    with pytest.raises(NotCertifiedError):
        model.export(tmp_path / "refused", verbose=False)
    assert not (tmp_path / "refused").exists()
    model.export(tmp_path / "accepted", verbose=False, accept_gap=0.3)


@pytest.mark.contract
def test_codes_are_gaussian_samples_on_a_grid(model):
    x = X[:1].repeat(20_000, axis=0)
    mean, stddev = (to_numpy(t)[0] for t in model.encoder.posterior(x[:1]))
    compiled = keras.Sequential([keras.Input((3,)), model.predictor().layers[1]])
    for codes in (model.encode(x), compiled.predict(x, 5000, verbose=0)):
        assert not np.mod(codes, GRID_STEP).any()
        assert stats.kstest(((codes - mean) / stddev).ravel(), "norm").statistic < 0.015


def test_low_bits_of_any_encoder_do_not_identify_the_mean(model):
    """A float32 sum near 0 is a multiple of the spacing of its larger operands."""
    encoder = model.encoder
    encoder.mean_head.set_weights([np.zeros((8, 2)), np.ones(2)])
    codes = encoder.encode(X[:1].repeat(100_000, axis=0)).astype(float)
    small = codes[np.abs(codes) < 0.02]
    assert len(small) > 100
    assert np.mean(small * 2**24 % 1 == 0) < 0.1


@requires_tensorflow
@pytest.mark.slow
def test_forked_workers_draw_different_noise_under_op_determinism():
    code = """
import os, sys, keras, numpy as np, tensorflow as tf, mine_ib
keras.utils.set_random_seed(0)
tf.config.experimental.enable_op_determinism()
model, x = keras.saving.load_model(sys.argv[1]), np.ones((2, 3), "float32")
print(model.predictor().predict(x, verbose=0).tolist())
print(model.predict(x).tolist(), flush=True)
for _ in range(2):
    if not os.fork():
        print(model.predict(x).tolist(), flush=True)
        os._exit(0)
    os.wait()
"""
    assert len(set(run_python(code, STORED_MODEL).splitlines())) == 4


@pytest.fixture(scope="module")
def trainable():
    """One compiled model for all examples, with weights that copy the attribute."""
    keras.utils.set_random_seed(0)
    model = make_fair_model(10**6, NO_XLA, hide_weight=5.0)
    model.build((None, 2))
    initial = model.get_weights()
    model.encoder.backbone.set_weights([np.outer([0, 5], np.ones(16)), np.zeros(16)])
    model.encoder.mean_head.set_weights([np.ones((16, 2)), np.zeros(2)])
    return model, initial, model.get_weights()


OPERATIONS = ["fit", "save", "load", "clone", "set_leaky_weights", "train_on_batch", "certify"]


@settings(max_examples=12)
@example(["fit", "save", "set_leaky_weights", "load", "clone", "certify"])
@example(["fit", "train_on_batch", "save", "load", "set_leaky_weights", "certify"])
@given(st.lists(st.sampled_from(OPERATIONS), min_size=2, max_size=5))
def test_any_sequence_of_operations_is_covered_or_refused(trainable, operations):
    compiled, initial_weights, leaky_weights = trainable
    compiled.set_weights(initial_weights)
    compiled.hiding.bind_certificate(None, None)
    x, y, s = make_people(1500)
    new_x, _, new_s = make_people(4000, seed=1)
    model, is_certified, saved_state = compiled, False, None
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.keras")
        for step, operation in enumerate(operations):
            if operation in ("fit", "train_on_batch"):  # Reuses the compiled step.
                compiled.set_weights(model.get_weights())
                compiled.hiding.record, model = model.hiding.record, compiled
            if operation == "fit":
                model.fit(x, y, batch_size=100, epochs=2, verbose=0, sensitive_features=s)
                is_certified = True
            elif operation == "train_on_batch":
                model.train_on_batch(x[:100], y[:100])
                is_certified = False
            elif operation == "certify":
                model.certify(x, sensitive_features=s)
                is_certified = True
            elif operation == "set_leaky_weights":
                model.set_weights([w * (1 + step / 100) for w in leaky_weights])
                is_certified = False
            elif operation == "save":
                model.save(path)
                saved_state = is_certified
            elif operation == "load" and saved_state is not None:
                model, is_certified = keras.saving.load_model(path), saved_state
            elif operation == "clone":
                model, is_certified = type(model).from_config(model.get_config()), False
                model.build((None, 2))
            assert (model.certificate is not None) == is_certified
            if not is_certified:
                with pytest.raises(NotCertifiedError):
                    model.encode(new_x)
                continue
            for unit in model.encode(new_x).T:
                gap = stats.ks_2samp(unit[new_s == 0], unit[new_s == 1], method="asymp").statistic
                assert gap <= model.certificate.gap_upper


@pytest.mark.contract
def test_erasure_replaces_its_fraction_of_codes_on_every_path(model, tmp_path):
    hiding, x = model.hiding, X[:1].repeat(20_000, axis=0)
    hiding.bind_certificate(hiding.record.schema, model.certificate.apply_erasure(0.1), (9.0, 8.0))
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    keras.Sequential([keras.Input((3,)), model.predictor().layers[1]]).save(tmp_path / "z.keras")
    compiled = keras.saving.load_model(tmp_path / "z.keras")
    for codes in (model.encode(x), model.encode(x, seed=0), compiled.predict(x, 5000, verbose=0)):
        assert np.mean((codes == [9, 8]).all(axis=1)) == pytest.approx(0.1, abs=0.012)


def test_small_miss_is_closed_by_erasure():
    x, y, s = make_people(2000)
    model = make_fair_model(compile_options=NO_XLA, max_gap=0.5)
    model.compile(keras.optimizers.SGD(0.0), CROSS_ENTROPY, **NO_XLA)
    model.build((None, 2))
    # The first unit of the code is 0.5·s plus noise of 1 / e, for a gap of 2·Φ(e / 4) - 1 = 0.503.
    model.encoder.backbone.set_weights([np.outer([0, 1], np.eye(16)[0]), np.zeros(16)])
    model.encoder.mean_head.set_weights([0.5 * np.eye(16, 2), np.zeros(2)])
    new_x, _, new_s = make_people(8000, seed=1)
    with pytest.warns(RuntimeWarning, match="of the outputs will use the mean code"):
        model.fit(x, y, 400, verbose=0, sensitive_features=s, certify_on=(new_x, new_s))
    probability = model.certificate.erasure_probability
    assert model.certificate.gap_upper == 0.5
    assert 0.04 < probability < 0.12
    is_high = model.encode(new_x.repeat(10, axis=0))[:, 0] > 0.25
    gap = is_high[new_s.repeat(10) == 1].mean() - is_high[new_s.repeat(10) == 0].mean()
    assert gap == pytest.approx((1 - probability) * 0.503, abs=0.015)
    assert model.leakage(new_x, sensitive_features=new_s).gap_upper == pytest.approx(0.5, abs=0.002)
