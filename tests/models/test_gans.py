"""Training, resuming and sampling of `MineGAN` and `MineBiGAN`."""

import keras
import numpy as np
import pytest
from helpers import NO_XLA, assert_same_state, to_numpy
from keras import layers

import mine_ib

pytestmark = pytest.mark.contract
X = (np.random.default_rng(0).standard_normal((256, 2)) * 0.5 + [2, -1]).astype("float32")
FIT_OPTIONS = {"batch_size": 64, "shuffle": False, "verbose": 0}


def make_mlp(outputs, *first):
    return keras.Sequential([*first, layers.Dense(16, "relu"), layers.Dense(outputs)])


def make_gan(beta=1.0, **options):
    keras.utils.set_random_seed(0)
    return mine_ib.MineGAN(make_mlp(2), make_mlp(1), 2, 3, beta, code="categorical", **options)


def make_bigan(**options):
    x, z = keras.Input((2,)), keras.Input((3,))
    discriminator = keras.Model(
        [x, z], make_mlp(1, layers.Dropout(0.1, (None, 5)))(layers.Concatenate()([x, z]))
    )
    return mine_ib.MineBiGAN(
        mine_ib.GaussianEncoder(make_mlp(8), 3),
        make_mlp(2, layers.BatchNormalization()),
        discriminator,
        **options,
    )


@pytest.mark.parametrize("make_model", [make_gan, make_bigan])
def test_resuming_is_exact(make_model, tmp_path):
    uninterrupted = make_model()
    uninterrupted.compile(**NO_XLA)
    save = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    history = uninterrupted.fit(X, epochs=4, callbacks=[save], **FIT_OPTIONS).history
    assert set(history) == {"generator_loss", "discriminator_loss", "mi", "beta"}
    resumed = keras.saving.load_model(tmp_path / "2.keras")
    resumed.fit(X, epochs=2, **FIT_OPTIONS)
    assert_same_state(uninterrupted, resumed)
    np.testing.assert_array_equal(uninterrupted.generate(5, seed=1), resumed.generate(5, seed=1))
    if make_model is make_bigan:
        np.testing.assert_allclose(
            resumed.reconstruct(X), to_numpy(resumed.generator(resumed.encode(X))), atol=1e-5
        )


def test_mi_gradient_is_proportional_to_beta_and_clipped():
    def compute_generator_update(beta, **options):
        model = make_gan(beta, **options)
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
        model.build_for_data(X)
        before = model.generator.get_weights()
        model.train_on_batch(X)
        return np.concatenate(
            [(a - b).ravel() for a, b in zip(model.generator.get_weights(), before, strict=True)]
        )

    plain = compute_generator_update(0.0)
    unclipped = compute_generator_update(1e4, adaptive_clipping=False) - plain
    clipped = compute_generator_update(1e4) - plain
    assert np.linalg.norm(unclipped) > 10 * np.linalg.norm(plain)
    np.testing.assert_allclose(
        clipped, unclipped * np.linalg.norm(plain) / np.linalg.norm(unclipped), atol=1e-5
    )
    np.testing.assert_allclose(
        compute_generator_update(2e4, adaptive_clipping=False) - plain,
        2 * unclipped,
        rtol=1e-2,
        atol=1e-2,
    )


@pytest.mark.parametrize("reward_generator", [True, False])
def test_each_network_of_a_bigan_is_clipped_to_its_own_gradient(reward_generator):
    def compute_updates(beta):
        keras.utils.set_random_seed(0)
        model = make_bigan(beta=beta, reward_generator=reward_generator)
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
        model.build_for_data(X)

        def flatten_weights():
            networks = (model.encoder, model.generator)
            return [
                np.concatenate([to_numpy(v).ravel() for v in p.trainable_weights]) for p in networks
            ]

        before = flatten_weights()
        model.train_on_batch(X)
        return [new - old for new, old in zip(flatten_weights(), before, strict=True)]

    pairs = zip(compute_updates(0.0), compute_updates(1e4), strict=True)
    norm_ratios = [
        np.linalg.norm(rewarded - plain) / np.linalg.norm(plain) for plain, rewarded in pairs
    ]
    assert norm_ratios == pytest.approx([1.0, float(reward_generator)], abs=1e-3)


def test_cosine_critic_scores_the_angle():
    critic = mine_ib.CosineCritic(embedding_dim=2, scale=4.0)
    critic.build([(None, 2), (None, 2)])
    critic.set_weights([np.eye(2), np.zeros(2)] * 2)
    scores = critic([np.array([[1e3, 0], [3, 4], [0, 0]]), np.array([[-2.0, 0], [1, 0], [1, 1]])])
    np.testing.assert_allclose(to_numpy(scores), [-4, 2.4, 0], atol=1e-5)


def test_gan_learns_the_data_and_uses_its_code():
    model = make_gan()
    model.compile(*(keras.optimizers.Adam(5e-3, 0.5) for _ in range(3)), **NO_XLA)
    history = model.fit(np.tile(X, (4, 1)), epochs=30, validation_data=(X,), **FIT_OPTIONS).history
    np.testing.assert_allclose(model.generate(2000, seed=0).mean(axis=0), [2, -1], atol=0.4)
    assert 0.6 < history["val_mi"][-1] < np.log(3) + 0.1
    assert not np.allclose(
        model.generate(9, code=0, seed=0), model.generate(9, code=1, seed=0), atol=0.1
    )


def test_invalid_arguments_raise():
    model = make_gan()
    model.compile()
    with pytest.raises(ValueError, match="sample shape must be"):
        model.fit(np.ones((8, 5), "float32"))
    with pytest.raises(ValueError, match="Row 0 holds nan"):
        model.fit(X * np.nan)
    with pytest.raises(ValueError, match="classes from 0 to 2"):
        model.generate(2, code=3)
    with pytest.raises(ValueError, match="takes no"):
        model.compile(loss="mse")


def test_seed_zero_seeds_the_generator_and_the_critic_differently():
    model = make_gan(seed=0)
    assert (
        model.noise_source.get_training_state()[0]
        != model.mine.noise_source.get_training_state()[0]
    )
