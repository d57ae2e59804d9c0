"""The certificate, on channels whose total variation is known."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_linear_channel
from scipy import integrate, stats

import mine_ib
from mine_ib.fairness.groups import encode_groups
from mine_ib.fairness.sample_checks import find_clusters


def sample_groups(count, shifts, fractions, seed, latent_dim=1):
    """Group g's first unit is N(shifts[g], 0.6²), and so its code is N(shifts[g], 1)."""
    rng = np.random.default_rng(seed)
    s = rng.choice(len(fractions), count, p=fractions)
    return 0.6 * rng.standard_normal((count, latent_dim)) + np.outer(
        np.take(shifts, s), np.eye(latent_dim)[0]
    ), s


def compute_exact_gap(shift):
    return 2 * stats.norm.cdf(shift / 2) - 1


def test_the_bounds_lie_close_around_the_exact_gap_and_information():
    x, s = sample_groups(12_000, [0, 0.8], [0.7, 0.3], 0)
    certificate = mine_ib.leakage(
        make_linear_channel(1, 0.8), x, sensitive_features=np.array(["a", "b"])[s]
    )
    margin = np.sqrt(np.log(20) * np.sum(1 / np.bincount(s)) / 2)
    assert certificate.gap == pytest.approx(compute_exact_gap(0.8), abs=0.015)
    assert margin < certificate.gap_upper - certificate.gap < margin + 0.012

    def compute_entropy_term(z):
        density = 0.7 * stats.norm.pdf(z) + 0.3 * stats.norm.pdf(z, 0.8)
        return -density * np.log(density)

    exact = integrate.quad(compute_entropy_term, -9, 9)[0] - stats.norm.entropy()
    assert (certificate.mi_lower, certificate.mi_upper) == pytest.approx((exact, exact), abs=0.008)
    assert f"{certificate.attacker_upper + 5e-4:.1%}" in str(certificate)


@pytest.mark.parametrize(("latent_dim", "copies"), [(1, 1), (16, 1), (2, 10)])
def test_the_certificate_holds_for_the_worst_of_three_unequal_groups(latent_dim, copies):
    encoder = make_linear_channel(latent_dim, 0.8)
    for seed in range(8):
        x, s = sample_groups(600 // copies, [0, 0.2, 1], [0.5, 0.3, 0.2], seed, latent_dim)
        certificate = mine_ib.leakage(
            encoder, x.repeat(copies, 0), sensitive_features=s.repeat(copies)
        )
        assert certificate.gap_upper >= compute_exact_gap(1)
        assert bool(certificate.notes) == (copies > 1)


def test_given_the_label_a_code_of_the_label_alone_leaks_nothing():
    x, y = sample_groups(6000, [0, 3], [0.5, 0.5], 0)
    s = y ^ (np.random.default_rng(1).random(6000) < 0.25)
    marginal, conditional = (
        mine_ib.leakage(make_linear_channel(1, 0.8), x, sensitive_features=s, labels=labels)
        for labels in (None, y)
    )
    assert marginal.gap == pytest.approx(0.5 * compute_exact_gap(3), abs=0.03)
    assert conditional.gap < 0.03
    assert conditional.mi_upper < 0.002 < 0.05 < marginal.mi_lower


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitive_features": None}, "is missing"),
        ({"sensitive_features": [0, np.nan] * 50}, "missing in row 1"),
        ({"sensitive_features": ["a"] * 100}, "nothing to hide"),
        ({"sensitive_features": [0, 1]}, "has 2 rows"),
        ({"sensitive_features": [f"group {i % 70}" for i in range(100)]}, "limit is 64"),
        ({"known_groups": ["0", "2"]}, "'1' was not seen in training"),
        ({"known_groups": ["0", "1", "2"]}, "nobody in the group '2'"),
        ({"encoder": mine_ib.AdditiveNoiseEncoder(output_noise=False)}, "with a density"),
    ],
)
def test_bad_input(options, message):
    x, s = sample_groups(100, [0, 0], [0.5, 0.5], 0)
    with pytest.raises(ValueError, match=message):
        mine_ib.leakage(
            **{"encoder": make_linear_channel(1, 1), "x": x, "sensitive_features": s} | options
        )


@pytest.mark.parametrize(
    ("decimals", "equal_sizes"),
    [(-1, True), (0, True), (1, True), (2, True), (1, False), (2, False)],
)
def test_repeated_individuals_with_a_rounded_input_are_covered_or_refused(decimals, equal_sizes):
    """The margin must be that of 100 individuals, not of their 2,000 rows."""
    failure_count = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x, s = sample_groups(100, [0, 0.5], [0.5, 0.5], seed)
        index = rng.permutation(
            np.repeat(range(100), 20 if equal_sizes else rng.integers(15, 26, 100))
        )
        try:
            certificate = mine_ib.leakage(
                make_linear_channel(1, 0.8),
                (5 * x[index]).round(decimals) / 5,
                sensitive_features=s[index],
            )
        except ValueError as error:
            assert "Pass `groups`" in str(error)  # noqa: PT017
        else:
            failure_count += certificate.gap_upper - certificate.gap < 0.15  # 100 draws give 0.25.
    assert failure_count == 0


@pytest.mark.parametrize("decimals", [0, 1, 2, 6])
def test_independent_rows_with_ties_are_not_taken_for_repeats(decimals):
    for seed in range(30):
        x, s = sample_groups(400 * (1 + seed % 5), [0, seed % 4], [0.6, 0.4], seed)
        assert find_clusters(x.round(decimals), encode_groups(s), None).count > 0.9 * len(x)


def test_group_names_that_differ_as_text_stay_distinct():
    assert encode_groups(["v2", "v2.0", "2", "2.0"]).group_count == 4
    assert encode_groups([1.0, 2.0], schema=encode_groups([2, 1]).schema).indices.tolist() == [0, 1]
    assert encode_groups([["a & b", "c"], ["a", "b & c"]]).indices.tolist() == [1, 0]
    assert len(set(encode_groups([["a & b", "c"], ["a", "b & c"]]).schema.names)) == 2


def test_continuous_attribute_is_certified_over_stated_ranges():
    age = pd.Series(np.random.default_rng(0).permutation(5000) // 100 + 20, name="age")
    x = np.random.default_rng(1).normal(age < 30, 0.6)[:, None]
    certificate = mine_ib.leakage(make_linear_channel(1, 0.8), x, sensitive_features=age)
    names = ("age <= 29", "29 < age <= 39", "39 < age <= 49", "49 < age <= 59", "age > 59")
    assert certificate.ranges == names
    assert "; ".join(names) in str(certificate)
    assert certificate.pair[0] == "age <= 29"
    assert compute_exact_gap(1) < certificate.gap_upper < compute_exact_gap(1) + 0.15
    later = encode_groups([5, 29.5, 200], schema=encode_groups(age).schema)
    assert later.indices.tolist() == [0, 1, 4]
    assert encode_groups(age.astype("category")).group_count == 50
