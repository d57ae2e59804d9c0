"""Counter-based random numbers that are fast inside a compiled step.

Under TensorFlow's XLA on a CPU, `keras.random.normal` takes 50 ns per number, which is a quarter of
a training step. Hashing a counter takes 4 ns, and gives the same numbers on every backend.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.checks import check_count
from mine_ib.utils.tensors import Tensor

_QUANTILE_COEFFICIENTS = (
    (3.51728466e-05, 9.08042604e-04, 0.0109354769, 0.0839074625, 0.432063625, 1.25331415),
    (1.33283366e-06, 1.8172966e-04, 0.00185070579, 0.0322022336, 0.0829377583, 1.0),
)
"""Numerator and denominator of a minimax rational fit of √2·erfinv(x)/x in w = -log(1 - x²)."""

_WORD_DTYPE, _COUNTER_DTYPE = {"tensorflow": ("uint32", "int64"), "jax": ("uint32", "uint32")}.get(
    keras.backend.backend(), ("int32", "int32")
)
"""TensorFlow runs int32 arithmetic on the host even with a GPU. PyTorch lacks uint32 arithmetic."""


def _apply_xorshift(x: Tensor, bits: int) -> Tensor:
    shifted = ops.right_shift(x, ops.convert_to_tensor(bits, _WORD_DTYPE))
    if _WORD_DTYPE == "int32":
        shifted = ops.bitwise_and(shifted, (1 << (32 - bits)) - 1)
    return ops.bitwise_xor(x, shifted)


def _hash_words(x: Tensor) -> Tensor:
    """A bijection of the 32-bit integers, with constants from Wellons's hash prospector."""
    x = _apply_xorshift(x, 16) * 0x21F0AAAD
    x = _apply_xorshift(x, 15) * 0x735A2D97
    return _apply_xorshift(x, 15)


def _sample_signed_uniform(shape: Sequence[Any], generator: keras.random.SeedGenerator) -> Tensor:
    """Uniform on 2²³ points, symmetric and strictly inside (-1, 1)."""
    state = ops.cast(generator.next(), _WORD_DTYPE)
    first_key = _hash_words(_hash_words(state[:1]) + state[1:])
    second_key = _hash_words(first_key + state[:1])
    counter = ops.cast(ops.arange(math.prod(shape), dtype=_COUNTER_DTYPE), _WORD_DTYPE)
    bits = _hash_words(ops.bitwise_xor(_hash_words(counter + first_key), second_key))
    high_bits = ops.cast(ops.right_shift(bits, ops.convert_to_tensor(9, _WORD_DTYPE)), "float32")
    signed = ops.where(high_bits < 2**22, high_bits, high_bits - 2**23)
    return ops.reshape((signed + 0.5) / 2**22, shape)


def sample_uniform(shape: Sequence[Any], generator: keras.random.SeedGenerator) -> Tensor:
    return 0.5 + 0.5 * _sample_signed_uniform(shape, generator)


def sample_normal(shape: Sequence[Any], generator: keras.random.SeedGenerator) -> Tensor:
    return compute_normal_quantile(_sample_signed_uniform(shape, generator))


def compute_normal_quantile(x: Tensor) -> Tensor:
    """√2·erfinv(x) for |x| <= 1 - 2⁻²³, to float32's precision."""
    w = -ops.log((1.0 - x) * (1.0 + x))
    numerator, denominator = (
        functools.reduce(lambda total, coefficient: total * w + coefficient, polynomial)
        for polynomial in _QUANTILE_COEFFICIENTS
    )
    return x * numerator / denominator


def make_seed_generator(seed: int | None) -> keras.random.SeedGenerator:
    """A seed generator. With `seed=None` it is seeded from OS entropy, not from a global seed."""
    rng = np.random.default_rng(None if seed is None else check_count("seed", seed, 0))
    generator = keras.random.SeedGenerator(0)
    generator.state.assign(rng.integers(2**30, size=2).astype(generator.state.dtype))
    return generator


def sample_from_entropy(mean: np.ndarray, stddev: np.ndarray) -> np.ndarray:
    """Gaussian samples seeded from OS entropy, so no seed, saved file or fork reproduces them.

    They are float64: the low bits of a float32 sum would reveal the mean.
    """
    return np.random.default_rng().normal(mean, stddev)


class ReplicaSeedGenerator(keras.random.SeedGenerator):
    """A seed generator that gives each replica of a `tf.distribute` strategy different seeds.

    The state stays equal on all replicas. Replica 0 gets the seeds of a plain `SeedGenerator`.
    """

    REPLICA_STRIDE = 1_000_003
    """Larger than the offsets between the seeds of one model's generators."""

    def next(self, ordered: bool = True) -> Tensor:
        seed = super().next(ordered)
        if keras.backend.backend() != "tensorflow":
            return seed
        context = importlib.import_module("tensorflow").distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return seed
        replica_index = ops.cast(context.replica_id_in_sync_group, seed.dtype)
        return seed + replica_index * ops.convert_to_tensor([self.REPLICA_STRIDE, 0], seed.dtype)


class NoiseSource(Float32Layer):
    """Separate seed generators for training and evaluation, so evaluation cannot alter training."""

    EVALUATION_SEED_OFFSET = 7919
    """Separates the evaluation seed from the consecutive seeds of other layers."""

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = seed
        self.training_generator = ReplicaSeedGenerator(seed)
        evaluation_seed = None if seed is None else seed + self.EVALUATION_SEED_OFFSET
        self.evaluation_generator = ReplicaSeedGenerator(evaluation_seed)
        self.built = True

    def get_seed_generator(self, training: bool | None) -> keras.random.SeedGenerator:
        return self.training_generator if training else self.evaluation_generator

    def get_training_state(self) -> np.ndarray:
        """The seed and the counter of the training generator."""
        return ops.convert_to_numpy(self.training_generator.state).astype(np.uint32)

    def reset_evaluation_generator(self) -> None:
        """Reset the counter of the evaluation generator, so that evaluations are repeatable."""
        state = self.evaluation_generator.state
        state.assign(ops.convert_to_numpy(state) * [1, 0])
