"""Split the work of a feed into tasks, each of which returns a summary of its own data.

How it is split depends only on the job, and summaries are added up in the tasks' order. So the answer does not depend
on the workers, on the order of arrival, or on retries.
"""

import math
import os
import pickle
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_obi.core.returns import Returns
from sb3_obi.estimators.scores.tally import Tally
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.evaluator.storage import Storage
from sb3_obi.evaluator.summaries import absorb, check_mergeable, summarize
from sb3_obi.policies.conversion import Targets
from sb3_obi.runs.feeds import EnvFeed, act, seeded_returns
from sb3_obi.runs.log_feed import GivenSpaces, LogFeed
from sb3_obi.runs.workers import Workers, packed
from sb3_obi.sources.live import copying, repeats
from sb3_obi.sources.live.copying import EnvMaker
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.player import needs_masks
from sb3_obi.sources.live.rollout import longest_episode, play_round
from sb3_obi.sources.live.rounds import Rounds
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.opening import is_path, open_part

_FEWEST_STEPS, _MOST_STEPS, _FEWEST_EPISODES, _AMPLE_TASKS = 2048, 65_536, 8, 256
_AMPLE_EPISODE_TASKS = 64
_FEWEST_BYTES, _ROW_BYTES = 2**18, 32


def count_tasks(n_steps: int, least_steps: float) -> int:
    """A power of two, so that the usual numbers of workers share them evenly."""
    most = max(min(n_steps / least_steps, max(_AMPLE_TASKS, 2 * n_steps / _MOST_STEPS)), 1)
    return int(2 ** math.floor(math.log2(most)))


def _add_up(evaluator: Evaluator, summaries: Generator[Storage, None, None]) -> Generator[None, None, None]:
    with closing(summaries):
        for summary in summaries:
            absorb(evaluator.storage, summary, list(evaluator.targets.values()), same_groups=True)
            yield


class EnvTasks(EnvFeed):
    """Each task has one env and one acting policy, and ends with the episode in which it meets its share of steps."""

    def __init__(self, env: AnyEnv, behavior: Targets | None, n_steps: int, seed: int | None, workers: Workers) -> None:
        super().__init__(env, behavior, n_steps, seed, _MOST_STEPS)
        self.workers = workers

    def run(self, evaluator: Evaluator) -> Generator[None, None, None]:
        check_mergeable(evaluator.settings)
        actors = self.actors(evaluator)
        entropy = np.random.SeedSequence(self.seed).entropy
        # Counts add up exactly. Sums over features are centred on their own task's fit, which needs some episodes.
        episodes = (
            0 if evaluator.storage.counts else min(_FEWEST_EPISODES * self.longest_episode(evaluator), _MOST_STEPS)
        )
        n_tasks = len(actors) * count_tasks(self.n_rows // len(actors), max(_FEWEST_STEPS, episodes))
        if (make_env := maker_for_workers(self)) is None:
            return super().run(evaluator)
        job = packed((evaluator, make_env, actors, entropy))
        tasks = ((job, index, (self.n_rows + index) // n_tasks) for index in range(n_tasks))
        return _add_up(evaluator, self.workers.in_order(collect, tasks))


def maker_for_workers(feed: EnvFeed) -> EnvMaker | None:
    """None if the workers' envs would repeat one another, so that the episodes must be played here."""
    assert feed.env is not None
    make_env = partial(feed.make, 1) if feed.zoo_run else copying.maker_of(feed.given, feed.env)
    feed.repeats |= repeats.copies_repeat(feed.env, partial(copying.made_apart, make_env, np.random.default_rng(0)))
    return None if feed.repeats else make_env


def episode_tasks(episodes: range) -> list[range]:
    """Enough to keep many workers busy, and few enough for the making of their envs to cost little."""
    size = math.ceil(len(episodes) / _AMPLE_EPISODE_TASKS)
    return [episodes[first : first + size] for first in range(0, len(episodes), size)]


def collect(job: bytes, index: int, n_steps: int) -> Storage:
    evaluator, make_env, actors, entropy = pickle.loads(job)
    rng = np.random.default_rng([entropy, 2, index])
    with closing(copying.made_apart(make_env, rng)) as env:
        for _ in act(evaluator, actors[index % len(actors)], env, n_steps, rng, whole_episodes=True):
            pass
    return summarize(evaluator.storage, list(evaluator.targets.values()))


class EpisodeTasks(EnvFeed):
    """In each task, every policy that acts plays the same few seeds. ``played`` holds each one's returns by task."""

    def __init__(
        self, env: AnyEnv, behavior: Targets | None, n_episodes: int, seed: int | None, workers: Workers
    ) -> None:
        super().__init__(env, behavior, sys.maxsize, seed, _MOST_STEPS, n_episodes)
        self.workers = workers
        self.played: dict[str, list[Returns | None]] = {}

    def run(self, evaluator: Evaluator) -> Generator[None, None, None]:
        check_mergeable(evaluator.settings)
        assert self.n_episodes is not None
        if (make_env := maker_for_workers(self)) is None:
            evaluator.tally = Tally(evaluator.settings)
            yield from super().run(evaluator)
            return
        job, parts = packed((evaluator, make_env, self.actors(evaluator))), episode_tasks(range(self.n_episodes))
        tasks = ((job, range(self.first_seed + part.start, self.first_seed + part.stop)) for part in parts)
        with closing(self.workers.in_order(play_seeds, tasks)) as results:
            for part, (summary, returns) in zip(parts, results, strict=True):
                absorb(evaluator.storage, summary, list(evaluator.targets.values()), same_groups=True)
                for name, each in returns.items():
                    self.played.setdefault(name, []).append(each)
                self.n_episodes_done = part.stop
                yield

    def returns(self, evaluator: Evaluator, name: str) -> Returns | None:
        if name not in self.played:
            return super().returns(evaluator, name)
        parts = [part for part in self.played[name] if part is not None]
        if len(parts) < len(self.played[name]):
            return None
        return replace(parts[0], values=np.concatenate([part.values for part in parts]))


def play_seeds(job: bytes, seeds: range) -> tuple[Storage, dict[str, Returns | None]]:
    evaluator, make_env, actors = pickle.loads(job)
    evaluator.tally = Tally(evaluator.settings)
    with closing(copying.made_apart(make_env, np.random.default_rng([seeds.start, 5]))) as env:
        masked = needs_masks(env, [*(policy for _, policy in actors), *(t.policy for t in evaluator.targets.values())])
        with Rounds(env, longest_episode(env, evaluator.settings)) as rounds:
            for (name, policy), round_ in ((actor, each) for actor in actors for each in rounds.over(seeds)):
                evaluator.restart()
                for transitions in play_round(policy, round_, evaluator.settings, scored=not name, masked=masked):
                    evaluator.update(transitions, on_policy=name)
        returns = {name: seeded_returns(evaluator, name, env, len(seeds), seeds.start) for name, _ in actors if name}
    return summarize(evaluator.storage, list(evaluator.targets.values())), returns


class LogTasks(LogFeed):
    """A log in several parts. Each task reads one, or a run of small ones."""

    def __init__(self, parts: Sequence[Any], layout: Layout, spaces: GivenSpaces, workers: Workers) -> None:
        self.parts = [os.path.abspath(part) if is_path(part) else part for part in parts]
        logs = [open_part(part, None, layout) for part in self.parts]
        super().__init__(self.parts, layout, None, spaces)
        self.n_rows = None if any(log.n_rows is None for log in logs) else sum(log.n_rows or 0 for log in logs)
        self.workers = workers
        self.sizes = [
            os.path.getsize(part) if is_path(part) else _ROW_BYTES * (log.n_rows or math.inf)
            for part, log in zip(self.parts, logs, strict=True)
        ]

    def run(self, evaluator: Evaluator) -> Generator[None, None, None]:
        check_mergeable(evaluator.settings)
        # Each run of parts begins with the one before it, if an episode could run on from there.
        runs: list[list[Any]] = []
        n_bytes = math.inf
        for before, part, size in zip([None, *self.parts], self.parts, self.sizes, strict=False):
            if n_bytes >= _FEWEST_BYTES:
                runs.append([before])
                n_bytes = 0
            runs[-1].append(part)
            n_bytes += size
        job = packed((evaluator, self.layout))
        return _add_up(evaluator, self.workers.in_order(read, ((job, run) for run in runs)))


def read(job: bytes, parts: list[Any]) -> Storage:
    evaluator, layout = pickle.loads(job)
    for before, part in pairwise(parts):
        log = open_part(part, before, layout)
        evaluator.restart(log.mid_episode)
        for transitions in log.batches(evaluator.observation_space, evaluator.action_space):
            evaluator.update(transitions)
    return summarize(evaluator.storage, list(evaluator.targets.values()), keep_groups=True)
