"""The results of the estimators: `RawEstimate` internally, and `MIEstimate` for users."""

import dataclasses
import math
from collections.abc import Mapping, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mine_ib import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class RawEstimate(NamedTuple):
    """An estimator's output in nats, before the sampling error is added.

    Attributes:
        values: One value for each scored row. Their mean is the estimate.
        bound: The held-out score before bias correction.
        lower_margin: The bound on how far the true value is below the estimate, due to bias.
        upper_margin: The same bound above the estimate.
        rows: The indices of the scored rows. By default, all rows in order.
        max_nats: The largest value that the estimator can reach at this sample size.
        flags: The names of the boolean fields of `MIEstimate` that are true.
    """

    values: np.ndarray
    bound: float
    lower_margin: float
    upper_margin: float
    p_value: float = 1.0
    rows: np.ndarray | slice = slice(None)
    max_nats: float = math.inf
    flags: Set[str] = frozenset()
    learning_curves: Mapping[str, tuple[list[int], list[float]]] = {}


@dataclasses.dataclass(frozen=True)
class MIEstimate:
    """An estimate of mutual information, with its uncertainty and diagnostics.

    Attributes:
        nats: The estimate.
        interval: A 95% interval, for the default method. It includes the sampling error and the
            critics' typical bias, but not dependence that no critic detected. The upper limit is
            infinite if the estimate is saturated and no Gaussian copula extends it.
        p_value: The p-value of a test of independence; at least 0.001.
        stderr: The standard error of `nats`.
        bound: The held-out score before bias correction. In expectation it is a lower bound for
            "infonce", "nwj", "js" and the default critics, but not for "mine", "dv" and "smile" or
            with `given`. If `counted`, it is the estimate minus the bias bound for rare values.
        method: The `method` argument.
        rows: The number of rows.
        saturated: The bound is near its maximum for this sample size.
        unbounded: A continuous column of one variable is an exact function of the other variable.
        still_rising: A critic was still improving when its training ended.
        rests_on_model: The part of `nats` above `bound` comes from a fitted Gaussian copula.
        notes: Messages for the flags above, and for dependent rows and missing values.
        learning_curves: For each fold's network, the training steps and the validation scores.
        counted: The estimate comes from a contingency table, and no critic was trained.
        pointwise: Each row's pointwise mutual information, in row order, with mean `nats`. NaN for
            a row that was dropped, or that is not among the 300,000 that critics score.

    Example:
        >>> coin = np.random.default_rng(0).integers(0, 2, 2000)
        >>> result = mine_ib.estimate_mi(coin, coin)
        >>> result.counted, round(result.nats, 2)
        (True, 0.69)
    """

    nats: float
    interval: tuple[float, float]
    p_value: float
    stderr: float
    bound: float
    method: str
    rows: int
    saturated: bool = False
    unbounded: bool = False
    still_rising: bool = False
    rests_on_model: bool = False
    notes: tuple[str, ...] = ()
    learning_curves: dict[str, tuple[list[int], list[float]]] = dataclasses.field(
        default_factory=dict, repr=False
    )
    counted: bool = False
    pointwise: Any = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def bits(self) -> float:
        return self.nats / math.log(2)

    def __float__(self) -> float:
        return self.nats

    def to_dict(self) -> dict[str, Any]:
        """JSON-serializable values. An infinite limit of the interval becomes None."""
        fields = {"nats": self.nats, "bits": self.bits, **dataclasses.asdict(self)}
        del fields["learning_curves"], fields["pointwise"]
        return fields | {"interval": [end if math.isfinite(end) else None for end in self.interval]}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the learning curves, with the estimate as a dashed line."""
        ax = plots.curves(self.learning_curves, "training step", "validation score, nats", ax)
        ax.axhline(self.nats, color="0.3", ls="--", lw=1)
        return ax

    def __str__(self) -> str:
        low, high = self.interval
        prefix = "at least " if math.isinf(high) else ""
        summary = (
            f"{prefix}{self.nats:.3f} nats ({self.bits:.3f} bits), "
            f"95% interval {low:.3f} to {high:.3f} nats, p = {self.p_value:.3g}"
        )
        return "\n".join([summary, *self.notes])
