"""Argument validation. Each error message names the argument and its value."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np


def check_number(name: str, value: Any, minimum: float = 0.0, *, above: bool = False) -> float:
    """Return `value` as a float, if it is finite and at least (or `above`) the minimum."""
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if not is_number or value < minimum or (above and value == minimum):
        limit = f"above {minimum:g}" if above else f"of at least {minimum:g}"
        raise ValueError(f"`{name}` must be a finite number {limit}. Received: {name}={value!r}")
    return float(value)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, if it is an integer of at least `minimum`."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def check_layer[T](name: str, value: T) -> T:
    if not isinstance(value, keras.layers.Layer):
        raise TypeError(f"`{name}` must be a Keras layer or model. Received: {name}={value!r}")
    return value


def create_by_name[T](name: str, value: Any, choices: Mapping[str, Callable[[], T]]) -> T:
    """Call the factory `choices[value]`. `name` is the argument name for the error message."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")
    return choices[value]()
