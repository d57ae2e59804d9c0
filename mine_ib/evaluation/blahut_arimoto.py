"""Solvers for the information bottleneck of a discrete joint distribution.

`table` is the matrix p(x, y). An encoder is a matrix q(z|x) with one row per value of X.
"""

import functools
from collections.abc import Callable

import numpy as np

EPSILON = 1e-100
"""Added to probabilities before a logarithm or a division."""

TOLERANCE = 1e-7
"""The convergence threshold for the change of p(z, y), and for improvements of the objective."""

MAX_ITERATIONS = 400
"""The limit on SQUAREM iterations, since convergence is arbitrarily slow at a phase transition."""

MAX_BATCH_ELEMENTS = 2**20
"""Several values of β are solved in one array of at most this many elements."""

JITTER = 1e-3
"""The relative perturbation of an initial p(z, y), which lets duplicated values of Z separate."""


def compute_information(table: np.ndarray, encoder: np.ndarray) -> tuple[float, float]:
    """I(X;Z) and I(Z;Y)."""
    return _compute_mi(table.sum(axis=1)[:, None] * encoder), _compute_mi(encoder.T @ table)


def _compute_mi(joint: np.ndarray) -> float:
    product = np.outer(joint.sum(axis=1), joint.sum(axis=0))
    return max(float(np.sum(joint * np.log((joint + EPSILON) / (product + EPSILON)))), 0.0)


def solve_encoders(
    table: np.ndarray, betas: np.ndarray, deterministic: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """The encoder that minimises β·I(X;Z) - I(Z;Y) for each of `betas`.

    Each β starts from the identity encoder. It restarts from another β's solution, or from the
    constant encoder, whenever that has a lower objective.
    """
    solve: Callable[[np.ndarray, list[np.ndarray], np.ndarray], list[np.ndarray]] = (
        _solve_deterministic if deterministic else functools.partial(_solve_stochastic, rng=rng)
    )
    encoders = solve(table, [np.eye(len(table))] * len(betas), betas)
    for _ in betas:
        candidates = [*encoders, np.ones((len(table), 1))]
        rate, relevance = np.transpose([compute_information(table, c) for c in candidates])
        objectives = betas[:, None] * rate - relevance
        suboptimal = np.flatnonzero(objectives.min(axis=1) < np.diag(objectives) - TOLERANCE)
        if not suboptimal.size:
            break
        initial = [candidates[objectives[index].argmin()] for index in suboptimal]
        for index, encoder in zip(
            suboptimal, solve(table, initial, betas[suboptimal]), strict=True
        ):
            encoders[index] = encoder
    return encoders


def _solve_stochastic(
    table: np.ndarray, initial: list[np.ndarray], betas: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    cardinality = max(encoder.shape[1] for encoder in initial)
    batch_size = max(MAX_BATCH_ELEMENTS // (cardinality * max(table.shape)), 1)
    encoders: list[np.ndarray] = []
    for start in range(0, len(initial), batch_size):
        batch = slice(start, start + batch_size)
        shape = (cardinality, table.shape[1])
        joints = np.stack([np.resize(encoder.T @ table, shape) for encoder in initial[batch]])
        joints *= rng.uniform(1 - JITTER, 1 + JITTER, joints.shape)
        encoders += _run_squarem(table, joints / joints.sum((1, 2), keepdims=True), betas[batch])
    return encoders


def _run_squarem(table: np.ndarray, joints: np.ndarray, betas: np.ndarray) -> list[np.ndarray]:
    """Iterate p(z, y) for each β, accelerated by SQUAREM (Varadhan and Roland 2008)."""
    p_x = table.sum(axis=1)
    p_y_given_x = (table / p_x[:, None]).T

    def apply_update(joints: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, ...]:
        """The next joints, their encoders as (β, z, x), and a non-increasing objective."""
        log_p_z = np.log(joints.sum(axis=2, keepdims=True) + EPSILON)
        logits = ((np.log(joints + EPSILON**2) - log_p_z) / beta + log_p_z) @ p_y_given_x
        max_logits = logits.max(axis=1, keepdims=True)
        encoders = np.exp(np.maximum(logits - max_logits, -100))  # Subnormal numbers are slow.
        totals = encoders.sum(axis=1, keepdims=True)
        encoders /= totals
        return encoders @ table, encoders, -(max_logits + np.log(totals))[:, 0] @ p_x

    solutions: dict[int, np.ndarray] = {}
    active = np.arange(len(betas))
    beta = betas[:, None, None]
    max_step = np.full_like(beta, 2.0)
    for iteration in range(1, MAX_ITERATIONS + 1):
        first = apply_update(joints, beta)[0]
        second, encoders, objective = apply_update(first, beta)
        residual = first - joints
        curvature = second - 2 * first + joints
        norms = (np.square(a).sum((1, 2), keepdims=True) + EPSILON for a in (residual, curvature))
        step = np.clip(np.sqrt(np.divide(*norms)), 1, max_step)
        # The floor keeps the extrapolated probabilities positive.
        proposal = np.maximum(joints + 2 * step * residual + step**2 * curvature, 0.1 * second)
        proposal, _, new_objective = apply_update(
            proposal / proposal.sum((1, 2), keepdims=True), beta
        )
        is_accepted = (new_objective <= objective)[:, None, None]
        joints = np.where(is_accepted, proposal, second)
        max_step = np.where(is_accepted, 4 * step, step / 2 + 1)
        is_done = (np.abs(residual).max(axis=(1, 2)) < TOLERANCE) | (iteration == MAX_ITERATIONS)
        if is_done.any():
            for index, encoder in zip(active[is_done], encoders[is_done], strict=True):
                solutions[index] = _merge_equivalent_values(encoder.T, table)
            active, joints, beta, max_step = (a[~is_done] for a in (active, joints, beta, max_step))
            if not active.size:
                break
    return [solutions[index] for index in range(len(betas))]


def _merge_equivalent_values(encoder: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Drop the unused values of Z, and merge those whose p(y|z) agree to five decimals."""
    encoder = encoder[:, encoder.max(axis=0) > 1e-12]
    joint = encoder.T @ table
    p_y_given_z = np.round(joint / joint.sum(axis=1, keepdims=True), 5)
    index = np.unique(p_y_given_z, axis=0, return_inverse=True)[1].ravel()
    return encoder @ np.eye(index.max() + 1)[index]


def _solve_deterministic(
    table: np.ndarray, initial: list[np.ndarray], betas: np.ndarray
) -> list[np.ndarray]:
    return [_cluster_values(table, *pair) for pair in zip(initial, betas, strict=True)]


def _cluster_values(table: np.ndarray, initial: np.ndarray, beta: float) -> np.ndarray:
    """Greedily reassign values of X and merge clusters while H(Y|Z) + β·H(Z) decreases."""
    from scipy.special import entr

    def compute_objective(joints: np.ndarray) -> np.ndarray:
        return entr(joints).sum(axis=-1) - (1 - beta) * entr(joints.sum(axis=-1))

    labels = initial.argmax(axis=1)
    has_changed = True
    while has_changed:
        has_changed = False
        labels = np.unique(labels, return_inverse=True)[1]
        joints = np.zeros((labels.max() + 2, table.shape[1]))  # The last row is an empty cluster.
        np.add.at(joints, labels, table)
        # A candidate is one value of X, as an index array, or a whole cluster, as its label.
        for candidate in [*np.arange(len(table))[:, None], *range(len(joints) - 1)]:
            members = candidate if np.ndim(candidate) else np.flatnonzero(labels == candidate)
            if not members.size:
                continue
            label = labels[members[0]]
            mass = table[members].sum(axis=0)
            joints[label] = np.maximum(joints[label] - mass, 0)
            increases = compute_objective(joints + mass) - compute_objective(joints)
            if increases.min() < increases[label] - 1e-12:
                label = increases.argmin()
                has_changed = True
            labels[members] = label
            joints[label] += mass
    labels = np.unique(labels, return_inverse=True)[1]
    return np.eye(labels.max() + 1)[labels]
