import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from sb3_obi import EpsilonGreedy, evaluate_policies, optimal_q_table, plot_comparison, plot_history, rank, to_frame
from tests.helpers import LAKE, fed, lake_data, lake_evaluator

Q, NAME = optimal_q_table(LAKE), r"_cost $\notmath$"


@pytest.fixture
def history():
    evaluator, data = lake_evaluator({NAME: Q}), lake_data(6003)
    return [fed(evaluator, data[rows]).estimate() for rows in (slice(3), slice(3, 3003), slice(3003, None))]


def test_history_as_a_frame(history):
    frame = to_frame(history)
    assert frame.columns[:5].tolist() == ["target", "timestep", "value", "lower", "upper"]
    assert frame.upper.tolist() == [estimate.upper for estimate in history]
    assert frame.unseen_mass.iloc[-1] == history[-1].diagnostics["unseen_mass"]
    assert to_frame([]).empty


def test_the_band_plot_shows_the_bounds_and_leaves_a_gap_where_there_are_none(history, tmp_path):
    ax = plot_history(history, Figure().subplots())
    ax.figure.savefig(tmp_path / "band.png")
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert set(heights) == {end for estimate in history[1:] for end in (estimate.lower, estimate.upper)}
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [NAME]
    assert np.isnan(ax.lines[0].get_ydata()).tolist() == [True, False, False]


def test_the_forest_plot(tmp_path):
    policies = {NAME: Q, "noisy": EpsilonGreedy(Q, 0.05), "down": np.eye(4)[[1] * 16]}
    differences = rank(evaluate_policies(policies, lake_data(5000, epsilon=0))).differences
    ax = plot_comparison(differences, Figure().subplots())
    ax.figure.savefig(tmp_path / "forest.png")
    assert [label.get_text() for label in ax.get_yticklabels()] == [f"{a} - {b}" for a, b in differences]
    assert sum(line.get_marker() in "<>" for line in ax.lines) == 4


def test_a_missing_extra_names_the_install_command(history, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install \".\[plot\]\""):
        plot_history(history)
