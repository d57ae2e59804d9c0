"""Bounds on the rate of an encoder whose Gaussian posterior depends on noise ε inside the network.

For such an encoder the Gaussian bounds apply to I(X, ε; Z) = I(X;Z) + I(ε;Z|X). Further draws of ε
for the same samples give lower and upper bounds on the second term, which are subtracted.
"""

import math
from collections.abc import Iterable

import numpy as np

from mine_ib.evaluation.gaussian_rate import SampleRates
from mine_ib.ops.gaussian import compute_numpy_log_density

DRAW_COUNT = 24
"""The draws of ε per sample. The bounds are tight while I(ε;Z|X) is well below its logarithm."""

MARGINAL_WEIGHT = 0.01
"""The weight of the marginal density in the estimate of q(z|x). It keeps the upper bound finite
for a code that is far from all other draws for its sample."""


def subtract_inner_rate(
    rates: SampleRates, posteriors: Iterable[tuple[np.ndarray, np.ndarray]]
) -> SampleRates:
    """Convert bounds on I(X, ε; Z) to bounds on I(X;Z).

    `posteriors` holds the means and standard deviations of the same samples for other draws of ε.
    """
    source, *others = (
        compute_numpy_log_density((rates.z - mean) / stddev, stddev)
        for mean, stddev in (rates.posterior, *posteriors)
    )
    log_ratio = np.logaddexp.reduce(others) - source
    # A mixture that includes the source draw gives a lower bound on I(ε;Z|X).
    inner_lower = math.log(len(others) + 1) - np.logaddexp(log_ratio, 0.0)
    # Any density that is independent of the source draw gives an upper bound.
    inner_upper = -np.logaddexp(
        log_ratio + math.log((1 - MARGINAL_WEIGHT) / len(others)),
        math.log(MARGINAL_WEIGHT) - rates.upper,
    )
    return rates._replace(lower=rates.lower - inner_upper, upper=rates.upper - inner_lower)
