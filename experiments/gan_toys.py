"""MineGAN on 25 Gaussians and on a spiral, compared with the same GAN at β = 0."""

from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

import mine_ib
from experiments import common

STDDEV = 0.05
GRID = 2.0 * np.mgrid[-2:3, -2:3].reshape(2, -1).T
_ANGLES = np.sqrt(np.linspace(1.5**2, 14**2, 2000))  # Nearly uniform in arc length.
SPIRAL = 0.3 * _ANGLES[:, None] * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
SHAPES = {"25 Gaussians": (GRID, 25), "spiral": (SPIRAL, 50)}
BATCH_SIZE = 128
NOISE_DIM = 2
CODE_DIM = 100


def sample_mixture(centers: np.ndarray, count: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return (rng.choice(centers, count) + STDDEV * rng.standard_normal((count, 2))).astype("float32")


def build_networks(width: int = 128) -> tuple[keras.Model, keras.Model]:
    """Return a dense generator and discriminator."""

    def build_mlp(outputs: int) -> keras.Model:
        return keras.Sequential(
            [*(keras.layers.Dense(width, "relu") for _ in range(3)), keras.layers.Dense(outputs)]
        )

    return build_mlp(2), build_mlp(1)


def measure_coverage(samples: np.ndarray, centers: np.ndarray, modes: int) -> dict[str, Any]:
    """Return the number of covered modes, and the percentage of samples within 3σ of a center.

    `centers` is divided into `modes` equal segments. A mode is covered if it has at least a tenth
    of its expected number of samples within 3σ.
    """
    distance, nearest = KDTree(centers).query(samples)
    is_close = distance < 3 * STDDEV
    counts = np.bincount(nearest[is_close] * modes // len(centers), minlength=modes)
    return {
        "modes": int((counts >= 0.1 * len(samples) / modes).sum()),
        "of": modes,
        "close": 100 * is_close.mean(),
    }


def main(argv: list[str] | None = None) -> None:
    arguments = common.make_parser(__doc__, data=False).parse_args(argv)
    epochs = 1 if arguments.quick else 20
    sample_count = 1280 if arguments.quick else 64_000

    def run_setting(shape: str, beta: float, seed: int) -> dict[str, Any]:
        centers, modes = SHAPES[shape]
        gan = mine_ib.MineGAN(*build_networks(), NOISE_DIM, CODE_DIM, beta, code="categorical")
        decay = keras.optimizers.schedules.CosineDecay(2e-3, epochs * sample_count // BATCH_SIZE)
        gan.compile(
            keras.optimizers.Adam(decay, 0.5, 0.99), keras.optimizers.Adam(decay, 0.5, 0.99)
        )
        gan.fit(
            sample_mixture(centers, sample_count, seed),
            batch_size=BATCH_SIZE,
            epochs=epochs,
            verbose=0,
        )
        samples = gan.generate(10_000, seed=seed)
        return {
            **measure_coverage(samples, centers, modes),
            "samples": samples[: 0 if seed else 1000].astype(float).round(2),
        }

    results = common.Results("gan_toys", arguments)
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    axes = iter(figure.subplots(1, 4))
    for shape in ["spiral"] if arguments.quick else SHAPES:
        for beta in (1.0,) if arguments.quick else (1.0, 0.0):
            rows = [
                results.run_experiment(run_setting, shape=shape, beta=beta, seed=s)
                for s in range(1 if shape == "spiral" else 5)
            ]
            ax = next(axes)
            ax.plot(*sample_mixture(SHAPES[shape][0], 3000, 0).T, ".", ms=2, color="0.8")
            ax.plot(*np.transpose(rows[0]["samples"]), ".", ms=2)
            ax.set(title=f"{shape}, β = {beta:g}", aspect="equal", xlim=(-5, 5), ylim=(-5, 5))
    results.save_figure(figure, "gan_toys")


if __name__ == "__main__":
    main()
