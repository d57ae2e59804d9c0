"""Digests of models and data, which detect a change when a sweep or a run resumes."""

import functools
import hashlib
import inspect
import json
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from mine_ib.data import batching
from mine_ib.models.bottleneck_model import BottleneckModel
from mine_ib.saving import stored_formats
from mine_ib.utils.keras_internals import flatten_layers

DIGEST_LENGTH = 16
"""The number of hexadecimal digits in a digest. It is part of the stored format."""

_CONFIGURED_TYPES = (
    keras.layers.Layer,
    keras.losses.Loss,
    keras.metrics.Metric,
    keras.optimizers.Optimizer,
    keras.optimizers.schedules.LearningRateSchedule,
    keras.regularizers.Regularizer,
    keras.constraints.Constraint,
)


def describe_model(model: Any) -> dict[str, Any]:
    """Return the model's config, without layer names and without a constant β or target rate."""
    if not isinstance(model, BottleneckModel) or not model.compiled:
        raise TypeError(
            "`build` must return a compiled InformationBottleneck or MultiViewBottleneck. "
            f"Received: {model}"
        )
    config = {**model.get_config(), "target_rate": None, "compile": model.get_compile_config()}
    if not isinstance(config["beta"], dict):
        config["beta"] = None
    return _normalize_config(json.loads(json.dumps(config, default=repr)), {})


def _normalize_config(value: Any, names: dict[str, str]) -> Any:
    """Replace the layer names in a config by indices, which `names` accumulates."""
    if isinstance(value, list):
        return [_normalize_config(item, names) for item in value]
    if not isinstance(value, dict):
        return names.get(value, value) if isinstance(value, str) else value
    registered_name = str(value.get("registered_name"))
    if registered_name.startswith("mine_ib>"):
        value = {
            **value,
            "module": stored_formats.STORED_MODULE_PATHS.get(registered_name, "mine_ib"),
        }
    layer_config = value.get("config")
    for config in (value, layer_config if isinstance(layer_config, dict) else {}):
        if isinstance(config.get("name"), str):
            names.setdefault(config["name"], f"#{len(names)}")
    ignored_keys = ("shared_object_id", "build_config")
    return {
        key: _normalize_config(item, names)
        for key, item in value.items()
        if key not in ignored_keys
    }


def compute_digest(value: Any) -> str:
    """Return the digest of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_variable_digest(variables: list[keras.Variable]) -> str:
    checksum = hashlib.sha256()
    for variable in variables:
        checksum.update(variable.numpy().tobytes())
    return checksum.hexdigest()[:DIGEST_LENGTH]


def compute_step_digest(model: BottleneckModel) -> str:
    """Return a digest that is equal for models whose training steps differ only in variables."""
    roots = [*flatten_layers(model), model.get_compile_arguments()]
    constants = list(_iterate_constants(roots, {}))
    return compute_digest([describe_model(model), model.target_rate is None, constants])


def _iterate_constants(value: Any, visited: dict[int, Any]) -> Iterator[str]:
    """Yield the numbers in closures and in custom objects, which a config can omit."""
    if isinstance(value, int | float | np.number):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif id(value) not in visited:
        visited[id(value)] = value  # The reference keeps the id from being reused.
        for child in _list_children(value):
            yield from _iterate_constants(child, visited)


def _list_children(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        closure = inspect.getclosurevars(value).nonlocals
        return [closure, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, _CONFIGURED_TYPES):
        attributes = list(vars(value).values())
        if type(value).__module__.startswith(("keras.", "mine_ib.")):  # Their configs are complete.
            return [a for a in attributes if isinstance(a, _CONFIGURED_TYPES) or callable(a)]
        return attributes
    return []


def describe_data(data: Any, batch_size: int) -> dict[str, Any]:
    """Return the row count, the batch count, and a checksum that is invariant to the row order."""
    x, labels = (data[0], list(data[1:])) if isinstance(data, tuple) else (data, None)
    row_count = batch_count = checksum = 0
    for batch in batching.iterate_batches(x, labels, batch_size):
        hashes = batching.hash_rows(batch).view(np.uint64)
        # Squaring couples each row's input to its label, so permuted labels change the sum.
        checksum = (checksum + int(np.sum(hashes * hashes))) % 2**64
        row_count += len(hashes)
        batch_count += 1
    if not row_count:
        raise ValueError("The data have no rows.")
    return {"rows": row_count, "batches": batch_count, "checksum": f"{checksum:016x}"}
