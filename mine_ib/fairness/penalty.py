"""The penalty on I(Z;S). It requires no adversary, because the density of the code is known."""

from typing import Any

import numpy as np
from keras import ops

from mine_ib.fairness.groups import MAX_STRATA
from mine_ib.layers.encoders import Code
from mine_ib.ops import gaussian, mi_bounds
from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.tensors import Tensor, assign_if

EPSILON = 1e-20
"""Added to denominators that are zero for an empty stratum."""


def _to_one_hot(strata: Tensor) -> Tensor:
    """The indicator matrix of a float32 column of stratum indices."""
    return ops.cast(ops.equal(strata, ops.arange(MAX_STRATA, dtype="float32")), "float32")


class AttributePenalty(Float32Layer):
    """I(Z;S) = E[KL(p(s|z) ‖ p(s))], where p(z|s) is the mixture of the posteriors of group s.

    p(s) is the group's fraction of the training set. The mixtures include each code's source
    posterior, so the estimate is biased upwards and separating all codes cannot lower it. A replay
    buffer of recent posteriors supplements groups that are rare in the batch. With labels, a
    stratum is a group within a class, and each code is compared among the strata of its class.

    Args:
        latent_dim: The dimension of the code.
    """

    MAX_CODES = 128
    """The number of codes at which the mixtures are compared, for a cost linear in the batch."""

    BUFFER_SIZE = 512
    """The number of slots of the replay buffer, which are divided evenly among the strata."""

    MAX_CANDIDATES = 1024
    """The samples of a batch that can enter the buffer. It limits the cost of an update."""

    BUFFER_DECAY = 0.8
    """The decay of a buffered posterior's weight per step. The encoder would exploit older ones."""

    MIN_BUFFER_WEIGHT = 1e-6
    """Prevents the weight of a rare stratum's posteriors from underflowing to zero."""

    MAX_LOG_RATIO = 30.0
    """The clip on log density ratios, which keeps their sums and gradients finite in float32."""

    def __init__(self, latent_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.latent_dim = latent_dim
        self.priors = self.add_state("priors", (MAX_STRATA, MAX_STRATA))
        self.stratum_weights = self.add_state("stratum_weights", (MAX_STRATA,))
        # Each stratum has a ring buffer. For each slot: its stratum, and its index in that ring.
        self.slots = self.add_state("slots", (2, self.BUFFER_SIZE))
        # For each slot: the posterior's mean, its standard deviation, and its weight.
        self.buffer = self.add_state("buffer", (self.BUFFER_SIZE, 2 * latent_dim + 1))
        self.write_indices = self.add_state("write_indices", (MAX_STRATA,))
        self.group_count = self.add_state("group_count")
        self.built = True

    def configure_groups(self, counts: np.ndarray, is_balanced: bool) -> None:
        """Set the priors and the layout of the buffer.

        Args:
            counts: The training samples in each stratum, of shape (classes, groups).
            is_balanced: Weight all strata equally, as a bound on the gap between any two requires.
        """
        sizes = np.sign(counts) if is_balanced else counts
        fractions = sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1)
        priors = np.kron(np.eye(len(counts)), np.ones((counts.shape[1],) * 2)) * fractions.ravel()
        weights = (sizes / sizes.sum()) / np.maximum(counts / counts.sum(), 1e-9)
        self.group_count.assign(float(counts.shape[1]))
        padding = (0, MAX_STRATA - counts.size)
        self.priors.assign(np.pad(priors, padding).astype("float32"))
        self.stratum_weights.assign(np.pad(weights.ravel(), padding).astype("float32"))
        ring_indices, strata = np.divmod(np.arange(self.BUFFER_SIZE), counts.size)
        self.slots.assign(np.array([strata, ring_indices], "float32"))

    def call(self, code: Code, groups: Tensor, training: bool = False) -> Tensor:
        """The penalty in nats. It is conditional on the class if `code.y` holds labels."""
        strata = ops.reshape(ops.cast(groups, "float32"), (-1, 1))
        if code.y is not None:
            is_one_hot = len(code.y.shape) == 2 and code.y.shape[1] > 1
            labels = ops.cast(ops.argmax(code.y, axis=1) if is_one_hot else code.y, "float32")
            strata = strata + self.group_count * ops.reshape(labels, (-1, 1))
        membership = _to_one_hot(strata)
        counts = ops.sum(membership, axis=0)
        buffer = ops.copy(self.buffer)
        buffer_membership = _to_one_hot(self.slots[0][:, None]) * buffer[:, -1:]
        buffer_counts = ops.sum(buffer_membership, axis=0)
        supplement = ops.relu(buffer_counts - counts)

        z = code.z[: self.MAX_CODES]
        log_q = gaussian.compute_log_density(code.noise, code.stddev)[: self.MAX_CODES, None]

        def sum_ratios(z: Tensor, mean: Tensor, stddev: Tensor, weights: Tensor) -> Tensor:
            log_densities = gaussian.compute_overlapping_log_density(z, mean, stddev)
            log_ratios = ops.minimum(log_densities - ops.stop_gradient(log_q), self.MAX_LOG_RATIO)
            return ops.matmul(ops.exp(log_ratios), weights)

        batch_sums = sum_ratios(z, code.mean, code.stddev, membership)
        buffer_mean = buffer[:, : self.latent_dim]
        buffer_stddev = ops.where(buffer[:, -1:] > 0, buffer[:, self.latent_dim : -1], 1.0)
        buffer_sums = sum_ratios(
            ops.stop_gradient(z), buffer_mean, buffer_stddev, buffer_membership
        )
        sums = batch_sums + buffer_sums * supplement / (buffer_counts + EPSILON)
        # Buffered posteriors have no gradient, so the gradient is that of the batch's mixtures.
        mixtures = mi_bounds.replace_gradient(
            sums / (counts + supplement + EPSILON), batch_sums / ops.maximum(counts, 1.0)
        )

        code_membership = membership[: self.MAX_CODES]
        priors = ops.matmul(code_membership, self.priors) * ops.sign(counts + supplement)
        priors = priors / (ops.sum(priors, axis=1, keepdims=True) + EPSILON)
        ratios = mixtures / (ops.sum(priors * mixtures, axis=1, keepdims=True) + EPSILON)
        divergences = ops.sum(priors * ratios * ops.log(ratios + 1e-6), axis=1)
        if training:
            self._update_buffer(code, membership[: self.MAX_CANDIDATES], buffer)
        return ops.mean(ops.sum(code_membership * self.stratum_weights, axis=1) * divergences)

    def _update_buffer(self, code: Code, membership: Tensor, buffer: Tensor) -> None:
        """Overwrite each stratum's oldest slots with its first samples, and decay the others."""
        slot_strata = ops.cast(self.slots[0], "int32")
        ring_size = ops.max(self.slots[1]) + 1.0
        # A slot receives the sample whose 1-based rank within the stratum equals `slot_ranks`.
        offsets = self.slots[1] - ops.take(self.write_indices, slot_strata)
        slot_ranks = ops.mod(offsets, ring_size) + 1.0
        ranks = ops.transpose(ops.cumsum(membership, axis=0) * membership)
        is_assigned = ops.equal(ops.take(ranks, slot_strata, axis=0), slot_ranks[:, None])
        entries = ops.concatenate([code.mean, code.stddev, ops.ones_like(code.mean[:, :1])], axis=1)
        written = ops.matmul(ops.cast(is_assigned, "float32"), entries[: self.MAX_CANDIDATES])
        weights = buffer[:, -1:]
        weights = ops.maximum(
            self.BUFFER_DECAY * weights, self.MIN_BUFFER_WEIGHT * ops.sign(weights)
        )
        decayed = ops.concatenate([buffer[:, :-1], weights], axis=1)
        updated = ops.where(written[:, -1:] > 0, written, decayed)
        assign_if(ops.isfinite(ops.sum(written)), self.buffer, updated)
        next_indices = self.write_indices + ops.sum(membership, axis=0)
        self.write_indices.assign(ops.mod(next_indices, ring_size))
