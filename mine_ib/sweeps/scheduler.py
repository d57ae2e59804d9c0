"""Runs the unfinished points of a sweep, in this process or on an executor, and stores them."""

import contextlib
import dataclasses
import gc
import itertools
from typing import Any

from mine_ib.saving import atomic_io
from mine_ib.sweeps.executors import WorkerPool
from mine_ib.sweeps.store import MODEL_FILE, PointKey, SweepStore
from mine_ib.sweeps.trial import SweepData, Trial, release_compiled_model, run_trial


def run_pending_points(
    store: SweepStore, trial: Trial, data: SweepData, executor: Any, verbose: bool
) -> None:
    """Run and store each point of `trial` that has failed or is missing in the locked `store`."""
    from tqdm.auto import tqdm

    pending = {key: value for key, value in trial.points.items() if not _is_finished(store, key)}
    if not pending:
        return
    total = len(trial.points)
    progress = tqdm(total=total, initial=total - len(pending), unit="point", disable=not verbose)
    with progress, contextlib.ExitStack() as cleanup:
        cleanup.callback(gc.collect)  # A Keras model has reference cycles.
        cleanup.callback(release_compiled_model)
        if executor is None:
            results = run_trial(dataclasses.replace(trial, points=pending), data)
            cleanup.callback(results.close)
        else:
            pool = cleanup.enter_context(WorkerPool(executor, trial.sweep_id, data))
            for points in itertools.batched(pending.items(), trial.group_size, strict=False):
                pool.submit_trial(dataclasses.replace(trial, points=dict(points)))
            results = pool.iterate_results()
        for key, result in results:
            store.write_result(key, result)
            progress.update()


def _is_finished(store: SweepStore, key: PointKey) -> bool:
    """Return whether the point is stored without an error. Raise if its model is corrupt."""
    record = store.read_record(key)
    model_file = store.get_point_directory(key) / MODEL_FILE
    if model_file.exists():
        atomic_io.check_archive(model_file)
    return bool(record) and "error" not in record
