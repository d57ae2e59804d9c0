"""Builds and exports the inference model of an `InformationBottleneck`."""

from collections.abc import Sequence

import keras

from mine_ib.fairness.certificate import check_density
from mine_ib.fairness.constraint import FairnessConstraint
from mine_ib.fairness.release import ReleasedCode
from mine_ib.layers.encoders import StochasticEncoder
from mine_ib.utils.keras_internals import is_op_determinism_enabled
from mine_ib.utils.tensors import Nest, apply_layers


def build_sampler(
    encoder: StochasticEncoder, fairness: FairnessConstraint | None, accept_gap: float | None
) -> ReleasedCode:
    """Return a layer that samples codes. With `fairness`, the weights need a valid certificate."""
    if encoder.per_position:
        raise ValueError(
            "`predictor(sample=True)` does not support per_position=True. Call "
            "`predict(x, sample=True)` or `encode` for sampled codes."
        )
    check_density(encoder)
    if fairness is None:
        return ReleasedCode(encoder)
    policy = fairness.authorize_release(accept_gap)
    fairness.check_weights()
    return ReleasedCode(encoder, *policy)


def build_predictor(
    input_shape: Nest,
    encoder: StochasticEncoder,
    sampler: ReleasedCode | None,
    output_layers: Sequence[keras.layers.Layer],
) -> keras.Model:
    """Return a functional model that applies `output_layers` to the codes of `encoder`.

    The codes come from `sampler`, or have no noise if it is None.
    """
    inputs = keras.tree.map_shape_structure(lambda shape: keras.Input(shape[1:]), input_shape)
    first_layer = getattr(encoder, "embedding", None) or encoder.backbone
    declared_inputs = getattr(first_layer, "inputs", None)
    if declared_inputs:  # Preserve the dtype of integer and string inputs.
        typed = [keras.Input(t.shape[1:], dtype=t.dtype, name=t.name) for t in declared_inputs]
        inputs = keras.tree.pack_sequence_as(inputs, typed)
    if encoder.per_position:  # The mask exists only at run time, inside the encoder's `call`.
        z = encoder(inputs, training=False)
    else:
        z = encoder.center(inputs) if sampler is None else sampler(inputs)
    return keras.Model(inputs, apply_layers(output_layers, z))


def check_noise_is_exportable() -> None:
    """Raise unless an exported file can sample noise from the system's entropy."""
    if keras.backend.backend() != "tensorflow" or is_op_determinism_enabled():
        raise ValueError(
            "Only TensorFlow without op determinism can export noise that the file does not "
            "predict. Save this model, and load and export it under KERAS_BACKEND=tensorflow."
        )
