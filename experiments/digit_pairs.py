"""`estimate_mi` on pairs of MNIST images that share only their class."""

from typing import Any

import mine_ib
from experiments import common
from mine_ib import synthetic


def main(argv: list[str] | None = None) -> None:
    arguments = common.make_parser(__doc__).parse_args(argv)
    data = common.load_dataset(arguments)

    def run_setting(seed: int) -> dict[str, Any]:
        x, y, truth = synthetic.shared_class(*data.train, seed)
        result = mine_ib.estimate_mi(x, y, seed=seed)
        return {"pairs": len(x), "nats": result.nats, "stderr": result.stderr, "truth": truth}

    for seed in range(1 if arguments.quick else 2):
        common.Results("digit_pairs", arguments).run_experiment(run_setting, seed=seed)


if __name__ == "__main__":
    main()
