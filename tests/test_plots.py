"""Each plot draws the values of its table."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import make_blobs, make_linear_channel
from matplotlib.colors import to_rgba
from numpy.testing import assert_allclose, assert_array_equal

import mine_ib
from mine_ib import plots

ESTIMATES = pd.DataFrame(
    {
        "nats": [0.5, 0.2, 0.01],
        "low": [0.4, 0.1, 0.0],
        "high": [np.inf, 0.3, 0.05],
        "q_value": [0.001, 0.04, 0.06],
    }
)


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    plt.close("all")


def get_horizontal_bars(collection):
    """Return (left, right, y) for each segment of `hlines`."""
    return [(left, right, y) for (left, y), (right, _) in collection.get_segments()]


def test_information_plane_labels_each_beta_and_breaks_the_line_at_a_jump():
    rates = np.array([3.0, 2.8, 2.5, 2.3, 0.0])
    relevance = [2, 1.8, 1.6, 1.4, 0]
    frame = pd.DataFrame({"beta": [0.1, 0.2, 0.3, 0.5, 1], "relevance": relevance})
    frame = frame.assign(rate_lower=rates / 2, rate_upper=rates, label_entropy=2)
    ax = plots.information_plane(frame)
    assert_array_equal(ax.lines[0].get_xdata(), [*rates[:4], np.nan, 0])
    assert [text.get_text() for text in ax.texts] == ["β=0.1", "β=0.2", "β=0.3", "β=0.5", "β=1"]
    assert_allclose(get_horizontal_bars(ax.collections[0]), np.c_[rates / 2, rates, relevance])
    assert_allclose(ax.lines[1].get_xydata(), [[0, 0], [2, 2], [3, 2]])


def test_training_path_falls_back_to_the_lower_bound_and_the_task_loss():
    frame = pd.DataFrame({"epoch": [1, 2], "rate_lower": [1.0, 2.0], "task_loss": [0.9, 0.4]})
    ax = plots.training_path(frame.assign(rate_upper=None, relevance=None))
    assert_allclose(ax.collections[-1].get_offsets(), [[1.0, 0.9], [2.0, 0.4]])
    assert_array_equal(ax.collections[-1].get_array(), [1, 2])
    assert (ax.lines[0].get_marker(), ax.get_ylabel()) == (">", "task loss")


def test_error_against_beta_averages_the_seeds():
    frame = pd.DataFrame({"beta": [0.1, 0.1, 1.0], "accuracy": [0.9, 0.8, 0.5], "task_loss": 1.0})
    mean, points = plots.error_against_beta(frame).lines
    assert_allclose(mean.get_xydata(), [[0.1, 15], [1.0, 50]])
    assert_allclose(points.get_ydata(), [10, 20, 50])


def test_code_draws_ellipses_of_two_standard_deviations():
    x, y = make_blobs(100)
    ellipses = plots.code(mine_ib.GaussianEncoder(None, 2, stddev=0.5), x, y).collections[-2]
    assert_allclose(ellipses.get_widths(), 2)
    *_, ellipses, means = plots.code(make_linear_channel(6, 0.5), x, y).collections
    assert_allclose(ellipses.get_heights(), 4)
    eigenvalues = np.linalg.eigvalsh(np.cov(x / 0.5, rowvar=False, bias=True))
    assert_allclose(means.get_offsets().var(axis=0), eigenvalues[[-1, -2]], rtol=1e-3)


def test_one_dimensional_code_is_plotted_against_its_standard_deviation():
    ax = plots.code(make_linear_channel(1, 0.5), np.array([[1.0], [2.0], [3.0]]), most=2)
    assert_allclose(ax.collections[-1].get_offsets(), [[1, 0.5], [3, 0.5]], rtol=1e-5)
    assert ax.get_ylabel() == "σ"


def test_layer_plane_draws_the_midpoints_of_the_bounds():
    frame = pd.DataFrame({"layer": "dense", "rate_lower": [1.0, 2.0], "rate_upper": [2.0, 4.0]})
    frame = frame.assign(relevance_lower=[0.2, 0.4], relevance_upper=[0.4, 0.8], saturated=True)
    ax = plots.layer_plane(frame)
    assert_allclose(ax.lines[0].get_xydata(), [[1.5, 0.3], [3.0, 0.6]])
    marker, _, (rate_bar, _) = ax.containers[0]
    assert marker.get_marker() == ">"
    assert_allclose(get_horizontal_bars(rate_bar), [(2.0, 4.0, 0.6)])


def test_trade_off_spans_from_the_gap_to_its_bound():
    frame = pd.DataFrame({"hide_weight": [0, 2], "gap": [0.3, 0.1], "gap_upper": [0.4, 0.15]})
    ax = plots.trade_off(frame.assign(accuracy=[0.9, 0.8]))
    assert_allclose(ax.lines[0].get_xydata(), [[0.4, 0.9], [0.15, 0.8]])
    assert_allclose(get_horizontal_bars(ax.collections[0]), [(0.3, 0.4, 0.9), (0.1, 0.15, 0.8)])


def test_ranking_clips_infinite_intervals_and_greys_insignificant_columns():
    ax = plots.ranking(ESTIMATES.set_axis(["a", "b", "c"]))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["c", "b", "a"]
    assert [bar.get_width() for bar in ax.patches] == [0.01, 0.2, 0.5]
    assert [bar.get_facecolor() for bar in ax.patches] == [*map(to_rgba, ["0.75", "C0", "C0"])]
    expected = [(0, 0.05, 0), (0.1, 0.3, 1), (0.4, 0.65, 2)]
    assert_allclose(get_horizontal_bars(ax.collections[0]), expected)


def test_matrix_omits_the_diagonal():
    image = plots.matrix(pd.DataFrame([[9.0, 0.2], [0.3, 9.0]])).images[0].get_array()
    assert_array_equal(image.filled(np.nan), [[np.nan, 0.2], [0.3, np.nan]])


def test_lags_fills_only_the_significant_points():
    all_points, significant = plots.lags(ESTIMATES.set_axis([-1, 0, 1])).lines
    assert_allclose(all_points.get_xydata(), [[-1, 0.5], [0, 0.2], [1, 0.01]])
    assert_allclose(significant.get_xydata(), [[-1, 0.5], [0, 0.2]])
