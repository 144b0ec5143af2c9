"""Across training seeds."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from scipy import stats

from sb3_obi import Estimate, PolicyEvaluationCallback, aggregate, compare, plot_history, read_history, to_frame
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import Settings
from tests.helpers import RUNS, Drift, assert_covers, quick_ppo


def judged(values, seed=None):
    return Estimate.of_returns(Returns(values, seed), "run", Settings(1, 1), len(values))


def seeds(mean, rng, n_seeds=5):
    return [
        judged(skill + 0.5 * rng.normal(size=10), int(rng.integers(2**30))) for skill in rng.normal(mean, 1, n_seeds)
    ]


@pytest.mark.slow
def test_five_seeds_cover():
    rng = np.random.default_rng(0)
    results = [aggregate({"a": seeds(1, rng), "b": seeds(0, rng)}, seed=seed) for seed in range(RUNS)]
    assert_covers(1, [result.mean["a"] for result in results], 3)
    assert_covers(1, [result.iqm["a"] for result in results], 3.7)
    assert_covers(1, [compare(*result.mean.values()) for result in results], 4.2)
    assert_covers(stats.norm.cdf(0.5**0.5), [result.improvement["a", "b"] for result in results], 0.8)


def test_an_error_that_the_runs_share_is_counted():
    """The same ten episodes flatter every run alike, so the spread of their values does not show it."""
    rng, results = np.random.default_rng(0), []
    for seed in range(RUNS):
        shared = rng.normal(size=10)
        results.append(aggregate([judged(shared + 0.01 * rng.normal(), seed) for _ in range(3)]).mean["runs"])
    assert_covers(0, results, 4)


def test_each_runs_noise_is_counted_once():
    """Five noisy episodes of each seed. The spread of the seeds' means already holds that noise."""
    rng, ratios = np.random.default_rng(0), []
    for _ in range(30):
        returns = rng.normal(0, 10, (5, 1)) + rng.normal(0, 100, (5, 5))
        plain = 2 * stats.t.ppf(0.975, 4) * stats.sem(returns.mean(axis=1))
        ratios.append(aggregate(list(map(judged, returns))).mean["runs"].width / plain)
    assert 0.95 < np.median(ratios) < 1.1


def test_a_seed_that_never_scores_counts_as_zero():
    result = aggregate([judged(np.arange(5.0) + skill) for skill in range(4)] + [judged(np.zeros(5))])
    assert result.mean["runs"].value == pytest.approx(2.8)
    assert all(estimate.bounded for estimate in result)


def test_so_it_does_in_a_folder(tmp_path):
    for seed, size in enumerate((0, 1, 2)):
        env = TransformReward(Drift(), lambda reward, size=size: size * reward)
        quick_ppo(env, seed=seed, tensorboard_log=tmp_path).learn(256, callback=PolicyEvaluationCallback(seed=0))
    folders = sorted(tmp_path.iterdir())
    assert read_history(folders[0])[0].value == 0
    assert aggregate(folders).mean["runs"].bounded


def test_tasks_are_scaled_and_count_equally():
    def runs(*values):
        return [judged(value + np.array([-1e-6, 1e-6])) for value in values]

    given = {"a": {"x": runs(1, 2, 3, 10), "y": runs(50, 70)}, "b": {"y": runs(0, 60), "x": runs(0, 0.5)}}
    result = aggregate(given, ranges={"x": (0, 10), "y": (0, 100)})
    assert result.mean["a"].value == pytest.approx((0.4 + 0.6) / 2)
    assert result.iqm["a"].value == pytest.approx(stats.trim_mean([0.1, 0.2, 0.3, 1, 0.5, 0.7], 0.25))
    assert (result.improvement["a", "b"].value, result.improvement["b", "a"].value) == pytest.approx((0.875, 0.125))
    assert result.improvement["a", "b"].upper == 1
    assert len(list(result)) == len(to_frame(list(result))) == result._repr_html_().count("<tr>") - 1 == 5


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, callbacks = tmp_path_factory.mktemp("runs"), [PolicyEvaluationCallback(log_freq=256) for _ in range(2)]
    for seed, callback in enumerate(callbacks):
        quick_ppo("CartPole-v1", seed=seed, tensorboard_log=folder).learn(512, callback=callback)
    return sorted(folder.iterdir()), callbacks


@pytest.mark.parametrize("series", ["value/current", "return/current", "return/recent"])
def test_folders_and_histories_agree(trained, series):
    folders, callbacks = trained
    histories = [callback.history + callback.return_history for callback in callbacks]
    read, held = (aggregate(runs, series).mean["runs"] for runs in (folders, histories))
    assert read.value == pytest.approx(held.value)
    assert read.width == pytest.approx(held.width, rel=0.25)


def test_a_folder_gives_back_its_bands(trained):
    folders, callbacks = trained
    read = [e for e in read_history(folders[0]) if e.quantity == "value"]
    np.testing.assert_allclose(
        *([(e.timestep, e.lower, e.upper) for e in h] for h in (read, callbacks[0].history)), 1e-6
    )


def test_runs_are_kept_apart_in_tables_and_plots(trained):
    folders, (first, second) = trained
    assert to_frame(first.history + second.history)["run"].tolist() == [0, 0, 1, 1]
    assert to_frame({"a": [first.history, second.history]})["run"].tolist() == ["a/0", "a/0", "a/1", "a/1"]
    assert set(to_frame(folders)["run"]) == set(map(str, folders))
    for runs, n_colors in ((first.history + second.history, 2), ({"PPO": [first.history, second.history]}, 1)):
        lines = plot_history(runs).get_lines()
        assert [line.get_xdata().tolist() for line in lines] == [[256, 512]] * 2
        assert len({line.get_color() for line in lines}) == n_colors


def test_an_unbounded_run_leaves_no_interval():
    result = aggregate([judged(np.arange(5.0)), judged(np.ones(1))])
    assert not any(estimate.bounded for estimate in result)


def test_bad_arguments(trained, tmp_path):
    run, history = judged(np.arange(5.0)), trained[1][0].history
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "evaluations.npz").write_text("no arrays")
    for runs, message in (
        ([run], "at least two seeds"),
        (history, "at least two seeds"),
        (history[-2:], "at least two seeds"),
        ([history + history], "at least two seeds"),
        ([run, replace(run, gamma=0.9)], "the same thing"),
        ({"a": {"x": [run, run]}, "b": {"y": [run, run]}}, "the same tasks"),
        ([tmp_path, tmp_path], "holds no evaluations"),
        ([tmp_path / "damaged"] * 2, "damaged"),
        ([1.0, 2.0], "expected estimates"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            aggregate(runs)


def test_an_estimate_is_short_in_a_prompt_and_text_in_a_notebook():
    estimate = replace(judged(np.arange(5.0)), target="<b>$x$</b>")
    assert repr(estimate) == "<Estimate '<b>$x$</b>' at 5: value 2.00, 95% interval [0.02, 3.98]>"
    assert "&lt;b&gt;$x$" in estimate._repr_html_()
