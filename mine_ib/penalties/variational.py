"""Published variational penalties, which are baselines for the anchored critic."""

from typing import Any

from keras import ops

from mine_ib.layers.encoders import Code
from mine_ib.layers.likelihood import Likelihood
from mine_ib.layers.mine import MAX_NEGATIVES
from mine_ib.ops import gaussian, mi_bounds
from mine_ib.penalties.base import Penalty, Reading, compute_path_surrogate
from mine_ib.penalties.online_mixture import OnlineMixture
from mine_ib.saving.serialization import register_serializable
from mine_ib.utils.checks import check_count
from mine_ib.utils.tensors import Tensor, get_batch_size


@register_serializable
class VIB(Penalty):
    """KL(q(z|x) ‖ N(0, I)), an upper bound on the rate (Alemi et al. 2017).

    Example:
        >>> layer = mine_ib.Bottleneck(4, beta=0.1, penalty="vib")
        >>> tuple(layer(np.eye(8), training=True).shape)
        (8, 4)
    """

    supports_positions = True

    def call(self, code: Code) -> Tensor:
        return ops.mean(gaussian.compute_kl_divergence(code.mean, code.stddev))

    def compute_log_marginal(self, z: Tensor) -> Tensor:
        return gaussian.compute_log_density(z, ops.ones_like(z))


@register_serializable
class LeaveOneOut(Penalty):
    """log q(z|x) - log of the mean of the other samples' posteriors: an upper bound on the rate.

    It is loose once the rate nears the log of the batch size (Poole et al. 2019).

    Example:
        >>> layer = mine_ib.Bottleneck(4, beta=0.1, penalty="leave_one_out")
        >>> tuple(layer(np.eye(8), training=True).shape)
        (8, 4)
    """

    def call(self, code: Code) -> Tensor:
        variance = ops.square(code.stddev[:MAX_NEGATIVES])
        log_densities = gaussian.compute_pairwise_log_density(
            code.z, code.mean[:MAX_NEGATIVES], variance
        )
        log_marginal = mi_bounds.compute_log_mean_exp(
            mi_bounds.mask_diagonal(log_densities), axis=1
        )
        rate = ops.mean(gaussian.compute_log_density(code.noise, code.stddev) - log_marginal)
        return ops.where(get_batch_size(code.z) > 1, rate, 0.0)


@register_serializable
class CLUB(Penalty):
    """E_joint[log q(z|x)] - E_marginals[log q(z|x)], a loose upper bound (Cheng et al. 2020).

    Both expectations have closed forms in the batch's moments, so no pairs are formed.

    Example:
        >>> layer = mine_ib.Bottleneck(4, beta=0.1, penalty="club")
        >>> tuple(layer(np.eye(8), training=True).shape)
        (8, 4)
    """

    def call(self, code: Code) -> Tensor:
        variance = ops.square(code.stddev)
        marginal_variance = ops.var(code.mean, axis=0) + ops.mean(variance, axis=0)
        distance = marginal_variance + ops.square(code.mean - ops.mean(code.mean, axis=0))
        return 0.5 * ops.mean(ops.sum(distance / variance - 1.0, axis=-1))


@register_serializable
class CEB(Penalty):
    """The conditional entropy bottleneck: an upper bound on I(X;Z|Y) (Fischer 2020).

    It is the anchored critic with one Gaussian per class, so it penalises only the information
    that the label does not explain. The logged `mi` is that residual information, not the rate.

    Args:
        classes: The number of classes. `InformationBottleneck` takes it from the decoder.

    Example:
        >>> encoder, decoder = mine_ib.GaussianEncoder(None, 4), keras.layers.Dense(3)
        >>> model = mine_ib.InformationBottleneck(encoder, decoder, penalty="ceb")
        >>> model.build((None, 8))
        >>> model.penalty.classes
        3
    """

    needs_labels = True
    prices_whole_rate = False

    def __init__(self, classes: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = None if classes is None else check_count("classes", classes, 2)

    def configure_task(self, outputs: int, likelihood: Likelihood | None) -> None:
        self.classes = self.classes or max(outputs, 2)
        if likelihood is not None and likelihood.family in (None, "gaussian"):
            raise ValueError("CEB requires class labels and a cross-entropy loss.")

    def build(self, code_shape: Code) -> None:
        if self.classes is None:
            raise ValueError("CEB requires labels, which only InformationBottleneck passes to it.")
        self.mixture = OnlineMixture(self.classes)
        self.mixture.build(code_shape.z)

    def call(self, code: Code, training: bool = False) -> Reading:
        if len(code.y.shape) == 2 and code.y.shape[1] == self.classes:
            membership = ops.cast(code.y, "float32")
        else:
            labels = ops.cast(ops.reshape(code.y, (-1, 1)), "int32")
            class_indices = ops.arange(self.classes, dtype="int32")
            membership = ops.cast(ops.equal(labels, class_indices), "float32")
        z = ops.stop_gradient(code.z)
        stddev = ops.stop_gradient(code.stddev)
        noise_variance = ops.mean(ops.square(stddev), axis=0)
        mixture = self.mixture.get_mixture(z, noise_variance)
        if training:
            self.mixture.update_mixture(mixture, z, membership, noise_variance)
        log_densities = gaussian.compute_pairwise_log_density(z, mixture.means, mixture.variances)
        log_r = ops.sum(membership * log_densities, axis=1)
        rate = ops.mean(gaussian.compute_log_density(code.noise, stddev) - log_r)
        score = mixture.compute_score(z, membership)
        return Reading(rate, compute_path_surrogate(code.z, -code.noise / stddev, score))
