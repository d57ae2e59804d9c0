"""The blend of the ensemble's scores, and the loss that selects β."""

import math

import numpy as np
import pytest

from mine_ib.tabular.calibration import compute_log_loss, fit_blend


def test_log_loss_of_logits_is_the_cross_entropy():
    logits = np.log([[1, 1], [1, 3], [1, 7]])
    assert compute_log_loss(logits, np.array([0, 0, 0])) == pytest.approx(math.log(4))


def test_log_loss_of_one_output_is_the_entropy_of_the_residuals():
    loss = compute_log_loss(np.array([[2.0], [-2.0], [2.0]]), np.zeros(3))
    assert loss == pytest.approx(0.5 * math.log(math.tau * math.e * 4))


def test_blend_recovers_scale_and_offset_and_ignores_an_anticorrelated_model():
    x = np.linspace(-1, 1, 2001)
    scores = np.stack([x, -(x**3)])[..., None]
    coefficients, offset = fit_blend(scores, 2 * x + 0.5, np.ones(len(x)))
    assert [*coefficients, *offset] == pytest.approx([2, 0, 0.5], abs=0.02)
