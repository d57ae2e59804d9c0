"""The result type of `information` and `rate_bounds`."""

import dataclasses
import math
from typing import Any

from mine_ib.ops.statistics import Estimate, compute_interval


@dataclasses.dataclass(frozen=True)
class Information:
    """Bounds from held-out data, in nats. Each holds in expectation, and has a standard error.

    They apply to one sampled code per sample, as `encode` returns. The noise-free code can carry
    arbitrarily more information.

    Attributes:
        rate_lower: A lower bound on I(X;Z). It cannot exceed `rate_cap`.
        rate_upper: An upper bound on I(X;Z), or None where none is provable. For a per-position
            code it is the sum of the positions' rates, and both bounds are given the mask.
        rate_lower_stderr: The standard error of `rate_lower`.
        rate_upper_stderr: The standard error of `rate_upper`.
        rate_cap: The logarithm of the number of distinct rows compared.
        rows: The number of rows that were evaluated.
        relevance: A lower bound on I(Z;Y): H(Y) minus the negative log-likelihood if both are
            known, and otherwise InfoNCE. None without labels, or as `relevance_note` explains.
        relevance_stderr: The standard error of `relevance`.
        label_entropy: H(Y), or None if the relevance does not use it.
        task_loss: The compiled loss of one sampled code per row, without sample weights.
        metrics: The compiled metrics of the same codes. A per-class metric is a list.
        notes: Descriptions of the dependence that was detected between rows.
        relevance_cap: The largest relevance that InfoNCE with the task loss can show on these
            rows, or None for another bound.
        relevance_note: Why there is no relevance, or why `label_entropy` was not used.
        position_count: The mean number of unmasked positions of a per-position code, or None.

    Example:
        >>> x = np.random.default_rng(0).standard_normal((500, 3))
        >>> result = mine_ib.rate_bounds(mine_ib.GaussianEncoder(None, 2), x)
        >>> round(result.rate_cap, 2)
        6.21
    """

    rate_lower: float
    rate_upper: float | None
    rate_lower_stderr: float
    rate_upper_stderr: float | None
    rate_cap: float
    rows: int
    relevance: float | None = None
    relevance_stderr: float | None = None
    label_entropy: float | None = None
    task_loss: float | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    relevance_cap: float | None = None
    relevance_note: str = ""
    position_count: float | None = None

    @property
    def rate_interval(self) -> tuple[float, float]:
        """The bounds, each widened by two standard errors.

        This is a 95% confidence interval for I(X;Z) in large samples. Its coverage is lower for a
        few dozen rows or groups, and it cannot account for rare inputs that the sample lacks.
        """
        lower = Estimate(self.rate_lower, self.rate_lower_stderr)
        upper = math.inf if self.rate_upper is None else self.rate_upper
        return compute_interval(lower, Estimate(upper, self.rate_upper_stderr or 0.0))

    def apply_erasure(self, probability: float) -> Information:
        """The lower bounds if each code is replaced by a constant with this probability."""
        if not probability:
            return self
        return dataclasses.replace(
            self,
            rate_lower=(1 - probability) * self.rate_lower,
            relevance=self.relevance and (1 - probability) * self.relevance,
            notes=(*self.notes, f"The loss and metrics ignore the erasure of {probability:.1%}."),
        )

    def to_dict(self) -> dict[str, Any]:
        """The numeric fields and the metrics in one flat dict."""
        fields = dataclasses.asdict(self)
        del fields["notes"], fields["relevance_note"]
        for name in ("relevance_cap", "position_count"):
            if fields[name] is None:
                del fields[name]
        metrics = fields.pop("metrics")
        return {**fields, **{k: v for k, v in metrics.items() if k not in fields}}

    def __str__(self) -> str:
        lines = [f"rate I(X;Z)      >= {self.rate_lower:.3f} ± {self.rate_lower_stderr:.3f} nats"]
        lines[0] += _describe_saturation(self.rate_lower, self.rate_cap)
        if self.rate_upper is None:
            lines.append("                 no upper bound is provable for this encoder")
        else:
            lines.append(
                f"                 <= {self.rate_upper:.3f} ± {self.rate_upper_stderr:.3f} nats"
            )
        if self.position_count is not None:
            lines[-1] += f", the sum over {self.position_count:.1f} positions on average"
        lines += self._describe_relevance()
        if self.task_loss is not None:
            scores = {"task_loss": self.task_loss, **self.metrics}
            entries = (f"{name} {_format_metric(value)}" for name, value in scores.items())
            lines.append("sampled codes    " + ", ".join(entries))
        lines.append(
            "These bounds cover the sampled codes of `encode`, not the code without noise."
        )
        if self.position_count is not None:
            lines.append("The rate excludes what the mask reveals, such as a sequence's length.")
        return "\n".join([*lines, *self.notes])

    def _describe_relevance(self) -> list[str]:
        if self.relevance is None:
            return [f"relevance I(Z;Y) {self.relevance_note}"] if self.relevance_note else []
        line = f"relevance I(Z;Y) >= {self.relevance:.3f} ± {self.relevance_stderr:.3f} nats"
        if self.label_entropy is not None:
            line += f", of H(Y) = {self.label_entropy:.3f}"
        if self.relevance_cap is not None:
            line += ", by InfoNCE" + _describe_saturation(self.relevance, self.relevance_cap)
        return [line, f"{'':17}{self.relevance_note}"] if self.relevance_note else [line]


def _describe_saturation(bound: float, cap: float) -> str:
    is_saturated = not cap or bound > max(cap - 1, 0.8 * cap)
    return f" (near {cap:.2f}, the most that these rows can show)" if is_saturated else ""


def _format_metric(value: float | list[Any]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_metric, value))}]"
    return f"{value:.4f}"
