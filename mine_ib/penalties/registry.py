"""Lookup of penalties by name."""

from typing import Any

from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.penalties.anchored import AnchoredCritic, FittedAnchorCritic
from mine_ib.penalties.base import Penalty
from mine_ib.penalties.mine import MINEPenalty
from mine_ib.penalties.variational import CEB, CLUB, VIB, LeaveOneOut
from mine_ib.utils.checks import create_by_name


def get_penalty(penalty: str | Penalty, critic: Any, encoder: StochasticEncoder) -> Penalty:
    """Resolve the `penalty` and `critic` arguments of `Bottleneck` for this `encoder`."""
    if critic is not None and penalty != "mine":
        raise ValueError(f'`critic` requires penalty="mine". Received: penalty={penalty!r}')
    if isinstance(critic, AnchoredCritic):
        return critic
    if critic not in (None, "anchored"):
        return MINEPenalty(critic)
    if isinstance(penalty, Penalty):
        return penalty
    encoder_penalty = encoder.default_penalty() if penalty == "mine" else None
    if encoder_penalty:
        return encoder_penalty
    if penalty == "mine" and encoder.per_position:
        # The sampling bias of the correction h would be multiplied by the number of positions.
        return AnchoredCritic(hidden=())
    choices = {
        "mine": AnchoredCritic if encoder.has_density else FittedAnchorCritic,
        "vib": VIB,
        "ceb": CEB,
        "leave_one_out": LeaveOneOut,
        "club": CLUB,
    }
    return create_by_name("penalty", penalty, choices)
