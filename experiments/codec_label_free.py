"""A linear probe on the compressed codes of a model that was trained without labels."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

import mine_ib
from experiments import common, label_free
from mine_ib.saving import atomic_io

SETTINGS = [(None, 64), (1.95, 64)]
"""`max_bytes` and `component_count`. 1.95 leaves a margin below two bytes for new data."""


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--model", type=Path, help="a saved model from experiments.label_free")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the codec")
    arguments = parser.parse_args(argv)
    if arguments.quick:
        arguments.seeds = [0]
        model = label_free.build_model("control", 16, 1)
    elif arguments.model:
        model = atomic_io.load_model(arguments.model)
    else:
        parser.error("--model is required without --quick")
    data = common.load_dataset(arguments)
    results = common.Results("codec_label_free", arguments)
    x, x_test = (a.reshape(-1, 28, 28) / np.float32(255) for a, _ in (data.train, data.held_out))

    def score_probe(codes: np.ndarray, test_codes: np.ndarray) -> float:
        probe = LogisticRegression(solver="newton-cholesky").fit(codes.astype(float), data.train[1])
        return 100 * probe.score(test_codes, data.held_out[1])

    def run_setting(code: str, target_rate: float | None, **options: Any) -> dict[str, Any]:
        if code == "float32":
            means = [model.encode(images, sample=False) for images in (x, x_test)]
            return {"message_bits": 8.0 * means[0][0].nbytes, "accuracy": score_probe(*means)}
        codec = mine_ib.fit_codec(model, x, **options)
        messages = codec.compress(x_test)
        codes = codec.decompress_stream(codec.compress_stream(x))
        return {
            "stream_bits": 8 * len(codec.compress_stream(x_test)) / len(x_test),
            "message_bits": 8 * np.mean(list(map(len, messages))),
            "accuracy": score_probe(codes, codec.decompress(messages)),
        }

    run = functools.partial(results.run_experiment, run_setting, target_rate=model.target_rate)
    if not arguments.quick:
        run(code="float32")
    for seed in arguments.seeds:
        for max_bytes, component_count in SETTINGS[: 1 if arguments.quick else None]:
            run(code="codec", max_bytes=max_bytes, component_count=component_count, seed=seed)


if __name__ == "__main__":
    main()
