"""Defaults for the variables and arguments that older files lack."""

import numpy as np
import pytest
from helpers import to_numpy

import mine_ib

pytestmark = pytest.mark.contract


def test_decoder_file_without_an_origin_keeps_its_stddev():
    decoder = mine_ib.GaussianDecoder(3)
    decoder.build((None, 2))
    decoder.load_own_variables({"0": np.log([0.5, 1.0, 2.0])})
    stddev = to_numpy(decoder(np.ones((1, 2), "float32")))[0, 3:]
    np.testing.assert_allclose(stddev, [0.5, 1.0, 2.0], rtol=1e-6)


@pytest.mark.parametrize("output_noise", [False, True])
def test_encoder_config_stores_output_noise_only_if_enabled(output_noise):
    config = mine_ib.AdditiveNoiseEncoder(None, 2, output_noise=output_noise).get_config()
    assert ("output_noise" in config) == output_noise
    assert mine_ib.AdditiveNoiseEncoder.from_config(config).has_density == output_noise
