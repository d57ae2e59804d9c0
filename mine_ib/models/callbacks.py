"""Callbacks that record a path through the information plane during `fit`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from mine_ib import plots
from mine_ib.evaluation.layer_information import layer_information
from mine_ib.utils.checks import check_count

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class InformationPath(keras.callbacks.Callback):
    """Measures `model.information` on held-out data during training.

    It adds `val_rate_lower`, `val_rate_upper` and `val_relevance` to the logs of those epochs.

    Args:
        x: Held-out inputs, or a dataset.
        y: Their labels.
        every: The number of epochs between measurements.
        **options: Passed to `information`.

    Example:
        >>> encoder = mine_ib.GaussianEncoder(keras.layers.Dense(16, "relu"), latent_dim=2)
        >>> model = mine_ib.InformationBottleneck(encoder, keras.layers.Dense(1), penalty="vib")
        >>> model.compile("adam", "mse")
        >>> x, y, _ = mine_ib.synthetic.gaussian(200)
        >>> path = mine_ib.InformationPath(x, y)
        >>> history = model.fit(x, y, epochs=2, callbacks=[path], verbose=0)
        >>> list(path.to_frame().epoch)
        [1, 2]
    """

    def __init__(self, x: Any, y: Any = None, every: int = 1, **options: Any) -> None:
        super().__init__()
        self.data = (x, y)
        self.options = options
        self.every = check_count("every", every)
        self.points: list[dict[str, Any]] = []

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if (epoch + 1) % self.every:
            return
        point = self.model.information(*self.data, **self.options).to_dict()
        self.points.append({"epoch": epoch + 1, **point})
        for name in ("rate_lower", "rate_upper", "relevance"):
            if logs is not None and point[name] is not None:
                logs[f"val_{name}"] = point[name]

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.points)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the path through the information plane."""
        if not self.points:
            raise ValueError("No epoch has been measured yet.")
        return plots.training_path(self.to_frame(), ax)


class LayerPath(keras.callbacks.Callback):
    """Measures `layer_information` on held-out data while any Keras model trains.

    Args:
        x: Held-out inputs.
        y: Their classes.
        epochs: The epochs after which to measure, where 0 is before training. By default 16
            log-spaced epochs.
        **options: Passed to `layer_information`.

    Example:
        >>> network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> network.compile("sgd", "mse")
        >>> x = np.random.default_rng(0).standard_normal((200, 2))
        >>> path = mine_ib.LayerPath(x, x[:, 0] > 0)
        >>> history = network.fit(x, x[:, 0], epochs=2, callbacks=[path], verbose=0)
        >>> list(path.to_frame().epoch)
        [0, 1, 2]
    """

    def __init__(self, x: Any, y: Any, epochs: Iterable[int] | None = None, **options: Any) -> None:
        super().__init__()
        self.data = (x, y)
        self.options = options
        self.epochs = None if epochs is None else set(epochs)
        self.tables: list[pd.DataFrame] = []

    def on_train_begin(self, logs: Any = None) -> None:
        log_spaced = np.geomspace(1, self.params["epochs"], 16).round().astype(int)
        self._measured_epochs = {0, *log_spaced.tolist()} if self.epochs is None else self.epochs
        self.on_epoch_end(-1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if epoch + 1 in self._measured_epochs:
            table = layer_information(self.model, *self.data, **self.options)
            self.tables.append(table.reset_index().assign(epoch=epoch + 1))

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        if not self.tables:
            raise ValueError("No epoch has been measured yet.")
        return pd.concat(self.tables, ignore_index=True)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each layer's path through the information plane."""
        return plots.layer_plane(self.to_frame(), ax)
