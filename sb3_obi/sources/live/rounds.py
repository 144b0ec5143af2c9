"""Play whole episodes from given seeds, so that every policy meets the same ones."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np
from stable_baselines3.common.vec_env import VecCheckNan, VecEnv, VecMonitor, VecNormalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch
from sb3_obi.sources.live import environments, idling, single_env
from sb3_obi.sources.live.env_access import holds_for_all, map_envs
from sb3_obi.sources.live.monitored import counts_each_life, is_monitored
from sb3_obi.sources.live.raw import is_all_stock
from sb3_obi.sources.live.single_env import RECORD

MOST_EPISODES = 10**8
"""The most episodes that one job may play, which keeps every seed below 2³¹."""


def first_seed(seed: int | None) -> int:
    """Return the seed of the first episode, given the user's seed. Episode k is played from this plus k."""
    return int(np.random.default_rng(None if seed is None else [seed, 3]).integers(2**30))


def can_idle(env: VecEnv) -> bool:
    """Return whether finished envs can be made to idle: they can be reached, and no wrapper reads their infos."""
    return is_all_stock(env, (VecNormalize, VecMonitor, VecCheckNan)) and holds_for_all(env, id)


class Rounds(ExitStack):
    """A context in which an env plays seeded episodes, one *round* at a time.

    A VecEnv takes seeds only for all its envs at once, so those that have finished their episodes wait for the rest. If
    they can idle, they take no steps meanwhile. Otherwise their further steps are ignored.

    :param longest: The number of steps after which a round is cut short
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
            map_envs(self.env, idling.install)
            self.callback(map_envs, self.env, idling.remove)
        return self

    def over(self, seeds: range) -> Iterator["Round"]:
        """Return the rounds that play one episode for each seed."""
        n_envs = self.env.num_envs
        return (Round(self, seeds[first : first + n_envs]) for first in range(0, len(seeds), n_envs))


class Round:
    """One seeded episode, or one game of several lives, in each of the first ``len(seeds)`` envs.

    ``running`` holds the indices of the envs that have not finished yet.
    """

    def __init__(self, rounds: Rounds, seeds: range) -> None:
        self.rounds = rounds
        self.env = rounds.env
        self.seeds = seeds
        self.running: Array = np.arange(len(seeds))
        self.n_steps = 0

    def generator(self) -> np.random.Generator:
        """Return the generator for this round's actions, which is the same for every policy."""
        return np.random.default_rng([self.seeds.start, 4])

    def reset(self) -> Batch:
        """Start the episodes, and return their first observations."""
        map_envs(
            self.env,
            partial(idling.allow_seeds_below, self.seeds.stop) if self.rounds.can_idle else single_env.end_game,
        )
        environments.seed(self.env, self.seeds.start)
        return self.env.reset()

    @property
    def is_over(self) -> bool:
        return not len(self.running) or self.n_steps >= self.rounds.longest

    @property
    def acting(self) -> Array:
        """The indices of the envs that need an action."""
        return self.running if self.rounds.can_idle else np.arange(self.env.num_envs)

    def follow(self, step: EnvStep) -> list[int]:
        """Count a step, and return the indices of the envs whose episodes it finished."""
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
