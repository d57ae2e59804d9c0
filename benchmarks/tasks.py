"""Tasks with known mutual information, including ties, zeros, counts and categories."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special, stats

from mine_ib import synthetic
from mine_ib.synthetic import Sample

Task = Callable[[int, int], Sample]


def compute_table_information(joint: np.ndarray) -> float:
    joint = joint / joint.sum()
    return float(special.rel_entr(joint, np.outer(joint.sum(axis=1), joint.sum(axis=0))).sum())


def make_table_task(joint: np.ndarray, as_text: bool = False) -> Task:
    def draw_sample(rows: int, seed: int) -> Sample:
        cells = np.random.default_rng(seed).choice(joint.size, rows, p=joint.ravel() / joint.sum())
        x, y = np.unravel_index(cells, joint.shape)
        names = np.char.add("level ", x.astype(str)) if as_text else x
        return Sample(names, y, compute_table_information(joint))

    return draw_sample


def make_quantized_task(correlation: float, x_map: Callable, y_map: Callable) -> Task:
    """A Gaussian pair after non-injective maps. The exact MI is integrated on a fine grid."""

    def draw_sample(rows: int, seed: int) -> Sample:
        grid = np.linspace(-6, 6, 2400)
        joint = stats.norm.pdf(grid)[:, None] * stats.norm.pdf(
            grid, correlation * grid[:, None], math.sqrt(1 - correlation**2)
        )
        for quantize in (x_map, y_map):
            starts = np.flatnonzero(np.r_[True, np.diff(quantize(grid)) != 0])
            joint = np.add.reduceat(joint, starts).T
        x, y, _ = synthetic.gaussian(rows, correlation, seed=seed)
        return Sample(x_map(x), y_map(y), compute_table_information(joint))

    return draw_sample


def make_mixture_task(
    probabilities: np.ndarray, means: np.ndarray, as_text: bool = True, noise_width: int = 0
) -> Task:
    """x is a level, and y is N(means[x], 1) followed by `noise_width` noise features."""

    def draw_sample(rows: int, seed: int) -> Sample:
        rng = np.random.default_rng(seed)
        x = rng.choice(len(probabilities), rows, p=probabilities / probabilities.sum())
        y = np.column_stack([means[x] + rng.standard_normal(rows), rng.random((rows, noise_width))])
        grid = np.linspace(means.min() - 7, means.max() + 7, 3000)
        nats = compute_table_information(
            probabilities[:, None] * stats.norm.pdf(grid, means[:, None])
        )
        return Sample(np.char.add("level ", x.astype(str)) if as_text else x, y, nats)

    return draw_sample


def sample_zero_inflated(rows: int, seed: int) -> Sample:
    """x and y are both zero in 70% of the rows, and a lognormal pair in the other rows."""
    x, y, nats = synthetic.gaussian(rows, 0.7, seed=seed)
    is_nonzero = np.random.default_rng([seed, 1]).random((rows, 1)) < 0.3
    return Sample(
        is_nonzero * np.exp(x), is_nonzero * np.exp(y), stats.entropy([3, 7]) + 0.3 * nats
    )


def sample_uniform_noise(rows: int, seed: int) -> Sample:
    x, noise = np.random.default_rng(seed).random((2, rows))
    return Sample(x, x + 0.2 * noise - 0.1, 0.1 - math.log(0.2))


def make_student_task(pairs: int, dof: float) -> Task:
    """Uncorrelated multivariate Student columns, which are dependent through their scale."""

    def compute_entropy(width: int) -> float:
        return stats.multivariate_t(np.zeros(width), df=dof).entropy()

    def draw_sample(rows: int, seed: int) -> Sample:
        rng = np.random.default_rng(seed)
        x, y = rng.standard_normal((2, rows, pairs)) / np.sqrt(rng.chisquare(dof, (rows, 1)))
        return Sample(x, y, float(2 * compute_entropy(pairs) - compute_entropy(2 * pairs)))

    return draw_sample


def make_gaussian_task(
    *shape: float, transform: Callable[[Sample], Sample] = lambda sample: sample
) -> Task:
    return lambda rows, seed: transform(synthetic.gaussian(rows, *shape, seed=seed))


def make_synthetic_task(sampler: Callable[..., Sample], **options: float) -> Task:
    return lambda rows, seed: sampler(rows, seed=seed, **options)


def clip_values(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0.5)


def keep_values(values: np.ndarray) -> np.ndarray:
    return values


_RNG = np.random.default_rng(0)
_ZIPF = 1 / np.arange(1, 31)
_RATES = np.arange(1, 7)[:, None]

TASKS: dict[str, Task] = {
    "two coins": make_table_task(np.array([[4, 1], [1, 4]])),
    "a rare event": make_table_task(np.array([[0.95, 0.02], [0.01, 0.02]])),
    "unrelated categories": make_table_task(np.outer(_ZIPF[:12], _ZIPF[:8]), as_text=True),
    "random table": make_table_task(
        _RNG.dirichlet(np.full(100, 0.5)).reshape(10, 10), as_text=True
    ),
    "30 noisy labels": make_table_task(_ZIPF[:, None] * (np.eye(30) + 0.02), as_text=True),
    "counts by level": make_table_task(stats.poisson.pmf(np.arange(60), 3 * _RATES)),
    "Poisson counts": make_synthetic_task(synthetic.counts),
    "ratings": make_quantized_task(0.7, *[lambda v: np.clip(np.round(v), -2, 2)] * 2),
    "one decimal": make_quantized_task(0.9, *[lambda v: np.round(v, 1)] * 2),
    "70% zeros on both sides": make_quantized_task(0.8, clip_values, clip_values),
    "70% zeros on one side": make_quantized_task(0.6, clip_values, keep_values),
    "a sign": make_quantized_task(0.9, np.sign, keep_values),
    "wet days": sample_zero_inflated,
    "classes in noise": make_mixture_task(np.ones(4), np.arange(4.0), noise_width=4),
    "30 shifted levels": make_mixture_task(_ZIPF, _RNG.standard_normal(30)),
    "spiky amounts": make_mixture_task(
        np.r_[80, np.ones(40)], np.r_[0, [2, -2] * 20], as_text=False
    ),
    "unrelated columns": make_gaussian_task(0.0, 5),
    "Gaussian": make_gaussian_task(0.6),
    "8 Gaussian pairs": make_gaussian_task(0.5, 8),
    "2 pairs among 15": make_gaussian_task(0.8, 2, 13),
    "30 weak pairs": make_gaussian_task(0.25, 30),
    "cubed and rotated": make_gaussian_task(
        0.7, 3, transform=lambda s: synthetic.rotated(synthetic.cubed(s))
    ),
    "bent": make_gaussian_task(0.8, 2, 2, transform=synthetic.bent),
    "bent among 10": make_gaussian_task(0.8, 2, 8, transform=lambda s: synthetic.bent(s, 0.8)),
    "on a manifold": make_gaussian_task(0.8, 2, transform=synthetic.embedded),
    "uniform noise": sample_uniform_noise,
    "oscillating": make_synthetic_task(synthetic.oscillating),
    "wrapped": make_synthetic_task(synthetic.wrapped),
    "interaction": make_synthetic_task(synthetic.interaction, idle=3),
    "changing variance": make_synthetic_task(synthetic.changing_variance, idle=2),
    "shared scale": make_student_task(4, 4.0),
}
