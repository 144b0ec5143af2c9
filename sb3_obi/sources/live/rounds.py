"""Whole episodes from given seeds, so that every policy meets the same ones."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan, VecEnv, VecMonitor, VecNormalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch
from sb3_obi.sources.live import environments, gate, single_env
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.monitored import counts_each_life, is_monitored
from sb3_obi.sources.live.raw import has_stock_wrappers, is_stock
from sb3_obi.sources.live.single_env import RECORD

MOST_EPISODES = 10**8


def first_seed(seed: int | None) -> int:
    """Episode k is played from this plus k."""
    return int(np.random.default_rng(None if seed is None else [seed, 3]).integers(2**30))


def can_idle(env: VecEnv) -> bool:
    """Whether its envs can be reached, and nothing around them reads what an idle one does not give."""
    is_plain = has_stock_wrappers(env, (VecNormalize, VecMonitor, VecCheckNan))
    return is_plain and is_stock(env.unwrapped, (DummyVecEnv, SubprocVecEnv)) and len(ask(env, id)) == env.num_envs


class Rounds(ExitStack):
    """An env that is set up to play seeded episodes. Use it in a ``with``.

    A VecEnv takes seeds only for all its envs at once, so those that have finished wait for the rest. Where they can
    idle, they take no steps meanwhile.

    :param longest: The steps after which a round is over anyway
    """

    def __init__(self, env: VecEnv, longest: float = math.inf) -> None:
        super().__init__()
        self.env = env
        self.longest = longest
        self.monitored = is_monitored(env)
        self.has_lives = counts_each_life(env)
        self.can_idle = can_idle(env)

    def __enter__(self) -> Self:
        self.enter_context(environments.statistics_held(self.env))
        if self.can_idle:
            ask(self.env, gate.install)
            self.callback(ask, self.env, gate.remove)
        return self

    def over(self, seeds: range) -> Iterator["Round"]:
        n_envs = self.env.num_envs
        return (Round(self, seeds[first : first + n_envs]) for first in range(0, len(seeds), n_envs))


class Round:
    """One episode, or one game of several lives, in each of the first envs. ``running`` holds those not yet done."""

    def __init__(self, rounds: Rounds, seeds: range) -> None:
        self.rounds = rounds
        self.env = rounds.env
        self.seeds = seeds
        self.running: Array = np.arange(len(seeds))
        self.n_steps = 0

    def generator(self) -> np.random.Generator:
        """For the actions."""
        return np.random.default_rng([self.seeds.start, 4])

    def reset(self) -> Batch:
        ask(self.env, partial(gate.admit, self.seeds.stop) if self.rounds.can_idle else single_env.end_game)
        environments.seed(self.env, self.seeds.start)
        return self.env.reset()

    @property
    def is_over(self) -> bool:
        return not len(self.running) or self.n_steps >= self.rounds.longest

    @property
    def acting(self) -> Array:
        """The envs that need an action."""
        return self.running if self.rounds.can_idle else np.arange(self.env.num_envs)

    def for_every_env(self, actions: Array) -> Array:
        if len(actions) == self.env.num_envs:
            return actions
        filled = np.repeat(actions[:1], self.env.num_envs, axis=0)
        filled[self.running] = actions
        return filled

    def follow(self, step: EnvStep) -> list[int]:
        """The envs whose episodes this step has finished."""
        self.n_steps += 1
        if True not in step.dones.tolist():
            return []
        finished = [index for index in self.running[step.dones[self.running]].tolist() if self._is_end(step, index)]
        self.running = np.array([index for index in self.running.tolist() if index not in finished], np.int64)
        return finished

    def _is_end(self, step: EnvStep, index: int) -> bool:
        if self.rounds.has_lives:
            return bool(self.env.get_attr(single_env.GAME_OVER, index)[0])
        return RECORD in step.infos[index] or not self.rounds.monitored
