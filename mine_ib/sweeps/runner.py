"""`sweep`, which validates its arguments and records them as the settings of its directory."""

import os
import tempfile
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import keras

from mine_ib.data import batching, dependence, input_checks
from mine_ib.sweeps import executors, group_training, hashing
from mine_ib.sweeps.result import Curve
from mine_ib.sweeps.scheduler import run_pending_points
from mine_ib.sweeps.store import PointKey, SweepStore
from mine_ib.sweeps.trial import ModelBuilder, SweepData, Trial
from mine_ib.training import model_cache
from mine_ib.utils.checks import check_count, check_number

MAX_POINTS = 10_000
"""More points than this indicate a wrong argument, and would take days to train."""

CHECKSUM_BATCH_SIZE = 1000
"""The batch size for hashing held-out data. It is fixed, since `sweep.json` has the batch count."""


def sweep(
    build: ModelBuilder,
    train: Any,
    validation: Any,
    *,
    betas: Iterable[float] | None = None,
    target_rates: Iterable[float] | None = None,
    seeds: Iterable[int] = (0,),
    epochs: int,
    batch_size: int = 100,
    directory: str | os.PathLike[str] | None = None,
    warm_start: bool = False,
    test: Any = None,
    groups: Any = None,
    measure_bytes: bool = False,
    executor: Any = None,
    verbose: bool = True,
) -> Curve:
    """Train and evaluate one model for each seed and each β or target rate.

    Each point is an independent fit, and points whose models differ only in β or the seed share one
    compiled step. With arrays, they train together: as one batched model on an accelerator, and one
    on each core of a CPU. This function calls `keras.utils.set_random_seed`.

    Args:
        build: Maps a β (or a target rate) to a new, compiled `InformationBottleneck` or
            `MultiViewBottleneck`.
        train: `(x, y)`, `(x, y, sample_weight)`, or a finite, batched dataset. A
            `MultiViewBottleneck` takes `x` or `(first, second)`.
        validation: The validation set, in the same forms. Each point is evaluated on it.
        betas: The values of β.
        target_rates: Target rates in nats, instead of `betas`.
        seeds: The random seeds. Each seed trains one curve.
        epochs: The number of epochs of each fit.
        batch_size: The batch size, for arrays.
        directory: The output directory, in which each point is stored as it finishes. Repeating
            the call resumes the sweep and retries failed points. The default is a temporary
            directory, which is deleted with the result.
        warm_start: Has no effect.
        test: A test set. The reported bounds then come from it, and it affects neither training
            nor `Curve.best`, which uses `validation_loss` and `validation_rate_upper`.
        groups: Group ids of dependent samples, as in `information`. They refer to `test`, or to
            `validation` if there is no test set.
        measure_bytes: Whether to fit each point's default codec, as `fit_codec` does. The table
            then has the mean `bytes` of a sample in a stream, its `message_bytes`, and the loss and
            metrics of the decompressed codes with the prefix `codec_`.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. The points run in parallel on
            it.
        verbose: Whether to show a progress bar.

    Returns:
        A `Curve` of the finished points.

    Example:
        >>> def build(beta):
        ...     encoder, decoder = mine_ib.GaussianEncoder(None, 1), keras.layers.Dense(1)
        ...     model = mine_ib.InformationBottleneck(encoder, decoder, beta, "vib")
        ...     model.compile("adam", "mse")
        ...     return model
        >>> train, held_out = (mine_ib.synthetic.gaussian(200, seed=s)[:2] for s in (0, 1))
        >>> curve = mine_ib.sweep(build, train, held_out, betas=[0.1], epochs=1, verbose=False)
        >>> list(curve.to_frame().beta)
        [0.1]
    """
    if (betas is None) == (target_rates is None):
        raise ValueError("Pass exactly one of `betas` and `target_rates`.")
    name = "target_rates" if betas is None else "betas"
    requested: Any = target_rates if betas is None else betas
    values = sorted({check_number(name, value, above=betas is None) for value in requested})
    seeds = sorted({check_count("seeds", seed, 0) for seed in seeds})
    if not 0 < len(values) * len(seeds) <= MAX_POINTS:
        raise ValueError(
            f"A sweep requires 1 to {MAX_POINTS:,} points. "
            f"Received: {len(values)} {name} and {len(seeds)} seeds"
        )
    train, validation, test = map(_normalize_data, (train, validation, test))
    if executor is None:
        digests, model_config, group_size = _describe_models(build, values, is_on_worker=False)
    else:  # Building a model in the driver would allocate GPU memory.
        future = executors.submit_call(executor, _describe_models, build, values, True)
        digests, model_config, group_size = future.result()
    settings: dict[str, Any] = {
        "betas": None,
        "target_rates": None,
        name: values,
        "seeds": seeds,
        "epochs": check_count("epochs", epochs),
        "batch_size": check_count("batch_size", batch_size, 2),
        "train_data": _describe_data(train, batch_size),
        "validation_data": _describe_data(validation, CHECKSUM_BATCH_SIZE),
        "model": model_config,
    }
    if measure_bytes:
        settings["measure_bytes"] = True
    if test is not None:
        settings["test_data"] = _describe_data(test, CHECKSUM_BATCH_SIZE)
    row_count = settings.get("test_data", settings["validation_data"])["rows"]
    group_ids = dependence.encode_group_ids(groups, row_count)
    settings["groups"] = None if group_ids is None else hashing.compute_digest(group_ids.tolist())
    settings["models_by_point"] = digests if len(set(digests) - {None}) > 1 else None

    temporary = tempfile.TemporaryDirectory(prefix="sweep-") if directory is None else None
    store = SweepStore(Path(temporary.name if temporary else directory))  # type: ignore[arg-type]
    # Points with the same model config are adjacent, so that they share a compiled step.
    keys = [PointKey(seed, index) for seed in seeds for index in range(len(values))]
    keys.sort(key=lambda key: digests.index(digests[key.value_index]))
    trial = Trial(
        sweep_id=uuid.uuid4().hex,
        points={key: values[key.value_index] for key in keys},
        build=build,
        is_target_rate=betas is None,
        epochs=epochs,
        batch_size=batch_size,
        total_steps=len(keys) * epochs * settings["train_data"]["batches"],
        group_size=group_size,
        measures_bytes=measure_bytes,
        is_on_worker=executor is not None,
    )
    data = SweepData(train, validation, test, group_ids)
    with store.lock_directory(settings):
        run_pending_points(store, trial, data, executor, verbose)
    curve = Curve(store.path, temporary)
    _report_failures(curve)
    return curve


def _normalize_data(data: Any) -> Any:
    """Return arrays as a tuple that starts with the inputs, and a dataset unchanged."""
    if not isinstance(data, list | tuple):
        return (data,) if input_checks.is_array_data(data) else data
    return (batching.to_keras_input(data[0]), *data[1:])


def _describe_models(
    build: ModelBuilder, values: list[float], is_on_worker: bool
) -> tuple[list[str | None], Any, int]:
    """Return each config's digest (None if `build` raises), the first one, and the group size."""
    digests: list[str | None] = []
    first_config = None
    for value in values:
        try:
            with model_cache.lock:
                keras.utils.set_random_seed(0)
                model = build(value)
        except Exception:
            if value == values[-1] and first_config is None:
                raise
            digests.append(None)
            continue
        config = hashing.describe_model(model)
        digests.append(hashing.compute_digest(config))
        first_config = first_config or config
    return digests, first_config, group_training.select_group_size(is_on_worker)


def _describe_data(data: Any, batch_size: int) -> dict[str, Any]:
    if isinstance(data, Iterator):
        raise ValueError(
            "A sweep iterates over its data repeatedly. Pass arrays or a dataset, not a generator."
        )
    description = hashing.describe_data(data, batch_size)
    if not isinstance(data, tuple) and description != hashing.describe_data(data, batch_size):
        description["checksum"] = None  # Random augmentation changes the data on each pass.
    return description


def _report_failures(curve: Curve) -> None:
    """Raise `RuntimeError` if all points failed, and warn if some did."""
    errors = curve.to_frame().error
    if errors.notna().all():
        raise RuntimeError(f"Every point of the sweep failed. First error: {errors.iloc[0]}")
    if errors.notna().any():
        warnings.warn(
            f"{errors.notna().sum()} of {len(errors)} points failed; see the table's `error` "
            f"column. First error: {errors.dropna().iloc[0]}",
            RuntimeWarning,
            stacklevel=3,
        )
