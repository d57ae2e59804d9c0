"""`MultiViewBottleneck` on problems with known answers, and the cost of its penalty."""

import statistics
import time
from typing import Any

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, signal
from sklearn.linear_model import LogisticRegression

import mine_ib
from experiments import common

WINDOW = 4
STATE_COUNT = 4
AUTOREGRESSION = (0.9, 0.6)
"""The coefficient of each channel of the Gaussian series."""


def make_windows(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each window of a series of shape (steps, channels), and the window that follows it."""
    windows = sliding_window_view(series.astype("float32"), 2 * WINDOW, axis=0)
    past, future = np.split(windows, 2, axis=2)
    return past.reshape(len(past), -1), future.reshape(len(past), -1)


def sample_gaussian_windows(steps: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Independent autoregressions of unit variance."""
    noise = np.random.default_rng(seed).standard_normal((len(AUTOREGRESSION), steps))
    channels = [
        signal.lfilter([np.sqrt(1 - a * a)], [1, -a], values)
        for a, values in zip(AUTOREGRESSION, noise, strict=True)
    ]
    return make_windows(np.transpose(channels))


def compute_exact_relevance(rate: float) -> float:
    """The highest relevance of the Gaussian windows at `rate`."""
    lags = np.arange(2 * WINDOW)
    covariance = linalg.block_diag(*(linalg.toeplitz(a**lags) for a in AUTOREGRESSION))
    order = np.argsort(np.tile(lags >= WINDOW, len(AUTOREGRESSION)), kind="stable")
    betas = np.geomspace(1, 1e-6, 400)
    curve = mine_ib.gaussian_curve(covariance[np.ix_(order, order)], len(order) // 2, betas)
    curve = curve.sort_values("rate")
    return float(np.interp(rate, curve.rate, curve.relevance))


def sample_markov_windows(steps: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Windows of a hidden Markov chain beside a loud white channel, and each past's last state."""
    rng = np.random.default_rng(seed)
    states = (
        np.cumsum((rng.random(steps) < 0.05) * rng.integers(1, STATE_COUNT, steps)) % STATE_COUNT
    )
    emissions = np.eye(STATE_COUNT)[states] + 0.25 * rng.standard_normal((steps, STATE_COUNT))
    past, future = make_windows(np.c_[emissions, 3 * rng.standard_normal(steps)])
    return past, future, states[WINDOW - 1 : -WINDOW]


def build_model(is_shared: bool = False, **options: Any) -> mine_ib.MultiViewBottleneck:
    encoder = mine_ib.GaussianEncoder(keras.layers.Dense(32, "relu"), 4)
    second_encoder = None if is_shared else keras.layers.Dense(32, "relu")
    model = mine_ib.MultiViewBottleneck(encoder, second_encoder=second_encoder, **options)
    model.compile(keras.optimizers.Adam(3e-3))
    return model


def run_sweep(
    train: tuple, held_out: tuple, seeds: Any, epochs: int, is_shared: bool = False
) -> Any:
    options = {"betas": [0.01, 0.1, 0.3, 0.5, 0.7], "seeds": seeds, "epochs": epochs}
    curve = mine_ib.sweep(
        lambda beta: build_model(is_shared, beta=beta), train, held_out, verbose=False, **options
    )
    return curve.to_frame()


def measure_gaussian_curve(**_: Any) -> dict[str, Any]:
    held_out = (values[::WINDOW] for values in sample_gaussian_windows(40_000, 1))
    frame = run_sweep(sample_gaussian_windows(20_000, 0), tuple(held_out), range(3), 10)
    gaps = frame.rate_upper.map(compute_exact_relevance) - frame.relevance
    return {"points": len(frame), "mean_gap": gaps.mean(), "max_gap": gaps.abs().max(skipna=False)}


def count_collapses(**_: Any) -> dict[str, Any]:
    """Two noisy views of one of eight centres, read by one encoder."""
    rng = np.random.default_rng(0)
    centers = 2 * rng.standard_normal((8, 10))[rng.integers(8, size=3000)]
    first, second = (centers + rng.standard_normal((2, *centers.shape))).astype("float32")
    train, held_out = ((first[rows], second[rows]) for rows in (slice(2500), slice(2500, None)))
    frame = run_sweep(train, held_out, range(20), 20, is_shared=True)
    return {"points": len(frame), "min_relevance": frame.relevance.min(skipna=False)}


def measure_state_recovery(seed: int, beta: float, **_: Any) -> dict[str, Any]:
    past, future, _ = sample_markov_windows(20_000, seed)
    model = build_model(beta=beta)
    model.fit(past, future, batch_size=100, epochs=10, verbose=0)
    past, _, states = sample_markov_windows(6000, seed + 100)
    codes = model.encode(past, seed=0)
    probe = LogisticRegression(max_iter=500).fit(codes[:3000], states[:3000])
    rate = mine_ib.rate_bounds(model.encoder, past[:: 4 * WINDOW], groups=False).rate_upper
    return {"accuracy": 100 * probe.score(codes[3000:], states[3000:]), "rate_upper": rate}


class NoPenalty(mine_ib.Penalty):
    """Leaves the network, its noise and the contrastive loss."""

    def call(self, code: mine_ib.Code) -> Any:
        return keras.ops.zeros(())


def measure_step_ratio(**_: Any) -> dict[str, Any]:
    """The CPU time of an epoch on a backbone of a million weights, relative to `NoPenalty`."""
    x = np.random.default_rng(0).standard_normal((2560, 784), np.float32)
    models = []
    for penalty in ("mine", NoPenalty()):
        backbone = keras.Sequential([keras.layers.Dense(700, "relu") for _ in range(2)])
        encoder = mine_ib.GaussianEncoder(backbone, 16)
        model = mine_ib.MultiViewBottleneck(encoder, keras.layers.Dropout(0.2), penalty=penalty)
        model.compile("adam", jit_compile=True)
        models.append(model)

    def time_epoch(model: keras.Model) -> float:
        start_time = time.process_time()
        model.fit(x, batch_size=128, verbose=0)
        return time.process_time() - start_time

    times = [[time_epoch(model) for model in models] for _ in range(8)]
    return {"ratio": statistics.median(ours / plain for ours, plain in times[1:])}


def main() -> None:
    parts = {
        "curve": measure_gaussian_curve,
        "collapse": count_collapses,
        "step": measure_step_ratio,
    }
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument(
        "--parts", nargs="+", choices=[*parts, "states"], default=[*parts, "states"]
    )
    arguments = parser.parse_args()
    results = common.Results("multi_view", arguments)
    for part in arguments.parts:
        if part in parts:
            results.run_experiment(parts[part], part=part)
            continue
        for seed in range(3):
            for beta in (0.0, 0.2):
                results.run_experiment(measure_state_recovery, part=part, seed=seed, beta=beta)


if __name__ == "__main__":
    main()
