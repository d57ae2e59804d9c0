"""The distributed bottleneck (Murphy and Bassett 2022): a noisy channel for each column."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mine_ib.data.columns import TEXT, TIME
from mine_ib.data.preprocessing import TabularPreprocessor
from mine_ib.feature_selection.channel_map import ChannelMap
from mine_ib.feature_selection.rates import ChannelRates
from mine_ib.layers import gaussian_head
from mine_ib.layers.encoders import Code, StochasticEncoder
from mine_ib.saving.serialization import register_serializable
from mine_ib.tabular.arguments import infer_schema, to_table
from mine_ib.utils.tensors import Nest

MAX_CHANNEL_UNITS = 4
"""A channel has one latent unit per scalar feature, up to this many. A time has four features."""

MAX_BINS = 100
"""Limit on the quantile bins of a number, which is the resolution of its code."""

CENTERING_SAMPLE_SIZE = 4000
"""Approximate number of rows on which the expanded features are centred."""


@register_serializable
class FeatureEncoder(StochasticEncoder):
    """Encodes each column, or named group of columns, in a channel with unit Gaussian noise.

    A channel depends only on its columns. With the default penalty, β weights the sum of the
    channels' rates.

    Args:
        table: The training rows, from which the schema is inferred, or a saved `description`.
            The model then takes `encoder.inputs(rows)`.
        feature_groups: Maps a channel name to the columns that the channel encodes jointly.
        kinds: Maps column names to "number", "category", "time", "text" or "identifier".
        seed: The seed of the noise and of the initial weights.

    Attributes:
        inputs: Converts a table to the input matrix of the encoder.
        channels: The name of each channel.

    Example:
        >>> table = mine_ib.synthetic.patients(200).drop(columns="ill")
        >>> encoder = mine_ib.FeatureEncoder(table, {"body": ["height", "marker"]})
        >>> encoder.channels
        ['visit', 'age', 'sex', 'body', 'smoking']
        >>> model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(2), beta=0.01)
        >>> model.encode(encoder.inputs(table)).shape
        (200, 9)

    Reference: Murphy and Bassett 2022, "The distributed information bottleneck".
    """

    has_density = True
    MAX_LATENT_DIM = 50_000

    def __init__(
        self,
        table: Any,
        feature_groups: Mapping[str, Sequence[Any]] | None = None,
        kinds: Mapping[Any, str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        sample = None
        if isinstance(table, str):
            config = json.loads(table)
            inputs = TabularPreprocessor.from_dict(config["inputs"])
            column_channels = config["owners"]
        else:
            frame = to_table(table)
            inputs = TabularPreprocessor.fit(infer_schema(table, frame, kinds), frame, MAX_BINS)
            column_channels = _assign_channels(inputs, feature_groups or {})
            sample = inputs(frame[:: len(frame) // CENTERING_SAMPLE_SIZE + 1])
        indices = {name: index for index, name in enumerate(dict.fromkeys(column_channels))}
        spec_channels = np.array([indices[column_channels[spec.column]] for spec in inputs.slots])
        # The words of a text column share one unit, as the levels of a category do.
        columns = inputs.schema.feature_columns
        spec_units = [
            1 / column.width if (column := columns[spec.column]).kind == TEXT else 1
            for spec in inputs.slots
        ]
        unit_counts = np.bincount(spec_channels, spec_units).round().astype(int)
        unit_counts = np.minimum(unit_counts, MAX_CHANNEL_UNITS)
        super().__init__(None, int(unit_counts.sum()), seed, **kwargs)
        self.description = json.dumps({"inputs": inputs.to_dict(), "owners": column_channels})
        self.inputs = inputs
        self._channel_names = np.array(list(indices), object)  # Keras would track a list.
        self.unit_channels = np.repeat(np.arange(len(unit_counts)), unit_counts)
        features = inputs.build_basis_table()
        self.mean_head = ChannelMap(
            features, _assign_unit_features(inputs, features[:, 3], spec_channels, unit_counts)
        )
        self.mean_head.configure_expansion(sample)
        rng = np.random.default_rng(self.noise_source.get_training_state())
        self.mean_head.kernel.assign(self.mean_head.sample_kernel(rng))

    @property
    def channels(self) -> list[str]:
        return self._channel_names.tolist()

    def get_config(self) -> dict[str, Any]:
        return {
            "table": self.description,
            "seed": self.seed,
            "name": self.name,
            "trainable": self.trainable,
        }

    def build(self, input_shape: Nest) -> None:
        if input_shape[-1] != self.inputs.width:
            raise ValueError(
                f"Pass the rows as `encoder.inputs(rows)`, which has {self.inputs.width} columns. "
                f"Received: shape={input_shape}"
            )

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None, self.latent_dim))

    def default_penalty(self) -> ChannelRates:
        return ChannelRates(np.bincount(self.unit_channels).tolist())

    def draw(self, x: Nest, stream: keras.random.SeedGenerator, training: bool = False) -> Code:
        mean = self.mean_head(x)
        return gaussian_head.sample_code(x, mean, ops.ones_like(mean), stream)


def _assign_unit_features(
    inputs: TabularPreprocessor,
    feature_specs: np.ndarray,
    spec_channels: np.ndarray,
    unit_counts: np.ndarray,
) -> list[np.ndarray]:
    """Return the indices of the expanded features that each latent unit reads.

    A unit reads all features of its channel, except that a time has one unit per component.

    Args:
        inputs: The preprocessor.
        feature_specs: For each expanded feature, its index in `inputs.slots`.
        spec_channels: For each entry of `inputs.slots`, its channel index.
        unit_counts: For each channel, its number of units.
    """
    feature_channels = spec_channels[feature_specs]
    ends = np.cumsum(np.bincount(feature_channels, minlength=len(unit_counts)))
    channel_features = np.split(np.argsort(feature_channels, kind="stable"), ends[:-1])
    kinds = [column.kind for column in inputs.schema.feature_columns]
    unit_features = []
    for features, unit_count in zip(channel_features, unit_counts, strict=True):
        specs = np.unique(feature_specs[features])
        columns = {inputs.slots[spec].column for spec in specs}
        if len(columns) == 1 and kinds[columns.pop()] == TIME:
            unit_features += [features[feature_specs[features] == spec] for spec in specs]
        else:
            unit_features += [features] * unit_count
    return unit_features


def _assign_channels(
    inputs: TabularPreprocessor, feature_groups: Mapping[str, Sequence[Any]]
) -> list[str]:
    """Return the channel name of each feature column."""
    channels = {column.name: column.name for column in inputs.schema.feature_columns}
    members = [str(member) for group in feature_groups.values() for member in group]
    for name, group in feature_groups.items():
        for member in map(str, group):
            if member not in channels or members.count(member) > 1:
                raise ValueError(
                    f"`feature_groups[{name!r}]` names {member!r}, which is not a feature column "
                    "or is listed twice."
                )
            channels[member] = str(name)
    return list(channels.values())
