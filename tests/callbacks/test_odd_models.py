"""Envs and models that act in odd ways."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC

from sb3_obi import ModelPolicy, PolicyEvaluationCallback, evaluate
from tests.helpers import LAKE, recorded, small


class Meddling(gym.Env):
    """Pays its action, which it doubles in place. Its bounds are as wide as numbers go."""

    observation_space = gym.spaces.Box(-np.finfo(float).max, np.finfo(float).max, (2,), np.float64)
    action_space = gym.spaces.Box(-2, 3, (1,))

    def __init__(self):
        self.received = []

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        self.received.append(action.copy())
        action *= 2
        return np.zeros(2), action.item(), True, False, {}


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_env_may_change_its_action_in_place(algorithm):
    env, callback = Meddling(), PolicyEvaluationCallback(seed=0)
    model = algorithm("MlpPolicy", env, seed=0, **small(), **{"n_steps": 128} if algorithm is PPO else {})
    model.learn(128, callback=callback)
    np.testing.assert_allclose(recorded(callback)[0].actions, env.received, atol=1e-6)
    policy = ModelPolicy(model)
    own, other = (evaluate(policy, Meddling(), behavior, n_steps=500) for behavior in (None, policy))
    assert (other.value, other.diagnostics["mismatch"]) == pytest.approx((own.value, 0), abs=1e-4)


def test_models_whose_actions_cannot_be_scored_are_refused():
    class Softmax(DQN):
        def predict(self, *arguments, **keywords):
            raise NotImplementedError

    with pytest.raises(ValueError, match="overrides predict"):
        Softmax("MlpPolicy", LAKE).learn(10, callback=PolicyEvaluationCallback())
    env = Meddling()
    env.action_space = gym.spaces.Box(-3, 3, (1,), np.int64)
    with pytest.raises(ValueError, match="declare it as float32"):
        PPO("MlpPolicy", env).learn(10, callback=PolicyEvaluationCallback())
