"""The relevance of targets other than one class label, against closed forms."""

import dataclasses
import math

import keras
import numpy as np
import pytest
from helpers import make_linear_channel
from keras import layers, ops
from scipy import special, stats

import mine_ib

ROWS = 1000
BINARY = keras.losses.BinaryCrossentropy(from_logits=True)
FLIP_PROBABILITY = 0.1
BIT_RELEVANCE = math.log(2) - stats.entropy([FLIP_PROBABILITY, 1 - FLIP_PROBABILITY])
LOGIT = special.logit(1 - FLIP_PROBABILITY)


def evaluate(x, y, decode, loss, encoder=None, **options):
    """`information` for a code that equals x, and the decoder function `decode`."""
    encoder = encoder or make_linear_channel(x.shape[1], 1e-3)
    model = mine_ib.InformationBottleneck(encoder, layers.Lambda(decode), penalty="vib")
    model.compile("adam", loss)
    return model.information(x, y, groups=False, **options)


def make_noisy_bits(count):
    """Independent signs, and their bits after a binary symmetric channel."""
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(ROWS, count))
    return 2.0 * bits - 1, bits ^ (rng.random(bits.shape) < FLIP_PROBABILITY)


def make_gaussian_pair(noise_stddev):
    x, noise = np.random.default_rng(1).standard_normal((2, ROWS, 1))
    return x, x + noise_stddev * noise, 0.5 * math.log(1 + noise_stddev**-2)


def assert_is_tight(result, expected):
    assert result.relevance_stderr < 0.06
    assert result.relevance == pytest.approx(expected, abs=3 * result.relevance_stderr + 0.01)


def test_independent_labels_add_their_relevance():
    x, y = make_noisy_bits(3)
    assert_is_tight(evaluate(x, y, lambda z: LOGIT * z, BINARY), 3 * BIT_RELEVANCE)
    result = evaluate(x, y, lambda z: LOGIT * z, BINARY, label_entropy=3 * math.log(2))
    assert_is_tight(result, 3 * BIT_RELEVANCE)
    assert result.relevance_cap is None


def test_copies_of_one_label_count_once():
    """The sum of the marginal entropies minus the loss would give five times the relevance."""
    x, y = make_noisy_bits(1)
    result = evaluate(x, y.repeat(5, 1), lambda z: LOGIT * ops.repeat(z, 5, 1), BINARY)
    assert_is_tight(result, BIT_RELEVANCE)


@pytest.mark.parametrize(("scale", "noise_stddev"), [(1e-3, 0.5), (1e3, 0.1)])
def test_squared_error_gives_the_gaussian_relevance_in_any_unit(scale, noise_stddev):
    x, y, expected = make_gaussian_pair(noise_stddev)
    result = evaluate(x, scale * y[:, 0], lambda z: scale * z, "mse")
    assert_is_tight(result, expected)
    assert "by InfoNCE" in str(result)


@pytest.mark.contract
@pytest.mark.parametrize("pack", [list, lambda pair: dict(zip("ba", pair, strict=True))])
def test_outputs_with_different_losses_and_units_add_their_relevance(pack):
    signs, bits = make_noisy_bits(1)
    x, y, expected = make_gaussian_pair(0.5)
    result = evaluate(
        np.hstack([signs, x]),
        pack([bits[:, 0], 100 * y]),
        lambda z: pack([z[:, :1], 100 * z[:, 1:]]),
        pack([BINARY, "mse"]),
    )
    assert_is_tight(result, BIT_RELEVANCE + expected)


def test_dense_mask_counts_only_the_pixels_that_are_not_ignored():
    x, y = make_noisy_bits(4)
    y = np.where(np.random.default_rng(2).random(y.shape) < 0.5, 255, y)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)

    def decode(z):
        return ops.reshape(ops.stack([0 * z, LOGIT * z], axis=-1), (-1, 2, 2, 2))

    result = evaluate(x, y.reshape(-1, 2, 2), decode, loss, label_entropy=9.0)
    assert_is_tight(result, 2 * BIT_RELEVANCE)
    assert "`label_entropy` is unused" in str(result)


def test_unrelated_target_has_no_relevance():
    x, y, _ = make_gaussian_pair(0.5)
    assert evaluate(x, y[::-1].copy(), lambda z: z, "mse").relevance < 0.01


def test_saturated_bound_is_reported():
    x = make_gaussian_pair(0.5)[0][:40]
    result = evaluate(x, x, lambda z: z, "mse")
    assert math.log(20) - 0.3 < result.relevance <= result.relevance_cap
    assert "by InfoNCE (near 3.00, the most" in str(result)


def test_report_says_why_a_batch_level_loss_has_no_bound():
    x, y = make_noisy_bits(2)
    result = evaluate(x[:50], y[:50], ops.sigmoid, keras.losses.Dice())
    assert result.relevance is None
    assert "no bound, since the loss 'dice' has one value for a batch" in str(result)
    assert ">= 1.000 ± 0.100 nats\n" in str(
        dataclasses.replace(result, relevance=1.0, relevance_stderr=0.1, relevance_note="")
    )
