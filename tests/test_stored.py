"""Files written by earlier releases must still load. Add new fixtures; never regenerate one."""

import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import stored_sweeps
from helpers import ROOT, TOLERANCE, run_python
from sklearn.datasets import load_digits
from stored_tables import make_table

import mine_ib
from mine_ib.saving import atomic_io
from mine_ib_cli import main

STORED = ROOT / "tests/stored/format1"
HELD_OUT = json.loads((STORED / "held_out_digits.json").read_text())
DIGITS = [array[HELD_OUT] for array in load_digits(return_X_y=True)]


def read_expected(name):
    return json.loads((STORED / f"{name}.json").read_text())


@pytest.mark.contract
def test_run_directory_reproduces_its_result():
    model = keras.saving.load_model(STORED / "run/model.keras")
    expected = atomic_io.read_json(STORED / "run/result.json")
    actual = model.information(*DIGITS)
    assert (actual.rate_lower, actual.task_loss) == pytest.approx(
        (expected["rate_lower"], expected["task_loss"]), rel=1e-3
    )
    assert actual.rate_upper == pytest.approx(
        expected["rate_upper"], abs=0.02
    )  # Other random splits.
    assert model.optimizer.iterations.numpy() == model.penalty.mixture.updates.numpy() == 45


@pytest.mark.contract
def test_sweep_directory_reproduces_its_result():
    curve = mine_ib.Curve(STORED / "sweep")
    assert list(curve.to_frame().beta) == [0.1, 0.2]
    actual = curve.model(0.1).information(*DIGITS)
    assert actual.task_loss == pytest.approx(curve.to_frame().task_loss[0], rel=1e-3)


@pytest.mark.parametrize("name", ["classes", "regression"])
def test_unfinished_sweep_resumes(name, tmp_path):
    directory = shutil.copytree(STORED / f"unfinished_{name}", tmp_path / "sweep")
    (stored,) = mine_ib.Curve(directory).to_frame().itertuples()
    curve = stored_sweeps.run_sweep(name, directory)
    frame = curve.to_frame()
    assert list(frame.beta) == [0.02, 0.05, 0.1]
    assert frame.error.isna().all()
    assert frame.seconds[1] == stored.seconds  # The stored point was not retrained.
    assert frame.task_loss.max() < stored.task_loss + 0.15
    actual = curve.model(0.05).information(*stored_sweeps.make_data(300, 640))
    assert actual.task_loss == pytest.approx(stored.task_loss, rel=5e-3)


def test_unfinished_sweep_with_a_digest_for_each_point_resumes(tmp_path):
    directory = shutil.copytree(STORED / "unfinished_varied", tmp_path / "sweep")
    assert len(set(atomic_io.read_json(directory / "sweep.json")["models_by_point"])) == 3
    seconds = mine_ib.Curve(directory).to_frame().seconds[0]
    frame = stored_sweeps.run_sweep("varied", directory).to_frame()
    assert frame.task_loss.max() < 0.6
    assert list(frame.seconds == seconds) == [False, False, True]


@pytest.mark.contract
@pytest.mark.parametrize("name", ["additive", "propagated"])
def test_encoder_without_output_noise_reproduces_its_codes(name):
    model = keras.saving.load_model(STORED / f"{name}.keras")
    x, y = stored_sweeps.make_data(64, 0)
    expected = read_expected(name)
    assert not model.encoder.has_density
    assert model.encode(x[:2], seed=0).ravel() == pytest.approx(expected, abs=TOLERANCE * 10)
    assert "mi_lower" in model.fit(x, y, verbose=0).history


def test_gan_reproduces_its_samples():
    samples = keras.saving.load_model(STORED / "gan.keras").generate(2, seed=0)
    assert samples.ravel() == pytest.approx(read_expected("gan"), abs=1e-5)


def test_bidirectional_gan_resumes_training_reproducibly():
    model = keras.saving.load_model(STORED / "bigan.keras")
    x = np.random.default_rng(0).standard_normal((16, 2)).astype("float32")
    model.fit(x, batch_size=8, epochs=20, verbose=0, shuffle=False)
    expected = read_expected("bigan")
    assert model.reconstruct(x[:2]).ravel() == pytest.approx(expected, abs=1e-4)


def test_unfinished_run_with_the_old_split_is_rejected_with_the_cause(tmp_path, capsys):
    directory = shutil.copytree(STORED / "unfinished_run", tmp_path / "run")
    before = (directory / "model.keras").read_bytes()
    options = "--hidden 8 --latent-dim 2 --penalty vib --epochs 3 --out"
    assert main(["train", *options.split(), str(directory)]) == 1
    assert "held out other rows" in capsys.readouterr().err
    assert (directory / "model.keras").read_bytes() == before
    assert keras.saving.load_model(directory / "model.keras").optimizer.iterations.numpy() == 15


# Commit 0b8ffc7 wrote the files below, and their expected outputs.
NEW_ROWS = make_table(4)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=10 * TOLERANCE, atol=10 * TOLERANCE)


@pytest.mark.contract
def test_table_estimators_reproduce_their_outputs():
    classifier = mine_ib.BottleneckClassifier.load(STORED / "classifier.keras")
    assert_close(classifier.predict_proba(NEW_ROWS), read_expected("classifier")["probabilities"])
    assert_close(classifier.transform(NEW_ROWS, seed=0), read_expected("classifier")["codes"])
    regressor = mine_ib.BottleneckRegressor.load(STORED / "regressor.keras")
    assert_close(regressor.predict(NEW_ROWS), read_expected("regressor")["predictions"])
    assert_close(regressor.transform(NEW_ROWS, seed=0), read_expected("regressor")["codes"])


@pytest.mark.contract
def test_feature_encoder_reproduces_its_outputs():
    model = keras.saving.load_model(STORED / "feature_encoder.keras")
    x = model.encoder.inputs(NEW_ROWS)
    expected = read_expected("feature_encoder")
    assert_close(model.predict(x, verbose=0), expected["logits"])
    assert_close(model.encode(x, seed=0), expected["codes"])


@pytest.mark.parametrize(("name", "options"), [("run", []), ("sweep", ["--beta", "0.1"])])
def test_table_directories_reproduce_their_predictions(name, options, tmp_path):
    NEW_ROWS.to_csv(tmp_path / "new.csv", index=False)
    paths = [STORED / f"estimator_{name}", tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert main(["predict", *map(str, paths), *options]) == 0
    expected = pd.read_csv(STORED / f"estimator_{name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), expected, atol=10 * TOLERANCE)


def test_warm_started_sweep_keeps_its_points_and_finishes_with_independent_fits(tmp_path):
    directory = shutil.copytree(STORED / "unfinished_warm_start", tmp_path / "sweep")
    stored = mine_ib.Curve(directory).to_frame()
    frame = stored_sweeps.run_sweep("classes", directory).to_frame()
    expected = read_expected("unfinished_warm_start")  # The warm start without interruption.
    assert list(frame.epochs) == list(stored.epochs) + [8] * (3 - len(stored))
    assert list(frame.task_loss[: len(stored)]) == list(stored.task_loss)
    assert list(frame.task_loss) == pytest.approx(expected["task_loss"], abs=0.1)


@pytest.mark.contract
@pytest.mark.parametrize("name", ["max_gap", "max_gap_with_digest"])
def test_model_with_max_gap_keeps_its_certificate(name):
    model = keras.saving.load_model(STORED / f"{name}.keras")
    expected = read_expected("max_gap")
    assert model.certificate.gap_upper == expected["certificate"]["gap_upper"] <= 0.3
    x = stored_sweeps.make_data(4, 0)[0]
    assert_close(model.predict(x, sample=False), expected["logits"])
    np.testing.assert_allclose(
        model.encode(x, seed=0), expected["codes"], atol=2e-4 + 10 * TOLERANCE
    )


@pytest.mark.contract
def test_estimator_with_max_gap_keeps_its_certificate():
    model = mine_ib.BottleneckClassifier.load(STORED / "fair_classifier.keras")
    expected = read_expected("fair_classifier")
    assert model.certificate_.gap_upper == expected["certificate"]["gap_upper"] <= 0.25
    assert_close(model.predict_proba(NEW_ROWS, sample=False), expected["probabilities"])
    np.testing.assert_allclose(
        model.transform(NEW_ROWS, seed=0), expected["codes"], atol=2e-4 + 10 * TOLERANCE
    )
    with pytest.raises(ValueError, match="Column 'sex' is missing or unknown"):
        model.predict(NEW_ROWS.assign(sex=None))


def test_importing_the_package_registers_every_stored_class():
    files = [STORED / f"{name}.keras" for name in ("classifier", "feature_encoder")]
    code = "import sys, keras, mine_ib; print(*map(keras.saving.load_model, sys.argv[1:]))"
    assert run_python(code, *files).count("<InformationBottleneck") == 2


@pytest.mark.contract
def test_stored_certificate_belongs_to_the_stored_weights():
    x = stored_sweeps.make_data(4, 0)[0]
    model = keras.saving.load_model(STORED / "max_gap_missed.keras")
    with pytest.raises(ValueError, match="accept_gap=0.755"):
        model.predict(x)
    assert model.predict(x, accept_gap=0.755).shape == (4, 3)
    model.load_weights(STORED / "max_gap.weights.h5")
    assert model.certificate is None
    assert_close(model.predict(x, sample=False), read_expected("max_gap")["logits"])


@pytest.mark.contract
def test_stored_predictor_samples_around_the_same_outputs():
    predictor = keras.saving.load_model(STORED / "max_gap_predictor.keras")
    logits = predictor.predict(stored_sweeps.make_data(1, 0)[0].repeat(4000, 0), 4000, verbose=0)
    assert logits.std(axis=0).min() > 0.05
    np.testing.assert_allclose(logits.mean(axis=0), read_expected("max_gap")["logits"][0], atol=0.2)
