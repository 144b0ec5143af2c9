"""CartPoles whose observations do not determine what follows, to mislead a learned model."""

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


class HiddenLength(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        self.length = self.np_random.uniform(0.25, 1)
        self.polemass_length = self.masspole * self.length
        return result


class NoisySensors(CartPoleEnv):
    def step(self, action):
        observation, *rest = super().step(action)
        return (observation + self.np_random.normal(0, [0.02, 0.1, 0.01, 0.1])).astype(np.float32), *rest


class DelayedActions(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        self.waiting = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        action, self.waiting = self.waiting, action
        return super().step(action)


for kind in (HiddenLength, NoisySensors, DelayedActions):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=500)
