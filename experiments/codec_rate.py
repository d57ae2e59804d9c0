"""The real size and accuracy of the default codec, beside `rate_upper` and sampled codes."""

import math
from typing import Any

import keras
import numpy as np

import mine_ib
from experiments import common
from mine_ib.compression.measurement import evaluate_codec

BATCH_SIZE = 250
EPOCHS = 6
LEARNING_RATE = 0.003
LATENT_DIM = 32
WIDTH = 128
ACCURACY_DRAWS = 5
"""The sampled codes per test image over which their accuracy is averaged."""

SETTINGS = [(None, 0.03), (None, 0.001), (None, 0.00005), (0.3, 0.0003)]
"""The σ, which is learned if None, and the β of each model."""


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args(argv)
    data = common.load_dataset(arguments, "fashion_mnist")
    results = common.Results("codec_rate", arguments)
    x, x_test = (a.reshape(len(a), -1) / np.float32(255) for a, _ in (data.train, data.held_out))
    y, y_test = data.train[1], data.held_out[1]

    def run_setting(images: str, stddev: float | None, beta: float, seed: int) -> dict[str, Any]:
        encoder = mine_ib.GaussianEncoder(keras.layers.Dense(WIDTH, "relu"), LATENT_DIM, stddev)
        model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(10), beta)
        decay = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, EPOCHS * len(x) // BATCH_SIZE)
        model.compile(keras.optimizers.Adam(decay), common.LOSS, metrics=["accuracy"])
        if not arguments.quick:
            model.fit(x, y, BATCH_SIZE, EPOCHS, verbose=0)
        rate_upper = model.information(x_test, groups=False).rate_upper
        draws = [model.predict(x_test, sample=True, seed=s) for s in range(ACCURACY_DRAWS)]
        measured = evaluate_codec(model, x, x_test, y_test)
        return {
            "rate_upper_bits": rate_upper / math.log(2),
            "stream_bits": 8 * measured["bytes"],
            "message_bits": 8 * measured["message_bytes"],
            "sampled_accuracy": 100 * np.mean(np.argmax(draws, axis=-1) == y_test),
            "codec_accuracy": 100 * measured["accuracy"],
        }

    for seed in arguments.seeds:
        for stddev, beta in SETTINGS[: 1 if arguments.quick else None]:
            settings = {"images": results.data, "stddev": stddev, "beta": beta, "seed": seed}
            results.run_experiment(run_setting, **settings)


if __name__ == "__main__":
    main()
