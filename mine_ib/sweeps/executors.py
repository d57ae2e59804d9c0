"""Running trials on an executor, and sending the data to each worker only once."""

import concurrent.futures as futures
import contextlib
import os
from collections.abc import Callable, Generator
from typing import Any

from mine_ib.sweeps.store import PointKey, PointResult
from mine_ib.sweeps.trial import SweepData, Trial, make_error_result, run_trial

type TrialResults = list[tuple[PointKey, PointResult]]

_worker_data: dict[str, SweepData] = {}
"""The data that this process has received as a worker, by sweep id."""


def submit_call(executor: Any, function: Callable[..., Any], *arguments: Any) -> futures.Future:
    """Submit `function(*arguments)` to a `concurrent.futures.Executor` or a Dask `Client`."""
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor(pure=False)
    return executor.submit(_call_on_worker, function, *arguments)


def _call_on_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with GPU preallocation disabled, so that several workers can share a GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    return function(*arguments)


def _run_trial_on_worker(trial: Trial, data: SweepData | None) -> TrialResults | None:
    """Run `trial` on `data` or on the cached data. Return None if there is neither."""
    if data is not None:
        _worker_data.clear()
        _worker_data[trial.sweep_id] = data
    data = data or _worker_data.get(trial.sweep_id)
    return None if data is None else list(run_trial(trial, data))


class WorkerPool(contextlib.ExitStack):
    """Runs trials on an executor. On exit it cancels the pending trials and frees the data.

    A trial is first submitted without the data, and again with them if the worker has none cached.

    Args:
        executor: A `concurrent.futures.Executor` or a Dask `Client`.
        sweep_id: The key of `data` on the workers.
        data: The data of the sweep, as arrays.
    """

    def __init__(self, executor: Any, sweep_id: str, data: SweepData) -> None:
        super().__init__()
        if not all(isinstance(d, tuple | None) for d in (data.train, data.validation, data.test)):
            raise ValueError(
                "`executor` requires the data as arrays, since a dataset cannot be serialized."
            )
        self._executor = executor
        self._data = data
        self._running: dict[futures.Future[TrialResults | None], tuple[Trial, int]] = {}
        self._transfer_count = 0
        self.callback(_set_worker_data, sweep_id, None)
        if type(executor).__module__.startswith("distributed."):
            client = getattr(executor, "_client", executor)
            client.register_plugin(_make_dask_plugin(sweep_id, data), name=sweep_id)
            self.callback(client.unregister_worker_plugin, sweep_id)
        self.callback(lambda: [future.cancel() for future in self._running])

    def submit_trial(self, trial: Trial, data: SweepData | None = None) -> None:
        self._transfer_count += data is not None
        future = submit_call(self._executor, _run_trial_on_worker, trial, data)
        self._running[future] = trial, self._transfer_count

    def iterate_results(self) -> Generator[tuple[PointKey, PointResult]]:
        """Yield the results of each trial's points as it finishes."""
        while self._running:
            future = next(futures.as_completed(self._running))
            trial, transfer_count = self._running.pop(future)
            error = future.exception()
            # Dask raises KilledWorker for a task that has crashed several workers.
            if error and type(error).__name__ == "KilledWorker":
                yield from ((key, make_error_result(error)) for key in trial.points)
            elif (result := future.result()) is not None:
                yield from result
            else:  # The worker may have received the data since this trial was submitted.
                is_missing = transfer_count == self._transfer_count
                self.submit_trial(trial, self._data if is_missing else None)


def _set_worker_data(sweep_id: str, data: SweepData | None) -> None:
    """Cache `data`, or discard the entry if None. A pickled plugin would copy `_worker_data`."""
    if data is None:
        _worker_data.pop(sweep_id, None)
    else:
        _worker_data[sweep_id] = data


def _make_dask_plugin(sweep_id: str, data: SweepData) -> Any:
    """Return a plugin that caches `data` on each worker, including those that start later."""
    from distributed import WorkerPlugin

    class DataPlugin(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            _set_worker_data(sweep_id, data)

        def teardown(self, worker: Any) -> None:
            _set_worker_data(sweep_id, None)

    return DataPlugin()
