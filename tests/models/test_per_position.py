"""Codes for each token or cell: their masks, their rate bounds and their rate maps."""

import math
import warnings

import keras
import numpy as np
import pytest
from helpers import CROSS_ENTROPY, NO_XLA, assert_same_state, to_numpy
from keras import layers, ops

import mine_ib
from mine_ib.evaluation import position_rate
from mine_ib.layers import positions

pytestmark = pytest.mark.filterwarnings("error:.*mask")


def make_sequences(count, length=8, seed=0):
    """Padded filler tokens, of which one is replaced by the token 1 + label."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(length // 2, length + 1, count)
    x = rng.integers(5, 30, (count, length)) * (np.arange(length) < lengths[:, None])
    y = rng.integers(4, size=count)
    keyword_positions = rng.integers(lengths)
    x[np.arange(count), keyword_positions] = 1 + y
    return x, y, keyword_positions


def make_model(decoder=None, extra_layers=(), **options):
    backbone = keras.Sequential([layers.Embedding(30, 8, mask_zero=True), *extra_layers])
    decoder = decoder or keras.Sequential([layers.GlobalAveragePooling1D(), layers.Dense(4)])
    encoder = mine_ib.GaussianEncoder(backbone, 3, per_position=True)
    model = mine_ib.InformationBottleneck(encoder, decoder, **options)
    model.compile(keras.optimizers.Adam(0.02), CROSS_ENTROPY, metrics=["accuracy"], **NO_XLA)
    return model


def make_channel(stddev, backbone=None):
    """Z = X + noise at each position."""
    encoder = mine_ib.GaussianEncoder(backbone, 1, stddev=stddev, per_position=True)
    encoder.build((None, None, 1))
    encoder.mean_head.set_weights([np.eye(1), np.zeros(1)])
    return encoder


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    model = make_model()
    model.fit(*make_sequences(1600)[:2], batch_size=50, epochs=12, verbose=0)
    return model


def test_rate_map_ranks_the_keyword_first_and_padding_has_no_rate(classifier):
    x, _, keyword_positions = make_sequences(300, seed=1)
    rates = classifier.compute_rate_map(x)
    assert np.mean(rates.argmax(axis=1) == keyword_positions) >= 0.95
    assert not rates[x == 0].any()
    longer = classifier.compute_rate_map(np.pad(x[:1], [(0, 0), (0, 5)]))
    np.testing.assert_allclose(longer, np.pad(rates[:1], [(0, 0), (0, 5)]), atol=1e-3)


def test_logged_bound_is_the_sum_of_the_map_and_encloses_the_other_bounds(classifier):
    x, y, _ = make_sequences(600, seed=1)
    logged = classifier.evaluate(x, y, batch_size=100, verbose=0, return_dict=True)
    assert "mi" not in logged
    map_sum = classifier.compute_rate_map(x).sum(axis=1).mean()
    assert logged["mi_sum_bound"] == pytest.approx(map_sum, rel=0.1)
    result = classifier.information(x, y)
    assert 1.2 < result.relevance < result.rate_lower < result.rate_upper < 1.05 * map_sum
    assert f"the sum over {np.mean(x > 0) * 8:.1f} positions" in str(result)


def test_mask_reaches_the_decoder_on_every_path(classifier):
    x = make_sequences(20, seed=1)[0]
    codes = classifier.encode(x, sample=False)
    assert np.array_equal(classifier.encode(x).any(axis=-1), x > 0)
    kernel, bias = classifier.decoder.get_weights()
    expected = codes.sum(axis=1) / (x > 0).sum(axis=1, keepdims=True) @ kernel + bias
    with warnings.catch_warnings(action="ignore"):  # Keras warns for a mask at any nested model.
        exported = classifier.predictor()(x)
    for output in (classifier.predict(x, verbose=0), classifier.decode(codes), exported):
        np.testing.assert_allclose(to_numpy(output), expected, atol=1e-3)


def test_tagger_trains_on_batches_of_different_lengths():
    batches = [make_sequences(32, length, seed=length)[0] for length in (4, 6, 10)]

    def iterate_batches(repeats=1):
        return ((x, x % 4) for _ in range(repeats) for x in batches)

    model = make_model(layers.Dense(4), penalty="vib")
    model.fit(iterate_batches(40), shuffle=False, verbose=0)
    token_count = np.concatenate([(x > 0).sum(axis=1) for x in batches]).mean()
    assert model.beta == pytest.approx(0.01 / token_count, rel=0.15)
    assert model.compute_rate_map(iterate_batches()).shape == (96, 10)
    result = model.information(iterate_batches())
    assert result.metrics["accuracy"] > 0.95
    assert result.relevance > 0.8 * result.relevance_cap > 1


@pytest.mark.contract
def test_layer_in_a_functional_model_charges_only_unmasked_positions():
    x, y, _ = make_sequences(64)
    embedding = layers.Embedding(30, 8, mask_zero=True, embeddings_initializer="he_normal")
    bottleneck = mine_ib.Bottleneck(3, beta=0.5, penalty="vib", per_position=True)
    inputs = keras.Input((None,), dtype="int32")
    pooled = layers.GlobalAveragePooling1D()(bottleneck(embedding(inputs)))
    model = keras.Model(inputs, layers.Dense(4)(pooled))
    model.compile(keras.optimizers.SGD(0.0), CROSS_ENTROPY, **NO_XLA)
    model.fit(x, y, batch_size=64, verbose=0)
    mean, stddev = (to_numpy(t) for t in bottleneck.encoder.posterior(embedding(x)))
    expected = (x > 0) * (0.5 * (mean**2 + stddev**2 - 1) - np.log(stddev)).sum(axis=-1)
    rates = bottleneck.compute_rate_map(embedding(x), batch_size=10)
    np.testing.assert_allclose(rates, expected, atol=1e-3)
    assert bottleneck.rate == pytest.approx(expected.sum(axis=1).mean(), rel=0.01)
    result = mine_ib.rate_bounds(bottleneck.encoder, embedding(x))
    assert result.position_count == pytest.approx((x > 0).sum(axis=1).mean())


@pytest.mark.contract
def test_reloaded_model_resumes_exactly(tmp_path):
    x, y, _ = make_sequences(64)
    model = make_model(beta=0.05)
    model.fit(x, y, batch_size=32, verbose=0)
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, reloaded):
        each.fit(x, y, batch_size=32, verbose=0)
    assert_same_state(model, reloaded, atol=1e-6)
    rates = reloaded.compute_rate_map(x)
    np.testing.assert_allclose(rates, model.compute_rate_map(x), atol=1e-4)
    assert np.array_equal(rates > 0, x > 0)
    padded = np.pad(x, [(0, 0), (0, 3)])
    np.testing.assert_allclose(*(reloaded.predict(a, verbose=0) for a in (x, padded)), atol=1e-5)


def test_default_configs_have_no_new_key():
    encoder = mine_ib.GaussianEncoder(None, 2)
    assert "per_position" not in str(
        mine_ib.InformationBottleneck(encoder, layers.Dense(1)).get_config()
    )


@pytest.mark.parametrize("is_shared", [False, True])
def test_bounds_match_gaussian_channels(is_shared):
    """If all positions repeat one value, the sum overstates the rate."""
    rng = np.random.default_rng(0)
    lengths = rng.choice([1, 4], 2000)
    x = rng.standard_normal((2000, 1 if is_shared else 4, 1))
    x = x * (np.arange(4) < lengths[:, None])[..., None]
    result = mine_ib.rate_bounds(make_channel(1.0, layers.Masking()), x, groups=False)
    position_sum = 0.5 * math.log(2) * lengths.mean()
    rate = 0.5 * np.log(1 + lengths).mean() if is_shared else position_sum
    assert result.rate_upper == pytest.approx(position_sum, abs=3 * result.rate_upper_stderr)
    assert result.rate_lower == pytest.approx(rate, abs=3 * result.rate_lower_stderr)
    assert max(result.rate_lower_stderr, result.rate_upper_stderr) < 0.04


def test_sum_bound_of_a_large_grid_is_estimated_from_a_subset(monkeypatch):
    x = np.random.default_rng(0).standard_normal((30, 40, 40, 1))
    monkeypatch.setattr(position_rate, "MAX_POSITIONS", 4000)
    result = mine_ib.rate_bounds(make_channel(1.0), x, groups=False)
    assert result.rate_upper == pytest.approx(1600 * 0.5 * math.log(2), rel=0.1)
    assert result.rate_lower == pytest.approx(math.log(30))


def test_sampled_positions_cover_the_unmasked_positions_evenly():
    values = ops.reshape(ops.arange(12.0), (2, 2, 3, 1))
    mask = np.isin(np.arange(12), [1, 2, 7, 11]).reshape(2, 2, 3)
    code = mine_ib.Code(None, values, values, values, values, mask=ops.array(mask))
    rows, count = positions.sample_positions(code, keras.random.SeedGenerator(0))
    indices, frequencies = np.unique(to_numpy(rows.z), return_counts=True)
    assert indices.tolist() == [1, 2, 7, 11]
    np.testing.assert_allclose(frequencies, positions.SAMPLED_POSITIONS / 4, atol=1)
    assert float(count) == 2


def test_batch_of_padding_has_no_rate_with_dropout():
    layer = make_model(extra_layers=[layers.Dropout(0.5)]).bottleneck
    assert not to_numpy(layer(np.zeros((4, 5), "int32"), training=True)).any()
    assert layer.rate == 0


def test_unsupported_combinations_raise():
    def make_encoder():
        return mine_ib.GaussianEncoder(None, 2, per_position=True)

    for options in ({"penalty": "ceb"}, {"penalty": "leave_one_out"}, {"critic": "concat"}):
        with pytest.raises(ValueError, match="rate of each position"):
            mine_ib.Bottleneck(make_encoder(), **options)
    x = np.ones((50, 3, 2))
    for call, message in [
        (lambda: make_model(max_gap=0.1), "certificate needs one code"),
        (
            lambda: mine_ib.leakage(make_encoder(), x, sensitive_features=np.arange(50) % 2),
            "certificate needs one code",
        ),
        (lambda: mine_ib.MultiViewBottleneck(make_encoder()), "one code for each view"),
        (lambda: mine_ib.Bottleneck(mine_ib.GaussianEncoder(), per_position=True), "without it"),
        (lambda: make_encoder()(x[:, 0]), "Pool or flatten after"),
        (lambda: mine_ib.Bottleneck(2).compute_rate_map(x), "per_position=True"),
        (lambda: mine_ib.plots.code(make_encoder(), x), "rate_map"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_plot_draws_literal_tokens_and_stretches_cells_over_the_image():
    tokens = [["$\\invalid{$", "b"], ["c"]]
    ax = mine_ib.plots.rate_map([[1.0, 2.0], [3.0, 0.0]], tokens)
    ax.figure.canvas.draw()  # Parsing the first token as mathtext would raise.
    assert ax.collections[0].get_array().tolist() == [1, 2, 3]
    image, cells = mine_ib.plots.rate_map(np.eye(2), image=np.ones((8, 6, 3))).images
    assert cells.get_extent() == image.get_extent()
    with pytest.raises(ValueError, match="must fit"):
        mine_ib.plots.rate_map([1.0], ["a", "b"])
