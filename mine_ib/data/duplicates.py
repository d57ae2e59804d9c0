"""Detection of duplicate and near-duplicate rows.

Rows that are equal by chance are independent samples, and a split may separate them. Rows that
were copied from one another are a single observation, and a split that separates them leaks.
"""

import math

import numpy as np

MAX_FACTORIZED_COLUMNS = 32
"""Above this width, hashing each row is faster than factorizing column by column."""

MIN_DISTINCT_ROWS = 30
"""With fewer distinct rows, their counts can have a common divisor by chance."""

GRID_TOLERANCE = 0.01
"""Rounding error, in grid steps, up to which values count as lying on a regular grid."""

MIN_UNIQUE_FRACTION = 0.9
"""A single continuous column needs this fraction of unique values, or ties resemble clusters."""

PROBE_COUNT = 256
"""Number of random rows whose neighbour distances are tested for near-duplicates."""

NEIGHBOUR_COUNT = 64
"""Number of neighbours examined for each probe, which limits the detectable cluster size."""

LINKED_NEIGHBOUR_COUNT = 8
"""Edges per row in the near-duplicate graph. A few suffice to connect a cluster."""

SEPARATION_RATIO = 4.0
"""Near-duplicates are this many times closer to each other than to any other row."""

EXCESS_RATIO, EXCESS_Z_SCORE = 1.5, 5.0
"""Separated probes must exceed this multiple of their null count, plus these standard errors."""

MAX_RADIUS_RATIO = 10.0
"""Limit on the search radius, as a multiple of the typical distance within a cluster."""

MAX_CLUSTERS_PER_LEVEL = 1.5
"""A discrete column can explain the clusters only if they are about as many as its levels."""


def factorize_rows(matrix: np.ndarray) -> np.ndarray:
    """Return an id for each row, equal for equal rows and numbered by first occurrence."""
    import pandas as pd

    if matrix.shape[1] > MAX_FACTORIZED_COLUMNS:  # Adding 0 normalizes -0.0 to 0.0.
        return pd.factorize(np.array([hash((row + 0).tobytes()) for row in matrix]))[0]
    ids = np.zeros(len(matrix), np.int64)
    for column in matrix.T:
        codes, values = pd.factorize(column)
        ids, unique_ids = pd.factorize(ids * len(values) + codes)
        if len(unique_ids) == len(ids):
            break
    return ids


def get_first_indices(ids: np.ndarray) -> np.ndarray:
    return np.unique(ids, return_index=True)[1]


def label_components(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the connected component of each node of the undirected graph with these edges."""
    from scipy.sparse import coo_array, csgraph

    node_count = max(sources.max(), targets.max()) + 1
    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def group_duplicates(matrix: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
    """Return an id for each row that only its duplicates and near-duplicates have too.

    Args:
        matrix: The rows, or a sketch of them.
        row_ids: The result of `factorize_rows` for the complete rows.
    """
    import pandas as pd

    distinct = np.asfortranarray(matrix[get_first_indices(row_ids)])
    counts = np.bincount(row_ids)
    occurrences = np.zeros_like(row_ids)
    if counts.max() > 1:
        is_duplicate = _is_improbable_tie(distinct, counts) & ~_is_common_value(counts)
        occurrences = pd.Series(row_ids).groupby(row_ids).cumcount().to_numpy()
        occurrences = occurrences // _find_replication_factor(distinct, counts)
        occurrences[is_duplicate[row_ids]] = 0
    keys = np.column_stack([row_ids, occurrences])
    clusters = _cluster_near_duplicates(distinct)
    if clusters is not None:
        row_clusters = clusters[row_ids]
        is_cluster = (np.bincount(clusters) > 1) & ~_is_common_value(np.bincount(row_clusters))
        is_member = is_cluster[row_clusters]
        keys[is_member] = -1 - row_clusters[is_member, None]  # Negative keys are unused so far.
    return factorize_rows(keys)


def _is_common_value(counts: np.ndarray) -> np.ndarray:
    """Mask the sets whose size exceeds the number of sets of at least half that size.

    Duplication produces many small sets, so a set that large is a frequent value instead.
    """
    return counts > len(counts) - np.searchsorted(np.sort(counts), counts / 2)


def _is_improbable_tie(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mask the rows for which independent columns give under one expected tie in all row pairs."""
    log_probability = np.zeros(len(distinct))
    for column in distinct.T:
        values, inverse, frequencies = np.unique(column, return_inverse=True, return_counts=True)
        # A singleton value gets the Good-Turing estimate, and at least the mass of one grid point.
        good_turing = 2 * np.sum(frequencies == 2) / max(np.sum(frequencies == 1), 1)
        expected = np.where(frequencies > 1, frequencies - 1, min(good_turing, 1))
        probability = np.maximum(expected / len(distinct), 1 / _count_grid_points(values))
        log_probability += np.log(probability)[inverse]
    return log_probability + math.log(len(distinct) * int(counts.sum())) < 0


def _count_grid_points(values: np.ndarray) -> float:
    """Return the size of the regular grid that contains the sorted `values`, or 1e30 if none."""
    if len(values) == 1:
        return 1.0
    steps = np.diff(values.astype(float))
    steps /= steps.min()
    return steps.sum() + 1 if np.abs(steps - np.round(steps)).max() < GRID_TOLERANCE else 1e30


def _find_replication_factor(distinct: np.ndarray, counts: np.ndarray) -> int:
    """Return how often the whole table was repeated. Counts of random samples are coprime."""
    factor = int(np.gcd.reduce(counts))
    if factor == 1 or len(counts) < MIN_DISTINCT_ROWS:
        return 1
    # A factorial design also has equal counts, and is recognized by its balanced levels.
    levels = (np.unique(column, return_counts=True) for column in distinct.T)
    is_balanced = [
        np.ptp(sizes) == 0 and _count_grid_points(values) < 2 * len(sizes)
        for values, sizes in levels
    ]
    return 1 if np.mean(is_balanced) >= 0.5 else factor


def _cluster_near_duplicates(distinct: np.ndarray) -> np.ndarray | None:
    """Return a cluster id for each row, or None if a smooth density explains their distances."""
    from scipy.spatial import KDTree

    level_counts = np.array([len(np.unique(column)) for column in distinct.T])
    is_continuous = level_counts > math.sqrt(len(distinct))
    if is_continuous.sum() < 2:
        is_continuous &= level_counts > MIN_UNIQUE_FRACTION * len(distinct)
    point_ids = factorize_rows(distinct[:, is_continuous])
    if point_ids.max() <= NEIGHBOUR_COUNT:
        return None
    points = distinct[get_first_indices(point_ids)][:, is_continuous].astype(float)
    points /= np.abs(points).max(axis=0)
    # Centring only prevents cancellation, so the median of a subsample suffices.
    points = (points - np.median(points[:: len(points) // 999 + 1], axis=0)) / points.std(axis=0)
    radius = _estimate_duplicate_radius(points)
    if radius is None:
        return None
    _, neighbours = KDTree(points).query(
        points, LINKED_NEIGHBOUR_COUNT, distance_upper_bound=radius
    )
    is_edge = neighbours < len(points)
    clusters = label_components(np.nonzero(is_edge)[0], neighbours[is_edge])[point_ids]
    # Clusters that determine a discrete column are its levels, measured with low noise.
    is_member = np.bincount(clusters)[clusters] > 1
    cluster_count = len(np.unique(clusters[is_member]))
    could_explain = cluster_count < MAX_CLUSTERS_PER_LEVEL * level_counts
    for column in distinct.T[could_explain & (level_counts < len(distinct) / 2)]:
        if factorize_rows(np.column_stack([column, clusters])[is_member]).max() < cluster_count:
            return None
    return clusters


def _compute_neighbour_distances(points: np.ndarray) -> np.ndarray:
    """Return sorted distances from random probes, of shape (probes, NEIGHBOUR_COUNT)."""
    from sklearn.neighbors import NearestNeighbors

    probes = points[np.random.default_rng(0).permutation(len(points))[:PROBE_COUNT]]
    search = NearestNeighbors(n_neighbors=NEIGHBOUR_COUNT + 1, algorithm="brute").fit(points)
    neighbours = points[search.kneighbors(probes, return_distance=False)]
    # The search expands the square, which cancels for near-duplicates, so subtract directly.
    return np.sort(np.linalg.norm(neighbours - probes[:, None], axis=2), axis=1)[:, 1:]


def _estimate_duplicate_radius(points: np.ndarray) -> float | None:
    """Return the distance within which rows are near-duplicates, or None if there are none.

    Under a smooth density in d dimensions, neighbour k + 1 is `SEPARATION_RATIO` times as far as
    neighbour k with probability `SEPARATION_RATIO ** (-k * d)`. That is the null hypothesis.
    """
    distances = np.maximum(_compute_neighbour_distances(points), 1e-300)
    log_ratios = np.diff(np.log(distances), axis=1)
    spacings = np.sort(log_ratios * np.arange(1, NEIGHBOUR_COUNT), axis=1)[:, :-1]
    dimensions = np.clip(1 / (spacings.mean(axis=1) + 1e-9), 1, points.shape[1])
    expected = np.sum(1 / np.expm1(dimensions * math.log(SEPARATION_RATIO)))
    is_jump = log_ratios > math.log(SEPARATION_RATIO)
    probes = np.flatnonzero(is_jump.any(axis=1))
    if len(probes) < EXCESS_RATIO * expected + EXCESS_Z_SCORE * math.sqrt(expected + 1):
        return None
    # Use the last jump, because random jumps also occur inside a cluster.
    last_jump = NEIGHBOUR_COUNT - 2 - np.argmax(is_jump[probes, ::-1], axis=1)
    inner = float(np.median(distances[probes, last_jump]))
    outer = float(np.median(distances[probes, last_jump + 1]))
    return min(math.sqrt(inner * outer), MAX_RADIUS_RATIO * inner)
