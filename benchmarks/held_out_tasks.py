"""Tasks with known mutual information on which no constant of the estimator is tuned."""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import special, stats

from benchmarks.tasks import Task
from mine_ib.synthetic import Sample

type Draw = tuple[np.ndarray, np.ndarray, np.ndarray]
"""x, y, and the exact log density ratio of each row."""

REFERENCE_ROWS = 2_000_000
"""The true value is the mean log ratio of this many rows. Its standard error is below 0.001."""


def make_task(draw: Callable[..., Draw], **options: float) -> Task:
    @functools.cache
    def compute_nats() -> float:
        return float(draw(np.random.default_rng(2**31), REFERENCE_ROWS, **options)[2].mean())

    return lambda rows, seed: Sample(
        *draw(np.random.default_rng(seed), rows, **options)[:2], compute_nats()
    )


def draw_clayton(rng: np.random.Generator, rows: int, theta: float, pairs: int) -> Draw:
    """Independent pairs from Clayton's copula, whose dependence is in the lower tail."""
    frailty = rng.gamma(1 / theta, size=(rows, pairs))
    u, v = (1 + rng.exponential(size=(2, rows, pairs)) / frailty) ** (-1 / theta)
    logs = -(1 + theta) * np.log(u * v) - (2 + 1 / theta) * np.log(u**-theta + v**-theta - 1)
    return u, v, np.sum(math.log1p(theta) + logs, axis=1)


def draw_angles(rng: np.random.Generator, rows: int, concentration: float) -> Draw:
    """Two points on a circle, whose angles differ by von Mises noise."""
    angle = rng.uniform(0, 2 * math.pi, rows)
    noise = rng.vonmises(0, concentration, rows)
    x, y = (np.c_[np.cos(a), np.sin(a)] for a in (angle, angle + noise))
    return x, y, concentration * np.cos(noise) - np.log(special.i0(concentration))


def draw_autoregression(rng: np.random.Generator, rows: int, weight: float, window: int) -> Draw:
    """The past and the future window of a Gaussian autoregression, on a lognormal scale."""
    steps = rng.standard_normal((2 * window, rows))
    stddev = math.sqrt(1 - weight**2)
    for index in range(1, 2 * window):
        steps[index] = weight * steps[index - 1] + stddev * steps[index]
    conditional = stats.norm.logpdf(steps[window], weight * steps[window - 1], stddev)
    x, y = np.split(np.exp(steps.T), 2, axis=1)
    return x, y, conditional - stats.norm.logpdf(steps[window])


def draw_logistic(rng: np.random.Generator, rows: int, width: int) -> Draw:
    """Uniform columns, and a label whose log odds are linear in them."""
    x = rng.uniform(-1, 1, (rows, width))
    logit = x @ (3 / np.arange(1, width + 1))
    y = rng.random(rows) < special.expit(logit)
    return x, y, special.log_expit(np.where(y, logit, -logit)) + math.log(2)


def draw_waiting_times(rng: np.random.Generator, rows: int, count: int) -> Draw:
    """A gamma-distributed rate, and `count` exponential waiting times at that rate."""
    rate = rng.gamma(2, size=rows)
    y = rng.exponential(size=(rows, count)) / rate[:, None]
    total = y.sum(axis=1)
    marginal = special.gammaln(2 + count) - (2 + count) * np.log1p(total)
    return rate, y, count * np.log(rate) - rate * total - marginal


def draw_binomial(rng: np.random.Generator, rows: int, trials: int, pairs: int) -> Draw:
    """Uniform probabilities, and their numbers of successes."""
    x = rng.random((rows, pairs))
    y = rng.binomial(trials, x)
    return x, y, np.sum(stats.binom.logpmf(y, trials, x) + math.log(trials + 1), axis=1)


def draw_fractions(rng: np.random.Generator, rows: int, width: int) -> Draw:
    """Two blocks of one uniform Dirichlet vector, which compete for a fixed total."""
    x, y, _ = np.split(rng.dirichlet(np.ones(2 * width + 1), rows), [width, 2 * width], axis=1)
    constant = 2 * special.gammaln(width + 1) - special.gammaln(2 * width + 1)
    return x, y, constant - width * np.log((1 - x.sum(axis=1)) * (1 - y.sum(axis=1)))


def draw_random_sign(rng: np.random.Generator, rows: int, correlation: float, width: int) -> Draw:
    """A Gaussian pair whose correlation has the sign of a second column of x, among noise."""
    x = rng.standard_normal((rows, width))
    mean = correlation * x[:, 0] * np.sign(x[:, 1])
    stddev = math.sqrt(1 - correlation**2)
    y = rng.normal(mean, stddev)
    return x, y, stats.norm.logpdf(y, mean, stddev) - stats.norm.logpdf(y)


TASKS: dict[str, Task] = {
    "Clayton pair": make_task(draw_clayton, theta=2.0, pairs=1),
    "3 Clayton pairs": make_task(draw_clayton, theta=1.0, pairs=3),
    "angles": make_task(draw_angles, concentration=3.0),
    "windows of 4": make_task(draw_autoregression, weight=0.7, window=4),
    "windows of 12": make_task(draw_autoregression, weight=0.9, window=12),
    "logistic in 3": make_task(draw_logistic, width=3),
    "logistic in 15": make_task(draw_logistic, width=15),
    "1 waiting time": make_task(draw_waiting_times, count=1),
    "5 waiting times": make_task(draw_waiting_times, count=5),
    "binomial": make_task(draw_binomial, trials=10, pairs=1),
    "3 binomials": make_task(draw_binomial, trials=2, pairs=3),
    "fractions": make_task(draw_fractions, width=3),
    "random sign": make_task(draw_random_sign, correlation=0.8, width=4),
}
