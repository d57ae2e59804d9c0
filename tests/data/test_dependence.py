import itertools

import numpy as np
import pytest
from scipy.signal import lfilter

from mine_ib.data.dependence import find_sample_groups

RNG = np.random.default_rng


def find_groups(*variables, **options):
    return find_sample_groups([np.reshape(v, (len(v), -1)) for v in variables], **options)


def sample_noisy_labels(rng):
    x = rng.integers(0, 500, 5000)
    return x, np.where(rng.random(5000) < 0.9, x, rng.integers(0, 500, 5000))


def sort_by_first_column(*variables):
    return [v[np.argsort(variables[0][:, 0], kind="stable")] for v in variables]


INDEPENDENT_SAMPLERS = {
    "heavy tails": lambda rng: rng.standard_cauchy((2, 3000, 3)),
    "half zeros": lambda rng: np.maximum(rng.standard_normal((2, 3000, 2)), 0),
    "rows of zeros": lambda rng: [rng.random((2000, 5)) * (rng.random((2000, 1)) < 0.4)],
    "cents": lambda rng: rng.standard_normal((2, 3000)).round(2),
    "eight bits": lambda rng: [rng.integers(0, 2, (5000, 8))],
    "flags at ±0.5": lambda rng: [rng.integers(0, 2, (500, 3)) - 0.5],
    "one of 200": lambda rng: [np.eye(200)[rng.integers(0, 200, 5000)]],
    "a few embeddings": lambda rng: [rng.random((20, 30))[rng.integers(0, 20, 2000)]],
    "500 noisy labels": sample_noisy_labels,
    "a label with low noise": lambda rng: [x := rng.integers(0, 100, 5000), rng.normal(x, 0.01)],
    "a truth table": lambda rng: [rng.permutation(list(itertools.product([0, 1], repeat=6)) * 5)],
    "one random walk": lambda rng: [rng.standard_normal(999).cumsum(), rng.random(999)],
    "sorted": lambda rng: sort_by_first_column(
        x := rng.standard_normal((3000, 3)), rng.normal(x, 0.5)
    ),
    "sorted by a hidden class": lambda rng: rng.normal(rng.normal(size=(2, 6, 9)).repeat(500, 1)),
}


@pytest.mark.parametrize("name", INDEPENDENT_SAMPLERS)
def test_tied_and_sorted_rows_stay_independent(name):
    result = find_groups(*INDEPENDENT_SAMPLERS[name](RNG(0)))
    assert (result.count, result.notes) == (len(result.ids), ())


@pytest.mark.parametrize(
    ("sample", "jitter"),
    [
        (lambda rng: rng.integers(0, 10**6, (500, 6)), 0),
        (lambda rng: rng.integers(0, 256, (500, 100)).astype(np.uint8), 0),
        (lambda rng: np.maximum(rng.standard_normal((500, 12)), 0), 0),
        (lambda rng: rng.standard_normal((500, 8)), 1e-6),
        (lambda rng: rng.standard_normal((500, 300)), 0.05),
    ],
)
def test_duplicates_are_grouped_in_any_count_and_order(sample, jitter):
    rng = RNG(0)
    source = rng.integers(0, 500, 2000)
    x = sample(rng)[source]
    result = find_groups(x + jitter * rng.standard_normal(x.shape) if jitter else x)
    assert result.count == len(set(source)) == len(set(zip(source, result.ids, strict=True)))
    assert "copies" in result.notes[0]
    assert find_groups(x, groups=False).count == 2000


def test_replicated_low_cardinality_table_is_detected():
    assert (
        find_groups(
            RNG(0).integers(0, 12, (300, 2)).repeat(7, axis=0)[RNG(1).permutation(2100)]
        ).count
        == 300
    )


@pytest.mark.parametrize("coefficient", [0.5, 0.9, 1])
def test_time_blocks_exceed_the_autocorrelation_time_and_contain_duplicates(coefficient):
    x = lfilter([1], [1, -coefficient], RNG(0).standard_normal((4000, 2)), axis=0)
    result = find_groups(np.tile(x, (2, 1)))
    np.testing.assert_array_equal(result.ids[:4000], result.ids[4000:])
    assert result.is_time_ordered
    assert set(np.diff(result.ids[:4000])) == {0, 1}
    assert coefficient == 1 or 1e-40 < coefficient ** (4000 / result.count) < 0.01
    assert find_groups(x, groups=np.arange(4000) % 50).count == 50
