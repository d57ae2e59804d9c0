"""The benchmarks' real tables. `directory` holds the subdirectories `adult` and `bike`."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd

ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)


def load_bike(directory: Path) -> pd.DataFrame:
    """Hourly rentals (Fanaee-T and Gama), without the row index and the two summands of `cnt`."""
    return pd.read_csv(directory / "bike/hour.csv").drop(
        columns=["instant", "casual", "registered"]
    )


def load_adult(directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The published training and test rows of the 1994 census extract (Becker and Kohavi)."""
    train, test = (
        pd.read_csv(
            directory / "adult" / name, names=ADULT_COLUMNS, skipinitialspace=True, comment="|"
        )
        for name in ("adult.data", "adult.test")
    )
    return train, test.assign(income=test.income.str.rstrip("."))


def load_bundled_table(name: str) -> tuple[pd.DataFrame, pd.Series]:
    """Load a table that is bundled with scikit-learn or statsmodels."""
    from sklearn import datasets

    if hasattr(datasets, f"load_{name}"):
        return getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
    dataset = importlib.import_module(f"statsmodels.datasets.{name}").load_pandas()
    return dataset.exog, dataset.endog


def encode_frames(*frames: pd.DataFrame) -> list[np.ndarray]:
    """Encode each frame as a numeric matrix: one-hot categories, and timestamps for dates."""
    combined = pd.concat(frames)
    if "dteday" in combined:
        combined["dteday"] = pd.to_datetime(combined.dteday, format="%m/%d/%y").astype("int64")
    matrix = pd.get_dummies(combined, dtype=float).to_numpy(float)
    return np.split(matrix, np.cumsum([len(frame) for frame in frames])[:-1])
