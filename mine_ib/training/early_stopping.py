"""Early stopping with weight averaging and learning-rate decay, for loops outside `Model.fit`.

Keras's callbacks need a `keras.Model`, which the networks that train in NumPy lack.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from mine_ib.ops.mlp import Weights


class HasWeights(Protocol):
    def get_weights(self) -> Weights: ...

    def set_weights(self, weights: Weights) -> None: ...


@dataclasses.dataclass(frozen=True)
class EarlyStoppingConfig:
    """When to lower the learning rate, and when to stop. A plateau is a round without improvement.

    Attributes:
        learning_rate: The initial learning rate.
        max_rounds: The maximum number of rounds.
        patience: The number of plateaus that ends training.
        averaging_rate: The weight of the latest round in the moving average of the weights.
        decay_factor: Multiplies the learning rate after every `decay_interval` plateaus.
        decay_interval: See `decay_factor`.
        min_learning_rate: The lower limit of the learning rate.
        absolute_delta: The decrease of the loss that counts as an improvement.
        relative_delta: The same, as a fraction of the loss. The two are added.
        reset_patience: Whether an improvement resets the count of plateaus.
        restore_best_weights: False keeps the weights of the last round.
    """

    learning_rate: float
    max_rounds: int
    patience: int
    averaging_rate: float
    decay_factor: float
    decay_interval: int = 1
    min_learning_rate: float = 0.0
    absolute_delta: float = 0.0
    relative_delta: float = 0.0
    reset_patience: bool = True
    restore_best_weights: bool = True


class TrainingHistory(NamedTuple):
    """The validation loss of each round, and the rounds that improved it, counted from 1."""

    losses: list[float]
    improved_rounds: list[int]


def train_with_early_stopping(
    model: HasWeights,
    train_round: Callable[[float], None],
    evaluate: Callable[[], float],
    config: EarlyStoppingConfig,
    initial_loss: float = math.inf,
) -> TrainingHistory:
    """Train in rounds, and leave `model` at the averaged weights with the lowest validation loss.

    Args:
        model: Holds the weights.
        train_round: Trains for one round at the given learning rate.
        evaluate: Returns the validation loss of the current weights.
        config: The stopping rule.
        initial_loss: The loss of the initial weights, which are kept unless a round beats it.
    """
    best_weights = average = model.get_weights()
    best_loss = reference_loss = initial_loss
    history = TrainingHistory([], [])
    learning_rate = config.learning_rate
    plateau_count = 0
    for round_number in range(1, config.max_rounds + 1):
        train_round(learning_rate)
        current = model.get_weights()
        rate = max(config.averaging_rate, 1 / round_number)
        average = [old + rate * (new - old) for old, new in zip(average, current, strict=True)]
        model.set_weights(average)
        loss = evaluate()
        model.set_weights(current)
        if not math.isfinite(loss):
            break
        history.losses.append(loss)
        if loss < best_loss or not config.restore_best_weights:
            best_loss, best_weights = loss, average

        if loss + config.absolute_delta + config.relative_delta * abs(loss) < reference_loss:
            reference_loss = loss
            history.improved_rounds.append(round_number)
            if config.reset_patience:
                plateau_count = 0
            continue
        plateau_count += 1
        if plateau_count >= config.patience:
            break
        if plateau_count % config.decay_interval == 0:
            learning_rate = max(learning_rate * config.decay_factor, config.min_learning_rate)
    model.set_weights(best_weights)
    return history
