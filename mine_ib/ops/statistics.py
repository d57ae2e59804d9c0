"""Means of dependent samples, with cluster-robust standard errors."""

import math
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    value: float
    stderr: float


def compute_grouped_mean(values: np.ndarray, groups: np.ndarray) -> Estimate:
    """The mean, with a standard error that treats each group as one observation."""
    mean = float(values.mean())
    residual_sums = np.bincount(groups, values - mean)[np.bincount(groups) > 0]
    correction = len(residual_sums) / max(len(residual_sums) - 1, 1)
    stderr = math.sqrt(correction * float(residual_sums @ residual_sums)) / len(values)
    return Estimate(mean, stderr)


def compute_interval(lower: Estimate, upper: Estimate) -> tuple[float, float]:
    """Widen the bounds on a non-negative quantity by two standard errors each."""
    return max(lower.value - 2 * lower.stderr, 0.0), max(upper.value + 2 * upper.stderr, 0.0)
