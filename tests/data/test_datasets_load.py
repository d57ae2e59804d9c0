import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from mine_ib import datasets

RNG = np.random.default_rng


def test_mixed_table_is_one_hot_encoded(tmp_path):
    frame = pd.DataFrame(
        {"age": np.arange(100) / 2, "town": ["a", "b"] * 50, "ill": ["no"] * 90 + ["yes"] * 10}
    )
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    data = datasets.load(tmp_path / "t.csv", target="ILL")
    assert (data.features, data.classes) == (["age", "town=a", "town=b"], ["no", "yes"])
    x, y = (np.concatenate(parts) for parts in zip(data.train, data.held_out, strict=True))
    assert sorted(x[y == 1, 0]) == list(np.arange(90, 100) / 2)
    assert datasets.load(tmp_path / "t.csv", target="age").classes is None


def test_count_target_is_a_regression_and_dropped_rows_are_reported(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"id": rng.permutation(900), "a": rng.random(900), "n": rng.geometric(0.01, 900)}
    )
    frame.loc[:9, "a"] = np.nan
    frame.loc[20:22, "n"] = np.nan
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = datasets.load(tmp_path / "t.csv", target="n")
    assert (data.classes, data.features) == (None, ["a", "a="])
    assert len(data.train[1]) + len(data.held_out[1]) == 897
    assert data.notes[1].startswith("3 rows")
    assert "'id'" in data.notes[-1]
    assert (
        datasets.load(tmp_path / "t.csv", target="n", drop_missing=True)
        .notes[2]
        .startswith("10 rows")
    )


def test_npz_keeps_its_validation_split_and_near_constant_columns(tmp_path):
    x = np.random.default_rng(0).standard_normal((90, 3)) * [1, 1, 1e-33]
    parts = {"train": slice(60), "valid": slice(60, 70), "test": slice(70, 90)}
    arrays = {
        f"{n}_{part}": a[rows]
        for part, rows in parts.items()
        for n, a in (("x", x), ("y", x[:, 0]))
    }
    np.savez(tmp_path / "d.npz", **arrays, notes=np.array([{}]))
    data = datasets.load(tmp_path / "d.npz")
    assert [len(y) for _, y in (data.train, data.validation, data.held_out)] == [60, 10, 20]


@pytest.mark.parametrize("kind", ["zeros", "categories"])
def test_table_with_tied_rows_gets_a_stratified_holdout(kind, tmp_path):
    rng = RNG(0)
    x = rng.random((2000, 4)) * (rng.random((2000, 1)) < 0.4)
    frame = pd.DataFrame(x).add_prefix("x")
    y = x[:, 0] > 0.5
    if kind == "categories":
        frame = pd.DataFrame(
            {n: rng.choice(list("abc")[:k], 2000) for n, k in zip("pqr", (2, 3, 3), strict=True)}
        )
        y = frame.q == "a"
    frame.assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    data = datasets.load(tmp_path / "t.csv", target="y")
    assert np.bincount(data.held_out[1]) == pytest.approx(np.bincount(y) / 5, abs=0.5)


def test_time_ordered_table_is_split_by_time_blocks_or_groups(tmp_path):
    series = lfilter([1], [1, -0.9], RNG(0).standard_normal(3000))
    frame = pd.DataFrame({"time": np.arange(3000), "day": np.arange(3000) // 24, "series": series})
    file = tmp_path / "t.csv"
    frame.assign(y=series > 0).to_csv(file, index=False)

    def count_segments(data):
        return 1 + np.sum(np.diff(data.held_out[0][:, 0]) > 1)

    result = datasets.load(file, target="y", numeric=["time"])
    assert count_segments(result) < 12
    assert "order of the rows" in result.notes[1]
    assert count_segments(datasets.load(file, target="y", groups=False, numeric=["time"])) > 400
    by_day = datasets.load(file, target="y", groups="day", numeric=["time"])
    assert by_day.features == ["time", "series"]
    assert len(set(zip(by_day.held_out_groups, by_day.held_out[0][:, 0] // 24, strict=True))) == 25
    assert set(np.unique(by_day.held_out_groups, return_counts=True)[1]) == {24}


@pytest.mark.slow
def test_tensorflow_datasets_is_not_imported_for_digits_or_a_mistyped_path(tmp_path):
    (tmp_path / "data").mkdir()
    script = f"""
import contextlib, os, sys
import mine_ib

os.chdir({str(tmp_path)!r})
mine_ib.datasets.load("digits")
for path in ["data/mnist", "./mnist", "../mnist", "~/m", "t.csv", "t.npz", os.getcwd() + "/m"]:
    with contextlib.suppress(FileNotFoundError):
        mine_ib.datasets.load(path)
        sys.exit(f"{{path}} was loaded")
assert "tensorflow_datasets" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
