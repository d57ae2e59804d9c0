import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from mine_ib.data import table_reader
from mine_ib.data.prediction_table import read_input_chunks
from mine_ib.data.schema import Schema
from mine_ib.data.table_reader import TableReader
from mine_ib.data.training_table import read_training_table

PLAIN_CSV = "size,weight,kind\n1.25,1200.5,cat\n-0.5,3,dog\n"


def parse_file(file, patterns, **options):
    reader = TableReader(file, patterns, **options)
    frame = reader.read_columns(reader.match_columns(patterns))
    parsed = Schema.infer(frame, reader.kinds).parse_columns(frame)
    return pd.DataFrame(
        {c.name: np.take(c.levels, v.astype(int)) if c.levels else v for c, v in parsed}
    )


def parse_text(tmp_path, text, patterns=("size", "weight", "kind"), name="table.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_file(tmp_path / name, patterns, **options)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        "Animals, by size\n\nsize,weight,kind,\n,,,\n1.25,1200.5,cat,\n\n-0.5,3,dog,\n,,,\n",
        "sep=;\n SIZE ; Weight;kind\n1,25;1.200,5; cat\n−0,5;3;dog \n",
        'size,weight,kind\n"1,25","1 200,5",cat\n"-0,5",3,dog\n',
        'size,weight,kind\n1.25%,"$1,200.50",cat\n-5E-1%,$3,dog\n',
        "size,weight,kind\n1.25 mmol/L,USD 1200.5,cat\n-0.5 mmol/L,USD 3,dog\n",
        PLAIN_CSV.encode("utf-16"),
        PLAIN_CSV.replace("kind\n", "kind\n-,-,\n").replace("-0.5", "0.5-"),
        PLAIN_CSV.replace("kind\n", "kind\ncontinuous,continuous,d\n,,class\n"),
        '"size" "weight" "kind"\n"1" 1.25 1200.5 "cat"\n"2" -0.5 3 "dog"\n',
        PLAIN_CSV.replace("kind\n", "kind\ncm,(kg),\n") + "Source: the zoo\n",
        "```csv\n" + PLAIN_CSV.replace("kind\n", "kind\n---,---,---\n") + "```\n",
        "# The size and weight of a kind\n# size  weight kind\n 1.25  1200.5 cat\n-0.5   3  dog\n",
        PLAIN_CSV.replace("size,", '"size\n",').replace("kind", 'kind,"a, b"'),
        "name,"
        + PLAIN_CSV.replace("\n1", "\na,1").replace("\n-", "\nb,-")
        + "Total,0.75,1203.5,\n",
    ],
)
def test_format_variants_parse_to_the_same_table(text, tmp_path):
    assert parse_text(tmp_path, text).to_numpy().tolist() == [
        [1.25, 1200.5, "cat"],
        [-0.5, 3, "dog"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size;weight;kind\n1,250;7;cat\n3;3;dog\n", "line 2: '1,250' could have a decimal mark"),
        (PLAIN_CSV + "1,25,3,cat\n", "Line 4: .*more fields"),
        (PLAIN_CSV.replace("1.25", "1e999"), "infinite in line 2"),
        (
            PLAIN_CSV.replace("cat", '"cat') + '1,2,dog\n1,2,cat"\n',
            'line 2: a stray " joins 4 rows',
        ),
        ("size,weight,kind\n01/02/2024,1,cat\n01/03/2024,1,cat\n", "day or its month first"),
        (PLAIN_CSV.replace("kind", "sort"), "No column is named 'kind'.*'sort'"),
        ("1.25,1200.5,cat\n-0.5,3,dog\n", "no header.*--names"),
        ("", "no header"),
        ("size,weight,kind\n", "no rows"),
    ],
)
def test_ambiguous_or_malformed_tables_raise(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        parse_text(tmp_path, text)


def test_options_resolve_ambiguities(tmp_path):
    text = "size;weight;kind\n1,250;7;Aa\n3;3;aa\n"
    assert parse_text(tmp_path, text, decimal=",", categorical=["kind"]).to_numpy().tolist() == [
        [1.25, 7, "Aa"],
        [3, 3, "aa"],
    ]
    assert parse_text(tmp_path, text, ["size"], decimal=".").to_numpy().tolist() == [[1250], [3]]


def test_parquet_and_npz_columns_are_read(tmp_path):
    pd.DataFrame({"a1": [1, 2], "a2": ["3.5", "NA"]}).to_parquet(tmp_path / "t.parquet")
    parsed = parse_file(tmp_path / "t.parquet", ["a*"])
    np.testing.assert_array_equal(parsed, [[1, 3.5], [2, np.nan]])
    for index in (pd.Index([5, 9], name="n"), pd.RangeIndex(5, 10, 4, name="n")):
        pd.DataFrame({"day": pd.to_datetime(["1970-01-02"] * 2).date}, index).to_parquet(
            tmp_path / "t.pq"
        )
        np.testing.assert_array_equal(
            parse_file(tmp_path / "t.pq", ["n", "day"]), [[5, 86_400], [9, 86_400]]
        )
    np.savez(tmp_path / "t.npz", x=np.eye(2), y=[5, 6], other=np.array([{}]))
    assert TableReader(tmp_path / "t.npz", ["x", "y"]).match_columns(["x", "y"]) == [
        "x[0]",
        "x[1]",
        "y",
    ]
    np.savez(tmp_path / "pickled.npz", x=np.array([{}, {}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        TableReader(tmp_path / "pickled.npz", ["x"])


def test_cp1252_gzip_and_xlsx_match_plain_csv(tmp_path):
    text = PLAIN_CSV.replace("cat", "Crème brûlée à 5€")
    expected = parse_text(tmp_path, text)
    pd.testing.assert_frame_equal(
        parse_text(tmp_path, text.encode("cp1252"), encoding="cp1252"), expected
    )
    pd.testing.assert_frame_equal(
        parse_text(tmp_path, gzip.compress(text.encode()), name="t.csv.gz"), expected
    )
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["nothing"]}).to_excel(book, sheet_name="Notes")
        expected.to_excel(book, startrow=2, index=False)
    pd.testing.assert_frame_equal(parse_file(tmp_path / "t.xlsx", list(expected)), expected)


def test_headerless_file_keeps_its_first_row(tmp_path):
    text = "|1x3 A title\n1, 8, a\n2, 9, b\n"
    assert parse_text(tmp_path, text, names=["size", "weight", "kind"])["size"].tolist() == [1, 2]
    assert parse_text(tmp_path, text, ["2"], names=[])["2"].tolist() == [8, 9]
    assert parse_text(tmp_path, "1,8,\n2,9,a\n3,7,b\n", ["2"], names=[])["2"].tolist() == [8, 9, 7]
    with pytest.raises(ValueError, match="no header"):
        parse_text(tmp_path, "1,8\n2,9\n", ["1", "8"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("word", ["é", "µg/m³", "°C", "São Paulo", "£"])
def test_a_single_non_ascii_word_is_decoded(word, encoding, tmp_path):
    text = PLAIN_CSV.replace("cat", word).encode(encoding)
    assert parse_text(tmp_path, text).kind.tolist() == [word, "dog"]


def parse_in_chunks(file, schema, row_count, **options):
    """Return the matrix that `predict` parses from chunks of `row_count` rows, and the notes."""
    names = [column.name for column in schema.feature_columns]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_reader, "CHUNK_CELLS", (row_count - 1) * table_reader.MIN_TEXT_WIDTH)
        patch.setattr(table_reader, "SAMPLE_ROWS", 4)  # A longer file is streamed.
        reader = TableReader(file, names, **options)
        chunks = [
            np.column_stack([values for _, values in schema.parse_columns(inputs)])
            for inputs, _ in read_input_chunks(reader, schema, names)
        ]
    return np.vstack(chunks), reader.notes


def to_seconds(days):
    return (pd.to_datetime(days) - pd.Timestamp(0)).total_seconds().to_numpy()


MONTH_FIRST_SCHEMA = Schema.infer(
    pd.DataFrame({"day": ["01/02/2024", "01/30/2024"], "size": [1.5, 2], "kind": ["1", "a"]})
)


@settings(max_examples=25, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    rows=st.lists(
        st.tuples(st.integers(1, 12), st.sampled_from([7.0, 1.125, 2.5, np.nan]), st.booleans()),
        min_size=2,
        max_size=8,
    ),
    time_format=st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%Y-%m-%d"]),
    decimal=st.sampled_from(".,"),
    footer=st.sampled_from(["", "\nTotal,5,\n", "Total,5,\nSource: a survey\n"]),
    row_count=st.integers(1, 9),
    seed=st.integers(0, 100),
)
def test_values_do_not_depend_on_the_chunk_size(
    rows, time_format, decimal, footer, row_count, seed, tmp_path_factory
):
    # One row, at any index, decides both the date order and the decimal mark.
    days, sizes, is_letter = np.random.default_rng(seed).permutation([*rows, (25, 0.5, True)]).T
    dates = pd.Timestamp("2024-02-29") + pd.to_timedelta(days, "D")
    frame = pd.DataFrame({"day": dates, "size": sizes, "kind": np.where(is_letter, "a", "1")})
    file = tmp_path_factory.mktemp("chunks") / "t.csv"
    file.write_text(frame.to_csv(index=False, decimal=decimal, date_format=time_format) + footer)
    matrix, _ = parse_in_chunks(file, MONTH_FIRST_SCHEMA, row_count)
    np.testing.assert_array_equal(matrix, np.column_stack([to_seconds(dates), sizes, is_letter]))


@pytest.mark.parametrize("row_count", [1, 2, 100])
@pytest.mark.parametrize(
    ("last_rows", "message"),
    [("25/03/2024,1,a\n03/25/2024,1,a", "line 7.*cannot be read"), ("03/25/2024,1,5,a", "more f")],
)
def test_an_inconsistent_file_raises_for_any_chunk_size(last_rows, message, row_count, tmp_path):
    (tmp_path / "t.csv").write_text("day,size,kind\n" + "01/03/2024,1,a\n" * 4 + last_rows)
    with pytest.raises(ValueError, match=message):
        parse_in_chunks(tmp_path / "t.csv", MONTH_FIRST_SCHEMA, row_count)


def test_date_order_resolves_ambiguous_dates_in_training_and_prediction(tmp_path):
    text = "day,size,kind\n01/02/2024,1,a\n03/04/2024,2,a\n"
    expected = to_seconds(["2024-02-01", "2024-04-03"])
    np.testing.assert_array_equal(
        parse_text(tmp_path, text, ["day"], date_order="dmy").day, expected
    )
    matrix, _ = parse_in_chunks(tmp_path / "table.csv", MONTH_FIRST_SCHEMA, 1, date_order="dmy")
    np.testing.assert_array_equal(matrix[:, 0], expected)


def test_units_and_totals_rows_are_skipped_in_training_and_prediction(tmp_path):
    rows = "".join(f"k{n % 3},{n / 4},{n % 2 + 1}\n" for n in range(60))
    (tmp_path / "t.csv").write_text(f"kind,size,y\n,cm,\n{rows}Total,442.5,90\n")
    table = read_training_table(tmp_path / "t.csv", "y")
    matrix, notes = parse_in_chunks(tmp_path / "t.csv", table.schema, 7)
    np.testing.assert_array_equal(matrix[:, 1], np.arange(60) / 4)
    np.testing.assert_array_equal(matrix, table.schema.to_matrix(table.frame))
    assert list(table.notes) == notes
    assert [note[:7] for note in notes[1:]] == ["Line 2 ", "Line 63"]


def test_data_rows_that_resemble_units_or_totals_are_kept(tmp_path):
    text = "kind,size,weight\nTotal,unknown,unknown\nmen,1,2\nmen,3,5\nTotal,4,7\n"
    assert parse_text(tmp_path, text).kind.tolist() == ["Total", "men", "men", "Total"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([1, 2], "[1, 2]"), ([0.5, 1], "[0.5, 1.0]"), ([2, 4, "more"], "['2', '4', 'more']")],
)
def test_class_labels_keep_their_spelling(labels, expected, tmp_path):
    pd.DataFrame({"x": 0.5, "y": pd.Series(labels * 30, dtype=object)}).to_csv(tmp_path / "t.csv")
    assert str(read_training_table(tmp_path / "t.csv", "y").classes) == expected


def test_a_repeated_column_name_is_renamed_and_reported(tmp_path):
    parsed = parse_text(tmp_path, "a,a,a.1\n1,2,3\n4,5,6\n", ["a*"])
    assert parsed.to_dict("list") == {"a": [1, 4], "a.2": [2, 5], "a.1": [3, 6]}
    assert "'a.2'" in TableReader(tmp_path / "table.csv", ["a"]).notes[-1]


def test_parquet_keeps_large_nullable_integers_booleans_and_dates(tmp_path):
    ids = [2**60 + 1, None, 2**60 + 2]
    days = pa.array([1, None, 3], pa.date32())
    table = pa.table({"id": ids, "flag": [True, None, False], "day": days})
    parquet.write_table(table, tmp_path / "t.parquet")
    frame = TableReader(tmp_path / "t.parquet", ["*"]).read_columns(table.column_names)
    assert frame.to_csv(index=False).split() == [
        "id,flag,day",
        f"{ids[0]},True,1970-01-02",
        ",,",
        f"{ids[2]},False,1970-01-04",
    ]
    np.testing.assert_array_equal(
        parse_file(tmp_path / "t.parquet", ["flag", "day"]),
        [[1, 86_400], [np.nan, np.nan], [0, 3 * 86_400]],
    )


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    file = tmp_path / "t.xlsx"
    with pd.ExcelWriter(file) as book:
        pd.DataFrame({"size": [1, 2]}).to_excel(book, sheet_name="Old", index=False)
        pd.DataFrame({"size": [1.125, 4]}).to_excel(book, sheet_name="New", index=False)
        book.sheets["Old"].sheet_state = "hidden"
    assert parse_file(file, ["size"], decimal=",")["size"].tolist() == [1.125, 4]
    assert "sheet 'New'" in TableReader(file, ["size"]).notes[0]
    assert parse_file(file, ["size"], sheet="Old")["size"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="no sheet 'Other'.*'New'"):
        TableReader(file, ["size"], sheet="Other")


@pytest.mark.parametrize(
    ("encoding", "repeat_count", "phrases"),
    [
        ("shift_jis", 30, ["東京都の天気は晴れです", "大阪では雨が降っています"]),
        ("gbk", 30, ["北京今天的天气是晴天", "我们在上海的公司工作"]),
        ("cp1250", 30, ["Příliš žluťoučký kůň", "Dnes je v Brně hezké počasí"]),
        ("utf-16", 17_000, ["서울의 날씨는 맑습니다", "부산에는 비가 옵니다"]),  # Over 1 MiB.
    ],
)
def test_the_encoding_is_detected_and_reported(encoding, repeat_count, phrases, tmp_path):
    text = "size,kind\n" + "".join(f"1.5,{phrase}\n" for phrase in phrases) * repeat_count
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    reader = TableReader(tmp_path / "t.csv", ["kind"])
    assert reader.read_columns(["kind"]).kind.tolist() == phrases * repeat_count
    reported = reader.notes[0].split()[-1].removesuffix(".")
    assert (tmp_path / "t.csv").read_text(reported) == text


@pytest.mark.parametrize("encoding", ["ascii", "no-such-codec"])
def test_an_unusable_encoding_raises(encoding, tmp_path):
    with pytest.raises(ValueError, match="--encoding cannot decode"):
        parse_text(tmp_path, PLAIN_CSV + "1,2,é\n", encoding=encoding)
