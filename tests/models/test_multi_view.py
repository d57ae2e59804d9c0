"""`MultiViewBottleneck`, on views whose shared information is known."""

import math

import keras
import numpy as np
import pytest
from helpers import NO_XLA, assert_same_state, make_blobs

import mine_ib
from mine_ib import synthetic
from mine_ib.evaluation.contrastive import compute_contrastive_fields

X, LABELS = make_blobs(400)


def make_model(augmentation=None, latent_dim=2, xla=False, **options):
    encoder = mine_ib.GaussianEncoder(keras.layers.Dense(16, "relu"), latent_dim)
    model = mine_ib.MultiViewBottleneck(encoder, augmentation, **options)
    model.compile(keras.optimizers.Adam(0.01), **({} if xla else NO_XLA))
    return model


def make_class_views(count, seed):
    """Two views that share only one of four well separated classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=count)
    views = 5 * np.eye(6)[labels] + rng.standard_normal((2, count, 6)) * [0.5, 0.5, 0.5, 0.5, 2, 2]
    return (*views.astype("float32"), labels)


def test_contrastive_bound_of_the_optimal_critic_matches_the_gaussian_closed_form():
    x, y, expected = synthetic.gaussian(6000, 0.8)
    order = np.argsort(x[:, 0])  # In sorted blocks the negatives would resemble the positive.
    x, y = x[order], y[order]
    precision = 1 / (1 - 0.8**2)
    queries = np.hstack([0.8 * precision * x, np.ones_like(x)])
    keys = np.hstack([y, -0.5 * (precision - 1) * y**2])
    fields = compute_contrastive_fields(queries, keys, np.arange(6000), np.random.default_rng(0))
    assert fields["relevance"] == pytest.approx(expected, abs=3 * fields["relevance_stderr"])
    assert fields["relevance"] + fields["task_loss"] == pytest.approx(math.log(2000))


def test_high_beta_is_annealed_and_keeps_exactly_the_shared_class():
    first, second, _ = make_class_views(2000, 0)
    model = make_model(beta=0.5)
    history = model.fit(first, second, batch_size=100, epochs=30, verbose=0).history
    assert history["beta"][0] == pytest.approx(0.005)
    assert history["beta"][-1] == pytest.approx(0.5)
    result = model.information(*make_class_views(2000, 1)[:2])
    assert math.log(4) - 0.08 < result.relevance < math.log(4) + 0.02
    assert result.rate_upper < math.log(4) + 0.2
    assert "relevance I(Z;Y) >=" in str(result)


@pytest.mark.slow
def test_paired_encoders_reach_the_gaussian_curve_at_a_target_rate():
    x, y, _ = synthetic.gaussian(16_000, 0.9, 1, 3)
    model = make_model(second_encoder=keras.layers.Dense(16, "relu"), target_rate=1.0, xla=True)
    model.fit(x[:10_000], y[:10_000, :2], batch_size=100, epochs=30, verbose=0)
    result = model.information(x[10_000:], y[10_000:, :2])
    assert result.rate_upper == pytest.approx(1.0, abs=0.15)
    optimum = -0.5 * math.log(1 - 0.9**2 * (1 - math.exp(-2 * result.rate_upper)))
    assert result.relevance == pytest.approx(optimum, abs=0.07)


def test_collapsed_code_is_reported():
    model = make_model(beta=5.0, penalty="vib")
    first, second = np.random.default_rng(0).standard_normal((2, 1000, 3))
    with pytest.warns(RuntimeWarning, match="collapsed"):
        model.fit(first, second, batch_size=100, epochs=8, verbose=0)
    assert "collapsed" in str(model.information(first, second))


@pytest.mark.contract
@pytest.mark.filterwarnings("error:Gradients do not exist")
@pytest.mark.parametrize("is_paired", [False, True])
def test_saved_model_resumes_like_the_original(is_paired, tmp_path):
    if is_paired:
        second_encoder = mine_ib.GaussianEncoder(keras.layers.Dense(8, "relu"), 3)
        model = make_model(second_encoder=second_encoder, beta=0.1, penalty="vib")
    else:
        model = make_model(keras.layers.GaussianNoise(0.3), beta=0.1, penalty="vib")
    data = (X, X[:, :3] + 1) if is_paired else (X,)
    history = model.fit(*data, batch_size=100, epochs=3, validation_data=data, verbose=0).history
    assert history["val_relevance"][-1] > history["val_relevance"][0]
    assert history["relevance"][-1] + history["task_loss"][-1] == pytest.approx(math.log(100))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(X, verbose=0), model.encode(X, sample=False), 0, 1e-5)
    for copy in (model, loaded):
        copy.fit(*data, batch_size=100, verbose=0)
    assert_same_state(model, loaded, atol=1e-5)
    assert 0 < loaded.information(*data).relevance < math.log(len(X))


@pytest.mark.contract
@pytest.mark.long
def test_image_augmentation_trains_inside_the_step_with_the_default_penalty():
    images = mine_ib.datasets.load("digits").train[0][:300].reshape(-1, 8, 8, 1) / 16
    views = keras.Sequential([keras.layers.RandomRotation(0.03), keras.layers.RandomCrop(7, 7)])
    backbone = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(4)])
    model = mine_ib.MultiViewBottleneck(mine_ib.GaussianEncoder(backbone, 2), views, target_rate=1)
    model.compile("adam")
    with pytest.warns(RuntimeWarning, match="target"):
        history = model.fit(images, batch_size=100, validation_data=images, verbose=0).history
    assert history["beta"][0] > 0
    assert "augmented view" in str(model.information(images))


@pytest.mark.slow
def test_sweep_takes_unlabelled_arrays_and_resumes(tmp_path):
    def build(beta):
        return make_model(keras.layers.GaussianNoise(0.5), beta=beta, penalty="vib")

    options = {"betas": [0.01, 0.5], "epochs": 30, "directory": tmp_path, "verbose": False}
    frame = mine_ib.sweep(build, X[:200], X[200:300], test=X[300:], **options).to_frame()
    assert frame.rate_upper[0] > frame.rate_upper[1] + 0.5
    assert frame.relevance[0] > frame.relevance[1]
    curve = mine_ib.sweep(build, X[:200], X[200:300], test=X[300:], **options)
    assert curve.to_frame().equals(frame)
    assert curve.best().beta == 0.01


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="uses tf.data")
def test_dataset_of_pairs_builds_the_second_encoder():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((X, X[:, :3])).batch(150)
    model = make_model(second_encoder=keras.layers.Dense(8), penalty="vib")
    model.fit(dataset, epochs=10, shuffle=False, verbose=0)
    result = model.information(dataset)
    assert result.relevance == pytest.approx(model.information(X, X[:, :3]).relevance, abs=0.15)
    assert result.relevance > 1


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X,), {}, "needs two views"),
        ((X, X[:-1]), {}, r"same number of samples.*\[400, 399\]"),
        ((X, X[:, :3]), {}, "same shape.*second_encoder"),
        ((X, LABELS), {}, "not labels"),
        ((X, X), {"batch_size": 1}, "at least 2 samples per batch"),
        ((X, X), {"class_weight": {0: 2.0}}, "no labels"),
    ],
)
def test_fit_rejects_invalid_views(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        make_model(penalty="vib").fit(*arguments, verbose=0, **options)


def test_constructor_and_compile_reject_invalid_arguments():
    with pytest.raises(ValueError, match="with a density"):
        mine_ib.MultiViewBottleneck(mine_ib.AdditiveNoiseEncoder(None, 2, output_noise=False))
    with pytest.raises(ValueError, match="not both"):
        make_model(keras.layers.Dropout(0.1), second_encoder=keras.layers.Dense(2))
    with pytest.raises(ValueError, match="no labels"):
        make_model(penalty="ceb")
    with pytest.raises(ValueError, match="takes no `loss`"):
        make_model().compile("adam", loss="mse")
