"""The training, validation and certification samples of a `fit` with a sensitive attribute."""

import math
from typing import Any, NamedTuple

import numpy as np

from mine_ib.data import batching, dependence, input_checks, splitters
from mine_ib.data.labels import to_class_indices
from mine_ib.fairness.certificate import SIGNIFICANCE
from mine_ib.fairness.groups import GroupSchema, SensitiveGroups, encode_groups
from mine_ib.fairness.sample_checks import check_disjoint, compute_fingerprints, find_clusters
from mine_ib.fairness.total_variation import compute_sampling_margins
from mine_ib.utils.tensors import Nest

LABELS = "labels"
GROUPS = "sensitive_features"

TARGET_MARGIN_RATIO = 0.35
"""Target ratio of the certificate's sampling margin to `max_gap`."""

MAX_MARGIN_RATIO = 0.7
"""Above this ratio, too little of `max_gap` remains for the code, and `fit` raises."""

MIN_CERTIFICATION_FRACTION = 0.2
MAX_CERTIFICATION_FRACTION = 0.4

VALIDATION_FRACTION = 0.2
"""The fraction of the remaining samples on which the controller measures the gap."""


class GroupedData(NamedTuple):
    """Inputs with their sensitive groups and their clusters of dependent samples."""

    x: Nest
    sensitive: SensitiveGroups
    relations: dependence.SampleGroups

    @property
    def row_count(self) -> int:
        return len(self.relations.ids)

    def take(self, mask: np.ndarray) -> GroupedData:
        clusters = np.unique(self.relations.ids[mask], return_inverse=True)[1]
        relations = dependence.SampleGroups(clusters)
        return GroupedData(batching.take_rows(self.x, mask), self.sensitive.take(mask), relations)

    def select_holdout(self, fraction: float) -> np.ndarray:
        """A mask of about `fraction` of each stratum that keeps clusters whole."""
        rng = np.random.default_rng(0)
        return splitters.select_holdout(self.relations.ids, self.sensitive.strata, fraction, rng)

    def compute_margins(self) -> np.ndarray:
        return compute_sampling_margins(self.sensitive, self.relations.ids, SIGNIFICANCE)


class FairnessSplits(NamedTuple):
    """The samples of one `fit`.

    Attributes:
        training: `(x, y)` where y holds labels and groups, or `(dataset, None)`.
        training_groups: The groups of the training samples, in the order of the arrays.
        validation: The samples for the controller. None without `max_gap`.
        certification: The samples for the certificate.
    """

    training: tuple[Any, Nest]
    training_groups: SensitiveGroups
    validation: GroupedData | None
    certification: GroupedData


def pack_labels(labels: Nest, sensitive: SensitiveGroups) -> dict[str, Nest]:
    return {LABELS: labels, GROUPS: sensitive.indices.astype("int32")}


def unpack_labels(y: Nest) -> tuple[Nest, Nest]:
    """The labels, and the group indices if `y` holds them too."""
    is_packed = isinstance(y, dict) and set(y) == {LABELS, GROUPS}
    return (y[LABELS], y[GROUPS]) if is_packed else (y, None)


def compute_certification_fraction(data: GroupedData, max_gap: float | None) -> float:
    """The fraction of `data` that a certificate of `max_gap` needs."""
    if max_gap is None:
        return MIN_CERTIFICATION_FRACTION
    margin = data.compute_margins().max()
    _check_margin(margin / math.sqrt(MAX_CERTIFICATION_FRACTION), data, max_gap, "rows in all")
    fraction = (margin / (TARGET_MARGIN_RATIO * max_gap)) ** 2
    return float(np.clip(fraction, MIN_CERTIFICATION_FRACTION, MAX_CERTIFICATION_FRACTION))


def check_certification_size(data: GroupedData, max_gap: float | None) -> None:
    margin = data.compute_margins().max()
    if max_gap is not None:
        _check_margin(margin, data, max_gap, "held-out rows")


def _check_margin(margin: float, data: GroupedData, max_gap: float, unit: str) -> None:
    attainable_gap = margin / MAX_MARGIN_RATIO
    if attainable_gap > max_gap:
        required = math.ceil(data.row_count * (attainable_gap / max_gap) ** 2)
        raise ValueError(
            f"The rows are too few to certify max_gap={max_gap:g}, which needs about {required:,} "
            f"{unit} at these group proportions. Received: {data.row_count:,}, which allow "
            f"max_gap={math.ceil(1000 * attainable_gap) / 1000:g}."
        )


def unpack_holdout(holdout: Any, name: str, given_label: bool) -> dict[str, Any]:
    """The `certify_on` or `steer_on` argument as a dict of x, y, sensitive_features and groups."""
    keys = {2: ("x", GROUPS), 3: ("x", "y", GROUPS)}.get(len(holdout), ())
    fields = holdout if isinstance(holdout, dict) else dict(zip(keys, holdout, strict=False))
    if not {"x", GROUPS} <= set(fields) <= {"x", "y", GROUPS, "groups"}:
        raise ValueError(f"`{name}` must be (x, sensitive_features) or (x, y, sensitive_features).")
    if given_label and fields.get("y") is None:
        raise ValueError(f"With `given_label`, `{name}` must be (x, y, sensitive_features).")
    return {"y": None, "groups": None, **fields}


def _read_holdout(
    holdout: Any, name: str, schema: GroupSchema, is_independent: bool
) -> GroupedData | None:
    if holdout is None:
        return None
    given_label = schema.class_count is not None
    fields = unpack_holdout(holdout, name, given_label)
    x = batching.to_arrays(batching.to_keras_input(fields["x"]))
    sensitive = encode_groups(fields[GROUPS], fields["y"] if given_label else None, schema)
    group_ids = False if is_independent and fields["groups"] is None else fields["groups"]
    return GroupedData(x, sensitive, find_clusters(x, sensitive, group_ids))


def split_fit_options(
    options: dict[str, Any], max_gap: float | None, given_label: bool, schema: GroupSchema | None
) -> FairnessSplits:
    """Take the fairness arguments out of `options`, and reduce its data to the training samples.

    Args:
        options: The arguments of `fit`, by name.
        max_gap: The model's `max_gap`.
        given_label: The model's `given_label`.
        schema: The groups of an earlier `fit`, if any.
    """
    values = options.pop(GROUPS, None)
    group_ids = options.pop("groups", None)
    is_array_data = input_checks.is_array_data(options["x"])
    if is_array_data:
        x = batching.to_arrays(options["x"])
        labels = batching.to_arrays(options.get("y"))
        sensitive = encode_groups(values, labels if given_label else None, schema)
        sensitive.check_row_count(batching.count_rows(x))
    else:
        labels, sensitive = _read_dataset_groups(options["x"], given_label)
    if given_label and not np.array_equal(sensitive.classes, to_class_indices(labels)):
        raise ValueError("`given_label` needs classes that are numbered from 0, with rows of each.")

    certification, validation = (
        _read_holdout(options.pop(name, None), name, sensitive.schema, group_ids is False)
        for name in ("certify_on", "steer_on")
    )
    if certification is not None:
        fingerprints = _collect_fingerprints(certification.x)
        check_disjoint(fingerprints, _collect_fingerprints(options["x"]), "training")
        if validation is not None:
            check_disjoint(fingerprints, _collect_fingerprints(validation.x), "`steer_on`")

    needs_validation = max_gap is not None and validation is None
    if is_array_data:
        index = np.arange(len(sensitive.indices))
        if certification is None or needs_validation:
            data = GroupedData(x, sensitive, find_clusters(x, sensitive, group_ids))
        if certification is None:
            mask = data.select_holdout(compute_certification_fraction(data, max_gap))
            certification = data.take(mask)
            data = data.take(~mask)
            index = index[~mask]
            if validation is not None:
                fingerprints = _collect_fingerprints(certification.x)
                check_disjoint(fingerprints, _collect_fingerprints(validation.x), "`steer_on`")
        if needs_validation:
            mask = data.select_holdout(VALIDATION_FRACTION)
            validation = data.take(mask)
            index = index[~mask]
        sensitive = sensitive.take(index)
        _select_training_samples(options, index, sensitive)
    elif certification is None:
        raise ValueError("A dataset cannot be split. Pass held-out rows as `certify_on`.")
    elif needs_validation:
        mask = certification.select_holdout(2 * VALIDATION_FRACTION)
        validation = certification.take(mask)
        certification = certification.take(~mask)

    check_certification_size(certification, max_gap)
    if validation is not None:
        check_certification_size(validation, None)
    return FairnessSplits((options["x"], options.get("y")), sensitive, validation, certification)


def _collect_fingerprints(x: Any) -> np.ndarray:
    return np.concatenate(
        [compute_fingerprints(part) for part, _ in batching.iterate_batches(x, None, 4000)]
    )


def _select_training_samples(
    options: dict[str, Any], index: np.ndarray, sensitive: SensitiveGroups
) -> None:
    for name in ("x", "y", "sample_weight"):
        options[name] = batching.take_rows(batching.to_arrays(options.get(name)), index)
    # Keras applies `class_weight` only to a plain y, so it becomes `sample_weight` here.
    if class_weight := options.pop("class_weight", None):
        if options["sample_weight"] is not None:
            raise ValueError("You cannot pass `class_weight` and `sample_weight` at the same time.")
        classes = to_class_indices(options["y"]).tolist()
        options["sample_weight"] = np.array([class_weight.get(label, 1.0) for label in classes])
    options["y"] = pack_labels(options["y"], sensitive)


def _read_dataset_groups(dataset: Any, given_label: bool) -> tuple[Nest, SensitiveGroups]:
    is_iterator = iter(dataset) is dataset
    batches = (
        []
        if is_iterator
        else [unpack_labels(y) for _, y in batching.iterate_batches(dataset, None, 1)]
    )
    if not batches or batches[0][1] is None:
        raise ValueError(
            "To hide an attribute, a dataset must be finite, readable twice, and yield "
            f'(x, {{"{LABELS}": y, "{GROUPS}": s}}), with the groups numbered from 0.'
        )
    labels = np.concatenate([labels for labels, _ in batches]) if given_label else None
    indices = np.concatenate([indices for _, indices in batches])
    if indices.dtype.kind not in "iu" or indices.min() < 0:
        raise ValueError(
            f"A dataset's groups must be integers from 0. Received: {indices.flat[0]!r}"
        )
    schema = GroupSchema(tuple(map(str, range(indices.max() + 1))))
    return labels, encode_groups(indices, labels, schema)
