"""The framing of a stream of many samples, as in a `.mib` file.

A stream is a header, any number of chunks, and an empty chunk. All integers are little-endian.

| Record | Fields |
|---|---|
| Header | `MIB`, the version (1 byte), the codebook's digest (16 bytes), a checksum |
| Chunk | the sample count (4 bytes), the payload's size (4 bytes), the payload, a checksum |

A checksum is the CRC-32 of all earlier bytes apart from the checksums, so it also detects a chunk
that is missing, repeated or out of order.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from mine_ib.compression.codebook import DIGEST_SIZE

MAGIC = b"MIB"
VERSION = 1

MAX_PAYLOAD_SIZE = 2**25
"""More than the largest chunk takes if every symbol has the lowest possible probability."""

_CHUNK_HEADER = struct.Struct("<II")
_CHECKSUM = struct.Struct("<I")


def write_chunks(file: BinaryIO, digest: bytes, chunks: Iterable[tuple[int, bytes]]) -> int:
    """Write a stream of `(sample count, payload)` chunks, and return its number of samples."""
    checksum = 0

    def write_record(record: bytes) -> None:
        nonlocal checksum
        checksum = zlib.crc32(record, checksum)
        file.write(record + _CHECKSUM.pack(checksum))

    write_record(MAGIC + bytes([VERSION]) + digest)
    total_count = 0
    for sample_count, payload in chunks:
        write_record(_CHUNK_HEADER.pack(sample_count, len(payload)) + payload)
        total_count += sample_count
    write_record(_CHUNK_HEADER.pack(0, 0))
    return total_count


class StreamReader:
    """Reads and verifies the header of `file`. Iterating yields each verified chunk.

    Attributes:
        digest: The digest of the codebook that wrote the stream.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._checksum = zlib.crc32(MAGIC)
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"This is not a stream of codes: it does not start with {MAGIC!r}.")
        if (version := self._read_bytes(1)[0]) != VERSION:
            raise ValueError(
                f"The stream has version {version}, but this release reads version {VERSION}. "
                "It is damaged, or needs a newer mine_ib."
            )
        self.digest = self._read_bytes(DIGEST_SIZE)
        self._verify_checksum()

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        while True:
            sample_count, size = _CHUNK_HEADER.unpack(self._read_bytes(_CHUNK_HEADER.size))
            if size > MAX_PAYLOAD_SIZE:
                raise ValueError(f"The stream is damaged: a chunk declares {size:,} bytes.")
            payload = self._read_bytes(size)
            self._verify_checksum()
            if not sample_count:
                break
            yield sample_count, payload
        if payload or self._file.read(1):
            raise ValueError("The stream is damaged: it has data after its end.")

    def _read_bytes(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise ValueError("The stream is truncated or damaged: it ends before its end marker.")
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def _verify_checksum(self) -> None:
        expected = self._checksum
        if self._read_bytes(_CHECKSUM.size) != _CHECKSUM.pack(expected):
            raise ValueError("The stream is damaged: a checksum does not match.")
        self._checksum = expected
