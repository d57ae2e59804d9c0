"""Command-line options, data loading and cached results for the experiments and benchmarks."""

import argparse
import dataclasses
import hashlib
import importlib.metadata
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np
from matplotlib.figure import Figure

import mine_ib
from mine_ib import datasets
from mine_ib.saving import atomic_io
from mine_ib.sweeps import hashing

ROOT = Path(__file__).parent.parent
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SOURCE_PATTERNS = (
    "mine_ib/**/*.py",
    "mine_ib_cli.py",
    "experiments/*.py",
    "benchmarks/*.py",
    "requirements.txt",
)


def compute_file_digest(root: Path, files: Iterable[Path]) -> str:
    """Return a digest of the files' contents and of their paths relative to `root`."""
    digests = {}
    for file in files:
        with file.open("rb") as handle:
            digest = hashlib.file_digest(handle, "sha256").hexdigest()
        digests[file.relative_to(root).as_posix()] = digest
    return hashing.compute_digest(digests)


def compute_source_digest(root: Path) -> str:
    """Return a digest of the code and the pinned libraries. report.py only reads results."""
    files = {file for pattern in SOURCE_PATTERNS for file in root.glob(pattern)}
    return compute_file_digest(root, files - {root / "experiments/report.py"})


SOURCE_DIGEST = compute_source_digest(ROOT)
"""Computed on import, so that an edit during a run is not attributed to the code already loaded."""


def make_parser(
    description: str | None, data: bool = True, quick: bool = True
) -> argparse.ArgumentParser:
    """Return a parser with `--out`, and optionally with the `data` argument and `--quick`."""
    result = argparse.ArgumentParser(description=description)
    if data:
        result.add_argument(
            "data", nargs="?", help="a directory of IDX files, or a tensorflow-datasets name"
        )
    result.set_defaults(quick=False)
    if quick:
        result.add_argument(
            "--quick", action="store_true", help="run a few steps on bundled data, as a test"
        )
    result.add_argument(
        "--out", type=Path, help="default: docs/results, or runs/quick with --quick"
    )
    return result


def load_dataset(arguments: argparse.Namespace, default: str = "mnist") -> datasets.Dataset:
    """Load the data set, and store the digest of its arrays in `arguments` for `Results`."""
    data = _load_quick_dataset() if arguments.quick else datasets.load(arguments.data or default)
    checksum = hashlib.sha256()
    for array in (*data.train, *data.held_out, *(data.validation or ())):
        checksum.update(f"{array.dtype}{array.shape}".encode())
        checksum.update(np.ascontiguousarray(array).data)
    arguments.dataset_digest = checksum.hexdigest()
    return data


def _load_quick_dataset(sample_count: int = 400) -> datasets.Dataset:
    """Return scikit-learn's digits in the format of MNIST, as 28 × 28 images of type uint8."""

    def upscale_images(x: np.ndarray, y: np.ndarray) -> datasets.Pair:
        images = np.kron(x[:sample_count].reshape(-1, 8, 8), np.full((3, 3), 15))
        return np.pad(images, ((0, 0), (2, 2), (2, 2))).astype(np.uint8), y[:sample_count]

    digits = datasets.load("digits")
    return dataclasses.replace(
        digits, train=upscale_images(*digits.train), held_out=upscale_images(*digits.held_out)
    )


def get_versions() -> dict[str, str]:
    """Return the versions of mine_ib, Keras and the backend, and the name of the device."""
    backend = keras.backend.backend()
    device = keras.distribution.list_devices()[0]
    if backend == "jax" and not device.startswith("cpu"):
        device = importlib.import_module("jax").devices()[0].device_kind
    return {
        "mine_ib": mine_ib.__version__,
        "keras": keras.__version__,
        "backend": f"{backend} {importlib.metadata.version(backend)}",
        "device": device,
    }


def compute_data_digest(arguments: argparse.Namespace, output_directory: Path) -> str:
    """Return a digest of the arrays from `load_dataset`, and of every input path in `arguments`."""
    digests = {"quick": arguments.quick, "dataset": getattr(arguments, "dataset_digest", None)}
    for name, value in vars(arguments).items():
        is_unloaded_data = name == "data" and value and not digests["dataset"]
        if name != "out" and (isinstance(value, Path) or is_unloaded_data):
            path = Path(value).resolve()
            candidates = path.rglob("*", recurse_symlinks=True) if path.is_dir() else [path]
            files = [file for file in candidates if file.is_file()]
            output = output_directory.resolve()
            if path in output.parents:
                files = [file for file in files if output not in file.parents]
            digests[name] = compute_file_digest(path, files)
    return hashing.compute_digest(digests)


def _has_settings(row: dict[str, Any], settings: dict[str, Any]) -> bool:
    if "cache_key" in row:
        return row["cache_key"]["settings"] == settings
    return all(row.get(name) == value for name, value in settings.items())


def select_newest_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the last row of each setting, at the index of its first row.

    A row without a `cache_key` does not say which fields are settings, and so replaces no other.
    """
    newest: list[dict[str, Any]] = []
    for row in rows:
        for index, previous in enumerate(newest if "cache_key" in row else ()):
            if _has_settings(previous, row["cache_key"]["settings"]):
                newest[index] = row
                break
        else:
            newest.append(row)
    return newest


class Results:
    """A JSON file of rows. A setting runs again only if the source or the data have changed.

    Attributes:
        digests: The digests of the source and of the data, which are part of each `cache_key`.
    """

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.directory = arguments.out or ROOT / (
            "runs/quick" if arguments.quick else "docs/results"
        )
        self.directory.mkdir(parents=True, exist_ok=True)
        self.file = self.directory / f"{name}.json"
        source = getattr(arguments, "data", "generated")
        self.data = "digits" if arguments.quick else Path(source or "default").name
        self.digests = {
            "source": SOURCE_DIGEST,
            "data": compute_data_digest(arguments, self.directory),
        }

    def _read_all_rows(self) -> list[dict[str, Any]]:
        return atomic_io.read_json(self.file)["rows"] if self.file.exists() else []

    def read_rows(self) -> list[dict[str, Any]]:
        return select_newest_rows(self._read_all_rows())

    def run_experiment(
        self, experiment: Callable[..., dict[str, Any]], **settings: Any
    ) -> dict[str, Any]:
        """Return the cached row for `settings`, or call `experiment(**settings)` and store it."""
        cache_key = {"settings": json.loads(json.dumps(settings)), **self.digests}
        for row in self.read_rows():
            if row.get("cache_key") == cache_key:
                return row
        start_time = time.perf_counter()
        keras.backend.clear_session()
        keras.utils.set_random_seed(settings.get("seed", 0))
        row = {
            **settings,
            **_round_floats(experiment(**settings)),
            "data": self.data,
            **get_versions(),
        }
        row["run_seconds"] = round(time.perf_counter() - start_time, 1)
        print({k: v for k, v in row.items() if not isinstance(v, list)}, flush=True)
        row["cache_key"] = cache_key
        with filelock.FileLock(self.directory / ".lock"):
            atomic_io.write_json(self.file, {"rows": [*self._read_all_rows(), row]})
        return row

    def save_figure(self, figure: Figure, name: str) -> None:
        figure.savefig(self.directory / f"{name}.png", dpi=100)


def _round_floats(value: Any) -> Any:
    """Round each float in a nested structure to five significant digits."""
    if isinstance(value, dict):
        return {name: _round_floats(item) for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_round_floats(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float | np.floating) else value


def measure_error_and_rate(model: keras.Model, held_out: datasets.Pair) -> dict[str, Any]:
    """Return the error rate of `predict` in percent and, for a bottleneck, its rate bounds."""
    x, y = held_out
    predictions = model.predict(x, batch_size=1000, verbose=0).argmax(axis=1)
    result = {"error": 100 * np.mean(predictions != y)}
    if hasattr(model, "information"):
        bounds = model.information(x)
        result |= {"rate_lower": bounds.rate_lower, "rate_upper": bounds.rate_upper}
    return result
