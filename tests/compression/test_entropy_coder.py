"""The range coder's wrappers, the mask coder and the stream parser, without any network."""

import io
import math
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from mine_ib.compression import entropy_coder, stream_format
from mine_ib.compression.entropy_coder import FREQUENCY_SUM, TOKEN_COUNT, TOKEN_STARTS
from mine_ib.compression.mask_coder import MaskCoder

DIGEST = bytes(range(16))
CHUNKS = [(3, b"abc"), (1, b""), (2, b"defgh")]


def make_frequencies(row_count, seed):
    counts = np.random.default_rng(seed).random((row_count, TOKEN_COUNT)) ** 20
    return entropy_coder.to_frequencies(counts)


@settings(max_examples=100)
@given(st.lists(st.integers(-9, 9) | st.integers(-(2**31), 2**31 - 1)), st.integers(0, 99))
def test_integers_round_trip_within_one_byte_of_their_self_information(values, seed):
    frequencies = make_frequencies(len(values), seed)
    weights = entropy_coder.to_weights(frequencies)
    ((tokens, large),) = entropy_coder.tokenize_rows(np.array([values], np.int32))
    encoder = entropy_coder.RangeEncoder()
    entropy_coder.write_integers(encoder, tokens, large, weights)
    message = entropy_coder.finish_message(encoder)
    indices = entropy_coder.read_integers(entropy_coder.open_message(message), weights)
    assert entropy_coder.from_zigzag(np.array(indices, np.int64)).tolist() == values
    probabilities = frequencies[np.arange(len(values)), tokens] / FREQUENCY_SUM
    bits = np.log2(np.diff(TOKEN_STARTS)[tokens] / probabilities).sum()
    assert len(message) <= math.ceil((bits + 0.01 * len(values)) / 8)


def test_coder_uses_exactly_the_stored_integer_frequencies():
    (frequencies,) = table = make_frequencies(1, 0)
    unit = (2**64 - 1) >> 24
    weights, model = entropy_coder.to_weights(table), entropy_coder.make_categorical(frequencies)
    for token, (start, frequency) in enumerate(
        zip(np.cumsum(frequencies) - frequencies, frequencies.tolist(), strict=True)
    ):
        first, second = entropy_coder.RangeEncoder(), entropy_coder.RangeEncoder()
        entropy_coder.write_integers(first, np.array([token], np.int32), [], weights)
        second.encode(token, model)
        assert first.pos() == second.pos() == (0, (unit * int(start), unit * frequency))


def test_unnormalized_table_is_rejected_before_it_reaches_the_coder():
    with pytest.raises(ValueError, match="not normalized"):
        entropy_coder.to_weights(np.zeros((1, TOKEN_COUNT), np.int32))


@settings(max_examples=50)
@given(hnp.arrays(bool, hnp.array_shapes(min_dims=1, max_dims=3, max_side=20)))
def test_any_mask_round_trips(mask):
    coder = MaskCoder.from_masks(np.ones((3, *[4] * mask.ndim), bool), np.zeros(mask.ndim))
    encoder = entropy_coder.RangeEncoder()
    coder.write_mask(encoder, mask)
    decoded = coder.read_mask(
        entropy_coder.open_message(entropy_coder.finish_message(encoder)), 8000
    )
    np.testing.assert_array_equal(np.argwhere(decoded), np.argwhere(mask))


@pytest.mark.parametrize(("lengths", "bits"), [([300], 0), ([5, 6, 7, 8], 2)])
@pytest.mark.parametrize("step", [1, -1], ids=["right padding", "left padding"])
def test_mask_costs_the_entropy_of_the_length(lengths, bits, step):
    masks = (np.arange(310) < np.resize(lengths, 400)[:, None])[:, ::step]
    coder = MaskCoder.from_masks(masks, np.array([310]))
    encoder = entropy_coder.RangeEncoder()
    for mask in masks:
        coder.write_mask(encoder, mask)
    assert 8 * len(entropy_coder.finish_message(encoder)) / 400 == pytest.approx(bits, abs=0.05)


def write_stream(chunks=CHUNKS):
    file = io.BytesIO()
    stream_format.write_chunks(file, DIGEST, chunks)
    return file.getvalue()


def read_stream(data):
    return list(stream_format.StreamReader(io.BytesIO(data)))


def test_stream_has_the_documented_layout():
    header, chunk, end = b"MIB\1" + DIGEST, struct.pack("<II", 3, 3) + b"abc", bytes(8)
    checksums = [
        struct.pack("<I", zlib.crc32(b"".join([header, chunk, end][:n]))) for n in (1, 2, 3)
    ]
    expected = header + checksums[0] + chunk + checksums[1] + end + checksums[2]
    assert write_stream(CHUNKS[:1]) == expected
    assert read_stream(write_stream()) == CHUNKS


def test_every_truncation_and_every_flipped_bit_is_detected():
    data = write_stream()
    for size in range(len(data)):
        with pytest.raises(ValueError, match="truncated" if size > 2 else "not a stream"):
            read_stream(data[:size])
    for bit in range(8 * len(data)):
        with pytest.raises(ValueError, match="damaged|not a stream"):
            read_stream((int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)))


@settings(max_examples=200)
@given(st.integers(0, 80), st.integers(0, 80), st.integers(0, 80), st.binary(max_size=9))
def test_spliced_stream_is_rejected(cut, start, end, insertion):
    data = write_stream()
    spliced = data[:cut] + insertion + data[start:] + data[len(data) - end :] * (end > 60)
    if spliced != data:
        with pytest.raises(ValueError, match="stream"):
            read_stream(spliced)


def test_missing_chunk_newer_version_and_huge_size_name_their_cause():
    data = write_stream()
    with pytest.raises(ValueError, match="checksum"):
        read_stream(data[:24] + data[24 + 15 :])
    with pytest.raises(ValueError, match="version 2"):
        read_stream(b"MIB\2" + data[4:])
    with pytest.raises(ValueError, match="declares 4,294,967,295 bytes"):
        read_stream(data[:24] + b"\xff" * 8)
    with pytest.raises(ValueError, match="after its end"):
        read_stream(data + data)
