"""From a file to predictions and codes, through the commands."""

import json
import re
import shutil

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import ROOT
from stored_tables import make_table

import mine_ib
from mine_ib.data import table_reader
from mine_ib_cli import main

FAST_OPTIONS = ["--penalty", "vib", "--epochs", "20", "--quiet"]
TABLE = mine_ib.synthetic.patients(1500).replace({"ill": {"yes": "=1+1"}})


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    TABLE[:1000].to_csv(directory / "train.csv", sep=";", decimal=",", index=False)
    new = TABLE[1000:].assign(ill=TABLE.ill + ".", smoking=" " + TABLE.smoking.str.upper())
    new[new.columns[::-1]].to_csv(directory / "new.csv", index=False, date_format="%d %b %Y")
    arguments = [
        directory / "train.csv",
        "--target",
        "ill",
        "--test",
        directory / "new.csv",
        *FAST_OPTIONS,
    ]
    assert run_command("train", *arguments, "--out", directory / "run") == 0
    return directory


def test_run_reports_test_metrics_and_a_baseline(directory):
    result = json.loads((directory / "run/result.json").read_text())
    model = mine_ib.BottleneckClassifier.load(directory / "run")
    assert (result["rows"], result["beta"]) == (500, model.beta_)
    assert result["predictions"]["accuracy"] == model.score(TABLE[1000:], TABLE.ill[1000:])
    assert result["predictions"]["auc"] > 0.85
    assert result["baseline"]["accuracy"] == np.mean(TABLE.ill[1000:] == "no")


def test_chunked_predictions_match_the_estimator_and_escape_formulas(directory, monkeypatch):
    monkeypatch.setattr(table_reader, "CHUNK_CELLS", 1500)
    output_file = directory / "p.csv"
    assert (
        run_command(
            "predict",
            directory / "run",
            directory / "new.csv",
            "--keep",
            "id",
            "--out",
            output_file,
        )
        == 0
    )
    predictions = pd.read_csv(output_file)
    model = mine_ib.BottleneckClassifier.load(directory / "run")
    assert list(predictions) == ["id", "prediction", "p_=1+1", "p_no"]
    assert list(predictions.id) == list(TABLE.id[1000:])
    assert set(predictions.prediction) == {"'=1+1", "no"}
    np.testing.assert_allclose(
        predictions.iloc[:, 2:], model.predict_proba(TABLE[1000:]), atol=1e-5
    )


def test_predict_reports_an_unknown_category_and_normalizes_a_known_one(directory, capsys):
    rows = TABLE[:3].assign(smoking=["never", "\uff4e\uff45\uff56\uff45\uff52", "pipe"])
    file = directory / "odd.csv"
    rows.to_csv(file, index=False)
    assert run_command("predict", directory / "run", file, "--out", directory / "odd.out.csv") == 0
    assert "'smoking', line 4: 'pipe' holds a category that" in capsys.readouterr().err


def test_predict_reads_one_date_order_and_skips_units_and_totals(directory, monkeypatch, capsys):
    monkeypatch.setattr(table_reader, "CHUNK_CELLS", 100)
    rows = TABLE[:22].assign(visit=pd.date_range("2024-03-01", periods=22))
    header, body = rows.to_csv(index=False, date_format="%d/%m/%Y").split("\n", 1)
    units = ",".join({"height": "cm"}.get(name, "") for name in rows)
    file = directory / "report.csv"
    file.write_text(f"{header}\n{units}\n{body}Total,,1000\n", encoding="utf-16")
    output_file = directory / "report.out.csv"
    assert run_command("predict", directory / "run", file, "--out", output_file) == 0
    assert re.search("utf_16.*Line 2 .*Line 25 ", capsys.readouterr().err, re.DOTALL)
    expected = mine_ib.BottleneckClassifier.load(directory / "run").predict_proba(rows)
    np.testing.assert_allclose(pd.read_csv(output_file).iloc[:, 1:], expected, atol=1e-5)


def test_keep_copies_large_nullable_integers_from_parquet(directory):
    ids = pd.array([2**60 + 1, None, 2**60 + 2], "Int64")
    TABLE[:3].assign(id=ids).to_parquet(directory / "ids.parquet")
    options = ["--keep", "id", "--out", directory / "ids.csv"]
    assert run_command("predict", directory / "run", directory / "ids.parquet", *options) == 0
    lines = (directory / "ids.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["id", str(ids[0]), "", str(ids[2])]


def test_noise_repeats_only_with_a_seed_and_is_independent_across_chunks(directory, monkeypatch):
    def encode_rows(*options):
        arguments = [
            directory / "run",
            directory / "new.csv",
            "--out",
            directory / "z.csv",
            *options,
        ]
        assert run_command("encode", *arguments, "--overwrite") == 0
        return pd.read_csv(directory / "z.csv").z0.to_numpy()

    monkeypatch.setattr(table_reader, "CHUNK_CELLS", 2490)
    assert (encode_rows() != encode_rows()).all()
    np.testing.assert_array_equal(encode_rows("--seed", 1), encode_rows("--seed", 1))
    noise = encode_rows("--seed", 1) - encode_rows("--no-noise")
    assert abs(np.corrcoef(noise[:250], noise[250:])[0, 1]) < 0.3


def test_invalid_input_reports_the_cause_and_keeps_the_existing_output(directory, capsys):
    output_file = directory / "old.csv"
    output_file.write_text("original")
    for frame, message in (
        (TABLE.drop(columns="age"), "No column is named 'age'"),
        (TABLE.assign(age=[*TABLE.age[1:], "old"]), "line 1501: 'old'"),
    ):
        frame.to_csv(directory / "bad.csv", index=False)
        assert (
            run_command(
                "predict",
                directory / "run",
                directory / "bad.csv",
                "--out",
                output_file,
                "--overwrite",
            )
            == 1
        )
        assert message in capsys.readouterr().err
    assert output_file.read_text() == "original"
    source = directory / "new.csv"
    assert run_command("predict", directory / "run", source, "--out", source, "--overwrite") == 1


@pytest.mark.slow
def test_a_sweep_of_a_regression_predicts_from_any_point(directory):
    sweep = directory / "sweep"
    output_file = directory / "heights.csv"
    options = ["--target", "height", "--betas", "0.01,0.1,1", "--out", sweep, *FAST_OPTIONS]
    assert run_command("sweep", directory / "train.csv", *options) == 0
    assert (sweep / "curve.png").stat().st_size > 10_000
    errors = []
    for source in ([sweep], [sweep / "seed0-point000"], [sweep, "--beta", 1]):
        arguments = [
            source[0],
            directory / "new.csv",
            "--out",
            output_file,
            "--overwrite",
            *source[1:],
        ]
        assert run_command("predict", *arguments) == 0
        errors.append(np.std(pd.read_csv(output_file).prediction - TABLE.height[1000:].to_numpy()))
    assert errors == pytest.approx([7, 7, TABLE.height[1000:].std()], abs=0.5)


def test_run_without_a_schema_predicts_from_named_indicators(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format1/table_run", tmp_path / "run")
    pd.DataFrame({"town": ["b ", "a", "new"], "size": [1.5, -2, 0]}).to_csv(tmp_path / "t.csv")
    assert run_command("predict", run, tmp_path / "t.csv", "--out", tmp_path / "p.csv") == 0
    x = np.array([[1.5, 0, 1], [-2, 1, 0], [0, 0, 0]])
    expected = keras.ops.softmax(keras.saving.load_model(run / "model.keras").predict(x, verbose=0))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv").iloc[:, 1:], expected, atol=1e-5)


@pytest.mark.slow
def test_fair_run_certifies_on_the_test_set_and_predicts_with_noise(tmp_path, capsys):
    file = tmp_path / "t.csv"
    mine_ib.synthetic.patients(10_000).to_csv(file, index=False)
    arguments = [
        "train",
        file,
        "--target",
        "ill",
        "--hide",
        "sex",
        "--out",
        tmp_path / "run",
        *FAST_OPTIONS,
    ]
    assert run_command(*arguments, "--max-gap", 0.02) == 1
    assert "too few to certify" in capsys.readouterr().err
    assert run_command(*arguments, "--max-gap", 0.15) == 0
    assert "no attacker" in capsys.readouterr().out
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert 0.07 < result["leakage"]["gap_upper"] <= 0.15
    assert result["predictions"]["accuracy"] > 0.75
    probabilities = []
    for _ in range(2):
        output = ["--out", tmp_path / "p.csv", "--overwrite"]
        assert run_command("predict", tmp_path / "run", file, *output) == 0
        probabilities.append(pd.read_csv(tmp_path / "p.csv").p_yes)
    assert (probabilities[0] != probabilities[1]).mean() > 0.99
    rows = pd.read_csv(file).head(200)
    rows.assign(sex=rows.sex.str[0]).to_csv(tmp_path / "initials.csv", index=False)
    assert (
        run_command(
            "encode", tmp_path / "run", tmp_path / "initials.csv", "--out", tmp_path / "z.csv"
        )
        == 1
    )
    assert "Column 'sex' is missing or unknown" in capsys.readouterr().err
    assert not (tmp_path / "z.csv").exists()


def test_commands_refuse_a_model_that_missed_its_gap_until_it_is_accepted(tmp_path, capsys):
    model = mine_ib.BottleneckClassifier.load(ROOT / "tests/stored/format1/fair_classifier.keras")
    model.model_.hiding.max_gap = 0.2  # Its certificate is 0.236.
    model.save(tmp_path / "missed.keras")
    make_table(20).to_csv(tmp_path / "new.csv", index=False)
    for name in ("predict", "encode"):
        arguments = [
            name,
            tmp_path / "missed.keras",
            tmp_path / "new.csv",
            "--out",
            tmp_path / name,
        ]
        assert run_command(*arguments) == run_command(*arguments, "--accept-gap", 0.23) == 1
        assert "accept_gap=0.237" in capsys.readouterr().err
        assert run_command(*arguments, "--accept-gap", 0.237) == 0


@pytest.mark.slow
def test_continuous_sensitive_column_reports_its_bins(tmp_path, capsys):
    file = tmp_path / "t.csv"
    mine_ib.synthetic.patients(10_000).to_csv(file, index=False)
    options = ["--target", "ill", "--hide", "age", "--max-gap", 0.2, "--out", tmp_path / "run"]
    assert run_command("train", file, *options, *FAST_OPTIONS) == 0
    assert re.search(r"ranges: age <= 3\d; 3\d < age <= 4\d; ", capsys.readouterr().out)
    table = mine_ib.synthetic.patients(10_000, seed=1)
    model = mine_ib.BottleneckClassifier.load(tmp_path / "run")
    ranges = pd.cut(table.age, [0, *model.model_.hiding.record.schema.ranges[0].edges, 100])
    assert np.ptp((pd.Series(model.predict(table)) == "yes").groupby(ranges).mean()) < 0.2


def test_estimator_matches_the_columns_of_a_pyarrow_table_by_name(directory):
    model = mine_ib.BottleneckClassifier.load(directory / "run")
    table = pa.Table.from_pandas(TABLE[TABLE.columns[::-1]])
    np.testing.assert_array_equal(model.predict_proba(table), model.predict_proba(TABLE))
