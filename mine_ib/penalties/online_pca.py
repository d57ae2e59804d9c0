"""Online principal component analysis of the code.

The variance of a trained code lies along a few directions that are not axis-aligned, where diagonal
Gaussians fit poorly: on MNIST at β = 0.001 their rate error is 2 nats larger than in the principal
basis. A fixed number of components also makes the critic's cost almost independent of `latent_dim`.
"""

from typing import NamedTuple

import keras
from keras import ops

from mine_ib.penalties.online_mixture import compute_step_size
from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.checks import check_count
from mine_ib.utils.tensors import Tensor, assign_if, get_batch_size


class PCABasis(NamedTuple):
    """z = center + scale·(coordinates @ directionsᵀ + residual), with orthonormal directions."""

    center: Tensor
    scale: Tensor
    directions: Tensor

    def project_codes(self, z: Tensor) -> Tensor:
        return ops.matmul((z - self.center) / self.scale, self.directions)

    def project_variance(self, variance: Tensor) -> Tensor:
        """The variance of each coordinate, for independent latent dimensions of this `variance`."""
        return ops.matmul(variance / ops.square(self.scale), ops.square(self.directions))

    def decompose_codes(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates of `z` and its residual outside the principal subspace."""
        standardized = (z - self.center) / self.scale
        coordinates = ops.matmul(standardized, self.directions)
        if self.directions.shape[0] == self.directions.shape[1]:
            return coordinates, ops.zeros_like(standardized)
        return coordinates, standardized - ops.matmul(coordinates, ops.transpose(self.directions))

    def transform_moments(
        self, target: PCABasis, means: Tensor, variances: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Express diagonal Gaussians in the coordinates of `target`, a slightly rotated basis."""
        rescaled = ops.transpose(self.directions) * (self.scale / target.scale)
        transform = ops.matmul(rescaled, target.directions)
        means = ops.matmul(means, transform) + target.project_codes(self.center[None])
        return means, ops.matmul(variances, ops.square(transform))


class OnlinePCA(Float32Layer):
    """Stores a `PCABasis` and updates it from each batch, using only matrix products.

    Args:
        rank: The maximum number of principal directions.
        damping: Damps the rotation of two directions with similar eigenvalues, whose Jacobi angle
            is ill-conditioned.
        max_rotation: The maximum Frobenius norm of one update of the directions. One Newton
            iteration restores orthonormality only after a small update.
    """

    def __init__(self, rank: int, damping: float = 0.25, max_rotation: float = 0.3) -> None:
        super().__init__()
        self.rank = check_count("rank", rank)
        self.damping = damping
        self.max_rotation = max_rotation

    def build(self, input_shape: tuple[int | None, int]) -> None:
        latent_dim = input_shape[-1]
        rank = min(self.rank, latent_dim)
        self.center = self.add_state("center", (latent_dim,))
        self.variance = self.add_state("variance", (latent_dim,), 1.0)
        self.eigenvalues = self.add_state("eigenvalues", (rank,), 1.0)
        self.updates = self.add_state("updates")
        self.directions = self.add_state(
            "directions", (latent_dim, rank), keras.initializers.Identity()
        )

    def get_basis(self, z: Tensor, noise_variance: Tensor) -> PCABasis:
        """The current basis. Before the first update, its center and scale are the batch's."""
        is_initial = self.updates < 0.5
        return PCABasis(
            ops.where(is_initial, ops.mean(z, axis=0), self.center.value),
            ops.sqrt(ops.where(is_initial, noise_variance, self.variance.value)),
            ops.copy(self.directions),
        )

    def update_basis(
        self,
        basis: PCABasis,
        z: Tensor,
        coordinates: Tensor,
        residual: Tensor,
        noise_variance: Tensor,
    ) -> PCABasis:
        """Update `basis` from the codes `z` and their decomposition, and return the new basis.

        A non-finite update is not stored.
        """
        step_size = compute_step_size(self.updates)
        batch_eigenvalues = ops.mean(ops.square(coordinates), axis=0)
        eigenvalues = self.eigenvalues + step_size * (batch_eigenvalues - self.eigenvalues)

        # The Jacobi angle rotates each pair of directions, and Oja's rule adds the residual. The
        # directions are transposed for this, since XLA multiplies that layout faster.
        vectors = ops.transpose(basis.directions)
        weights = ops.transpose(coordinates) / get_batch_size(coordinates)
        magnitude = ops.maximum(eigenvalues, batch_eigenvalues)
        eigengap = eigenvalues[:, None] - eigenvalues[None, :]
        damping = self.damping * magnitude[None, :] * magnitude[:, None]
        angles = ops.matmul(weights, coordinates) * eigengap / (ops.square(eigengap) + damping)
        rotation = ops.matmul(angles, vectors) + ops.matmul(weights, residual) / magnitude[:, None]
        rotation_norm = ops.sqrt(ops.sum(ops.square(rotation)) + 1e-12)
        vectors = vectors + rotation * ops.minimum(step_size, self.max_rotation / rotation_norm)
        directions = _orthonormalize_vectors(vectors)

        # The scale standardises the residual, and within the principal subspace the noise.
        old_variance = ops.square(basis.scale)
        leverage = ops.sum(ops.square(basis.directions), axis=1)
        residual_variance = ops.mean(ops.square(residual), axis=0)
        target_variance = old_variance * residual_variance + leverage * noise_variance
        variance = old_variance + step_size * (target_variance - old_variance)
        center = basis.center + step_size * (ops.mean(z, axis=0) - basis.center)

        is_finite = ops.isfinite(ops.sum(variance) + ops.sum(directions) + ops.sum(eigenvalues))
        assign_if(is_finite, self.center, center)
        assign_if(is_finite, self.variance, variance)
        assign_if(is_finite, self.eigenvalues, eigenvalues)
        assign_if(is_finite, self.directions, directions)
        assign_if(is_finite, self.updates, self.updates + 1.0)
        return PCABasis(center, ops.sqrt(variance), directions)


def _orthonormalize_vectors(vectors: Tensor) -> Tensor:
    """One Newton-Schulz iteration on nearly orthonormal row vectors, returned as columns.

    It is written as a correction, so that TF32 rounding affects only that small term.
    """
    columns = ops.transpose(vectors)
    gram_error = ops.matmul(vectors, columns) - ops.eye(vectors.shape[0])
    return columns - ops.matmul(columns, 0.5 * gram_error)
