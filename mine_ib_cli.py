"""The `mine-ib` command's arguments and exit statuses.

This module is outside the package, so that `--help` does not import Keras.
"""

import argparse
import csv
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any

_CHOICES_HINT = "; an unknown name lists the others"

_ROWS_HELP = "a table, or an .npz with an array x"

_COMMAND_MODULES = {
    "train": "train",
    "sweep": "sweep",
    "predict": "predict",
    "encode": "predict",
    "compress": "compress",
    "decompress": "compress",
}
"""The module of `mine_ib.cli` that defines `run_COMMAND`. The other commands are in `analysis`."""


def _parse_names(text: str) -> list[str]:
    """Split `text` at commas. A name that contains a comma is enclosed in double quotes."""
    fields = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    return [name.strip() for name in fields if name.strip()]


def _parse_floats(text: str) -> list[float]:
    return [float(number) for number in _parse_names(text)]


def _parse_integers(text: str) -> list[int]:
    return [int(number) for number in _parse_names(text)]


_COLUMNS: dict[str, Any] = {"type": _parse_names, "default": [], "metavar": "COLS"}


def _add_reader_options(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("tables")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark")
    group.add_argument("--date-order", choices=["dmy", "mdy"], help="for dates such as 01/02/2024")
    group.add_argument("--encoding", metavar="NAME", help="such as utf-8; default: detected")
    group.add_argument("--sheet", metavar="NAME", help="default: a visible one with the columns")
    add = group.add_mutually_exclusive_group().add_argument
    add("--names", type=_parse_names, metavar="COLS", help="the columns of a file with no header")
    add(
        "--no-header",
        dest="names",
        action="store_const",
        const=[],
        help="number the columns from 1",
    )
    return group


def _add_table_options(parser: argparse.ArgumentParser, can_drop_missing: bool = True) -> None:
    group = _add_reader_options(parser)
    add = group.add_argument
    add("--categorical", **_COLUMNS, help="columns to read as categories")
    add("--numeric", **_COLUMNS, help="columns to read as numbers, even if they resemble ids")
    if can_drop_missing:
        add("--drop-missing", action="store_true", help="drop the rows with missing values")
    add = group.add_mutually_exclusive_group().add_argument
    add("--groups", metavar="COL", help="a column of ids that groups dependent rows")
    add(
        "--unrelated-rows",
        dest="groups",
        action="store_const",
        const=False,
        help="treat rows as independent; default: detect duplicates and autocorrelation",
    )


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        nargs="?",
        default="digits",
        help="digits (default), an IDX directory, an .npz, a table or a tensorflow-datasets name",
    )
    add("--out", metavar="DIR", help="the output directory; default: a new one under runs/")
    add("--target", metavar="COL", help="for a table: the column to predict")
    add("--test", metavar="FILE", help="for a table: the test set; default: 20%% of the rows")
    add("--features", **_COLUMNS, help="for a table: the inputs; default: the rest")
    add("--task", choices=["classification", "regression"], help="default: inferred from y")
    add("--data-dir", metavar="DIR", help="the data directory of tensorflow-datasets")
    add("--hidden", type=_parse_integers, metavar="N,N", help="default: 256,256; for a table 64,64")
    add("--latent-dim", type=int, metavar="N", help="default: 32; for a table, from the target")
    add("--dropout", type=float, default=0.0, metavar="RATE", help="default: 0")
    add("--encoder", default="gaussian", metavar="NAME", help="default: gaussian" + _CHOICES_HINT)
    add("--penalty", default="mine", metavar="NAME", help="default: mine" + _CHOICES_HINT)
    add("--critic", metavar="NAME", help="default: anchored" + _CHOICES_HINT)
    add(
        "--epochs",
        type=int,
        metavar="N",
        help="default: 8 for large arrays, else by early stopping",
    )
    add("--batch-size", type=int, metavar="N", help="default: 100; for a table 256")
    add("--learning-rate", type=float, metavar="RATE", help="default: 0.001; for a table 0.01")
    add("--quiet", action="store_true", help="show no progress")
    _add_table_options(parser)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mine-ib", description="Information bottlenecks and MI, in nats."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", help="train one bottleneck and bound its rate")
    _add_training_options(train)
    add = train.add_mutually_exclusive_group().add_argument
    add("--beta", type=float, help="the weight of the rate; default: 0.01; for a table, tuned")
    add("--target-rate", type=float, metavar="NATS", help="a rate to maintain, instead of --beta")
    fairness = train.add_argument_group("fairness, for a table")
    fairness.add_argument(
        "--hide",
        **_COLUMNS,
        help="the sensitive attribute; columns are intersected, and continuous ones are binned",
    )
    add = fairness.add_mutually_exclusive_group().add_argument
    add("--max-gap", type=float, metavar="GAP", help="the parity gap to certify; default: 0.1")
    add("--hide-weight", type=float, metavar="W", help="a fixed weight, instead of --max-gap")
    fairness.add_argument("--given-label", action="store_true", help="condition on the class")
    train.add_argument("--seed", type=int, default=0)
    train.add_argument("--overwrite", action="store_true", help="replace the run in --out")

    sweep = commands.add_parser(
        "sweep", help="trace the information curve; the same command resumes"
    )
    _add_training_options(sweep)
    add = sweep.add_mutually_exclusive_group().add_argument
    add("--betas", type=_parse_floats, metavar="B,B", help="default: 16 values from 0.001 to 1")
    add(
        "--target-rates",
        type=_parse_floats,
        metavar="R,R",
        help="rates in nats, instead of --betas",
    )
    sweep.add_argument("--seeds", type=_parse_integers, default=[0], metavar="S,S")
    sweep.add_argument("--bytes", action="store_true", help="also measure each point's codec")
    sweep.add_argument("--independent", action="store_true", help="has no effect")
    sweep.add_argument(
        "--scheduler", metavar="ADDRESS", help="a Dask scheduler to run the points on"
    )

    for name, summary in (
        ("predict", "predict new rows"),
        ("encode", "sample a code for new rows"),
    ):
        subparser = _add_model_command(commands, name, summary, _ROWS_HELP, "the CSV file")
        add = subparser.add_argument
        add("--keep", **_COLUMNS, help="columns to copy to the output, such as an id")
        _add_release_options(subparser)
        add("--no-noise", action="store_true", help="use the mean code, which no bound covers")
        _add_reader_options(subparser)

    _add_codec_commands(commands)
    _add_analysis_commands(commands)
    return parser


def _add_model_command(
    commands: Any, name: str, summary: str, input_help: str, output_help: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=f"{summary} with a stored model")
    add = parser.add_argument
    add("run", help="the directory of a run, a sweep or its point, or a saved estimator")
    add("file", help=input_help)
    add("--out", required=True, metavar="FILE", help=f"{output_help} to write")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--beta", type=float, help="for a sweep: its point; default: best on the validation set")
    return parser


def _add_release_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, help="makes the noise reproducible, and so removable")
    add(
        "--accept-gap",
        type=float,
        metavar="GAP",
        help="use a run that missed --max-gap, up to this gap",
    )


def _add_codec_commands(commands: Any) -> None:
    parser = _add_model_command(commands, "compress", "compress rows", _ROWS_HELP, "the .mib file")
    add = parser.add_argument
    add("--codec", metavar="FILE", help="the .codec.npz file of an earlier compress, to reuse")
    add("--max-bytes", type=float, metavar="N", help="fit a new codec with this mean size per row")
    add("--fit", metavar="FILE", help="fit a new codec on these rows; default: on the input")
    _add_release_options(parser)
    _add_reader_options(parser)
    parser = _add_model_command(
        commands, "decompress", "predict compressed rows", "a .mib file", "the CSV file"
    )
    add = parser.add_argument
    add("--codec", metavar="FILE", help="default: the run's codec, or the one beside the input")
    add("--codes", action="store_true", help="write the codes instead of the predictions")


def _add_analysis_commands(commands: Any) -> None:
    def add_command(
        name: str, summary: str, *, has_table_output: bool = True, is_series: bool = False
    ) -> Any:
        parser = commands.add_parser(name, help=summary)
        add = parser.add_argument
        add("file", help="a CSV, TSV, Excel, Parquet or .npz file")
        add("--seed", type=int, default=0)
        if has_table_output:
            add("--out", metavar="FILE", help="a CSV file for the whole table")
            add("--plot", metavar="FILE", help="a file for its plot, such as a .png")
            add("--overwrite", action="store_true", help="replace --out and --plot if they exist")
        else:
            add("--json", action="store_true", help="print one JSON object")
        if is_series:
            add(
                "--trials",
                dest="groups",
                metavar="COL",
                help="a column of recording ids",
            )
            _add_reader_options(parser).add_argument("--categorical", **_COLUMNS)
        else:
            _add_table_options(parser, can_drop_missing=name in ("estimate", "features"))
        if name != "features":
            add("--given", **_COLUMNS, help="columns to condition on")
        return add

    all_columns = {**_COLUMNS, "default": ["*"], "help": "default: all other columns"}
    add = add_command(
        "estimate", "estimate mutual information between columns", has_table_output=False
    )
    add("--x", **_COLUMNS, required=True, help="comma-separated names; * matches any text")
    add("--y", **_COLUMNS, required=True)
    add("--method", default="auto", metavar="NAME", help="default: auto" + _CHOICES_HINT)
    add = add_command("rank", "rank columns by their information about a target")
    add("--y", "--target", **_COLUMNS, required=True)
    add("--x", **all_columns)
    add_command("matrix", "estimate the information of every two columns")("--x", **all_columns)
    add = add_command(
        "lags", "estimate the information between two series at each lag", is_series=True
    )
    add("--x", **_COLUMNS, required=True)
    add("--y", **_COLUMNS, required=True)
    add("--max-lag", type=int, default=10, metavar="N", help="in both directions; default: 10")
    add = add_command(
        "transfer", "estimate transfer entropy", has_table_output=False, is_series=True
    )
    add("--source", **_COLUMNS, required=True)
    add("--target", **_COLUMNS, required=True)
    add("--lag", type=int, default=1, metavar="N", help="default: 1")
    add("--history", type=int, metavar="N", help="default: cross-validated on time blocks")
    add = add_command("features", "show how many bits of each column a prediction needs")
    add("--target", metavar="COL", required=True, help="the column to predict")
    add("--features", **_COLUMNS, help="the inputs; default: the rest")
    add("--task", choices=["classification", "regression"], help="default: inferred from y")
    add("--quiet", action="store_true", help="show no progress")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 on success, 1 on an error and 130 on an interrupt."""
    arguments = build_parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Suppresses the oneDNN start-up notice.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Some terminals cannot encode β.
        sys.stdout.reconfigure(errors="replace")
    try:
        module = _COMMAND_MODULES.get(arguments.command, "analysis")
        run_command = pkgutil.resolve_name(f"mine_ib.cli.{module}:run_{arguments.command}")
        pkgutil.resolve_name("mine_ib:enable_compile_cache")()
        # The commands print the notes of a result, which these warnings would repeat.
        row_warning = pkgutil.resolve_name("mine_ib.data.dependence:RowWarning")
        with warnings.catch_warnings(action="ignore", category=row_warning):
            run_command(arguments)
    except KeyboardInterrupt:
        print("\nmine-ib: interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        print(f"mine-ib: error: {error or type(error).__name__}", file=sys.stderr)
        return 1
    except (
        Exception
    ) as error:  # Each backend defines other exception classes, as for out-of-memory.
        if sys.flags.dev_mode:
            raise
        print(f"mine-ib: error: {type(error).__name__}: {error}", file=sys.stderr)
        print("PYTHONDEVMODE=1 shows the traceback.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
