"""The penalty of the MINE paper."""

from typing import Any

import keras
from keras import ops

from mine_ib.layers.encoders import Code
from mine_ib.layers.mine import MINE
from mine_ib.ops import mi_bounds
from mine_ib.penalties.base import Penalty, Reading
from mine_ib.saving.serialization import register_serializable


@register_serializable
class MINEPenalty(Penalty):
    """The paper's penalty: the encoder minimises the bound that a critic on (x, z) maximises.

    It works with any encoder but compresses little, since the encoder learns to evade the critic.
    Its value is only a lower bound.

    Args:
        critic: "concat", "paper", "separable", or a layer that maps `[x, z]` to a score per sample.
        momentum: The momentum of the moving average.

    Example:
        >>> layer = mine_ib.Bottleneck(4, beta=0.1, penalty=mine_ib.MINEPenalty("separable"))
        >>> tuple(layer(np.eye(8), training=True).shape)
        (8, 4)
    """

    needs_density = False
    learning_rate = 2e-4  # The paper's critic diverges at the default learning rate.

    def __init__(
        self, critic: str | keras.layers.Layer = "concat", momentum: float = 0.99, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.mine = MINE(critic, momentum=momentum)
        self.critic = self.mine.critic
        self.momentum = momentum
        self.recent_bound = self.add_state("recent_bound", value=1.0)

    def build(self, code_shape: Code) -> None:
        self.mine.build(code_shape.x, code_shape.z)

    def call(self, code: Code, training: bool = False) -> Reading:
        # The encoder could lower the bound without limit by scaling z or by making it negative. So
        # z is standardised, and its gradient is zero while the previous bound is negative.
        z = (code.z - ops.mean(code.z, axis=0)) / ops.sqrt(ops.var(code.z, axis=0) + 1e-6)
        z = mi_bounds.scale_gradient(z, -ops.cast(self.recent_bound > 0, "float32"))
        bound = self.mine.bound(code.x, z, training, slack=0.0)
        if training:
            self.recent_bound.assign(ops.stop_gradient(bound))
        return Reading(bound, -bound)
