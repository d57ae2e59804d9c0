"""The variational bounds against their formulas."""

import math

import numpy as np
import pytest
from helpers import compute_gradient, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import special

from mine_ib.ops import mi_bounds
from mine_ib.training.gradients import clip_by_reference_norm

pytestmark = pytest.mark.contract


def to_tensor(values):
    return ops.convert_to_tensor(np.asarray(values, "float32"))


def test_donsker_varadhan_handles_large_scores():
    joint = [1001, 1001]
    marginal = [1000, 999]
    assert float(
        mi_bounds.compute_dv_bound(to_tensor(joint), to_tensor(marginal))
    ) == pytest.approx(1.3799, abs=2e-4)
    joint_gradient, marginal_gradient = compute_gradient(
        mi_bounds.compute_dv_bound, joint, marginal
    )
    np.testing.assert_allclose(joint_gradient, [0.5, 0.5])
    np.testing.assert_allclose(marginal_gradient, -special.softmax(marginal), atol=1e-4)


@given(st.integers(0, 1000), st.floats(-50, 50))
def test_bounds_match_their_formulas(seed, shift):
    scores = 3 * np.random.default_rng(seed).standard_normal((6, 6))
    joint = np.diag(scores)
    negatives = scores[~np.eye(6, dtype=bool)]
    pair = to_tensor(joint), mi_bounds.mask_diagonal(to_tensor(scores))
    shifted = to_tensor(joint + shift), mi_bounds.mask_diagonal(to_tensor(scores + shift))
    dv = joint.mean() - np.log(np.exp(negatives).mean())
    nwj = joint.mean() - np.exp(negatives - 1).mean()
    nce = np.diag(special.log_softmax(scores, axis=1)).mean() + math.log(6)
    js = special.log_expit(joint).mean() + special.log_expit(-negatives).mean()
    assert float(mi_bounds.compute_dv_bound(*shifted)) == pytest.approx(dv, abs=1e-3)
    assert float(mi_bounds.compute_info_nce_bound(*shifted)) == pytest.approx(nce, abs=1e-3)
    assert float(mi_bounds.compute_nwj_bound(*pair)) == pytest.approx(nwj, rel=1e-3, abs=1e-3)
    assert float(mi_bounds.compute_js_objective(*pair)) == pytest.approx(js, abs=1e-3)


@pytest.mark.parametrize(("norm", "clipped"), [(100, 1), (0.1, 0.1), (0, 0)])
def test_gradient_is_clipped_to_the_reference_norm(norm, clipped):
    actual = clip_by_reference_norm(
        [to_tensor([0.6]), to_tensor([0.8])], [to_tensor([0.8 * norm]), to_tensor([-0.6 * norm])]
    )
    np.testing.assert_allclose(
        np.concatenate([to_numpy(g) for g in actual]), [0.8 * clipped, -0.6 * clipped], 1e-5
    )
