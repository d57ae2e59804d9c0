"""`mine-ib predict` and `mine-ib encode`, which stream a file through a stored model in chunks."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mine_ib.cli import options, outputs, stored_formats
from mine_ib.data.columns import IDENTIFIER, NUMBER, Column
from mine_ib.data.prediction_table import read_input_chunks
from mine_ib.data.schema import Schema
from mine_ib.data.table_reader import TableReader
from mine_ib.tabular.base_estimator import TableEstimator
from mine_ib.utils.checks import check_count


def run_predict(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    predictor = stored_formats.load_predictor(Path(arguments.run), arguments.beta)

    def predict_chunk(x: Any, **settings: Any) -> pd.DataFrame:
        if getattr(predictor, "classes_", None) is None:
            return tabulate_predictions(predictor.predict(x, **settings))
        # A second call, to `predict`, would release a second sampled code for each row.
        values = predictor.predict_proba(x, **settings)
        return tabulate_probabilities(values, predictor.classes_)

    sample = predictor.model_.hiding is not None and not arguments.no_noise
    _write_results(arguments, predictor, predict_chunk, sample)


def run_encode(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    predictor = stored_formats.load_predictor(Path(arguments.run), arguments.beta)

    def encode_chunk(x: Any, **settings: Any) -> pd.DataFrame:
        return tabulate_codes(predictor.transform(x, **settings))

    _write_results(arguments, predictor, encode_chunk, not arguments.no_noise)


def tabulate_predictions(values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"prediction": values}, dtype="float32")


def tabulate_probabilities(values: np.ndarray, classes: Any) -> pd.DataFrame:
    probabilities = pd.DataFrame(values, columns=classes)
    result = probabilities.astype("float32").add_prefix("p_")
    result.insert(0, "prediction", probabilities.idxmax(axis=1))
    return result


def tabulate_codes(codes: Any) -> pd.DataFrame:
    return pd.DataFrame(codes).add_prefix("z")


def _write_results(
    arguments: argparse.Namespace,
    predictor: stored_formats.Predictor,
    process_chunk: Callable[..., pd.DataFrame],
    sample: bool,
) -> None:
    """Write the --keep columns and the result of `process_chunk` for each chunk to --out."""
    seed = arguments.seed
    rng = None if seed is None else np.random.default_rng(check_count("seed", seed, 0))

    def process_chunks(seed: int | None) -> Iterator[pd.DataFrame]:
        for x, kept in read_chunks(Path(arguments.file), arguments, predictor, arguments.keep):
            result = process_chunk(x, sample=sample, seed=seed, accept_gap=arguments.accept_gap)
            yield pd.concat([kept.reset_index(drop=True), result], axis=1)
            if rng is not None:  # With one seed, all chunks would get the same noise.
                seed = int(rng.integers(2**62))

    row_count = outputs.write_csv_chunks(process_chunks(seed), arguments)
    source = "sampled codes" if sample else "codes without noise"
    print(f"Wrote {row_count:,} rows to {arguments.out}, from {source}.")


def read_chunks(
    path: Path,
    arguments: argparse.Namespace,
    predictor: stored_formats.Predictor,
    keep: Sequence[str] = (),
) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Yield the predictor's input and the columns `keep`, for each chunk of the file."""
    schema = _get_schema(predictor)
    is_named = hasattr(predictor, "feature_names_in_") or getattr(predictor, "features", None)
    patterns = ["x" if path.suffix.lower() == ".npz" else "*"]
    if schema and is_named:
        patterns = [column.name for column in schema.feature_columns]
    reader_options = options.select_options(arguments, *options.READER)
    reader = TableReader(path, [*patterns, *keep], **reader_options)
    outputs.print_notes(notes := reader.notes)
    kept = reader.match_columns(keep)
    names = [
        name for name in reader.match_columns(patterns) if patterns != ["*"] or name not in kept
    ]
    if schema is None:
        shape = tuple(predictor.model_.get_build_config()["input_shape"][1:])
        _check_column_count(names, int(np.prod(shape)), f"rows of shape {shape}")
        schema = Schema(tuple(Column(name, NUMBER) for name in names))
    else:
        columns = schema.feature_columns if is_named else schema.columns
        _check_column_count(names, len(columns), f"{len(columns)} columns")
        names = [n for n, c in zip(names, columns, strict=True) if c.kind != IDENTIFIER]
    unknown: dict[str, str] = {}
    for x, kept_columns in read_input_chunks(reader, schema, names, kept):
        if isinstance(predictor, TableEstimator):
            unknown = schema.find_unknown_categories(x) | unknown
            x = x if is_named else x.reindex(columns=[column.name for column in schema.columns])
        elif predictor.features:
            x = stored_formats.encode_named_features(x, predictor.features)
        else:
            numbers = [stored_formats.parse_numbers(values) for _, values in x.items()]
            x = np.column_stack(numbers).reshape(-1, *shape)
        yield x, kept_columns
    problem = "holds a category that is not in the training data, so it matches no known category"
    outputs.print_notes(reader.notes[len(notes) :])
    outputs.print_notes(f"Column {name!r}, {row} {problem}." for name, row in unknown.items())


def _get_schema(predictor: stored_formats.Predictor) -> Schema | None:
    """The columns that `predictor` reads, or None for a model of arrays."""
    if isinstance(predictor, TableEstimator):
        return predictor.schema_
    return stored_formats.infer_schema(predictor.features) if predictor.features else None


def _check_column_count(names: list[str], expected_count: int, description: str) -> None:
    if len(names) != expected_count:
        raise ValueError(f"The model reads {description}, and the file has {len(names)} columns.")
