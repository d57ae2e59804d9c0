"""The NumPy optimizer, against Keras's."""

import keras
import numpy as np

from mine_ib.ops import adam


def test_steps_equal_those_of_keras_across_blocks(monkeypatch):
    monkeypatch.setattr(adam, "BLOCK_SIZE", 4)
    rng = np.random.default_rng(0)
    shapes = [(3, 2), (5,)]
    weights = [rng.standard_normal(shape, np.float32) for shape in shapes]
    optimizer = adam.Adam(weights, 0.1)
    variables = [keras.Variable(weight) for weight in weights]
    reference = keras.optimizers.Adam(0.1, beta_2=0.99)
    for _ in range(3):
        gradients = [rng.standard_normal(shape, np.float32) for shape in shapes]
        optimizer.apply_gradients(gradients)
        reference.apply(list(map(keras.ops.convert_to_tensor, gradients)), variables)
    for weight, variable in zip(optimizer.weights, variables, strict=True):
        np.testing.assert_allclose(weight, variable.numpy(), atol=1e-5)
