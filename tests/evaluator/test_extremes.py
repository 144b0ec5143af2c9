"""Huge rewards, useless features and inputs past a limit."""

import tracemalloc
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import DQN

from sb3_obi import Evaluator, PolicyEvaluationCallback, Polynomial, evaluate
from sb3_obi.estimators.scores.life_table import n_ages_kept
from tests.helpers import LAKE, Coin, Drift, assert_covers, drift_data, drift_evaluator, fed, lake_data, lake_evaluator


@pytest.mark.parametrize("size", [1e30, 1e100, 1e160, 1e300])
@pytest.mark.parametrize("finite", [True, False])
def test_huge_rewards_give_the_scaled_interval_or_none(finite, size):
    make, data = (lake_evaluator, lake_data(5000)) if finite else (drift_evaluator, drift_data(200, 0.5, 0))
    plain, huge = (fed(make(), replace(data, rewards=scale * data.rewards)).estimate() for scale in (1, size))
    if huge.bounded and huge.estimator != plain.estimator:
        # The counts' replicates are in single precision, so the scores have taken over.
        assert size > 1e30
        assert size * plain.value in huge
    elif huge.bounded:
        assert [huge.lower, huge.upper] == pytest.approx([size * plain.lower, size * plain.upper], rel=1e-4)
    else:
        assert size > 1e30
        assert "overflow" in huge.note


@pytest.mark.parametrize("reward", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("env_id", [LAKE, "CartPole-v1"])
def test_one_wild_reward_neither_stops_training_nor_hides(env_id, reward, recwarn):
    rewards = iter([None] * 700 + [reward] + [None] * 10**4)
    env = gym.wrappers.TransformReward(gym.make(env_id), lambda usual: next(rewards) or usual)
    callback = PolicyEvaluationCallback(log_freq=500, seed=0)
    model = DQN("MlpPolicy", env, learning_starts=10**6, seed=0).learn(2000, callback=callback)
    assert model.num_timesteps == 2000
    _, hit, *later = callback.history
    assert hit.width > 1e30
    if np.isfinite(reward):
        assert all(estimate.width > 1e30 for estimate in later)
    else:
        assert all("left out" in estimate.caveat for estimate in later)
        assert later[-1].bounded or "No reward has varied" in later[-1].note


def test_a_small_log_with_large_ids_needs_little_memory():
    rows = np.arange(2000)
    log = pd.DataFrame({"observation": 499 * rows, "action": 2 * rows, "reward": np.sin(rows)})
    tracemalloc.start()
    estimate = evaluate(lambda state: 0, log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "none of its actions" in estimate.note
    assert peak < 2**30


def test_targets_share_the_limit_on_their_scores():
    one, ten = (drift_evaluator({str(k): Coin() for k in range(n)}, gamma=1, horizon=200_000) for n in (1, 10))
    assert 10 * n_ages_kept(ten.targets["0"]) <= n_ages_kept(one.targets["0"])


USELESS = {
    "zero": lambda x: np.zeros((len(x), 2)),
    "constant": lambda x: np.full((len(x), 3), 7.0),
    "repeated": lambda x: np.hstack([x, x, 1e6 * x, np.ones_like(x), np.ones_like(x)]),
}


def test_constant_or_repeated_features_do_no_harm():
    runs = [(features, 100 * k + seed) for k, features in enumerate(USELESS.values()) for seed in range(70)]
    estimates = [fed(drift_evaluator(features=f), drift_data(100, 0.45, seed)).estimate() for f, seed in runs]
    assert max(estimate.width for estimate in estimates) < 20
    assert_covers(Drift.value(0.5, 0.99), estimates)


@pytest.mark.parametrize(
    ("n_states", "keywords", "advice"),
    [
        (16, {"n_bootstrap": 10_001}, "at most 10,000"),
        (16, {"features": lambda x: np.ones((len(x), 2049))}, "from 1 to 2048"),
        (16, {"gamma": 1, "horizon": 10**9}, "lower it"),
        (10**6, {"gamma": 1, "horizon": 1000}, "lower horizon"),
        (10**6, {"step_size": Polynomial()}, "lower n_bootstrap"),
        (10**4, {"trace_decay": 0.5}, "pass features="),
    ],
    ids=range(6),
)
def test_past_a_limit_the_refusal_comes_before_any_data(n_states, keywords, advice):
    with pytest.raises(ValueError, match=advice):
        Evaluator(gym.spaces.Discrete(n_states), gym.spaces.Discrete(2), Coin(), **keywords)
