"""Small seeded versions of the coverage benchmarks."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from benchmarks.estimators import other_envs, random_coverage
from benchmarks.estimators.finite_coverage import CASES
from benchmarks.tasks.random_tasks import Task
from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, Evaluator, Policy, Polynomial, Transitions, exact_value, optimal_q_table
from sb3_obi.envs.tables import TransitionTable
from tests.helpers import (
    LAKE,
    RUNS,
    SEPSIS,
    STATED,
    Coin,
    Drift,
    assert_all_hold,
    assert_covers,
    assert_mostly,
    drift_data,
    drift_evaluator,
    fed,
    lake_data,
    lake_evaluator,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_finite_cases(name):
    case = CASES[name]
    truth, estimates = case.run(RUNS)
    assert_covers(truth, estimates, widest=0.3 if "uniform" not in name and "little" not in name else 5)
    if not case.env_options:
        assert_covers(*case.run(RUNS, **STATED), widest=np.nan_to_num(1.15 * case.bound, nan=2))


@pytest.mark.slow
def test_random_tasks():
    results = pd.DataFrame(map(random_coverage.judge, range(5000, 5400)))
    bounded = results[results.bounded]
    assert results[results.plain_covers].bounded.mean() > 0.97
    assert_mostly(bounded.covers.tolist())
    assert bounded.ratio.median() < 1.1
    assert bounded.ratio.quantile(0.9) < 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_random_tasks_exact_value_is_the_mean_of_its_returns(seed):
    task = Task(seed, data="whole episodes", gamma="1", target="on-policy")
    task.n_episodes = 300_000 // task.length
    returns = task.sample()[1]
    assert returns.mean() == pytest.approx(task.value(), abs=4 * returns.std() / len(returns) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"interval": "quantile"},
        {"interval": "se"},
        {"weights": "step"},
        {"confidence_level": 0.8},
        {"step_size": Polynomial(), "method": "tdc"},
        {"features": lambda states: np.column_stack([np.ones(len(states)), states])},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_other_settings_keep_the_promise(settings):
    truth = exact_value(LAKE, optimal_q_table(LAKE))
    estimates = [
        fed(lake_evaluator(seed=seed, **settings), lake_data(20_000, seed=seed)).estimate() for seed in range(RUNS)
    ]
    assert_covers(truth, estimates, widest=0.7, level=settings.get("confidence_level", 0.95))


@pytest.mark.slow
def test_chosen_states_and_other_starts():
    q, states = optimal_q_table(LAKE), [4, 9, 14]
    values = TransitionTable.of(gym.make(LAKE)).values(np.eye(4)[q.argmax(axis=1)], 0.99)
    start = np.bincount(states, [0.2, 0.3, 0.5], 16)
    evaluators = [fed(lake_evaluator(seed=seed, **STATED), lake_data(10_000, seed=seed)) for seed in range(RUNS)]
    by_state = zip(*(evaluator.state_values(states) for evaluator in evaluators), strict=True)
    for state, estimates in zip(states, by_state, strict=True):
        assert_covers(values[state], estimates, widest=0.3)
    assert_covers(start @ values, (evaluator.estimate(start_distribution=start) for evaluator in evaluators))


@pytest.mark.slow
def test_noisy_rewards_count_in_the_spread():
    truth, estimates = exact_value(LAKE, optimal_q_table(LAKE)), []
    for seed in range(RUNS):
        data = lake_data(10_000, seed=seed)
        noisy = replace(data, rewards=data.rewards + np.random.default_rng(seed).normal(size=len(data)))
        estimates.append(fed(lake_evaluator(seed=seed), noisy).estimate())
    assert_covers(truth, estimates)


def test_hidden_state_without_probabilities_is_unbounded():
    env, q = gym.make(SEPSIS, p_diabetes=0.2), optimal_q_table(SEPSIS)
    data = Simulator(env).sample(EpsilonGreedy(q, 0.25).source.probabilities, 50_000, 0)
    evaluator = Evaluator(env.observation_space, env.action_space, q, seed=0)
    estimate = fed(evaluator, replace(data, behavior_log_probs=None)).estimate()
    assert not estimate.bounded
    assert "behavior_log_probs" in estimate.note


@pytest.mark.slow
@pytest.mark.parametrize("features", [None, lambda x: np.ones((len(x), 1))], ids=["default", "useless"])
@pytest.mark.parametrize(("chance", "n_episodes", "widest"), [(0.5, 30, 20), (0.5, 1000, 3), (0.6, 1000, 5)])
def test_box_observations(chance, n_episodes, widest, features):
    evaluators = (drift_evaluator(Coin(chance), features=features, seed=seed) for seed in range(RUNS))
    estimates = [
        fed(evaluator, drift_data(n_episodes, 0.5, seed)).estimate() for seed, evaluator in enumerate(evaluators)
    ]
    assert_covers(Drift.value(chance, 0.99), estimates, widest)


def test_a_tail_that_is_most_of_the_value_widens_the_interval():
    data = drift_data(200, 0.7, 0, ending=0, limit=10)
    estimate = fed(drift_evaluator(Coin(0.7), gamma=0.999), data).estimate()
    assert estimate.bounded
    assert Drift.value(0.7, 0.999, ending=0) in estimate
    assert "gamma=1" in estimate.note


@pytest.mark.slow
def test_plain_return_on_box_observations():
    truth = sum(0.95**t * (1 + 0.5 * (1 - 0.8**t)) for t in range(20))
    evaluators = (drift_evaluator(Coin(0.6), gamma=1, horizon=20, seed=seed) for seed in range(RUNS))
    estimates = [fed(e, drift_data(500, 0.5, seed, limit=20)).estimate() for seed, e in enumerate(evaluators)]
    assert_covers(truth, estimates, widest=4)


class FirstMove(Policy):
    """Takes action 1 with the given chance at time 0, and tosses a fair coin after."""

    sample = None

    def __init__(self, chance):
        self.chance = chance

    def log_prob(self, observations, actions, context=None):
        return np.log(np.where(observations[:, 0] > 0, 0.5, np.where(actions == 1, self.chance, 1 - self.chance)))


@pytest.mark.slow
@pytest.mark.parametrize("trained", [False, True])
def test_an_early_action_with_a_hidden_late_effect(trained):
    def estimates():
        times = np.tile(np.arange(50), 100)
        for seed in range(RUNS):
            actions = np.random.default_rng(seed).integers(2, size=5000)
            rewards, flags = (times == 49) * np.repeat(actions[::50], 50), (times == 49, times < 0)
            data = Transitions(times[:, None], actions, rewards, times[:, None] + 1, *flags, np.full(5000, np.log(0.5)))
            yield fed(drift_evaluator(FirstMove(0.9), trained_on_data=trained, seed=seed), data).estimate()

    assert_covers(0.9 * 0.99**49, estimates(), widest=0.6)


def test_a_goal_reached_just_after_the_time_limit():
    def estimates():
        times = np.tile(np.arange(200), 30)
        for seed in range(5):
            actions, flags = np.random.default_rng(seed).integers(2, size=6000), (times < 0, times == 199)
            data = Transitions(times[:, None], actions, times * 0 - 1, times[:, None] + 1, *flags)
            yield fed(drift_evaluator(seed=seed), data, on_policy=True).estimate()

    for estimate in estimates():
        assert estimate.bounded
        assert -(1 - 0.99**210) / 0.01 in estimate
        assert -100 in estimate


def test_a_contextual_bandit_is_as_narrow_as_importance_sampling():
    def estimates():
        for seed in range(RUNS):
            rng = np.random.default_rng(seed)
            contexts, actions = rng.normal(size=(5000, 1)), (rng.random(5000) < 0.2) * 1
            rewards, ends, log_probs = actions + rng.normal(size=5000), actions >= 0, Coin(0.2).log_prob(None, actions)
            data = Transitions(contexts, actions, rewards, contexts, ends, ~ends, log_probs)
            yield fed(drift_evaluator(Coin(1), seed=seed), data).estimate()

    assert_covers(1, estimates(), widest=1.1 * 3.92 / np.sqrt(1000))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Taxi, rainy", "CliffWalking, slippery"])
def test_targets_that_loop_through_thinly_sampled_pairs(name):
    results = [other_envs.run(other_envs.ENVS[name], other_envs.SETTINGS["From uniform"], seed) for seed in range(RUNS)]
    assert_covers(*zip(*results, strict=True))


@pytest.mark.slow
def test_blackjack():
    results = [other_envs.blackjack(other_envs.SETTINGS["Greedy"], seed) for seed in range(20)]
    assert max(estimate.width for _, estimate in results) < 0.2
    assert_all_hold(results[0][0], (estimate for _, estimate in results))
