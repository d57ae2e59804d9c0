"""The stopping rule and the model cache, on scripted values."""

import numpy as np

from mine_ib.training import model_cache
from mine_ib.training.early_stopping import EarlyStoppingConfig, train_with_early_stopping


class RoundCounter:
    """A model whose only weight is the number of rounds."""

    def __init__(self):
        self.weights = [np.zeros(2)]
        self.learning_rates = []

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def train_round(self, learning_rate):
        self.learning_rates.append(learning_rate)
        self.weights = [self.weights[0] + 1]


def test_stops_after_patience_and_restores_the_best_average():
    model = RoundCounter()
    losses = iter([3.0, 2.0, 1.95, 2.5, 2.5, 0.0])
    config = EarlyStoppingConfig(1.0, 10, 3, 0.5, 0.1, absolute_delta=0.1)
    history = train_with_early_stopping(model, model.train_round, losses.__next__, config)
    assert history.improved_rounds == [1, 2]
    np.testing.assert_allclose(model.learning_rates, [1, 1, 1, 0.1, 0.01])
    assert model.weights[0].tolist() == [2.25, 2.25]  # The averages are 1, 1.5 and 2.25.


def test_last_round_is_kept_without_restore_best_weights():
    model = RoundCounter()
    config = EarlyStoppingConfig(1.0, 2, 3, 1.0, 0.5, restore_best_weights=False)
    train_with_early_stopping(model, model.train_round, iter([1.0, 2.0]).__next__, config)
    assert model.weights[0].tolist() == [2, 2]


def test_cache_drops_the_least_recently_used_model(monkeypatch):
    monkeypatch.setattr(model_cache, "_models", {})
    monkeypatch.setattr(model_cache, "MAX_MODELS", 2)
    first = {key: model_cache.get_or_build(key, object) for key in "abac"}
    assert model_cache.get_or_build("a", object) is first["a"]
    assert model_cache.get_or_build("b", object) is not first["b"]
