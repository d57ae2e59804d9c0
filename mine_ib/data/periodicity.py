"""Detection of a cycle that two series share, which links them without any interaction."""

import numpy as np
from scipy.ndimage import median_filter

OVERSAMPLING = 8
"""The periodogram is zero-padded by this factor, to locate a period between its frequencies."""

MIN_CYCLES = 10
"""The background of a frequency is the median of this many frequencies on each side of it."""

LINE_RATIO = 50
"""A smooth spectrum exceeds its background by this factor at about 1 in 10 million frequencies."""

MIN_POWER_FRACTION = 0.002
"""A frequency with less of a column's variance carries a negligible amount of information."""

PART_COUNT = 8
MIN_LENGTH = 500
"""A series without a line is divided into parts, if they have at least this length."""

MAX_COLUMNS = 8
"""The columns of each series that are examined, which bounds the time."""


def describe_common_period(
    x: np.ndarray, y: np.ndarray, given: np.ndarray | None = None
) -> list[str]:
    """Return a note on the strongest period of both x and y unless `given` has it too.

    Each matrix has one row for each time step, and NaN in its gaps.
    """
    power = _find_spectral_lines(x) * _find_spectral_lines(y)
    if not power.any():  # A phase that slips, as with unrecorded gaps, is stable in a shorter part.
        parts = (
            np.array_split(np.arange(len(x)), PART_COUNT)
            if len(x) >= PART_COUNT * MIN_LENGTH
            else []
        )
        notes = (
            describe_common_period(x[rows], y[rows], None if given is None else given[rows])
            for rows in parts
        )
        return next(filter(None, notes), [])
    if given is not None and _find_spectral_lines(given)[power.argmax()]:
        return []
    period = OVERSAMPLING * len(x) / power.argmax()
    resolution = period**2 / len(x)
    text = f"{round(period) if abs(period - round(period)) < resolution / 4 else period:.4g}"
    return [
        f"Both series have a period of {text} steps, which links them even if they do not "
        f"interact. To condition on it, pass the phase as `given`, such as np.arange(n) % {text}."
    ]


def _find_spectral_lines(series: np.ndarray) -> np.ndarray:
    """For each frequency, its largest fraction of a column's variance if it is a line, else 0."""
    series = series[:, :MAX_COLUMNS].astype(float)
    centred = (
        np.ma.masked_invalid(series).anom(axis=0).filled(0.0) * np.hanning(len(series))[:, None]
    )
    power = np.abs(np.fft.rfft(centred, OVERSAMPLING * len(series), axis=0)) ** 2
    power /= np.maximum(power[::OVERSAMPLING].sum(axis=0), np.finfo(float).tiny)
    background = median_filter(power[::OVERSAMPLING], (2 * MIN_CYCLES + 1, 1), mode="mirror")
    threshold = np.maximum(LINE_RATIO * background, MIN_POWER_FRACTION)
    is_line = power > threshold.repeat(OVERSAMPLING, axis=0)[: len(power)]
    is_line[: OVERSAMPLING * MIN_CYCLES] = False
    return np.max(power * is_line, axis=1)
