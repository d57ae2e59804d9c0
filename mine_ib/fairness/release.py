"""The one path by which a model with a sensitive attribute outputs codes."""

import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from mine_ib.fairness.record import NotCertifiedError, check_weights
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.ops import sampling
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.utils.keras_internals import is_op_determinism_enabled, is_symbolic_call
from mine_ib.utils.tensors import Nest, Tensor, to_numpy

GRID_STEP = 2.0**-12
"""Released codes are multiples of this. The sum of mean and noise is computed in float64, whose
spacing is far smaller, so no bit of the result depends on how the mean was rounded."""


class ReleasePolicy(NamedTuple):
    """What `release_codes` enforces. The defaults suit a model without a sensitive attribute.

    Attributes:
        weights_digest: The digest that the encoder's weights must have.
        erasure_probability: The probability that a code is replaced by `mean_code`.
        mean_code: See `erasure_probability`.
    """

    weights_digest: str | None = None
    erasure_probability: float = 0.0
    mean_code: Sequence[float] = ()


def check_gap(gap_upper: float, max_gap: float | None, accept_gap: float | None) -> None:
    """Raise if the certified gap exceeds `max_gap`, or `accept_gap` where that is given."""
    name, limit = ("max_gap", max_gap) if accept_gap is None else ("accept_gap", accept_gap)
    if limit is not None and not gap_upper <= limit:
        certified = math.ceil(1000 * gap_upper) / 1000
        raise NotCertifiedError(
            f"The code misses {name}={limit:g}: it is certified to a gap of {certified:g} only. "
            f"Pass accept_gap={certified:g} (--accept-gap) to use it at that gap, or train again "
            "and certify on new rows."
        )


def release_codes(
    encoder: StochasticEncoder,
    x: Nest,
    policy: ReleasePolicy,
    generator: keras.random.SeedGenerator | None = None,
) -> Tensor:
    """Verify the encoder's weights, sample one code for each row, and round it.

    The verification and the noise belong to each execution, also of a compiled function.

    Args:
        encoder: An encoder with a density.
        x: A batch of inputs.
        policy: From `FairnessConstraint.authorize_release`.
        generator: The source of reproducible noise. By default it is the system's entropy.
    """
    code = encoder.draw(x, generator or encoder.noise_source.evaluation_generator)
    if is_symbolic_call():
        return code.z
    weights_digest, erasure_probability, mean_code = policy
    if generator is not None and erasure_probability:
        draws = sampling.sample_uniform((ops.shape(code.z)[0], 1), generator)
        constant = ops.convert_to_tensor(list(mean_code), "float32")
        code = code._replace(z=ops.where(draws < erasure_probability, constant, code.z))
    mean = ops.stop_gradient(code.mean if generator is None else code.z)
    stddev = ops.stop_gradient(code.stddev if generator is None else ops.zeros_like(code.stddev))
    weights = [] if weights_digest is None else [weight.value for weight in encoder.weights]

    def sample_on_host(mean: Tensor, stddev: Tensor, *weights: Tensor) -> np.ndarray:
        if weights_digest is not None:
            check_weights(weights, weights_digest)
        codes = sampling.sample_from_entropy(*to_numpy((mean, stddev)))
        if not np.isfinite(codes).all():
            raise ValueError("The encoder's output is not finite. Check the inputs for NaN.")
        if generator is None and erasure_probability:
            codes[np.random.default_rng().random(len(codes)) < erasure_probability] = mean_code
        return (np.round(codes / GRID_STEP) * GRID_STEP).astype(np.float32)

    name = keras.backend.backend()
    backend = importlib.import_module(name)
    if name == "jax" and isinstance(mean, backend.core.Tracer):
        spec = backend.ShapeDtypeStruct(mean.shape, np.float32)
        io_callback = importlib.import_module("jax.experimental").io_callback
        return io_callback(sample_on_host, spec, mean, stddev, *map(ops.stop_gradient, weights))
    if name != "tensorflow" or backend.executing_eagerly():
        return ops.convert_to_tensor(sample_on_host(mean, stddev, *weights))
    if is_op_determinism_enabled():  # TensorFlow then refuses to read the clock.
        codes = backend.numpy_function(sample_on_host, [mean, stddev, *weights], "float32")
        return backend.ensure_shape(codes, mean.shape)
    return _sample_in_graph(backend, mean, stddev, weights, policy)


def _sample_in_graph(
    tf: Any, mean: Tensor, stddev: Tensor, weights: list[Any], policy: ReleasePolicy
) -> Tensor:
    """The same steps in TensorFlow operations, since a SavedModel cannot call Python."""

    def fingerprint_weights() -> Tensor:
        flat = [tf.reshape(tf.cast(weight, tf.float32), [-1]) for weight in weights]
        return tf.fingerprint(tf.concat(flat, axis=0)[None])

    weights_digest, erasure_probability, mean_code = policy
    assertions = []
    if weights_digest is not None:
        with tf.init_scope():
            check_weights([weight.numpy() for weight in weights], weights_digest)
            certified = fingerprint_weights().numpy()
        message = "The encoder's weights have no certificate: they changed after it was computed."
        assertions.append(tf.debugging.assert_equal(fingerprint_weights(), certified, message))
    with tf.control_dependencies(assertions):
        # Forked processes inherit TensorFlow's entropy pool, so the clock is mixed into the key.
        key = tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int64)
        key = tf.bitwise.bitwise_xor(key, tf.bitcast(tf.timestamp(), tf.int64))
        epsilon = tf.random.stateless_normal(tf.shape(mean), key, dtype=tf.float64)
        codes = tf.cast(mean, tf.float64) + tf.cast(stddev, tf.float64) * epsilon
        if erasure_probability:
            draws = tf.random.stateless_uniform([tf.shape(mean)[0], 1], tf.bitwise.invert(key))
            constant = tf.constant(list(mean_code), tf.float64)
            codes = tf.where(draws < erasure_probability, constant, codes)
        return tf.cast(tf.round(codes / GRID_STEP) * GRID_STEP, tf.float32)


@register_serializable
class ReleasedCode(Float32Layer):
    """`release_codes` as a layer, for `predictor` and `export`. See `ReleasePolicy`."""

    def __init__(
        self,
        encoder: StochasticEncoder,
        weights_digest: str | None = None,
        erasure_probability: float = 0.0,
        mean_code: Sequence[float] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = encoder
        self.weights_digest = weights_digest
        self.erasure_probability = erasure_probability
        self.mean_code = list(mean_code)
        # TensorFlow's XLA has no operations for entropy, and drops assertions.
        self.supports_jit = keras.backend.backend() == "jax"

    def build(self, input_shape: Nest) -> None:
        if not self.encoder.built:
            self.encoder.build(input_shape)

    def call(self, x: Nest) -> Tensor:
        policy = ReleasePolicy(self.weights_digest, self.erasure_probability, tuple(self.mean_code))
        return release_codes(self.encoder, x, policy)

    def compute_output_shape(self, input_shape: Nest) -> tuple[int | None, ...]:
        return self.encoder.compute_output_shape(input_shape)
