"""Find the best of several policies from as few episodes as possible."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from sb3_obi.common.arrays import check_count, check_real
from sb3_obi.core.comparison import Estimates, Ranking, all_differences, compare
from sb3_obi.core.estimate import Estimate, table_of
from sb3_obi.core.metrics import RETURN, Metric
from sb3_obi.core.settings import Settings
from sb3_obi.policies import conversion
from sb3_obi.policies.conversion import PolicyLike
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.runs.contest import Contestant, error_rates_of_unseen, looks, race, rarest_shown
from sb3_obi.runs.env_runner import EnvRunner, PlaySeeds, returns_and_lengths
from sb3_obi.runs.workers import Workers
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.rounds import MOST_EPISODES
from sb3_obi.sources.logs.opening import is_log

SomePolicies = Mapping[str, PolicyLike] | Sequence[AnyPath] | AnyPath

_N_ENVS = 8
"""An env id is made so many times. A race's first looks are a few episodes apart, so more envs would stand idle."""


@dataclass(frozen=True, repr=False)
class Selection(Ranking):
    """The result of ``select_best``.

    :param estimates: Each policy's estimate, from the episodes that it played. Being chosen biases the winner's upwards
    :param rivals: The policies that might still be better than ``best`` by more than ``tolerance``
    :param alive: The policies that were not shown to be worse than the leader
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
        """A few sentences that name the winner and say how rare an outcome the episodes could have missed."""
        if self.rivals:
            return (
                f"{self.best} leads, but the episodes ran out while {', '.join(self.rivals)} might be better. "
                "Raise tolerance or n_episodes."
            )
        n_played = [len(self.estimates[name].returns or ()) for name in self.order]
        of_winner, of_loser = error_rates_of_unseen(1 - self.confidence_level, len(self.order))
        margin = f" within {self.tolerance:g} of" * bool(self.tolerance)
        jackpot = f", or a jackpot of another policy's rarer than 1 in {1 / rarest_shown(min(n_played), of_loser):.0f}"
        return (
            f"{self.best} is{margin} the best, {100 * self.confidence_level:g}% sure, from {self.n_steps:,} steps. "
            f"It could have missed a failure of {self.best}'s that is rarer than 1 episode in "
            f"{1 / rarest_shown(n_played[0], of_winner):.0f}{jackpot * (len(n_played) > 1)}."
        )

    def __str__(self) -> str:
        return "\n".join([self.verdict, *(str(self.estimates[name]) for name in self.order)])

    def _repr_html_(self) -> str:
        return table_of((self.estimates[name] for name in self.order), self.verdict)


def select_best(
    policies: SomePolicies,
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
    """Find the best policy. All play the same seeds, losers are dropped early, and it stops once the winner is clear.

    >>> select_best({"worst": -q_table, "best": q_table}, LAKE).best
    'best'

    :param policies: A dict of policies by name, paths of saved models, or a folder of those
    :param tolerance: How far below the very best the winner may be
    :param n_episodes: The most episodes that each policy plays
    :param confidence_level: The chance that a winner which is called clear is within the tolerance
    :param metric: What is summed over an episode, without a discount. The highest mean wins
    :param horizon: Cut episodes short after this many steps
    :param n_jobs: Share the episodes among this many local processes; -1 for one on each core
    :param executor: Share them among the workers of this executor instead
    :param progress_bar: Whether to show one. By default it is shown on a terminal once the work has taken two seconds
    """
    check_real("tolerance", tolerance, lambda x: 0 <= x < math.inf, "0 or more")
    check_count("n_episodes", n_episodes, 2, MOST_EPISODES)
    check_real("confidence_level", confidence_level, lambda x: 0.5 < x < 1, "between 0.5 and 1")
    if is_log(env):
        raise ValueError("select_best plays episodes, so it needs an env; for a log, use rank(evaluate_policies(...))")
    error_rate = 1 - confidence_level
    hidden = None if progress_bar is None else not progress_bar
    with (
        closing(Workers(n_jobs, executor)) as workers,
        EnvRunner(env, seed, workers) as runner,
        tqdm(unit="episode", disable=hidden, delay=0 if progress_bar else 2, leave=False) as progress,
    ):
        named = runner.open(conversion.named(by_name(policies)))
        given = {"metric": metric, "horizon": horizon, "confidence_level": confidence_level, "seed": seed}
        settings = Settings.of(runner.known_settings | given, gamma=1)
        if runner.make_remote is None:
            runner.vectorize(_N_ENVS)
        contestants = {}
        for name, policy in named.items():
            play = partial(returns_and_lengths, conversion.bound(f"policy {name!r}", policy, *runner.spaces), settings)
            contestants[name] = Contestant(partial(_play, runner, play, progress), runner.first_seed, settings.is_rate)
        leader, rivals, alive = race(contestants, tolerance, error_rate, n_episodes)
        caveat = runner.caveat(settings.metric)

    estimates = Estimates(
        (name, Estimate.of_returns(each.returns, name, settings, int(each.lengths.sum())).remarking(caveat))
        for name, each in contestants.items()
    )
    order = sorted(estimates, key=lambda name: (name != leader, compare(estimates[leader], estimates[name]).value))
    sizes, _ = looks(n_episodes, error_rate, len(order))
    differences = all_differences(estimates, order, error_rate / len(sizes))
    return Selection(order, differences, confidence_level, estimates, rivals, alive, tolerance)


def _play(runner: EnvRunner, play: PlaySeeds, progress: "tqdm[Any]", episodes: range) -> Any:
    """Play these episodes, and return their returns and lengths as the two rows of an array."""
    rounds = []
    for played in runner.run_episodes(play, episodes):
        rounds.append(played)
        progress.update(played.shape[1])
    return np.hstack(rounds)


def by_name(policies: SomePolicies) -> Mapping[str, PolicyLike]:
    """Return the policies as a dict. Saved models are named by their paths, or in a folder by their stems."""
    if isinstance(policies, Mapping):
        return policies
    if isinstance(policies, str | os.PathLike):
        return {path.stem: path for path in checkpoints_in(policies)}
    if not (isinstance(policies, list | tuple) and all(isinstance(each, str | os.PathLike) for each in policies)):
        raise TypeError("policies must be a dict of policies by name, a list of saved models, or a folder of those")
    return {os.fspath(path): path for path in policies}


def checkpoints_in(folder: AnyPath) -> list[Path]:
    """Return the saved models in a folder, in the order of the numbers in their names."""
    if not os.path.isdir(folder):
        raise ValueError(f"{os.fspath(folder)} is no folder of saved models")
    paths = [path for path in Path(folder).iterdir() if path.suffix.lower() == ".zip" and path.name[0] != "."]
    if not paths:
        raise ValueError(f"the folder {os.fspath(folder)} holds no saved model (.zip)")
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))
