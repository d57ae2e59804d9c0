"""Per-position codes on sequences with known keywords, and on the Banking77 intents."""

import collections
import csv
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

import mine_ib
from experiments import common

BATCH_SIZE = 64
LATENT_DIM = 16
SETTINGS = {
    "default": {},
    "vib": {"penalty": "vib"},
    "beta=0": {"beta": 0.0},
}
"""The arguments of each bottleneck. The last is the control: the same noise, and no rate cost."""


class Task(NamedTuple):
    """Padded token ids and their labels. `is_keyword` marks the test tokens that set the label."""

    train: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    is_keyword: np.ndarray | None = None


def make_keyword_task(seed: int, count: int) -> Task:
    """Sequences of 8 to 24 tokens. Two keywords, each from its own 4 groups, give 16 classes.

    A group has 5 synonyms. The 200 filler tokens follow Zipf's law, so that many are rarer than a
    keyword, and ranking by rarity fails.
    """
    rng = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, 201)
    x = 41 + rng.choice(200, (count, 24), p=frequencies / frequencies.sum())
    lengths = rng.integers(8, 25, count)
    x[np.arange(24) >= lengths[:, None]] = 0
    groups = rng.integers(4, size=(count, 2))
    for row, length in enumerate(lengths):
        keywords = 1 + 5 * (groups[row] + [0, 4]) + rng.integers(5, size=2)
        x[row, rng.choice(length, 2, replace=False)] = keywords
    y = groups @ [4, 1]
    split = count * 4 // 5
    return Task((x[:split], y[:split]), (x[split:], y[split:]), (x[split:] > 0) & (x[split:] <= 40))


def load_banking77(directory: Path, max_length: int = 32) -> Task:
    """Lower-case words as ids. 0 is padding, and 1 a word with under two training occurrences."""
    tables = []
    for name in ("train", "test"):
        with (directory / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file)
            tables.append([(re.findall(r"\w+", r["text"].lower()), r["category"]) for r in rows])
    counts = collections.Counter(word for words, _ in tables[0] for word in words)
    ids = {word: i for i, word in enumerate(sorted(w for w in counts if counts[w] > 1), start=2)}
    classes = sorted({category for _, category in tables[0]})
    pairs = []
    for table in tables:
        sequences = [[ids.get(word, 1) for word in words] for words, _ in table]
        x = keras.utils.pad_sequences(sequences, max_length, padding="post", truncating="post")
        pairs.append((x, np.array([classes.index(category) for _, category in table])))
    return Task(*pairs)


def build_model(task: Task, setting: str, steps: int) -> keras.Model:
    """An embedding, a code for each token, their mean and a linear classifier."""
    x, y = task.train
    embedding = layers.Embedding(int(max(x.max(), task.test[0].max())) + 1, 64, mask_zero=True)
    decoder = keras.Sequential([layers.GlobalAveragePooling1D(), layers.Dense(int(y.max()) + 1)])
    if setting == "no bottleneck":
        model = keras.Sequential([embedding, layers.Dense(LATENT_DIM), *decoder.layers])
    else:
        encoder = mine_ib.GaussianEncoder(embedding, LATENT_DIM, per_position=True)
        model = mine_ib.InformationBottleneck(encoder, decoder, **SETTINGS[setting])
    schedule = keras.optimizers.schedules.CosineDecay(0.01, steps)
    model.compile(keras.optimizers.Adam(schedule), common.LOSS, metrics=["accuracy"])
    return model


def measure_ranking(scores: np.ndarray, task: Task) -> float:
    """The percentage of test sequences in which every keyword outranks every other token."""
    is_filler = ~task.is_keyword & (task.test[0] > 0)
    lowest_keyword = np.where(task.is_keyword, scores, np.inf).min(axis=1)
    return 100 * np.mean(lowest_keyword > np.where(is_filler, scores, -np.inf).max(axis=1))


def measure_model(model: keras.Model, task: Task) -> dict[str, Any]:
    x, y = task.test

    def measure_accuracy(inputs: np.ndarray) -> float:
        return 100 * np.mean(model.predict(inputs, 1000, verbose=0).argmax(axis=1) == y)

    result = {"accuracy": measure_accuracy(x)}
    if not isinstance(model, mine_ib.InformationBottleneck):
        return result
    rates = model.compute_rate_map(x)
    bounds = model.information(x, y, groups=False)
    result |= {
        "sampled_accuracy": 100 * bounds.metrics["accuracy"],
        "rate_lower": bounds.rate_lower,
        "rate_sum_bound": bounds.rate_upper,
        "rate_map_sum": rates.sum(axis=1).mean(),
        "padding_rate": rates[x == 0].max(),
    }
    if task.is_keyword is not None:
        rarity = -np.bincount(task.train[0].ravel(), minlength=x.max() + 1)[x]
        result["keywords_first"] = measure_ranking(rates, task)
        result["keywords_first_by_rarity"] = measure_ranking(rarity, task)
        return result
    random_scores = np.random.default_rng(0).random(x.shape)
    for name, scores in (("top_3_accuracy", rates), ("random_3_accuracy", random_scores)):
        ranks = np.argsort(np.argsort(np.where(x > 0, -scores, np.inf), axis=1), axis=1)
        result[name] = measure_accuracy(x * (ranks < 3))
    return result


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__, data=False)
    parser.add_argument("--banking77", type=Path, help="a directory with train.csv and test.csv")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--settings", nargs="+", choices=[*SETTINGS, "no bottleneck"])
    arguments = parser.parse_args(argv)

    def run_setting(task: str, setting: str, epochs: int, seed: int) -> dict[str, Any]:
        if task == "banking77":
            data = load_banking77(arguments.banking77)
        else:
            data = make_keyword_task(seed, 400 if arguments.quick else 10_000)
        model = build_model(data, setting, epochs * math.ceil(len(data.train[0]) / BATCH_SIZE))
        model.fit(*data.train, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
        return measure_model(model, data)

    results = common.Results("token_rates", arguments)
    if arguments.quick:
        results.run_experiment(run_setting, task="keywords", setting="default", epochs=1, seed=0)
        return
    for seed in arguments.seeds:
        for task in ("keywords", "banking77") if arguments.banking77 else ("keywords",):
            control = "no bottleneck" if task == "banking77" else "beta=0"
            for setting in arguments.settings or ("default", control):
                results.run_experiment(
                    run_setting, task=task, setting=setting, epochs=arguments.epochs, seed=seed
                )


if __name__ == "__main__":
    main()
