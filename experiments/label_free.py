"""Codes learned from augmented views alone, and linear probes of them with few labels."""

from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE

import mine_ib
from experiments import common
from experiments.augmentation import RandomDigitView

BATCH_SIZE = 128
LATENT_DIM = 16
LEARNING_RATE = 2e-3
LABELS_PER_CLASS = (1, 5, 300)
PROBE_DRAWS = 10

VARIANTS = {"bottleneck": {"target_rate": 2.6}, "control": {"beta": 0.0}}
"""The target is a little above the 2.3 nats of ten equally likely classes."""


def build_model(variant: str, width: int, step_count: int) -> mine_ib.MultiViewBottleneck:
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    encoder = mine_ib.GaussianEncoder(
        keras.Sequential([keras.layers.Flatten(), *hidden]), LATENT_DIM
    )
    model = mine_ib.MultiViewBottleneck(encoder, RandomDigitView(), **VARIANTS[variant])
    schedule = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, step_count)
    model.compile(keras.optimizers.Adam(schedule))
    return model


def score_probe(train: tuple[Any, Any], test: tuple[Any, Any], count: int) -> float:
    """The mean test accuracy in per cent of logistic regressions on `count` codes of each class."""
    codes, labels = train
    rng = np.random.default_rng(0)
    pools = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    scores = []
    for _ in range(PROBE_DRAWS):
        rows = np.concatenate([rng.permutation(pool)[:count] for pool in pools])
        scores.append(LogisticRegression(max_iter=500).fit(codes[rows], labels[rows]).score(*test))
    return 100 * float(np.mean(scores))


def plot_clusters(codes: np.ndarray, labels: np.ndarray, title: str) -> Figure:
    figure = Figure(figsize=(5.5, 4.2), layout="constrained")
    ax = figure.subplots()
    points = TSNE(random_state=0).fit_transform(codes)
    scatter = ax.scatter(*points.T, c=labels, s=4, cmap="tab10")
    ax.legend(*scatter.legend_elements(), loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set(title=title, xticks=[], yticks=[])
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=83, help="83 give 5 million pairs")
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    if arguments.quick:
        vars(arguments).update(width=16, epochs=1, seeds=[0], variants=["control"])
    data = common.load_dataset(arguments)
    results = common.Results("label_free", arguments)
    x, x_test = (
        images.reshape(-1, 28, 28) / np.float32(255) for images, _ in (data.train, data.held_out)
    )
    labels, test_labels = data.train[1], data.held_out[1]

    def run_setting(
        variant: str, width: int, epochs: int, seed: int, images: str
    ) -> dict[str, Any]:
        model = build_model(variant, width, epochs * -(-len(x) // BATCH_SIZE))
        model.fit(x, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
        train = (model.encode(x, sample=False), labels)
        test = (model.encode(x_test, sample=False), test_labels)
        if variant == "bottleneck" and not seed:
            title = "t-SNE of sampled test codes, trained without labels"
            figure = plot_clusters(model.encode(x_test[:2000], seed=0), test_labels[:2000], title)
            results.save_figure(figure, f"label_free_{images}")
        information = model.information(x_test)
        return {
            "pairs": epochs * len(x),
            **{
                f"labels_{10 * count}": score_probe(train, test, count)
                for count in LABELS_PER_CLASS
            },
            "rate_upper": information.rate_upper,
            "relevance": information.relevance,
        }

    for seed in arguments.seeds:
        for variant in arguments.variants:
            sizes = {"width": arguments.width, "epochs": arguments.epochs}
            results.run_experiment(
                run_setting, images=results.data, variant=variant, seed=seed, **sizes
            )


if __name__ == "__main__":
    main()
