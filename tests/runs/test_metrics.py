"""Other measures than the mean reward."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.wrappers import TimeLimit
from scipy import stats

from sb3_obi import Estimate, Evaluator, PolicyEvaluationCallback, TabularPolicy, compare, evaluate, merge
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import Settings
from tests.helpers import RUNS, Coin, Drift, Errand, assert_all_hold, assert_covers, assert_same, drift_data, quick_ppo


def effort(observation, action, reward, next_observation, info):
    return next_observation % 5 - observation % 5 + info.get("cost", 0)


@pytest.mark.parametrize(("metric", "truth"), [("success", 0.7), ("cost", 5.6), (effort, 8.4)])
@pytest.mark.parametrize("source", [{"n_episodes": 300}, {"n_steps": 2000}, {"n_steps": 4000, "behavior": Coin()}])
def test_on_and_off_policy(metric, truth, source):
    estimate = evaluate(Coin(0.7), Errand(), metric=metric, **source)
    assert_all_hold(truth, [estimate])
    assert estimate.width < 0.25 * truth
    assert (estimate.gamma, estimate.quantity) == (1, getattr(metric, "__name__", metric))


def test_length_counts_the_time_limit():
    estimate = evaluate(Coin(), TimeLimit(Drift(), 10), metric="length", n_steps=3000)
    assert_all_hold((1 - 0.95**10) / 0.05, [estimate])


@pytest.mark.parametrize(("metric", "truth"), [("success", 0.5), ("cost", 4), (effort, 6)])
def test_in_training(metric, truth):
    callback = PolicyEvaluationCallback(metric=metric, seed=0)
    quick_ppo(Errand(), n_steps=1024, learning_rate=0).learn(1024, callback=callback)
    assert_all_hold(truth, callback.history + callback.return_history)


@pytest.mark.parametrize("chance", [0, 1])
def test_a_rate_stays_within_its_range_even_if_it_never_varied(chance):
    estimate = evaluate(Coin(chance), Errand(), n_episodes=30, metric="success")
    exact = stats.binomtest(30 * chance, 30).proportion_ci()
    assert (estimate.lower, estimate.upper) == pytest.approx((exact.low, exact.high))


@pytest.mark.parametrize("metric", ["success", "cots"])
def test_a_missing_key_is_named(metric):
    with pytest.raises(ValueError, match=r"needs info\['(is_success|cots)'\]"):
        evaluate(Coin(), Drift(), n_episodes=3, metric=metric)


@pytest.mark.parametrize(("metric", "column", "truth"), [("success", "Success", 0.8), ("bill", "bill", 8)])
def test_a_tables_column(metric, column, truth, tmp_path):
    actions, rng = np.random.default_rng(0).integers(2, size=4000), np.random.default_rng(1)
    last = np.arange(4000) % 2 == 1
    values = np.where(last, rng.random(4000) < 0.2 + 0.6 * actions, np.nan) if metric == "success" else 4.0 * actions
    frame = pd.DataFrame({"episode": np.arange(4000) // 2, "observation": last * 1, "action": actions, "reward": 0})
    frame.assign(terminated=last, truncated=False, **{column: values}).to_csv(tmp_path / "log.csv", index=False)
    target = TabularPolicy([[0, 1], [0, 1]])
    for log in (tmp_path / "log.csv", [tmp_path / "log.csv"]):
        assert_all_hold(truth, [evaluate(target, log, metric=metric, horizon=2)])


def test_a_function_is_passed_again_to_go_on(tmp_path):
    def pushes(observation, action, reward, next_observation, info):
        return action

    evaluator = Evaluator(Drift().observation_space, Drift.action_space, Coin(), metric=pushes, horizon=300)
    evaluator.update(data := drift_data(50, 0.5, 0))
    evaluator.save(tmp_path / "saved")
    assert_same((loaded := Evaluator.load(tmp_path / "saved", Coin())).estimate(), evaluator.estimate())
    with pytest.raises(ValueError, match="pass it to load as metric="):
        loaded.update(data)
    (loaded := Evaluator.load(tmp_path / "saved", Coin(), metric=pushes)).update(data)
    assert loaded.n_transitions == 2 * len(data)
    other = Evaluator(Drift().observation_space, Drift.action_space, Coin(), gamma=1, horizon=300)
    with pytest.raises(ValueError, match="metric"):
        merge([evaluator, other])


def test_different_measures_are_not_compared():
    cost, length = (evaluate(Coin(), Errand(), n_episodes=20, metric=metric) for metric in ("cost", "length"))
    for other in (length, cost.quantile(0.5)):
        with pytest.raises(ValueError, match="the same thing"):
            compare(cost, other)


def sampled(distribution, n, seed):
    returns = Returns(distribution.rvs(n, random_state=seed))
    return Estimate.of_returns(returns, "drawn", Settings(1, 1, seed=seed), n)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.gumbel_l(), stats.poisson(3)])
def test_quantiles_cover(distribution):
    assert_covers(distribution.ppf(0.2), [sampled(distribution, 50, seed).quantile(0.2) for seed in range(RUNS)], 2.5)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.gumbel_l(), stats.uniform()])
@pytest.mark.parametrize("n", [110, 300])
def test_cvar_covers(distribution, n):
    truth = distribution.expect(lambda x: x, ub=distribution.ppf(0.1), conditional=True)
    estimates = [sampled(distribution, n, seed).cvar(0.1) for seed in range(RUNS)]
    assert_covers(truth, estimates, 25 * distribution.std() / n**0.5)


def test_a_difference_of_quantiles_covers():
    pairs = ((sampled(stats.norm(mean), 60, 2 * seed + mean).quantile(0.5) for mean in (1, 0)) for seed in range(RUNS))
    assert_covers(1, [compare(*pair) for pair in pairs], 2)


def test_a_quantile_at_another_level_is_worked_out_again():
    median = sampled(stats.norm(), 100, 0).quantile(0.5)
    assert median.restated(0.5).width < median.width < median.restated(0.999).width


def test_too_far_into_the_tail_says_how_many_episodes_it_needs():
    mean = sampled(stats.norm(), 30, 0)
    for estimate, n_needed in ((mean.quantile(0.05), 72), (mean.cvar(0.05), 220)):
        assert not estimate.bounded
        assert f"{n_needed} episodes" in estimate.note


@pytest.mark.parametrize("source", [{"n_episodes": 400}, {"n_steps": 40_000}])
def test_the_quantiles_of_a_policy_in_an_env(source):
    estimate = evaluate(Coin(), "CartPole-v1", metric="length", **source)
    env = gym.make("CartPole-v1")
    assert estimate.quantile(0.5).lower <= 20
    assert estimate.quantile(0.5).upper >= 18
    assert estimate.cvar(0.1).upper < estimate.quantile(0.5).lower < estimate.lower < env.spec.max_episode_steps


def test_the_quantiles_of_a_logs_behaviour():
    spaces = {"observation_space": Drift().observation_space, "action_space": Drift.action_space}
    estimate = evaluate("behavior", drift_data(500, 0.5, 0), metric="length", horizon=20, **spaces)
    assert stats.geom(0.05).ppf(0.3) in estimate.quantile(0.3)
    assert estimate.quantile(0.3).width <= 4
    assert estimate.returns.values.max() == 20


@pytest.mark.parametrize("options", [{"behavior": Coin(0.6), "gamma": 1}, {"gamma": 0.99}])
def test_no_quantile_without_whole_episodes_of_its_own(options):
    with pytest.raises(ValueError, match="whole, independent episodes"):
        evaluate(Coin(), TimeLimit(Drift(), 10), n_steps=1000, **options).quantile(0.5)
