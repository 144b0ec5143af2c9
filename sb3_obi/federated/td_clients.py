"""Clients that take TD steps on an env or a log of their own."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.arrays import Array
from sb3_obi.evaluation.episodes import Episodes
from sb3_obi.evaluation.fixed_point import FixedPointLearner
from sb3_obi.evaluation.methods import Sample, td
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.transitions import Transitions
from sb3_obi.federated.rounds import STEP_SHARES, Round
from sb3_obi.lsa.observations import Observations
from sb3_obi.lsa.scalar_gain import take_steps
from sb3_obi.policies.base import Policy
from sb3_obi.sources.copying import EnvMaker
from sb3_obi.sources.logs import open_part
from sb3_obi.sources.rollout import roll_out

# A report holds the sum of the start states' values under each run, then these.
N_STARTS, RATIOS, SQUARED_RATIOS, LARGEST_REWARD = range(3, 7)
_STRETCH = 2048


@dataclass(frozen=True)
class _Batch:
    """:param first: Its place in the client's stream"""

    first: int
    sample: Sample
    observations: Observations
    starts: Array

    @property
    def end(self) -> int:
        return self.first + len(self.starts)


class TDClient(ABC):
    """Its stream of data is the same wherever it is read, and each round takes the next stretch of it."""

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self._batch: _Batch | None = None
        self._stream: Iterator[_Batch] = iter(())

    @abstractmethod
    def _open(self, wanted: int) -> Iterator[_Batch]:
        """The stream, from no later than this step."""

    def _prepared(self, batches: Iterator[Transitions], first: int, own: bool, mid_episode: bool) -> Iterator[_Batch]:
        """:param own: The target itself acted"""
        target, learner, episodes = self.target, FixedPointLearner(self.target, scalar=True), Episodes()
        episodes.restart(mid_episode)
        for transitions in batches:
            steps = episodes.follow(transitions.checked(target.observation_space, target.action_space), target.settings)
            usable = learner.sample(target, replace(steps, actors=np.full(len(steps), learner.stamp)) if own else steps)
            if usable is None or len(usable[0]) < len(steps):
                raise ValueError(f"{self.name}: some steps have no valid importance ratio for the target")
            yield _Batch(first, usable[1], td(usable[1]), steps.times == 0)
            first += len(steps)

    def _batch_at(self, step: int) -> _Batch:
        if self._batch is None or step < self._batch.first or self._can_skip_to(step - self._batch.end):
            self._stream, self._batch = self._open(step), None
        while self._batch is None or self._batch.end <= step:
            self._batch = next(self._stream, None)
            if self._batch is None:
                raise ValueError(f"{self.name} ran out of data at step {step:,}; lower n_rounds or local_steps")
        return self._batch

    def _can_skip_to(self, n_ahead: int) -> bool:
        return False

    def close(self) -> None:
        self._stream = iter(())

    def train(self, thetas: Array, turn: Round) -> tuple[Array, Array]:
        received, report = thetas.copy(), np.zeros(LARGEST_REWARD + 1)
        step, end = turn.first_step, turn.first_step + turn.n_steps
        while step < end:
            batch = self._batch_at(step)
            rows = slice(step - batch.first, end - batch.first)
            take_steps(thetas, batch.observations[rows], turn.alpha * STEP_SHARES)
            starts, ratios = batch.sample.phi[rows][batch.starts[rows]], batch.sample.ratio[rows]
            report[:N_STARTS] += starts.total() @ received
            report[N_STARTS:LARGEST_REWARD] += [len(starts), ratios.sum(), float(ratios @ ratios)]
            report[LARGEST_REWARD] = max(report[LARGEST_REWARD], np.abs(batch.sample.reward[rows]).max())
            step += len(ratios)
        return thetas, report


class EnvClient(TDClient):
    """Each stretch of steps has a seed of its own, so that a worker can begin at any."""

    def __init__(self, name: str, target: Target, make_env: EnvMaker, behavior: Policy | None, seed: list[Any]) -> None:
        super().__init__(name, target)
        self.make_env, self.behavior, self.seed = make_env, behavior, seed
        self.env: VecEnv | None = None

    def _can_skip_to(self, n_ahead: int) -> bool:
        return n_ahead >= _STRETCH

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def _open(self, wanted: int) -> Iterator[_Batch]:
        env, own, policy = self.env or self.make_env(), self.behavior is None, self.behavior or self.target.policy
        self.env, masked = env, (policy.uses_masks or self.target.policy.uses_masks) and env.has_attr("action_masks")
        for number in itertools.count(wanted // _STRETCH):
            rng = np.random.default_rng([*self.seed, number])
            batches = list(roll_out(policy, env, _STRETCH, self.target.settings, rng, scored=not own, masked=masked))
            yield from self._prepared(iter(batches), number * _STRETCH, own, mid_episode=False)


class LogClient(TDClient):
    """The log is opened where the client runs."""

    def __init__(self, name: str, target: Target, source: Any, columns: Any) -> None:
        super().__init__(name, target)
        self.source, self.columns = source, columns

    def _open(self, wanted: int) -> Iterator[_Batch]:
        log = open_part(self.source, None, self.columns)
        batches = log.batches(self.target.observation_space, self.target.action_space)
        return self._prepared(batches, 0, own=False, mid_episode=log.mid_episode)
