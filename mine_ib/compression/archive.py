"""The Keras model in which a codec, or one half of it, is stored."""

from typing import Any

import keras

from mine_ib.compression.codebook import Codebook
from mine_ib.compression.source import CodeSource
from mine_ib.fairness.constraint import FairnessConstraint
from mine_ib.fairness.record import CertificateRecord
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.saving.serialization import register_serializable


@register_serializable
class CodecArchive(keras.Model):
    """Holds the layers of a codec, and stores `codebook` as its own variables.

    Args:
        encoder: None in the receiver's half.
        output_layers: The decoder and the layers after it. Empty in the sender's half.
        fairness_config: The arguments and the certificate of the model's `FairnessConstraint`.
    """

    codebook: Codebook

    def __init__(
        self,
        encoder: StochasticEncoder | None,
        output_layers: list[keras.layers.Layer],
        fairness_config: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.output_layers = output_layers
        self.fairness_config = fairness_config
        self.built = True

    @classmethod
    def from_parts(
        cls, codebook: Codebook, source: CodeSource | None, output_layers: list[keras.layers.Layer]
    ) -> CodecArchive:
        config = None
        if source and source.fairness:
            config = source.fairness.get_arguments() | {"record": source.fairness.record.to_json()}
        archive = cls(source.encoder if source else None, output_layers, config)
        archive.codebook = codebook
        return archive

    def restore_source(self) -> CodeSource | None:
        if self.encoder is None:
            return None
        if self.fairness_config is None:
            return CodeSource(self.encoder)
        arguments = dict(self.fairness_config)
        record = CertificateRecord.from_json(arguments.pop("record"))
        fairness = FairnessConstraint(self.encoder, **arguments)
        fairness.record = record
        return CodeSource(self.encoder, fairness)

    def get_config(self) -> dict[str, Any]:
        names = ("encoder", "output_layers", "fairness_config")
        return keras.saving.serialize_keras_object({name: getattr(self, name) for name in names})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CodecArchive:
        return cls(**keras.saving.deserialize_keras_object(config))

    def save_own_variables(self, store: Any) -> None:
        for name, array in self.codebook.to_arrays().items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        self.codebook = Codebook.from_arrays(store)
