import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from mine_ib.data.columns import Column
from mine_ib.data.preprocessing import TabularPreprocessor
from mine_ib.data.schema import Schema, describe_columns, to_frame
from mine_ib.tabular.certified_preprocessor import (
    CertifiedPreprocessor,
    ColumnDomain,
    hash_table_rows,
)


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(".,")
)
def test_floats_round_trip_with_either_decimal_mark(values, mark):
    text = pd.Series([repr(value).replace(".", mark) for value in values])
    assert Column.infer(text, mark).parse_values(text).tolist() == values


@pytest.mark.parametrize(
    "time_format", ["%Y-%m-%d", "%d %b %Y", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M"]
)
def test_date_formats_are_inferred(time_format):
    days = pd.Series(pd.date_range("2024-01-01", periods=40))
    text = days.dt.strftime(time_format)
    column = Column.infer(text)
    assert column.kind == "time"
    np.testing.assert_array_equal(column.parse_values(text), 1_704_067_200 + 86_400 * np.arange(40))
    np.testing.assert_array_equal(
        column.parse_values(text[:3]), column.parse_values(days[:3].astype(str))
    )


def test_schema_round_trips_through_json_and_parses_new_rows():
    levels = ["NA", "-", "?", "<=50K", "30-39", None]
    frame = pd.DataFrame(
        {
            "name": [f"P{n}" for n in range(60)],
            "userId": np.arange(60) ** 2,
            "row": np.arange(60),
            "year": 1950 + np.arange(60),
            "band": levels * 10,
            "vector": list(np.eye(60)[:, :3]),
        }
    )
    schema = Schema.from_list(json.loads(json.dumps(Schema.infer(frame).to_list())))
    assert str(schema) == (
        "number: year\ncategory: band (6)\nvector: vector (3)\nidentifier, left out: name, "
        "userId, row"
    )
    new = pd.DataFrame(
        {"vector": [None] * 3, "band": [" <=50k. ", "new", ""], "year": ["1", "NA", 3]}
    )
    year, (band, indices), (_, vectors) = schema.parse_columns(new)
    np.testing.assert_array_equal(year[1], [1, np.nan, 3])
    np.testing.assert_array_equal(
        indices, [band.levels.index("<=50K"), np.nan, band.levels.index("")]
    )
    assert np.isnan(vectors).all()


def test_unknown_categories_are_located_and_a_missing_column_raises():
    schema = Schema.infer(pd.DataFrame({"town": ["a", "b"], "size": [1.5, 2.5]}))
    rows = pd.DataFrame({"town": ["A", "c", "d"], "size": 9.0})
    assert schema.find_unknown_categories(rows) == {"town": "row 1: 'c'"}
    with pytest.raises(ValueError, match="lack the column 'town'"):
        schema.find_unknown_categories(rows[["size"]])


def infer_stored_column(values):
    """Infer a column, and pass it through its stored JSON."""
    return Column.from_dict(json.loads(json.dumps(Column.infer(pd.Series(values)).to_dict())))


def test_irregular_columns_are_typed_and_described():
    index = np.arange(200)
    is_quarter = index % 4 == 0
    days = pd.date_range("2024-01-01", periods=200).strftime("%d/%m/%Y")
    frame = pd.DataFrame(
        {
            "customer": [f"{7590 + n}-VHVE{'GAB'[n % 3]}" for n in index],
            "ticket": [f"{'' if n % 4 else 'PC '}{17_000 + 7 * n}" for n in index],
            "closed": np.where(is_quarter, "pending", days),
            "dose": np.where(is_quarter, "unknown", (index / 8).astype(str)),
            "level": np.where(index == 9, "<0.5", (index / 4).astype(str)),
            "children": ["0", "1", "2", "3+"] * 50,
            "genotype": ["AA", "Aa", "caf\u00e9", "cafe\u0301"] * 50,
        }
    )
    schema = Schema.infer(frame)
    assert str(schema).splitlines() == [
        "number: dose, level",
        "category: children (4), genotype (3)",
        "time: closed (%d/%m/%Y)",
        "identifier, left out: customer, ticket",
        "Column 'closed': 'pending' read as missing.",
        "Column 'dose': 'unknown' read as missing.",
        "Column 'level': '<0.5' read as missing.",
        "Column 'genotype': 'AA' and 'Aa' read as different categories.",
    ]
    assert Schema.infer(frame[::-1]) == schema
    closed, dose, *_ = (values for _, values in schema.parse_columns(frame))
    seconds = 1_704_067_200 + 86_400 * index
    np.testing.assert_array_equal(closed, np.where(is_quarter, np.nan, seconds))
    np.testing.assert_array_equal(dose, np.where(is_quarter, np.nan, index / 8))


@pytest.mark.parametrize(
    "expected",
    [
        {"1.2k": 1200, "950": 950, "15k": 15_000},
        {"$1.5M": 1_500_000, "$950": 950, "($20)": -20},
        {"\uff11\uff0e\uff15": 1.5, "2.5-": -2.5, "3": 3},
        {"12%": 12, "0": 0, "0.5 %": 0.5},
    ],
)
def test_suffixes_parse_to_the_same_values_in_any_row_order(expected):
    for text in map(list, itertools.permutations(expected)):
        parsed = infer_stored_column(text).parse_values(pd.Series(text))
        assert parsed.tolist() == [expected[cell] for cell in text]


@pytest.mark.parametrize("text", [["12%", "0.12", "15%"], ["1.2 kg", "950 g", "3 kg"]])
def test_numbers_with_mixed_units_are_not_numbers(text):
    assert infer_stored_column(text).kind == "category"


@pytest.mark.parametrize("later", [[0.12], ["0.12"], ["5%", "0.12"]])
def test_a_number_without_its_training_unit_raises(later):
    schema = Schema.infer(pd.DataFrame({"rate": ["12%", "7%"]}))
    with pytest.raises(ValueError, match="the unit '%', but row .: '?0.12"):
        schema.to_matrix(pd.DataFrame({"rate": later}))


@pytest.mark.parametrize("unit", ["mn", "Million"])
def test_a_number_without_its_training_magnitude_raises(unit):
    schema = Schema.infer(pd.DataFrame({"sales": [f"1.5 {unit}", f"7 {unit}"]}))
    with pytest.raises(ValueError, match=f"the unit '{unit}'"):
        schema.to_matrix(pd.DataFrame({"sales": [1_500_000]}))


def test_a_column_stored_by_an_earlier_version_parses_as_before():
    percent = Column.from_dict({"name": "a", "kind": "number", "written": ".", "unit": "%"})
    assert percent.parse_values(pd.Series(["12%", "3"])).tolist() == [12, 3]
    time = Column.from_dict({"name": "a", "kind": "time"})
    times = pd.Series(pd.to_datetime(["1970-01-01 09:00"]).tz_localize("Asia/Tokyo"))
    assert time.parse_values(times) == 9 * 3600
    assert time.parse_values(times.astype(str)) == 0


def test_an_instant_has_one_value_in_any_time_zone_and_as_text():
    times = pd.Series(pd.to_datetime(["1970-01-01 09:00", None]).tz_localize("Asia/Tokyo"))
    converted = times.dt.tz_convert("America/New_York")
    forms = [times, times.astype(str), converted, converted.astype(str), times.dt.tz_localize(None)]
    for training, later in itertools.product(forms[:2], forms):
        parsed = infer_stored_column(training).parse_values(later)
        np.testing.assert_array_equal(parsed, [9 * 3600, np.nan])
    for later in forms[:2]:
        with pytest.raises(ValueError, match="no time zone in training"):
            infer_stored_column(forms[-1]).parse_values(later)


@pytest.mark.parametrize("time_format", ["%d/%m/%Y", "%m/%d/%Y"])
def test_first_days_of_months_are_not_ambiguous(time_format):
    months = pd.Series(pd.date_range("2020-01-01", periods=30, freq="MS"))
    assert Column.infer(months.dt.strftime(time_format)).written == time_format


def test_a_boolean_column_parses_its_text():
    column = infer_stored_column([True, False])
    np.testing.assert_array_equal(
        column.parse_values(pd.Series(["False", "TRUE", ""])), [0, 1, np.nan]
    )


def test_a_pyarrow_table_keeps_its_column_names():
    schema = Schema.infer(to_frame(pa.table({"a": [1.5, 2.5], "b": ["u", "v"]})))
    assert schema.to_matrix(to_frame(pa.table({"b": ["v"], "a": [7.5]}))).tolist() == [[7.5, 1]]


def test_repeated_names_of_a_dataframe_are_renamed():
    assert list(to_frame(pd.DataFrame(np.eye(2), columns=["a", "a"]))) == ["a", "a.1"]


@pytest.mark.parametrize(("first_letter", "separator"), [("α", " "), ("一", "")])
def test_free_text_becomes_word_indicators(first_letter, separator):
    rng = np.random.default_rng(0)
    vocabulary = [chr(ord(first_letter) + n) for n in range(16)]
    rows = rng.choice(vocabulary, (400, 10))
    labels = (rows == vocabulary[3]).any(axis=1)
    frame = pd.DataFrame({"note": [separator.join(row) + "." for row in rows]})
    fitted = TabularPreprocessor.fit(Schema.infer(frame[:200]), frame[:200])
    preprocessor = TabularPreprocessor.from_dict(json.loads(json.dumps(fitted.to_dict())))
    assert str(preprocessor.schema) == "text: note (16 words)"
    model = LogisticRegression().fit(preprocessor(frame[:200]), labels[:200])
    assert model.score(preprocessor(frame[200:].map(str.upper)), labels[200:]) == 1


def test_word_hashes_are_stable_across_releases():
    column = Column("note", "text", width=2, word_hashes=(0x3610A686, 1))  # CRC-32 of "hello".
    assert column.parse_values(pd.Series(["Hello, world", None])).tolist() == [[1, 0], [0, 0]]


def test_description_for_an_analysis_names_identifiers_and_placeholders():
    frame = pd.DataFrame({"id": [f"A-{n}" for n in range(40)], "dose": ["1", "2", "3", "?!"] * 10})
    expected = "number: dose\nidentifier: id\nColumn 'dose': '?!' read as missing."
    assert describe_columns(frame) == expected


def test_certified_preprocessor_parses_each_column_once(monkeypatch):
    frame = pd.DataFrame({"town": ["a", "b"] * 5, "dose": ["1 mg", "2 mg"] * 5})
    fitted = TabularPreprocessor.fit(Schema.infer(frame), frame)
    fingerprints = np.sort(hash_table_rows(fitted.schema, frame[:2]))
    domains = (ColumnDomain(), ColumnDomain())
    certified = CertifiedPreprocessor(
        fitted.schema, fitted.slots, domains, fingerprints, np.ones(2)
    )
    expected = np.column_stack([fitted(frame), np.ones(10)])
    parsed_names = []
    parse_values = Column.parse_values

    def record_call(column, *arguments):
        parsed_names.append(column.name)
        return parse_values(column, *arguments)

    monkeypatch.setattr(Column, "parse_values", record_call)
    np.testing.assert_array_equal(certified(frame), expected)
    assert parsed_names == ["town", "dose"]


def test_a_physical_unit_is_optional_in_new_rows():
    column = Column.infer(pd.Series(["170 cm", "182 cm", "165 cm"], name="height"), ".")
    assert column.parse_values(pd.Series([179.0, 160.0])).tolist() == [179, 160]
    assert column.parse_values(pd.Series(["179", "160 cm"])).tolist() == [179, 160]
