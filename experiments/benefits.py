"""Error, robustness and calibration on Fashion-MNIST, compared with β = 0 and with VIB."""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops
from scipy.special import softmax

import mine_ib
from experiments import common
from mine_ib.data.array_readers import Pair
from mine_ib.datasets import Dataset

PENALTIES = {"vib": [0.0, 0.01, 0.1], "mine": [0.01, 0.1]}
VALIDATION_ROWS = 3000
INPUT_NOISE = 0.3


class Setting(NamedTuple):
    rows: int
    epochs: int
    label_noise: float = 0.0
    convolutional: bool = False
    regression: bool = False


SETTINGS = {
    "10,000 labels": Setting(10_000, 20),
    "500 labels": Setting(500, 100),
    "20% wrong labels": Setting(10_000, 20, label_noise=0.2),
    "convolutional": Setting(10_000, 8, convolutional=True),
    "regression": Setting(1000, 60, regression=True),
}


@dataclasses.dataclass(frozen=True)
class ModelBuilder:
    setting: Setting
    penalty: str

    def __call__(self, beta: float) -> mine_ib.InformationBottleneck:
        if self.setting.convolutional:
            input_layers = [layers.Conv2D(n, 4, 2, "same", activation="relu") for n in (16, 32)]
            input_layers.append(layers.Flatten())
        else:
            input_layers = [layers.Flatten(), layers.Dense(256, "relu")]
        encoder = mine_ib.GaussianEncoder(
            keras.Sequential([*input_layers, layers.Dense(256, "relu")]), 32
        )
        decoder = mine_ib.GaussianDecoder(1) if self.setting.regression else layers.Dense(10)
        loss = mine_ib.GaussianNLL() if self.setting.regression else common.LOSS
        model = mine_ib.InformationBottleneck(encoder, decoder, beta, self.penalty)
        steps = self.setting.epochs * self.setting.rows // 100
        model.compile(
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps)), loss
        )
        return model


def split_dataset(data: Dataset, setting: Setting) -> tuple[Pair, Pair, Pair]:
    """Return the training, validation and test sets. The test set gets no label noise."""
    (x, y), (test_x, test_y) = (
        (x.reshape(-1, 28, 28, 1).astype("float32") / 255, y)
        for x, y in (data.train, data.held_out)
    )
    if setting.regression:  # Predict the mean of the image's lower half from its upper half.
        y, test_y = (images[:, 14:].mean(axis=(1, 2, 3)) for images in (x, test_x))
        y, test_y = ((values - y.mean()) / y.std() for values in (y, test_y))
        x = x[:, :14]
        test_x = test_x[:, :14]
    elif setting.label_noise:
        rng = np.random.default_rng(0)
        y = (y + rng.integers(1, 10, len(y)) * (rng.random(len(y)) < setting.label_noise)) % 10
    validation = slice(-min(VALIDATION_ROWS, len(x) - setting.rows), None)
    train = slice(setting.rows)
    return (x[train], y[train]), (x[validation], y[validation]), (test_x, test_y)


def compute_calibration_error(
    probabilities: np.ndarray, y: np.ndarray, bin_count: int = 15
) -> float:
    """Return the expected calibration error in percentage points, with bins of equal width."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum(confidence * bin_count, bin_count - 1).astype(int)
    gaps = np.bincount(bins, confidence - (probabilities.argmax(axis=1) == y))
    return 100 * np.abs(gaps).sum() / len(y)


def evaluate_model(
    model: keras.Model, validation: Pair, test: Pair, regression: bool
) -> dict[str, float]:
    """Return the errors on the validation, test and noisy test sets, and the calibration error."""

    def predict_outputs(x: np.ndarray) -> np.ndarray:
        return ops.convert_to_numpy(model(x))

    def compute_error(outputs: np.ndarray, y: np.ndarray) -> float:
        if regression:  # The RMSE, in percent of the target's standard deviation.
            return 100 * np.sqrt(np.mean((outputs.reshape(len(y), -1)[:, 0] - y) ** 2))
        return 100 * np.mean(outputs.argmax(axis=1) != y)

    x, y = test
    clean = predict_outputs(x)
    noisy = x + INPUT_NOISE * np.random.default_rng(0).standard_normal(x.shape, np.float32)
    return {
        "validation_error": compute_error(predict_outputs(validation[0]), validation[1]),
        "error": compute_error(clean, y),
        "noisy_error": compute_error(predict_outputs(np.clip(noisy, 0, 1)), y),
        "calibration": None if regression else compute_calibration_error(softmax(clean, axis=1), y),
    }


def main(argv: list[str] | None = None) -> None:
    arguments = common.make_parser(__doc__).parse_args(argv)
    data = common.load_dataset(arguments, "fashion_mnist")
    results = common.Results("benefits", arguments)

    def run_setting(setting: str, penalty: str) -> dict[str, Any]:
        config = SETTINGS[setting]
        if arguments.quick:
            config = config._replace(rows=200, epochs=1)
        train, validation, test = split_dataset(data, config)
        curve = mine_ib.sweep(
            ModelBuilder(config, penalty),
            train,
            validation,
            betas=PENALTIES[penalty][: 1 if arguments.quick else None],
            seeds=range(1 if arguments.quick else 3),
            epochs=config.epochs,
            verbose=False,
        )
        points = curve.to_frame()[["beta", "seed", "rate_lower", "rate_upper"]].to_dict("records")
        for point in points:
            model = curve.model(point["beta"], point["seed"])
            point |= evaluate_model(model, validation, test, config.regression)
        return {"points": points}

    for setting in ["20% wrong labels"] if arguments.quick else SETTINGS:
        for penalty in ["vib"] if arguments.quick else PENALTIES:
            results.run_experiment(run_setting, setting=setting, penalty=penalty)


if __name__ == "__main__":
    main()
