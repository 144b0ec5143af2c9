"""Clients that take TD steps on an env or a log of their own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.methods import Sample, td
from sb3_obi.core.stream.endings import DOUBTFUL
from sb3_obi.core.stream.episodes import OUT_OF_ORDER, Episodes, episode_numbers
from sb3_obi.core.stream.transitions import Steps, Transitions
from sb3_obi.core.target import Target
from sb3_obi.estimators.fixed_point.learner import FixedPointLearner
from sb3_obi.federated.rounds import STEP_SHARES, Round
from sb3_obi.lsa.observations import Observations
from sb3_obi.lsa.scalar_gain import take_steps
from sb3_obi.policies.base import Policy
from sb3_obi.sources.live.copies.copying import EnvMaker, made_apart
from sb3_obi.sources.live.rollout import needs_masks, roll_out
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.opening import open_part, with_vocabulary

# A report holds the sum of the start states' values under each run, then these.
N_STARTS, SHORTFALL, SQUARED_SHORTFALL, LARGEST_REWARD = range(3, 7)
_STRETCH = 2048
"""The steps that one copy of an env plays. Fewer would cut more episodes short, and more would go unused."""


@dataclass(frozen=True)
class _Batch:
    """Consecutive steps of a client's stream, ready for TD.

    :param first: The place of its first step in the stream
    :param starts: Whether each step begins an episode
    :param shortfalls: Each step's ``γ^t (1 − ρ)``, whose mean is zero if the behaviour takes all the target's actions
    """

    first: int
    sample: Sample
    observations: Observations
    starts: Array
    shortfalls: Array


class TDClient(ABC):
    """A client that takes TD steps on the next part of its stream in each round. Every worker reads the same stream."""

    def __init__(self, name: str, target: Target, seed: list[Any]) -> None:
        self.name, self.target, self.seed = name, target, seed
        self._batch: _Batch | None = None

    @abstractmethod
    def _batch_at(self, step: int) -> _Batch:
        """Return a batch that holds this step of the stream."""

    def _checked(self, batches: Iterable[Transitions], mid_episode: bool) -> Steps:
        """Return the transitions as steps with their ages. Raises if federated TD cannot use them."""
        target, episodes = self.target, Episodes()
        episodes.restart(mid_episode)
        checked = (transitions.checked(target.observation_space, target.action_space) for transitions in batches)
        parts = [episodes.follow(steps, target.settings) for steps in checked if len(steps)]
        if not parts or episodes.out_of_order:
            raise ValueError(f"{self.name}: {OUT_OF_ORDER if parts else 'the log has no rows'}")
        if len(episodes.groups):
            raise ValueError(f"{self.name}: groups have no place in a path's time order; use merge")
        for length, _ in episodes.endings.piles(DOUBTFUL):
            raise ValueError(
                f"{self.name}: many episodes end at step {length:,}, and one flag cannot tell whether that is a time "
                "limit; give the log both terminated and truncated"
            )
        return Steps.join(parts)

    def _prepared(self, steps: Steps, first: int) -> _Batch:
        """Return the steps' TD observations, as a batch that begins at ``first``."""
        usable = FixedPointLearner(self.target, scalar=True).sample(self.target, steps)
        if usable is None or len(usable[0]) < len(steps):
            raise ValueError(f"{self.name}: some steps have no valid importance ratio for the target")
        decay = float(self.target.settings.gamma) ** np.abs(steps.times) * (steps.times >= 0)
        return _Batch(first, usable[1], td(usable[1]), steps.times == 0, decay * (1 - usable[1].ratio))

    def train(self, thetas: Array, turn: Round) -> tuple[Array, Array]:
        received, report = thetas.copy(), np.zeros(LARGEST_REWARD + 1)
        step, end = turn.first_step, turn.first_step + turn.n_steps
        while step < end:
            if self._batch is None or not 0 <= step - self._batch.first < len(self._batch.starts):
                self._batch = self._batch_at(step)
            batch = self._batch
            rows = slice(step - batch.first, end - batch.first)
            take_steps(thetas, batch.observations[rows], turn.alpha * STEP_SHARES)
            starts, shortfalls = batch.sample.phi[rows][batch.starts[rows]], batch.shortfalls[rows]
            report[:N_STARTS] += starts.total() @ received
            report[N_STARTS:LARGEST_REWARD] += [len(starts), shortfalls.sum(), float(shortfalls @ shortfalls)]
            report[LARGEST_REWARD] = max(report[LARGEST_REWARD], np.abs(batch.sample.reward[rows]).max())
            step += len(shortfalls)
        return thetas, report


class EnvClient(TDClient):
    """A client that plays in an env. Each stretch of steps has its own copy and seed, so a worker can begin at any."""

    def __init__(self, name: str, target: Target, seed: list[Any], make_env: EnvMaker, behavior: Policy | None) -> None:
        super().__init__(name, target, seed)
        self.make_env, self.behavior = make_env, behavior

    def _batch_at(self, step: int) -> _Batch:
        target = self.target
        own = self.behavior is None
        rng = np.random.default_rng([*self.seed, step // _STRETCH])
        policy = self.behavior or target.policy
        with closing(made_apart(self.make_env, rng)) as env:
            masked = needs_masks(env, [policy, target.policy])
            batches = roll_out(policy, env, _STRETCH, target.settings, rng, scored=not own, masked=masked)
            steps = self._checked(batches, mid_episode=False)
        steps = replace(steps, actors=np.full(len(steps), target.stamp())) if own else steps
        return self._prepared(steps, step - step % _STRETCH)


class LogClient(TDClient):
    """A client that opens its log wherever it runs. The episodes are shuffled, since the log may be sorted."""

    def __init__(self, name: str, target: Target, seed: list[Any], source: Any, columns: Any) -> None:
        super().__init__(name, target, seed)
        self.source, self.columns = source, columns

    def _batch_at(self, step: int) -> _Batch:
        layout = with_vocabulary([self.source], Layout(self.columns or {}))
        layout.vocabulary.check_numbered("evaluate_federated")
        log = open_part(self.source, None, layout)
        target = self.target
        steps = self._checked(log.batches(target.observation_space, target.action_space), log.mid_episode)
        if step >= len(steps):
            raise ValueError(f"{self.name} ran out of data after {len(steps):,} steps; lower n_rounds or local_steps")
        episodes = episode_numbers(steps.envs, steps.times)
        turns = np.random.default_rng(self.seed).permutation(episodes.max() + 2)
        return self._prepared(steps[np.argsort(turns[episodes], kind="stable")], 0)
