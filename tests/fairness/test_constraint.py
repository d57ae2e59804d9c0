"""Training a code that hides an attribute, and releasing nothing else."""

import keras
import numpy as np
import pytest
from fairness_data import make_fair_model, make_people
from helpers import NO_XLA, to_numpy
from scipy import stats

import mine_ib
from mine_ib.fairness.penalty import AttributePenalty


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    x, y, s = make_people(40_000)
    model = make_fair_model(max_gap=0.1)
    model.fit(
        x, y, batch_size=256, epochs=15, verbose=0, sensitive_features=np.array(["f", "m"])[s]
    )
    return model


@pytest.mark.contract
@pytest.mark.long
@pytest.mark.slow
def test_one_fit_reaches_the_gap_and_an_attacker_stays_under_it(trained):
    x, y, s = make_people(40_000, seed=1)
    assert 0.05 < trained.certificate.gap_upper <= 0.1
    predictions = trained.predict(x, batch_size=10_000, verbose=0).argmax(axis=1)
    assert np.mean(predictions == y) > 0.85
    for codes in (predictions, *trained.encode(x).T):
        assert stats.ks_2samp(codes[s == 0], codes[s == 1], method="asymp").statistic < 0.1
    with pytest.raises(ValueError, match="'0' was not seen in training"):
        trained.leakage(x, sensitive_features=s)


@pytest.mark.contract
@pytest.mark.long
@pytest.mark.slow
def test_no_seed_or_file_repeats_the_noise_of_any_output(trained, tmp_path):
    x = make_people(64)[0]
    trained.save(tmp_path / "model.keras")
    trained.predictor().save(tmp_path / "predictor.keras")

    def compute_outputs():
        keras.utils.set_random_seed(0)
        model, predictor = (
            keras.saving.load_model(tmp_path / f"{n}.keras") for n in ("model", "predictor")
        )
        assert model.certificate == trained.certificate
        return [
            model.predict(x, 64, 0),
            model.encode(x),
            to_numpy(model(x)),
            predictor.predict(x, 64, 0),
        ]

    for first, second in zip(compute_outputs(), compute_outputs(), strict=True):
        assert np.mean(first != second) > 0.95
    for options in ({"seed": 3}, {"sample": False}):
        np.testing.assert_array_equal(trained.predict(x, **options), trained.predict(x, **options))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only it exports such noise.")
@pytest.mark.slow
def test_an_exported_file_does_not_hold_its_noise(trained, tmp_path):
    import tensorflow as tf

    trained.export(tmp_path / "export", verbose=False)
    served = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        exported = tf.saved_model.load(tmp_path / "export")
        served.append(exported.serve(tf.ones((9, 2))).numpy())
    assert np.mean(served[0] != served[1]) > 0.9


@pytest.mark.contract
def test_the_penalty_estimates_the_information_of_a_rare_group_from_small_batches():
    """Two groups with separate codes share their entropy, even where a batch lacks one."""
    penalty, rng, values = AttributePenalty(1), np.random.default_rng(0), []
    penalty.configure_groups(np.array([[95, 5]]), is_balanced=False)
    for s in (np.arange(400) % 20 == 0).reshape(-1, 8):
        mean, noise = (
            keras.ops.array(a[:, None], "float32") for a in (20.0 * s, rng.normal(size=8))
        )
        code = mine_ib.Code(None, mean + noise, mean, keras.ops.ones_like(mean), noise)
        values.append(float(to_numpy(penalty(code, keras.ops.array(s, "int32"), training=True))))
    assert np.mean(values) == pytest.approx(stats.bernoulli.entropy(0.05), abs=0.005)


@pytest.mark.slow
def test_a_dataset_with_a_fixed_weight_hides_the_group_given_the_label():
    tf = pytest.importorskip("tensorflow")
    x, y, s = make_people(6400)
    dataset = tf.data.Dataset.from_tensor_slices((x, {"labels": y, "sensitive_features": s}))
    gaps = []
    for weight in (0.0, 5.0):
        model = make_fair_model(300, NO_XLA, hide_weight=weight, given_label=True)
        options = {"epochs": 6, "verbose": 0, "shuffle": False, "certify_on": make_people(4000, 1)}
        assert "leak" in model.fit(dataset.batch(128), **options).history
        gaps.append(model.certificate.gap)
    assert model.certificate.given_label
    assert (
        model.information(dataset.batch(128)).relevance
        == model.information(x, y, batch_size=128).relevance
    )
    assert gaps[1] < min(0.07, gaps[0] / 2)


def test_too_few_rows_are_refused_before_training_and_a_miss_warns():
    x, y, s = make_people(3000)
    with pytest.raises(ValueError, match=r"needs about 15,\d{3} rows in all"):
        (model := make_fair_model(max_gap=0.05)).fit(x, y, sensitive_features=s)
    assert model.step_count == 0
    with pytest.raises(ValueError, match="is missing"):
        model.fit(x, y)
    with pytest.raises(ValueError, match="needs a model with `max_gap`"):
        make_fair_model().fit(x, y, sensitive_features=s)
    model = make_fair_model(max_gap=0.15)
    model.hiding.weight.assign(0.0)
    with pytest.warns(RuntimeWarning, match="misses max_gap=0.15"):
        model.fit(x, y, batch_size=50, verbose=0, sensitive_features=s)


def test_class_weight_with_sample_weight_raises_as_in_keras():
    x, y, s = make_people(200)
    weights = {"class_weight": {0: 2.0}, "sample_weight": np.ones(200)}
    with pytest.raises(ValueError, match="`class_weight` and `sample_weight` at the same time"):
        make_fair_model(hide_weight=1.0).fit(x, y, sensitive_features=s, **weights)


@pytest.mark.parametrize("index", [slice(None), slice(0, 500), slice(None, None, -3)])
def test_certifying_on_training_rows_raises(index):
    x, y, s = make_people(2000)
    holdout = (x[index].astype(float), s[index])
    with pytest.raises(ValueError, match="are among the training rows"):
        make_fair_model(hide_weight=1.0).fit(x, y, sensitive_features=s, certify_on=holdout)


@pytest.mark.parametrize("absent", [0, 1])
def test_given_label_needs_every_class_among_the_certification_rows(absent):
    x, y, s = make_people(2000)
    holdout = make_people(2000, seed=1)
    holdout = [array[holdout[1] != absent] for array in holdout]
    model = make_fair_model(hide_weight=1.0, given_label=True)
    with pytest.raises(ValueError, match=f"no sample of class {absent}"):
        model.fit(x, y, sensitive_features=s, certify_on=holdout)


def test_certificate_covers_training_rows_that_leak_more_than_held_out_ones():
    x, y, s = make_people(2000)
    other_x, _, other_s = make_people(4000, seed=1)
    model = make_fair_model(compile_options=NO_XLA, hide_weight=0.0)
    model.fit(x, y, 50, 3, 0, sensitive_features=s, certify_on=(other_x, other_s[::-1]))
    codes = model.encode(x)
    observed = max(stats.ks_2samp(unit[s == 0], unit[s == 1]).statistic for unit in codes.T)
    assert model.certificate.gap < 0.1 < 0.2 < observed < model.certificate.gap_upper + 0.03


@pytest.mark.slow
def test_trade_off_certifies_one_model_for_each_weight():
    def build(weight):
        return make_fair_model(100, NO_XLA, hide_weight=weight)

    data = make_people(2000), make_people(4000, seed=1)
    table = mine_ib.trade_off(build, *data, weights=[0, 10], batch_size=100, epochs=5)
    assert table.gap[1] < 0.1 < 0.2 < table.gap[0]
    assert (table.gap_upper > [model.certificate.gap_upper for model in table.model]).all()
