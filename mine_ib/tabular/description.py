"""The JSON in a `TableBackbone`, from which a saved model restores its estimator."""

import json
import numbers
from typing import Any

from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.tabular.backbone_fit import FittedBackbone
from mine_ib.tabular.ensemble import TableBackbone
from mine_ib.utils.keras_internals import flatten_layers


def write_description(
    fitted: FittedBackbone, parameters: dict[str, Any], classes: Any, has_names: bool
) -> None:
    """Set `fitted.backbone.description`.

    Args:
        fitted: The backbone, with its preprocessor and hyperparameters.
        parameters: The estimator's `get_params()`.
        classes: The class labels, or None for a regression.
        has_names: Whether the training data had column names.
    """
    seed = parameters["random_state"]
    kinds = parameters["kinds"] and {str(name): kind for name, kind in parameters["kinds"].items()}
    settings = parameters | {
        "random_state": int(seed) if isinstance(seed, numbers.Integral) else None,
        "kinds": kinds,
    }
    content = {
        "inputs": fitted.preprocessor.to_dict(),
        "classes": classes,
        "has_names": has_names,
        "settings": settings,
        "choices": fitted.hyperparameters,
    }
    fitted.backbone.description = json.dumps(content, default=lambda value: value.tolist())


def find_backbone(model: InformationBottleneck) -> TableBackbone | None:
    backbones = (layer for layer in flatten_layers(model) if isinstance(layer, TableBackbone))
    return next(backbones, None)


def read_description(model: InformationBottleneck) -> dict[str, Any]:
    """The content that `write_description` stored. Empty if `model` has no table backbone."""
    backbone = find_backbone(model)
    return {} if backbone is None else json.loads(backbone.description)
