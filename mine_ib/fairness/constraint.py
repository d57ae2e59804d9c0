"""The component of a model that hides a sensitive attribute."""

import dataclasses
import warnings
from typing import Any

import keras
import numpy as np

from mine_ib.data import batching
from mine_ib.data.labels import to_class_indices
from mine_ib.fairness.certificate import (
    Leakage,
    check_density,
    compute_certificate,
    include_training_gap,
)
from mine_ib.fairness.controller import FairnessWeightController
from mine_ib.fairness.groups import GroupSchema, SensitiveGroups
from mine_ib.fairness.penalty import AttributePenalty
from mine_ib.fairness.record import (
    CertificateRecord,
    NotCertifiedError,
    check_weights,
    compute_weights_digest,
)
from mine_ib.fairness.release import ReleasePolicy, check_gap
from mine_ib.fairness.splits import FairnessSplits, unpack_labels
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.saving.serialization import Float32Layer
from mine_ib.utils.checks import check_number
from mine_ib.utils.tensors import to_numpy

INITIAL_WEIGHT = 0.5
"""The penalty's weight before the controller's first update, in units of the task loss."""

MAX_ERASURE_PROBABILITY = 0.2
"""Sampling error needs less erasure than this. A larger miss means that training has failed."""


class FairnessConstraint(Float32Layer):
    """Holds the penalty on I(Z;S), its weight, and the certificate of one encoder.

    The arguments are those of `InformationBottleneck`.
    """

    def __init__(
        self,
        encoder: StochasticEncoder,
        max_gap: float | None,
        hide_weight: float | None,
        given_label: bool,
    ) -> None:
        super().__init__()
        check_density(encoder)
        if encoder.has_inner_noise:
            raise ValueError(
                "Hiding needs all of the code's noise in its last step, as in a GaussianEncoder. "
                f"Received: {type(encoder).__name__}"
            )
        if max_gap is not None and hide_weight is not None:
            raise ValueError("Give `max_gap` or `hide_weight`, not both.")
        if max_gap is not None and check_number("max_gap", max_gap, above=True) >= 1:
            raise ValueError(f"`max_gap` must be under 1. Received: max_gap={max_gap}")
        self.max_gap = max_gap
        self.hide_weight = hide_weight
        self.given_label = bool(given_label)
        initial = (
            INITIAL_WEIGHT if hide_weight is None else check_number("hide_weight", hide_weight)
        )
        self.weight = self.add_state("weight", value=initial)
        self.penalty = AttributePenalty(encoder.latent_dim)
        self.record = CertificateRecord()
        self._get_encoder = lambda: encoder  # Keras would save an attribute as a sublayer.
        self.built = True

    @property
    def certificate(self) -> Leakage | None:
        """The certificate of the encoder's current weights, or None."""
        digest = compute_weights_digest(self._get_encoder().weights)
        return self.record.certificate if digest == self.record.weights_digest else None

    def get_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_gap", "hide_weight", "given_label")}

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        # A file of version 0.6.0 has no digest. Keras has loaded the encoder before this layer.
        if self.record.certificate and self.record.weights_digest is None:
            self.bind_certificate(self.record.schema, self.record.certificate)

    def bind_certificate(
        self,
        schema: GroupSchema | None,
        certificate: Leakage | None,
        mean_code: tuple[float, ...] = (),
    ) -> None:
        """Record that `certificate` holds for the encoder's current weights."""
        digest = compute_weights_digest(self._get_encoder().weights) if certificate else None
        self.record = CertificateRecord(schema, certificate, digest, mean_code)

    def authorize_release(self, accept_gap: float | None = None) -> ReleasePolicy:
        """The policy for `release_codes`. Raises unless a certificate exists and meets its gap."""
        if self.record.certificate is None or self.record.weights_digest is None:
            raise NotCertifiedError(
                "The model has no certificate yet. Finish `fit`, or call `certify` on held-out "
                "rows. To create its weights only, call `build`."
            )
        check_gap(self.record.certificate.gap_upper, self.max_gap, accept_gap)
        probability = self.record.certificate.erasure_probability
        return ReleasePolicy(self.record.weights_digest, probability, self.record.mean_code)

    def check_weights(self) -> None:
        check_weights(self._get_encoder().weights, self.record.weights_digest)

    def begin_fit(self, splits: FairnessSplits) -> list[keras.callbacks.Callback]:
        """Configure the penalty, discard the certificate, and return the callbacks for `fit`."""
        self.penalty.configure_groups(splits.training_groups.count_strata(), bool(self.max_gap))
        self.record = CertificateRecord(splits.training_groups.schema)
        if self.max_gap is None:
            return []
        return [FairnessWeightController(self._get_encoder(), self.weight, self.max_gap, splits)]

    def end_fit(self, splits: FairnessSplits) -> None:
        """Certify once, after all callbacks have finished with the weights."""
        x, sensitive, relations = splits.certification
        certificate = compute_certificate(self._get_encoder(), x, sensitive, relations)
        posterior, training_groups = self._encode_training_samples(splits)
        certificate = include_training_gap(certificate, posterior, training_groups)
        # The bound holds for every probability at once, so this choice costs no confidence.
        probability = 1 - (self.max_gap or 1.0) / certificate.gap_upper
        if not 0 < probability <= MAX_ERASURE_PROBABILITY:
            self.store_certificate(sensitive.schema, certificate)
            return
        warnings.warn(
            f"The encoder is certified to a gap of {certificate.gap_upper:.3f}. To meet "
            f"max_gap={self.max_gap:g}, {probability:.1%} of the outputs will use the mean code.",
            RuntimeWarning,
            stacklevel=4,
        )
        certificate = certificate.apply_erasure(probability)
        certificate = dataclasses.replace(certificate, gap_upper=self.max_gap or 1.0)  # Exactly.
        mean_code = tuple(posterior[0].mean(axis=0).tolist())
        self.bind_certificate(sensitive.schema, certificate, mean_code)

    @property
    def erasure_probability(self) -> float:
        """The erasure probability under the certificate of the current weights, or 0."""
        certificate = self.certificate
        return certificate.erasure_probability if certificate else 0.0

    def store_certificate(self, schema: GroupSchema | None, certificate: Leakage) -> None:
        """Bind `certificate` to the current weights, and warn if it misses `max_gap`."""
        self.bind_certificate(schema, certificate, self.record.mean_code)
        try:
            check_gap(certificate.gap_upper, self.max_gap, None)
        except NotCertifiedError as error:
            warnings.warn(f"{error} Until then it gives no output.", RuntimeWarning, stacklevel=4)

    def _encode_training_samples(
        self, splits: FairnessSplits
    ) -> tuple[tuple[np.ndarray, np.ndarray], SensitiveGroups]:
        """Reads posteriors and groups in one pass, since a dataset may change its order."""
        generator = keras.random.SeedGenerator(0)
        batches = []
        for inputs, y in batching.iterate_batches(*splits.training, 2000):
            code = self._get_encoder().draw_from_arrays(inputs, generator)
            labels, indices = unpack_labels(y)
            classes = to_class_indices(labels) if self.given_label else np.zeros(len(indices))
            batches.append((*to_numpy((code.mean, code.stddev)), indices.ravel(), classes))
        mean, stddev, indices, classes = map(np.concatenate, zip(*batches, strict=True))
        schema = splits.training_groups.schema
        return (mean, stddev), SensitiveGroups(indices, classes.astype(int), schema)
