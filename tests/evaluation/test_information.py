"""The rate and relevance bounds on channels whose information is known."""

import math

import keras
import numpy as np
import pytest
from helpers import make_blobs, make_classifier, make_linear_channel
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, special, stats

import mine_ib
from mine_ib.evaluation import gaussian_rate

pytestmark = pytest.mark.contract
RNG = np.random.default_rng


def is_enclosed(result, expected, width):
    low, high = result.rate_interval
    return low <= expected <= high and high - low < width


@pytest.mark.parametrize("gain", [1, 10])
def test_bounds_enclose_the_rate_of_a_gaussian_channel(gain):
    result = mine_ib.rate_bounds(
        make_linear_channel(1, 0.5 * gain, gain), RNG(0).standard_normal((5000, 1))
    )
    assert is_enclosed(result, 0.8047, 0.06)


@pytest.mark.parametrize(
    ("latent_dim", "stddev", "width"), [(256, 8.0, 0.3), (256, 1.0, 3), (8, 0.01, 30)]
)
def test_bounds_hold_for_wide_codes_and_rates_above_log_n(latent_dim, stddev, width):
    expected = latent_dim / 2 * math.log1p(stddev**-2)
    result = mine_ib.rate_bounds(
        make_linear_channel(latent_dim, stddev), RNG(0).standard_normal((3000, latent_dim))
    )
    assert result.rate_interval[0] <= expected <= result.rate_interval[1] < expected + width
    assert result.rate_lower <= result.rate_cap + 1e-6


def test_upper_bound_holds_for_duplicated_and_grouped_samples():
    encoder = make_linear_channel(8, 0.2)
    expected = 4 * math.log(26)
    x = RNG(0).standard_normal((300, 8)).repeat(10, axis=0)
    assert is_enclosed(mine_ib.rate_bounds(encoder, x), expected, 9)
    jittered = x + 1e-3 * RNG(1).standard_normal(x.shape)
    assert is_enclosed(
        mine_ib.rate_bounds(encoder, jittered, groups=np.arange(3000) // 10), expected, 9
    )
    # Without grouping, the same data invalidate the upper bound.
    assert mine_ib.rate_bounds(encoder, jittered, groups=False).rate_upper < expected - 3


@pytest.mark.parametrize("latent_dim", [4, 10, 20])
def test_upper_bound_holds_for_near_duplicates_and_autocorrelated_samples(latent_dim):
    encoder = make_linear_channel(latent_dim, math.expm1(40 / latent_dim) ** -0.5)  # 20 nats.
    x = RNG(0).standard_normal((1000, latent_dim)).repeat(2, axis=0)
    result = mine_ib.rate_bounds(encoder, x + 1e-6 * RNG(1).standard_normal(x.shape))
    assert 19.5 <= result.rate_upper < 22
    assert "near copies" in str(result)
    innovations = RNG(0).standard_normal((6000, latent_dim)) * math.sqrt(1 - 0.99**2)
    result = mine_ib.rate_bounds(
        encoder, signal.lfilter([1], [1, -0.99], innovations, axis=0)[1000:]
    )
    assert result.rate_upper >= 19.5
    assert "order of the rows" in str(result)


@pytest.mark.parametrize(("bits", "offset"), [(8, 0), (3, -0.5)])
def test_rate_of_binary_features_equals_their_entropy(bits, offset):
    x = RNG(0).integers(0, 2, (5000, bits)) + offset
    result = mine_ib.rate_bounds(make_linear_channel(bits, 0.02), x)
    assert (result.rate_lower, result.rate_upper) == pytest.approx(
        [bits * math.log(2)] * 2, abs=0.1
    )


def test_rate_of_a_one_hot_input_equals_its_entropy():
    x = np.eye(4)[RNG(0).integers(0, 4, 2000)]
    result = mine_ib.rate_bounds(make_linear_channel(4, 0.01), x)
    assert (result.rate_lower, result.rate_upper) == pytest.approx((math.log(4),) * 2, abs=0.01)


def test_reservoir_samples_sorted_rows_uniformly():
    x = np.sort(RNG(0).standard_normal(30_000))[:, None]
    result = mine_ib.rate_bounds(make_linear_channel(1, 0.5), x, max_rows=3000)
    assert result.rows == 30_000
    assert is_enclosed(result, 0.8047, 0.08)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 5), st.floats(0.05, 3))
def test_lower_bound_matches_a_direct_sum(seed, latent_dim, size):
    mean, log_scale = RNG(seed).standard_normal((2, 90, latent_dim))
    stddev = size * np.exp(0.3 * log_scale)
    groups = np.arange(90)
    rates = gaussian_rate.compute_gaussian_rates(mean, stddev, groups, RNG(seed + 1))
    lower, upper = rates.compute_bounds(groups)
    z = mean + stddev * RNG(seed + 1).standard_normal(mean.shape)
    pairs = stats.norm.logpdf(z[:, None], mean, stddev).sum(axis=-1)
    values = np.diag(pairs) - special.logsumexp(pairs, axis=1) + math.log(90)
    assert lower == pytest.approx((values.mean(), stats.sem(values)), abs=1e-5)
    # The fitted marginal can be tighter than leave-one-out, or slightly looser by its weights.
    leave_one_out = special.logsumexp(pairs, axis=1, b=1 - np.eye(90)) - math.log(89)
    assert upper.value < np.mean(np.diag(pairs) - leave_one_out) + 0.1


def test_custom_encoder_supports_training_and_bounds():
    class Shifted(mine_ib.StochasticEncoder):
        has_density = True

        def center(self, x):
            return x

        def draw(self, x, stream, training=False):
            noise = keras.random.normal(keras.ops.shape(x), seed=stream)
            return mine_ib.Code(x, x + 0.5 * noise, x, 0.5 * keras.ops.ones_like(x), noise)

    x = RNG(0).standard_normal((3000, 1)).astype("float32")
    model = mine_ib.InformationBottleneck(Shifted(None, 1), keras.layers.Dense(1), 0.1, "vib")
    model.compile("adam", "mse")
    history = model.fit(x, x, batch_size=1000, verbose=0).history
    expected_kl = 0.5 * (np.mean(x**2) + 0.25 - 1) - math.log(0.5)
    assert history["mi"] == pytest.approx([expected_kl], abs=1e-3)
    assert is_enclosed(model.information(x), 0.8047, 0.08)


@pytest.mark.parametrize(
    ("input_stddev", "max_width"), [(0.2, 0.08), pytest.param(0.6, 0.2, marks=pytest.mark.slow)]
)
def test_inner_rate_is_subtracted_from_the_bounds_and_the_logged_rate(input_stddev, max_width):
    x = RNG(0).standard_normal((4000, 1)).astype("float32")
    expected = 0.5 * np.log1p(1 / (input_stddev**2 + np.exp(-2)))  # The initial output σ is 1 / e.
    additive = mine_ib.AdditiveNoiseEncoder(None, 1, input_stddev)
    propagated = mine_ib.PropagatedNoiseEncoder(None, 1, 1)
    for encoder, kernel in ((propagated, [[1], [input_stddev]]), (additive, [[1]])):
        encoder.build((None, 1))
        encoder.mean_head.set_weights([np.array(kernel), np.zeros(1)])
        assert is_enclosed(mine_ib.rate_bounds(encoder, x), expected, max_width)
    if input_stddev > 0.5:  # Without the correction, the logged rate would be 0.65 nats higher.
        model = mine_ib.InformationBottleneck(additive, keras.layers.Dense(1), 0.0)
        model.compile(keras.optimizers.SGD(0.0), "mse")
        logs = model.fit(x, x, batch_size=100, epochs=12, verbose=0).history
        assert logs["mi"][-1] == pytest.approx(expected, abs=0.1)


def test_bounds_hold_for_encoders_without_a_density():
    x = RNG(0).standard_normal((1500, 2))
    additive = mine_ib.AdditiveNoiseEncoder(None, 2, 0.5, output_noise=False)
    propagated = mine_ib.PropagatedNoiseEncoder(None, 1, 1, output_noise=False)
    assert is_enclosed(mine_ib.rate_bounds(additive, x), 2 * 0.8047, 0.25)
    propagated.build((None, 2))
    propagated.mean_head.set_weights([np.array([[1], [0], [0.5]]), np.zeros(1)])
    result = mine_ib.rate_bounds(propagated, x)
    assert result.rate_upper is None
    assert result.rate_lower == pytest.approx(0.8047, abs=0.08)
    assert "no upper bound" in str(result)


@pytest.mark.parametrize(
    ("loss", "latent_dim", "encode", "is_class_likelihood"),
    [
        ("sparse_categorical_crossentropy", 2, lambda y: y, True),
        ("categorical_crossentropy", 2, lambda y: np.eye(2)[y], True),
        ("binary_crossentropy", 1, lambda y: y, True),
        (
            keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
            2,
            lambda y: np.eye(2)[y],
            False,
        ),
        ("categorical_crossentropy", 2, lambda y: 0.1 + 0.8 * np.eye(2)[y], False),
        ("hinge", 1, lambda y: y, False),
    ],
)
def test_relevance_of_a_constant_decoder_matches_its_formula(
    loss, latent_dim, encode, is_class_likelihood
):
    y = (np.arange(400) % 4 == 0).astype(int)
    decoder = keras.layers.Dense(latent_dim, "sigmoid", kernel_initializer="zeros")
    model = mine_ib.InformationBottleneck(mine_ib.GaussianEncoder(None, 2), decoder, penalty="vib")
    model.compile("adam", loss)
    result = model.information(make_blobs(400)[0], encode(y))
    expected = stats.entropy([1, 3]) - math.log(2) if is_class_likelihood else 0.0
    assert result.relevance == pytest.approx(expected, abs=1e-6)
    assert (result.label_entropy is not None) == is_class_likelihood


def test_dataset_and_arrays_give_equal_results():
    tf = pytest.importorskip("tensorflow")
    model = make_classifier(penalty="vib")
    x, y = make_blobs(500)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(100)
    assert model.information(dataset) == model.information(x, y, batch_size=100)
    for data, options, message in [
        ((dataset.repeat(),), {}, "for ever"),
        ((dataset.unbatch(),), {}, "batches"),
        ((x, y[:9]), {}, "same number of rows"),
        ((x[:5], y[:5]), {}, "at least 10"),
        ((x, y), {"groups": [1, 2]}, "each of 500 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.information(*data, **options)


@pytest.mark.parametrize(("class_count", "drift"), [(10, 0.5), (150, 0.0)])
@pytest.mark.filterwarnings("ignore::mine_ib.data.dependence.RowWarning")
def test_rows_sorted_by_label_give_the_shuffled_bounds(class_count, drift):
    """As with MNIST's writers, adjacent rows of a class may also resemble each other."""
    rng = RNG(0)
    labels = np.arange(3000) * class_count // 3000
    x = rng.normal(4 * rng.standard_normal((class_count, 8))[labels], 0.5)
    x += drift * rng.standard_normal((1000, 8)).repeat(3, axis=0)
    decoder = keras.Sequential([keras.layers.Dense(class_count, "softmax")])
    model = mine_ib.InformationBottleneck(make_linear_channel(8, 1.0), decoder)
    model.compile("adam", "sparse_categorical_crossentropy")
    order = rng.permutation(3000)
    expected = model.information(x[order], labels[order])
    result = model.information(x, labels)
    assert result.rate_upper == pytest.approx(expected.rate_upper, abs=0.15)
    assert result.rate_lower == pytest.approx(expected.rate_lower, abs=0.15)
    assert bool(result.notes) == bool(drift)


def test_detected_series_is_a_warning():
    with pytest.warns(UserWarning, match="order of the rows"):
        mine_ib.rate_bounds(make_linear_channel(1, 1), RNG(0).standard_normal((500, 1)).cumsum(0))
