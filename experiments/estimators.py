"""The MI estimators that the experiments compare, and their plot against the true value."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.spatial import KDTree
from scipy.special import digamma

import mine_ib
from mine_ib.synthetic import Sample

METHODS = {"MINE": "mine", "MINE-f": "nwj", "mine_ib's default": "auto"}
NEIGHBOURS = "3 nearest neighbours"


def estimate_ksg(x: np.ndarray, y: np.ndarray, k: int = 3) -> float:
    """Return the MI in nats by algorithm 1 of Kraskov, Stögbauer and Grassberger (2004)."""
    joint = np.hstack([x, y])
    radius = np.nextafter(KDTree(joint).query(joint, k + 1, p=np.inf)[0][:, -1], 0)
    counts = [KDTree(s).query_ball_point(s, radius, p=np.inf, return_length=True) for s in (x, y)]
    return float(digamma(k) + digamma(len(x)) - digamma(counts).sum(axis=0).mean())


def run_estimator(estimator: str, sample: Sample, seed: int) -> dict[str, Any]:
    if estimator == NEIGHBOURS:
        nats = estimate_ksg(sample.x, sample.y)
    else:
        nats = mine_ib.estimate_mi(sample.x, sample.y, method=METHODS[estimator], seed=seed).nats
    return {"nats": nats, "truth": sample.nats}


def plot_estimates(ax: Axes, rows: pd.DataFrame, x_column: str) -> None:
    """Plot the true MI as a line and each estimator as markers, against the column `x_column`."""
    rows = rows.sort_values(x_column)
    ax.plot(rows[x_column], rows.truth, color="0.3", lw=1, label="truth")
    for (name, estimates), marker in zip(rows.groupby("estimator"), "sx+o", strict=False):
        ax.plot(estimates[x_column], estimates.nats, marker, fillstyle="none", label=name)
    ax.spines[["top", "right"]].set_visible(False)
