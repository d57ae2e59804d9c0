"""Loading of runs, sweeps and model files, including those of releases before the table schema."""

from pathlib import Path

import numpy as np
import pandas as pd

from mine_ib.cli import outputs, run_directory
from mine_ib.cli.array_predictor import ArrayPredictor
from mine_ib.data import parsing
from mine_ib.data.columns import CATEGORY, NUMBER, Column
from mine_ib.data.formats import describe_first_match
from mine_ib.data.schema import Schema
from mine_ib.models.mlp import ModelConfig
from mine_ib.saving import atomic_io
from mine_ib.sweeps.result import Curve
from mine_ib.tabular import description, head
from mine_ib.tabular.base_estimator import TableEstimator
from mine_ib.tabular.estimators import BottleneckClassifier, BottleneckRegressor

SWEEP_BACKBONE = "backbone.keras"
SWEEP_COLUMNS = "columns.json"

type Predictor = TableEstimator | ArrayPredictor


def load_predictor(path: Path, beta: float | None) -> Predictor:
    """Load a stored model, as an estimator if it has a table backbone.

    Args:
        path: The directory of a run, a sweep or a sweep's point, or a model file.
        beta: Selects a sweep's point. By default `Curve.best` selects it.
    """
    if not path.exists():
        raise ValueError(f"{path} does not exist. Pass the directory of a run or a sweep.")
    directory = path if path.is_dir() else path.parent
    if (path / "sweep.json").exists():
        if (path / run_directory.SETTINGS).exists():
            raise ValueError(
                f"{path} holds both a run and a sweep. Pass {path / run_directory.MODEL} for the "
                "run, or the directory of one point for the sweep."
            )
        model = Curve(path).best() if beta is None else Curve(path).model(beta)
        outputs.print_notes([f"Using the point with β = {model.beta:.4g}."])
        metadata_file = path / SWEEP_COLUMNS
    elif beta is not None:
        raise ValueError(f"--beta selects a point of a sweep, and {path} is not a sweep directory.")
    else:
        model = atomic_io.load_model(path / run_directory.MODEL if path.is_dir() else path)
        metadata_file = directory / run_directory.SETTINGS
        if (directory / "point.json").exists():
            metadata_file = directory.parent / SWEEP_COLUMNS

    if description.find_backbone(model) is None:
        if not metadata_file.exists():
            raise ValueError(
                f"{metadata_file} is missing, which describes the model's inputs and classes. "
                "Check that the command finished."
            )
        metadata = atomic_io.read_json(metadata_file)
        if "head" not in metadata:
            return ArrayPredictor(model, metadata["classes"], metadata.get("features"))
        backbone = atomic_io.load_model(metadata_file.with_name(SWEEP_BACKBONE)).layers[-1]
        config = ModelConfig(**metadata["head"])
        model = head.attach_backbone(backbone, model, config, metadata["width"])
    is_regression = description.read_description(model)["classes"] is None
    return (BottleneckRegressor if is_regression else BottleneckClassifier).from_model(model)


def infer_schema(features: list[str]) -> Schema:
    """The table columns that `encode_named_features` reads."""
    parts = (feature.partition("=") for feature in features)
    kinds: dict[str, str] = {}
    for name, is_indicator, _ in parts:
        kinds.setdefault(name, CATEGORY if is_indicator else NUMBER)
    return Schema(tuple(Column(name, kind) for name, kind in kinds.items()))


def encode_named_features(frame: pd.DataFrame, features: list[str]) -> np.ndarray:
    """The inputs of a run without a schema: numeric columns, and `column=category` indicators."""
    columns = []
    for name, is_indicator, level in (feature.partition("=") for feature in features):
        if is_indicator:
            columns.append(parsing.normalize_text(frame[name]).fillna("") == level)
        else:
            columns.append(parse_numbers(frame[name]))
    return np.column_stack(columns).astype(float)


def parse_numbers(values: pd.Series) -> np.ndarray:
    """Parse a column for a model without a schema, which cannot accept missing values."""
    numbers = Column(str(values.name), NUMBER).parse_values(values)
    if np.isnan(numbers).any():
        location = describe_first_match(values, np.isnan(numbers))
        raise ValueError(f"This model requires a number in column {values.name!r}, {location}.")
    return numbers
