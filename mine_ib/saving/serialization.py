"""Base classes that serialize the config and the variables of all layers and models."""

import inspect
import json
from typing import Any, ClassVar

import keras
import numpy as np

from mine_ib.saving import stored_formats
from mine_ib.utils.keras_internals import flatten_layers, get_own_variables, get_seed_states

QUANTIZATION_KEY = "quantization"
"""The entry of a layer's weight store that lists its quantized sublayers, if it has any."""


def register_serializable[T](cls: T) -> T:
    """Register a class, so that `keras.saving.load_model` finds it in safe mode.

    Files hold the registered name, so a class that is renamed sets `STORED_NAME` to its old one.
    """
    name = vars(cls).get("STORED_NAME")
    return keras.saving.register_keras_serializable("mine_ib", name)(cls)


class SerializableMixin:
    """Mixin for layers that store each constructor argument in an attribute of the same name.

    It also saves the seed generator states of all nested layers, which Keras omits, so that a
    reloaded model continues its sequence of noise and dropout masks.
    """

    variables: list[keras.Variable]

    VARIABLE_DEFAULTS: ClassVar[dict[str, float]] = {}
    """Variables that are stored by name, each with its default for files that predate it."""

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()  # type: ignore[misc]
        for name, parameter in inspect.signature(type(self).__init__).parameters.items():
            if name not in ("self", *config) and parameter.kind is not parameter.VAR_KEYWORD:
                config[name] = keras.saving.serialize_keras_object(getattr(self, name))
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})

    def save_own_variables(self, store: Any) -> None:
        for index, variable in enumerate(self._list_positional_variables()):
            store[str(index)] = variable
        for name in self.VARIABLE_DEFAULTS:
            store[name] = getattr(self, name)
        configs = _serialize_quantization(self)
        if configs:
            store[QUANTIZATION_KEY] = np.frombuffer(json.dumps(configs).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if QUANTIZATION_KEY in keys:
            # Keras loads sublayers after their parent, so their variables can still be replaced.
            _restore_quantization(self, json.loads(np.asarray(store[QUANTIZATION_KEY]).tobytes()))
        variables = self._list_positional_variables()
        if len(keys - {*self.VARIABLE_DEFAULTS, QUANTIZATION_KEY}) != len(variables):
            raise ValueError(
                f"{type(self).__name__} has {len(variables)} variables, but the file stores "
                f"{len(keys)}. Build the architecture that was saved before loading its weights."
            )
        for index, variable in enumerate(variables):
            variable.assign(np.asarray(store[str(index)]).astype(variable.dtype))
        for name, default in self.VARIABLE_DEFAULTS.items():
            stored_formats.load_named_variable(getattr(self, name), store, name, default)

    def _list_positional_variables(self) -> list[keras.Variable]:
        weights = [v for v in get_own_variables(self) if v.name not in self.VARIABLE_DEFAULTS]
        return weights + get_seed_states(self)


def _list_quantizable_layers(parent: Any) -> list[keras.layers.Layer]:
    return [layer for layer in flatten_layers(parent) if hasattr(layer, "quantization_config")]


def _serialize_quantization(parent: Any) -> list[Any]:
    """(index, mode, config) of each quantized sublayer. No layer config lists internal layers."""
    return [
        (
            index,
            layer.quantization_mode,
            keras.saving.serialize_keras_object(layer.quantization_config),
        )
        for index, layer in enumerate(_list_quantizable_layers(parent))
        if layer.quantization_mode
    ]


def _restore_quantization(parent: Any, configs: list[Any]) -> None:
    layers = _list_quantizable_layers(parent)
    for index, mode, config in configs:
        if not layers[index].quantization_mode:
            layers[index].quantize(mode, config=keras.saving.deserialize_keras_object(config))


class Float32Layer(SerializableMixin, keras.layers.Layer):
    """A layer that computes in float32 under any mixed-precision policy."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})

    def add_state(self, name: str, shape: tuple[int, ...] = (), value: Any = 0.0) -> Any:
        """Add a non-trainable variable with initial `value`, averaged across replicas."""
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=value if callable(value) else keras.initializers.Constant(value),
            trainable=False,
            aggregation="mean",
        )
