"""The tables that the sender and the receiver share, which convert codes to bytes and back."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mine_ib.compression import entropy_coder
from mine_ib.compression.entropy_coder import RangeEncoder
from mine_ib.compression.mask_coder import MaskCoder
from mine_ib.compression.quantizer import Quantizer, Symbols
from mine_ib.compression.quantizer_fit import Rows
from mine_ib.data import archives, batching

FORMAT_VERSION = 1
"""The version of a stored codebook, and of the meaning of its messages."""

DIGEST_SIZE = 16

MAX_CHUNK_ROWS = 2**18
MAX_CHUNK_VALUES = 2**22
"""The limits of the padded positions and of the code values in one sample, or in one chunk of a
stream. They bound the time and the memory that any bytes can demand."""


class CodeBatch(NamedTuple):
    """Codes of shape (samples, *positions, latent_dim), their σ or None, and their mask."""

    codes: np.ndarray
    stddev: np.ndarray | None
    mask: np.ndarray

    def select_rows(self) -> Rows:
        """The unmasked positions of all samples. A sample without positions is one row."""
        return Rows(*batching.take_rows((self.codes, self.stddev), self.mask))


@dataclasses.dataclass(frozen=True, eq=False)
class Codebook:
    """Writes each sample as its mask, if it has positions, and the symbols of its rows.

    Attributes:
        quantizer: Maps a row to its symbols.
        mask_coder: None unless the codes are per-position.
        encoder_digest: The digest of the weights of the encoder that it was fitted to.
    """

    quantizer: Quantizer
    mask_coder: MaskCoder | None
    encoder_digest: bytes

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {
            field.name: np.asarray(getattr(part, field.name))
            for part in (self.quantizer, self.mask_coder)
            if part is not None
            for field in dataclasses.fields(part)
        }
        digest = np.frombuffer(self.encoder_digest, np.uint8)
        return {"format": np.asarray(FORMAT_VERSION), "encoder_digest": digest, **arrays}

    @classmethod
    def from_arrays(cls, store: Any) -> Codebook:
        """The inverse of `to_arrays`, for any mapping such as an open .npz file."""
        arrays = {name: np.array(store[name]) for name in set(store.keys())}
        if arrays["format"] != FORMAT_VERSION:
            raise ValueError(
                f"The codec has format {arrays['format']}, but this release reads format "
                f"{FORMAT_VERSION}. Upgrade mine_ib."
            )
        mask_coder = _restore_fields(MaskCoder, arrays) if "min_shape" in arrays else None
        quantizer = _restore_fields(Quantizer, arrays)
        return cls(quantizer, mask_coder, arrays["encoder_digest"].tobytes())

    @functools.cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name, array in sorted(self.to_arrays().items()):
            digest.update(f"{name}{array.shape}".encode() + array.astype("<f8").tobytes())
        return digest.digest()[:DIGEST_SIZE]

    @property
    def max_rows(self) -> int:
        return min(MAX_CHUNK_ROWS, MAX_CHUNK_VALUES // self.quantizer.latent_dim)

    def _make_models(self) -> tuple[Any, list[np.ndarray]]:
        """The entropy model of the components, and each component's weights for its axes."""
        return entropy_coder.make_categorical(self.quantizer.component_frequencies), self._weights

    @functools.cached_property
    def _weights(self) -> list[np.ndarray]:
        quantizer = self.quantizer
        weights = entropy_coder.to_weights(quantizer.frequencies)
        escape_tables = np.full(quantizer.latent_dim, -1)
        return [weights[t] for t in (*quantizer.split_axes(quantizer.table_indices), escape_tables)]

    def _compute_padded_shape(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        min_shape = self.mask_coder.min_shape.tolist() if self.mask_coder else ()
        return tuple(map(max, zip(min_shape, *shapes, strict=True)))

    def pack_messages(self, batch: CodeBatch) -> list[bytes]:
        """Return one message for each sample."""
        self._count_chunk_samples(batch)
        return list(self._pack_groups(batch, 1))

    def pack_chunks(self, batch: CodeBatch) -> Iterator[tuple[int, bytes]]:
        """Yield the sample count and the bytes of as few chunks as their limits allow."""
        size = self._count_chunk_samples(batch)
        for index, payload in enumerate(self._pack_groups(batch, size)):
            yield min(size, len(batch.codes) - index * size), payload

    def _count_chunk_samples(self, batch: CodeBatch) -> int:
        position_count = math.prod(self._compute_padded_shape([batch.mask.shape[1:]]))
        if position_count > self.max_rows:
            raise ValueError(
                f"A sample may have at most {self.max_rows:,} positions. "
                f"Received: {position_count:,}"
            )
        return self.max_rows // max(position_count, 1)

    def _pack_groups(self, batch: CodeBatch, group_size: int) -> Iterator[bytes]:
        component_model, weights = self._make_models()
        components, coefficients = self.quantizer.quantize(*batch.select_rows())
        rows = zip(components.tolist(), entropy_coder.tokenize_rows(coefficients), strict=True)
        row_counts = batch.mask.reshape(len(batch.mask), -1).sum(axis=1).tolist()
        encoder = RangeEncoder()
        for index, row_count in enumerate(row_counts):
            if self.mask_coder:
                self.mask_coder.write_mask(encoder, batch.mask[index])
            for component, (tokens, large) in itertools.islice(rows, row_count):
                encoder.encode(component, component_model)
                if rank := len(weights[component]):
                    entropy_coder.write_integers(encoder, tokens[:rank], large, weights[component])
            if (index + 1) % group_size == 0 or index + 1 == len(row_counts):
                yield entropy_coder.finish_message(encoder)
                encoder = RangeEncoder()

    def unpack_codes(self, payloads: Sequence[bytes], sample_count: int = 1) -> np.ndarray:
        """Return the codes in `payloads`, each of which holds `sample_count` samples."""
        if sample_count > self.max_rows:
            raise ValueError(f"The bytes are damaged: a chunk exceeds {self.max_rows:,} samples.")
        with entropy_coder.convert_decoder_errors():
            symbols, masks = self._read_symbols(payloads, sample_count)
        with np.errstate(all="ignore"):
            rows = self.quantizer.dequantize(symbols)
        if not np.isfinite(rows).all():
            raise ValueError("The bytes are damaged: they hold a code that is not finite.")
        if not self.mask_coder:
            return rows
        shape = self._compute_padded_shape([mask.shape for mask in masks])
        codes = np.zeros((len(masks), *shape, rows.shape[1]), np.float32)
        is_unmasked = np.zeros(codes.shape[:-1], bool)
        for padded, mask in zip(is_unmasked, masks, strict=True):
            padded[tuple(map(slice, mask.shape))] = mask
        # `decode` treats a zero code as masked.
        rows[~rows.any(axis=1)] = np.finfo(np.float32).tiny
        codes[is_unmasked] = rows
        return codes

    def _read_symbols(
        self, payloads: Sequence[bytes], sample_count: int
    ) -> tuple[Symbols, list[np.ndarray]]:
        component_model, weights = self._make_models()
        latent_dim = self.quantizer.latent_dim
        components: list[int] = []
        indices: list[int] = []
        masks: list[np.ndarray] = []
        shape = self._compute_padded_shape([])
        for payload in payloads:
            decoder = entropy_coder.open_message(payload)
            for _ in range(sample_count):
                row_count = 1
                if self.mask_coder:
                    masks.append(self.mask_coder.read_mask(decoder, self.max_rows))
                    shape = self._compute_padded_shape([shape, masks[-1].shape])
                    self._check_padded_size(math.prod(shape), sample_count, len(payloads))
                    row_count = int(masks[-1].sum())
                for _ in range(row_count):
                    component = decoder.decode(component_model)
                    components.append(component)
                    if len(weights[component]):
                        indices += entropy_coder.read_integers(decoder, weights[component])
        ranks = np.array([len(table) for table in weights])[components]
        coefficients = np.zeros((len(components), latent_dim), np.int32)
        is_used = np.arange(latent_dim) < ranks[:, None]
        coefficients[is_used] = entropy_coder.from_zigzag(np.array(indices, np.int64))
        return Symbols(np.array(components, int), coefficients), masks

    def _check_padded_size(self, position_count: int, sample_count: int, chunk_count: int) -> None:
        row_count = position_count * sample_count
        if sample_count > 1 and row_count > self.max_rows:
            raise ValueError(f"The bytes are damaged: a chunk exceeds {self.max_rows:,} positions.")
        check_code_count(row_count * chunk_count * self.quantizer.latent_dim)


def check_code_count(value_count: int) -> None:
    """Raise if this many decoded values exceed the limit of data that are loaded into memory."""
    archives.check_byte_count("The array of decoded codes", 4 * value_count)


def _restore_fields(cls: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    values = (arrays[field.name] for field in dataclasses.fields(cls))
    return cls(*(value if value.ndim else value.item() for value in values))
