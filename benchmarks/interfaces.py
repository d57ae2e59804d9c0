"""Run time and peak memory of each interface at 5,000 and 50,000 rows."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from scipy import signal

import mine_ib
from benchmarks import fitting
from benchmarks.timing import get_peak_memory_mb, measure_medians, time_call
from experiments import gan_toys, reconstruction
from experiments.common import LOSS
from mine_ib import synthetic

ROW_COUNTS = (5000, 50_000)
BATCH_OPTIONS = {"batch_size": 100, "verbose": 0}

JobFactory = Callable[[int], dict[str, Callable[[], Any]]]
"""Maps a row count to the functions to time: "ours", and a plain network's if there is one."""


def prepare_model_method(method: str, use_dataset: bool = False) -> JobFactory:
    models = fitting.build_long_fit_models()

    def make_jobs(row_count: int) -> dict[str, Callable[[], Any]]:
        data = fitting.make_data(row_count)[: 1 if method == "predict" else 2]
        options = BATCH_OPTIONS
        if use_dataset:
            data = [fitting.to_dataset(*data, 100)]
            options = {"verbose": 0, "shuffle": False}
        return {
            name: functools.partial(getattr(model, method), *data, **options)
            for name, model in models.items()
        }

    return make_jobs


def prepare_other_fit(kind: str) -> JobFactory:
    """Time an epoch of the "multi-view", "factorized" or "per-position" model."""
    hidden = keras.layers.Dense(256, "relu")
    if kind == "multi-view":
        encoder = mine_ib.GaussianEncoder(hidden, 16)
        model = mine_ib.MultiViewBottleneck(encoder, keras.layers.GaussianNoise(0.5))
    elif kind == "factorized":
        inputs = keras.Input((784,))
        layer = mine_ib.FactorizedBottleneck([mine_ib.Bottleneck(8), mine_ib.Bottleneck(8)])
        codes = keras.layers.Concatenate()(layer(hidden(inputs)))
        model = keras.Model(inputs, keras.layers.Dense(10)(codes))
    else:
        backbone = keras.Sequential([keras.layers.Reshape((8, 98)), hidden])
        decoder = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(10)])
        encoder = mine_ib.GaussianEncoder(backbone, 8, per_position=True)
        model = mine_ib.InformationBottleneck(encoder, decoder)
    has_labels = kind != "multi-view"
    model.compile("adam", **({"loss": LOSS} if has_labels else {}), jit_compile=True)
    return lambda row_count: {
        "ours": functools.partial(
            model.fit, *fitting.make_data(row_count)[: 1 + has_labels], **BATCH_OPTIONS
        )
    }


def prepare_information(width: int, latent_dim: int) -> JobFactory:
    # An untrained model has a high rate, which is the slow case.
    model = fitting.build_models(width, latent_dim)["ours"]
    return lambda row_count: {
        "ours": functools.partial(model.information, *fitting.make_data(row_count))
    }


def prepare_codec(is_fitted: bool) -> JobFactory:
    """Time `fit_codec`, or with `is_fitted` a round trip through a stream."""
    model = fitting.build_models()["ours"]
    codec = mine_ib.fit_codec(model, fitting.make_data(1000)[0])

    def run_job(x: np.ndarray) -> Any:
        if is_fitted:
            return codec.decompress_stream(codec.compress_stream(x))
        return mine_ib.fit_codec(model, x)

    return lambda row_count: {"ours": functools.partial(run_job, fitting.make_data(row_count)[0])}


def make_sweep_jobs(row_count: int) -> dict[str, Callable[[], Any]]:
    def build_model(beta: float) -> keras.Model:
        model = fitting.build_models()["ours"]
        model.beta = beta
        return model

    options = {"betas": [0.02, 0.04, 0.07, 0.1], "epochs": 4, "verbose": False}
    train = fitting.make_data(row_count)
    validation = fitting.make_data(row_count // 5)
    return {"ours": lambda: mine_ib.sweep(build_model, train, validation, **options)}


def make_estimate_jobs(row_count: int) -> dict[str, Callable[[], Any]]:
    x, y, _ = synthetic.bent(synthetic.gaussian(row_count, 0.8, 2, 8), 0.8)
    return {"ours": lambda: mine_ib.estimate_mi(x, y)}


def prepare_table_call(call: Callable[[Any, Any], Any]) -> JobFactory:
    def make_jobs(row_count: int) -> dict[str, Callable[[], Any]]:
        table = synthetic.patients(row_count, seed=1)
        return {"ours": functools.partial(call, table.drop(columns="ill"), table.ill)}

    return make_jobs


def fit_classifier(x: Any, y: Any, **options: Any) -> Any:
    fit_options = {"sensitive_features": x.sex} if options else {}
    return mine_ib.BottleneckClassifier(random_state=0, **options).fit(x, y, **fit_options)


def prepare_estimator_call(call: Callable[[Any, Any], Any]) -> JobFactory:
    table = synthetic.patients(2000)
    estimator = fit_classifier(table.drop(columns="ill"), table.ill)
    return prepare_table_call(lambda x, _: call(estimator, x))


def prepare_layer_information() -> JobFactory:
    dense = [keras.layers.Dense(units, "relu") for units in (128, 64, 10)]
    model = keras.Sequential([keras.Input(fitting.make_data(1)[0].shape[1:]), *dense])
    return lambda row_count: {
        "ours": functools.partial(mine_ib.layer_information, model, *fitting.make_data(row_count))
    }


def prepare_series_call(call: Callable[[Any, Any], Any]) -> JobFactory:
    def make_jobs(row_count: int) -> dict[str, Callable[[], Any]]:
        source, noise = np.random.default_rng(1).standard_normal((2, row_count))
        target = signal.lfilter([1], [1, -0.7], np.abs(np.roll(source, 1)) + noise)
        return {"ours": functools.partial(call, source, target)}

    return make_jobs


def prepare_gan_fit(model: keras.Model, column_count: int) -> JobFactory:
    model.compile()
    return lambda row_count: {
        "ours": functools.partial(
            model.fit, fitting.make_data(row_count)[0][:, :column_count].copy(), **BATCH_OPTIONS
        )
    }


INTERFACES: dict[str, Callable[[], JobFactory]] = {
    "fit, arrays": lambda: prepare_model_method("fit"),
    "fit, tf.data": lambda: prepare_model_method("fit", use_dataset=True),
    **{
        f"fit, {kind}": functools.partial(prepare_other_fit, kind)
        for kind in ("multi-view", "factorized", "per-position")
    },
    "evaluate": lambda: prepare_model_method("evaluate"),
    "predict": lambda: prepare_model_method("predict"),
    "information": lambda: prepare_information(256, 32),
    "sweep, 4 points": lambda: make_sweep_jobs,
    "codec, fit": lambda: prepare_codec(False),
    "codec, round trip": lambda: prepare_codec(True),
    "estimate_mi": lambda: make_estimate_jobs,
    "mi_ranking": lambda: prepare_table_call(mine_ib.mi_ranking),
    "mi_matrix": lambda: prepare_table_call(lambda x, _: mine_ib.mi_matrix(x)),
    "lagged_mi": lambda: prepare_series_call(mine_ib.lagged_mi),
    "transfer_entropy": lambda: prepare_series_call(mine_ib.transfer_entropy),
    "classifier, fit": lambda: prepare_table_call(fit_classifier),
    "classifier, hiding": lambda: prepare_table_call(
        functools.partial(fit_classifier, max_gap=0.1)
    ),
    "classifier, predict": lambda: prepare_estimator_call(lambda model, x: model.predict(x)),
    "leakage": lambda: prepare_estimator_call(
        lambda model, x: model.leakage(x, sensitive_features=x.sex)
    ),
    "feature_information": lambda: prepare_table_call(mine_ib.feature_information),
    "layer_information": prepare_layer_information,
    "MineGAN": lambda: prepare_gan_fit(mine_ib.MineGAN(*gan_toys.build_networks(), 2, 2), 2),
    "MineBiGAN": lambda: prepare_gan_fit(
        mine_ib.MineBiGAN(*reconstruction.build_networks()), reconstruction.COMPONENT_COUNT
    ),
}


def measure_scaling(interface: str, rounds: int = 3) -> dict[str, Any]:
    """Return the duration of complete calls of `interface`, and the peak memory, per row count.

    A fast interface reports the median of `rounds` calls. A slow one is timed once per row count,
    after a first call that includes compilation.
    """
    make_jobs = INTERFACES[interface]()
    results = {}
    all_timers = {}
    is_slow = not interface.startswith(("fit", "evaluate", "predict", "Mine"))
    for row_count in ROW_COUNTS:
        timers = {
            name: functools.partial(time_call, job) for name, job in make_jobs(row_count).items()
        }
        times = {name: timer() for name, timer in timers.items()}
        if is_slow and row_count == ROW_COUNTS[0]:
            times = {"first": times["ours"], "ours": timers["ours"]()}
        results[row_count] = {"rows": row_count, **times, "peak_mb": get_peak_memory_mb()}
        if not is_slow:
            all_timers |= {(row_count, name): timer for name, timer in timers.items()}
    # The row counts are interleaved too, so that drift in the host's speed does not bias them.
    for (row_count, name), median in measure_medians(all_timers, rounds).items():
        results[row_count][name] = median
    return {"sizes": list(results.values())}
