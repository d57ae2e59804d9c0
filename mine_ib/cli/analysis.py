"""The commands that estimate information in a file and save no model."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mine_ib import plots
from mine_ib.cli import options, outputs
from mine_ib.data import parsing, timestamps
from mine_ib.data.columns import CATEGORY
from mine_ib.data.schema import describe_columns
from mine_ib.data.table_reader import TableReader
from mine_ib.feature_selection.information import feature_information
from mine_ib.mutual_info.estimate import estimate_mi
from mine_ib.mutual_info.inputs import Feature
from mine_ib.mutual_info.ranking import mi_matrix, mi_ranking, to_square_matrix
from mine_ib.mutual_info.result import MIEstimate
from mine_ib.mutual_info.time_series import lagged_mi, transfer_entropy


def run_estimate(arguments: argparse.Namespace) -> None:
    if not (arguments.x and arguments.y):
        raise ValueError("--x and --y each require at least one column name.")
    variables, groups = _read_variables(arguments, "x", "y", "given")
    if overlap := [name for name in variables["x"] if name in variables["y"]]:
        raise ValueError(f"Column {overlap[0]!r} is in both --x and --y.")
    settings = options.select_options(arguments, "method", "seed", "drop_missing")
    _print_estimate(arguments, estimate_mi(**variables, groups=groups, **settings))


def run_rank(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    variables, groups = _read_variables(arguments, "x", "y", "given")
    x = _exclude_columns(variables.pop("x"), variables, groups)
    table = mi_ranking(x, **variables, groups=groups, seed=arguments.seed)
    _report_table(arguments, table, functools.partial(plots.ranking, table))


def run_matrix(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    variables, groups = _read_variables(arguments, "x", "given")
    x = _exclude_columns(variables.pop("x"), variables, groups)
    table = mi_matrix(x, **variables, groups=groups, pairs=True, seed=arguments.seed)
    plot = functools.partial(plots.matrix, to_square_matrix(table, x.columns))
    _report_table(arguments, table.sort_values("nats", ascending=False), plot)


def run_lags(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    variables, trials = _read_variables(arguments, "x", "y", "given")
    lags = range(-arguments.max_lag, arguments.max_lag + 1)
    table = lagged_mi(**variables, lags=lags, trials=trials, seed=arguments.seed)
    _report_table(arguments, table, functools.partial(plots.lags, table))


def run_transfer(arguments: argparse.Namespace) -> None:
    variables, trials = _read_variables(arguments, "source", "target", "given")
    settings = options.select_options(arguments, "lag", "history", "seed")
    _print_estimate(arguments, transfer_entropy(**variables, trials=trials, **settings))


def run_features(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    table = options.read_table(arguments.file, arguments)
    outputs.print_notes([*table.notes, table.schema])
    kinds = {column.name: column.kind for column in table.schema.columns}
    task = options.get_task(table)
    settings = {"groups": table.groups, "seed": arguments.seed, "verbose": not arguments.quiet}
    result = feature_information(table.frame, table.y, task=task, kinds=kinds, **settings)
    print(outputs.format_message(result))
    _save_outputs(arguments, result.to_frame(), result.plot)


def _read_variables(
    arguments: argparse.Namespace, *names: str
) -> tuple[dict[str, pd.DataFrame], Any]:
    """The columns that each non-empty option in `names` selects, and the `groups` argument."""
    patterns = {name: getattr(arguments, name) for name in names if getattr(arguments, name)}
    patterns |= {"groups": [arguments.groups]} if arguments.groups else {}
    all_patterns = [pattern for values in patterns.values() for pattern in values]
    reader_options = options.select_options(arguments, *options.READER)
    reader = TableReader(Path(arguments.file), all_patterns, **reader_options)
    selected = reader.match_columns(all_patterns)
    times = None
    frame = reader.read_columns([*dict.fromkeys(selected + _find_time_columns(reader))])
    outputs.print_notes(reader.notes)
    try:
        times, time_columns = timestamps.find_timestamps(
            frame.drop(columns=reader.kinds, errors="ignore")
        )
    except ValueError as error:
        outputs.print_notes([f"The rows keep the order of the file. {error}"])
    for name in frame:
        if reader.kinds.get(name) == CATEGORY or name in reader.match_columns(
            patterns.get("groups", [])
        ):
            frame[name] = parsing.normalize_text(frame[name]).replace("", None).astype("category")
    outputs.print_notes([describe_columns(frame)])
    if times is not None:
        outputs.print_notes(
            [f"The time of each row is in {' and '.join(map(repr, time_columns))}."]
        )
        Feature.parse(frame[selected], "file")  # Raise any error while the index has line numbers.
        frame.index = times
    variables = {name: frame[reader.match_columns(values)] for name, values in patterns.items()}
    groups = variables.pop("groups").iloc[:, 0] if arguments.groups else arguments.groups
    return variables, groups


def _find_time_columns(reader: TableReader) -> list[str]:
    """The columns whose first value is a time."""
    names = pd.Index(reader.columns).drop_duplicates(keep=False)
    first_row = next(reader.read_chunks(list(names)), pd.DataFrame()).head(1)
    return [name for name, values in first_row.items() if timestamps.starts_with_time(values)]


def _exclude_columns(
    x: pd.DataFrame, variables: dict[str, pd.DataFrame], groups: Any
) -> pd.DataFrame:
    """Drop from `x` the columns that belong to another variable or hold the group ids."""
    names = [name for frame in variables.values() for name in frame]
    names += [groups.name] if isinstance(groups, pd.Series) else []
    return x.drop(columns=names, errors="ignore")


def _print_estimate(arguments: argparse.Namespace, result: MIEstimate) -> None:
    if arguments.json:
        print(json.dumps(result.to_dict(), allow_nan=False))
    else:
        print(outputs.format_message(result))


def _report_table(arguments: argparse.Namespace, table: pd.DataFrame, plot: Callable) -> None:
    outputs.print_notes(table.attrs["notes"])
    formatters = dict.fromkeys(("p_value", "q_value"), "{:.2g}".format)
    text = table.to_string(
        max_rows=200, float_format="{:.3f}".format, formatters=formatters, sparsify=False
    )
    print(text)
    _save_outputs(arguments, table.reset_index(), plot)


def _save_outputs(arguments: argparse.Namespace, table: pd.DataFrame, plot: Callable) -> None:
    """Write `table` to --out, and the figure that `plot(axes)` draws to --plot."""
    if arguments.out:
        with outputs.write_output_file(arguments.out, arguments) as temporary_path:
            outputs.escape_formulas(table).to_csv(temporary_path, index=False)
    if arguments.plot:
        figure = Figure(figsize=(7, 5), layout="constrained")
        plot(figure.subplots())
        with outputs.write_output_file(arguments.plot, arguments) as temporary_path:
            figure.savefig(temporary_path, dpi=outputs.DPI)
