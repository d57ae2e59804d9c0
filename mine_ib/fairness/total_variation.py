"""The total variation between the code distributions of groups, and its sampling error."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from mine_ib.evaluation import gaussian_rate
from mine_ib.evaluation.class_mixtures import evaluate_class_mixtures
from mine_ib.fairness.groups import SensitiveGroups

MONTE_CARLO_FRACTION = 0.1
"""The fraction of the significance level for the Monte Carlo error. Sampling takes the rest."""


class TotalVariations(NamedTuple):
    """Each array has one entry for each pair of groups within each class.

    Attributes:
        pairs: The class index and the two group indices.
        values: The Monte Carlo estimate of the total variation between the two mixtures.
        monte_carlo_errors: An upper confidence bound on how far each value is too low.
        mi_lower: A lower bound on I(Z;S), or on I(Z;S|Y), in expectation.
        mi_upper: An upper bound in the same sense.
    """

    pairs: list[tuple[int, int, int]]
    values: np.ndarray
    monte_carlo_errors: np.ndarray
    mi_lower: float
    mi_upper: float


def list_pairs(groups: SensitiveGroups) -> list[tuple[int, int, int]]:
    pairs = list(itertools.combinations(range(groups.group_count), 2))
    return [(label, *pair) for label in range(groups.class_count) for pair in pairs]


def compute_sampling_margins(
    groups: SensitiveGroups, clusters: np.ndarray, significance: float
) -> np.ndarray:
    """How far each pair's true total variation may exceed that of this sample (McDiarmid).

    Total variation is convex, so its sample value is too high in expectation. One cluster of
    dependent samples changes it by at most the cluster's fractions of the two groups.
    """
    from scipy.sparse import coo_array

    counts = groups.count_strata()
    if not counts.all():
        label, group = np.argwhere(counts == 0)[0]
        if not counts[label].any():
            raise ValueError(
                f"The held-out rows have no sample of class {label}, so `given_label` cannot be "
                "certified. Add rows of every class."
            )
        condition = f" for class {label}" if groups.schema.class_count else ""
        raise ValueError(
            f"The held-out rows have nobody in the group {groups.schema.names[group]!r}"
            f"{condition}, so nothing can be certified. Pool it with another group."
        )
    strata = groups.strata
    fractions = coo_array((1 / counts.ravel()[strata], (clusters, strata))).tocsr()
    products = (fractions.T @ fractions).toarray()
    pairs = np.array(list_pairs(groups))
    first, second = pairs[:, 0] * groups.group_count + pairs[:, 1:].T
    squares = products[first, first] + 2 * products[first, second] + products[second, second]
    log_term = math.log(len(pairs) / ((1 - MONTE_CARLO_FRACTION) * significance))
    return np.sqrt(log_term * squares / 2)


def estimate_total_variations(
    posterior: tuple[np.ndarray, np.ndarray],
    groups: SensitiveGroups,
    clusters: np.ndarray,
    draw_count: int,
    significance: float,
    rng: np.random.Generator,
) -> TotalVariations:
    """Sample `draw_count` codes from each group's mixture, and evaluate all mixtures at them."""
    mean, stddev = gaussian_rate.standardize_posterior(*posterior)
    densities = []
    mi_lower = mi_upper = 0.0
    for label in range(groups.class_count):
        index = np.flatnonzero(groups.classes == label)
        density, lower, upper = evaluate_class_mixtures(
            mean[index],
            stddev[index],
            groups.indices[index],
            groups.group_count,
            clusters[index],
            draw_count,
            rng,
        )
        densities.append(density)
        mi_lower += lower.value * len(index) / len(mean)
        mi_upper += upper.value * len(index) / len(mean)
    pairs = list_pairs(groups)
    # Each term is |m_a - m_b| / (m_a + m_b) at a code from one of the two mixtures.
    paired = np.stack(
        [densities[label][[a, b]][..., [a, b]].reshape(-1, 2) for label, a, b in pairs]
    )
    terms = np.abs(np.diff(paired)[..., 0]) / paired.sum(axis=-1)
    # Maurer and Pontil's empirical Bernstein bound.
    log_term = math.log(2 * len(pairs) / (MONTE_CARLO_FRACTION * significance))
    term_count = terms.shape[1]
    errors = np.sqrt(2 * terms.var(axis=1, ddof=1) * log_term / term_count)
    errors += 7 * log_term / (3 * (term_count - 1))
    mi_lower = float(np.clip(mi_lower, 0, mi_upper))
    return TotalVariations(pairs, terms.mean(axis=1), errors, mi_lower, float(mi_upper))
