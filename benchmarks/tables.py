"""Compares the estimators' defaults with gradient boosting and a linear model."""

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble, linear_model, metrics, model_selection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mine_ib
from benchmarks import real_tables
from benchmarks.timing import time_call
from experiments import common

CLASSIFICATION_TABLES = ("adult", "iris", "wine", "breast_cancer", "digits", "sentences")
REGRESSION_TABLES = ("bike", "diabetes", "fair", "randhie")


def load_split(name: str, arguments: Any, seed: int) -> tuple[Any, ...]:
    """The training x and y, the test x and y, and the training rows' groups."""
    if name == "adult":
        train, test = real_tables.load_adult(arguments.data)
        return (
            train.drop(columns="income"),
            train.income,
            test.drop(columns="income"),
            test.income,
            None,
        )
    if name == "bike":
        x = real_tables.load_bike(arguments.data)
        y = x.pop("cnt")
        folds = model_selection.GroupKFold(5, shuffle=True, random_state=0)
        train, test = list(folds.split(x, groups=x.dteday))[seed]
        return x.iloc[train], y[train], x.iloc[test], y[test], x.dteday[train]
    if name == "sentences":
        arrays = np.load(arguments.sentences)
        x = pd.DataFrame(arrays["x"])
        y = pd.Series(arrays["y"])
        train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [300])
    else:  # The seed selects the test fold.
        x, y = real_tables.load_bundled_table(name)
        train, test = list(model_selection.KFold(3, shuffle=True, random_state=0).split(x))[seed]
    return x.iloc[train], y[train], x.iloc[test], y[test], None


def compare_models(table: str, arguments: Any, seed: int) -> dict[str, Any]:
    """The test accuracy or RMSE, and the fit time, of the estimator and of each baseline."""
    x, y, x_test, y_test, groups = load_split(table, arguments, seed)
    has_classes = table in CLASSIFICATION_TABLES
    if has_classes:
        estimator_class = mine_ib.BottleneckClassifier
        boosting = ensemble.HistGradientBoostingClassifier
        linear = linear_model.LogisticRegressionCV(cv=3 if table == "adult" else 5, max_iter=300)
    else:
        estimator_class = mine_ib.BottleneckRegressor
        boosting = ensemble.HistGradientBoostingRegressor
        linear = linear_model.RidgeCV(np.geomspace(1e-3, 1e4, 15))

    def compute_score(predictions: np.ndarray) -> float:
        if has_classes:
            return 100 * metrics.accuracy_score(y_test, predictions)
        return metrics.root_mean_squared_error(y_test, predictions)

    start_time = time.perf_counter()
    model = estimator_class(random_state=seed).fit(x, y, groups=groups)
    result = {
        "rows": len(x) + len(x_test),
        "seconds": time.perf_counter() - start_time,
        "beta": model.beta_,
    }
    result |= {
        "ours": compute_score(model.predict(x_test)),
        "sampled": compute_score(model.predict(x_test, sample=True, seed=0)),
    }
    result["rate_upper"] = model.information(x_test).rate_upper
    training_matrix, test_matrix = real_tables.encode_frames(x, x_test)
    baselines = {
        "boosting": boosting(random_state=seed),
        "linear": make_pipeline(StandardScaler(), linear),
    }
    for name, baseline in baselines.items():
        with warnings.catch_warnings(action="ignore"):
            result[f"{name}_seconds"] = time_call(
                lambda baseline=baseline: baseline.fit(training_matrix, y)
            )
        result[name] = compute_score(baseline.predict(test_matrix))
    return result


def measure_scaling(rows: int, columns: int) -> dict[str, float]:
    """Time a fit whose step is already compiled, on synthetic data of this shape."""
    x = np.random.default_rng(0).standard_normal((rows, columns))
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] > 0
    mine_ib.BottleneckClassifier(epochs=1, regularization=1).fit(x, y)
    return {
        "seconds": time_call(lambda: mine_ib.BottleneckClassifier(random_state=0).fit(x, y)),
        "boosting_seconds": time_call(lambda: ensemble.HistGradientBoostingClassifier().fit(x, y)),
    }


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("data", type=Path, help="the parent directory of adult and bike")
    parser.add_argument("--sentences", type=Path, help="a file from benchmarks.sentences")
    parser.add_argument("--tables", nargs="*", default=[*CLASSIFICATION_TABLES, *REGRESSION_TABLES])
    parser.add_argument(
        "--growth", action="store_true", help="also time ten times the rows and columns"
    )
    arguments = parser.parse_args()
    for table in (name for name in arguments.tables if name != "sentences" or arguments.sentences):
        for seed in range(3):
            common.Results("tables", arguments).run_experiment(
                lambda table, seed: compare_models(table, arguments, seed), table=table, seed=seed
            )
    for rows, columns in ((5000, 10), (50_000, 10), (5000, 100)) if arguments.growth else ():
        common.Results("tables_growth", arguments).run_experiment(
            measure_scaling, rows=rows, columns=columns
        )


if __name__ == "__main__":
    main()
