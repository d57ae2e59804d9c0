"""The input checks and fold lookup of an estimator with a certificate, without training."""

import numpy as np
import pandas as pd
import pytest

from mine_ib.data.preprocessing import TabularPreprocessor
from mine_ib.data.schema import Schema
from mine_ib.fairness.record import NotCertifiedError
from mine_ib.tabular.certified_preprocessor import CertifiedPreprocessor
from mine_ib.tabular.fair_fit import SensitiveTable

ROW_COUNT = 3000
FOLDS = np.arange(ROW_COUNT) % 5


def make_table(seed):
    rng = np.random.default_rng(seed)
    religion = rng.choice(["Catholic", "None"], ROW_COUNT)
    cities = rng.choice(["Oslo", "Rome"], ROW_COUNT)
    return pd.DataFrame({"religion": religion, "city": cities, "size": rng.random(ROW_COUNT)})


def fit_preprocessor(encode=lambda table: table):
    training, certification = make_table(0), make_table(1)
    frame = encode(training)
    schema = Schema.infer(frame)
    table = SensitiveTable(frame, None, training.religion.to_numpy(), None)
    data = table.to_grouped_data(schema, given_label=False)
    inputs = TabularPreprocessor.fit(schema, frame)
    preprocessor = CertifiedPreprocessor.from_splits(inputs, data, FOLDS, encode(certification))
    return CertifiedPreprocessor.from_stored(preprocessor.to_dict(), None)


def test_training_rows_get_their_fold_and_new_rows_get_none():
    preprocessor = fit_preprocessor()
    for table in (make_table(0), make_table(0).astype({"size": "float32"})):
        matrix = preprocessor(table)
        assert matrix.shape == (ROW_COUNT, preprocessor.width)
        np.testing.assert_array_equal(matrix[:, -1], FOLDS)
    assert (preprocessor(make_table(2))[:, -1] == -1).all()


def test_unknown_group_raises_when_another_group_is_named_like_a_missing_value():
    preprocessor = fit_preprocessor()
    with pytest.raises(NotCertifiedError, match="Column 'religion'"):
        preprocessor(make_table(2).head(1).assign(religion="catolic"))


def test_one_hot_attribute_that_is_all_zero_raises():
    def encode(table):
        return pd.get_dummies(table, columns=["religion"], dtype=float)

    preprocessor = fit_preprocessor(encode)
    table = encode(make_table(2))
    assert len(preprocessor(table)) == ROW_COUNT
    with pytest.raises(NotCertifiedError, match="Column 'religion_None'"):
        preprocessor(table.assign(religion_Catholic=0.0, religion_None=0.0))


def test_one_new_category_passes_and_a_blanked_column_raises():
    preprocessor, table = fit_preprocessor(), make_table(2).head(50)
    table.loc[0, "city"] = "Lima"
    assert len(preprocessor(table)) == 50
    with pytest.raises(NotCertifiedError, match="Column 'size' is missing or unknown in 50 of 50"):
        preprocessor(table.assign(size=np.nan))


def test_categories_that_predict_the_group_are_not_taken_for_repeated_individuals():
    rng = np.random.default_rng(0)
    jobs = rng.integers(0, 60, 6000)
    frame = pd.DataFrame({"job": [f"job {j}" for j in jobs], "age": rng.integers(18, 70, 6000)})
    table = SensitiveTable(frame, None, rng.random(6000) < rng.random(60)[jobs], None)
    assert table.to_grouped_data(Schema.infer(frame), given_label=False).row_count == 6000
