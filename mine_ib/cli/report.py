"""The report of `mine-ib train`: test metrics, the history plot and result.json."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn import metrics

from mine_ib import plots
from mine_ib.cli import outputs, run_directory
from mine_ib.cli.stored_formats import Predictor
from mine_ib.evaluation.result import Information
from mine_ib.saving import atomic_io

MIN_RELATIVE_INCREASE = 0.1
MIN_ABSOLUTE_INCREASE = 0.02
"""An increase of the validation loss below either limit is treated as noise, not as overfitting."""


def evaluate_predictor(
    predictor: Predictor, x: Any, y: np.ndarray, training_y: np.ndarray, classes: Any
) -> dict[str, Any]:
    """The metrics of the "predictions" for `x`, and of a constant "baseline" fit to `training_y`.

    `y` and `training_y` are indices into `classes`, or a regression's targets if that is None.
    """
    # Only aggregate metrics are released, so a model that missed its max_gap is evaluated too.
    if classes is None:
        predictions = predictor.predict(x, accept_gap=1.0)
        baseline = np.full(len(y), training_y.mean(dtype=float))
    else:
        frame = pd.DataFrame(predictor.predict_proba(x, accept_gap=1.0), columns=predictor.classes_)
        # A rare class may be absent from the training set.
        predictions = frame.reindex(columns=classes, fill_value=0.0).to_numpy()
        baseline = np.tile(np.bincount(training_y, minlength=len(classes)), (len(y), 1))
    return {
        "predictions": compute_metrics(y, predictions),
        "baseline": compute_metrics(y, baseline),
    }


def compute_metrics(y: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Regression metrics for 1-D `scores`, else classification metrics over the classes in `y`."""
    if scores.ndim == 1:
        rmse = metrics.root_mean_squared_error(y, scores)
        return {"rmse": float(rmse), "r2": float(metrics.r2_score(y, scores))}
    labels = np.unique(y)
    predicted = scores.argmax(axis=1)
    recall = metrics.recall_score(y, predicted, labels=labels, average="macro")
    result = {"accuracy": metrics.accuracy_score(y, predicted), "balanced_accuracy": float(recall)}
    if len(labels) > 1:
        result["auc"] = float(metrics.roc_auc_score(y[:, None] == labels, scores[:, labels]))
    return result


def describe_overfitting(history: pd.DataFrame) -> str | None:
    """A warning if the final validation loss is clearly above its minimum, else None."""
    loss = history.val_task_loss
    threshold = max(MIN_RELATIVE_INCREASE * abs(loss.min()), MIN_ABSOLUTE_INCREASE)
    if loss.iloc[-1] - loss.min() < threshold:
        return None
    return (
        f"The validation loss was lowest at epoch {history.epoch[loss.idxmin()]} "
        f"({loss.min():.4f}). Fewer --epochs or a higher --beta may reduce the overfitting."
    )


def write_report(
    directory: Path, history: pd.DataFrame, information: Information, result: dict[str, Any]
) -> None:
    """Write the plot, then the result file that marks the run as finished, and print a summary.

    `result` holds "beta", the entries of `evaluate_predictor`, and any others to store.
    """
    with atomic_io.write_atomically(directory / run_directory.PLOT) as temporary_path:
        _plot_history(history, information).savefig(temporary_path, dpi=outputs.DPI)
    atomic_io.write_json(directory / run_directory.RESULT, information.to_dict() | result)
    print(f"β = {result['beta']:.4g}, on {information.rows:,} held-out rows")
    for name, value in result["predictions"].items():
        print(f"{name:<18} {value:<8.4g} (constant baseline: {result['baseline'][name]:.4g})")
    print(outputs.format_message(information))


def _plot_history(history: pd.DataFrame, information: Information) -> Figure:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss_axes, rate_axes = figure.subplots(1, 2)
    rate = "mi" if "mi" in history else "mi_lower"
    for ax, name, label in ((loss_axes, "task_loss", "task loss"), (rate_axes, rate, "rate, nats")):
        columns = {"training": name, "held out": f"val_{name}"}
        series = {k: (history.epoch, history[v]) for k, v in columns.items() if v in history}
        plots.curves(series, "epoch", label, ax)
        ax.locator_params("x", integer=True)
    bounds = [b for b in (information.rate_lower, information.rate_upper) if b is not None]
    rate_axes.plot([len(history)] * len(bounds), bounds, "k_-", ms=10, label="bounds")
    rate_axes.legend(frameon=False, fontsize="small")
    return figure
