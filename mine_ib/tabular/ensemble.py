"""The layers of the table backbone, which outputs class logits or a predicted target.

The optimal code of a row depends only on p(y|x). The backbone estimates that distribution, and the
bottleneck head compresses the estimate. Stored files hold the names of the constructor arguments
and sublayer attributes of these classes, and their variables by position.
"""

import itertools
from typing import Any

import numpy as np
from keras import ops

from mine_ib.data.preprocessing import INDICATOR, LINE, RAMP
from mine_ib.ops.mlp import Weights
from mine_ib.saving.serialization import Float32Layer, register_serializable
from mine_ib.tabular.trend import LinearTrend
from mine_ib.utils.tensors import Tensor

FOLD_COUNT = 5
"""The cross-validation folds. An ensemble has a linear model and an MLP for each."""

MAX_CENTERING_ROWS = 4000
"""The subsample that estimates the feature means, to within 2% of a standard deviation."""

MAX_BATCH_VALUES = 2**21
"""The expanded features or scores in one batch of inference, which bounds its memory."""

MIN_RAMP_COUNT = 12
MAX_RAMP_WIDTH = 4
"""A ramp covers up to this many bins, as long as `MIN_RAMP_COUNT` ramps of the number remain."""

MIN_HAT_ROWS = 5
"""A value in fewer rows gets no hat function, because its weight could only overfit."""

_UNBOUNDED = 1e30


def build_layout(
    features: np.ndarray, matrix: np.ndarray | None, ramp_widths: np.ndarray | int = 1
) -> np.ndarray:
    """The parameters of a `FeatureExpansion`.

    Args:
        features: Rows of the preprocessor's basis table.
        matrix: The preprocessed rows on which the features are centred, if any.
        ramp_widths: The number of bins over which each ramp rises.
    """
    column, form, shift = features.T[:3]
    low = np.select([form == LINE, form == RAMP], [-_UNBOUNDED, 0], -1)
    high = np.where(form == LINE, _UNBOUNDED, ramp_widths)
    mean = np.zeros(len(form))
    layout = np.array([column, shift, low, high, form == INDICATOR, form != RAMP, mean], "float32")
    if matrix is not None:
        subsample = matrix[:: len(matrix) // MAX_CENTERING_ROWS + 1]
        layout[-1] = expand_features(layout, subsample).mean(axis=0, dtype=float)
    return layout


def convert_ramps_to_hats(features: np.ndarray) -> np.ndarray:
    """Replace each ramp by a hat function at its upper knot, with which one value moves alone."""
    return features + np.outer(features[:, 1] == RAMP, [0, INDICATOR - RAMP, 1, 0])


def build_multiscale_layout(features: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """As `build_layout`, but a number with many bins gets wide ramps, and hats at frequent values.

    Adjacent narrow ramps are nearly collinear, so that gradient descent would need thousands of
    steps to separate the effect of one value.
    """
    column, form, shift, _ = features.T
    bin_counts = np.bincount(column, form == RAMP).astype(int)[column]
    widths = np.where(form == RAMP, np.clip(bin_counts // MIN_RAMP_COUNT, 1, MAX_RAMP_WIDTH), 1)
    is_kept = shift % widths == 0
    hat_features = convert_ramps_to_hats(features[widths > 1])
    knot_counts = np.zeros(len(hat_features))
    for index in np.unique(hat_features[:, 0]):
        is_hat, values = hat_features[:, 0] == index, matrix[:, index]
        counts = np.bincount(values[values % 1 == 0].astype(int), minlength=is_hat.sum() + 1)
        knot_counts[is_hat] = counts[1:]
    hats = build_layout(hat_features[knot_counts >= MIN_HAT_ROWS], matrix)
    hats[5] = 0  # The linear models do not read them.
    return np.hstack([build_layout(features[is_kept], matrix, widths[is_kept]), hats])


def expand_features(layout: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The output of a `FeatureExpansion` with this `layout`, in NumPy."""
    column, shift, low, high, is_indicator, _, mean = layout
    values = matrix.take(column.astype(int), axis=1)
    values -= shift
    np.minimum(np.maximum(values, low, out=values), high, out=values)
    np.subtract(1, np.abs(values), out=values, where=is_indicator > 0)
    values -= mean
    return values


class FeatureExpansion(Float32Layer):
    """Expands the matrix of `TabularPreprocessor` into centred features.

    A feature is a standardised value, one segment of a piecewise-linear encoding, or an indicator.
    `layout` holds the result of `build_layout`. In older files it ends with columns of padding.

    Args:
        feature_count: The number of outputs.
    """

    def __init__(self, feature_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.feature_count = feature_count
        self.layout = self.add_state("layout", (7, feature_count))
        self.built = True

    @property
    def linear_mask(self) -> Tensor:
        """1 for the linear models' features. 0 for piecewise-linear segments and for padding."""
        return self.layout[5]

    def call(self, matrix: Tensor) -> Tensor:
        column, shift, low, high, is_indicator, _, mean = ops.unstack(self.layout.value, 7)
        shifted = ops.take(ops.cast(matrix, "float32"), ops.cast(column, "int32"), axis=1) - shift
        clipped = ops.minimum(ops.maximum(shifted, low), high)
        return ops.where(is_indicator > 0, 1.0 - ops.abs(clipped), clipped) - mean


@register_serializable
class FoldEnsemble(Float32Layer):
    """A blend of five linear models and five MLPs, each trained with one fold held out.

    Args:
        features: The number of outputs of `FeatureExpansion`.
        outputs: The number of classes, or 1 for a regression.
        hidden: The widths of each MLP's hidden layers.
    """

    STORED_NAME = "TableScorer"

    def __init__(self, features: int, outputs: int, hidden: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.features = features
        self.outputs = outputs
        self.hidden = tuple(hidden)
        self.expansion = FeatureExpansion(features)

        def add_zeros(*shape: int) -> Any:
            return self.add_weight(shape=shape, initializer="zeros")

        widths = [*hidden, outputs]
        # All members read the same input, so their first layers are one matrix product.
        self.linear_kernel = add_zeros(features, FOLD_COUNT, outputs)
        self.linear_bias = add_zeros(FOLD_COUNT, 1, outputs)
        self.input_kernel = add_zeros(features, FOLD_COUNT, widths[0])
        self.kernels = [add_zeros(FOLD_COUNT, *shape) for shape in itertools.pairwise(widths)]
        self.biases = [add_zeros(FOLD_COUNT, 1, width) for width in widths]
        self.blend = self.add_state("blend", (2, FOLD_COUNT, 1, outputs))
        self.offset = self.add_state("offset", (outputs,))
        self.built = True

    @property
    def row_size(self) -> int:
        """The number of expanded features and member scores that `call` computes for one row."""
        return self.features + 2 * FOLD_COUNT * self.outputs

    def assign_members(self, linear: Weights, networks: Weights) -> None:
        """Set the weights of the linear models and of the MLPs, from the layout of `ops.mlp`."""
        kernels = [self.linear_kernel, self.input_kernel, *self.kernels]
        biases = [self.linear_bias, *self.biases]
        values = [*linear, *networks]
        for variable, value in zip(kernels + biases, values[::2] + values[1::2], strict=True):
            variable.assign(value)

    def compute_member_scores(self, matrix: Tensor) -> Tensor:
        """The scores of the linear models and of the MLPs, of shape (2, folds, rows, outputs)."""
        x = self.expansion(matrix)

        def project_inputs(kernel: Tensor) -> Tensor:
            product = ops.matmul(x, ops.reshape(kernel, (self.features, -1)))
            return ops.transpose(ops.reshape(product, (-1, *kernel.shape[1:])), (1, 0, 2))

        linear_kernel = self.linear_kernel * self.expansion.linear_mask[:, None, None]
        linear = project_inputs(linear_kernel) + self.linear_bias
        hidden = project_inputs(self.input_kernel) + self.biases[0]
        for kernel, bias in zip(self.kernels, self.biases[1:], strict=True):
            hidden = ops.matmul(ops.relu(hidden), kernel) + bias
        return ops.stack([linear, hidden])

    def call(self, matrix: Tensor, folds: Tensor = None) -> Tensor:
        """Blend all members. A row whose entry in `folds` is not -1 gets its out-of-fold score."""
        scores = self.compute_member_scores(matrix) * self.blend
        if folds is not None:
            is_held_out = ops.equal(ops.arange(FOLD_COUNT, dtype="float32")[:, None], folds)
            fold_weights = ops.where(folds < 0, 1.0, FOLD_COUNT * ops.cast(is_held_out, "float32"))
            scores *= fold_weights[..., None]
        return ops.sum(scores, axis=(0, 1)) + self.offset

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        return (input_shape[0], self.outputs)


@register_serializable
class TableBackbone(Float32Layer):
    """The frozen first stage of a table's encoder, with the metadata that restores its estimator.

    Args:
        scorer: The ensemble that predicts the target.
        group_scorer: The ensemble that predicts the sensitive attribute. The encoder uses its
            output to cancel the attribute's effect on the target's scores.
        description: JSON with the preprocessor, the classes and the estimator's parameters.
        reads_folds: Whether the matrix's last column holds the folds of `CertifiedPreprocessor`.
        trend: Extrapolates a regression's scores outside the training range.
        is_non_negative: Whether a regression had no negative training target.
    """

    def __init__(
        self,
        scorer: FoldEnsemble,
        group_scorer: FoldEnsemble | None = None,
        description: str = "",
        reads_folds: bool = False,
        trend: LinearTrend | None = None,
        is_non_negative: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scorer = scorer
        self.group_scorer = group_scorer
        self.description = description
        self.reads_folds = reads_folds
        self.trend = trend
        self.is_non_negative = is_non_negative
        self.scale = self.add_state("scale", value=1.0)
        self.built = True
        self.trainable = False

    def combine_scores(self, scores: Tensor, group_scores: Tensor = None) -> Tensor:
        """Centre and scale `scores`, and append the group probabilities, mapped to [-1, 1]."""
        if scores.shape[1] > 1:
            scores = scores - ops.mean(scores, axis=1, keepdims=True)
        group_features = [] if group_scores is None else [2 * ops.softmax(group_scores) - 1]
        return ops.concatenate([scores / self.scale, *group_features], axis=1)

    def call(self, matrix: Tensor) -> Tensor:
        if self.trend is not None:
            clipped, excess = self.trend(matrix)
            return self.combine_scores(self.scorer(clipped) + excess)
        folds = ops.cast(matrix[:, -1], "float32") if self.reads_folds else None
        ensembles = filter(None, (self.scorer, self.group_scorer))
        return self.combine_scores(*(ensemble(matrix, folds=folds) for ensemble in ensembles))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        ensembles = filter(None, (self.scorer, self.group_scorer))
        return (input_shape[0], sum(ensemble.outputs for ensemble in ensembles))
