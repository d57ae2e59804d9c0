"""A certificate bound to the weights that it was computed for."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from mine_ib.fairness.certificate import Leakage
from mine_ib.fairness.groups import GroupSchema
from mine_ib.utils.tensors import to_array


class NotCertifiedError(ValueError):
    """The model's certificate does not cover the requested output."""


@dataclasses.dataclass(frozen=True)
class CertificateRecord:
    """What a model stores about its sensitive attribute.

    Attributes:
        schema: The groups of training. None before the first `fit`.
        certificate: The last certificate. None while `fit` runs.
        weights_digest: The digest of the encoder weights that `certificate` holds for.
        mean_code: The constant that replaces an erased code.
    """

    schema: GroupSchema | None = None
    certificate: Leakage | None = None
    weights_digest: str | None = None
    mean_code: tuple[float, ...] = ()

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> CertificateRecord:
        content = json.loads(text)
        schema = content.get("schema") and GroupSchema.from_dict(content["schema"])
        if content.get("groups"):  # Version 0.6.0 stored only the group names, and no digest.
            schema = GroupSchema(tuple(content["groups"]))
        certificate = None
        if fields := content.get("certificate"):
            sequences = {name: tuple(v) for name, v in fields.items() if isinstance(v, list)}
            certificate = Leakage(**fields | sequences)
        return cls(
            schema, certificate, content.get("weights_digest"), tuple(content.get("mean_code", ()))
        )


def compute_weights_digest(weights: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(to_array(weight).tobytes())
    return digest.hexdigest()


def check_weights(weights: Iterable[np.ndarray], expected_digest: str | None) -> None:
    if compute_weights_digest(weights) != expected_digest:
        raise NotCertifiedError(
            "The encoder's weights have no certificate: they are untrained, or changed after "
            "`fit`. Call `fit`, or `certify` on held-out rows."
        )
