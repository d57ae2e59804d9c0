"""The exact curves, against closed forms and exhaustive search."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import mine_ib


def make_random_table(seed, rows, columns):
    return np.random.default_rng(seed).dirichlet(np.full(rows * columns, 0.7)).reshape(rows, -1)


def test_binary_symmetric_channel_matches_mrs_gerbers_lemma():
    entropy = stats.bernoulli.entropy
    betas = [0.01, 0.2, 0.5, 0.6, 0.7]
    curve = mine_ib.discrete_curve([[9, 1], [1, 9]], betas)
    for beta, row in zip(betas, curve.itertuples(), strict=True):
        flip_probability = optimize.minimize_scalar(
            lambda p, beta=beta: entropy(0.1 + 0.8 * p) - beta * entropy(p),
            bounds=(0, 0.5),
            options={"xatol": 1e-9},
        ).x
        expected = np.log(2) - entropy([flip_probability, 0.1 + 0.8 * flip_probability])
        assert (row.rate, row.relevance) == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 4))
def test_stochastic_encoders_dominate_deterministic_ones(seed, rows, columns):
    table = make_random_table(seed, rows, columns)
    table = np.vstack([table, np.zeros(columns)])  # A value that never occurs.
    soft, hard = (
        mine_ib.discrete_curve(table, [0.01, 0.05, 0.2, 1], deterministic=d) for d in (False, True)
    )
    assert (
        soft.eval("task_loss + beta * rate") <= hard.eval("task_loss + beta * rate") + 1e-5
    ).all()
    assert (soft.relevance <= soft.rate + 1e-9).all()
    assert (np.diff(soft.rate) <= 1e-5).all()
    np.testing.assert_allclose(hard.rate, hard.code_entropy, atol=1e-9)
    np.testing.assert_allclose(soft.encoder[0].sum(axis=1), np.ones(rows + 1))


@pytest.mark.parametrize("seed", range(3))
def test_deterministic_solution_is_near_the_optimal_partition(seed):
    table = make_random_table(seed, 5, 3)
    betas = np.geomspace(0.01, 0.9, 12)
    joints = np.eye(5)[list(itertools.product(range(5), repeat=5))].transpose(0, 2, 1) @ table
    joint_entropy, code_entropy = (
        stats.entropy(a, axis=1) for a in (joints.reshape(-1, 15), joints.sum(axis=2))
    )
    curve = mine_ib.discrete_curve(table, betas, deterministic=True)
    best = (joint_entropy - (1 - betas[:, None]) * code_entropy).min(axis=1)
    excess = curve.eval("task_loss + beta * rate") - best
    assert -1e-9 < excess.min() <= excess.median() < 1e-9
    assert excess.max() < 0.01


def test_gaussian_curve_matches_a_discretization_under_scaling_and_duplicates():
    grid = np.linspace(-4.5, 4.5, 45)
    table = stats.multivariate_normal(cov=[[1, 0.8], [0.8, 1]]).pdf(
        np.dstack(np.meshgrid(grid, grid))
    )
    mixing = np.array([[1e4, 0], [-3, 0], [0, 1e-3]])
    betas = [0.2, 0.5, 0.7]
    exact = mine_ib.gaussian_curve(mixing @ [[1, 0.8], [0.8, 1]] @ mixing.T, 2, betas)
    columns = ["rate", "relevance"]
    np.testing.assert_allclose(
        exact[columns], mine_ib.discrete_curve(table, betas)[columns], atol=3e-3
    )
    assert list(exact.units) == [1, 1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mine_ib.discrete_curve([[1, -1]]), "none negative"),
        (lambda: mine_ib.discrete_curve(np.ones((3000, 2))), "2,000 rows"),
        (lambda: mine_ib.discrete_curve(np.eye(2), [0]), "above 0"),
        (lambda: mine_ib.gaussian_curve([[1, 2], [2, 1]], 1), "semi-definite"),
        (lambda: mine_ib.gaussian_curve(np.ones((2, 2)), 1), "exact function"),
        (lambda: mine_ib.gaussian_curve(np.eye(2), 2), "must be below 2"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
