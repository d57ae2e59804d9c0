"""`mine-ib sweep`, which runs `mine_ib.sweep` and writes its table, its plot and its metadata."""

import argparse
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

from mine_ib.cli import arrays, options, outputs, stored_formats
from mine_ib.saving import atomic_io
from mine_ib.sweeps.result import Curve
from mine_ib.sweeps.runner import sweep
from mine_ib.sweeps.store import SweepStore
from mine_ib.tabular.table_sweep import prepare_sweep

DEFAULT_BETAS = [float(f"{beta:.3g}") for beta in np.geomspace(1e-3, 1, 16)]
"""Five values for each decade, up to β = 1, at which the optimal code is uninformative."""

type SweepInputs = tuple[dict[str, Any], dict[str, Any], keras.Model | None]
"""The keyword arguments of `sweep`, the content of columns.json, and a table's backbone."""


def run_sweep(arguments: argparse.Namespace) -> None:
    if arguments.out:
        SweepStore(Path(arguments.out)).check_directory()
    is_default = arguments.betas is None and arguments.target_rates is None
    prepare_inputs = _prepare_table if options.is_table(arguments) else _prepare_arrays
    inputs, metadata, backbone = prepare_inputs(arguments)
    with (
        outputs.use_output_directory(arguments) as directory,
        _connect_client(arguments.scheduler) as client,
    ):
        curve = sweep(
            **inputs,
            betas=DEFAULT_BETAS if is_default else arguments.betas,
            epochs=inputs["build"].epochs,
            directory=directory,
            measure_bytes=arguments.bytes,
            executor=client,
            verbose=not arguments.quiet,
            **options.select_options(arguments, "target_rates", "seeds"),
        )
        print(curve)
        table = curve.to_frame()
        # Another sweep that acquired the lock would delete these files while they are incomplete.
        with atomic_io.lock_directory(directory, wait=True):
            if backbone is not None:
                with atomic_io.write_atomically(directory / stored_formats.SWEEP_BACKBONE) as path:
                    backbone.save(path)
            atomic_io.write_json(directory / stored_formats.SWEEP_COLUMNS, metadata)
            with atomic_io.write_atomically(directory / "table.csv") as path:
                outputs.escape_formulas(table).to_csv(path, index=False)
            with atomic_io.write_atomically(directory / "curve.png") as path:
                _plot_curve(curve, arguments.bytes).savefig(path, dpi=outputs.DPI)
    if count := table.error.notna().sum():
        raise RuntimeError(f"{count} of {len(table)} points failed. The same command retries them.")


def _prepare_arrays(arguments: argparse.Namespace) -> SweepInputs:
    data = arrays.ensure_validation_set(arrays.load_dataset(arguments))
    inputs = {
        "build": arrays.make_model_config(arguments, data),
        "train": data.train,
        "validation": data.validation,
        "test": data.held_out,
        "groups": data.held_out_groups,
        "batch_size": arguments.batch_size,
    }
    return inputs, {"classes": data.classes}, None


def _prepare_table(arguments: argparse.Namespace) -> SweepInputs:
    train, test = options.load_splits(arguments, options.read_table(arguments.data, arguments))
    inputs, fitted = prepare_sweep(options.make_estimator(arguments, train, 0), train, test)
    width = fitted.preprocessor.width
    metadata = {"classes": train.classes, "schema": train.schema.to_list(), "width": width}
    backbone = keras.Sequential([keras.Input((width,)), fitted.backbone])
    return inputs, metadata | {"head": dataclasses.asdict(inputs["build"])}, backbone


def _plot_curve(curve: Curve, has_bytes: bool) -> Figure:
    methods = [curve.plot, curve.plot_error, *[curve.plot_bytes] * has_bytes]
    figure = Figure(figsize=(5 * len(methods), 4), layout="constrained")
    for plot, ax in zip(methods, figure.subplots(1, len(methods)), strict=True):
        plot(ax)
    return figure


def _connect_client(address: str | None) -> contextlib.AbstractContextManager[Any]:
    """A Dask client for the scheduler at `address`, or a null context if that is None."""
    if address is None:
        return contextlib.nullcontext()
    try:
        from distributed import Client
    except ImportError as error:
        raise RuntimeError('--scheduler requires Dask: pip install ".[dask]"') from error
    return Client(address)
