"""The result of a sweep."""

from __future__ import annotations

import html
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mine_ib import plots
from mine_ib.models.bottleneck_model import BottleneckModel
from mine_ib.saving import atomic_io
from mine_ib.sweeps.store import MODEL_FILE, PointKey, SweepStore

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_METRIC_COLUMNS = ["rate_lower", "rate_upper", "relevance", "task_loss"]
_NON_TABULAR_FIELDS = ("history", "traceback", "initial_weights", "trunk")
"""The last two are in points from version 0.6.0 and earlier."""

_HIDDEN_COLUMN_PATTERN = r"(_stderr|_cap|rows|label_entropy|validation_rate_(lower|upper))$"
"""Matches the columns that `to_frame` returns and `repr` omits."""

_LOOKUP_TOLERANCE = 1e-3
"""The relative tolerance for matching a β, so that a value copied from `repr` is accepted."""


def compute_loss_tolerance(
    gain: float, relative_tolerance: float = 0.02, max_tolerance: float = 0.01
) -> float:
    """Return the increase in loss that model selection accepts for a lower rate.

    Args:
        gain: The loss of the uninformative model minus the loss of the best model.
        relative_tolerance: The accepted fraction of `gain`, which keeps a weak signal intact.
        max_tolerance: The upper limit in nats, which keeps a large `gain` from costing accuracy.
    """
    return min(relative_tolerance * max(gain, 0.0), max_tolerance)


class Curve:
    """The results of a sweep. `Curve(directory)` opens a finished or running sweep.

    Args:
        directory: The output directory of a sweep.
        keep_alive: An object to keep a reference to, such as the `TemporaryDirectory` that owns
            `directory`.

    Example:
        >>> curve = mine_ib.Curve("runs/a")  # doctest: +SKIP
        >>> model = curve.best(max_rate=3.0)  # doctest: +SKIP
    """

    def __init__(self, directory: str | os.PathLike[str], keep_alive: Any = None) -> None:
        self.directory = Path(directory)
        self._store = SweepStore(self.directory)
        self._settings = self._store.read_settings()
        self._keep_alive = keep_alive
        self._parameter = "target_rate" if self._settings["target_rates"] else "beta"
        self._values = self._settings[self._parameter + "s"]

    def to_frame(self) -> pd.DataFrame:
        """Return one row per point, with the fields of `Information`, or `error` if it failed."""
        import pandas as pd

        rows = []
        for seed in self._settings["seeds"]:
            for index, value in enumerate(self._values):
                if record := self._store.read_record(PointKey(seed, index)):
                    rows.append({self._parameter: value, "seed": seed, **record})
        frame = pd.DataFrame(rows)
        other_columns = frame.columns.drop(["error", *_NON_TABULAR_FIELDS], errors="ignore")
        columns = [self._parameter, "beta", "seed", *_METRIC_COLUMNS, *other_columns, "error"]
        frame = frame.reindex(columns=list(dict.fromkeys(columns)))
        return frame.astype(dict.fromkeys(_METRIC_COLUMNS, float))

    def model(
        self, value: float, seed: int | None = None, custom_objects: dict[str, Any] | None = None
    ) -> BottleneckModel:
        """Load the model of one point.

        Args:
            value: The β or the target rate.
            seed: One of the seeds of the sweep. The default is the lowest.
            custom_objects: Custom classes that are not registered with Keras, by name.

        Returns:
            The trained and compiled model.
        """
        directory = self._store.get_point_directory(self._find_key(value, seed))
        return atomic_io.load_model(directory / MODEL_FILE, custom_objects)

    def history(self, value: float, seed: int | None = None) -> dict[str, list[float]]:
        """Return a point's training logs, with one value per epoch."""
        return self._store.read_record(self._find_key(value, seed))["history"]

    def best(
        self, max_rate: float | None = None, custom_objects: dict[str, Any] | None = None
    ) -> BottleneckModel:
        """Load the best model, selected by its loss and rate on the validation set.

        Args:
            max_rate: An upper limit on `rate_upper` in nats, within which the lowest loss is
                selected. If None, the lowest rate is selected among the points whose loss is within
                a tolerance, or one standard error, of the minimum.
            custom_objects: Custom classes that are not registered with Keras, by name.

        Returns:
            The trained and compiled model.
        """
        frame = self._get_validation_metrics().dropna(subset="task_loss")
        loss = frame.task_loss
        if max_rate is None:
            # On a small validation set, an overfitted model can have the lowest loss by chance.
            stderr = frame.loc[loss.idxmin()].get("validation_stderr", 0.0)
            tolerance = max(compute_loss_tolerance(loss.max() - loss.min()), stderr)
            candidates = frame[loss <= loss.min() + tolerance]
            row = candidates.loc[candidates.rate_upper.fillna(candidates.rate_lower).idxmin()]
        elif frame.rate_upper.min() <= max_rate:
            row = frame.loc[loss[frame.rate_upper <= max_rate].idxmin()]
        else:
            raise ValueError(
                f"No point has rate_upper <= max_rate={max_rate} on the validation set. "
                f"The minimum is {frame.rate_upper.min():.3f}."
            )
        return self.model(row[self._parameter], int(row.seed), custom_objects)

    def plot(self, ax: Axes | None = None, label: str | None = None) -> Axes:
        """Plot the relevance against the rate with `plots.information_plane`."""
        return plots.information_plane(self.to_frame(), ax, label)

    def plot_error(self, ax: Axes | None = None, label: str | None = None) -> Axes:
        """Plot the error rate, or the task loss if there is no accuracy metric, against β."""
        return plots.error_against_beta(self.to_frame(), ax, label)

    def plot_bytes(self, ax: Axes | None = None, label: str | None = None) -> Axes:
        """Plot the error of decompressed codes against their size, after `measure_bytes=True`."""
        return plots.error_against_bytes(self.to_frame(), ax, label)

    def _get_validation_metrics(self) -> pd.DataFrame:
        """Return `to_frame()` with the validation set's `task_loss` and rates.

        A point that version 0.6.0 or earlier stored has only one pair of rates, and keeps it.
        """
        frame = self.to_frame()
        frame["task_loss"] = frame.get("validation_loss", frame.task_loss)
        for name in ("rate_lower", "rate_upper"):
            if f"validation_{name}" in frame:
                frame[name] = frame[f"validation_{name}"].astype(float).fillna(frame[name])
        return frame

    def _find_key(self, value: float, seed: int | None) -> PointKey:
        """Return the key of the point for `value` and `seed`. Raise if it is missing or failed."""
        seed = self._settings["seeds"][0] if seed is None else seed
        closest = min(self._values, key=lambda stored: abs(stored - value))
        key = PointKey(seed, self._values.index(closest))
        record = self._store.read_record(key)
        if not record or not math.isclose(closest, value, rel_tol=_LOOKUP_TOLERANCE):
            raise ValueError(
                f"No finished point has {self._parameter}={value}, seed={seed}. The sweep has the "
                f"values {self._values} and the seeds {self._settings['seeds']}."
            )
        if "error" in record:
            raise ValueError(f"The point {self._parameter}={value} failed:\n{record['traceback']}")
        return key

    def _make_display_frame(self) -> pd.DataFrame:
        frame = self.to_frame().dropna(axis=1, how="all")
        return frame[[name for name in frame if not re.search(_HIDDEN_COLUMN_PATTERN, name)]]

    def __repr__(self) -> str:
        return self._make_display_frame().to_string(
            index=False, float_format="{:.4g}".format, na_rep=""
        )

    def _repr_html_(self) -> str:
        table = self._make_display_frame().to_html(
            index=False, float_format="{:.4g}".format, na_rep=""
        )
        return f"<p>Bounds in nats, from <code>{html.escape(self.directory.name)}</code></p>{table}"
