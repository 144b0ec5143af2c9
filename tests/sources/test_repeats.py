"""Envs that take no notice of their seed, whose copies would all play the same episodes."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_obi import evaluate, select_best

POLICY = np.array([0])


class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, source):
        self.source, self.n_episodes = source, 0
        self.rng = np.random.default_rng(0) if source == "own generator" else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n_episodes += 1
        return 0, {}

    def step(self, action):
        reward = np.sin(self.n_episodes) if self.source == "scenarios" else (self.rng or self.np_random).normal()
        return 0, float(reward), True, False, {}


@pytest.fixture
def shop_id(source):
    gym.register("Shop-v0", Shop, max_episode_steps=2, kwargs={"source": source})
    yield "Shop-v0"
    del gym.registry["Shop-v0"]


@pytest.mark.parametrize("source", ["own generator", "scenarios", "the seed"])
def test_no_episode_is_counted_twice(shop_id, source):
    alone = evaluate(POLICY, shop_id, n_episodes=200, gamma=1)
    raced = select_best({"a": POLICY, "b": POLICY + 1}, shop_id, n_episodes=100).estimates["a"]
    for estimate in (alone, raced):
        assert len(np.unique(estimate.returns.values)) == len(estimate.returns)
        assert ("One env played every episode" in (estimate.caveat or "")) == (source != "the seed")


def test_a_vector_of_envs_with_the_same_generator():
    env = make_vec_env(lambda: Shop("own generator"), 8)
    assert len(np.unique(evaluate(POLICY, env, n_episodes=200, gamma=1).returns.values)) == 200
