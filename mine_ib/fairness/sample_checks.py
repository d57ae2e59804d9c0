"""Checks that certification samples are independent of each other and of the training samples."""

import math
from typing import Any

import keras
import numpy as np

from mine_ib.data import batching, dependence, duplicates
from mine_ib.fairness.groups import SensitiveGroups
from mine_ib.utils.tensors import Nest

FALSE_ALARM_RATE = 1e-6
"""The significance level of checks that raise. Valid data should practically never fail them."""

TOLERATED_FRACTION = 0.01
"""An excess of this fraction of the samples moves a total variation by about as much."""

MAX_DESIGN_EFFECT = 5.0
"""Independent samples give 1 ± 0.4 with 40 blocks, and k copies of each sample give about k."""

MIN_BLOCKS = 16
"""With fewer blocks, a smooth dependence on the column would count as a design effect."""

MAX_TIE_BLOCK = 256
"""A value with more samples than this is a common one, and does not indicate an individual."""


def is_excessive(
    count: int, total: int, expected_rate: float, tolerance: float = TOLERATED_FRACTION
) -> bool:
    """Whether `count` of `total` exceeds `expected_rate` by more than chance and `tolerance`."""
    from scipy.stats import binom

    return count > binom.isf(FALSE_ALARM_RATE, total, expected_rate) + tolerance * total


def find_clusters(x: Any, groups: SensitiveGroups, group_ids: Any) -> dependence.SampleGroups:
    """The clusters of dependent samples. Raises if some are evident but cannot be identified.

    Args:
        x: The inputs, as arrays or a batched dataset.
        groups: The sensitive attribute of the same samples.
        group_ids: The user's `groups` argument. Any value but None skips the check.
    """
    summary = batching.StreamSummary()
    for inputs, _ in batching.iterate_batches(x, None, 4000):
        summary.add_batch(inputs)
    relations, fingerprints = summary.find_groups(group_ids)
    groups.check_row_count(len(relations.ids))
    if group_ids is None:
        check_independent(np.concatenate(summary.sketches), fingerprints, groups, relations.ids)
    return relations


def check_independent(
    matrix: np.ndarray, fingerprints: np.ndarray, groups: SensitiveGroups, clusters: np.ndarray
) -> None:
    """Raise if one sample from each of the `clusters` still shows repeated individuals.

    Rounded inputs hide such repeats among ordinary ties. Two signs remain: the counts of equal
    samples have a common factor, or samples with adjacent values share their group.
    """
    index = duplicates.get_first_indices(clusters)
    group_indices = groups.indices[index]
    counts = np.bincount(
        duplicates.factorize_rows(np.column_stack([fingerprints[index], group_indices]))
    )
    log_chance = (1 - len(counts)) * math.log(np.gcd.reduce(counts))
    is_member = group_indices == np.bincount(group_indices).argmax()
    effects = [
        _estimate_design_effect(column, is_member)
        for column in matrix[index].T
        if len(np.unique(column)) >= MIN_BLOCKS
    ]
    is_clustered = bool(effects) and np.mean(np.greater(effects, MAX_DESIGN_EFFECT)) >= 0.5
    if is_clustered or log_chance < math.log(FALSE_ALARM_RATE):
        raise ValueError(
            "The rows look like repeated records of fewer individuals, which would invalidate the "
            "certificate. Pass `groups` (--groups) with one id for each individual, or "
            "`groups=False` (--unrelated-rows) if the rows are independent."
        )


def _estimate_design_effect(column: np.ndarray, is_member: np.ndarray) -> float:
    """The variance of a group's rate between adjacent blocks of `column`, over the binomial one.

    The median ignores the few differences that a real dependence on the column makes large.
    """
    from scipy.stats import chi2

    order = np.lexsort((np.random.default_rng(0).random(len(column)), column))
    ranks = np.arange(len(column))
    # Equal values stay in one block, so that an individual's rows do, up to MAX_TIE_BLOCK rows.
    ranks -= (ranks - np.searchsorted(column[order], column[order])) % MAX_TIE_BLOCK
    block_size = np.clip(len(column) // 40, 1, 64)
    _, blocks, sizes = np.unique(ranks // block_size, return_inverse=True, return_counts=True)
    if len(sizes) < MIN_BLOCKS or is_member.all():
        return 1.0
    rates = np.bincount(blocks, is_member[order]) / sizes
    variances = is_member.var() * (1 / sizes[1:] + 1 / sizes[:-1])
    return np.median(np.diff(rates) ** 2 / variances) / chi2.median(1)


def compute_fingerprints(x: Nest) -> np.ndarray:
    """A hash of each sample that does not depend on the numeric dtype."""
    cast = keras.tree.map_structure(lambda a: a.astype("f4") if a.dtype.kind in "biuf" else a, x)
    return batching.hash_rows(cast)


def check_disjoint(certification: np.ndarray, training: np.ndarray, name: str) -> None:
    """Raise if more certification samples occur in `training` than its duplicates explain.

    Args:
        certification: The fingerprints of the certification samples.
        training: The fingerprints of samples that train or tune the model.
        name: Names the latter in the error.
    """
    counts = np.unique(training, return_counts=True)[1]
    duplicate_rate = counts[counts > 1].sum() / len(training)
    shared_count = int(np.isin(certification, training).sum())
    is_equal = np.array_equal(np.sort(certification), np.sort(training))
    if is_equal or is_excessive(shared_count, len(certification), duplicate_rate):
        raise ValueError(
            f"{shared_count:,} of the {len(certification):,} certification rows are among the "
            f"{name} rows. `certify_on` must hold rows that neither train nor tune the model."
        )
