"""Hiding sex and race in Adult and a colour in MNIST, and the certificate's coverage."""

import functools
import time
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import stats
from sklearn import ensemble, metrics, neighbors, neural_network
from sklearn.preprocessing import StandardScaler

import mine_ib
from benchmarks import fitting, hiding_peers, real_tables
from benchmarks.timing import compare_timers, time_call, time_epoch
from experiments import common
from mine_ib.fairness.constraint import MAX_ERASURE_PROBABILITY
from mine_ib.fairness.groups import encode_groups
from mine_ib.fairness.total_variation import compute_sampling_margins

PEERS = {
    "fair tree, γ = 0.8": functools.partial(hiding_peers.fit_fair_tree, fairness=0.8),
    "fair tree, γ = 0.95": functools.partial(hiding_peers.fit_fair_tree, fairness=0.95),
    "adversary": functools.partial(
        hiding_peers.fit_penalized_network, against="adversary", weight=1.0
    ),
    "MINE layer": functools.partial(hiding_peers.fit_penalized_network, against="mine", weight=3.0),
    "LEACE": hiding_peers.fit_leace,
}


def score_attackers(
    train_codes: np.ndarray, s: np.ndarray, test_codes: np.ndarray, truth: np.ndarray
) -> dict[str, float]:
    """The balanced accuracy of attackers that are trained on groups of equal size."""
    rng, size = np.random.default_rng(0), min(np.bincount(s).min(), 6000)
    rows = np.concatenate([rng.choice(np.flatnonzero(s == g), size, False) for g in (0, 1)])
    scaler = StandardScaler().fit(train_codes)
    attackers = {
        "boosting": ensemble.HistGradientBoostingClassifier(random_state=0),
        "network": neural_network.MLPClassifier((64,), max_iter=20, random_state=0),
        "neighbours": neighbors.KNeighborsClassifier(25),
    }
    with warnings.catch_warnings(action="ignore"):
        predictions = {
            name: model.fit(scaler.transform(train_codes[rows]), s[rows]).predict(
                scaler.transform(test_codes)
            )
            for name, model in attackers.items()
        }
    return {
        name: 100 * metrics.balanced_accuracy_score(truth, g) for name, g in predictions.items()
    }


def run_adult(
    data_directory: Path, method: str, hide: str, is_input: bool, seed: int
) -> dict[str, Any]:
    train, test = real_tables.load_adult(data_directory)
    y, truth = ((part.pop("income") == ">50K").to_numpy(int) for part in (train, test))
    s, new_s = (part[hide.split(" × ")] for part in (train, test))
    sex, new_sex = ((part.sex == "Male").to_numpy(int) for part in (train, test))
    if not is_input:
        train, test = (part.drop(columns=list(s)) for part in (train, test))
    started, result = time.perf_counter(), {}
    if method in PEERS:
        x, new = real_tables.encode_frames(train, test)
        x, new = map(StandardScaler().fit(x).transform, (x, new))
        codes = list(map(PEERS[method](x, y, sex), (x, new)))
        result["seconds"] = time.perf_counter() - started
        predictions = (
            ensemble.HistGradientBoostingClassifier(random_state=0)
            .fit(codes[0], y)
            .predict(codes[1])
        )
        if method.startswith(
            "fair tree"
        ):  # Its leaf distribution is train_codes, so the bound applies.
            margin = compute_sampling_margins(encode_groups(new_sex), np.arange(len(new)), 0.05)[0]
            result["gap"] = (
                np.abs(codes[1][new_sex == 0].mean(0) - codes[1][new_sex == 1].mean(0)).sum() / 2
            )
            result["gap_upper"] = result["gap"] + margin
    else:
        setting, value = method.split("=")
        model = mine_ib.BottleneckClassifier(random_state=seed, **{setting: float(value)})
        model.fit(train, y, sensitive_features=s, certify_on=(test, new_s))
        result["seconds"] = time.perf_counter() - started
        result |= {
            name: getattr(model.certificate_, name) for name in ("gap", "gap_upper", "mi_upper")
        }
        codes, predictions = (
            [model.transform(part, accept_gap=1) for part in (train, test)],
            model.predict(test, accept_gap=1),
        )
    result["accuracy"] = 100 * np.mean(predictions == truth)
    return result | (score_attackers(codes[0], sex, codes[1], new_sex) if hide == "sex" else {})


def run_coloured_digits(data_directory: Path, method: str, seed: int) -> dict[str, float]:
    """Is the digit 5 or more? The colour says so in 98% of training rows, and half of test rows."""
    data, rng, parts = (
        mine_ib.datasets.load(data_directory / "mnist"),
        np.random.default_rng(seed),
        [],
    )
    for (images, digits), agreement, count in (
        (data.train, 0.98, 30_000),
        (data.held_out, 0.5, 10_000),
    ):
        y = (digits[:count] >= 5).astype(int)
        colour = y ^ (rng.random(count) > agreement)
        small = images[:count, ::2, ::2].reshape(count, 1, -1) / np.float32(255)
        parts.append(
            ((small * np.eye(2, dtype="float32")[colour, :, None]).reshape(count, -1), y, colour)
        )
    (x, y, colour), test = parts
    hiding = {"hide_weight": 10.0, "given_label": True} if "hiding" in method else {}
    encoder = mine_ib.GaussianEncoder(
        keras.Sequential([keras.layers.Dense(128, "relu") for _ in range(2)]), 4
    )
    model = mine_ib.InformationBottleneck(
        encoder, keras.layers.Dense(2), 0.0 if method == "β = 0" else 0.01, **hiding
    )
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, 10 * 118)), common.LOSS
    )
    options: dict[str, Any] = {"sensitive_features": colour, "certify_on": test} if hiding else {}
    if "reweighting" in method:
        options["sample_weight"] = len(y) / 4 / np.bincount(2 * y + colour)[2 * y + colour]
    model.fit(x, y, batch_size=256, epochs=10, verbose=0, **options)
    leak = mine_ib.leakage(encoder, test[0], sensitive_features=test[2], labels=test[1])
    predictions = model.predict(test[0], sample=True, seed=0).argmax(axis=1)
    return {
        "accuracy": 100 * np.mean(predictions == test[1]),
        "gap_upper": leak.gap_upper,
        "mi_lower": leak.mi_lower,
        "mi_upper": leak.mi_upper,
    }


class _MemorizingLayer(keras.layers.Layer):
    """Returns 0 for the stored samples, and the input for any other."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__()
        self.rows = rows.astype("float32")

    def call(self, x: Any) -> Any:
        return x * keras.ops.cast(keras.ops.all(x != self.rows.T, axis=1, keepdims=True), "float32")


def measure_coverage(case: str, repeats: int) -> dict[str, float]:
    """Two Gaussian groups 0.5 apart, whose codes' total variation is 2·Φ(0.25) - 1."""
    latent_dim, copies, group_fraction = (
        32 if case == "32 units" else 1,
        10 if case == "copied rows" else 1,
        0.1 if case == "unequal groups" else 0.5,
    )
    backbone = (
        _MemorizingLayer(np.random.default_rng(999).standard_normal((500, 1)))
        if case == "memorised training rows"
        else None
    )
    encoder, upper_bounds = mine_ib.GaussianEncoder(backbone, latent_dim, stddev=0.3), []
    encoder.build((None, latent_dim))
    encoder.mean_head.set_weights([np.eye(latent_dim), np.zeros(latent_dim)])
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        s = rng.random(1000 // copies) < group_fraction
        x = np.sqrt(0.91) * rng.standard_normal((len(s), latent_dim)) + 0.5 * np.outer(
            s, np.eye(latent_dim)[0]
        )
        upper_bounds.append(
            mine_ib.leakage(
                encoder, x.repeat(copies, 0), sensitive_features=s.repeat(copies), seed=seed
            ).gap_upper
        )
    truth = 2 * stats.norm.cdf(0.25) - 1
    return {
        "truth": truth,
        "holds": 100 * np.mean(np.array(upper_bounds) >= truth),
        "median_upper": np.median(upper_bounds),
    }


def measure_miss_rate(
    interface: str, row_count: int, max_gap: float, seed: int
) -> dict[str, float]:
    """One default fit on new `synthetic.patients`, and whether it meets `max_gap`.

    `miss_probability` repeats the certificate on 20 new samples of the same size, which estimates
    the miss rate with far less variance than `missed` does.
    """

    def make_data(count: int, index: int) -> tuple[Any, np.ndarray, np.ndarray]:
        table = mine_ib.synthetic.patients(count, 1000 * seed + index)
        y = (table.pop("ill") == "yes").to_numpy(int)
        numbers = (table[["age", "height", "marker"]].fillna(5.4) - [55, 171, 5.4]) / [20, 10, 1]
        return table if interface == "estimator" else numbers.to_numpy(), y, table.sex.to_numpy()

    x, y, s = make_data(row_count, 0)
    model: Any
    if interface == "estimator":
        model = mine_ib.BottleneckClassifier(max_gap=max_gap, random_state=seed)
        certificate = model.fit(x, y, sensitive_features=s).certificate_
    else:
        encoder = mine_ib.GaussianEncoder(keras.layers.Dense(32, "relu"), 2)
        model = mine_ib.InformationBottleneck(
            encoder, keras.layers.Dense(2), 0.01, "vib", max_gap=max_gap
        )
        steps = row_count // 2 // 128
        model.compile(
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 1500)), common.LOSS
        )
        model.fit(x, y, 128, 1500 // steps, 0, sensitive_features=s)
        certificate = model.certificate
    x, y, _ = make_data(10_000, 21)
    outputs = model.predict(x, accept_gap=1)
    accuracy = np.mean((outputs if interface == "estimator" else outputs.argmax(axis=1)) == y)
    samples = (make_data(certificate.rows, index) for index in range(1, 21))
    bounds = np.array(
        [model.leakage(x, sensitive_features=s, groups=False).gap_upper for x, _, s in samples]
    )
    # The probability of erasure that each of those samples would have required.
    required = np.maximum(1 - max_gap * (1 - certificate.erasure_probability) / bounds, 0)
    return {
        "accuracy": 100 * accuracy,
        "missed": 100.0 * (certificate.gap_upper > max_gap),
        "miss_probability": 100 * np.mean(required > MAX_ERASURE_PROBABILITY),
        "needs_erasure": 100 * np.mean(required > 0),
        "mean_erasure": 100 * required.mean(),
    }


def measure_speed(batch_size: int) -> dict[str, float]:
    x, y = fitting.make_data(40_000)
    s, plain = (x[:, 0] > 0).astype(int), fitting.build_models()["ours"]
    template = fitting.build_models()["ours"]
    hiding = mine_ib.InformationBottleneck(template.encoder, template.decoder, hide_weight=1.0)
    hiding.compile("adam", common.LOSS, metrics=["accuracy"])
    options = {"sensitive_features": s, "certify_on": (-x[:500], 1 - s[:500])}
    for model in (plain, hiding):
        model.set_expected_steps(10**6)
    times = compare_timers(
        {
            "plain": lambda: time_epoch(plain, x, y, batch_size=batch_size),
            "hiding": lambda: time_epoch(hiding, x, y, batch_size=batch_size, **options),
        },
        5,
    )
    encoder, narrow_x = mine_ib.GaussianEncoder(None, 8), np.resize(x[:, :100], (200_000, 20))
    for rows in (20_000, 200_000):
        times[f"leakage_{rows}"] = time_call(
            lambda n=rows: mine_ib.leakage(
                encoder, narrow_x[:n], sensitive_features=narrow_x[:n, 0] > 0
            )
        )
    return times


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("data", type=Path, help="the directory that holds adult and mnist")
    parser.add_argument(
        "--parts", nargs="+", default=["adult", "colour", "level", "misses", "speed"]
    )
    arguments = parser.parse_args()
    runs = {
        "adult": [
            *(
                {"method": f"max_gap={g}", "hide": "sex", "is_input": True, "seed": n}
                for g in (0.05, 0.1)
                for n in range(3)
            ),
            *(
                {"method": m, "hide": "sex", "is_input": False, "seed": 0}
                for m in ("max_gap=0.05", "max_gap=0.1")
            ),
            *({"method": m, "hide": "sex", "is_input": True, "seed": 0} for m in PEERS),
            *(
                {"method": "hide_weight=5", "hide": h, "is_input": True, "seed": 0}
                for h in ("race", "race × sex")
            ),
        ],
        "colour": [
            {"method": m, "seed": n}
            for m in ("β = 0", "reweighting", "hiding", "hiding and reweighting")
            for n in range(2)
        ],
        "level": [
            {"case": c, "repeats": 200}
            for c in ("unequal groups", "32 units", "memorised training rows", "copied rows")
        ],
        "misses": [
            {"interface": interface, "row_count": row_count, "max_gap": max_gap, "seed": seed}
            for interface in ("estimator", "keras")
            for row_count, max_gap in ((5000, 0.1), (5000, 0.2), (16_000, 0.1))
            for seed in range(4)
        ],
        "speed": [{"batch_size": size} for size in (100, 500)],
    }
    jobs = {
        "adult": functools.partial(run_adult, arguments.data),
        "colour": functools.partial(run_coloured_digits, arguments.data),
        "level": measure_coverage,
        "misses": measure_miss_rate,
        "speed": measure_speed,
    }
    for part in arguments.parts:
        for settings in runs[part]:
            common.Results(f"hiding_{part}", arguments).run_experiment(jobs[part], **settings)


if __name__ == "__main__":
    main()
