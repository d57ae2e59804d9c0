"""The default device, and compilation of pure functions on any backend."""

import importlib
from collections.abc import Callable
from typing import Any

import keras


def has_accelerator() -> bool:
    """Whether XLA can compile for a GPU or TPU, and Keras runs on it by default."""
    is_cpu = keras.distribution.list_devices()[0].lower().startswith("cpu")
    return keras.backend.backend() != "torch" and not is_cpu


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with XLA, once for each shape of its inputs. PyTorch runs it eagerly."""
    backend = keras.backend.backend()
    if backend == "torch":
        return function
    if backend == "jax":
        return importlib.import_module("jax").jit(function)
    return importlib.import_module(backend).function(function, jit_compile=True, autograph=False)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed allocation on TensorFlow or JAX."""
    return type(error).__name__ == "ResourceExhaustedError" or "RESOURCE_EXHAUSTED" in str(error)
