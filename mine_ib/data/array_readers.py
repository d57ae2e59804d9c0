"""Readers for IDX directories, .npz files and tensorflow-datasets."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from mine_ib.data import archives

Pair = tuple[np.ndarray, np.ndarray]

_NPZ_SUFFIXES = {
    "train": ("_train", ""),
    "validation": ("_valid", "_val", "_validation"),
    "test": ("_test",),
}
"""For each split, the accepted suffixes of the array names `x` and `y`, in order of precedence."""


def read_idx_splits(directory: Path) -> dict[str, Pair]:
    """Return the "train" and "test" `(images, labels)` of an MNIST-style directory."""
    return {
        split: (_read_idx(directory, "images", prefixes), _read_idx(directory, "labels", prefixes))
        for split, prefixes in {"train": ["train"], "test": ["t10k", "test"]}.items()
    }


def _read_idx(directory: Path, content: str, prefixes: list[str]) -> np.ndarray:
    """Read the IDX file whose name contains `content` and one of `prefixes`."""
    files = sorted(
        file
        for file in directory.glob(f"*{content}*", case_sensitive=False)
        if file.is_file()
        and "idx" in file.name.lower()
        and any(prefix in file.name.lower() for prefix in prefixes)
    )
    if not files:
        raise ValueError(f"{directory} has no IDX file named like {prefixes[0]}-{content}-idx…")
    if len({file.name.removesuffix(".gz") for file in files}) > 1:
        raise ValueError(f"{directory} holds several data sets: {[file.name for file in files]}")
    path = files[0]
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as stream:
            magic = stream.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise ValueError("its magic number is not that of a uint8 IDX file")
            shape = np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist()
            archives.check_byte_count(path, math.prod(shape))
            return np.frombuffer(stream.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (EOFError, gzip.BadGzipFile, zlib.error, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def read_npz_splits(path: Path) -> dict[str, Pair]:
    """Return the "train" split of an .npz file, and "validation" and "test" if present."""
    splits: dict[str, Pair] = {}
    with archives.open_npz(path) as arrays:
        names = {name.lower(): name for name in arrays}
        for split, suffixes in _NPZ_SUFFIXES.items():
            for suffix in suffixes:
                if split not in splits and {f"x{suffix}", f"y{suffix}"} <= set(names):
                    splits[split] = arrays[names[f"x{suffix}"]], arrays[names[f"y{suffix}"]]
    if "train" not in splits:
        raise ValueError(
            f"{path} must hold x and y, or x_train, y_train, x_test and y_test. "
            f"Received: {list(names.values())}"
        )
    return splits


def read_tfds_splits(name: str, data_dir: str | None) -> tuple[dict[str, Pair], bool]:
    """Load a supervised data set from tensorflow-datasets, downloading it if necessary.

    Returns:
        The "train" split with the next labelled split as "test", and whether labels are classes.
    """
    import tensorflow_datasets as tfds  # Deferred: the import takes seconds and loads TensorFlow.

    try:
        builder = tfds.builder(name, data_dir=data_dir)
        archives.check_byte_count(name, int(builder.info.download_size))
        if not builder.is_prepared():
            builder.download_and_prepare()
    except tfds.core.DatasetNotFoundError as error:
        raise ValueError(
            f"{name!r} is not a file, a directory or a tensorflow-datasets name."
        ) from error
    except Exception as error:
        raise ValueError(f"tensorflow-datasets could not prepare {name!r}: {error}") from error
    info = builder.info
    archives.check_byte_count(name, int(info.dataset_size))
    keys: Any = info.supervised_keys or ()
    is_supervised = len(keys) == 2 and isinstance(keys[0], str)
    shape = getattr(info.features[keys[0]], "shape", None) if is_supervised else None
    if not isinstance(shape, tuple) or None in shape or "train" not in info.splits:
        raise ValueError(
            f"{name!r} has no train split with one input of a fixed size and one label. "
            "Train on it from Python."
        )
    has_classes = isinstance(info.features[keys[1]], tfds.features.ClassLabel)
    pairs = []
    for split in (split for split in ("train", "test", "validation") if split in info.splits):
        x, y = tfds.as_numpy(builder.as_dataset(split, batch_size=-1, as_supervised=True))
        if not has_classes or y.min() >= 0:  # An unlabelled test split has the label -1.
            pairs.append((x, y))
    return dict(zip(("train", "test"), pairs, strict=False)), has_classes
