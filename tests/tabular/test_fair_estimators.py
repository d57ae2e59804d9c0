"""The certificate of the table estimators."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import mine_ib
from mine_ib.fairness.record import NotCertifiedError

pytestmark = pytest.mark.slow

OPTIONS = {"random_state": 0}


def make_table(row_count, seed):
    """Three categories of 700 levels are prone to overfitting, and sex has a strong effect."""
    effects = np.random.default_rng(0).standard_normal((3, 700))
    rng = np.random.default_rng([1, seed])
    levels = rng.integers(0, 700, (3, row_count))
    is_male = rng.random(row_count) < 0.5
    logits = np.take_along_axis(effects, levels, 1).sum(axis=0) + 3 * is_male - 1.5
    table = pd.DataFrame(
        {name: [f"v{v}" for v in row] for name, row in zip("abc", levels, strict=True)}
    )
    table["sex"] = np.where(is_male, "male", "female")
    return table, logits + rng.logistic(size=row_count) > 0


def compute_parity_gap(predictions, groups):
    return np.ptp(pd.Series(predictions).groupby(np.asarray(groups)).mean())


@pytest.fixture(scope="module")
def fitted():
    x, y = make_table(4800, 0)
    holdout = make_table(20_000, 1)[0]
    model = mine_ib.BottleneckClassifier(max_gap=0.1, **OPTIONS)
    return model.fit(x, y, sensitive_features=x.sex.to_numpy(), certify_on=(holdout, holdout.sex))


@pytest.mark.parametrize("seed", [0, 2], ids=["fitted rows", "new rows"])
def test_predictions_stay_within_the_certificate(fitted, seed, tmp_path):
    fitted.save(tmp_path / "model.keras")
    model = mine_ib.BottleneckClassifier.load(tmp_path / "model.keras")
    assert model.certificate_ == fitted.certificate_
    x, y = make_table(4800, seed)
    # Ten draws for each row reduce the error of the observed rates to 0.005.
    rates = np.mean([model.predict(x) for _ in range(10)], axis=0)
    assert compute_parity_gap(rates, x.sex) < model.certificate_.gap_upper + 0.01 <= 0.11
    assert np.mean((rates > 0.5) == y) > 0.58  # A collapsed code would score about 0.5.


@pytest.mark.parametrize("value", [None, "", "M", "?"])
@pytest.mark.parametrize("row_count", [1, 1000])
def test_blank_or_respelled_attribute_raises(fitted, value, row_count):
    x = make_table(row_count, 2)[0]
    x.loc[0, "sex"] = value
    with pytest.raises(NotCertifiedError, match="Column 'sex' is missing or unknown in 1 of"):
        fitted.predict(x)
    assert len(fitted.predict(x, sample=False)) == row_count


def test_other_columns_may_hold_rare_new_values_but_not_be_blanked(fitted):
    x = make_table(1000, 2)[0]
    x.loc[:4, "a"] = "new"
    assert len(fitted.predict(x.assign(sex=x.sex.str.upper()))) == 1000
    with pytest.raises(NotCertifiedError, match="Column 'a'"):
        fitted.transform(x.assign(a=None))


def test_failed_refit_leaves_the_old_model_intact(fitted):
    x, y = make_table(300, 2)
    expected = fitted.predict_proba(x, sample=False)
    with pytest.raises(ValueError, match="too few to certify"):
        fitted.fit(x, np.where(y, "p", "q"), sensitive_features=x.sex)
    assert fitted.classes_.tolist() == [False, True]
    np.testing.assert_array_equal(fitted.predict_proba(x, sample=False), expected)


def test_certifying_on_the_training_rows_raises():
    x, y = make_table(4800, 0)
    with pytest.raises(ValueError, match="are among the training rows"):
        mine_ib.BottleneckClassifier().fit(
            x, y, sensitive_features=x.sex, certify_on=(x[:4000], x.sex[:4000])
        )


def test_pipeline_certifies_its_transformed_inputs_or_raises():
    table = mine_ib.synthetic.patients(18_000).dropna()
    x, y, s = table[["age", "height", "marker"]].to_numpy(), table.ill == "yes", table.sex
    train, holdout, new = slice(4000), slice(4000, 10_000), slice(10_000, None)
    classifier = mine_ib.BottleneckClassifier(max_gap=0.1, regularization=1, **OPTIONS)
    pipeline = Pipeline([("scale", StandardScaler()), ("ib", classifier)])
    options = {"ib__sensitive_features": s[train]}
    with pytest.raises(ValueError, match="pass the rows as `X_val`"):
        pipeline.fit(x[train], y[train], ib__certify_on=(x[holdout], s[holdout]), **options)
    options |= {"ib__X_val": x[holdout], "ib__sensitive_features_val": s[holdout]}
    predictions = pipeline.fit(x[train], y[train], **options).predict(x[new])
    assert compute_parity_gap(predictions, s[new]) < classifier.certificate_.gap_upper <= 0.1
    assert np.mean(predictions == y[new]) > 0.72
