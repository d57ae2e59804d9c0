"""`feature_information` on about a thousand rows, and the NumPy code that it trains with."""

import re

import keras
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegressionCV

import mine_ib
from mine_ib.feature_selection.log_loss import LogLoss
from mine_ib.feature_selection.rates import ChannelRates, compute_rate_gradient
from mine_ib.layers.encoders import Code
from mine_ib.ops import mlp
from mine_ib.tabular.calibration import compute_log_loss
from mine_ib.utils.tensors import to_numpy
from mine_ib_cli import main


def sample_weak_effects(row_count, seed):
    """x0 alone gives a loss of 0.52, and x1 to x3 lower it to 0.44. Eight columns are noise."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.standard_normal((row_count, 12))).add_prefix("x")
    probabilities = expit(1.9 * x.x0 + 0.65 * (x.x1 + x.x2 - x.x3)).to_numpy()
    return x, (rng.random(row_count) < probabilities).astype(int)


def sample_outputs(model, x):
    codes = model.encode(model.encoder.inputs(x), batch_size=len(x), seed=0)
    return to_numpy(model.decode(codes))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_900_rows_give_weak_columns_bits_and_reach_the_logistic_loss():
    x, y = sample_weak_effects(900, 7)
    result = mine_ib.feature_information(x, y, repeats=1)
    assert result.ranking[0] == "x0"
    assert set(result.ranking[:4]) == {"x0", "x1", "x2", "x3"}
    assert result.summary.bits_lower[:4].min() > 0.5
    x_test, y_test = sample_weak_effects(10_000, 8)
    linear = LogisticRegressionCV(scoring="neg_log_loss").fit(x, y)
    expected = compute_log_loss(linear.predict_log_proba(x_test), y_test)
    # The default budget may lose 5% of the improvement of 0.25 nats.
    assert compute_log_loss(sample_outputs(result.model(), x_test), y_test) < expected + 0.02


def test_features_command_prints_rows_in_the_order_of_their_loss(tmp_path, capsys):
    """The table is like German credit: 1,000 rows, with weak categories and numbers."""
    x, y = sample_weak_effects(1000, 0)
    for name in x.columns[::2]:
        x[name] = pd.qcut(x[name], 4, list("abcd"))
    x.assign(default=y + 1).to_csv(tmp_path / "loans.csv", index=False)
    assert main(["features", str(tmp_path / "loans.csv"), "--target", "default", "--quiet"]) == 0
    rows = re.findall(r"^(x\d+) +(\S+) +\S+ +(\S+)", capsys.readouterr().out, re.MULTILINE)
    losses = [float(loss) for _, loss, _ in rows if loss != "-"]
    assert len(rows) == 12
    assert {name for name, _, _ in rows[:4]} == {"x0", "x1", "x2", "x3"}
    assert losses == sorted(losses, reverse=True)
    assert losses[0] > losses[3] + 0.04
    assert {row[1:] for row in rows[len(losses) :]} == {("-", "0.00")}


def test_regression_losses_are_in_the_units_of_the_target_in_the_exported_model():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.standard_normal((3400, 2)), columns=["noise", "signal"])
    y = (1000 + 100 * x.signal + 50 * rng.standard_normal(3400)).to_numpy()
    result = mine_ib.feature_information(x[:400], y[:400], repeats=1)
    expected = 0.5 * np.log(2 * np.pi * np.e * 50**2)
    assert result.summary.cv_loss.signal == pytest.approx(expected, abs=0.1)
    loss = mine_ib.GaussianNLL()(y[400:], sample_outputs(result.model(), x[400:]))
    assert float(loss) == pytest.approx(expected, abs=0.2)  # The codes' noise adds about 0.1.
    assert result.values("signal").group.nunique() > 2


def test_backpropagation_matches_finite_differences():
    rng = np.random.default_rng(0)
    weights = [w.astype(float) for w in mlp.initialize_weights([3, 5, 4], rng)]
    x, y = rng.standard_normal((6, 3)), rng.integers(0, 4, 6)
    activations = mlp.compute_activations(weights, x)
    gradient = LogLoss().compute_gradient(activations[-1], y)
    gradients, _ = mlp.backpropagate(weights, activations, gradient)
    loss = compute_log_loss(activations[-1], y)
    for weight, expected in zip(weights, gradients, strict=True):
        step = 1e-7 * rng.standard_normal(weight.shape)
        weight += step
        change = compute_log_loss(mlp.compute_activations(weights, x)[-1], y) - loss
        weight -= step
        assert change == pytest.approx(np.sum(expected * step), rel=1e-3)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Uses a gradient tape.")
def test_rate_gradient_matches_the_keras_penalty():
    import tensorflow as tf

    means, noise = np.random.default_rng(0).standard_normal((2, 200, 3), np.float32)
    variable = tf.Variable(2 * means)
    with tf.GradientTape() as tape:
        fields = {"z": variable + noise, "mean": variable + 0, "noise": tf.constant(noise)}
        _, loss, *_ = ChannelRates([1, 2]).call(Code(**dict.fromkeys(Code._fields) | fields))
    gradient, _ = compute_rate_gradient(2 * means, noise, np.array([0, 1, 1]), 2.0)
    np.testing.assert_allclose(gradient, tape.gradient(loss, variable), atol=1e-6)
