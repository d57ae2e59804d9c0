"""The hand-written gradients, against finite differences and against the Keras layers."""

import copy

import keras
import numpy as np
import pytest
from scipy import special, stats

import mine_ib
from mine_ib.data.preprocessing import TabularPreprocessor
from mine_ib.data.schema import Schema
from mine_ib.fairness.groups import encode_groups
from mine_ib.fairness.penalty import AttributePenalty
from mine_ib.layers.encoders import Code
from mine_ib.tabular import ensemble, ensemble_training, fold_networks, head, head_trainer
from mine_ib.tabular.arguments import to_table
from mine_ib.tabular.backbone_fit import FittedBackbone
from mine_ib.tabular.head_penalties import CodeBatch, CodeMarginal, StratifiedLeakage
from mine_ib.utils.tensors import to_numpy


def check_gradients(compute_loss, arrays, gradients, step=1e-6, tolerance=1e-4):
    """Compare each gradient with a central difference along a random direction."""
    rng = np.random.default_rng(0)
    for index, gradient in enumerate(gradients):
        direction = rng.standard_normal(gradient.shape)
        losses = [
            compute_loss([a + (i == index and sign * direction) for i, a in enumerate(arrays)])
            for sign in (step, -step)
        ]
        expected = (losses[0] - losses[1]) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=tolerance, abs=1e-7)


@pytest.mark.parametrize(
    ("widths", "dropout"), [((1,), 0), ((3,), 0), ((4, 6, 1), 0), ((4, 3), 0), ((4, 6, 3), 0.3)]
)
def test_member_gradients_equal_finite_differences(widths, dropout):
    rng = np.random.default_rng(0)
    weights = fold_networks.initialize_members(np.ones(7, bool), widths, rng)
    weights = [weight + 0.3 * rng.standard_normal(weight.shape) for weight in weights]
    y = rng.integers(3, size=9)
    batch = fold_networks.Batch(rng.standard_normal((9, 7)), y, rng.random((5, 9)))

    def compute_loss(weights):
        masks = np.random.default_rng(1)
        scores = np.einsum("rf,fmo->mro", batch.x, weights[0]) + weights[1]
        for kernel, bias in zip(weights[2::2], weights[3::2], strict=True):
            is_kept = masks.random(scores.shape, np.float32) >= dropout
            scores = (np.maximum(scores, 0) * is_kept / (1 - dropout)) @ kernel + bias
        losses = 0.5 * np.square(scores[..., 0] - y)
        if widths[-1] > 1:
            losses = -special.log_softmax(scores, axis=-1)[:, np.arange(9), y]
        norm = 0.5 * np.sum(np.square(weights[0]))
        if len(widths) > 1:
            decay = sum(np.sum(np.square(kernel)) for kernel in weights[2::2])
            norm = np.linalg.norm(weights[0], axis=2).sum() + 0.1 * decay
        return np.sum(losses * batch.weights) / 9 + 0.2 * norm

    masks = np.random.default_rng(1)
    gradients = fold_networks.compute_gradients(weights, batch, 0.2, dropout, masks)
    check_gradients(compute_loss, weights, gradients)


@pytest.mark.contract
@pytest.mark.parametrize("max_cached_values", [0, 2**26])
def test_keras_ensemble_reproduces_the_out_of_fold_scores(max_cached_values, monkeypatch):
    monkeypatch.setattr(ensemble_training, "MAX_CACHED_VALUES", max_cached_values)
    frame = mine_ib.synthetic.patients(1500)
    y = (frame.pop("ill") == "yes").to_numpy(int)
    preprocessor = TabularPreprocessor.fit(Schema.infer(frame), frame)
    folds = np.arange(len(y)) % 5
    table = ensemble_training.FoldedTable(
        preprocessor(frame), preprocessor.build_basis_table(), folds, np.ones(len(y), "float32")
    )
    config = ensemble_training.EnsembleConfig((8,), regularization=1, epochs=3)
    fitted = ensemble_training.fit_ensemble(table, y, 2, config, np.random.default_rng(0))
    assert fitted.hyperparameters["network_weight"] > 0.05
    assert np.isin([2, 3, 4], fitted.ensemble.expansion.layout.numpy()[3]).any()  # Wide ramps.
    scores = fitted.ensemble(table.matrix, folds=folds.astype("float32"))
    np.testing.assert_allclose(to_numpy(scores), fitted.scores, atol=1e-4)


def test_multiscale_layout_has_hats_only_at_frequent_values():
    values = np.r_[np.arange(3000.0), [1000.5] * 300][:, None]
    frame = to_table(values)
    preprocessor = TabularPreprocessor.fit(Schema.infer(frame), frame)
    matrix = preprocessor(frame)
    layout = ensemble.build_multiscale_layout(preprocessor.build_basis_table(), matrix)
    (hat,) = ensemble.expand_features(layout, matrix)[:, layout[4] > 0].T
    assert values[hat.argmax(), 0] == 1000.5
    assert layout.shape[1] < preprocessor.slots[0].bin_count / 3


def sample_codes(row_count, rng):
    mean, noise = rng.standard_normal((2, row_count, 2))
    stddev = rng.uniform(0.5, 1, mean.shape)
    return CodeBatch(mean + stddev * noise, mean, stddev, noise)


def test_fitted_marginal_bounds_the_rate_of_two_separate_classes_tightly():
    rng = np.random.default_rng(0)
    marginal = CodeMarginal(2, 8)
    for _ in range(200):
        mean = 20.0 * rng.integers(2, size=(500, 1)).repeat(2, axis=1)
        noise = rng.standard_normal(mean.shape)
        code = CodeBatch(mean + noise, mean, np.ones_like(mean), noise)
        rates, _, responsibility = marginal.compute_rates(code)
        marginal.update_moments(code.z, responsibility, np.full(500, 1 / 500))
    assert rates.mean() == pytest.approx(np.log(2), abs=0.05)


@pytest.mark.parametrize("given_label", [False, True])
def test_leakage_equals_the_keras_penalty_and_has_its_gradient(given_label):
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 2
    sensitive = encode_groups(np.arange(600) // 2 % 2, labels if given_label else None)
    penalty = AttributePenalty(2)
    penalty.configure_groups(sensitive.count_strata(), True)
    leakage = StratifiedLeakage(penalty, sensitive, 128)
    rows = leakage.sample_rows(rng)
    np.testing.assert_array_equal(sensitive.strata[rows], leakage.strata)
    code = sample_codes(len(rows), rng)
    value, *gradients = leakage.compute_gradients(code)

    tensors = Code(None, *(keras.ops.convert_to_tensor(array, "float32") for array in code))
    tensors = tensors._replace(y=keras.ops.array(labels[rows]) if given_label else None)
    expected = penalty.call(tensors, keras.ops.array(sensitive.indices[rows]))
    assert value == pytest.approx(float(expected), rel=1e-3)

    def compute_loss(arrays):
        mean, stddev = arrays
        moved = CodeBatch(mean + stddev * code.noise, mean, stddev, code.noise)
        return leakage.compute_gradients(moved)[0]

    check_gradients(compute_loss, [code.mean, code.stddev], gradients)


def test_stratified_batch_holds_a_rare_group_with_its_importance_weight():
    sensitive = encode_groups(np.arange(1000) < 2)
    penalty = AttributePenalty(1)
    penalty.configure_groups(sensitive.count_strata(), False)
    leakage = StratifiedLeakage(penalty, sensitive, 1024)
    is_rare = leakage.sample_rows(np.random.default_rng(0)) < 2
    assert is_rare.mean() == pytest.approx(0.25, abs=0.01)
    assert leakage.weights[is_rare].sum() == pytest.approx(0.002)


def make_trainer(class_count, **options):
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((400, class_count or 1), np.float32)
    y = scores[:, 0] + 0.5 * rng.standard_normal(400)
    fitted = FittedBackbone(
        None, None, scores, 2 * scores if class_count else scores, y, *[None] * 3
    )
    config = head.make_config(class_count, 0, False, **options)
    model = head.initialize_head(config, 0.1, None, rng)
    return head_trainer.HeadTrainer(model, config, fitted, np.ones(400), rng)


@pytest.mark.parametrize("class_count", [None, 3])
def test_head_gradients_equal_finite_differences(class_count):
    trainer = make_trainer(class_count)
    trainer.train_epochs(0.1, 1, 32)
    marginal = copy.deepcopy(trainer.marginal)
    weights = trainer.optimizer.weights = [w.astype(float) for w in trainer.optimizer.weights]
    noise = np.random.default_rng(0).standard_normal((20, class_count or 1))
    gradients, _ = trainer.compute_gradients(np.arange(20), np.full(20, 0.05), noise, 0.1, 0.02)

    def encode_rows(weights):
        x = trainer.features[:20]
        x = np.maximum(x @ weights[0] + weights[1], 0) if class_count else x
        mean, preactivation = np.hsplit(x @ weights[-4] + weights[-3], 2)
        return mean, np.where(preactivation < 0, np.exp(preactivation), 1 + preactivation) + 1e-6

    def compute_loss(arrays):
        mean, stddev = encode_rows(arrays)
        z = mean + stddev * noise
        outputs, targets = z @ arrays[-2] + arrays[-1], trainer.targets[:20]
        loss = 0.5 * np.log(np.mean(np.square(outputs - targets)) + trainer.target_variance + 1e-12)
        if class_count:
            loss = -np.sum(targets * special.log_softmax(outputs, axis=1)) / 20
        log_q = stats.norm.logpdf(z, *encode_rows(weights)).sum(axis=1)  # The path derivative.
        log_joint = stats.norm.logpdf(z[:, None], marginal.means, np.sqrt(marginal.variances))
        log_r = special.logsumexp(log_joint.sum(axis=2), axis=1, b=marginal.masses)
        divergence = np.sum(0.5 * (mean**2 + stddev**2) - np.log(stddev)) / 20
        return loss + 0.1 * np.mean(log_q - log_r) + 0.02 * divergence

    check_gradients(compute_loss, weights, gradients, tolerance=1e-3)


@pytest.mark.contract
@pytest.mark.parametrize("penalty", ["mine", "vib"])
def test_regression_head_reaches_the_gaussian_optimum(penalty):
    """With a squared correlation r, the optimal rate is ½·log(r·(1 - β) / ((1 - r)·β))."""
    trainer = make_trainer(None, penalty=penalty)
    history = trainer.train_epochs(0.1, 5, 256)
    signal_to_noise = trainer.features.var() / trainer.target_variance
    expected = 0.5 * np.log(signal_to_noise * 0.9 / 0.1)
    information = trainer.model.information(trainer.features, groups=False)
    assert information.rate_upper == pytest.approx(expected, abs=0.1)
    assert history["mi"][-1] == pytest.approx(expected, abs=0.1)
    stddev = to_numpy(trainer.model.decode(np.zeros((1, 1), "float32")))[0, 1]
    assert stddev**2 == pytest.approx(trainer.target_variance / 0.9, rel=0.05)


def test_keras_model_has_the_loss_of_a_head_on_projected_inputs(monkeypatch):
    monkeypatch.setattr(head_trainer, "MAX_INPUTS", 2)
    trainer = make_trainer(3)
    history = trainer.train_epochs(0.1, 3, 256)
    inputs = np.random.default_rng(0).standard_normal((400, 3), np.float32)
    codes = trainer.model.encode(np.tile(inputs, (10, 1)), seed=0)
    log_probabilities = special.log_softmax(to_numpy(trainer.model.decode(codes)), axis=1)
    loss = -np.sum(np.tile(trainer.targets, (10, 1)) * log_probabilities) / len(codes)
    assert loss == pytest.approx(history["task_loss"][-1], abs=0.02)
    assert (trainer.model.beta, trainer.model.step_count) == (0.1, 300)


@pytest.mark.parametrize(
    ("options", "uses_keras"),
    [
        ({}, False),
        ({"penalty": "vib"}, False),
        ({"penalty": "club"}, True),
        ({"critic": "concat"}, True),
        ({"encoder": "additive"}, True),
        ({"latent_dim": 33}, True),
    ],
)
def test_options_without_a_numpy_step_are_left_to_keras(options, uses_keras):
    config = head.make_config(2, 0, False, **options)
    assert head_trainer.is_supported(config, None) != uses_keras
    assert not head_trainer.is_supported(config, 1.0)
