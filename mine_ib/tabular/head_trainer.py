"""Training of the bottleneck head in NumPy, which takes less time than tracing its Keras step.

The objective is the expected task loss under the backbone's p(y|x), plus β times the rate bound of
`CodeMarginal`, plus any fairness penalty. The weights are then assigned to the Keras model.
"""

import math
from collections.abc import Callable

import keras
import numpy as np

from mine_ib.bottleneck import warm_up
from mine_ib.layers import gaussian_head
from mine_ib.layers.decoders import GaussianDecoder
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.models.mlp import ModelConfig
from mine_ib.ops import mlp
from mine_ib.ops.adam import Adam
from mine_ib.penalties.anchored import AnchoredCritic
from mine_ib.tabular.backbone_fit import FittedBackbone
from mine_ib.tabular.head_penalties import CodeBatch, CodeMarginal, StratifiedLeakage
from mine_ib.utils.keras_internals import flatten_layers
from mine_ib.utils.tensors import to_numpy

type History = dict[str, list[float]]

MAX_INPUTS = 128
"""More inputs are projected onto this many principal axes. The scores of many classes have a low
rank, so this saves most of a step's time."""

REFERENCE_WIDTH = 64
"""The learning rate is lowered for a wider hidden layer, whose units move the code together."""


def is_supported(config: ModelConfig, target_rate: float | None) -> bool:
    """Whether `HeadTrainer` implements these options. The Keras step implements all of them."""
    return (
        target_rate is None
        and config.encoder == "gaussian"
        and config.penalty in ("mine", "vib")
        and config.critic is None
        and config.latent_dim <= gaussian_head.DEFAULT_STDDEV_RANK
    )


class HeadTrainer:
    """Trains the encoder and the decoder of `model`, from their current weights.

    Args:
        model: A built model of a config that `is_supported`.
        config: That config.
        fitted: Provides the inputs and their p(y|x).
        weights: The sample weights.
        rng: Draws the batches and the noise.

    Attributes:
        leakage: The fairness penalty, if any. It also draws the batches.
        hide_weight: The weight of that penalty.
    """

    def __init__(
        self,
        model: InformationBottleneck,
        config: ModelConfig,
        fitted: FittedBackbone,
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.model = model
        self.config = config
        self.rng = rng
        self.features = fitted.features
        self.weights = (weights / weights.mean()).astype("float32")
        scores = fitted.scores.astype("float32")
        self.targets = mlp.compute_softmax(scores) if config.classes else scores
        self.target_variance = 0.0 if config.classes else fitted.residual_stddev**2
        self.leakage: StratifiedLeakage | None = None
        self.hide_weight = 0.0
        self.critic = model.penalty if isinstance(model.penalty, AnchoredCritic) else None
        component_count = self.critic.components if self.critic else 1
        self.marginal = CodeMarginal(config.latent_dim, component_count)

        layers = flatten_layers(model.encoder.backbone)
        hidden = [layer for layer in layers if isinstance(layer, keras.layers.Dense)]
        decoder = model.decoder if config.classes else model.decoder.mean_head
        # The heads of the mean and of the standard deviation are the two halves of one layer.
        groups = [*([layer] for layer in hidden), model.encoder.heads, [decoder]]
        self.variables = [
            [getattr(layer, name) for layer in group]
            for group in groups
            for name in ("kernel", "bias")
        ]
        initial = [np.concatenate([v.numpy() for v in group], axis=-1) for group in self.variables]
        self.projection = None
        if self.features.shape[1] > MAX_INPUTS:
            axes = np.linalg.eigh(self.features.T @ self.features.astype(float))[1][:, -MAX_INPUTS:]
            self.projection = (axes * math.sqrt(MAX_INPUTS / len(axes))).astype("float32")
            self.features = self.features @ self.projection
            initial[0] = axes.T @ initial[0]
        width = max((REFERENCE_WIDTH, *config.hidden))
        self.learning_rate = config.learning_rate * math.sqrt(REFERENCE_WIDTH / width)
        self.optimizer = Adam(initial, self.learning_rate)

    def train_epochs(
        self,
        beta: float,
        epochs: int,
        batch_size: int,
        on_step_end: Callable[[dict[str, float]], None] | None = None,
    ) -> History:
        """Train with a cosine decay of the learning rate, and assign the result to the model.

        Args:
            beta: The weight of the rate. A first call warms it up, as a model's first `fit` does.
            epochs: The number of epochs of `config.steps_per_epoch` steps.
            batch_size: The rows of a step, unless `leakage` draws them.
            on_step_end: Receives each step's logs.

        Returns:
            The mean of each epoch's logs, under the names that `fit` uses.
        """
        epoch_steps = self.config.steps_per_epoch
        steps = np.arange(epochs * epoch_steps, dtype="float32")
        warm_up_steps = warm_up.count_warm_up_steps(epochs, epoch_steps, ())
        remaining = np.maximum(warm_up_steps - steps, 0) / max(warm_up_steps, 1)
        remaining *= not self.optimizer.step_count
        betas, kl_weights = to_numpy(warm_up.compute_weights(beta, 0.0, remaining, 1.0))
        rates = self.learning_rate * 0.5 * (1 + np.cos(np.pi * steps / len(steps)))
        probabilities = self.weights / self.weights.sum(dtype=float)
        batches = self.rng.choice(
            len(probabilities), (len(steps), batch_size), p=probabilities / probabilities.sum()
        )
        step_logs = []
        for rows, rate, step_beta, kl_weight in zip(batches, rates, betas, kl_weights, strict=True):
            weights = np.full(batch_size, 1 / batch_size, "float32")
            if self.leakage:
                rows = self.leakage.sample_rows(self.rng)
                weights = self.leakage.weights * self.weights[rows]
            noise = self.rng.standard_normal((len(rows), self.config.latent_dim), np.float32)
            gradients, logs = self.compute_gradients(rows, weights, noise, step_beta, kl_weight)
            self.optimizer.learning_rate = float(rate)
            self.optimizer.apply_gradients(gradients)
            step_logs.append(logs)
            if on_step_end:
                on_step_end(logs)
        history = {
            name: np.reshape([logs[name] for logs in step_logs], (epochs, -1)).mean(1).tolist()
            for name in sorted(step_logs[0])
        }
        self.model.beta = beta
        self.assign_weights()
        self.model.bottleneck.price.running_rate.assign(history["mi"][-1])
        if self.critic:
            self.marginal.assign_to(self.critic)
        if isinstance(decoder := self.model.decoder, GaussianDecoder):
            # The Gaussian NLL at the optimal σ is log σ + ½·log(2πe).
            log_stddev = history["task_loss"][-1] - 0.5 * math.log(math.tau * math.e)
            for variable in (decoder.start, decoder.log_stddev):
                variable.assign([log_stddev])
        return history

    def assign_weights(self) -> None:
        """Assign the current weights and the step count to the model."""
        kernel, *weights = self.optimizer.weights
        kernel = kernel if self.projection is None else self.projection @ kernel
        for group, values in zip(self.variables, [kernel, *weights], strict=True):
            for variable, value in zip(group, np.split(values, len(group), axis=-1), strict=True):
                variable.assign(value.copy())
        self.model.bottleneck.price.step.assign(self.optimizer.step_count)

    def compute_gradients(
        self,
        rows: np.ndarray,
        weights: np.ndarray,
        noise: np.ndarray,
        beta: float,
        kl_weight: float,
    ) -> tuple[mlp.Weights, dict[str, float]]:
        """Return the gradients and the logs of one batch, and update `marginal`.

        Args:
            rows: The indices of the batch.
            weights: Their weights, whose expected sum is 1.
            noise: The standard normal noise of their codes.
            beta: The weight of the rate.
            kl_weight: The weight of the warm-up's KL term, which only the default penalty has.
        """
        encoder, decoder = self.optimizer.weights[:-2], self.optimizer.weights[-2:]
        activations = mlp.compute_activations(encoder, self.features[rows])
        mean, preactivation = map(np.ascontiguousarray, np.hsplit(activations[-1], 2))
        slopes = np.exp(np.minimum(preactivation, 0))  # As in `gaussian_head.compute_stddev`.
        stddev = slopes + np.maximum(preactivation, 0) + gaussian_head.MIN_STDDEV
        code = CodeBatch(mean + stddev * noise, mean, stddev, noise)
        outputs = mlp.compute_activations(decoder, code.z)
        errors, logs = self._compute_task_gradient(outputs[-1], self.targets[rows], weights)
        decoder_gradients, _ = mlp.backpropagate(decoder, outputs, errors)

        rates, rate_gradient, responsibility = self.marginal.compute_rates(code)
        logs |= {"mi": float(weights @ rates), "beta": float(beta)}
        logs["loss"] = logs["task_loss"] + logs["beta"] * logs["mi"]
        mean_gradient = errors @ decoder[0].T + beta * weights[:, None] * rate_gradient
        stddev_gradient = mean_gradient * noise
        if self.critic:
            self.marginal.update_moments(code.z, responsibility, weights)
            mean_gradient += kl_weight * weights[:, None] * mean
            stddev_gradient += kl_weight * weights[:, None] * (stddev - 1 / stddev)
        if self.leakage:
            logs["leak"], *leakage_gradients = self.leakage.compute_gradients(code)
            logs["loss"] += self.hide_weight * logs["leak"]
            mean_gradient += self.hide_weight * leakage_gradients[0]
            stddev_gradient += self.hide_weight * leakage_gradients[1]
        gradient = np.hstack([mean_gradient, stddev_gradient * slopes], dtype="float32")
        return [*mlp.backpropagate(encoder, activations, gradient)[0], *decoder_gradients], logs

    def _compute_task_gradient(
        self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Return the task loss's gradient for `outputs`. A regression uses the optimal σ."""
        if not self.config.classes:
            errors = outputs - targets
            variance = float(weights @ np.square(errors[:, 0])) + self.target_variance
            loss = 0.5 * math.log(math.tau * math.e * variance)
            return errors * (weights[:, None] / variance), {"task_loss": loss}
        probabilities = mlp.compute_softmax(outputs)
        logs = {
            "task_loss": -float(weights @ np.vecdot(targets, np.log(probabilities))),
            "accuracy": float(weights @ targets[np.arange(len(targets)), outputs.argmax(axis=1)]),
        }
        return (probabilities - targets) * weights[:, None], logs
