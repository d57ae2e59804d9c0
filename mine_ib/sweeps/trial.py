"""A trial trains and evaluates some points of a sweep, in the calling process or on a worker."""

import dataclasses
import math
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras

from mine_ib.compression.measurement import evaluate_codec
from mine_ib.compression.source import CodeSource
from mine_ib.data import batching
from mine_ib.models.bottleneck_model import BottleneckModel
from mine_ib.sweeps import group_training, hashing
from mine_ib.sweeps.store import MODEL_FILE, PointKey, PointResult
from mine_ib.training import model_cache, steps
from mine_ib.training.fit_options import FitOptions
from mine_ib.training.vectorized import Logs

ModelBuilder = Callable[[float], BottleneckModel]

MAX_BUILD_ATTEMPTS = 6
"""The limit on builds per point on a worker, since an unseeded initializer never repeats."""

MAX_GROUP_VALUES = 2**28
"""A group ends when its variables hold this many values, 1 GB of float32. They are also copied."""

_CACHE_KEY = "sweep"
"""All sweeps share one cache entry, so a worker never keeps more than one compiled model."""


class SweepData(NamedTuple):
    """The data arguments of `sweep`. `groups` indexes `test`, or `validation` if that is None."""

    train: Any
    validation: Any
    test: Any
    groups: Any


@dataclasses.dataclass(frozen=True)
class Trial:
    """All inputs of one trial except the data.

    Attributes:
        sweep_id: Identifies the call of `sweep`, and its data on the workers.
        points: The β or the target rate of each point.
        build: Maps such a value to a compiled model.
        is_target_rate: Whether the values are target rates.
        epochs: The length of each fit.
        batch_size: The batch size for arrays.
        total_steps: The training steps of the whole sweep, which share the cost of compilation.
        group_size: The maximum number of points that train at the same time.
        measures_bytes: Whether each point is also evaluated through its codec.
        is_on_worker: Whether an executor runs the trial.
    """

    sweep_id: str
    points: dict[PointKey, float]
    build: ModelBuilder
    is_target_rate: bool
    epochs: int
    batch_size: int
    total_steps: int
    group_size: int
    measures_bytes: bool
    is_on_worker: bool


def run_trial(trial: Trial, data: SweepData) -> Generator[tuple[PointKey, PointResult]]:
    """Yield each point's result. Consecutive points with the same model config train together."""
    group: dict[PointKey, BottleneckModel] = {}
    group_signature = None
    with model_cache.lock:
        for key in trial.points:
            try:
                model = _build_reproducibly(trial, key, data.train)
                if trial.measures_bytes:  # Refuses an encoder without a density before training.
                    CodeSource.from_model(model)
                signature = (trial.sweep_id, hashing.compute_step_digest(model))
            except Exception as error:
                yield key, make_error_result(error)
                continue
            if signature != group_signature or _is_full(list(group.values()), trial.group_size):
                yield from _run_group(trial, group, group_signature, data)
                group, group_signature = {}, signature
            group[key] = model
        yield from _run_group(trial, group, group_signature, data)


def make_error_result(error: BaseException) -> PointResult:
    trace = "".join(traceback.format_exception(error))
    return PointResult({"error": f"{type(error).__name__}: {error}", "traceback": trace}, {})


def release_compiled_model() -> None:
    """Free the compiled model that the trials in this process share."""
    model_cache.discard(_CACHE_KEY)


def _is_full(models: list[BottleneckModel], group_size: int) -> bool:
    variables = keras.tree.flatten([steps.list_state_variables(model) for model in models])
    value_count = sum(math.prod(variable.shape) for variable in variables)
    return len(models) >= group_size or value_count > MAX_GROUP_VALUES


def _run_group(
    trial: Trial, group: dict[PointKey, BottleneckModel], signature: Any, data: SweepData
) -> Iterator[tuple[PointKey, PointResult]]:
    """Train `group` together. A point for which that fails gets a new model and its own `fit`."""
    if not group:
        return
    start_time = time.perf_counter()
    trainer = _get_trainer(trial, next(iter(group)), signature, data.train)
    group_logs = trainer.train_together(list(group.values()))
    shared_seconds = (time.perf_counter() - start_time) / len(group)
    for (key, model), logs in zip(group.items(), group_logs, strict=True):
        start_time = time.perf_counter()
        try:
            if logs is None:
                model = _build_reproducibly(trial, key, data.train)
                logs = trainer.train_alone(model)
            result = _evaluate_point(trial, key, model, logs, data)
            result.record["seconds"] = shared_seconds + time.perf_counter() - start_time
        except OSError:
            raise  # A full disk would fail every later point too.
        except Exception as error:
            result = make_error_result(error)
        yield key, result


def _get_trainer(
    trial: Trial, key: PointKey, signature: Any, train: Any
) -> group_training.GroupTrainer:
    """Return the cached trainer for models with `signature`, which keeps its compiled step."""

    def build_trainer() -> tuple[Any, group_training.GroupTrainer]:
        template = _build_model(trial, key, train)
        template.set_expected_steps(trial.total_steps)
        arguments = {"x": train, "shuffle": False}
        if isinstance(train, tuple):
            arguments = dict(zip(("x", "y", "sample_weight"), train, strict=False))
            arguments["batch_size"] = trial.batch_size
        options = FitOptions.from_arguments(**arguments, epochs=trial.epochs, verbose=0)
        return signature, group_training.GroupTrainer(template, options)

    if model_cache.get_or_build(_CACHE_KEY, build_trainer)[0] != signature:
        release_compiled_model()
    return model_cache.get_or_build(_CACHE_KEY, build_trainer)[1]


def _evaluate_point(
    trial: Trial, key: PointKey, model: BottleneckModel, logs: Logs, data: SweepData
) -> PointResult:
    """Return the saved `model`, and its bounds on the test set or else on the validation set."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory) / MODEL_FILE)
        files = {MODEL_FILE: (Path(directory) / MODEL_FILE).read_bytes()}
    validation = _drop_sample_weight(data.validation)
    groups = data.groups if data.test is None else None
    record = {
        "beta": model.beta if trial.is_target_rate else trial.points[key],
        **model.information(*validation, groups=groups, seed=key.seed).to_dict(),
        "epochs": trial.epochs,
        "history": logs,
    }
    if data.test is not None:
        loss, stderr = model.compute_sampled_loss(*validation, seed=key.seed)
        record |= {"validation_loss": loss, "validation_stderr": stderr}
        record |= {f"validation_{name}": record[name] for name in ("rate_lower", "rate_upper")}
        test = _drop_sample_weight(data.test)
        record |= model.information(*test, groups=data.groups, seed=key.seed).to_dict()
    if trial.measures_bytes:
        held_out = _drop_sample_weight(data.validation if data.test is None else data.test)
        fields = evaluate_codec(model, _drop_sample_weight(data.train)[0], *held_out)
        record |= {n if n.endswith("bytes") else f"codec_{n}": v for n, v in fields.items()}
    return PointResult(record, files)


def _drop_sample_weight(data: Any) -> tuple[Any, Any]:
    return (
        (data[0], data[1] if len(data) > 1 else None) if isinstance(data, tuple) else (data, None)
    )


def _build_model(trial: Trial, key: PointKey, train: Any) -> BottleneckModel:
    """Set the point's seed, call `build`, and create the weights for the shapes of `train`."""
    keras.utils.set_random_seed(key.seed)
    model = trial.build(trial.points[key])
    if trial.is_target_rate and model.target_rate is None:
        model.target_rate = trial.points[key]
    model.build_for_data(*_drop_sample_weight(train))
    if not model.built:  # A data loader does not declare its shapes.
        model.build_for_data(*batching.peek_batches(train)[0][0])
    return model


def _build_reproducibly(trial: Trial, key: PointKey, train: Any) -> BottleneckModel:
    """Return the untrained model for the point's seed.

    Keras draws its seeds from Python's global generator, and so do a worker's other threads, such
    as Dask's heartbeat. A worker therefore repeats the build until two builds have equal weights.
    """
    digests = []
    for _ in range(MAX_BUILD_ATTEMPTS):
        model = _build_model(trial, key, train)
        if not trial.is_on_worker:
            break
        digests.append(hashing.compute_variable_digest(model.variables))
        if digests[-1] in digests[:-1]:
            break
    return model
