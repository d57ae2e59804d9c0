"""Selects XLA and the steps per execution for each call, where they are faster and safe."""

import math
import warnings
from typing import Any, NamedTuple

import keras

from mine_ib.training import step_fusion
from mine_ib.training.callback_utils import flatten_callbacks, has_batch_hooks
from mine_ib.training.fit_options import FitOptions
from mine_ib.utils.keras_internals import flatten_layers, resolve_auto_jit_compile

COMPILE_THRESHOLD = 1000
"""The number of steps from which XLA saves more time than it takes to compile. Both times grow
with the step's operation count, so one threshold suits any dense network."""

TRACE_THRESHOLD = 10
"""The number of eager steps on TensorFlow that take as long as tracing and optimising the step."""

ASSUMED_BATCH_SIZE = 128
"""Stands in for a dataset's unknown batch size, to limit the memory of its fused batches."""

REFERENCE_BATCH_SIZE = 512
"""XLA saves more on a larger batch, which counts as one step for each this many samples."""

MIN_FUSED_STEPS = 4
"""A shorter loop saves too little of the overhead per call."""


class ExecutionConfig(NamedTuple):
    """How one call runs. Each value has its own compiled functions.

    Attributes:
        fused_batch_size: The batch size of one step, if several steps are fused.
        fused_steps: The number of steps in one compiled loop.
        fuses_batches: Whether the `steps_per_execution` batches of a dataset run in one loop.
        is_eager: Whether the test step runs without tracing.
    """

    steps_per_execution: int
    jit_compile: bool
    fused_batch_size: int | None = None
    fused_steps: int = 1
    fuses_batches: bool = False
    is_eager: bool = False


def select_steps_per_execution(
    callbacks: Any, *step_counts: int | None, maximum: int = step_fusion.MAX_STEPS
) -> int:
    """Return the largest value that divides `step_counts` and skips no batch hook."""
    has_hooks = any(map(has_batch_hooks, flatten_callbacks(callbacks)))
    if keras.backend.backend() != "tensorflow" or has_hooks:
        return 1
    divisor = math.gcd(*filter(None, step_counts))
    return max(n for n in range(1, maximum + 1) if divisor % n == 0)


def count_fused_steps(options: FitOptions) -> int:
    """Return the number of steps of this `fit` that can run as one loop inside XLA."""
    if (
        not options.has_arrays
        or options.validation_steps
        or options.shuffle == "batch"
        or isinstance(options.callbacks, keras.callbacks.CallbackList)
        or any(
            has_batch_hooks(callback) or isinstance(callback, keras.callbacks.ProgbarLogger)
            for callback in flatten_callbacks(options.callbacks)
        )
        or keras.distribution.distribution() is not None
    ):
        return 1
    sample_size = sum(math.prod(leaf.shape[1:]) for leaf in keras.tree.flatten(options.x))
    max_steps = step_fusion.count_max_steps(options.array_batch_size * sample_size)
    steps = min(options.epoch_steps, options.epoch_rows // options.array_batch_size)
    return max((n for n in range(MIN_FUSED_STEPS, max_steps + 1) if steps % n == 0), default=1)


def count_fused_batches(options: FitOptions, maximum: int) -> int:
    """Return the number of batches of a `tf.data.Dataset` that can run as one loop inside XLA."""
    specs = keras.tree.flatten(getattr(options.x, "element_spec", None))
    if not hasattr(options.x, "prefetch") or not all(map(_is_static_numeric, specs)):
        return 1
    value_count = sum(
        math.prod(ASSUMED_BATCH_SIZE if size is None else size for size in spec.shape)
        for spec in specs
    )
    maximum = min(maximum, step_fusion.count_max_steps(value_count))
    step_counts = (options.steps_per_epoch, options.validation_steps)
    return select_steps_per_execution(options.callbacks, *step_counts, maximum=maximum)


def is_xla_beneficial(model: keras.Model, x: Any, steps: float = math.inf) -> bool:
    """Whether to compile `model` with XLA for `steps` steps on `x`.

    This is Keras's choice, extended on TensorFlow to the CPU from `COMPILE_THRESHOLD` steps.
    """
    backend = keras.backend.backend()
    if backend == "torch" or model.run_eagerly or not _is_xla_allowed(model):
        return False
    if backend != "tensorflow":
        return True
    if not all(map(_is_static_numeric, keras.tree.flatten(getattr(x, "element_spec", x)))):
        return False
    has_convolution = any("Conv" in type(layer).__name__ for layer in flatten_layers(model))
    has_accelerator = resolve_auto_jit_compile(model)
    return has_accelerator or (steps >= COMPILE_THRESHOLD and not has_convolution)


def _is_xla_allowed(model: keras.Model) -> bool:
    """Keras disables XLA for some layers, for several replicas, and under op determinism."""
    previous = model.jit_compile
    with warnings.catch_warnings(action="ignore"):
        model.jit_compile = True
        is_allowed = model.jit_compile
        model.jit_compile = previous
    return is_allowed


def _is_static_numeric(leaf: Any) -> bool:
    """XLA recompiles for each shape, and supports no string, ragged or sparse tensors."""
    if not hasattr(leaf, "shape") or getattr(leaf.shape, "rank", 0) is None:
        return False  # A generator or a loader has no static shape.
    dtype = str(getattr(leaf, "dtype", "")).lower()
    type_name = type(leaf).__name__.lower() + type(leaf).__module__
    is_text = "str" in dtype or dtype[:2] in ("<u", "|s", "ob")
    is_composite = "ragged" in type_name or "sparse" in type_name
    return not (is_text or is_composite or None in tuple(leaf.shape)[1:])
