"""Plots. Each function draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mine_ib.data import batching
from mine_ib.ops.sampling import make_seed_generator
from mine_ib.utils.tensors import to_numpy

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_LIMIT_LABEL = "limit: min(I(X;Z), H(Y))"
_INTERVAL_STYLE: dict[str, Any] = {"lw": 4, "alpha": 0.35}

GAP = 4.0
"""A sweep's line is broken where consecutive rates differ by this multiple of the median step.
Such a jump is a phase transition, and no model has the rates in between."""

_MIN_LABEL_DISTANCE = (0.12, 0.05)
"""The width and height of a point's label, as fractions of the data range."""

_FALSE_DISCOVERY_RATE = 0.05
"""The q-value below which an estimate is drawn as significant. It is the conventional level."""


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(6, 4), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    return ax


def legend(ax: Axes, **options: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(frameon=False, fontsize="small", **options).get_texts():
            text.set_parse_math(False)  # A dollar sign in a label must not start mathtext.


def information_plane(
    frame: pd.DataFrame, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Plot the relevance against the rate, with one line per seed, in the order of the rows.

    A bar spans the two bounds on the rate. The marker is at the upper bound, so the true point is
    to its left and above it. An arrow marks a rate with no upper bound. A sweep's points are
    labelled with β, and its line is broken at jumps in the rate. An exact curve is a plain line.
    If the table has no relevance, the vertical axis is the task loss.

    Args:
        frame: The table of a `Curve` or an `InformationPath`, or an exact curve.
        ax: The axes to draw on. If None, a new figure is created.
        label: The name of this series in the legend.

    Returns:
        The axes.

    Example:
        >>> exact = mine_ib.gaussian_curve([[1, 0.8], [0.8, 1]], x_columns=1)
        >>> len(mine_ib.plots.information_plane(exact).lines)
        1
    """
    ax = axes(ax)
    has_relevance = frame.relevance.notna().any()
    if "rate" in frame:
        ax.plot(frame.rate, frame.relevance, color="0.15", lw=1, label=label or "exact")
    else:
        _draw_points(ax, frame.dropna(subset="rate_lower"), has_relevance, label)
    ax.set_xlabel("rate I(X;Z), bounds in nats")
    ax.set_ylabel("relevance I(Z;Y), lower bound in nats" if has_relevance else "task loss")
    legend(ax, loc="lower right" if has_relevance else "best")
    return ax


def _draw_points(ax: Axes, frame: pd.DataFrame, has_relevance: bool, label: str | None) -> None:
    """Draw the line, the markers and the rate intervals of each seed, all in one colour."""
    color = None
    is_sweep = "beta" in frame
    for _, points in frame.groupby("seed") if "seed" in frame else [(0, frame)]:
        rate, y = _get_plane_coordinates(points, has_relevance)
        steps = np.abs(np.diff(rate))
        breaks: Any = []
        if is_sweep and len(steps):
            breaks = 1 + np.flatnonzero(steps > GAP * np.median(steps))
        marker = ">" if points.rate_upper.isna().any() else "o"
        vertices = (np.insert(values, breaks, np.nan) for values in (rate, y))
        (line,) = ax.plot(*vertices, marker=marker, ms=4, lw=1, color=color, label=label)
        if is_sweep and color is None:
            label_points(ax, rate, y, [f"β={beta:.2g}" for beta in points.beta], line.get_color())
        color = line.get_color()
        label = None
        ax.hlines(y, points.rate_lower, rate, color=color, **_INTERVAL_STYLE)
    if has_relevance and frame.label_entropy.astype(float).max() > 0:
        _draw_limit(ax, frame.label_entropy.max())


def _get_plane_coordinates(frame: pd.DataFrame, has_relevance: bool) -> tuple[Any, Any]:
    """Return `rate_upper` (`rate_lower` where it is missing), and the relevance or task loss."""
    rate = frame.rate_upper.astype(float).fillna(frame.rate_lower)
    return rate.to_numpy(), frame["relevance" if has_relevance else "task_loss"].to_numpy(float)


def label_points(ax: Axes, x: Any, y: Any, texts: list[str], color: Any = "0.3") -> None:
    """Annotate each point (x, y) with its text, unless that would overlap an earlier label."""
    positions = np.column_stack([np.divide(values, np.ptp(values) or 1.0) for values in (x, y)])
    labelled: list[np.ndarray] = []
    for position, point, text in zip(positions, zip(x, y, strict=True), texts, strict=True):
        if all((np.abs(position - other) > _MIN_LABEL_DISTANCE).any() for other in labelled):
            labelled.append(position)
            style: dict[str, Any] = {"color": color, "fontsize": "x-small", "parse_math": False}
            ax.annotate(text, point, (3, -9), textcoords="offset points", **style)


def _draw_limit(ax: Axes, entropy: float) -> None:
    """Draw the bound min(rate, `entropy`) on the relevance, replacing one that is already drawn."""
    for line in [line for line in ax.lines if line.get_label() == _LIMIT_LABEL]:
        line.remove()
    x_max = max(ax.dataLim.x1, 1.2 * entropy)
    ax.plot([0, entropy, x_max], [0, entropy, entropy], "--", c="0.4", lw=1, label=_LIMIT_LABEL)


def error_against_beta(
    frame: pd.DataFrame, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Plot the error rate of sampled codes against β, for each seed and as their mean.

    If the table has no accuracy metric, the vertical axis is the task loss.

    Args:
        frame: The table of a `Curve`.
        ax: The axes to draw on. If None, a new figure is created.
        label: The name of this series in the legend.

    Returns:
        The axes.
    """
    ax = axes(ax)
    frame = frame.dropna(subset="task_loss")
    error, error_label = _select_error(frame, "", "sampled")
    mean = error.groupby(frame.beta).mean()
    (line,) = ax.plot(mean.index, mean, lw=1, label=label)
    ax.plot(frame.beta, error, "o", ms=4, color=line.get_color())
    if (frame.beta > 0).all():
        ax.set_xscale("log")
    elif (frame.beta > 0).any():
        ax.set_xscale("symlog", linthresh=frame.beta[frame.beta > 0].min())
    ax.set_xlabel("β")
    ax.set_ylabel(error_label)
    legend(ax)
    return ax


def error_against_bytes(
    frame: pd.DataFrame, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Plot the error rate, or else the task loss, of decompressed codes against their mean size.

    Args:
        frame: The table of a `Curve` from a sweep with `measure_bytes=True`.
        ax: The axes to draw on. If None, a new figure is created.
        label: The name of this series in the legend.

    Returns:
        The axes.
    """
    if "bytes" not in frame:
        raise ValueError("The table has no column `bytes`. Run the sweep with measure_bytes=True.")
    ax = axes(ax)
    frame = frame.dropna(subset="bytes")
    # A model without labels has only the contrastive loss of its sampled codes.
    prefix = "codec_" if "codec_task_loss" in frame else ""
    error, error_label = _select_error(frame, prefix, "decompressed")
    ax.plot(frame["bytes"], error, "o", ms=4, label=label)
    ax.set(xlabel="bytes per sample in a stream", ylabel=error_label)
    legend(ax)
    return ax


def _select_error(frame: pd.DataFrame, prefix: str, kind: str) -> tuple[pd.Series, str]:
    """Return the error rate or the loss among the columns with `prefix`, and its axis label."""
    for name in frame:
        if name.startswith(prefix) and name.endswith("accuracy") and "top_k" not in name:
            return 100 * (1 - frame[name]), f"error of {kind} codes, %"
    return frame[f"{prefix}task_loss"], "task loss"


def code(
    encoder: Any, x: Any, labels: Any = None, ax: Axes | None = None, most: int = 1000
) -> Axes:
    """Plot the code distribution of each sample as an ellipse of two standard deviations.

    A code of more than two dimensions is projected onto the first two principal components of its
    means, after dividing each dimension by its noise. A code of one dimension is plotted against
    its standard deviation.

    Args:
        encoder: An encoder with a density.
        x: The inputs of the encoder.
        labels: The class of each sample, which sets its colour.
        ax: The axes to draw on. If None, a new figure is created.
        most: The maximum number of samples to draw. They are evenly spaced in `x`.

    Returns:
        The axes.

    Example:
        >>> mine_ib.plots.code(mine_ib.GaussianEncoder(None, 2), np.eye(4)).get_xlabel()
        'z₁'
    """
    import matplotlib
    from matplotlib.collections import EllipseCollection

    if not encoder.has_density:
        raise ValueError(f"`encoder` must have a density. Received: {encoder.name}")
    if encoder.per_position:
        raise ValueError("`encoder` has per_position=True. Plot it with `plots.rate_map`.")
    ax = axes(ax)
    x = batching.to_arrays(batching.to_keras_input(x))
    row_count = batching.count_rows(x)
    indices = np.unique(np.linspace(0, row_count - 1, most).astype(int))
    inputs = batching.to_dense(batching.take_rows(x, indices))
    codes = encoder.draw_from_arrays(inputs, make_seed_generator(0))
    mean, covariance, titles = _project_to_plane(*to_numpy((codes.mean, codes.stddev)))
    variances, directions = np.linalg.eigh(covariance)
    stddev = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    classes = np.zeros(row_count) if labels is None else np.asarray(labels).reshape(row_count)
    names, index = np.unique(classes[indices], return_inverse=True)
    palette = matplotlib.colormaps["tab10"]
    if len(names) <= palette.N:
        colors = palette(np.arange(len(names)))
        for name, color in zip(names if labels is not None else [], colors, strict=False):
            ax.scatter([], [], s=15, color=color, label=str(name))
    else:
        colors = matplotlib.colormaps["viridis"](np.linspace(0, 1, len(names)))
    widths, heights = 4 * np.sqrt(np.abs(variances.T))
    angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
    ax.add_collection(
        EllipseCollection(
            widths, heights, angles, units="xy", offsets=mean, offset_transform=ax.transData,
            facecolors="none", edgecolors=colors[index], alpha=0.2, linewidths=0.6,
        )
    )  # fmt: skip
    ax.scatter(mean[:, 0], mean[:, 1], s=4, c=colors[index])
    ax.update_datalim(np.concatenate([mean - 2 * stddev, mean + 2 * stddev]))
    ax.autoscale_view()
    ax.set(xlabel=titles[0], ylabel=titles[1], aspect="equal" if encoder.latent_dim > 1 else "auto")
    legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def _project_to_plane(mean: np.ndarray, stddev: np.ndarray) -> tuple[Any, Any, tuple[str, str]]:
    """Return the two-dimensional means and covariances of the codes, and the two axis titles."""
    latent_dim = mean.shape[1]
    projection = np.eye(latent_dim, 2)
    titles = ("z₁", "z₂")
    if latent_dim > 2:
        noise = np.sqrt(np.mean(np.square(stddev), axis=0))
        eigenvectors = np.linalg.eigh(np.cov(mean / noise, rowvar=False, bias=True))[1]
        projection = eigenvectors[:, [-1, -2]] / noise[:, None]
        titles = ("first direction, in units of noise", "second direction")
    covariance = np.einsum("ru,ui,uj->rij", np.square(stddev), projection, projection)
    if latent_dim == 1:
        return np.hstack([mean, stddev]), covariance, ("z", "σ")
    return mean @ projection, covariance, titles


def rate_map(rates: Any, tokens: Any = None, image: Any = None, ax: Axes | None = None) -> Axes:
    """Plot the result of `compute_rate_map` as the colour of tokens, or over an image.

    Args:
        rates: The rates of one sequence, of several sequences, or of the cells of one image.
        tokens: The tokens of the sequence, or one list for each sequence. They belong to the first
            positions, so padding at the end can be omitted. An empty string is not drawn.
        image: The image, of shape (height, width) or (height, width, channels). It is drawn in
            grey, and `rates` is stretched to its size.
        ax: The axes to draw on. If None, a new figure is created.

    Returns:
        The axes.

    Example:
        >>> ax = mine_ib.plots.rate_map([0.1, 2.0, 0.0], tokens=["costs", "$5"])
        >>> [text.get_text() for text in ax.texts]
        ['costs', '$5']
    """
    from matplotlib.colors import Normalize

    rates = np.asarray(rates, float)
    if tokens is not None and image is not None:
        raise ValueError("Pass `tokens` or `image`, not both.")
    if rates.ndim not in ((1, 2) if image is None else (2,)) or not rates.size:
        raise ValueError(
            "`rates` must be the map of sequences or of one image, such as `rates[0]`. "
            f"Received: shape={rates.shape}"
        )
    if image is not None and np.ndim(image) not in (2, 3):
        raise ValueError(f"`image` must be one image. Received: shape={np.shape(image)}")
    ax = axes(ax)
    ax.set_axis_off()
    style = {"cmap": "Oranges", "norm": Normalize(0.0, rates.max() or 1.0)}
    if tokens is not None:
        rows = [tokens] if rates.ndim == 1 else tokens
        colors = _draw_tokens(ax, np.atleast_2d(rates), rows, style)
    elif image is not None:
        background = ax.imshow(np.atleast_3d(np.asarray(image, float)).mean(axis=2), cmap="gray")
        style |= {"cmap": "inferno", "alpha": 0.6, "extent": background.get_extent()}
        colors = ax.imshow(rates, interpolation="nearest", **style)  # type: ignore[arg-type]
    else:
        colors = ax.imshow(np.atleast_2d(rates), **style)  # type: ignore[arg-type]
    ax.figure.colorbar(colors, ax=ax, label="rate, nats")
    return ax


def _draw_tokens(ax: Axes, rates: np.ndarray, rows: Any, style: dict[str, Any]) -> Any:
    """Draw each row of tokens as a line of boxes, in units of characters. Return the boxes."""
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Rectangle

    if any(isinstance(row, str) or not hasattr(row, "__len__") for row in rows):
        raise ValueError("`tokens` must have one list of tokens for each sequence of `rates`.")
    if len(rows) != len(rates) or max(map(len, rows)) > rates.shape[1]:
        raise ValueError(
            f"`tokens` must fit the shape of `rates`, {rates.shape}. "
            f"Received: sequences of lengths {[len(row) for row in rows]}"
        )
    boxes, values, labels = [], [], []
    line_width = 1
    for line, (row, row_rates) in enumerate(zip(rows, rates, strict=True)):
        start = 0
        for token, rate in zip(row, row_rates, strict=False):
            if label := token.decode(errors="replace") if isinstance(token, bytes) else str(token):
                boxes.append(Rectangle((start, line - 0.4), len(label) + 1, 0.8))
                values.append(rate)
                labels.append(label)
                start += len(label) + 1
        line_width = max(line_width, start)
    collection = PatchCollection(boxes, array=values, edgecolor="white", **style)
    ax.add_collection(collection)
    ax.set(xlim=(0, line_width), ylim=(len(rows) - 0.5, -0.5))
    # A monospace character is 0.6 of the font size wide, and the colour bar takes a fifth.
    font_size = min(0.8 * 72 * ax.bbox.width / ax.figure.dpi / (0.6 * line_width), 11)
    font: dict[str, Any] = {"family": "monospace", "size": font_size, "parse_math": False}
    for box, value, label in zip(boxes, values, labels, strict=True):
        color = "white" if style["norm"](value) > 0.6 else "black"
        x, y = box.get_center()
        ax.text(x, y, label, ha="center", va="center", color=color, **font)
    return collection


def training_path(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot a training trajectory in the information plane, with its points coloured by epoch.

    Args:
        frame: The table of an `InformationPath`.
        ax: The axes to draw on. If None, a new figure is created.

    Returns:
        The axes.
    """
    from matplotlib.ticker import MaxNLocator

    ax = information_plane(frame, ax)
    rate, y = _get_plane_coordinates(frame, frame.relevance.notna().any())
    points = ax.scatter(rate, y, c=frame.epoch, s=30, zorder=3)
    ax.figure.colorbar(points, ax=ax, label="epoch", ticks=MaxNLocator(integer=True))
    return ax


def curves(series: dict[str, Any], xlabel: str, ylabel: str, ax: Axes | None = None) -> Axes:
    """Plot one line for each entry of `series`.

    Args:
        series: Maps each name in the legend to its x and y values.
        xlabel: The title of the horizontal axis.
        ylabel: The title of the vertical axis.
        ax: The axes to draw on. If None, a new figure is created.

    Returns:
        The axes.
    """
    ax = axes(ax)
    for name, (x, y) in series.items():
        ax.plot(x, y, label=name)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    legend(ax)
    return ax


def layer_plane(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot each layer in the information plane, with error bars between its bounds.

    An arrow marks a layer whose estimate is saturated.

    Args:
        frame: The table of `layer_information`, or of a `LayerPath`, in which case the opacity of
            the points increases with the epoch.
        ax: The axes to draw on. If None, a new figure is created.

    Returns:
        The axes.
    """
    ax = axes(ax)
    for name, rows in frame.reset_index().groupby("layer", sort=False):
        x = (rows.rate_lower + rows.rate_upper).to_numpy() / 2
        y = (rows.relevance_lower + rows.relevance_upper).to_numpy() / 2
        (line,) = ax.plot(x, y, lw=1, label=f" {name}")  # Matplotlib hides labels starting with _.
        color = line.get_color()
        opacity: Any = np.linspace(1, 0.15, len(x))[::-1]
        ax.scatter(x, y, s=14, color=color, alpha=opacity)
        last = rows.iloc[-1]
        errors = {"xerr": last.rate_upper - x[-1], "yerr": abs(last.relevance_upper - y[-1])}
        marker = ">" if last.saturated else "o"
        ax.errorbar(x[-1], y[-1], **errors, c=color, marker=marker, ms=7, mec="k", lw=1, zorder=3)
    ax.set(xlabel="I(X;T), nats", ylabel="I(T;Y), nats")
    legend(ax, loc="best")
    return ax


def trade_off(frame: pd.DataFrame, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Plot the accuracy or task loss of sampled codes against the certified gap between groups.

    A bar spans from the estimated gap to its upper bound.

    Args:
        frame: The table of `mine_ib.trade_off`.
        ax: The axes to draw on. If None, a new figure is created.
        label: The name of this series in the legend.

    Returns:
        The axes.
    """
    ax = axes(ax)
    score = "accuracy" if "accuracy" in frame else "task_loss"
    (line,) = ax.plot(frame.gap_upper, frame[score], "o-", ms=4, lw=1, label=label)
    ax.hlines(frame[score], frame.gap, frame.gap_upper, color=line.get_color(), **_INTERVAL_STYLE)
    label_points(ax, frame.gap_upper, frame[score], [f"weight {w:g}" for w in frame.hide_weight])
    ylabel = f"{score.replace('_', ' ')} of sampled codes"
    ax.set(xlabel="certified gap between groups", ylabel=ylabel, xlim=0)
    legend(ax)
    return ax


def ranking(frame: pd.DataFrame, ax: Axes | None = None, most: int = 25) -> Axes:
    """Plot the top-ranked columns as bars with their intervals, in grey if not significant.

    Args:
        frame: The table of `mi_ranking`.
        ax: The axes to draw on. If None, a new figure is created.
        most: The maximum number of columns to show.

    Returns:
        The axes.
    """
    ax = axes(ax)
    frame = frame.head(most)[::-1]
    positions = np.arange(len(frame))
    high = frame.high.clip(upper=1.2 * frame.nats.max() + 0.05)  # An upper limit can be infinite.
    colors = np.where(frame.q_value < _FALSE_DISCOVERY_RATE, "C0", "0.75")
    ax.barh(positions, frame.nats, color=colors)
    ax.hlines(positions, frame.low, high, color="0.15", lw=1)
    ax.set_yticks(positions, map(str, frame.index), parse_math=False)
    ax.set_xlabel("mutual information, nats")
    return ax


def matrix(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot pairwise mutual information as a heat map, without the diagonal.

    Args:
        frame: The table of `mi_matrix`.
        ax: The axes to draw on. If None, a new figure is created.

    Returns:
        The axes.
    """
    from matplotlib.colors import PowerNorm

    ax = axes(ax)
    positions = np.arange(len(frame))
    ax.grid(False)
    image = ax.imshow(np.where(np.eye(len(frame)), np.nan, frame), norm=PowerNorm(0.5, vmin=0))
    ax.set_xticks(positions, map(str, frame.columns), rotation=45, ha="right", parse_math=False)
    ax.set_yticks(positions, map(str, frame.index), parse_math=False)
    ax.figure.colorbar(image, ax=ax, label="mutual information, nats")
    return ax


def lags(frame: pd.DataFrame, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Plot the mutual information at each lag with its interval. Filled points are significant.

    Args:
        frame: The table of `lagged_mi`.
        ax: The axes to draw on. If None, a new figure is created.
        label: The name of this series in the legend.

    Returns:
        The axes.
    """
    ax = axes(ax)
    significant = frame[frame.q_value < _FALSE_DISCOVERY_RATE]
    (line,) = ax.plot(frame.index, frame.nats, "o-", ms=4, lw=1, mfc="w", label=label)
    ax.plot(significant.index, significant.nats, "o", ms=4, color=line.get_color())
    ax.fill_between(frame.index, frame.low, frame.high, color=line.get_color(), alpha=0.2, lw=0)
    ax.set(xlabel="steps by which x comes before y", ylabel="mutual information, nats")
    legend(ax)
    return ax
