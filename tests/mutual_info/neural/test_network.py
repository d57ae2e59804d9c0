import numpy as np
import pytest
from scipy.special import logsumexp

from mine_ib.mutual_info.cca import GaussianCritic
from mine_ib.mutual_info.neural import network


def build_critic(widths, rank, rng):
    x, y = (rng.standard_normal((24, width)) for width in widths)
    projections = (rng.standard_normal((width, rank)) / width for width in widths)
    gaussian = GaussianCritic(*projections, np.linspace(0.7, 0.2, rank), 0.0, 0.0)
    rows = network.stack_inputs(x, y)
    return (
        network.ResidualCritic(gaussian, rows.shape[2], 0.05, rng),
        rows,
        gaussian.score_pairs(x, y),
    )


@pytest.mark.parametrize(("widths", "rank"), [((1, 2), 0), ((5, 4), 2), ((70, 12), 10)])
def test_gradient_matches_finite_differences(widths, rank):
    rng = np.random.default_rng(rank)
    critic, rows, _ = build_critic(widths, rank, rng)
    critic.weights += rng.normal(0, 0.03, len(critic.weights)).astype("float32")
    w = critic.parameters

    def compute_loss():
        scores = critic.score_pairs(rows.astype(float))
        contrast = logsumexp(scores, axis=0) + logsumexp(scores, axis=1)
        by_input = np.square(np.dstack([w.hidden1[..., :-1], w.skip]), dtype=float).sum(1)
        squares = [
            np.square(parameter, dtype=float).sum()
            for parameter in (w.linear[:, rank:], w.hidden2, w.output)
        ]
        penalty = 0.5 * np.sum((by_input + 1e-3) ** 0.25) + np.dot([5, 0.03, 0.3], squares)
        return np.mean(contrast / 2 - np.diag(scores)) + penalty / 20

    gradient = critic.compute_gradient(rows).copy()
    start = critic.weights.copy()
    for name, parameter in w._asdict().items():
        evaluations = []
        direction = rng.choice([-1e-4, 1e-4], parameter.shape)
        for sign in (1, -1):
            critic.weights[:] = start
            parameter += sign * direction
            evaluations.append((compute_loss(), critic.weights.astype(float)))
        expected = gradient @ (evaluations[0][1] - evaluations[1][1])
        assert evaluations[0][0] - evaluations[1][0] == pytest.approx(
            expected, rel=0.01, abs=1e-8
        ), name


def test_initial_network_approximates_the_gaussian_critic():
    critic, rows, gaussian = build_critic((6, 5), 2, np.random.default_rng(0))
    assert np.corrcoef(critic.score_pairs(rows).ravel(), gaussian.ravel())[0, 1] > 0.98
