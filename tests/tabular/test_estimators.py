"""The scikit-learn estimators."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator

import mine_ib
from mine_ib.tabular import head

TABLE = mine_ib.synthetic.patients(3000)
X = TABLE.drop(columns="ill")
Y = TABLE.ill
FAST_OPTIONS = {
    "beta": 0.01,
    "regularization": 1,
    "epochs": 40,
    "random_state": 0,
}

SAMPLED = "`transform` samples its codes, with new noise in each call."
EXPECTED_FAILURES = {
    "check_transformer_general": SAMPLED,
    "check_transformer_data_not_an_array": SAMPLED,
    "check_fit_idempotent": SAMPLED,
    "check_estimators_pickle": SAMPLED,
    "check_methods_subset_invariance": SAMPLED,
    "check_methods_sample_order_invariance": SAMPLED,
    "check_pipeline_consistency": SAMPLED,
    **dict.fromkeys(
        (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")),
        "Repeated rows and weighted ones give other batches and folds.",
    ),
}


@pytest.fixture(scope="module")
def fitted():
    return mine_ib.BottleneckClassifier(random_state=0).fit(X[:1500], Y[:1500])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BottleneckClassifier", "BottleneckRegressor"])
def test_scikit_learn_estimator_checks_pass(kind, monkeypatch):
    monkeypatch.setattr(head, "BASE_EPOCHS", 2)
    estimator = getattr(mine_ib, kind)(**FAST_OPTIONS)
    check_estimator(estimator, expected_failed_checks=EXPECTED_FAILURES, on_skip=None)


def test_defaults_approximate_the_true_probabilities(fitted):
    new = TABLE[1500:].dropna()
    smoking = new.smoking.map({"never": 0, "former": 1, "current": 2})
    expected = 1 / (1 + np.exp(-(new.age - 60) / 12 - 1.5 * (new.marker - 5.4) - smoking + 0.6))
    assert np.abs(fitted.predict_proba(new)[:, 1] - expected).mean() < 0.04
    information = fitted.information(X[1500:], Y[1500:])
    assert 0.25 < information.relevance < information.rate_upper < 3
    assert information.metrics["accuracy"] > fitted.score(X[1500:], Y[1500:]) - 0.02


def test_predictions_are_invariant_to_formatting_and_to_saving_without_pickle(fitted, tmp_path):
    expected = fitted.predict_proba(X[:50])
    reformatted = X[:50].astype(str).assign(sex=X.sex[:50].str.title() + " ", other=1)
    np.testing.assert_allclose(
        fitted.predict_proba(reformatted.iloc[:, :0:-1]), expected, atol=1e-5
    )
    assert np.isfinite(fitted.predict_proba(X[:2].assign(smoking=["pipe", None], age=np.nan))).all()
    with pytest.raises(ValueError, match="lack the column 'age'"):
        fitted.predict(X.drop(columns="age"))
    fitted.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as file:
        assert {name.split(".")[-1] for name in file.namelist()} == {"json", "h5"}
        assert "smoking" in json.dumps(json.loads(file.read("config.json")))
    loaded = mine_ib.BottleneckClassifier.load(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict_proba(X[:50]), expected)
    with pytest.raises(ValueError, match="does not hold a BottleneckRegressor"):
        mine_ib.BottleneckRegressor.load(tmp_path / "model.keras")
    assert (fitted.transform(X[:50]) != fitted.transform(X[:50])).all()


@pytest.mark.slow
def test_refit_is_reproducible_and_does_not_modify_earlier_estimators(fitted):
    expected = fitted.predict_proba(X[:50])
    refitted = mine_ib.BottleneckClassifier(random_state=0).fit(X[:1500], Y[:1500])
    mine_ib.BottleneckClassifier(regularization=1).fit(X[:1500], Y[1500:])
    for model in (fitted, refitted):
        np.testing.assert_array_equal(model.predict_proba(X[:50]), expected)


@pytest.mark.slow
def test_keras_head_agrees_with_the_numpy_head():
    options = FAST_OPTIONS | {"penalty": "vib", "beta": 0.05}
    results = [
        mine_ib.BottleneckClassifier(latent_dim=latent_dim, **options)
        .fit(X[:1500], Y[:1500])
        .information(X[1500:], Y[1500:])
        for latent_dim in (32, 33)  # Only Keras implements the second.
    ]
    objectives = [result.task_loss + 0.05 * result.rate_upper for result in results]
    assert objectives[0] == pytest.approx(objectives[1], abs=0.02)


def test_default_fit_runs_no_keras_training_step(monkeypatch):
    monkeypatch.setattr(mine_ib.InformationBottleneck, "make_train_function", None)
    model = mine_ib.BottleneckClassifier(random_state=0).fit(X[:100], Y[:100])
    assert set(model.history_) == {"accuracy", "beta", "loss", "mi", "task_loss"}


def test_dropout_of_one_is_rejected():
    with pytest.raises(ValueError, match="`dropout` must be under 1"):
        mine_ib.BottleneckClassifier(dropout=1).fit(X[:100], Y[:100])


def test_overflowing_loss_reports_the_learning_rate():
    model = mine_ib.BottleneckClassifier(learning_rate=1e30, regularization=1, epochs=1)
    with pytest.raises(ValueError, match="overflowed at learning_rate=1e"):
        model.fit(X[:1500], Y[:1500])


@pytest.mark.contract
@pytest.mark.long
def test_regressor_fits_a_spike_and_informative_missing_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(0, 40, 3000) + 1e12, "b": rng.random(3000)})
    frame.loc[rng.random(3000) < 0.3, "b"] = np.nan
    y = 1e4 + 100 * ((frame.a == 1e12 + 17) * 3 + frame.b.isna() + 0.1 * rng.standard_normal(3000))
    model = mine_ib.BottleneckRegressor(**FAST_OPTIONS).fit(frame[:2000], y[:2000])
    assert np.std(model.predict(frame[2000:]) - y[2000:]) == pytest.approx(10, rel=0.15)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_small_wide_table_matches_logistic_regression():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 2300)
    vectors = rng.standard_normal((2300, 90)) + 0.2 * y[:, None]
    frame = pd.DataFrame({"embedding": list(vectors * np.r_[1e-33, [0.05] * 89])})
    model = mine_ib.BottleneckClassifier(random_state=0).fit(frame[:300], y[:300])
    linear = (
        LogisticRegressionCV().fit(vectors[:300, 1:], y[:300]).score(vectors[300:, 1:], y[300:])
    )
    assert model.score(frame[300:], y[300:]) > linear - 0.02


def test_grid_search_over_a_pipeline_selects_beta():
    pipeline = make_pipeline(StandardScaler(), mine_ib.BottleneckClassifier(**FAST_OPTIONS))
    grid = {"bottleneckclassifier__beta": [3.0, 0.01]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2)
    assert search.fit(X[["age", "marker"]][:400], Y[:400]).best_estimator_[-1].beta_ == 0.01


def test_regressor_continues_a_linear_trend_also_after_saving(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(50, 10, (600, 1))
    model = mine_ib.BottleneckRegressor(**FAST_OPTIONS).fit(x, 2 * x[:, 0] + rng.normal(size=600))
    model.save(tmp_path / "model.keras")
    for estimator in (model, mine_ib.BottleneckRegressor.load(tmp_path / "model.keras")):
        assert estimator.predict([[50], [150], [300]]) == pytest.approx([100, 300, 600], rel=0.03)
        assert np.isfinite(estimator.predict([[np.nan], [1e30]])).all()


@pytest.mark.parametrize("shift", [0, -1])
def test_predictions_are_negative_only_if_a_training_target_is(shift):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2600, 3))
    y = np.exp(x.sum(axis=1) + rng.standard_normal(2600)) + shift
    model = mine_ib.BottleneckRegressor(**FAST_OPTIONS).fit(x[:600], y[:600])
    assert (model.predict(x[600:]).min() < 0) == (shift < 0)


@pytest.mark.parametrize("class_weight", ["balanced", {np.int64(1): 12}])
def test_class_weight_matches_logistic_regression_and_is_saved(class_weight, tmp_path):
    rng = np.random.default_rng(0)
    y = (rng.random(1500) < 0.1).astype(int)
    x = rng.standard_normal((1500, 1)) + y[:, None]
    options = FAST_OPTIONS | {"class_weight": class_weight, "random_state": np.int64(3)}
    model = mine_ib.BottleneckClassifier(**options).fit(x, y)
    expected = LogisticRegression(class_weight=class_weight).fit(x, y).predict_proba(x)
    assert np.abs(model.predict_proba(x) - expected).mean() < 0.04
    model.save(tmp_path / "model.keras")
    loaded = mine_ib.BottleneckClassifier.load(tmp_path / "model.keras")
    assert (loaded.class_weight, loaded.random_state) == (class_weight, 3)


@pytest.mark.parametrize("class_weight", ["equal", {"yes": -1}])
def test_invalid_class_weight_is_named(class_weight):
    with pytest.raises(ValueError, match="class_weight"):
        mine_ib.BottleneckClassifier(class_weight=class_weight).fit(X, Y)


def test_estimators_that_sample_codes_are_tagged_non_deterministic():
    assert get_tags(mine_ib.BottleneckClassifier()).non_deterministic
    assert get_tags(mine_ib.BottleneckRegressor()).non_deterministic
    assert not get_tags(mine_ib.BottleneckSelector()).non_deterministic
