"""Feature selection against baselines, recovery of known answers over seeds, and run times."""

import functools
import time
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from sklearn import ensemble, feature_selection, metrics, neural_network

import mine_ib
from benchmarks import fitting, real_tables
from benchmarks.timing import get_peak_memory_mb, time_call
from experiments import common

PIXEL_COUNT = 50


def select_by_mrmr(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Maximize the F statistic over the mean correlation with prior picks (Zhao et al. 2019)."""
    relevance = np.nan_to_num(feature_selection.f_classif(x, y)[0])
    redundancy = np.nan_to_num(np.abs(np.corrcoef(x.T)), nan=1)
    selected = [int(relevance.argmax())]
    while len(selected) < PIXEL_COUNT:
        scores = relevance / np.maximum(redundancy[selected].mean(axis=0), 1e-3)
        scores[selected] = -1
        selected.append(int(scores.argmax()))
    return np.array(selected)


def select_by_shap(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Rank by the mean absolute SHAP value of LightGBM (`pip install lightgbm`)."""
    import lightgbm

    model = lightgbm.LGBMClassifier(n_estimators=20, max_bin=15, verbose=-1).fit(x, y)
    values = model.predict(x[:1000], pred_contrib=True).reshape(1000, -1, x.shape[1] + 1)
    return np.argsort(-np.abs(values).mean(axis=(0, 1))[:-1])[:PIXEL_COUNT]


def select_by_lassonet(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from lassonet import LassoNetClassifier

    model = LassoNetClassifier(verbose=0)
    model.path(x, y)
    return np.argsort(-model.feature_importances_.numpy())[:PIXEL_COUNT]


SELECTORS = {
    "ours": lambda x, y, seed: (
        mine_ib.BottleneckSelector(PIXEL_COUNT, random_state=seed).fit(x, y).get_support(True)
    ),
    "scikit-learn's filter": lambda x, y, _: np.argsort(
        -feature_selection.mutual_info_classif(x, y)
    )[:PIXEL_COUNT],
    "mRMR": lambda x, y, _: select_by_mrmr(x, y),
    "SHAP": lambda x, y, _: select_by_shap(x, y),
    "LassoNet": lambda x, y, _: select_by_lassonet(x, y),
}


def evaluate_pixel_selection(
    directories: dict[str, Path], images: str, method: str, rows: int, seed: int
) -> dict[str, float]:
    """Select pixels from `rows` images, and score an MLP trained on those pixels of all images."""
    data = mine_ib.datasets.load(directories[images])
    (x, y), (x_test, y_test) = (
        (a.reshape(len(a), -1) / np.float32(255), b) for a, b in (data.train, data.held_out)
    )
    started = time.perf_counter()
    selected = SELECTORS[method](x[:rows], y[:rows], seed)
    elapsed = time.perf_counter() - started
    classifier = neural_network.MLPClassifier(
        (67,), learning_rate_init=3e-3, max_iter=30, random_state=seed
    )
    classifier.fit(x[:, selected], y).set_params(
        learning_rate_init=3e-4, max_iter=5, warm_start=True
    ).fit(x[:, selected], y)
    return {"seconds": elapsed, "accuracy": 100 * classifier.score(x_test[:, selected], y_test)}


def compare_with_greedy_selection(directory: Path, table: str) -> dict[str, Any]:
    """Return gradient boosting's test loss on the top k columns of each ranking, for k = 1 to 6."""
    is_adult = table == "adult"
    if is_adult:
        x, x_test = real_tables.load_adult(directory)
    else:
        rentals = real_tables.load_bike(directory)
        is_test = pd.factorize(rentals.dteday)[0] % 5 == 0
        x = rentals[~is_test].copy()
        x_test = rentals[is_test].copy()
    target = "income" if is_adult else "cnt"
    y = x.pop(target)
    y_test = x_test.pop(target)
    started = time.perf_counter()
    result = mine_ib.feature_information(x, y, groups=None if is_adult else x.dteday)
    record: dict[str, Any] = {"seconds": time.perf_counter() - started, "ours": result.ranking[:6]}
    if is_adult:
        model = result.model(4.0)
        record["loss_at_4_bits"] = model.information(
            model.encoder.inputs(x_test), (y_test == ">50K").to_numpy(int)
        ).task_loss

    def compute_loss(names: list[str], train: Any, test: Any) -> float:
        train_matrix, test_matrix = real_tables.encode_frames(train[0][names], test[0][names])
        options = {"max_iter": 40, "learning_rate": 0.25, "early_stopping": False}
        if is_adult:
            model = ensemble.HistGradientBoostingClassifier(**options).fit(train_matrix, train[1])
            return metrics.log_loss(test[1], model.predict_proba(test_matrix))
        model = ensemble.HistGradientBoostingRegressor(**options).fit(train_matrix, train[1])
        return metrics.root_mean_squared_error(test[1], model.predict(test_matrix))

    is_validation = (np.arange(len(x)) if is_adult else pd.factorize(x.dteday)[0]) % 4 == 0
    inner = [(x[mask], y[mask]) for mask in (~is_validation, is_validation)]
    greedy: list[str] = []
    for _ in range(6):
        greedy.append(
            min(x.columns.drop(greedy), key=lambda name: compute_loss([*greedy, name], *inner))
        )
    for name, order in (("ours", record["ours"]), ("greedy", greedy)):
        record[f"{name}_loss"] = [
            compute_loss(order[:k], (x, y), (x_test, y_test)) for k in range(1, 7)
        ]
    return record | {"greedy": greedy}


def evaluate_known_circuit(seed: int) -> dict[str, Any]:
    """Recover y = (a xor b) or (c and d) despite a duplicate of a, an id and 45 noise features."""
    rng = np.random.default_rng(seed)
    a, b, c, d = rng.integers(0, 2, (4, 5000))
    x = pd.DataFrame(rng.standard_normal((5000, 45))).assign(
        a=a, b=b, c=c, d=d, copy=a, id=rng.permutation(5000)
    )
    result = mine_ib.feature_information(x, (a ^ b) | (c & d), repeats=1, seed=seed)
    bits = result.summary.bits_upper
    kept, dropped = bits[["a", "copy"]].sort_values(ascending=False)
    return {
        "interaction_found": "b" in result.ranking[:4]
        and bool({"a", "copy"} & set(result.ranking[:4])),
        "second_copy": dropped,
        "noise": bits.drop(["a", "b", "c", "d", "copy"]).max(),
        "circuit_error": np.abs(np.r_[kept, bits[["b", "c", "d"]]] - 1).max(),
    }


def measure_scaling(job: str, width: int) -> dict[str, float]:
    if job == "layer_information":
        network = keras.Sequential([keras.layers.Dense(width, "relu") for _ in range(5)])
        x, y = fitting.make_data(10_000)
        return {
            "seconds": time_call(lambda: mine_ib.layer_information(network, x, y)),
            "peak_mb": get_peak_memory_mb(),
        }
    x = np.random.default_rng(0).standard_normal((1000, width))
    elapsed = time_call(
        lambda: mine_ib.BottleneckSelector(5, random_state=0).fit(x, x[:, :3].sum(axis=1) > 0)
    )
    return {"seconds": elapsed, "peak_mb": get_peak_memory_mb()}


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument(
        "data", type=Path, help="a directory with the subdirectories adult, bike and mnist"
    )
    parser.add_argument("fashion", type=Path, help="a directory of Fashion-MNIST's IDX files")
    parser.add_argument("--parts", nargs="+", default=["pixels", "columns", "known", "size"])
    parser.add_argument(
        "--lassonet", action="store_true", help="also run LassoNet (about 10 minutes)"
    )
    arguments = parser.parse_args()
    directories = {"MNIST": arguments.data / "mnist", "Fashion-MNIST": arguments.fashion}
    methods = [name for name in SELECTORS if name != "LassoNet" or arguments.lassonet]
    runs = {
        "pixels": [
            *(
                {"images": i, "method": "ours", "rows": 60_000, "seed": n}
                for i in directories
                for n in range(3)
            ),
            *({"images": "MNIST", "method": name, "rows": 10_000, "seed": 0} for name in methods),
        ],
        "columns": [{"table": "adult"}, {"table": "bike"}],
        "known": [{"seed": seed} for seed in range(10)],
        "size": [
            {"job": "layer_information", "width": 256},
            *({"job": "BottleneckSelector", "width": w} for w in (1000, 10_000)),
        ],
    }
    jobs = {
        "pixels": functools.partial(evaluate_pixel_selection, directories),
        "columns": functools.partial(compare_with_greedy_selection, arguments.data),
        "known": evaluate_known_circuit,
        "size": measure_scaling,
    }
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        for settings in runs[part]:
            common.Results(f"features_{part}", arguments).run_experiment(jobs[part], **settings)


if __name__ == "__main__":
    main()
