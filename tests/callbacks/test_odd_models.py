"""Envs and models that act in odd ways."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.dqn.policies import DQNPolicy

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


class Reusing(gym.Env):
    """Shows 0 and then 1, in one array."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, space, in_parts):
        self.array = np.zeros(1, space.dtype)
        self.observation_space = gym.spaces.Dict(part=space) if in_parts else space
        self.shown = {"part": self.array, "undeclared": 0} if in_parts else self.array

    def reset(self, *, seed=None, options=None):
        self.array[:] = 0
        return self.shown, {}

    def step(self, action):
        self.array[:] = 1
        return self.shown, 1.0, False, False, {}


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("space", [gym.spaces.Box(0, 1, (1,)), gym.spaces.MultiDiscrete([2])])
def test_an_env_that_reuses_its_observation_array_gets_a_warning(space, in_parts):
    env = gym.wrappers.TimeLimit(Reusing(space, in_parts), 3)
    model = DQN("MultiInputPolicy" if in_parts else "MlpPolicy", env, buffer_size=100)
    with pytest.warns(UserWarning, match="return a copy"):
        model.learn(64, callback=PolicyEvaluationCallback(estimator="scores"))


class Costly(gym.Env):
    """Each of five steps costs the square of its action."""

    observation_space = gym.spaces.Box(0, 5, (1,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.float32([self.age]), -float(np.sum(action**2)), self.age == 5, False, {}


class Annealing(BaseCallback):
    """Takes σ from 1 to 0.87, a little at each step or all after the first rollout."""

    def __init__(self, gradual):
        super().__init__()
        self.gradual = gradual

    def _on_step(self):
        if self.gradual:
            self.model.policy.log_std.data.fill_(np.log(1 - 0.13 * self.num_timesteps / 2048))
        return True

    def _on_rollout_end(self):
        if not self.gradual:
            self.model.policy.log_std.data.fill_(np.log(0.87))


@pytest.mark.slow
@pytest.mark.parametrize(("gradual", "bound"), [(False, 10), (True, 2)])
def test_another_callback_may_change_the_noise_before_steps_are_scored(gradual, bound):
    def run(seed):
        env, n = Costly(gym.spaces.Box(-bound, bound, (1,))), 2048 if gradual else 1024
        model = PPO("MlpPolicy", env, 0, n, n, 1, seed=seed, policy_kwargs={"net_arch": []})
        model.policy.action_net.weight.data.zero_()
        callback = PolicyEvaluationCallback(gamma=1, seed=0, estimator="scores")
        model.learn(2048, callback=[Annealing(gradual), callback])
        return callback.history[-1].value

    actions = np.random.default_rng(0).normal(0, 0.87, 10**6).clip(-bound, bound)
    # About four standard errors.
    assert np.mean([run(seed) for seed in range(10)]) == pytest.approx(-5 * np.mean(actions**2), abs=0.2)


@pytest.mark.slow
def test_a_dqn_policy_that_explores_in_its_own_way_is_found_out():
    class Flipping(DQNPolicy):
        def _predict(self, observation, deterministic=True):
            greedy = super()._predict(observation, deterministic)
            return greedy if deterministic else torch.where(torch.rand(len(greedy)) < 0.03, 1 - greedy, greedy)

    env, callback = Costly(gym.spaces.Discrete(2)), PolicyEvaluationCallback(gamma=1, seed=0, estimator="scores")
    model = DQN(Flipping, env, seed=1, gradient_steps=0, exploration_fraction=0.01, policy_kwargs={"net_arch": []})
    model.q_net.q_net[0].weight.data.zero_()
    model.q_net.q_net[0].bias.data[:] = torch.tensor([1.0, 0])
    with pytest.warns(UserWarning, match="has not acted as"):
        model.learn(6144, callback=callback)
    assert not any(estimate.bounded and -5 * 0.0535 not in estimate for estimate in callback.history)
