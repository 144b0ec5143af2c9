"""Envs that take no notice of their seed, whose copies would all play the same episodes."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_obi import evaluate, evaluate_federated, select_best
from tests.helpers import assert_all_hold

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


def test_a_vector_of_unlike_envs_with_the_same_generator():
    env = DummyVecEnv([lambda k=k: TransformReward(Shop("own generator"), lambda reward: reward + k) for k in range(4)])
    estimate = evaluate(POLICY, env, n_episodes=200, gamma=1)
    assert len(np.unique(np.round(estimate.returns.values % 1, 5))) > 195
    assert_all_hold(1.5, [estimate])


@pytest.mark.parametrize("source", ["scenarios"])
def test_a_federated_client_would_repeat_itself(shop_id, source):
    with pytest.raises(ValueError, match="takes no notice of its seed"):
        evaluate_federated(POLICY, [shop_id], gamma=0.5)
