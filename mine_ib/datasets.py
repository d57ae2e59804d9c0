"""Loading of data sets as training and held-out arrays."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mine_ib.data import array_readers, dependence, input_checks, training_table
from mine_ib.data.array_readers import Pair
from mine_ib.data.columns import CATEGORY
from mine_ib.data.labels import encode_labels
from mine_ib.data.schema import impute_median

# The kinds of source, worded for error messages.
_DIGITS = "the built-in digits"
_IDX = "a directory of IDX files"
_ARRAYS = "arrays (with --target, an .npz is a table)"
TABLE = "a table"
_TFDS = "a data set from tensorflow-datasets"


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training and evaluation arrays.

    Attributes:
        train: `(x, y)`.
        held_out: `(x, y)`: the test split of the source, or else a stratified 20% holdout.
        classes: The label of each class index. None for a regression.
        features: For a table, the name of each column of x.
        held_out_groups: The group ids of the held-out rows, if `groups` was passed to `load`.
        notes: Messages about dropped rows and columns, and about dependent rows.
        validation: `(x, y)`, if the source has both a validation split and a test split.
    """

    train: Pair
    held_out: Pair
    classes: list[Any] | None
    features: list[str] | None = None
    held_out_groups: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    validation: Pair | None = None


def load(
    source: str | Path = "digits",
    *,
    target: str | None = None,
    features: Sequence[str] = (),
    task: str | None = None,
    data_dir: str | None = None,
    drop_missing: bool = False,
    groups: str | Literal[False] | None = None,
    **table_options: Any,
) -> Dataset:
    """Load "digits", a directory of IDX files, an .npz, a table, or a tensorflow-datasets name.

    Args:
        source: The name or the path.
        target: For a table, the column to predict.
        features: For a table, the input columns. By default, all other columns.
        task: "classification" or "regression". By default it is inferred from the labels.
        data_dir: The data directory of tensorflow-datasets.
        drop_missing: For a table, whether to drop the rows with missing values. By default a
            missing number is imputed with its column's median, and gets an indicator column.
        groups: For a table, a column of group ids. The split never divides a group. By default
            duplicates and time blocks are detected. False declares every row independent.
        **table_options: `decimal`, `date_order`, `encoding`, `sheet`, `categorical`, `numeric`,
            and `names` for a file with no header.

    Returns:
        A `Dataset`, with `train` and `held_out` as `(x, y)`.

    Example:
        >>> x, y = mine_ib.datasets.load("digits").train
        >>> x.shape[1:], len(set(y))
        ((64,), 10)
    """
    table_options.update(target=target, features=features, drop_missing=drop_missing, groups=groups)
    kind = validate_source(source, table_options, data_dir)
    path = Path(source)
    if kind == TABLE:
        return _encode_table(training_table.read_training_table(path, task=task, **table_options))
    if kind == _DIGITS:
        from sklearn.datasets import load_digits

        splits = {"train": load_digits(return_X_y=True)}
    elif kind == _IDX:
        splits = array_readers.read_idx_splits(path)
    elif kind == _ARRAYS:
        splits = array_readers.read_npz_splits(path)
    else:
        splits, has_classes = array_readers.read_tfds_splits(str(source), data_dir)
        task = task or ("classification" if has_classes else None)
    return _build_dataset(splits, task, groups)


def validate_source(source: str | Path, table_options: dict[str, Any], data_dir: str | None) -> str:
    """Return the kind of `source`, and raise `ValueError` for options that do not apply to it."""
    kind = _detect_kind(source, has_target=table_options["target"] is not None)
    for required_kind, options in ((TABLE, table_options), (_TFDS, {"data_dir": data_dir})):
        names = [name for name, value in options.items() if value]
        if names and kind != required_kind:
            raise ValueError(
                f"--{names[0].replace('_', '-')} is for {required_kind}, but the data, "
                f"{str(source)!r}, are {kind}. Omit it, or name other data as the first argument."
            )
    return kind


def _detect_kind(source: str | Path, has_target: bool) -> str:
    """Classify `source`. A nonexistent path is a table, so that opening it reports the error."""
    path = Path(source)
    if source == "digits":
        return _DIGITS
    if path.is_dir():
        return _IDX
    if path.suffix.lower() == ".npz" and not has_target:
        return _ARRAYS
    # A tensorflow-datasets name starts with a letter, and is "name[/config][:version]".
    is_path = path.is_absolute() or not str(source)[:1].isalpha() or path.suffix[1:].isalpha()
    has_local_parent = len(path.parts) > 1 and path.parent.is_dir()
    return TABLE if is_path or has_local_parent or path.exists() else _TFDS


def _encode_table(table: training_table.TrainingTable) -> Dataset:
    """Split a table, and encode it as raw numbers followed by one-hot and missing-value columns.

    `TabularPreprocessor` does not apply here: its output requires the network's feature expansion.
    """
    numbers: dict[str, np.ndarray] = {}
    indicators: dict[str, np.ndarray] = {}
    for column, values in table.schema.parse_columns(table.frame):
        if column.kind == CATEGORY:
            for index, level in sorted(enumerate(column.levels), key=lambda pair: pair[1]):
                indicators[f"{column.name}={level}"] = values == index
            continue
        for index, component in enumerate(values.reshape(len(values), -1).T):
            name = column.name if values.ndim == 1 else f"{column.name}[{index}]"
            numbers[name] = impute_median(component)
            if np.isnan(component).any():
                indicators[f"{name}="] = np.isnan(component)
    columns = numbers | indicators
    names = list(columns)
    x = np.column_stack(list(columns.values()))
    input_checks.check_scales(x, lambda index: f"Column {names[index]!r}")
    train, test = table.split_holdout()
    is_holdout = table.frame.index.isin(test.frame.index)
    notes = [
        f"Column {n!r} is an identifier, and was dropped." for n in table.schema.identifier_names
    ]
    return Dataset(
        (x[~is_holdout].astype(np.float32), train.y),
        (x[is_holdout].astype(np.float32), test.y),
        table.classes,
        names,
        dependence.encode_group_ids(test.groups, len(test.y)),
        (*train.notes, *notes),
    )


def _build_dataset(splits: dict[str, Pair], task: str | None, groups: Any) -> Dataset:
    """Validate the splits and encode their labels. A single split is divided into two."""
    for x, y in splits.values():
        if x.dtype.kind not in "biuf" or not x.ndim or not y.ndim or y.size != len(x):
            raise ValueError(
                "The data need numeric inputs and one label a row. "
                f"Received: x of {x.dtype} {x.shape}, y of shape {y.shape}"
            )
        input_checks.check_finite(x=x, y=y)
    inputs, targets = zip(*splits.values(), strict=True)
    if len({x.shape[1:] for x in inputs}) > 1:
        raise ValueError(f"The splits differ in shape: {[x.shape for x in inputs]}")
    training_table.check_row_count(len(inputs[0]))
    x = np.concatenate(inputs)
    input_checks.check_scales(x, lambda index: f"Column {index} of x")
    x = (x if x.dtype == np.uint8 else x.astype(np.float32)).reshape(len(x), *x.shape[1:] or (1,))
    if (x == x[0]).all():
        raise ValueError("Every row has the same input, so there is nothing to encode.")
    y, classes = encode_labels(np.concatenate([y.reshape(-1) for y in targets]), task)
    split_ids = np.repeat(np.arange(len(splits)), [len(x) for x in inputs])
    notes: tuple[str, ...] = ()
    if len(splits) == 1:
        sample_groups = dependence.find_sample_groups([x.reshape(len(x), -1)], groups, labels=y)
        split_ids = training_table.select_holdout_rows(sample_groups, y, classes, groups)
        notes = sample_groups.notes
    masks = (split_ids == index for index in range(max(len(splits), 2)))
    train, *validation, test = ((x[mask], y[mask]) for mask in masks)
    group_ids = dependence.encode_group_ids(groups, len(test[1]))
    return Dataset(train, test, classes, None, group_ids, notes, *validation)
