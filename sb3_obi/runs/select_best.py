"""Find the best of several policies from as few episodes as possible."""

import math
import os
import pickle
import re
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from tqdm.auto import tqdm

from sb3_obi.common.arrays import Array, check_count, check_real
from sb3_obi.core.comparison import Estimates, Ranking, compare
from sb3_obi.core.estimate import Estimate, table_of
from sb3_obi.core.metrics import RETURN, Metric, measured
from sb3_obi.core.settings import Settings
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Policy
from sb3_obi.policies.conversion import PolicyLike
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.runs.contest import Contestant, error_rates_of_unseen, looks, race, rarest_shown
from sb3_obi.runs.feeds import EnvFeed
from sb3_obi.runs.tasks import episode_tasks, maker_for_workers
from sb3_obi.runs.workers import Workers, packed
from sb3_obi.sources.live.copying import made_apart
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.player import needs_masks
from sb3_obi.sources.live.rollout import longest_episode, play_round
from sb3_obi.sources.live.rounds import MOST_EPISODES, Rounds
from sb3_obi.sources.logs.opening import is_log

_N_ENVS = 8


@dataclass(frozen=True, repr=False)
class Selection(Ranking):
    """
    :param estimates: Each policy's, from the episodes that it played. The winner's is somewhat lucky
    :param rivals: Those that might still be better than ``best`` by more than ``tolerance``
    """

    estimates: Estimates
    rivals: list[str]
    alive: list[str]
    tolerance: float

    @property
    def best(self) -> str:
        return self.order[0]

    @property
    def contenders(self) -> list[str]:
        return [name for name in self.order if name in self.alive]

    @property
    def n_steps(self) -> int:
        return sum(estimate.n_transitions for estimate in self.estimates.values())

    @property
    def verdict(self) -> str:
        margin = f" within {self.tolerance:g} of" * bool(self.tolerance)
        if not self.rivals:
            sure = f"{100 * self.confidence_level:g}% sure, from {self.n_steps:,} steps"
            return f"{self.best} is{margin} the best, {sure}. {self._unseen}"
        return (
            f"{self.best} leads, but the episodes ran out while {', '.join(self.rivals)} might be better. "
            "Raise tolerance or n_episodes."
        )

    @property
    def _unseen(self) -> str:
        """How rare an outcome the episodes could have missed."""
        n_played = [len(self.estimates[name].returns or ()) for name in self.order]
        rates = error_rates_of_unseen(1 - self.confidence_level, len(self.order))
        winner, loser = (1 / rarest_shown(n, rate) for n, rate in zip((n_played[0], min(n_played)), rates, strict=True))
        of_losers = f", or a jackpot of another policy's rarer than 1 in {loser:.0f}" * (len(self.order) > 1)
        return (
            f"It could have missed a failure of {self.best}'s that is rarer than 1 episode in {winner:.0f}{of_losers}."
        )

    def __str__(self) -> str:
        return "\n".join([self.verdict, *(str(self.estimates[name]) for name in self.order)])

    def _repr_html_(self) -> str:
        return table_of((self.estimates[name] for name in self.order), self.verdict)


def select_best(
    policies: Mapping[str, PolicyLike] | Sequence[AnyPath] | AnyPath,
    env: AnyEnv,
    tolerance: float = 0,
    *,
    n_episodes: int = 1000,
    confidence_level: float = 0.95,
    metric: Metric = RETURN,
    horizon: int | None = None,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Executor | None = None,
    progress_bar: bool | None = None,
) -> Selection:
    """Play the policies on the same seeds, drop losers early, and stop once the winner is clear.

    >>> select_best({"worst": -q_table, "best": q_table}, LAKE).best
    'best'

    :param policies: A dict of them by name, paths of saved models, or a folder of those
    :param tolerance: How far below the very best the winner may be
    :param n_episodes: The most that each plays
    :param confidence_level: The chance that a winner which is called clear is within the tolerance
    :param metric: Its undiscounted sum over an episode is what should be high
    :param horizon: Cut episodes short after this many steps
    :param n_jobs: Share the episodes among this many local processes; -1 for one on each core
    :param executor: Or among the workers of this
    :param progress_bar: By default, shown on a terminal once the work has taken two seconds
    """
    check_real("tolerance", tolerance, lambda x: 0 <= x < math.inf, "0 or more")
    check_count("n_episodes", n_episodes, 2, MOST_EPISODES)
    check_real("confidence_level", confidence_level, lambda x: 0.5 < x < 1, "between 0.5 and 1")
    if is_log(env):
        raise ValueError("select_best plays episodes, so it needs an env; for a log, use rank(evaluate_policies(...))")
    hidden = None if progress_bar is None else not progress_bar
    with (
        closing(Workers(n_jobs, executor)) as workers,
        closing(EnvFeed(env, None, 0, seed, 0)) as feed,
        tqdm(unit="episode", disable=hidden, delay=0 if progress_bar else 2, leave=False) as progress,
    ):
        named = feed.open(conversion.named(by_name(policies)))
        given = {"metric": metric, "horizon": horizon, "confidence_level": confidence_level, "seed": seed}
        settings = Settings.of(feed.limits | given, gamma=1)
        make_env = maker_for_workers(feed) if workers.elsewhere else None
        envs = feed.widened(1 if make_env else _N_ENVS)

        def playing(policy: Policy, episodes: range) -> tuple[Array, Array]:
            seeds = range(feed.first_seed + episodes.start, feed.first_seed + episodes.stop)
            if make_env is None:
                parts = play(policy, envs, settings, seeds)
            else:
                job = packed((policy, make_env, settings))
                parts = workers.in_order(_play_apart, ((job, part) for part in episode_tasks(seeds)))
            played = []
            for part in parts:
                played.append(part)
                progress.update(part.shape[1])
            sums, lengths = np.hstack(played)
            return sums, lengths

        contestants = {}
        for name, policy in named.items():
            bound = conversion.bound(f"policy {name!r}", policy, *feed.spaces(named))
            contestants[name] = Contestant(partial(playing, bound), feed.first_seed, settings.is_rate)
        leader, rivals, alive = race(contestants, tolerance, 1 - confidence_level, n_episodes)
        caveat = feed.caveat_under(settings)

    estimates = Estimates(
        (name, Estimate.of_returns(each.returns, name, settings, int(each.lengths.sum())).remarking(caveat))
        for name, each in contestants.items()
    )
    behind = {name: compare(estimates[leader], estimate).value for name, estimate in estimates.items()}
    order = sorted(estimates, key=lambda name: (name != leader, behind[name]))
    level = 1 - (1 - confidence_level) / max(math.comb(len(order), 2), 1) / len(
        looks(n_episodes, 1 - confidence_level, len(order))[0]
    )
    pairs = ((a, b) for place, a in enumerate(order) for b in order[place + 1 :])
    differences = {(a, b): compare(estimates[a], estimates[b], confidence_level=level) for a, b in pairs}
    return Selection(order, differences, confidence_level, estimates, rivals, alive, tolerance)


def by_name(policies: Mapping[str, PolicyLike] | Sequence[AnyPath] | AnyPath) -> Mapping[str, PolicyLike]:
    if isinstance(policies, Mapping):
        return policies
    if isinstance(policies, str | os.PathLike):
        return {path.stem: path for path in checkpoints_in(policies)}
    if not (isinstance(policies, list | tuple) and all(isinstance(each, str | os.PathLike) for each in policies)):
        raise TypeError("policies must be a dict of policies by name, a list of saved models, or a folder of those")
    return {os.fspath(path): path for path in policies}


def checkpoints_in(folder: AnyPath) -> list[Path]:
    """In the order of the numbers in their names."""
    if not os.path.isdir(folder):
        raise ValueError(f"{os.fspath(folder)} is no folder of saved models")
    paths = [path for path in Path(folder).iterdir() if path.suffix.lower() == ".zip" and path.name[0] != "."]
    if not paths:
        raise ValueError(f"the folder {os.fspath(folder)} holds no saved model (.zip)")
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))


def play(policy: Policy, env: VecEnv, settings: Settings, seeds: range) -> Generator[Array, None, None]:
    """For each round, as (2, episodes): the undiscounted sum of the metric in each episode, and its number of steps."""
    masked = needs_masks(env, [policy])
    with Rounds(env, longest_episode(env, settings)) as rounds:
        for round_ in rounds.over(seeds):
            played = np.zeros((2, len(round_.seeds)))
            for batch in play_round(policy, round_, settings, scored=False, masked=masked):
                np.add.at(played[0], np.asarray(batch.env_indices), measured(settings.metric, batch))
                np.add.at(played[1], np.asarray(batch.env_indices), 1)
            if len(round_.running) and settings.horizon is None:
                raise ValueError(f"an episode has not ended after {round_.n_steps:,} steps; pass horizon= or --horizon")
            if not np.isfinite(played).all():
                raise ValueError("an episode's return is NaN or infinite; check the env's rewards")
            yield played


def _play_apart(job: bytes, seeds: range) -> Array:
    policy, make_env, settings = pickle.loads(job)
    with closing(made_apart(make_env, np.random.default_rng([seeds.start, 5]))) as env:
        return np.hstack(list(play(policy, env, settings, seeds)))
