"""`estimate_mi` on every pair of columns of the Adult census, compared with Miller-Madow."""

import itertools
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import stats

import mine_ib
from benchmarks.real_tables import ADULT_COLUMNS
from experiments import common


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("data", type=Path, help="the path of the UCI file adult.data")
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.data, names=ADULT_COLUMNS, skipinitialspace=True)

    def compute_entropy(*names: str, corrected: bool = False) -> float:
        counts = table.value_counts(list(names))
        return stats.entropy(counts) + corrected * (len(counts) - 1) / (2 * len(table))

    def estimate_pair(x: str, y: str) -> dict[str, Any]:
        result = mine_ib.estimate_mi(table[x], table[y])
        terms = [compute_entropy(*names, corrected=True) for names in ([x], [y], [x, y])]
        return {
            "nats": result.nats,
            "miller_madow": terms[0] + terms[1] - terms[2],
            "above_entropy": bool(result.nats > min(compute_entropy(x), compute_entropy(y)) + 1e-9),
            "categorical": all(table[name].dtype.kind != "i" for name in (x, y)),
            "counted": result.counted,
        }

    results = common.Results("adult_pairs", arguments)
    for x, y in itertools.combinations(ADULT_COLUMNS, 2):
        results.run_experiment(estimate_pair, x=x, y=y)


if __name__ == "__main__":
    main()
