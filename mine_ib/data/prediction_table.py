"""A table streamed for prediction, in which each column has one format."""

from collections.abc import Iterator, Sequence

import pandas as pd

from mine_ib.data.columns import NUMBER
from mine_ib.data.schema import Schema
from mine_ib.data.table_reader import TableReader


def read_input_chunks(
    reader: TableReader, schema: Schema, names: Sequence[str], kept_names: Sequence[str] = ()
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield a model's inputs and the unconverted columns `kept_names`, for each chunk of a file.

    The file is read twice, so that the format of each column is decided from all its rows.

    Args:
        reader: The file.
        schema: The model's columns.
        names: The file's name for each of `schema.feature_columns`.
        kept_names: Columns to copy to the output.
    """

    def read_chunks() -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        for chunk in reader.read_chunks(list(dict.fromkeys([*names, *kept_names]))):
            yield chunk[list(names)].set_axis(model_names, axis=1), chunk[list(kept_names)]

    columns = dict(zip(names, schema.feature_columns, strict=True))
    model_names = [column.name for column in columns.values()]
    numeric_names = {name for name, column in columns.items() if column.kind == NUMBER}
    reader.float_names = numeric_names - set(kept_names)
    formats = schema.detect_formats(inputs for inputs, _ in read_chunks())
    reader.float_names -= {name for name, column in columns.items() if column.name in formats}
    for inputs, kept in read_chunks():
        inputs.attrs["column_formats"] = formats
        yield inputs, kept
