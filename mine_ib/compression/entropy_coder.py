"""Range coding of integers with `constriction`, under stored integer frequency tables.

An integer is mapped to a non-negative one by the zigzag order 0, -1, 1, -2, ... and then to a
token. A small integer is its own token. A large one has the token of its bit length, and its
remaining bits follow uncompressed, so every int32 can be coded under every table.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from constriction import stream

RangeEncoder: TypeAlias = stream.queue.RangeEncoder  # noqa: UP040 (a `type` is not callable)
RangeDecoder: TypeAlias = stream.queue.RangeDecoder  # noqa: UP040

DIRECT_BITS = 4
DIRECT_COUNT = 2**DIRECT_BITS
"""The number of tokens that stand for a single integer."""

TOKEN_STARTS = np.concatenate([np.arange(DIRECT_COUNT), 2 ** np.arange(DIRECT_BITS, 33)])
"""The first zigzag index of each token, and the end of the last token."""

TOKEN_COUNT = len(TOKEN_STARTS) - 1

FREQUENCY_SUM = 2**24
"""The sum of each table, which is the fixed-point precision of constriction's range coder."""

_WORD = np.dtype(">u4")
_CATEGORICAL = stream.model.Categorical(perfect=False)
_UNIFORM = {width: stream.model.Uniform(2**width) for width in range(DIRECT_BITS // 2, 17)}
_EXPONENT_OFFSET = DIRECT_COUNT - DIRECT_BITS


def to_zigzag(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.int64)
    return (values << 1) ^ (values >> 63)


def from_zigzag(indices: np.ndarray) -> np.ndarray:
    return (indices >> 1) ^ -(indices & 1)


def to_tokens(indices: np.ndarray) -> np.ndarray:
    return np.searchsorted(TOKEN_STARTS, indices, side="right") - 1


def to_frequencies(counts: np.ndarray) -> np.ndarray:
    """Scale each row of `counts` to positive integers whose sum is `FREQUENCY_SUM`."""
    cumulative = np.cumsum(counts, axis=-1, dtype=float)
    scaled = np.round(cumulative / cumulative[..., -1:] * (FREQUENCY_SUM - counts.shape[-1]))
    return np.diff(scaled, axis=-1, prepend=0).astype(np.int32) + 1


def to_weights(frequencies: np.ndarray) -> np.ndarray:
    """Return the float32 weights from which constriction recovers exactly these frequencies.

    It scales the weights to a sum of `FREQUENCY_SUM` minus their number, and adds 1 to each. Here
    that scale is 1 and every partial sum is an integer below 2²⁴, so no operation rounds.
    """
    if (frequencies < 1).any() or (frequencies.sum(axis=-1) != FREQUENCY_SUM).any():
        raise ValueError("The codec is damaged: a frequency table is not normalized.")
    return (frequencies - 1).astype(np.float32)


def make_categorical(frequencies: np.ndarray) -> stream.model.Categorical:
    return stream.model.Categorical(to_weights(frequencies), perfect=False)


def tokenize_rows(values: np.ndarray) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Yield the tokens of each row of integers, and the zigzag indices of its large ones."""
    indices = to_zigzag(values)
    tokens = indices.astype(np.int32)
    is_large = indices >= DIRECT_COUNT
    tokens[is_large] = to_tokens(indices[is_large])
    large_indices = indices[is_large].tolist()
    bounds = itertools.pairwise([0, *is_large.sum(axis=1).cumsum().tolist()])
    return zip(tokens, (large_indices[start:end] for start, end in bounds), strict=True)


def write_integers(
    encoder: RangeEncoder, tokens: np.ndarray, large_indices: list[int], weights: np.ndarray
) -> None:
    """Encode a row from `tokenize_rows`, with one row of `weights` for each token."""
    encoder.encode(tokens, _CATEGORICAL, weights)
    for index in large_indices:
        # A uniform model holds fewer than 24 bits, so the bits are written in two halves.
        exponent = index.bit_length() - 1
        low_width = exponent // 2
        encoder.encode(index % 2**low_width, _UNIFORM[low_width])
        encoder.encode((index - 2**exponent) >> low_width, _UNIFORM[exponent - low_width])


def read_integers(decoder: RangeDecoder, weights: np.ndarray) -> list[int]:
    """Return the zigzag indices of the integers that `write_integers` encoded."""
    values = decoder.decode(_CATEGORICAL, weights).tolist()
    if max(values, default=0) >= DIRECT_COUNT:
        for index, token in enumerate(values):
            if token >= DIRECT_COUNT:
                exponent = token - _EXPONENT_OFFSET
                low_width = exponent // 2
                low = decoder.decode(_UNIFORM[low_width])
                high = decoder.decode(_UNIFORM[exponent - low_width])
                values[index] = 2**exponent + (high << low_width) + low
    return values


def finish_message(encoder: RangeEncoder) -> bytes:
    """Return the shortest bytes that, followed by zeros, decode to the symbols in `encoder`.

    The coder's output is whole 32-bit words. Any number in its final interval decodes alike, so
    this picks the one with the most trailing zeros, and has at most ceil(bits / 8) bytes.
    """
    word_count, (lower, width) = encoder.pos()
    size = 4 * word_count + 8  # The coder's state is the two words after those it has written.
    first = lower
    if word_count:  # The output is a number in the interval, which supplies its leading words.
        words = encoder.get_compressed().astype(_WORD).tobytes()
        point = int.from_bytes(words.ljust(size, b"\0"))
        first = point - (point - lower) % 2**64
    if not first:
        return b""
    last = first + width - 1
    shift = ((first - 1) ^ last).bit_length() - 1
    return (last >> shift << shift).to_bytes(size).rstrip(b"\0")


def open_message(message: bytes) -> RangeDecoder:
    """Return a decoder of `message`. It reads zeros after the end."""
    words = np.frombuffer(message + b"\0" * (-len(message) % 4), _WORD)
    return RangeDecoder(words.astype(np.uint32))


@contextlib.contextmanager
def convert_decoder_errors() -> Iterator[None]:
    """constriction raises `AssertionError` for a number that lies in no symbol's interval."""
    try:
        yield
    except AssertionError as error:
        raise ValueError("The bytes are damaged, or come from another codec.") from error
