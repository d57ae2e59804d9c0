"""Several bottlenecks in one layer, with a penalty on the dependence between their codes."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.bottleneck.beta_state import BetaState, to_float
from mine_ib.bottleneck.layer import Bottleneck, RateTracker
from mine_ib.layers.encoders import Code
from mine_ib.ops import gaussian
from mine_ib.ops.total_correlation import BoundedEstimate, estimate_total_correlation
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.utils.checks import check_number
from mine_ib.utils.tensors import Nest, Tensor, assign_if, get_batch_size, make_symbolic_inputs


@register_serializable
class FactorizedBottleneck(Float32Layer):
    """Samples one code from each bottleneck, and penalises the total correlation of the codes.

        TC = KL(q(z_1, ..., z_K) ‖ q(z_1) ⋯ q(z_K)), which is I(Z_1;Z_2) for two codes

    Each density is estimated by the mean of the batch's posteriors, so there is no critic to train.
    Time and memory are quadratic in the batch size, and the estimate is accurate only while the
    rate of all codes together is well below its logarithm.

    The layer takes one input for all bottlenecks, or a list with one for each, and returns a list
    of codes. Outside training they have no noise, and the penalty does not cover such codes.

    Args:
        bottlenecks: Two or more `Bottleneck` layers, whose encoders have a density. Each keeps its
            own rate penalty.
        independence_weight: The weight of the total correlation in nats: a number, or a Keras
            schedule over training steps.
        detached_codes: The indices of the codes through which the penalty has no gradient, so that
            only the other codes adapt. Use it for a code that has its own supervision.

    Example:
        >>> layer = FactorizedBottleneck([Bottleneck(8), Bottleneck(6)], independence_weight=5.0)
        >>> content, style = layer(keras.Input((20,)))
        >>> content.shape, style.shape
        ((None, 8), (None, 6))
    """

    BIAS_TOLERANCE = 0.2
    """The rates are too high for the batch if a bound is further from the estimate, in nats."""

    def __init__(
        self,
        bottlenecks: Sequence[Bottleneck],
        independence_weight: float | Schedule = 1.0,
        detached_codes: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _check_bottlenecks(bottlenecks)
        _check_detached_codes(detached_codes, len(bottlenecks))
        self.bottlenecks = list(bottlenecks)
        self.detached_codes = [int(index) for index in detached_codes]
        self.weight_state = BetaState(_check_weight(independence_weight), None)
        # The moving averages of a `BoundedEstimate`, in which a batch is weighted by its size.
        self.running_estimate = self.add_state("running_estimate")
        self.running_bounds = self.add_state("running_bounds", (2,))
        self.running_count = self.add_state("running_count")
        self.rates_too_high = self.add_state("rates_too_high")
        self.trackers = [
            RateTracker("total_correlation", self.running_estimate),
            RateTracker("rates_too_high", self.rates_too_high),
        ]
        for index, bottleneck in enumerate(bottlenecks):
            bottleneck.rate_tracker.name = f"mi_{index}"  # Keras logs one metric for each name.

    @property
    def independence_weight(self) -> float:
        """The current weight. Assign a number or a schedule, also after `compile`."""
        return self.weight_state.get_beta()

    @independence_weight.setter
    def independence_weight(self, value: float | Schedule) -> None:
        self.weight_state.set_beta(_check_weight(value))

    @property
    def total_correlation(self) -> float:
        """The moving average of the estimate in training, in nats.

        Reading it issues a `RuntimeWarning` if the rates are too high for the batch.
        """
        estimate = max(to_float(self.running_estimate), 0.0)
        if to_float(self.rates_too_high):
            lower, upper = self.total_correlation_bounds
            warnings.warn(
                f"The rates are too high for the batch size: the total correlation is estimated at "
                f"{estimate:.2f} nats, but its bounds are {lower:.2f} and {upper:.2f} nats. Raise "
                "the batch size or `beta`, or measure the sampled codes with `estimate_mi`.",
                RuntimeWarning,
                stacklevel=2,
            )
        return estimate

    @property
    def total_correlation_bounds(self) -> tuple[float, float]:
        """The moving averages of a lower and an upper bound in training, in nats."""
        lower, upper = ops.convert_to_numpy(self.running_bounds).clip(0).tolist()
        return lower, upper

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        excluded = self.trackers if keras.backend.backend() == "jax" else []
        return [metric for metric in super().metrics if metric not in excluded]

    def get_config(self) -> dict[str, Any]:
        weight = keras.saving.serialize_keras_object(self.weight_state.get_arguments()["beta"])
        return super().get_config() | {"independence_weight": weight}

    def build(self, input_shape: Nest) -> None:
        inputs = self._split_inputs(make_symbolic_inputs(input_shape))
        for bottleneck, x in zip(self.bottlenecks, inputs, strict=True):
            bottleneck(x)

    def compute_output_shape(self, input_shape: Nest) -> list[tuple[int | None, int]]:
        return [(None, bottleneck.encoder.latent_dim) for bottleneck in self.bottlenecks]

    def call(self, x: Nest, training: bool = False) -> list[Tensor]:
        inputs = self._split_inputs(x)
        _check_batch_sizes(inputs, training)
        pairs = zip(self.bottlenecks, inputs, strict=True)
        if not training:
            return [bottleneck(value, training=False) for bottleneck, value in pairs]
        codes = [bottleneck(value, training=True, return_code=True) for bottleneck, value in pairs]
        self._add_penalty(codes)
        return [code.z for code in codes]

    def _split_inputs(self, x: Nest) -> list[Nest]:
        count = len(self.bottlenecks)
        if not isinstance(x, list | tuple):
            return [x] * count
        if len(x) != count:
            raise ValueError(
                f"Pass one input for all bottlenecks, or a list of {count} with one for each. "
                f"Received: a list of {len(x)}"
            )
        return list(x)

    def _add_penalty(self, codes: list[Code]) -> None:
        log_densities = []
        for index, code in enumerate(codes):
            matrix = gaussian.compute_pairwise_log_density(
                code.z, code.mean, ops.square(code.stddev)
            )
            is_detached = index in self.detached_codes
            log_densities.append(ops.stop_gradient(matrix) if is_detached else matrix)
        result = estimate_total_correlation(log_densities)
        # The step belongs to a user's model, which is not retraced when the controller changes.
        controller = self.weight_state.build_switched_controller()
        self.add_loss(ops.copy(controller.compute_beta()) * result.estimate)
        result = BoundedEstimate(*map(ops.stop_gradient, result))
        self.weight_state.record_step(result.estimate, controller)
        self._record_batch(result, get_batch_size(codes[0].z))

    def _record_batch(self, result: BoundedEstimate, batch_size: Tensor) -> None:
        """Update the moving averages and the metrics, unless a value is not finite."""
        is_valid = ops.all(ops.isfinite(ops.stack(list(result))))
        count = BetaState.RATE_MOMENTUM * self.running_count + batch_size
        for variable, value in (
            (self.running_estimate, result.estimate),
            (self.running_bounds, ops.stack([result.lower, result.upper])),
        ):
            assign_if(is_valid, variable, variable + batch_size / count * (value - variable))
        assign_if(is_valid, self.running_count, count)
        max_bias = ops.max(ops.abs(ops.relu(self.running_bounds) - self.running_estimate))
        self.rates_too_high.assign(ops.cast(max_bias > self.BIAS_TOLERANCE, "float32"))
        if keras.backend.backend() != "jax":  # On JAX a layer cannot update metrics.
            values = (result.estimate, self.rates_too_high.value)
            for tracker, value in zip(self.trackers, values, strict=True):
                tracker.update_state(value, batch_size)


def _check_weight(weight: float | Schedule) -> float | Schedule:
    check_number(
        "independence_weight", float(weight(0)) if isinstance(weight, Schedule) else weight
    )
    return weight


def _check_bottlenecks(bottlenecks: Sequence[Bottleneck]) -> None:
    is_list = isinstance(bottlenecks, list | tuple)
    if not is_list or not all(isinstance(item, Bottleneck) for item in bottlenecks):
        raise TypeError(
            "`bottlenecks` must be a list of Bottleneck layers. "
            f"Received: bottlenecks={bottlenecks!r}"
        )
    if len(bottlenecks) < 2 or len(set(map(id, bottlenecks))) < len(bottlenecks):
        raise ValueError(
            "`bottlenecks` must list at least 2 layers, each of them once. "
            f"Received: bottlenecks={[bottleneck.name for bottleneck in bottlenecks]}"
        )
    for index, bottleneck in enumerate(bottlenecks):
        encoder = bottleneck.encoder
        if not encoder.has_density:
            raise ValueError(
                "The total correlation needs encoders with a density, such as GaussianEncoder. "
                f"Received: bottlenecks[{index}] with encoder={type(encoder).__name__}"
            )
        if getattr(encoder, "per_position", False):
            raise ValueError(
                "The total correlation needs the density of one code for each sample. "
                f"Received: bottlenecks[{index}] with per_position=True"
            )
    seeds = [item.encoder.seed for item in bottlenecks if item.encoder.seed is not None]
    if len(set(seeds)) < len(seeds):
        raise ValueError(
            "Encoders with the same `seed` draw the same noise, which makes their codes dependent. "
            f"Received: seeds={seeds}"
        )


def _check_detached_codes(indices: Sequence[int], code_count: int) -> None:
    if not isinstance(indices, list | tuple) or not set(indices) < set(range(code_count)):
        raise ValueError(
            f"`detached_codes` must list indices from 0 to {code_count - 1}, and omit at least "
            f"one of them. Received: detached_codes={indices!r}"
        )


def _check_batch_sizes(inputs: list[Nest], training: bool) -> None:
    """Check the static batch sizes. In a TensorFlow graph they may be unknown."""
    sizes = [tensor.shape[0] for tensor in keras.tree.flatten(inputs)]
    if len({size for size in sizes if isinstance(size, int)}) > 1:
        raise ValueError(f"All inputs must have the same number of samples. Received: {sizes}")
    if training and 1 in sizes:
        raise ValueError(
            "The total correlation needs at least 2 samples in each training batch, including the "
            "last one of an epoch. Received: batch_size=1"
        )
