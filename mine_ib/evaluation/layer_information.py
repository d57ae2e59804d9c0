"""Rate and relevance bounds for each layer of any trained model, under added Gaussian noise."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from mine_ib.data import batching, input_checks
from mine_ib.data.labels import to_class_indices
from mine_ib.evaluation import class_mixtures, gaussian_rate
from mine_ib.evaluation.information import MAX_ROWS, check_group_count, find_evaluation_groups
from mine_ib.evaluation.relevance import compute_self_information
from mine_ib.ops.statistics import compute_interval
from mine_ib.utils.checks import check_count, check_number
from mine_ib.utils.keras_internals import flatten_layers
from mine_ib.utils.tensors import to_numpy, to_tensors

if TYPE_CHECKING:
    import pandas as pd

MAX_DIRECTIONS = 48
"""The principal directions of a layer that get tight bounds. The rest get a capacity bound."""

PCA_SAMPLES = 1000
"""The samples that determine those directions. Their outputs are held in memory at once."""

BATCH_SIZE = 500
"""The batch size of the forward passes, each of which holds every layer's output."""

RELEVANCE_DRAWS = 4000
"""The Monte Carlo codes for the relevance bounds, over all classes."""

MAX_CLASSES = 1000
"""Labels with more distinct values are rejected as continuous."""

_LOSSLESS_LAYERS = (
    "InputLayer",
    "Flatten",
    "Reshape",
    "Permute",
    "Dropout",
    "Rescaling",
    "Identity",
)
"""Layers that are invertible in inference mode, and so are skipped by default."""


def layer_information(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    noise: float = 0.25,
    layers: Sequence[str] | None = None,
    groups: Any = None,
    max_rows: int = 10_000,
    seed: int = 0,
) -> pd.DataFrame:
    """Bound I(X;T) and I(T;Y), where T is a layer's output plus Gaussian noise.

    Without noise, a layer of continuous inputs would have no finite rate. The bounds depend on
    `noise`, so a later layer can have a higher rate than an earlier one.

    Args:
        model: Any Keras model or layer. It runs in inference mode, and is left unchanged.
        x: Held-out inputs, as arrays.
        y: Their classes, as labels or indicators. Without them only the rate is bounded.
        noise: The noise's standard deviation, as a fraction of the root mean square distance of a
            layer's outputs from their mean. No layer's rate can then exceed 1 / (2·noise²) nats.
        layers: The names of the layers. By default all leaf layers that can lose information.
        groups: Ids of dependent rows, as in `InformationBottleneck.information`.
        max_rows: At most this many random rows are used.
        seed: The seed of the noise.

    Returns:
        One row per layer, in call order: `units`, `rate_lower`, `rate_upper`, and with
        classes `relevance_lower` and `relevance_upper`. They are in nats, each widened by two
        standard errors. `saturated` marks a lower bound within one nat of its cap, log(groups).

    Example:
        >>> network = keras.Sequential([keras.layers.Dense(8, "tanh", name="hidden")])
        >>> x = np.random.default_rng(0).standard_normal((300, 2))
        >>> list(mine_ib.layer_information(network, x, x[:, 0] > 0).index)
        ['hidden']
    """
    import pandas as pd

    check_number("noise", noise, above=True)
    x = batching.to_keras_input(x)
    if not input_checks.is_array_data(x):
        raise TypeError(
            "`x` must be arrays. Extract a few thousand held-out rows from the dataset."
        )
    input_checks.check_finite(x=x)
    rng = np.random.default_rng(check_count("seed", seed, 0))
    x = batching.to_arrays(x)
    classes = None if y is None else _check_classes(y, batching.count_rows(x))
    summary = batching.StreamSummary()
    for batch in batching.iterate_batches(x, classes, 4000):
        summary.add_batch(*batch)
    sample_groups = find_evaluation_groups(summary, groups)[0]
    max_rows = min(check_count("max_rows", max_rows), MAX_ROWS)
    indices = rng.permutation(len(sample_groups.ids))[:max_rows]
    group_ids = sample_groups.ids[indices]
    rate_cap = math.log(check_group_count(group_ids))
    channels = _compute_channels(model, batching.take_rows(x, indices), layers, noise)
    table = {}
    for name, (units, mean, residual_capacity) in channels.items():
        posterior = mean, np.ones_like(mean)
        lower, upper = gaussian_rate.compute_gaussian_rates(
            *posterior, group_ids, rng, sample_groups.is_time_ordered
        ).compute_bounds(group_ids)
        rate_lower, rate_upper = compute_interval(lower, upper)
        rate_upper += residual_capacity
        row = {"units": units, "rate_lower": rate_lower, "rate_upper": rate_upper}
        if classes is not None:
            row["relevance_lower"], relevance_upper = class_mixtures.compute_relevance_interval(
                posterior, classes[indices], group_ids, RELEVANCE_DRAWS, rng
            )
            entropy = compute_self_information(classes).mean()
            row["relevance_upper"] = min(relevance_upper + residual_capacity, rate_upper, entropy)
        table[name] = row | {"saturated": lower.value > rate_cap - 1}
    return pd.DataFrame.from_dict(table, "index").rename_axis("layer")


def _check_classes(y: Any, row_count: int) -> np.ndarray:
    values, classes = np.unique(to_class_indices(y), return_inverse=True)
    if len(classes) != row_count or len(values) > min(MAX_CLASSES, row_count / 2):
        raise ValueError(
            f"`y` must hold one class for each of {row_count:,} rows: bin a continuous target, or "
            f"omit `y`. Received: {len(classes):,} rows with {len(values):,} distinct values"
        )
    return classes


def _compute_channels(
    model: keras.Model, x: Any, names: Sequence[str] | None, noise: float
) -> dict[str, tuple[int, np.ndarray, float]]:
    """Describe each layer's noisy output as a Gaussian channel.

    Returns:
        For each layer: its number of units, its principal coordinates divided by the noise's
        standard deviation, and the Gaussian channel capacity of the other directions.
    """
    from sklearn.utils.extmath import randomized_svd

    pca_inputs = batching.to_dense(batching.take_rows(x, slice(PCA_SAMPLES)))
    bases = {}
    for name, outputs in _collect_outputs(model, pca_inputs, names).items():
        center = outputs.mean(axis=0)
        if len(center) > MAX_DIRECTIONS:
            vectors = randomized_svd(outputs - center, MAX_DIRECTIONS, n_iter=2, random_state=0)[2]
        else:
            vectors = np.eye(len(center), dtype="float32")
        bases[name] = center, vectors.T
    projections: dict[str, list[np.ndarray]] = {name: [] for name in bases}
    squares = dict.fromkeys(bases, 0.0)
    sums = dict.fromkeys(bases, 0.0)
    for batch, _ in batching.iterate_batches(x, None, BATCH_SIZE):
        for name, outputs in _collect_outputs(model, batch, names).items():
            centered = outputs - bases[name][0]
            projections[name].append(centered @ bases[name][1])
            squares[name] += np.square(centered, dtype=float).sum()
            sums[name] += centered.sum(axis=0, dtype=float)
    channels = {}
    for name, (center, _) in bases.items():
        coordinates = np.concatenate(projections[name]).astype(float)
        count, rank = coordinates.shape
        total_variance = squares[name] / count - np.sum(np.square(sums[name] / count))
        noise_variance = noise**2 * total_variance or 1.0
        residual_dim = len(center) - rank
        residual_variance = max(total_variance - coordinates.var(axis=0).sum(), 0.0)
        signal_to_noise = residual_variance / (max(residual_dim, 1) * noise_variance)
        capacity = 0.5 * residual_dim * math.log1p(signal_to_noise)
        channels[name] = len(center), coordinates / math.sqrt(noise_variance), capacity
    return channels


def _collect_outputs(
    model: keras.Model, batch: Any, names: Sequence[str] | None
) -> dict[str, np.ndarray]:
    """Each layer's output as a matrix. A layer's second call has the key "name #2", and so on."""
    inputs = to_tensors(batch)
    count = batching.count_rows(batch)
    if not model.built:
        model(inputs)
    all_layers = flatten_layers(model)
    all_names = [layer.name for layer in all_layers]
    unknown_names = set(names or ()) - set(all_names)
    if unknown_names:
        raise ValueError(f"No layer is named {unknown_names.pop()!r}. The layers: {all_names}")
    outputs: dict[str, np.ndarray] = {}
    call_counts: Counter[str] = Counter()

    def record_output(name: str, output: Any) -> None:
        leaves = keras.tree.flatten(output)
        arrays = to_numpy([t for t in leaves if tuple(getattr(t, "shape", ()))[:1] == (count,)])
        if arrays and arrays[0].dtype.kind in "biufV":  # NumPy's kind of bfloat16 is "V".
            call_counts[name] += 1
            key = name if call_counts[name] == 1 else f"{name} #{call_counts[name]}"
            outputs[key] = np.hstack([a.reshape(count, -1).astype("float32") for a in arrays])
            if not np.isfinite(outputs[key]).all():
                raise ValueError(f"The output of layer {name!r} is not finite.")

    with contextlib.ExitStack() as stack:
        for layer in all_layers:
            is_leaf = len(flatten_layers(layer)) == 1
            is_default = is_leaf and type(layer).__name__ not in _LOSSLESS_LAYERS
            if layer.name in names if names else is_default:
                stack.enter_context(_install_output_hook(layer, record_output))
        model(inputs, training=False)
    if not outputs:
        raise ValueError("No layer of `model` returned one output per row.")
    return outputs


@contextlib.contextmanager
def _install_output_hook(
    layer: keras.layers.Layer, hook: Callable[[str, Any], None]
) -> Iterator[None]:
    """Within this context, pass the name and each output of `layer` to `hook`."""
    call = layer.call
    has_instance_call = "call" in vars(layer)

    def call_with_hook(*args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        hook(layer.name, output)
        return output

    vars(layer)["call"] = call_with_hook
    try:
        yield
    finally:
        del vars(layer)["call"]
        if has_instance_call:
            vars(layer)["call"] = call
