"""Models that keep their compiled training step between fits."""

import threading
from collections.abc import Callable, Hashable

MAX_MODELS = 8
"""The least recently used model is dropped beyond this count, which bounds the cache's memory."""

lock = threading.RLock()
"""Hold this while using a cached model, since its weights and Keras's global seed are shared."""

_models: dict[Hashable, object] = {}


def get_or_build[T](key: Hashable, build: Callable[[], T]) -> T:
    """The cached value for `key`, or the result of `build`, which is then cached."""
    with lock:
        model = _models.pop(key) if key in _models else build()
        _models[key] = model
        if len(_models) > MAX_MODELS:
            del _models[next(iter(_models))]
        return model  # type: ignore[return-value]


def discard(key: Hashable) -> None:
    with lock:
        _models.pop(key, None)
