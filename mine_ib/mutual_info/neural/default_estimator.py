"""The default critics: Gaussian critics, networks initialized from them, and contingency tables."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mine_ib.mutual_info import discrete, normality, scoring
from mine_ib.mutual_info.cross_fitting import MIN_VALIDATION_ROWS, CrossFit, Fold, Split
from mine_ib.mutual_info.neural import network, training
from mine_ib.mutual_info.neural.critic_trainer import CriticTrainer
from mine_ib.mutual_info.representation_search import Candidate, select_candidate
from mine_ib.mutual_info.scoring import PairScorer
from mine_ib.mutual_info.variables import Variable

TRAINING = training.TrainingConfig(1e-2, patience=12, max_rounds=80, rows_per_call=3000)
"""The first network's schedule. Its patience is high, since some tasks have an initial plateau."""

REDUCED_PATIENCE = 5
"""The maximum patience of later networks, unless an earlier one had a long initial plateau."""

WIDE_LEARNING_RATE = 5e-3
"""Wide networks sum more inputs per unit, so they need smaller steps."""

INPUT_NOISE = 0.5
"""The standard deviation of the noise that is added to redundant inputs, against overfitting."""

PENALTY_WEIGHT = 8.0
NOISY_PENALTY_WEIGHT = 3.0
"""Divided by rows^¾, the regularization weight. Tuned on `benchmarks.tasks` and Fashion-MNIST."""

NETWORK_Z_SCORE = 0.5
"""The gain that selects networks, in standard errors. It is low, as a false positive is cheap."""


def fit_critics(x: Variable, y: Variable, folds: list[Fold], rng: np.random.Generator) -> CrossFit:
    """Fit and score each fold's best critic. Networks are skipped once they have shown no gain."""
    fit = CrossFit(folds, "auto")
    gaussian_scores = []
    diagnostics = []
    histories: list[training.CriticHistory] = []
    previous = None
    validated_rows = 0
    for index, (test, _, splits) in enumerate(folds):
        candidates = [select_candidate(x, y, split, previous) for split in splits]
        previous = candidates[0] if len(splits[0].validation) >= MIN_VALIDATION_ROWS else None
        if not index:
            fit.is_normal = normality.is_jointly_normal(candidates[0].x, candidates[0].y)
            # A dependence that is not Gaussian needs no validation score to justify a network.
            use_networks = not fit.is_normal and candidates[0].gaussian.correlations.size > 0
        for candidate in candidates:
            is_gaussian = candidate.gaussian.is_gaussian(candidate.x[test], candidate.y[test])
            undetected = candidate.gaussian.undetected_nats
            diagnostics.append((undetected, candidate.sample_size, is_gaussian))
        linear: list[PairScorer] = [candidate.score_pairs for candidate in candidates]
        networks = []
        if use_networks or validated_rows < MIN_VALIDATION_ROWS:
            for candidate, split in zip(candidates, splits, strict=True):
                critic, history = _train_network(candidate, split, _select_patience(histories), rng)
                networks.append(critic)
                histories.append(history)
            fit.learning_curves[f"fold {index + 1}"] = histories[-len(splits)].learning_curve
            fit.still_rising |= histories[-len(splits)].still_rising
            use_networks = use_networks or _has_network_gain(networks, linear, splits)
            validated_rows += sum(len(split.validation) for split in splits)
        best = networks if use_networks else linear
        if x.is_discrete and y.is_discrete:
            table = discrete.fit_table_critic(x.symbols, y.symbols, splits[0])
            if splits[0].is_better(table, best[0]):
                best = [table]
                fit.table_count += 1

        critic = _average_critics(best)
        fit.block_size = fit.block_size or scoring.select_block_size(critic, splits[0].validation)
        scores = fit.score_test_rows(_average_critics(linear), index)
        gaussian_scores.append(scores)
        fit.test_scores.append(scores if best is linear else fit.score_test_rows(critic, index))
        fit.training_scores.append(fit.score_training_rows(critic, index))
    scores = scoring.concatenate_scores(gaussian_scores)
    fit.undetected_nats, fit.effective_size, gaussian_fraction = np.mean(diagnostics, axis=0)
    fit.linear_nats = float(scores.bound.mean())
    fit.copula_excess = scores.joint - scores.bound if gaussian_fraction > 0.5 else None
    return fit


def _average_critics(critics: Sequence[PairScorer]) -> PairScorer:
    first, *others = critics
    if not others:
        return first
    return lambda rows: sum((critic(rows) for critic in others), first(rows)) / len(critics)


def _has_network_gain(
    networks: list[PairScorer], baselines: list[PairScorer], splits: list[Split]
) -> bool:
    gains = [
        split.score_validation(critic) - split.score_validation(baseline)
        for critic, baseline, split in zip(networks, baselines, splits, strict=True)
    ]
    group_ids = np.concatenate([split.validation_groups for split in splits])
    return scoring.is_significant(np.concatenate(gains), group_ids, NETWORK_Z_SCORE)


def _select_patience(histories: list[training.CriticHistory]) -> int:
    """Twice the longest initial plateau so far, or half the longest training if that is larger."""
    if not histories:
        return TRAINING.patience
    first = max(min(history.improved_rounds, default=0) for history in histories)
    last = max(max(history.improved_rounds, default=0) for history in histories)
    return int(np.clip(max(min(last // 2, REDUCED_PATIENCE), 2 * first), 2, TRAINING.patience))


def _train_network(
    candidate: Candidate, split: Split, patience: int, rng: np.random.Generator
) -> tuple[PairScorer, training.CriticHistory]:
    inputs = network.stack_inputs(candidate.x, candidate.y)
    width = inputs.shape[2]
    rows = split.training
    penalty = NOISY_PENALTY_WEIGHT if any(candidate.is_redundant) else PENALTY_WEIGHT
    critic = network.ResidualCritic(candidate.gaussian, width, penalty / len(rows) ** 0.75, rng)
    noise = [INPUT_NOISE * is_redundant for is_redundant in candidate.is_redundant]
    trainer = CriticTrainer(critic, inputs, noise, rng)
    rate = TRAINING.learning_rate if width <= network.MAX_NARROW_INPUTS else WIDE_LEARNING_RATE
    config = dataclasses.replace(TRAINING, learning_rate=rate, patience=patience)

    def score_pairs(rows: np.ndarray) -> np.ndarray:
        return critic.score_pairs(inputs.take(rows, axis=1))

    def score_validation() -> float:
        return float(split.score_validation(score_pairs).mean())

    batch_size = training.select_batch_size(len(rows))
    history = training.train_critic(
        critic, trainer.train_batches, score_validation, rows, batch_size, config, rng
    )
    return score_pairs, history
