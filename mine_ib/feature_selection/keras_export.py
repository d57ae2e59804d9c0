"""Conversion of a snapshot of a regularization path to a Keras model."""

import math

import keras
import numpy as np

from mine_ib.feature_selection.encoder import FeatureEncoder
from mine_ib.feature_selection.problem import SelectionProblem
from mine_ib.feature_selection.regularization_path import Path, Snapshot
from mine_ib.layers.decoders import GaussianDecoder, GaussianNLL
from mine_ib.models.information_bottleneck import InformationBottleneck


def build_model(problem: SelectionProblem, path: Path, snapshot: Snapshot) -> InformationBottleneck:
    """Return a compiled model of all channels. Those outside `path` have weights of 0."""
    config = path.config
    if problem.classes:
        head = keras.layers.Dense(problem.output_count)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    else:
        head = GaussianDecoder(1, *problem.target_moments)
        loss = GaussianNLL()
    hidden = [keras.layers.Dense(width, "relu") for width in config.hidden]
    decoder = keras.Sequential([keras.layers.Rescaling(config.code_scale), *hidden, head])
    encoder = FeatureEncoder.from_config(problem.encoder.get_config())
    model = InformationBottleneck(encoder, decoder, snapshot.beta)
    model.compile(keras.optimizers.Adam(config.learning_rate), loss)
    model.build_for_data(np.zeros((2, encoder.inputs.width)))

    channel_map = encoder.mean_head
    channel_map.set_weights(problem.encoder.mean_head.get_weights())
    channel_map.knot_gain.assign(1.0)  # The snapshot's kernel includes the gain.
    kernel = np.zeros(channel_map.kernel.shape, "float32")
    kernel[path.subset.kernel_indices] = snapshot.kernel
    channel_map.kernel.assign(kernel)
    input_kernel = np.zeros((encoder.latent_dim, snapshot.decoder[0].shape[1]), "float32")
    input_kernel[path.subset.units] = snapshot.decoder[0]
    weights = [input_kernel, *snapshot.decoder[1:]]
    for index, layer in enumerate([*hidden, head if problem.classes else head.mean_head]):
        layer.set_weights(weights[2 * index : 2 * index + 2])
    if not problem.classes:
        for variable in (head.start, head.log_stddev):
            variable.assign([0.5 * math.log(snapshot.variance)])
    return model
