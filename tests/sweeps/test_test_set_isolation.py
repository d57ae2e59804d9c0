"""The rows in `test=` affect the reported bounds and nothing else."""

import numpy as np
import pytest
from helpers import build_small_model, make_blobs

import mine_ib
from mine_ib.saving import atomic_io

BETAS = [0.05, 0.1]


@pytest.mark.slow
def test_test_set_affects_neither_the_weights_nor_the_selection():
    x, y = make_blobs(100, seed=2)
    options = {"betas": BETAS, "epochs": 8, "batch_size": 64, "verbose": False}
    first, second = (
        mine_ib.sweep(
            build_small_model, make_blobs(512), make_blobs(100, seed=1), test=test, **options
        )
        for test in ((x, y), (3 * x, np.random.default_rng(0).permutation(y)))
    )
    assert (first.to_frame().task_loss < second.to_frame().task_loss).all()
    for beta in BETAS:
        np.testing.assert_equal(first.model(beta).get_weights(), second.model(beta).get_weights())
    assert first.best().beta == second.best().beta
    max_rate = first.to_frame().validation_rate_upper.min()
    assert first.best(max_rate).beta == second.best(max_rate).beta


def test_best_compares_validation_rates(tmp_path, monkeypatch):
    settings = {"betas": BETAS, "target_rates": None, "seeds": [0]}
    atomic_io.write_json(tmp_path / "sweep.json", settings)
    for index, (validation_rate, test_rate) in enumerate([(3.0, 1.0), (1.0, 3.0)]):
        directory = tmp_path / f"seed0-point{index:03d}"
        directory.mkdir()
        record = {"task_loss": 0.5, "validation_loss": 0.5, "validation_stderr": 0.0}
        for name in ("rate_lower", "rate_upper"):
            record |= {name: test_rate, f"validation_{name}": validation_rate}
        atomic_io.write_json(directory / "point.json", record)
    monkeypatch.setattr(mine_ib.Curve, "model", lambda _, beta, *__: beta)
    curve = mine_ib.Curve(tmp_path)
    assert curve.best() == curve.best(max_rate=2.0) == BETAS[1]
