"""One evaluation of ``EvalCallback``, as a job that can be sent to another process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_obi.common.arrays import Array
from sb3_obi.policies.base import Policy
from sb3_obi.runs.contest import Contestant, is_better
from sb3_obi.sources.live.copies.copying import EnvMaker
from sb3_obi.sources.live.raw import wrappers
from sb3_obi.sources.live.sb3_episodes import Hook, Played, play_like_sb3


@dataclass(frozen=True)
class Candidate:
    """The model at one time, with the returns of the episodes that it has played.

    :param moments: The statistics of the env's VecNormalize at that time
    """

    policy: Policy
    moments: list[Any]
    returns: Array


class Result(NamedTuple):
    """What came of one evaluation.

    :param first: The episodes that are logged
    :param returns: The returns of the present model and of the best so far, including any extra episodes
    :param is_better: Whether the present model won. It is None if there was no such contest
    """

    first: Played
    returns: list[Array]
    is_better: bool | None


@dataclass(frozen=True)
class Evaluation:
    """The episodes to play for one evaluation.

    :param candidates: The present model, and then the best so far if the two are to be compared
    :param most_episodes: The most that each may play for that comparison
    """

    candidates: list[Candidate]
    env: VecEnv | EnvMaker
    first_seed: int
    n_episodes: int
    most_episodes: int
    deterministic: bool
    hook: Hook | None
    render: bool

    def run(self) -> Result:
        """Play the present model, and compare it with the best so far if there is one."""
        present, *best = self.candidates
        with nullcontext(self.env) if isinstance(self.env, VecEnv) else closing(self.env()) as env:
            first = self._play(present, env, range(self.n_episodes), self.hook)
            contestants = [self._contestant(each, env) for each in (replace(present, returns=first.returns), *best)]
            wins = is_better(contestants[0], contestants[1], self.most_episodes) if best else None
        return Result(first, [each.returns.values for each in contestants], wins)

    def _contestant(self, candidate: Candidate, env: VecEnv) -> Contestant:
        # A hook makes SB3's own loop play, and the extra episodes should be played like the first.
        silent = self.hook and (lambda names, global_names: None)
        contestant = Contestant(lambda episodes: self._play(candidate, env, episodes, silent)[:2], self.first_seed)
        contestant.returns = replace(contestant.returns, values=candidate.returns)
        return contestant

    def _play(self, candidate: Candidate, env: VecEnv, episodes: range, hook: Hook | None) -> Played:
        seeds = range(self.first_seed + episodes.start, self.first_seed + episodes.stop)
        with _moments_set(env, candidate.moments):
            return play_like_sb3(candidate.policy, env, seeds, self.deterministic, hook, self.render)


def candidate_in(env: VecEnv, policy: Policy) -> Candidate:
    """Pair a policy with the statistics that the env has now."""
    return Candidate(policy, [normalizer.obs_rms for normalizer in _normalizers(env)], np.zeros(0))


def _normalizers(env: VecEnv) -> list[VecNormalize]:
    return [wrapper for wrapper in wrappers(env) if isinstance(wrapper, VecNormalize) and wrapper.norm_obs]


@contextmanager
def _moments_set(env: VecEnv, moments: list[Any]) -> Iterator[None]:
    """Give the env these statistics for a while, since an earlier checkpoint needs those of its own time."""
    normalizers = _normalizers(env)
    present = [normalizer.obs_rms for normalizer in normalizers]

    def put(values: list[Any]) -> None:
        for normalizer, value in zip(normalizers, values, strict=True):
            normalizer.obs_rms = value

    put(moments)
    try:
        yield
    finally:
        put(present)
