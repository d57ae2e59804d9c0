"""A certificate of how little a sampled code reveals about a sensitive attribute."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from mine_ib.data import batching, input_checks
from mine_ib.evaluation.information import compute_posteriors
from mine_ib.fairness.groups import GroupSchema, SensitiveGroups, encode_groups
from mine_ib.fairness.sample_checks import find_clusters
from mine_ib.fairness.total_variation import compute_sampling_margins, estimate_total_variations
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.utils.checks import check_count

SIGNIFICANCE = 0.05
"""The probability with which the certificate of `fit` may fail."""

TOTAL_DRAWS = 8000
"""The Monte Carlo codes for all strata together, which gives an error of about 0.003."""

MIN_STRATUM_DRAWS = 1000

MAX_TRAINING_SAMPLES = 50_000
"""The gap on more training samples than this is bounded from a random subset."""


@dataclasses.dataclass(frozen=True)
class Leakage:
    """What one sampled code a person reveals about their group.

    Attributes:
        gap_upper: With this `confidence`, an upper bound on the total variation between the codes
            of any two groups. It bounds the parity gap of every classifier on the codes.
        gap: The largest such distance on these rows, which tends to be a little too high.
        pair: The two groups with the highest bound.
        mi_lower: A lower bound on I(Z;S) in nats, which holds in expectation.
        mi_upper: An upper bound in the same sense.
        confidence: The chance that `gap_upper` holds for all pairs at once.
        given_label: Whether groups were compared within each label, as in equalised odds.
        rows: How many rows were read.
        notes: Which rows were found to be dependent.
        ranges: The ordered ranges that form the groups of a continuous attribute.
        erasure_probability: The probability that a released code is replaced by a constant, to
            meet `max_gap`. The bounds include its effect.

    Example:
        >>> x = np.random.default_rng(0).standard_normal((500, 3))
        >>> encoder = mine_ib.GaussianEncoder(None, 2)
        >>> found = mine_ib.leakage(encoder, x, sensitive_features=x[:, 0] > 0)
        >>> found.gap < found.gap_upper, found.rows
        (True, 500)
    """

    gap_upper: float
    gap: float
    pair: tuple[str, str]
    mi_lower: float
    mi_upper: float
    confidence: float
    given_label: bool
    rows: int
    notes: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()
    erasure_probability: float = 0.0

    @property
    def attacker_upper(self) -> float:
        """The most balanced accuracy that any attacker can reach between two groups."""
        return (1 + self.gap_upper) / 2

    def apply_erasure(self, probability: float) -> Leakage:
        """The bounds if each code is replaced by a constant with this probability.

        Erasure is independent of the input, so it scales total variation and MI by exactly 1 - p.
        """
        names = ("gap_upper", "gap", "mi_lower", "mi_upper")
        scaled: dict[str, Any] = {name: (1 - probability) * getattr(self, name) for name in names}
        return dataclasses.replace(self, erasure_probability=probability, **scaled)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        gap, attacker = np.ceil(1000 * np.array([self.gap_upper, self.attacker_upper])) / 1000
        condition = " with the same label" if self.given_label else ""
        measure = "I(Z;S|Y)" if self.given_label else "I(Z;S)"
        lines = [
            f"With {100 * self.confidence:g}% confidence, from {self.rows:,} held-out rows:",
            f"  no classifier on these codes has a parity gap above {gap:.3f} between two "
            f"groups{condition},",
            f"  and no attacker tells two groups{condition} apart at a balanced accuracy above "
            f"{attacker:.1%}.",
            f"The measured gap is {self.gap:.3f}, and the bound is highest for {self.pair[0]!r} "
            f"and {self.pair[1]!r}.",
            f"{measure} lies between {self.mi_lower:.4f} and {self.mi_upper:.4f} nats, in "
            f"expectation.",
            "This covers one sampled code a person, and nothing that is released beside it.",
        ]
        if self.erasure_probability:
            lines.append(
                f"To meet max_gap, a random {self.erasure_probability:.1%} of the codes are "
                "replaced by the mean code."
            )
        if self.ranges:
            lines.append(
                f"The groups are these ranges: {'; '.join(self.ranges)}. Differences within one "
                "range are not covered."
            )
        return "\n".join([*lines, *self.notes])


def leakage(
    encoder: StochasticEncoder,
    x: Any,
    *,
    sensitive_features: Any,
    labels: Any = None,
    groups: Any = None,
    confidence: float = 0.95,
    batch_size: int = 1000,
    seed: int = 0,
    known_groups: Sequence[str] = (),
) -> Leakage:
    """Bound what any attacker can learn about an attribute from an encoder's sampled codes.

    Args:
        encoder: Any encoder with a density, such as `model.encoder`.
        x: Rows that neither trained nor tuned it: arrays, or a batched dataset in a fixed order.
        sensitive_features: Each row's group. Several columns are crossed, and a continuous column
            is cut into ranges.
        labels: One class a row, to compare the groups within each class.
        groups: Ids of related rows, as in `InformationBottleneck.information`.
        confidence: The chance that the bound holds for all pairs of groups at once.
        batch_size: How many rows of an array are encoded at once.
        seed: The seed of the draws.
        known_groups: The groups that the rows must cover, and may not go beyond.

    Returns:
        A `Leakage`, which prints what it means.

    Example:
        >>> x, side = np.random.default_rng(0).standard_normal((2, 4000, 1))
        >>> encoder = mine_ib.GaussianEncoder(None, 1)
        >>> mine_ib.leakage(encoder, x, sensitive_features=side > 0).gap_upper < 0.1
        True
    """
    schema = GroupSchema(tuple(known_groups)) if len(known_groups) else None
    sensitive = encode_groups(sensitive_features, labels, schema)
    return compute_certificate(encoder, x, sensitive, groups, confidence, batch_size, seed)


def compute_certificate(
    encoder: StochasticEncoder,
    x: Any,
    sensitive: SensitiveGroups,
    groups: Any = None,
    confidence: float = 1 - SIGNIFICANCE,
    batch_size: int = 1000,
    seed: int = 0,
) -> Leakage:
    """`leakage` for an attribute that is already encoded."""
    check_density(encoder)
    if not 0 < confidence < 1:
        raise ValueError(
            f"`confidence` must lie between 0 and 1. Received: confidence={confidence}"
        )
    x = batching.to_keras_input(x)
    if input_checks.is_array_data(x):
        input_checks.check_finite(x=x)
    rng = np.random.default_rng(check_count("seed", seed, 0))
    generator = keras.random.SeedGenerator(int(rng.integers(2**31)))
    relations = find_clusters(x, sensitive, groups)
    margins = compute_sampling_margins(sensitive, relations.ids, 1 - confidence)
    posterior = compute_posteriors(encoder, x, generator, check_count("batch_size", batch_size))
    if not input_checks.is_array_data(x) and not encoder.has_inner_noise:
        second_means = compute_posteriors(encoder, x, generator, batch_size)[0]
        if not np.allclose(posterior[0], second_means, atol=1e-3 * np.abs(second_means).max()):
            raise ValueError(
                "The dataset changes its order, so its rows cannot be matched to groups."
            )
    distances = estimate_total_variations(
        posterior, sensitive, relations.ids, _count_draws(sensitive), 1 - confidence, rng
    )
    bounds = distances.values + distances.monte_carlo_errors + margins
    _, first, second = distances.pairs[bounds.argmax()]
    schema = sensitive.schema
    return Leakage(
        gap_upper=min(float(bounds.max()), 1.0),
        gap=float(distances.values.max()),
        pair=(schema.names[first], schema.names[second]),
        mi_lower=distances.mi_lower,
        mi_upper=distances.mi_upper,
        confidence=confidence,
        given_label=schema.class_count is not None,
        rows=len(relations.ids),
        notes=relations.notes,
        ranges=tuple(name for ranges in schema.ranges if ranges for name in ranges.names),
    )


def include_training_gap(
    certificate: Leakage, posterior: tuple[np.ndarray, np.ndarray], sensitive: SensitiveGroups
) -> Leakage:
    """Raise `gap_upper` to cover the training samples, on which an encoder may behave otherwise.

    These samples are a finite population, so only a random subset of them has sampling error.
    """
    rng = np.random.default_rng(0)
    index = rng.permutation(len(sensitive.indices))[: max(MAX_TRAINING_SAMPLES, certificate.rows)]
    subset = sensitive.take(index)
    clusters = np.arange(len(index))
    distances = estimate_total_variations(
        batching.take_rows(posterior, index),
        subset,
        clusters,
        _count_draws(subset),
        SIGNIFICANCE,
        rng,
    )
    bounds = distances.values + distances.monte_carlo_errors
    if len(index) < len(sensitive.indices):
        bounds += compute_sampling_margins(subset, clusters, SIGNIFICANCE)
    if bounds.max() <= certificate.gap_upper:
        return certificate
    note = f"The bound is set by the training rows, whose gap is {distances.values.max():.3f}."
    gap_upper = min(float(bounds.max()), 1.0)
    return dataclasses.replace(certificate, gap_upper=gap_upper, notes=(*certificate.notes, note))


def _count_draws(sensitive: SensitiveGroups) -> int:
    return max(TOTAL_DRAWS // (sensitive.class_count * sensitive.group_count), MIN_STRATUM_DRAWS)


def check_density(encoder: Any) -> None:
    if not getattr(encoder, "has_density", False):
        raise ValueError(
            "A certificate needs an encoder with a density, such as a GaussianEncoder. "
            f"Received: {type(encoder).__name__}"
        )
    if encoder.per_position:
        raise ValueError(
            "A certificate needs one code for each sample, since the mask and the number of "
            "positions can reveal the attribute. Pool in the backbone. Received: per_position=True"
        )
