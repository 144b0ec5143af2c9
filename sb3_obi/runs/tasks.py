"""Feed an evaluator from workers. The work is split into tasks, each of which returns a summary of its own data.

The split depends only on the job, and the summaries are added up in the order of the tasks. So the answer does not
depend on the number of workers, on the order in which they finish, or on retries.
"""

import math
import os
import pickle
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.core.returns import Returns
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.evaluator.storage import Storage
from sb3_obi.evaluator.summaries import absorb, check_mergeable, summarize
from sb3_obi.runs.feeds import (
    LONGEST_TURN,
    Actor,
    EnvFeed,
    Progress,
    act,
    ample_steps,
    keep_returns,
    play_seeds,
    seeded_returns,
    turns,
)
from sb3_obi.runs.logs.feed import GivenSpaces, LogFeed
from sb3_obi.runs.workers import AMPLE_TASKS, Workers, packed
from sb3_obi.sources.live.copies.copying import EnvMaker, made_apart
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.opening import is_path, open_part

_FEWEST_STEPS = 2048
"""A task takes at least so many steps in its env, so that making the env and sending the summary cost little."""
_FEWEST_BYTES = 2**18
"""Small parts of a log are read by one task until they have about this size, for the same reason."""
_ROW_BYTES = 32
"""A row of a log in memory counts as so many bytes, which is about the length of a short row of a CSV file."""


def _add(evaluator: Evaluator, summary: Storage) -> None:
    absorb(evaluator.storage, summary, list(evaluator.targets.values()), same_groups=True)


def _add_each(evaluator: Evaluator, summaries: Generator[Storage, None, None]) -> Progress:
    with closing(summaries):
        for summary in summaries:
            _add(evaluator, summary)
            yield


class StepTasks(EnvFeed):
    """Shares a number of steps among workers. Each task is one turn of one policy, and finishes its last episode."""

    def run(self, evaluator: Evaluator) -> Progress:
        check_mergeable(evaluator.settings)
        actors = self.actors(evaluator)
        share = self.n_rows // len(actors)
        # Counts add up exactly. Sums over features are centred on their own task's fit, which needs some episodes.
        fewest_steps = 0 if evaluator.storage.counts else min(ample_steps(evaluator), LONGEST_TURN)
        most_tasks = min(share / max(fewest_steps, _FEWEST_STEPS), max(AMPLE_TASKS, 2 * share / LONGEST_TURN))
        # A power of two is shared evenly by the usual numbers of workers.
        n_tasks = len(actors) * 2 ** int(math.log2(max(most_tasks, 1)))
        entropy = np.random.SeedSequence(evaluator.settings.seed).entropy
        job = partial(
            _take_turn, evaluator, cast(EnvMaker, self.runner.make_remote), turns(actors, self.n_rows, n_tasks), entropy
        )
        return _add_each(evaluator, self.runner.workers.in_order(job, zip(range(n_tasks))))


def _take_turn(
    evaluator: Evaluator, make_env: EnvMaker, plan: list[tuple[Actor, int]], entropy: Any, index: int
) -> Storage:
    actor, n_steps = plan[index]
    rng = np.random.default_rng([entropy, 2, index])
    with closing(made_apart(make_env, rng)) as env:
        list(act(evaluator, actor, env, n_steps, rng, whole_episodes=True))
    return evaluator.summary().storage


class EpisodeTasks(EnvFeed):
    """Shares seeded episodes among workers. In each task, every policy that acts plays the same few seeds."""

    returns_by_task: list[dict[str, Returns | None]]

    def run(self, evaluator: Evaluator) -> Progress:
        check_mergeable(evaluator.settings)
        job = partial(_play_part, evaluator, self.actors(evaluator))
        self.returns_by_task = []
        with closing(self.runner.run_episodes(job, range(self.n_episodes or 0))) as results:
            for summary, returns, seeds in results:
                _add(evaluator, summary)
                self.returns_by_task.append(returns)
                yield seeds.stop - self.runner.first_seed

    def returns(self, evaluator: Evaluator, name: str) -> Returns | None:
        parts: list[Any] = [returns.get(name) for returns in self.returns_by_task]
        if None in parts:
            return None
        return replace(cast(Returns, parts[0]), values=np.concatenate([part.values for part in parts]))


def _play_part(evaluator: Evaluator, actors: list[Actor], env: VecEnv, seeds: range) -> Iterator[tuple[Any, ...]]:
    keep_returns(evaluator, targets_act=True)
    list(play_seeds(evaluator, actors, env, seeds, sys.maxsize, {}))
    returns = {name: seeded_returns(evaluator, name, env, len(seeds), seeds.start) for name, _ in actors if name}
    yield evaluator.summary().storage, returns, seeds


class LogTasks(LogFeed):
    """Shares the parts of a log among workers. Each task reads one part, or several small ones in a row."""

    def __init__(self, parts: Sequence[Any], layout: Layout, spaces: GivenSpaces, workers: Workers) -> None:
        parts = [os.path.abspath(part) if is_path(part) else part for part in parts]
        n_rows = [open_part(part, None, layout).n_rows for part in parts]
        super().__init__(parts, layout, None, spaces)
        self.n_rows = None if None in n_rows else sum(filter(None, n_rows))
        self.workers = workers
        self.tasks: list[list[Any]] = []
        """The parts of each task, after the part before them, from which an episode may run on."""
        n_bytes = math.inf
        for before, part, length in zip([None, *parts[:-1]], parts, n_rows, strict=True):
            if n_bytes >= _FEWEST_BYTES:
                self.tasks.append([before])
                n_bytes = 0
            self.tasks[-1].append(part)
            n_bytes += os.path.getsize(part) if is_path(part) else _ROW_BYTES * (length or math.inf)

    def run(self, evaluator: Evaluator) -> Progress:
        check_mergeable(evaluator.settings)
        # The evaluator is pickled so that each task starts from an empty copy, even in this process.
        job = partial(_read_parts, packed(evaluator), self.layout)
        return _add_each(evaluator, self.workers.in_order(job, zip(self.tasks)))


def _read_parts(empty: bytes, layout: Layout, parts: list[Any]) -> Storage:
    evaluator = pickle.loads(empty)
    for before, part in pairwise(parts):
        log = open_part(part, before, layout)
        evaluator.restart(log.mid_episode)
        for transitions in log.batches(evaluator.observation_space, evaluator.action_space):
            evaluator.update(transitions)
    return summarize(evaluator.storage, list(evaluator.targets.values()), keep_groups=True)
