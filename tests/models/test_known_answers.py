"""Training converges to optima that are known in closed form."""

import math
import warnings

import keras
import numpy as np
import pytest
from helpers import NO_XLA, get_state, make_blobs, make_classifier
from keras import layers

import mine_ib
from mine_ib import synthetic


def restore_state(model, state):
    for variable, value in zip([*model.variables, *model.optimizer.variables], state, strict=True):
        variable.assign(value)


def make_decaying_adam(learning_rate, steps):
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, steps))


@pytest.mark.slow
def test_gaussian_bottleneck_matches_the_exact_curve():
    residuals = np.array([0.2, 0.5])  # λ = 1 - ρ² of two canonical pairs.

    def sample_data(rows, seed):
        x, noise = np.random.default_rng(seed).standard_normal((2, rows, 4))
        return x, np.sqrt(1 - residuals) * x[:, :2] + np.sqrt(residuals) * noise[:, :2]

    train = sample_data(100_000, 0)
    test = sample_data(40_000, 1)
    model = mine_ib.InformationBottleneck(
        mine_ib.GaussianEncoder(None, 3), mine_ib.GaussianDecoder(2)
    )
    model.compile(make_decaying_adam(0.02, 3000), mine_ib.GaussianNLL())
    model.build_for_data(train[0])
    initial_state = get_state(model)
    for beta in (0.1, 0.2, 1 / 3, 0.6, 0.9):
        restore_state(model, initial_state)
        model.beta = beta
        model.fit(*train, batch_size=200, epochs=6, verbose=0)
        result = model.information(
            *test, label_entropy=math.log(2 * math.pi * math.e), batch_size=10_000
        )
        active = residuals[beta < 1 - residuals]
        rate = 0.5 * np.log((1 / beta - 1) * (1 - active) / active).sum()
        relevance = 0.5 * np.log((1 - beta) / active).sum()
        assert (result.rate_lower, result.rate_upper) == pytest.approx((rate, rate), abs=0.03), beta
        assert result.relevance == pytest.approx(relevance, abs=0.03), beta


@pytest.fixture(scope="module")
def ten_class_model():
    """A model that keeps its compiled step between tests, and its initial state."""
    keras.utils.set_random_seed(0)
    model = make_classifier(classes=10, optimizer=make_decaying_adam(0.01, 1500), xla=True)
    model.build_for_data(make_blobs()[0])
    return model, get_state(model)


@pytest.mark.slow
def test_large_betas_collapse_the_code(ten_class_model):
    model, initial_state = ten_class_model
    for beta in (1.5, 10, 100):
        restore_state(model, initial_state)
        model.beta = beta
        history = model.fit(*make_blobs(10_000, 10), batch_size=100, epochs=15, verbose=0).history
        result = model.information(*make_blobs(4000, 10, seed=1))
        assert np.isfinite(history["loss"]).all()
        assert result.rate_upper < 0.03
        assert result.task_loss == pytest.approx(math.log(10), abs=0.03)


@pytest.mark.slow
def test_rate_converges_to_target_rate(ten_class_model):
    model, initial_state = ten_class_model
    for target in (1.0, 3.0):
        restore_state(model, initial_state)
        model.target_rate = target
        model.fit(*make_blobs(10_000, 10), batch_size=100, epochs=15, verbose=0)
        result = model.information(*make_blobs(4000, 10, seed=1))
        rate = (result.rate_lower + result.rate_upper) / 2
        assert rate == pytest.approx(target, abs=0.1, rel=0.05)


@pytest.mark.slow
def test_target_rate_on_few_samples_is_reached_or_warns():
    model = make_classifier(None, target_rate=1.0, xla=True)
    x, y = make_blobs(100)
    with pytest.warns(RuntimeWarning, match="not the target"):
        model.fit(x, y, batch_size=25, epochs=5, verbose=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(x, y, batch_size=25, epochs=400, verbose=0)
    has_warned = any("not the target" in str(warning.message) for warning in caught)
    assert has_warned or model.information(x).rate_upper == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_warm_up_keeps_a_high_beta_from_merging_classes():
    rng = np.random.default_rng(0)
    x, y = make_blobs(6000, 10)
    x = np.hstack([np.eye(10)[y] + 0.1 * rng.standard_normal((6000, 10)), x / 10])
    model = make_classifier(0.7, classes=10, optimizer=make_decaying_adam(0.01, 1800), xla=True)
    model.fit(x, y, batch_size=100, epochs=30, verbose=0)
    assert model.information(x, y).metrics["accuracy"] > 0.85


def test_logged_rate_is_that_of_inference_mode_with_dropout_and_batch_norm():
    train = make_blobs(2500)
    model = make_classifier(
        0.03,
        [layers.BatchNormalization(), layers.Dropout(0.5)],
        optimizer=make_decaying_adam(0.01, 500),
    )
    history = model.fit(*train, batch_size=100, epochs=20, verbose=0).history
    assert history["mi"][-1] == pytest.approx(model.information(*train).rate_upper, rel=0.08)


@pytest.mark.slow
def test_critic_network_corrects_a_single_gaussian_anchor():
    # Four separated clusters have a rate of log 4. A single Gaussian overestimates it.
    y = np.random.default_rng(0).integers(0, 4, 10_000)
    x = (3 * np.array([[0, 0], [2, 0], [0, 2], [3, 3]])[y]).astype("float32")
    encoder = mine_ib.GaussianEncoder(None, 2, stddev=0.7)
    model = mine_ib.InformationBottleneck(
        encoder, layers.Dense(1), 0.0, critic=mine_ib.AnchoredCritic(1)
    )
    model.compile(keras.optimizers.SGD(0.0), "mse", **NO_XLA)
    model.build_for_data(x)
    encoder.mean_head.set_weights([np.eye(2), np.zeros(2)])
    initial_estimate = model.evaluate(x, y, 500, verbose=0, return_dict=True)["mi"]
    trained_estimate = model.fit(x, y, batch_size=100, epochs=25, verbose=0).history["mi"][-1]
    assert initial_estimate > math.log(4) + 1
    assert trained_estimate == pytest.approx(math.log(4), abs=0.15)


def test_squared_penalty_stops_below_the_label_entropy():
    # With Y a function of X, cross-entropy + β·R² is minimal at R = 1 / (2β).
    y = np.random.default_rng(0).integers(0, 8, 2500)
    x = np.eye(8, dtype="float32")[y]
    model = make_classifier(0.5, classes=8, power=2, optimizer=make_decaying_adam(0.02, 500))
    model.fit(x, y, batch_size=100, epochs=20, verbose=0)
    assert model.information(x, y).rate_upper == pytest.approx(1.0, abs=0.15)


def test_non_likelihood_loss_trains_and_bounds_the_relevance():
    sample = synthetic.gaussian(2000, 0.95)
    model = mine_ib.InformationBottleneck(
        mine_ib.GaussianEncoder(None, 1), layers.Dense(1), 0.01, "vib"
    )
    model.compile(keras.optimizers.Adam(0.03), "mse", metrics=["mae"])
    model.fit(sample.x, sample.y, batch_size=100, epochs=10, verbose=0)
    result = model.information(sample.x, sample.y)
    assert result.relevance == pytest.approx(-0.5 * math.log(result.task_loss), abs=0.08)
    assert result.task_loss == pytest.approx(1 - 0.95**2, abs=0.03)
    assert result.metrics["mae"] == pytest.approx(
        math.sqrt(2 / math.pi * result.task_loss), rel=0.05
    )
