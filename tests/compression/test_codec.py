"""Codecs of encoders whose weights are set, so that their rate and error have closed forms."""

import io
import json
import zipfile

import keras
import numpy as np
import pytest
import stored_sweeps
from helpers import CROSS_ENTROPY, ROOT, TOLERANCE, make_linear_channel, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import mine_ib
from mine_ib.compression import stream_format
from mine_ib.compression.measurement import evaluate_codec
from mine_ib.fairness.record import NotCertifiedError

STORED = ROOT / "tests/stored/format1"
SIGNAL = np.array([20, 8, 4, 2, 0.01, 0.01])
"""The standard deviation of each input. The channel's noise is 1, so two of them are inactive."""

CHANNEL_BITS = np.log2(1 + SIGNAL**2).sum() / 2


def make_inputs(count, seed=0):
    return (np.random.default_rng(seed).standard_normal((count, 6)) * SIGNAL).astype("float32")


def make_tokens(count, length=9, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(1, 5, (count, length)) * (
        np.arange(length) < rng.integers(1, 9, (count, 1))
    )


def measure_bytes(messages):
    return np.mean(list(map(len, messages)))


@pytest.fixture(scope="module")
def model():
    model = mine_ib.InformationBottleneck(
        make_linear_channel(6, 1.0), keras.layers.Dense(2), penalty="vib"
    )
    model.compile("adam", CROSS_ENTROPY, metrics=["accuracy"])
    model.build((None, 6))
    model.decoder.set_weights([np.outer(np.eye(6)[3], [-1, 1]), np.zeros(2)])
    return model


@pytest.fixture(scope="module")
def codec(model):
    return mine_ib.fit_codec(model, make_inputs(4000), component_count=4)


@pytest.fixture(scope="module")
def token_model():
    """Four equally likely tokens, whose codes are far apart."""
    backbone = keras.layers.Embedding(5, 2, mask_zero=True)
    encoder = mine_ib.GaussianEncoder(backbone, 2, stddev=0.1, per_position=True)
    decoder = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(2)])
    model = mine_ib.InformationBottleneck(encoder, decoder, penalty="vib")
    model.build((None, None))
    backbone.set_weights([np.array([[9, 9], [1, 1], [1, -1], [-1, 1], [-1, -1]])])
    encoder.mean_head.set_weights([np.eye(2), np.zeros(2)])
    return model


@pytest.fixture(scope="module")
def token_codec(token_model):
    return mine_ib.fit_codec(token_model, make_tokens(400))


def test_size_and_error_match_the_gaussian_channel(codec):
    x = make_inputs(4000, seed=1)
    messages, stream = codec.compress(x), codec.compress_stream(x)
    assert CHANNEL_BITS < 8 * len(stream) / len(x) < 1.1 * CHANNEL_BITS + 1
    assert measure_bytes(messages) < len(stream) / len(x) + 1
    codes = codec.decompress(messages)
    np.testing.assert_allclose(codec.decompress_stream(stream), codes, atol=1e-4)
    assert np.square(codes - x).mean(axis=0)[:4] == pytest.approx(np.ones(4), abs=0.2)
    assert codec.codebook.quantizer.ranks.max() == 4


def test_message_stands_alone(codec):
    x = make_inputs(20, seed=2)
    messages = codec.compress(x)
    assert codec.compress(x[7:8]) == messages[7:8]
    np.testing.assert_allclose(
        codec.decompress(messages[::-3]), codec.decompress(messages)[::-3], atol=1e-4
    )
    assert codec.decompress([]).shape == codec.decompress_stream(codec.compress_stream(x[:0])).shape


@settings(max_examples=50)
@given(
    hnp.arrays("f4", (3, 6), elements=st.floats(allow_nan=False, allow_infinity=False, width=32))
    | hnp.arrays("f4", (3, 6), elements=st.floats(-300, 300, width=32))
)
def test_any_finite_code_round_trips_within_the_error_limit(codec, codes):
    quantizer = codec.codebook.quantizer
    decoded = codec.decompress(codec.compress_codes(codes))
    np.testing.assert_array_equal(decoded, quantizer.dequantize(quantizer.quantize(codes)))
    rounding = 1e-6 * np.abs(codes.astype(float)).max(axis=1)
    errors = np.linalg.norm(decoded.astype(float) - codes, axis=1)
    assert np.all(errors <= quantizer.max_error + rounding)
    assert quantizer.max_error < 10


def test_outlier_on_an_inactive_dimension_is_stored_exactly(codec):
    x = np.array([[1, 2, 3, 4, 1e4, 5], [3e38, 0, 0, 0, 0, -3e38]], "float32")
    np.testing.assert_array_equal(codec.decompress(codec.compress_codes(x)), x)


@pytest.mark.parametrize("max_bytes", [0.5, 6])
def test_max_bytes_sets_the_mean_size(model, max_bytes):
    codec = mine_ib.fit_codec(model, make_inputs(4000), max_bytes=max_bytes, component_count=4)
    size = measure_bytes(codec.compress(make_inputs(2000, seed=1)))
    assert size == pytest.approx(max_bytes, abs=0.1)


def test_error_follows_each_sample_sigma():
    encoder = mine_ib.GaussianEncoder(None, 2)
    encoder.build((None, 2))
    encoder.mean_head.set_weights([np.eye(2), np.zeros(2)])
    encoder.stddev_head[0].set_weights([np.array([[0.015, 0.015], [0, 0]]), np.full(2, -1.5)])
    x = np.random.default_rng(0).normal(0, 3, (4000, 2)).astype("float32")
    x[:, 0] += np.resize([-100, 100], len(x))  # σ is 0.05 in one cluster, and 1 in the other.
    codec = mine_ib.fit_codec(encoder, x, component_count=4)
    errors = codec.decompress(codec.compress(x)) - x
    assert 0.03 < errors[::2].std() < 0.055
    assert 0.6 < errors[1::2].std() < 1.1
    exported = codec.export_encoder()
    assert "mine_ib" not in json.dumps(keras.saving.serialize_keras_object(exported))
    assert codec.compress_codes(**exported(x[:50])) == codec.compress(x[:50])


def test_output_function_spends_the_bits_on_what_it_reads(model):
    x = make_inputs(2000)
    errors = []
    for function in (None, lambda codes: codes[:, 3]):
        codec = mine_ib.fit_codec(
            model, x, max_bytes=1, output_function=function, component_count=4
        )
        messages = codec.compress(x)
        assert measure_bytes(messages) < 1.05
        errors.append(np.std(codec.decompress(messages)[:, 3] - x[:, 3]))
    assert errors[0] > 1.8  # The dimension is dropped.
    assert errors[1] < 0.2


def test_evaluation_reports_the_real_size_and_the_decoded_metrics(model):
    x = make_inputs(300)
    y = (x[:, 3] > 0).astype(int)
    codec = mine_ib.fit_codec(model, x)
    logits = codec.decode(codec.decompress(messages := codec.compress(x)))
    assert evaluate_codec(model, x, x, y) == pytest.approx(
        {
            "bytes": (len(codec.compress_stream(x)) - 48) / len(x),
            "message_bytes": measure_bytes(messages),
            "task_loss": float(CROSS_ENTROPY(y, logits)),
            "accuracy": np.mean(logits.argmax(axis=1) == y),
        },
        rel=1e-4,
    )


def test_tokens_cost_their_entropy_and_keep_their_masks(token_model, token_codec):
    x = make_tokens(400, seed=1)
    bits = 8 * (len(token_codec.compress_stream(x)) - 48) / len(x)
    assert bits == pytest.approx(3 + 2 * np.count_nonzero(x) / len(x), rel=0.03)
    x[0], x[1, :3], x[2] = 0, 0, [1, 0, 2, 0, 0, 3, 4, 1, 2]
    codes = token_codec.decompress(token_codec.compress(x))
    np.testing.assert_allclose(codes, token_model.encode(x, sample=False), atol=1e-4)
    np.testing.assert_array_equal(codes.any(axis=-1), x > 0)
    expected = to_numpy(token_model(x[2:]))
    np.testing.assert_allclose(token_codec.decode(codes[2:]), expected, atol=1e-3 + TOLERANCE)


def test_batches_of_other_lengths_share_one_stream(token_codec):
    batches = [(np.full((2, 3), 1),), (np.full((1, 40), 4),)]
    codes = token_codec.decompress_stream(token_codec.compress_stream(iter(batches)))
    assert codes.any(axis=-1).sum(axis=1).tolist() == [3, 3, 40]
    with pytest.raises(ValueError, match="at most 262,144 positions"):
        token_codec.compress_codes(np.ones((1, 2**18 + 1, 2)))


def test_zero_code_of_an_unmasked_cell_stays_unmasked():
    encoder = mine_ib.GaussianEncoder(None, 1, per_position=True)
    codec = mine_ib.fit_codec(encoder, np.zeros((16, 2, 3, 1)))
    assert codec.decompress(codec.compress(np.zeros((1, 2, 3, 1)))).all(axis=(1, 2, 3))


@pytest.mark.parametrize("name", ["codec", "token_codec"])
def test_random_bytes_give_finite_codes_or_a_value_error(name, request):
    """The checksums are valid here, so the payloads reach the range decoder."""
    codec = request.getfixturevalue(name)
    rng = np.random.default_rng(0)
    outcomes = set()
    for index in range(400):
        payload = b"\xff" * (index % 12) * (index % 3 == 0) + rng.bytes(rng.integers(20))
        sample_count = int(rng.choice([1, 2, 30, 2**32 - 1]))
        file = io.BytesIO()
        stream_format.write_chunks(file, codec.codebook.digest, [(sample_count, payload)])
        try:
            assert np.isfinite(codec.decompress_stream(file.getvalue())).all()
            outcomes.add("decoded")
        except ValueError as error:
            outcomes.add(str(error)[:21])
    assert outcomes == {"decoded", "The bytes are damaged"}


def test_stream_is_written_and_read_one_chunk_at_a_time(codec):
    file = io.BytesIO()
    sizes = []

    def iterate_batches():
        for seed in range(3):
            sizes.append(file.tell())
            yield (make_inputs(8200, seed),)

    assert codec.write_stream(iterate_batches(), file) == 3 * 8200
    assert np.diff(sizes).min() > 8200
    file.seek(0)
    assert len(next(codec.read_stream(file))) == 8200
    assert file.tell() == sizes[1]


def test_stream_of_another_codec_is_rejected(codec, token_codec):
    with pytest.raises(ValueError, match="another codec"):
        token_codec.decompress_stream(codec.compress_stream(make_inputs(1)))


@pytest.mark.contract
@pytest.mark.parametrize("name", ["codec", "token_codec"])
def test_halves_load_without_each_other(name, request, tmp_path):
    codec = request.getfixturevalue(name)
    x = make_inputs(9) if name == "codec" else make_tokens(9)
    paths = [tmp_path / f"{part}.keras" for part in ("sender", "receiver")]
    for path in paths:
        codec.save(path, path.stem)
    sender, receiver = map(mine_ib.load_codec, paths)
    assert sender.compress(x) == codec.compress(x)
    codes = receiver.decompress_stream(sender.compress_stream(x))
    np.testing.assert_array_equal(receiver.decode(codes), codec.decode(codes))
    contents = [b"".join(map(z.read, z.namelist())) for z in map(zipfile.ZipFile, paths)]
    assert [b"GaussianEncoder" in content for content in contents] == [True, False]
    assert [b"noise_source" in content for content in contents] == [True, False]
    with pytest.raises(ValueError, match="no encoder"):
        receiver.compress(x)
    with pytest.raises(ValueError, match="no decoder"):
        sender.decode(codes)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: mine_ib.Bottleneck(make_linear_channel(6, 1.0)),
        lambda: mine_ib.MultiViewBottleneck(make_linear_channel(6, 1.0)),
        lambda: mine_ib.AdditiveNoiseEncoder(None, 6, stddev=1.0),
    ],
    ids=["layer", "multi-view", "input noise"],
)
def test_other_bottlenecks_compress_their_noise_free_code(make_model):
    model, x = make_model(), make_inputs(100)
    encoder = getattr(model, "encoder", model)
    codec = mine_ib.fit_codec(model, x)
    assert codec.compress(x) == (messages := codec.compress(x))
    means = encoder.encode(x, sample=False)
    noise = np.std(encoder.encode(x, seed=0) - means)
    assert np.std(codec.decompress(messages) - means) < min(noise, means.std() / 3)


def test_fair_model_compresses_only_released_codes(tmp_path):
    model = keras.saving.load_model(STORED / "max_gap_with_digest.keras")
    x = stored_sweeps.make_data(200, 0)[0]
    codec = mine_ib.fit_codec(model, x, component_count=2)
    codec.save(tmp_path / "sender.keras", "sender")
    sender = mine_ib.load_codec(tmp_path / "sender.keras")
    assert sender.compress(x, seed=1) == codec.compress_codes(model.encode(x, seed=1))
    copies = x[:1].repeat(1000, axis=0)
    exported = sender.export_encoder()(copies)
    assert list(exported) == ["codes"]
    noise = model.encode(copies).std(axis=0).min()
    for messages in (sender.compress(copies), sender.compress_codes(**exported)):
        assert codec.decompress(messages).std(axis=0).max() > 0.8 * noise
    assert sender.compress(copies) != sender.compress(copies)

    record = model.hiding.record
    certificate = record.certificate.apply_erasure(1.0)
    model.hiding.bind_certificate(record.schema, certificate, (0.5,) * model.encoder.latent_dim)
    codec.save(tmp_path / "erasing.keras")
    assert len(set(mine_ib.load_codec(tmp_path / "erasing.keras").compress(x))) == 1
    bias = sender.source.encoder.mean_head.bias
    bias.assign(bias + 1)
    with pytest.raises(NotCertifiedError, match="no certificate"):
        sender.compress(x)


def test_missed_gap_is_refused_by_every_output(tmp_path):
    model = keras.saving.load_model(STORED / "max_gap_missed.keras")
    x = stored_sweeps.make_data(32, 0)[0]
    mine_ib.fit_codec(model, x, accept_gap=0.8).save(tmp_path / "codec.keras")
    codec = mine_ib.load_codec(tmp_path / "codec.keras")
    assert len(codec.compress(x, accept_gap=0.8)) == 32
    for call in (codec.compress, codec.compress_stream, lambda x: mine_ib.fit_codec(model, x)):
        with pytest.raises(NotCertifiedError, match="accept_gap=0.755"):
            call(x)
    with pytest.raises(NotCertifiedError, match="accept_gap=0.755"):
        codec.export_encoder()


def test_invalid_arguments_name_their_cause(model, codec, token_model):
    x = make_inputs(20)
    calls = {
        "max_bytes=0": lambda: mine_ib.fit_codec(model, x, max_bytes=0),
        "at least 16 samples": lambda: mine_ib.fit_codec(model, x[:3]),
        "needs `max_bytes`": lambda: mine_ib.fit_codec(model, x, output_function=np.abs),
        "one row for each": lambda: mine_ib.fit_codec(
            model, x, max_bytes=1, output_function=lambda codes: codes[:1]
        ),
        "component_count=5000": lambda: mine_ib.fit_codec(model, x, component_count=5000),
        "latent_dim=4000": lambda: mine_ib.fit_codec(mine_ib.GaussianEncoder(None, 4000), x),
        "with a density": lambda: mine_ib.fit_codec(
            mine_ib.AdditiveNoiseEncoder(output_noise=False), x
        ),
        "model=Dense": lambda: mine_ib.fit_codec(model.decoder, x),
        "mask is stored": lambda: mine_ib.fit_codec(token_model, make_tokens(64), max_bytes=0.1),
        "must be finite": lambda: codec.compress(x * np.nan),
        "last of size 6": lambda: codec.compress_codes(x[:, :2]),
        "list of bytes": lambda: codec.decompress(b"abc"),
        "part='half'": lambda: codec.save("codec.keras", "half"),
        "not a codec": lambda: mine_ib.load_codec(STORED / "gan.keras"),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
