"""Online PCA and online EM on distributions whose parameters are known."""

import numpy as np
import pytest
from helpers import to_numpy
from keras import ops

from mine_ib.penalties.online_mixture import OnlineMixture
from mine_ib.penalties.online_pca import OnlinePCA

pytestmark = pytest.mark.contract


def test_em_step_matches_weighted_moments():
    layer = OnlineMixture(1, reseed_fraction=0.0)
    layer.build((None, 1))
    z = ops.array([[0.0], [3.0], [6.0]])
    noise_variance = ops.ones((1,))
    # The initial component is N(0, 7), and the batch has weight 0.1 and E[z²] = 15.
    layer.update_mixture(layer.get_mixture(z, noise_variance), z, ops.ones((3, 1)), noise_variance)
    assert layer.means.numpy().item() == pytest.approx(0.3, rel=1e-3)
    assert layer.variances.numpy().item() == pytest.approx(0.9 * 7 + 0.1 * 15 - 0.3**2, rel=1e-3)


def test_pca_converges_to_the_principal_direction():
    rng = np.random.default_rng(0)
    expected = np.array([0.6, 0.8, 0.0])
    layer = OnlinePCA(1)
    layer.build((None, 3))
    noise_variance = ops.ones((3,))
    for _ in range(80):
        z = 5 * rng.standard_normal((100, 1)) * expected + rng.standard_normal((100, 3))
        z = ops.array(z, "float32")
        basis = layer.get_basis(z, noise_variance)
        basis = layer.update_basis(basis, z, *basis.decompose_codes(z), noise_variance)
    assert np.linalg.norm(to_numpy(basis.directions)) == pytest.approx(1, abs=1e-3)
    direction = to_numpy(basis.scale * basis.directions[:, 0])
    assert direction @ expected / np.linalg.norm(direction) > 0.98
