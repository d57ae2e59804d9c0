"""A table loaded for training: its features, target, groups and sensitive attributes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from mine_ib.data import dependence, splitters, table_reader
from mine_ib.data.columns import CATEGORY, NUMBER, Column
from mine_ib.data.labels import MAX_INTEGER_CLASSES, encode_labels, lookup_class_indices
from mine_ib.data.schema import Schema, find_table_groups

HOLDOUT_FRACTION = 0.2

MIN_ROWS = 50
"""With fewer rows, the holdout has fewer than `dependence.MIN_GROUPS` samples."""


class TrainingTable(NamedTuple):
    """The usable rows of a file.

    Attributes:
        frame: The input columns, as `TableReader` returns them.
        y: Class indices, or regression targets.
        classes: The label of each class index. None for a regression.
        schema: The types of the input columns.
        groups: The user's `groups` argument: ids, False or None.
        sensitive_features: The sensitive attribute columns, or None.
        roles: The column names for each of "target", "groups" and "hide".
        notes: Messages for the user about dropped and dependent rows.
    """

    frame: pd.DataFrame
    y: np.ndarray
    classes: list[Any] | None
    schema: Schema
    groups: Any
    sensitive_features: pd.DataFrame | None
    roles: dict[str, list[str]]
    notes: tuple[str, ...]

    def select_rows(self, mask: np.ndarray) -> TrainingTable:
        return self._replace(
            frame=self.frame[mask],
            y=self.y[mask],
            groups=self.groups[mask] if isinstance(self.groups, np.ndarray) else self.groups,
            sensitive_features=None
            if self.sensitive_features is None
            else self.sensitive_features[mask],
        )

    @property
    def labels(self) -> np.ndarray:
        """The targets with their original labels instead of class indices."""
        return self.y if self.classes is None else np.array(self.classes)[self.y]

    def split_holdout(
        self, fraction: float = HOLDOUT_FRACTION
    ) -> tuple[TrainingTable, TrainingTable]:
        """Return the training rows, and a holdout of about `fraction` of the rows."""
        sample_groups = find_table_groups(self.schema, self.frame, self.y, self.groups)
        is_holdout = select_holdout_rows(sample_groups, self.y, self.classes, self.groups, fraction)
        training = self.select_rows(~is_holdout)._replace(notes=self.notes + sample_groups.notes)
        return training, self.select_rows(is_holdout)


def select_holdout_rows(
    sample_groups: dependence.SampleGroups,
    y: np.ndarray,
    classes: Any,
    groups: Any,
    fraction: float = HOLDOUT_FRACTION,
) -> np.ndarray:
    """Return a deterministic holdout mask that is stratified by `y` and keeps groups intact.

    Args:
        sample_groups: The groups of dependent rows.
        y: Class indices, or regression targets.
        classes: The class labels, or None for a regression.
        groups: The user's `groups` argument. Unless it is None, too few held-out groups raise.
        fraction: The fraction of the rows to hold out.
    """
    strata = y if classes else splitters.bin_target(y)
    mask = splitters.select_holdout(sample_groups.ids, strata, fraction, np.random.default_rng(0))
    group_count = len(np.unique(sample_groups.ids[mask]))
    if groups is not None and group_count < dependence.MIN_GROUPS:
        raise ValueError(
            f"The bounds need {dependence.MIN_GROUPS} held-out groups, and the holdout contains "
            f"{group_count} of {sample_groups.count}. Use smaller groups."
        )
    return mask


def check_row_count(row_count: int) -> None:
    if row_count < MIN_ROWS:
        raise ValueError(f"Training needs at least {MIN_ROWS} rows. Received: {row_count}")


def read_training_table(
    path: Path,
    target: str | None,
    features: Sequence[str] = (),
    task: str | None = None,
    groups: str | Literal[False] | None = None,
    hide: Sequence[str] = (),
    drop_missing: bool = False,
    reference: TrainingTable | None = None,
    **reader_options: Any,
) -> TrainingTable:
    """Read a table file, infer its schema, and encode its target.

    Args:
        path: The file.
        target: The name of the target column.
        features: Patterns of the input columns. By default, all except `target` and `groups`.
        task: "classification" or "regression". By default it is inferred from the target.
        groups: The name of a column of group ids, or False to declare the rows independent.
        hide: Patterns of the sensitive attribute columns.
        drop_missing: Whether to drop the rows that have a missing input.
        reference: For a test file, the training table whose schema and classes it must match.
        **reader_options: Passed to `TableReader`.
    """
    if target is None:
        path.stat()  # A missing file is the more useful error.
        raise ValueError(f"Name the column of {path} to predict, with --target.")
    patterns = {"target": [target], "groups": [groups] if groups else [], "hide": list(hide)}
    features = (
        [column.name for column in reference.schema.feature_columns] if reference else features
    )
    required = [target, *patterns["groups"], *hide, *features]
    reader = table_reader.TableReader(path, required, **reader_options)
    roles = {role: reader.match_columns(role_patterns) for role, role_patterns in patterns.items()}
    reserved = roles["target"] + roles["groups"]
    inputs = [
        name
        for name in reader.match_columns(features or ["*"])
        if reference or name not in reserved
    ]
    if len(roles["target"]) > 1 or not inputs:
        raise ValueError(
            f"Training needs one target and at least one input column. Received: {roles['target']}"
        )
    if reference:
        named = zip(inputs, reference.schema.feature_columns, strict=False)
        reader.float_names = {name for name, column in named if column.kind == NUMBER}
    reader.float_names -= {*reserved, *roles["hide"]}
    table = reader.read_columns(list(dict.fromkeys([*inputs, *reserved, *roles["hide"]])))
    frame = table[inputs].set_axis(features if reference else inputs, axis=1)
    kinds = {name: kind for name, kind in reader.kinds.items() if name in inputs}
    schema = reference.schema if reference else Schema.infer(frame, kinds)
    frame.attrs["column_formats"] = schema.detect_formats([frame])

    targets = table[roles["target"][0]]
    column = _infer_target(targets, reader, task)
    y = column.parse_values(targets, reader.decimal)
    is_unlabelled = _is_missing(column, y)
    is_kept = ~is_unlabelled
    if drop_missing or reference:  # A test file that cannot be parsed must fail before training.
        is_incomplete = np.any([_is_missing(*pair) for pair in schema.parse_columns(frame)], axis=0)
        is_kept &= ~(is_incomplete & drop_missing)
    dropped = {"no target": is_unlabelled, "missing values": ~is_unlabelled & ~is_kept}
    notes = tuple(reader.notes + column.list_caveats()) + tuple(
        f"{mask.sum():,} rows of {path} with {cause} were left out."
        for cause, mask in dropped.items()
        if mask.any()
    )
    table = table[is_kept]
    y = y[is_kept]
    if reference:
        classes = reference.classes
        y = lookup_class_indices(targets[is_kept], classes) if classes else y
    else:
        check_row_count(len(y))
        labels = np.array(column.levels)[y.astype(int)] if column.kind == CATEGORY else y
        y, classes = encode_labels(labels, task)
        if classes and column.kind == NUMBER and all(label.is_integer() for label in classes):
            classes = list(map(int, classes))

    group_ids = _parse_group_ids(table[roles["groups"][0]]) if groups else groups
    dtypes = {name: "category" for name in roles["hide"] if reader.kinds.get(name) == CATEGORY}
    sensitive = table[roles["hide"]].astype(dtypes) if hide else None
    return TrainingTable(frame[is_kept], y, classes, schema, group_ids, sensitive, roles, notes)


def _infer_target(values: pd.Series, reader: table_reader.TableReader, task: str | None) -> Column:
    """Infer the target as numbers or classes. A word beside a few numbers is another class."""
    kind = reader.kinds.get(str(values.name)) or (NUMBER if task == "regression" else None)
    column = Column.infer(values, reader.decimal, kind)
    is_discrete = task == "classification" or values.nunique() <= MAX_INTEGER_CLASSES
    if kind is None and (values.dtype.kind == "b" or (column.placeholders and is_discrete)):
        return Column.infer(values, kind=CATEGORY)
    if column.kind not in (NUMBER, CATEGORY):
        raise ValueError(
            f"The target must hold classes or numbers, and {column.name!r} holds {column.kind}s."
        )
    return column


def _parse_group_ids(values: pd.Series) -> np.ndarray | None:
    column = Column.infer(values, kind=CATEGORY)
    ids = column.parse_values(values)
    return dependence.encode_group_ids(np.where(_is_missing(column, ids), np.nan, ids), len(ids))


def _is_missing(column: Column, values: np.ndarray) -> np.ndarray:
    if column.kind == CATEGORY:
        return values == (column.levels.index("") if "" in column.levels else -1)
    return np.isnan(values).reshape(len(values), -1).any(axis=1)
