"""Scales the default β to the task loss: to its number of terms, and to the target variance."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from mine_ib.bottleneck.beta_state import BetaState
from mine_ib.data import batching
from mine_ib.layers.likelihood import Likelihood, count_loss_terms
from mine_ib.layers.target_scale import TargetScale, compute_target_scaling, find_linear_head
from mine_ib.utils.tensors import Nest, Tensor, to_numpy

SAMPLE_COUNT = 2000
"""The number of a dataset's first samples that estimate the target variance, to about 3%."""

MASK_SAMPLE_COUNT = 128
"""The approximate number of samples whose outputs estimate the unmasked fraction."""

MAX_MASK_BATCHES = 8
"""The batches from which those samples are taken. Each needs an uncompiled call of the model."""


def is_normalized(loss: Any, output: Nest) -> bool:
    """Whether `loss` is one log-likelihood term per sample, so that no labels need to be read."""
    family = Likelihood.from_loss(loss, output).family
    return bool(family) and len(output.shape) == 2 and (family != "binary" or output.shape[1] == 1)


def normalize_loss(
    loss: Any,
    label_batches: list[Nest],
    output: Nest,
    beta_state: BetaState,
    target_scale: TargetScale | None,
    unmasked_fraction: float = 1.0,
) -> None:
    """Scale the default β, and standardize regression targets.

    Args:
        loss: The compiled task loss.
        label_batches: Training labels, as arrays.
        output: The model's symbolic output.
        beta_state: Receives the loss normalizer and the scaled β.
        target_scale: Receives the mean and standard deviation of the targets, unless it is None.
        unmasked_fraction: The fraction of the output's positions that the loss averages over.
    """
    if keras.tree.is_nested(output) or not all(isinstance(a, np.ndarray) for a in label_batches):
        return
    width = output.shape[-1]
    is_likelihood = Likelihood.from_loss(loss, output).family
    if not is_likelihood and width and label_batches[0][0].size % width == 0:
        targets = np.concatenate([batch.reshape(-1, width) for batch in label_batches])
        scaling = compute_target_scaling(loss, targets.astype(float))
        if scaling is not None:
            offset, scale, normalizer = scaling
            beta_state.set_loss_normalizer(normalizer)
            if target_scale is not None:
                target_scale.offset.assign(offset.astype("float32"))
                target_scale.scale.assign(scale)
    term_count = count_loss_terms(loss, label_batches, output, unmasked_fraction)
    if term_count > 1:
        beta_state.scale_default_beta(term_count)


def estimate_unmasked_fraction(
    compute_mask: Callable[[Nest], Tensor], batches: list[Nest]
) -> float:
    """The mean of `compute_mask` on evenly spaced rows of `batches`, or 1 if it returns None."""
    batches = [batching.to_arrays(batch) for batch in batches[:MAX_MASK_BATCHES]]
    stride = math.ceil(sum(map(batching.count_rows, batches)) / MASK_SAMPLE_COUNT)
    masks = []
    for batch in batches:
        mask = compute_mask(batching.to_dense(batching.take_rows(batch, slice(0, None, stride))))
        if mask is None:
            return 1.0
        masks.append(to_numpy(mask))
    return float(np.concatenate(masks, axis=None).mean())


def has_untrained_linear_head(decoder: keras.layers.Layer) -> bool:
    """A head with a nonzero bias has been trained, so its output already has the targets' scale."""
    head = find_linear_head(decoder)
    return head is not None and not (head.use_bias and head.bias.numpy().any())
