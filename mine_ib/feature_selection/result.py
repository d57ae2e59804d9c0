"""The result of `feature_information`, and its plots."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mine_ib import plots
from mine_ib.data.columns import CATEGORY, NUMBER
from mine_ib.feature_selection import keras_export, regularization_path
from mine_ib.feature_selection.problem import SelectionProblem
from mine_ib.models.information_bottleneck import InformationBottleneck

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LISTED_VALUES = 200
"""`values` subsamples a column to this many distinct values."""

MAX_PLOTTED_COLUMNS = 9
"""`plot` draws this many columns, so that Matplotlib's colour cycle does not repeat."""

MAX_PLOTTED_BUDGET_RATIO = 1.6
"""Plots end at this multiple of the default budget, beyond which the model only overfits."""

GROUP_WIDTH = 2.0
"""Two means this many noise standard deviations apart are distinguished with 84% accuracy."""


class FeatureInformation:
    """The bits of each column along the regularization path, from the highest rate to 0.

    The bounds hold in expectation. They and the losses are computed on the test set. Each
    `budget` argument is a total rate in bits, and defaults to the one selected by
    cross-validation.

    Args:
        problem: The table.
        path: The model's states along the path.
        steps: The bounds at each snapshot.
        chosen: The index of the snapshot selected by cross-validation.
        summary: The `summary` attribute.

    Attributes:
        ranking: The column names, in the order in which forward selection adds them.
        summary: In that order, their bits at the default budget, their best and worst rank over
            the runs, `stand_ins`, the columns that can substitute for each, and `cv_loss`, the
            cross-validated loss in nats with the columns so far. It is NaN if one is not selected.
        budget: The default budget: the lowest that keeps 95% of the best improvement in loss.
        classes: The label of each model output. None for a regression.

    Example:
        >>> result = mine_ib.feature_information(x, y)  # doctest: +SKIP
        >>> result.values("age", budget=2)  # doctest: +SKIP
    """

    def __init__(
        self,
        problem: SelectionProblem,
        path: regularization_path.Path,
        steps: pd.DataFrame,
        chosen: int,
        summary: pd.DataFrame,
    ) -> None:
        self._problem = problem
        self._trained_path = path
        self._steps = steps
        self._default_step = chosen
        self._totals = steps.groupby("step")[["budget", "loss"]].first()
        self.summary = summary
        self.ranking = list(summary.index)
        self.classes = problem.classes
        self.budget = float(self._totals.budget[chosen])

    def to_frame(self) -> pd.DataFrame:
        """Return one row per budget and column: `budget`, `loss`, `column` and the bit bounds."""
        return self._steps.drop(columns="step")

    def _find_snapshot(self, budget: float | None) -> regularization_path.Snapshot:
        if budget is None:
            return self._trained_path.snapshots[self._default_step]
        budgets = self._totals.budget
        if not budgets.min() <= budget:
            raise ValueError(
                f"The smallest budget on the path is {budgets.min():.3f} bits. "
                f"Received: budget={budget}"
            )
        return self._trained_path.snapshots[budgets[budgets <= budget].idxmax()]

    def model(self, budget: float | None = None) -> InformationBottleneck:
        """Return the highest-rate model within `budget`. It takes `model.encoder.inputs(rows)`."""
        return keras_export.build_model(
            self._problem, self._trained_path, self._find_snapshot(budget)
        )

    def values(self, column: str, budget: float | None = None) -> pd.DataFrame:
        """Return the `code` and the `group` of each value of a numeric or categorical column.

        `code` is the mean in noise standard deviations. The model can barely distinguish the
        values of one group.
        """
        problem = self._problem
        channels = problem.encoder.channels
        spec = next((c for c in problem.schema.feature_columns if c.name == str(column)), None)
        if spec is None or spec.kind not in (NUMBER, CATEGORY) or spec.name not in channels:
            raise ValueError(
                f"`column` must be an ungrouped number or category. Received: column={column!r}"
            )
        parsed = spec.parse_values(problem.frame.iloc[:, problem.schema.columns.index(spec)])
        values, rows = np.unique(parsed, return_index=True)
        subset = np.unique(np.linspace(0, len(values) - 1, MAX_LISTED_VALUES).round().astype(int))
        path_means = self._trained_path.subset.compute_means(
            problem.matrix[rows[subset]], self._find_snapshot(budget).kernel
        )
        unit = np.searchsorted(problem.encoder.unit_channels, channels.index(spec.name))
        means = path_means[:, self._trained_path.subset.units == unit].sum(
            axis=1
        )  # 0 if not selected.
        names = np.take(spec.levels, values[subset].astype(int)) if spec.levels else values[subset]
        group_starts = [means.min()]
        for mean in np.sort(means):
            if mean > group_starts[-1] + GROUP_WIDTH:
                group_starts.append(mean)
        groups = np.digitize(means, group_starts) - 1
        table = pd.DataFrame({"code": means, "group": groups}, pd.Index(names, name=spec.name))
        return table.sort_values("code") if spec.levels else table

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the top columns' bits against the total budget, with bands between the bounds."""
        ax = plots.axes(ax)
        steps = self._limit_to_plot_range(self._steps)
        for name in steps.groupby("column").bits_upper.mean().nlargest(MAX_PLOTTED_COLUMNS).index:
            curve = steps[steps.column == name]
            (line,) = ax.plot(curve.budget, curve.bits_upper, label=f" {name}")
            style: Any = {"color": line.get_color(), "alpha": 0.25, "lw": 0}
            ax.fill_between(curve.budget, curve.bits_lower, curve.bits_upper, **style)
        ax.axvline(self.budget, color="0.4", ls="--", lw=1)
        ax.set(xlabel="budget for all columns, bits", ylabel="bits of the column", xlim=0, ylim=0)
        plots.legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
        return ax

    def plot_loss(self, ax: Axes | None = None) -> Axes:
        """Plot the test loss against the total budget."""
        ax = plots.axes(ax)
        totals = self._limit_to_plot_range(self._totals)
        ax.plot(totals.budget, totals.loss, "o-", ms=3, lw=1)
        ax.axvline(self.budget, color="0.4", ls="--", lw=1)
        ax.set(xlabel="budget for all columns, bits", ylabel="held-out loss, nats", xlim=0)
        return ax

    def plot_values(self, column: str, budget: float | None = None, ax: Axes | None = None) -> Axes:
        """Plot each value's code with one standard deviation of noise, coloured by group."""
        ax = plots.axes(ax)
        table = self.values(column, budget)
        is_categorical = table.index.dtype.kind != "f"
        positions: Any = np.arange(len(table)) if is_categorical else table.index
        ax.vlines(positions, table.code - 1, table.code + 1, color="0.8", lw=2, zorder=1)
        ax.scatter(positions, table.code, c=table.group % 10, cmap="tab10", vmin=0, vmax=10, s=22)
        if is_categorical:
            ax.set_xticks(positions, table.index, rotation=45, ha="right", parse_math=False)
        ax.set_xlabel(str(column), parse_math=False)
        ax.set_ylabel("code ± its noise")
        return ax

    def _limit_to_plot_range(self, frame: pd.DataFrame) -> pd.DataFrame:
        max_budget = max(MAX_PLOTTED_BUDGET_RATIO * self.budget, 1)
        return frame[frame.budget <= max_budget].sort_values("budget")

    def __repr__(self) -> str:
        loss = self._totals.loss[self._default_step]
        title = f"At {self.budget:.2f} bits in all, the held-out loss is {loss:.4g} nats."
        substitutes = self.summary.stand_ins.map(lambda names: ", ".join(names[:3]))
        table = self.summary.assign(stand_ins=substitutes).head(30)
        table.insert(0, "cv_loss", table.pop("cv_loss"))
        formatters: Any = {"cv_loss": "{:.3f}".format}
        text = table.to_string(float_format="{:.2f}".format, formatters=formatters, na_rep="-")
        legend = (
            "Rows are in order of selection. cv_loss is the cross-validated loss in nats with a "
            "column and those above it,\nand - marks a column that was not selected."
        )
        return "\n".join([title, text, legend, *self._problem.groups.notes])
