"""What the counts would take on trust is paid for in width, unless the user states it or the env's table shows it."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.tasks.broken_assumptions import changing_behavior, hidden_effect, one_start
from sb3_obi import Evaluator, TabularPolicy, Transitions, compare, evaluate, evaluate_policies
from sb3_obi.estimators.counts import table
from sb3_obi.sources.live.known_tables import table_checksum
from tests.helpers import LAKE, RUNS, SEPSIS, Coin, assert_all_hold, assert_covers, drift_data, drift_evaluator, fed

ALWAYS, NEVER = np.ones(3, int), np.zeros(3, int)


def ramped_up(seed, n_rows=4000):
    """Two identical arms. Halfway, the second goes from a tenth of the traffic to nine tenths, and clicks double."""
    rng, late = np.random.default_rng(seed), np.arange(n_rows) >= n_rows / 2
    share = np.where(late, 0.9, 0.1)
    actions = (rng.random(n_rows) < share).astype(int)
    return pd.DataFrame(
        {
            "observation": rng.integers(3, size=n_rows),
            "action": actions,
            "action_prob": np.where(actions, share, 1 - share),
            "reward": (rng.random(n_rows) < np.where(late, 0.4, 0.2)).astype(int),
        }
    )


@pytest.mark.slow
def test_traffic_that_is_ramped_up_while_the_outcomes_drift():
    found = [evaluate_policies({"new": ALWAYS, "old": NEVER}, ramped_up(seed), seed=seed) for seed in range(RUNS)]
    assert_covers(0.3, (each["new"] for each in found), widest=0.1)
    assert_covers(0, (compare(each["new"], each["old"]) for each in found), widest=0.15)


def notified(seed, fatigue, n_episodes=300, with_chances=True):
    """A notification raises the chance of a click now, and lowers it for the rest of the ten steps."""
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(3, size=(n_episodes, 11)), rng.integers(2, size=(n_episodes, 10))
    clicks = rng.random(actions.shape) < 0.2 + 0.3 * actions - fatigue * (actions.cumsum(axis=1) - actions)
    last = np.tile(np.arange(10) == 9, n_episodes)
    log_probs = np.full(actions.size, np.log(0.5)) if with_chances else None
    here, there = states[:, :-1].ravel(), states[:, 1:].ravel()
    return Transitions(here, actions.ravel(), 1.0 * clicks.ravel(), there, np.zeros_like(last), last, log_probs)


def of_always_notifying(data, seed, **settings):
    spaces = gym.spaces.Discrete(3), gym.spaces.Discrete(2)
    return fed(Evaluator(*spaces, ALWAYS, gamma=1, horizon=10, seed=seed, **settings), data).estimate()


@pytest.mark.slow
@pytest.mark.parametrize(("fatigue", "with_chances"), [(0, True), (0.005, True), (0.02, True), (0.01, False)])
def test_a_mild_hidden_effect_of_earlier_actions(fatigue, with_chances):
    estimates = (of_always_notifying(notified(seed, fatigue, 300, with_chances), seed) for seed in range(RUNS))
    assert_covers(5 - 45 * fatigue, estimates, widest=2.2)


def test_stated_assumptions_give_the_narrower_interval():
    paid, stated = (of_always_notifying(notified(0, 0), 0, markov=flag, stationary=flag) for flag in (False, True))
    assert stated.width < 0.6 * paid.width
    assert_all_hold(5, [paid, stated])


def of_fixed_length(seed, n_rows, n_states):
    """Twenty steps that are each worth a half, and nothing in the observations to tell the last."""
    rng, rows = np.random.default_rng(seed), np.arange(n_rows)
    log = pd.DataFrame({"episode": rows // 20, "step": rows % 20, "observation": rng.integers(n_states, size=n_rows)})
    log = log.assign(action=rng.integers(2, size=n_rows), reward=rng.random(n_rows), action_prob=0.5)
    target = TabularPolicy(np.tile([0.8, 0.2], (n_states, 1)))
    return evaluate(target, log, ends="real", gamma=1, horizon=20, seed=seed)


@pytest.mark.slow
def test_an_age_that_the_observations_do_not_show():
    assert_covers(10, (of_fixed_length(seed, 600, 3) for seed in range(RUNS)), widest=10)


def test_a_full_table_of_counts_gives_way_to_whole_episodes(monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 2**21)
    estimate = of_fixed_length(0, 100_000, 100)
    assert estimate.estimator == "scores"
    assert_all_hold(10, [estimate])


def test_episodes_without_probabilities_still_count():
    """They are the ones that pay, so leaving them out would halve the value."""
    known, unknown = drift_data(2000, 0.5, 0), drift_data(2000, 0.5, 1)
    unknown = Transitions(**vars(unknown) | {"rewards": unknown.rewards + 1, "behavior_log_probs": None})
    estimate = fed(drift_evaluator(Coin(0.5), gamma=0.9), known, unknown).estimate()
    assert estimate.bounded
    assert 1.5 / (1 - 0.9 * 0.95) in estimate
    assert "lack the chances of their actions" in estimate.note


@pytest.mark.slow
@pytest.mark.parametrize(("sweep", "size"), [(changing_behavior, 3), (hidden_effect, 0.1), (one_start, 0.01)])
def test_random_tasks_with_an_assumption_a_little_wrong(sweep, size):
    pairs = [pair for seed in range(RUNS + 20) for pair in sweep(seed, size) if pair[1].bounded]
    truths, estimates = zip(*pairs, strict=True)
    assert_covers(np.array(truths), estimates)


class Tiring(FrozenLakeEnv):
    def step(self, action):
        return super().step(action)


@pytest.mark.parametrize(
    ("make", "is_known"),
    [
        (lambda: gym.make(LAKE), True),
        (lambda: gym.make(SEPSIS), True),
        (lambda: gym.make(SEPSIS, p_diabetes=0.2, observe_diabetes=True), True),
        (lambda: gym.make(SEPSIS, p_diabetes=0.2), False),
        (lambda: gym.wrappers.TransformReward(gym.make(LAKE), abs), False),
        (Tiring, False),
        (lambda: gym.make("CartPole-v1"), False),
    ],
)
def test_a_table_is_believed_only_where_it_describes_all_that_the_agent_sees(make, is_known):
    assert (table_checksum(make_vec_env(make, 2)) is not None) == is_known


def test_a_change_to_the_table_shows():
    env = make_vec_env(LAKE)
    before = table_checksum(env)
    env.envs[0].unwrapped.P[0][0] = [(1.0, 15, 1.0, True)]
    assert table_checksum(env) != before
