"""Make the env of a one-call job, and play seeded episodes in it, here or on workers."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.display import sentences
from sb3_obi.core.metrics import Metric, measured
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Policy
from sb3_obi.policies.conversion import PolicyLike, Targets
from sb3_obi.policies.sb3.zoo import ZooRun
from sb3_obi.runs.workers import Workers
from sb3_obi.sources.live import environments
from sb3_obi.sources.live.copies import copying, repeats
from sb3_obi.sources.live.copies.copying import EnvMaker
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.known_tables import table_checksum
from sb3_obi.sources.live.raw import observation_space
from sb3_obi.sources.live.rollout import longest_episode, needs_masks, play_round
from sb3_obi.sources.live.rounds import Rounds, first_seed

PlaySeeds = Callable[[VecEnv, range], Iterator[Any]]
"""A function that plays an episode from each seed in an env, and yields results as it goes."""

_MOST_ENVS = 32
"""So many envs share out the cost of a forward pass. More would mostly add memory and time to start."""
_MOST_EPISODE_TASKS = 64
"""Seeded episodes are split into at most so many tasks, because each task has to make its own env."""
_REPEATS = (
    "The env takes no notice of its seed, so copies of it would repeat one another. One env played every episode."
)


class EnvRunner(ExitStack):
    """Holds the env that a user gave, and runs policies in it or in copies of it.

    Use it in a ``with``, which closes any env that it made, and call ``open`` first.
    """

    env: VecEnv
    behaviors: list[Policy]
    """The policies that act in place of the targets, if any."""
    known_settings: dict[str, Any]
    """The keywords of ``Settings`` that the env itself decides."""
    zoo_run: ZooRun | None = None
    repeats = False
    """Whether copies of the env were found to play the same episodes whatever their seeds."""

    def __init__(self, env: AnyEnv, seed: int | None, workers: Workers) -> None:
        super().__init__()
        self.given = env
        self.workers = workers
        self.first_seed = first_seed(seed)
        self.make: Callable[[int], VecEnv] = partial(environments.vectorized, "env", env)

    def open(self, targets: Mapping[str, PolicyLike], behavior: Targets | None = None) -> dict[str, Policy]:
        """Make the env, and return the targets as policies.

        A saved model may borrow the statistics of an env's VecNormalize, so an env object is made first. An id is made
        last, as a model from the Zoo says which wrappers it needs.
        """
        statistics = None if isinstance(self.given, str) else unwrap_vec_normalize(self._make_env(1))
        policies = {name: conversion.as_policy("target", policy, statistics) for name, policy in targets.items()}
        acting = behavior.values() if isinstance(behavior, Mapping) else [behavior]
        self.behaviors = [conversion.as_policy("behavior", each, statistics) for each in acting if each is not None]
        if isinstance(self.given, str):
            self.zoo_run = conversion.zoo_run([*policies.values(), *self.behaviors])
            if self.zoo_run:
                self.make = partial(self.zoo_run.make_env, self.given)
            self._make_env(1)
        self.known_settings = {"time_limit": environments.time_limit(self.env) or NO_LIMIT}
        if table_checksum(self.env) is not None:
            self.known_settings |= {"markov": True, "stationary": True}
        repeats.seed_apart(self.env)
        return policies

    def _make_env(self, n_copies: int) -> VecEnv:
        """Close any env that was made before, and make a new one."""
        self.close()
        self.env = self.make(n_copies)
        self.callback(environments.close_if_made, self.given, self.env)
        return self.env

    @property
    def spaces(self) -> tuple[Space, Space]:
        return observation_space(self.env), self.env.action_space

    def caveat(self, metric: Metric) -> str:
        """Say what is unusual about measuring this metric in the env. The text is empty if nothing is."""
        of_zoo = self.zoo_run.caveat(str(self.given)) if self.zoo_run else None
        return sentences(environments.reward_caveat(self.env, metric), of_zoo, _REPEATS * self.repeats)

    def vectorize(self, n_envs: float) -> VecEnv:
        """Return the env, remade as about ``n_envs`` copies if it was given by its id and copies do not repeat."""
        n_copies = int(min(n_envs, _MOST_ENVS))
        if isinstance(self.given, str) and n_copies > self.env.num_envs:
            self.repeats = self.repeats or repeats.copies_repeat(self.env, partial(self.make, 1))
            if not self.repeats:
                self._make_env(n_copies)
        return self.env

    @cached_property
    def make_remote(self) -> EnvMaker | None:
        """The function that makes a worker's env. It is None without workers, or if their envs would repeat."""
        if not self.workers.elsewhere:
            return None
        make_env = partial(self.make, 1) if self.zoo_run else copying.maker_of(self.given, self.env)
        self.repeats |= repeats.copies_repeat(self.env, partial(copying.made_apart, make_env, np.random.default_rng(0)))
        return None if self.repeats else make_env

    def run_episodes(self, play: PlaySeeds, episodes: range) -> Generator[Any, None, None]:
        """Yield what ``play`` yields for the seeds of these episodes, in their order, here or from the workers."""
        seeds = range(self.first_seed + episodes.start, self.first_seed + episodes.stop)
        if self.make_remote is None:
            yield from play(self.env, seeds)
            return
        size = math.ceil(len(seeds) / _MOST_EPISODE_TASKS)
        parts = (seeds[first : first + size] for first in range(0, len(seeds), size))
        with closing(self.workers.in_order(partial(_play_in_new_env, self.make_remote, play), zip(parts))) as results:
            yield from chain.from_iterable(results)


def _play_in_new_env(make_env: EnvMaker, play: PlaySeeds, seeds: range) -> list[Any]:
    with closing(copying.made_apart(make_env, np.random.default_rng([seeds.start, 5]))) as env:
        return list(play(env, seeds))


def returns_and_lengths(policy: Policy, settings: Settings, env: VecEnv, seeds: range) -> Iterator[Array]:
    """Play an episode from each seed, and yield an array of shape (2, episodes) for each round.

    The first row holds the undiscounted sum of the metric in each episode, and the second its number of steps.
    """
    masked = needs_masks(env, [policy])
    with Rounds(env, longest_episode(env, settings)) as rounds:
        for round_ in rounds.over(seeds):
            played = np.zeros((2, len(round_.seeds)))
            for batch in play_round(policy, round_, settings, scored=False, masked=masked):
                envs = np.asarray(batch.env_indices)
                np.add.at(played[0], envs, measured(settings.metric, batch))
                np.add.at(played[1], envs, 1)
            if len(round_.running) and settings.horizon is None:
                raise ValueError(f"an episode has not ended after {round_.n_steps:,} steps; pass horizon= or --horizon")
            if not np.isfinite(played).all():
                raise ValueError("an episode's return is NaN or infinite; check the env's rewards")
            yield played
