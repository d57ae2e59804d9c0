"""The `Codec`, which compresses inputs to bytes and decompresses bytes to codes."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import keras
import numpy as np

from mine_ib.compression import stream_format
from mine_ib.compression.archive import CodecArchive
from mine_ib.compression.codebook import CodeBatch, Codebook, check_code_count
from mine_ib.compression.source import MERGED_ROWS, CodeSource
from mine_ib.data import batching, input_checks
from mine_ib.layers import positions
from mine_ib.models.bottleneck_model import INFERENCE_BATCH_SIZE
from mine_ib.saving import atomic_io
from mine_ib.utils.tensors import Nest, apply_layers, to_array, to_tensors

PARTS = ("both", "sender", "receiver")


class Codec:
    """Compresses inputs to bytes, and decompresses bytes to codes. `fit_codec` returns one.

    It shares its layers with the model. The bytes are a deterministic function of the input, so
    their length bounds their information and `rate_upper` does not. A model that hides an attribute
    compresses its sampled codes instead, and its certificate covers the bytes.

    Args:
        codebook: The tables, which both halves hold.
        source: The encoder, or None in the receiver's half.
        output_layers: The decoder and the layers after it, if there is one.

    Example:
        >>> x = np.random.default_rng(0).normal(0, 9, (200, 3))
        >>> codec = mine_ib.fit_codec(mine_ib.GaussianEncoder(None, 2), x)
        >>> codec.decompress_stream(codec.compress_stream(x)).shape
        (200, 2)
    """

    def __init__(
        self,
        codebook: Codebook,
        source: CodeSource | None = None,
        output_layers: Sequence[keras.layers.Layer] = (),
    ) -> None:
        self.codebook = codebook
        self.source = source
        self.output_layers = list(output_layers)

    @property
    def digest(self) -> str:
        """The digest of the tables. Two halves belong together if their digests are equal."""
        return self.codebook.digest.hex()

    def _get_source(self) -> CodeSource:
        if self.source is None:
            raise ValueError("This is the receiver's half of a codec, which has no encoder.")
        return self.source

    def compress(
        self,
        x: Any,
        *,
        batch_size: int = INFERENCE_BATCH_SIZE,
        seed: int | None = None,
        accept_gap: float | None = None,
    ) -> list[bytes]:
        """Return one message for each sample, which can be decompressed without the others.

        A message holds no length and no checksum, and may be empty. Its transport must keep its
        length and its content.

        Args:
            x: Any input of `encode`: arrays, text, or a finite, batched dataset.
            batch_size: The number of array rows per call of the encoder.
            seed: For a model that hides an attribute, as in `encode`.
            accept_gap: Likewise.

        Returns:
            A list of `bytes`.
        """
        batches = self._get_source().iterate_codes(x, batch_size, seed, accept_gap)
        return [message for batch in batches for message in self.codebook.pack_messages(batch)]

    def compress_codes(self, codes: Any, stddev: Any = None) -> list[bytes]:
        """As `compress`, for the outputs of the model from `export_encoder`.

        Args:
            codes: An array of shape (samples, *positions, latent_dim). A position whose code is
                zero is masked.
            stddev: Their σ, of the same shape. By default it is the typical σ of training.

        Returns:
            A list of `bytes`.
        """
        mask_coder = self.codebook.mask_coder
        codes = to_array(codes).astype(np.float32)
        rank = 2 + (len(mask_coder.min_shape) if mask_coder else 0)
        latent_dim = self.codebook.quantizer.latent_dim
        if codes.ndim != rank or codes.shape[-1] != latent_dim:
            raise ValueError(
                f"`codes` must have {rank} axes, the last of size {latent_dim}. "
                f"Received: shape={codes.shape}"
            )
        if stddev is not None:
            stddev = to_array(stddev).astype(np.float32)
            if stddev.shape != codes.shape or not (stddev > 0).all():
                raise ValueError(f"`stddev` must be positive, and have the shape {codes.shape}.")
        input_checks.check_finite(codes=codes)
        batch = CodeBatch(codes, stddev, codes.any(-1) if mask_coder else np.ones(len(codes), bool))
        messages = []
        for start in range(0, len(codes), MERGED_ROWS):
            block = batching.take_rows(batch, slice(start, start + MERGED_ROWS))
            messages += self.codebook.pack_messages(block)
        return messages

    def decompress(self, messages: Iterable[bytes]) -> np.ndarray:
        """Return the code of each message.

        Args:
            messages: Messages from `compress`, in any order and number.

        Returns:
            A float32 array with the layout of `encode`, for `decode`.
        """
        if isinstance(messages, bytes | bytearray | memoryview | str):
            raise TypeError(
                "`messages` must be a list of bytes. Pass [message] for one message, or call "
                "`decompress_stream` for a stream."
            )
        payloads = (memoryview(message).tobytes() for message in messages)
        blocks = itertools.batched(payloads, MERGED_ROWS, strict=False)
        return self._concatenate_codes(map(self.codebook.unpack_codes, blocks))

    def _concatenate_codes(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        arrays = [self.codebook.unpack_codes([])]
        shape = np.array(arrays[0].shape)
        for codes in batches:
            arrays.append(codes)
            shape = np.array([shape[0] + len(codes), *np.maximum(shape, codes.shape)[1:]])
            check_code_count(shape.prod(dtype=float))
        return batching.concatenate_padded(*arrays)

    def write_stream(
        self,
        x: Any,
        file: BinaryIO,
        *,
        batch_size: int = INFERENCE_BATCH_SIZE,
        seed: int | None = None,
        accept_gap: float | None = None,
    ) -> int:
        """Write all samples as one stream with a digest and checksums, in constant memory.

        Args:
            x: As in `compress`, as are the keyword arguments.
            file: A file that is open for writing bytes.
            batch_size: The number of array rows per call of the encoder.
            seed: For a model that hides an attribute, as in `encode`.
            accept_gap: Likewise.

        Returns:
            The number of samples.
        """
        batches = self._get_source().iterate_codes(x, batch_size, seed, accept_gap)
        chunks = itertools.chain.from_iterable(map(self.codebook.pack_chunks, batches))
        return stream_format.write_chunks(file, self.codebook.digest, chunks)

    def read_stream(self, file: BinaryIO) -> Iterator[np.ndarray]:
        """Yield the codes of each chunk of a stream, in constant memory.

        Args:
            file: A file that is open for reading bytes.

        Raises:
            ValueError: If the stream is truncated, damaged or from another codec.
        """
        reader = stream_format.StreamReader(file)
        if reader.digest != self.codebook.digest:
            raise ValueError(
                f"The stream comes from another codec: its digest is {reader.digest.hex()}, and "
                f"this codec's is {self.digest}."
            )
        for sample_count, payload in reader:
            yield self.codebook.unpack_codes([payload], sample_count)

    def compress_stream(self, x: Any, **options: Any) -> bytes:
        """Return the bytes that `write_stream` writes."""
        file = io.BytesIO()
        self.write_stream(x, file, **options)
        return file.getvalue()

    def decompress_stream(self, data: bytes) -> np.ndarray:
        """Return all codes of a stream as one array, which may take at most 4 GiB."""
        return self._concatenate_codes(self.read_stream(io.BytesIO(data)))

    def decode(self, codes: np.ndarray, *, batch_size: int = INFERENCE_BATCH_SIZE) -> Nest:
        """As the model's `decode`, for a receiver that does not have the model. Returns arrays."""
        if not self.output_layers:
            raise ValueError(
                "This codec has no decoder: it is the sender's half, or was not fitted to an "
                "InformationBottleneck."
            )
        decoder, *layers = self.output_layers

        def decode_batch(batch: np.ndarray) -> Nest:
            z = positions.restore_mask(batch) if self.codebook.mask_coder else to_tensors(batch)
            return apply_layers(layers, positions.call_with_mask(decoder, z, False))

        return batching.map_batches(decode_batch, codes, batch_size)

    def export_encoder(self, accept_gap: float | None = None) -> keras.Model:
        """Return the encoder as a plain Keras model, to run or convert without `mine_ib`.

        It needs `mine_ib` to load where `predictor` does. For a model that hides an attribute it
        samples its codes.

        Args:
            accept_gap: As in `encode`.

        Returns:
            A functional model, whose output is a dict of the arguments of `compress_codes`.
        """
        return self._get_source().build_keras_model(accept_gap)

    def save(self, path: str | os.PathLike[str], part: str = "both") -> None:
        """Write one `.keras` file without pickle, for `load_codec`.

        Args:
            path: The file.
            part: "sender" omits the decoder, and "receiver" omits the encoder.
        """
        if part not in PARTS:
            raise ValueError(f"`part` must be one of {list(PARTS)}. Received: part={part!r}")
        if Path(path).suffix != ".keras":
            raise ValueError(f"`path` must end in .keras. Received: {os.fspath(path)}")
        source = None if part == "receiver" else self.source
        if part == "sender":
            source = self._get_source()
        output_layers = [] if part == "sender" else self.output_layers
        with atomic_io.write_atomically(Path(path)) as temporary_path:
            CodecArchive.from_parts(self.codebook, source, output_layers).save(temporary_path)


def load_codec(path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None) -> Codec:
    """Load a codec, or one half of it, in Keras's safe mode.

    Args:
        path: A file from `Codec.save`.
        custom_objects: The classes of the encoder's and decoder's unregistered layers, by name.

    Returns:
        A `Codec`. The receiver's half cannot compress inputs, and the sender's cannot decode.

    Example:
        >>> import pathlib, tempfile
        >>> codec = mine_ib.fit_codec(mine_ib.GaussianEncoder(None, 2), np.eye(20))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "receiver.keras")
        ...     codec.save(path, part="receiver")
        ...     mine_ib.load_codec(path).digest == codec.digest
        True
    """
    archive = atomic_io.load_model(Path(path), custom_objects)
    if not isinstance(archive, CodecArchive):
        raise ValueError(f"{path} holds a {type(archive).__name__}, and not a codec.")
    return Codec(archive.codebook, archive.restore_source(), archive.output_layers)
