"""Compatibility with the files that earlier releases wrote.

A `.keras` file stores each layer's weights under the path of its attribute name. Keras visits the
attributes in sorted order and uses the first one that reaches a layer. These paths and keys are
therefore part of the file format, and keep their spelling:

| Path or key | Owner | Content |
|---|---|---|
| `price` | `Bottleneck` | the state of the β controller |
| `table`, `table_start` | `price` | the tabulated β schedule |
| `unit`, `warm_up`, `inner_rate` | `price` | loss normalizer, warm-up state, I(ε;Z given X) |
| `deployed_penalty` | `Bottleneck` | the copy of the penalty that tracks inference mode |
| `frame` | `AnchoredCritic` | its `OnlinePCA` |
| `mixture` | `AnchoredCritic`, `CEB` | its `OnlineMixture` |
| `log_term` | `AnchoredCritic`, `MINE` | its `LogPartitionEMA` |
| `noise_source` | encoders, penalties, GANs | the seed generators; also the class name |
| `heads`, `mean_head`, `stddev_head` | encoders | the layers after the backbone |
| `start` | `GaussianDecoder` | the origin from which log σ is scaled |
| `hiding` | `InformationBottleneck` | its `FairnessConstraint` |
| `fault_counter` | models | the counter of invalid batches |
| `scorer`, `group_scorer`, `expansion` | table backbones | fold ensembles and feature encodings |

A layer's variables are stored by position, so a new one is listed in `VARIABLE_DEFAULTS` and
stored by name.
"""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

FORMAT_VERSION = 1
"""The version of run and sweep directories. Incrementing it requires a migration."""

_FORMAT_1_MODULES = {
    "anchored": "AnchoredCritic FittedAnchorCritic",
    "bottleneck": "Bottleneck",
    "critics": "ConcatCritic CosineCritic SeparableCritic",
    "encoders": "AdditiveNoiseEncoder GaussianEncoder PropagatedNoiseEncoder",
    "losses": "GaussianDecoder GaussianNLL",
    "mine": "MINE",
    "model": "InformationBottleneck",
    "penalties": "CEB CLUB LeaveOneOut MINEPenalty VIB",
}
STORED_MODULE_PATHS = {
    f"mine_ib>{name}": f"mine_ib.{module}"
    for module, names in _FORMAT_1_MODULES.items()
    for name in names.split()
}
"""The module path that format 1 stores for each registered class, whatever its current module."""


def check_format_version(path: Path, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, but this release reads format {FORMAT_VERSION}. "
            "Upgrade mine_ib."
        )


def load_named_variable(variable: keras.Variable, store: Any, name: str, default: float) -> None:
    """Assign `store[name]` to `variable`, or `default` if the file predates the variable."""
    value = store[name] if name in set(store.keys()) else np.full(variable.shape, default)
    variable.assign(np.asarray(value).astype(variable.dtype))


def migrate_log_stddev_origin(origin: keras.Variable, log_stddev: keras.Variable) -> None:
    """Handle a `GaussianDecoder` file without `start`, which loads as NaN.

    Such a file stores log σ unscaled. An origin equal to that weight reproduces the same σ.
    """
    origin.assign(ops.where(ops.isnan(origin), log_stddev.value, origin.value))


def omit_output_noise(config: dict[str, Any]) -> dict[str, Any]:
    """Drop `output_noise=False` from an encoder config, so that stored sweep digests match."""
    return {key: value for key, value in config.items() if key != "output_noise" or value}


def restore_output_noise(config: dict[str, Any]) -> dict[str, Any]:
    """An encoder config without `output_noise` describes the encoder without output noise."""
    return {"output_noise": False, **config}


def explain_settings_difference(difference: str) -> str:
    """A hint for a difference in the data checksums, or an empty string for any other."""
    if "_data." not in difference:
        return ""
    return (
        " Either the data changed, or version 0.4 or earlier created this directory and held out "
        "other rows than this version does."
    )
