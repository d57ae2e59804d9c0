"""Training of one critic, with early stopping on its validation score."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mine_ib.data.batching import repeat_shuffled_batches
from mine_ib.mutual_info.scoring import MIN_GAIN
from mine_ib.training.early_stopping import (
    EarlyStoppingConfig,
    HasWeights,
    train_with_early_stopping,
)

MAX_GRADIENT_NORM = 5.0
"""The bounds exponentiate the scores, so one outlier can cause a very large gradient."""


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The training schedule of a critic. The validation score is computed after each round.

    Attributes:
        learning_rate: The initial learning rate. It is halved twice per `patience`, down to 1/8.
        patience: The number of rounds without an improvement that ends training.
        max_rounds: The maximum number of rounds.
        rows_per_call: A round has one call for this many training rows, up to `max_calls`.
        max_calls: See `rows_per_call`. It keeps validation frequent on large data sets.
        steps_per_call: The optimizer steps in one call, which amortizes the backend's overhead.
        averaging_rate: The weight of the latest round in the moving average of the weights.
        convergence_tolerance: A larger gain in the last quarter of `max_rounds` sets
            `still_rising`.
    """

    learning_rate: float
    patience: int
    max_rounds: int
    rows_per_call: int
    max_calls: int = 6
    steps_per_call: int = 16
    averaging_rate: float = 0.35
    convergence_tolerance: float = 0.02


@dataclasses.dataclass(frozen=True)
class CriticHistory:
    """The steps and validation scores, the rounds that improved, and whether training was cut."""

    learning_curve: tuple[list[int], list[float]]
    improved_rounds: list[int]
    still_rising: bool


def select_batch_size(row_count: int) -> int:
    """One of three sizes, so that compiled steps are reused. An epoch has 1.5 batches or more."""
    return next((size for size in (128, 32) if 1.5 * size <= row_count), 4)


def train_critic(
    critic: HasWeights,
    train_batches: Callable[[np.ndarray, float], None],
    score_validation: Callable[[], float],
    rows: np.ndarray,
    batch_size: int,
    config: TrainingConfig,
    rng: np.random.Generator,
) -> CriticHistory:
    """Train `critic`, and leave it at the averaged weights with the highest validation score.

    Args:
        critic: Holds the weights.
        train_batches: Takes row indices of shape (steps, batch_size) and the learning rate.
        score_validation: Returns the current weights' validation score in nats.
        rows: The indices of the training rows.
        batch_size: The rows in one step.
        config: The schedule.
        rng: Shuffles the rows.
    """
    call_count = int(np.clip(len(rows) // config.rows_per_call, 1, config.max_calls))
    batches = repeat_shuffled_batches(rows, config.steps_per_call * batch_size, rng)

    def train_round(learning_rate: float) -> None:
        for _ in range(call_count):
            train_batches(next(batches).reshape(-1, batch_size), learning_rate)

    stopping = EarlyStoppingConfig(
        config.learning_rate,
        config.max_rounds,
        config.patience,
        config.averaging_rate,
        decay_factor=1 / 2,
        decay_interval=config.patience // 2,
        min_learning_rate=config.learning_rate / 8,
        absolute_delta=MIN_GAIN,
    )
    nats = [score_validation()]
    losses, improved_rounds = train_with_early_stopping(
        critic, train_round, lambda: -score_validation(), stopping, initial_loss=-nats[0]
    )
    nats += [-float(loss) for loss in losses]
    steps = [index * call_count * config.steps_per_call for index in range(len(nats))]
    final_gain = max(nats) - max(nats[: 3 * len(nats) // 4] or nats)
    still_rising = len(losses) == config.max_rounds and final_gain > config.convergence_tolerance
    return CriticHistory((steps, nats), improved_rounds, still_rising)
