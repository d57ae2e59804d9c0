"""The second stage of an estimator's fit: a bottleneck that trains on the backbone's outputs."""

import dataclasses
from typing import Any

import numpy as np

from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.models.mlp import ModelConfig
from mine_ib.sweeps.result import compute_loss_tolerance
from mine_ib.tabular.backbone_fit import FittedBackbone
from mine_ib.tabular.calibration import compute_log_loss
from mine_ib.tabular.ensemble import TableBackbone
from mine_ib.tabular.head_trainer import HeadTrainer, History, is_supported
from mine_ib.training import model_cache
from mine_ib.training.fused_model import reset_seed_states, sample_glorot_weights
from mine_ib.utils.tensors import to_numpy

BATCH_SIZE = 256
STEPS_PER_EPOCH = 100
"""An epoch has the same shape for every table, so that all fits reuse one compiled step."""

LEARNING_RATE = 0.01
"""Ten times Adam's default, since the head is small and its inputs are standardised."""

BASE_EPOCHS = 5
CONTROLLED_EPOCHS = 20
"""Replaces `BASE_EPOCHS` under a target rate or a fairness penalty, which converge more slowly."""

OUTPUTS_PER_EXTRA_EPOCH = 4
MAX_EPOCHS = 40
"""More classes need more epochs to separate in the code, up to this limit."""

MAX_NUMPY_EPOCHS = 10
"""The limit for `HeadTrainer`, which converges sooner since its targets are not sampled."""

CONTINUATION_EPOCHS = 2
"""The epochs of `HeadTrainer` for a β that starts from the weights of the previous candidate."""

MIN_WIDTH = 64
MAX_WIDTH = 512
"""The range of a classifier's hidden width, which is otherwise twice the number of classes."""

MAX_LATENT_DIM = 32
"""Limits the default `latent_dim`: one for each output, and two for a sensitive attribute."""

MEAN_KERNEL_SCALE = 0.2
"""Scales the initial kernel of the code's mean, so that training starts at a low rate."""

BETA_GRID = (0.03, 0.01, 0.003, 0.001)
"""The candidates for β, in the order in which they are tried."""

MAX_BETA_RATIO = 4
"""An informative code adds about β / 2 to the loss, so a β above this multiple of the loss
tolerance cannot meet it and is skipped."""

VALIDATION_CODES = 10_000
"""The sampled codes that evaluate each β. Small tables repeat rows to average over the noise."""


def make_config(
    class_count: int | None, group_count: int, has_target_rate: bool, **options: Any
) -> ModelConfig:
    """The head's architecture and schedule. A regression without `group_count` has a linear head.

    Args:
        class_count: None for a regression.
        group_count: The number of sensitive groups, or 0.
        has_target_rate: Whether a controller adjusts β.
        **options: Fields of `ModelConfig`. Those that are not None override the defaults.
    """
    output_count = class_count or 1
    is_fair = group_count > 0
    epochs = CONTROLLED_EPOCHS if has_target_rate or is_fair else BASE_EPOCHS
    hidden = (max(MIN_WIDTH, min(2 * output_count, MAX_WIDTH)),) if class_count else ()
    config = ModelConfig(
        input_shape=(output_count + group_count,),
        input_moments=(1.0, 0.0),
        classes=class_count,
        target_moments=(0.0, 1.0),
        steps_per_epoch=STEPS_PER_EPOCH,
        epochs=min(epochs + output_count // OUTPUTS_PER_EXTRA_EPOCH, MAX_EPOCHS),
        hidden=(MIN_WIDTH, MIN_WIDTH) if is_fair else hidden,
        latent_dim=min(output_count + 2 * is_fair, MAX_LATENT_DIM),
        learning_rate=LEARNING_RATE,
    )
    overrides = {name: value for name, value in options.items() if value is not None}
    return dataclasses.replace(config, **overrides)


def sample_training_data(
    fitted: FittedBackbone, weights: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """One epoch of backbone outputs, with targets sampled from the backbone's p(y|x).

    The head would overfit the true targets of a small table.
    """
    rows = rng.choice(len(weights), BATCH_SIZE * STEPS_PER_EPOCH, p=weights / weights.sum())
    scores = fitted.scores[rows]
    if scores.shape[1] > 1:
        return fitted.features[rows], np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    targets = scores[:, 0] + rng.normal(0, fitted.residual_stddev, len(rows))
    return fitted.features[rows], targets.astype("float32")


def initialize_head(
    config: ModelConfig, beta: float | None, target_rate: float | None, rng: np.random.Generator
) -> InformationBottleneck:
    """Reset the cached model of `config`, with initial weights and noise seeds drawn from `rng`.

    The caller holds `model_cache.lock`, since the next call returns the same object.
    """

    def build_head() -> tuple[InformationBottleneck, list[np.ndarray]]:
        model = config()
        model.build_for_data(np.zeros((2, *config.input_shape)))
        model.set_expected_steps(10**6)  # Later fits reuse the step, so always compile it.
        return model, [v.numpy().copy() for v in (*model.variables, *model.optimizer.variables)]

    model, initial_state = model_cache.get_or_build(config, build_head)
    variables = (*model.variables, *model.optimizer.variables)
    for variable, value in zip(variables, initial_state, strict=True):
        if value.ndim == 2 and value.any() and variable.trainable:
            scale = MEAN_KERNEL_SCALE if variable is model.encoder.mean_head.kernel else 1
            value = sample_glorot_weights([value], rng)[0] * scale
        variable.assign(value.astype(variable.dtype))
    reset_seed_states(model, int(rng.integers(2**30)))
    if model.hiding:
        model.hiding.bind_certificate(None, None)
    if target_rate is not None:
        model.target_rate = target_rate
    elif beta is not None:
        model.beta = beta
    return model


def fit_head(
    config: ModelConfig,
    beta: float | None,
    target_rate: float | None,
    fitted: FittedBackbone,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> tuple[InformationBottleneck, History]:
    """Train the head on the outputs of `fitted`, in NumPy if possible. Return it and its history.

    If `beta` and `target_rate` are None, this selects the highest β of `BETA_GRID` whose sampled
    codes have a validation loss within `compute_loss_tolerance` of the backbone's.
    """
    trainer = None
    if is_supported(config, target_rate):
        model = initialize_head(config, beta, None, rng)
        trainer = HeadTrainer(model, config, fitted, weights, rng)

    def train_head(beta: float | None) -> tuple[InformationBottleneck, History]:
        if trainer is None or beta is None:
            model = initialize_head(config, beta, target_rate, rng)
            data = sample_training_data(fitted, weights, rng)
            return model, model.fit(*data, BATCH_SIZE, config.epochs, verbose=0).history
        is_trained = trainer.optimizer.step_count > 0
        epochs = CONTINUATION_EPOCHS if is_trained else min(config.epochs, MAX_NUMPY_EPOCHS)
        return trainer.model, trainer.train_epochs(beta, epochs, BATCH_SIZE)

    if beta is not None or target_rate is not None:
        return train_head(beta)
    rows = np.resize(rng.permutation(len(weights)), VALIDATION_CODES)
    if np.ptp(weights):  # The validation loss is weighted as the training loss is.
        rows = rng.choice(len(weights), VALIDATION_CODES, p=weights / weights.sum())
    y = fitted.y[rows]
    backbone_loss = compute_log_loss(fitted.scores[rows], y)
    prior = np.log(np.bincount(y, minlength=config.classes) + 1e-9) if config.classes else [0.0]
    prior_loss = compute_log_loss(np.tile(prior, (len(y), 1)), y)
    tolerance = compute_loss_tolerance(prior_loss - backbone_loss)
    candidates = [value for value in BETA_GRID if value <= MAX_BETA_RATIO * tolerance]
    for candidate in candidates or BETA_GRID[-1:]:
        model, history = train_head(candidate)
        codes = model.encode(fitted.features[rows], batch_size=VALIDATION_CODES, seed=0)
        scores = to_numpy(model.decode(codes))[:, : config.classes or 1]
        if compute_log_loss(scores, y) <= backbone_loss + tolerance:
            break
    return model, history


def attach_backbone(
    backbone: TableBackbone, head: InformationBottleneck, config: ModelConfig, input_width: int
) -> InformationBottleneck:
    """Build a new model from `backbone` and a copy of the weights and certificate of `head`.

    Its input is the preprocessor's matrix, with `input_width` columns. A regression's output is
    scaled by `config.target_moments`.
    """
    model = config(head.beta, input_layer=backbone)
    model.build_for_data(np.zeros((2, input_width)))
    backbone_ids = set(map(id, backbone.variables))
    head_variables = [v for v in model.variables if id(v) not in backbone_ids]
    for variable, source in zip(head_variables, head.variables, strict=True):
        variable.assign(source.numpy())
    if model.hiding and head.hiding:
        model.hiding.bind_certificate(
            head.hiding.record.schema, head.certificate, head.hiding.record.mean_code
        )
    return model
