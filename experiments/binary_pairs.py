"""`estimate_mi` on pairs of images of two classes, whose labels share from 0 to 1 bit."""

import math
from typing import Any

import numpy as np
from scipy import optimize, stats
from sklearn.metrics import mutual_info_score

import mine_ib
from experiments import common

PAIR_COUNT = 5000
TRUE_BITS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


def draw_labels(bits: float, pair_count: int, rng: np.random.Generator) -> np.ndarray:
    """Fair binary labels of shape (2, pair_count), whose two rows share `bits`."""
    flip = optimize.brentq(lambda p: 1 - stats.entropy([p, 1 - p], base=2) - bits, 0, 0.5)
    first = rng.random(pair_count) < 0.5
    return np.stack([first, first ^ (rng.random(pair_count) < flip)])


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--classes", type=int, nargs=2, default=[0, 1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments)
    images, digits = data.train

    def run_setting(bits: float, seed: int, classes: list[int]) -> dict[str, Any]:
        rng = np.random.default_rng([seed, round(100 * bits)])
        pools = [np.flatnonzero(digits == label) for label in classes]
        labels = draw_labels(bits, 60 if arguments.quick else PAIR_COUNT, rng)
        indices = np.empty(labels.shape, int)
        for value, pool in enumerate(pools):  # No image is used twice, unless the run is quick.
            mask = labels == value
            indices[mask] = rng.choice(pool, mask.sum(), replace=arguments.quick)
        result = mine_ib.estimate_mi(*images[indices], seed=seed)
        return {"estimate": result.bits, "labels": mutual_info_score(*labels) / math.log(2)}

    results = common.Results("binary_pairs", arguments)
    for seed in arguments.seeds[: 1 if arguments.quick else None]:
        for bits in TRUE_BITS[-1 if arguments.quick else 0 :]:
            results.run_experiment(run_setting, bits=bits, seed=seed, classes=arguments.classes)


if __name__ == "__main__":
    main()
