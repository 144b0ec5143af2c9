"""Whole episodes from given seeds, so that every policy meets the same ones."""

import math
from contextlib import ExitStack
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch, map_batch
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.environments import has_attribute, statistics_held
from sb3_obi.sources.live.monitored import RECORD, is_monitored

MOST_EPISODES = 10**8


def first_seed(seed: int | None) -> int:
    """Episode k is played from this plus k."""
    return int(np.random.default_rng(None if seed is None else [seed, 3]).integers(2**30))


class _Idle(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: single_env.Env) -> None:
        super().__init__(env)
        self.blank = map_batch(lambda part: part[0], create_empty_array(env.observation_space))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.blank, 0.0, False, False, {}


class Round(ExitStack):
    """One episode, or one game of several lives, in each of the first ``n_episodes`` envs. Use it in a ``with``.

    A VecEnv takes seeds only for all its envs at once, so those that have finished wait for the rest. In this process
    they take no steps meanwhile.

    :param longest: The steps after which it is over anyway
    """

    def __init__(self, env: VecEnv, seed: int, n_episodes: int, longest: float = math.inf) -> None:
        super().__init__()
        self.env = env
        self.seed = seed
        self.longest = longest
        self.monitored = is_monitored(env)
        self.has_lives = not self.monitored and has_attribute(env, single_env.GAME_OVER)
        self.running: Array = np.arange(n_episodes)
        self.can_idle = type(env.unwrapped) is DummyVecEnv
        self.n_steps = 0

    def __enter__(self) -> Self:
        self.enter_context(statistics_held(self.env))
        ask(self.env, single_env.end_game)
        self.env.seed(self.seed)
        return self

    def generator(self) -> np.random.Generator:
        """For the actions."""
        return np.random.default_rng([self.seed, 4])

    def reset(self) -> Batch:
        observations = self.env.reset()
        for index in range(len(self.running), self.env.num_envs):
            self._wait(index)
        return observations

    @property
    def is_over(self) -> bool:
        return not len(self.running) or self.n_steps >= self.longest

    @property
    def acting(self) -> Array:
        """The envs that need an action."""
        return self.running if self.can_idle else np.arange(self.env.num_envs)

    def for_every_env(self, actions: Array) -> Array:
        if len(actions) == self.env.num_envs:
            return actions
        filled = np.repeat(actions[:1], self.env.num_envs, axis=0)
        filled[self.running] = actions
        return filled

    def _wait(self, index: int) -> None:
        core: Any = self.env.unwrapped
        if self.can_idle:
            self.callback(core.envs.__setitem__, index, core.envs[index])
            core.envs[index] = _Idle(core.envs[index])

    def follow(self, step: EnvStep) -> list[int]:
        """The envs whose episodes this step has finished."""
        self.n_steps += 1
        if True not in step.dones.tolist():
            return []
        finished = [index for index in self.running[step.dones[self.running]].tolist() if self._is_end(step, index)]
        self.running = np.setdiff1d(self.running, finished)
        for index in finished:
            self._wait(index)
        return finished

    def _is_end(self, step: EnvStep, index: int) -> bool:
        if self.has_lives:
            return bool(self.env.get_attr(single_env.GAME_OVER, index)[0])
        return RECORD in step.infos[index] or not self.monitored
