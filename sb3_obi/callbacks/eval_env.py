"""Decide where the callback's targets play, which of them do, and for how long."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd
from scipy import special
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.callbacks.budget import FEWEST_EPISODES, N_COPIES, Budget, Lengths
from sb3_obi.callbacks.playing import Outcome, Playing
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import name_of
from sb3_obi.core.settings import Settings
from sb3_obi.core.target import Target
from sb3_obi.estimators.scores.distance import FAR
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.sources.live import environments, raw, single_env
from sb3_obi.sources.live.copies import copying
from sb3_obi.sources.live.copies.copying import EnvMaker
from sb3_obi.sources.live.env_access import map_envs
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.gymnasium_vectors import resets_late
from sb3_obi.sources.live.rollout import longest_useful_episode

_MUCH_UNSEEN = 0.05
"""An estimate is doubtful once the target has this chance of doing something that the training steps lack."""
_CLEARLY_WIDER = 1.5
"""Episodes are played if they promise to narrow an interval by this factor."""
_OUTLASTING = 4
"""A policy that is stuck might never finish, so episodes are cut at this many times the longest in training."""
_AUTO = "eval_env='auto'"


class Occasion(Enum):
    """Why estimates are being made."""

    REPORT = auto()
    LAST_REPORT = auto()
    REQUEST = auto()
    """The user has asked for an estimate. That must change no report."""


@dataclass(frozen=True)
class Situation:
    """What is known when it is decided which targets play.

    :param found: Each estimate from the training steps, with its target
    :param lengths: The lengths of the episodes in training. The longest is 0 until one has ended
    """

    found: list[tuple[Target, Estimate]]
    occasion: Occasion
    timestep: int
    lengths: Lengths

    @classmethod
    def of(
        cls, estimates: list[Estimate], evaluators: list[Evaluator], occasion: Occasion, timestep: int, longest: float
    ) -> "Situation":
        """Gather it from the evaluators that made these estimates.

        :param longest: The length of the longest episode that SB3's Monitor has recorded
        """
        by_metric = {name_of(evaluator.settings.metric): evaluator for evaluator in evaluators}
        found = [(by_metric[estimate.metric].targets[estimate.target], estimate) for estimate in estimates]
        # An episode of the return may hold several of the value's, as a game holds its lives.
        endings = [evaluator.storage.episodes.endings for evaluator in evaluators]
        mean = max(evaluators[0].n_transitions, 1) / max(min(each.n_finished for each in endings), 1)
        return cls(found, occasion, timestep, Lengths(mean, max(longest, *(each.longest for each in endings))))

    @property
    def seed(self) -> int:
        """The seed of the episodes, which is new at each timestep."""
        return int(np.random.default_rng([self.found[0][0].weights.seed, self.timestep]).integers(2**31))


def _falls_short(estimate: Estimate, n_episodes: int) -> bool:
    """Say whether so many episodes of the target's own would do clearly better than this estimate from training."""
    if not estimate.bounded:
        return True
    spread = estimate.std_error * math.sqrt(estimate.fit.n_effective)
    expected = 2 * special.stdtrit(n_episodes - 1, 0.975) * spread / math.sqrt(n_episodes)
    diagnostics = estimate.diagnostics
    is_doubtful = diagnostics.get("mismatch", 0) > FAR or diagnostics.get("unseen_mass", 0) > _MUCH_UNSEEN
    return bool(estimate.fit.width > (1 if is_doubtful else _CLEARLY_WIDER) * expected)


def _lacking(situation: Situation, n_episodes: int) -> list[Target]:
    """List the targets that can play, and that would gain from so many episodes."""
    can_act = ((target, found) for target, found in situation.found if not isinstance(target.policy, StandIn))
    return [target for target, found in can_act if _falls_short(found, n_episodes)]


class EvalEnv(ABC):
    """A place where targets may play.

    In a copy of the callback, ``training_env`` is None, and the targets play in that env as it was last seen.

    :param n_steps: The callback's ``eval_steps``
    """

    def __init__(self, training_env: VecEnv, n_steps: int) -> None:
        self.training_env: VecEnv | None = training_env
        self.n_steps = n_steps

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"training_env": None}

    @property
    def open_env(self) -> VecEnv | None:
        """The training env, unless it is closed. Users may still ask for an estimate after they have closed it."""
        env = self.training_env
        return None if env is None or getattr(env.unwrapped, "closed", False) else env

    @abstractmethod
    def job(self, situation: Situation) -> Playing | None:
        """Give what should be played now, if anything."""

    def begin(self, model: Any) -> None:  # noqa: B027
        """Note that a ``learn()`` begins."""

    def earn(self, model: Any) -> None:  # noqa: B027
        """Note the training since the last call."""

    def charge(self, job: Playing, outcome: Outcome, situation: Situation) -> None:  # noqa: B027
        """Note what a report's job has cost."""

    def is_saving_up(self, situation: Situation) -> bool:
        """Say whether a report that got no job should wait until its episodes can be afforded."""
        return False

    def _job(self, targets: list[Target], situation: Situation, env: VecEnv | EnvMaker, in_rounds: bool) -> Playing:
        measures: dict[str, list[Settings]] = {}
        for target in targets:
            measures.setdefault(target.name, []).append(target.settings)
        longest: float = max(_OUTLASTING * situation.lengths.longest, self.n_steps)
        if not (situation.lengths.longest or targets[0].settings.time_limit):
            # The task may never end, and then more starts are worth more than a long wait for a return.
            longest = min(longest, longest_useful_episode(targets[0].settings))
        policies = {target.name: target.policy for target in targets}
        return Playing(policies, measures, env, situation.seed, longest, self.n_steps, in_rounds)


class NamedEnv(EvalEnv):
    """An env that the user has named. It may differ from the training env, so every estimate comes from it.

    :param is_sent: The jobs go to another process, so each needs a copy of it
    """

    def __init__(self, given: AnyEnv, training_env: VecEnv, n_steps: int, is_sent: bool) -> None:
        super().__init__(training_env, n_steps)
        self.is_sent = is_sent
        self.moments = _moments(training_env)
        made = given() if callable(given) else given
        self.env = environments.vectorized("eval_env", made)
        if not isinstance(made, VecEnv):
            self.env = copying.wrapped_like(training_env, self.env)
        if environments.shares_envs(self.env, training_env):
            raise ValueError("eval_env must not be the training env, whose episodes it would break; try 'auto'")
        if self.moments and {len(own) for own in map_envs(self.env, single_env.observation_moments)} != {
            len(self.moments)
        }:
            raise ValueError(
                "the training env is wrapped in NormalizeObservation, and eval_env is not; pass 'auto', or an env "
                "with that wrapper, which then gets the training env's statistics"
            )
        if is_sent:
            copying.check_background_copy(self.env)

    def check(self, targets: dict[str, Target]) -> None:
        """Raise unless every target can play here."""
        both = raw.observation_space(self.env), self.env.action_space
        for name, target in targets.items():
            if isinstance(target.policy, StandIn):
                raise ValueError(f"target {name!r} cannot be rolled out in eval_env; pass 'auto' or leave it out")
            conversion.bound(f"eval_env: target {name!r}", target.policy, *both)

    def job(self, situation: Situation) -> Playing:
        if self.moments:
            self.moments = self.moments if self.open_env is None else _moments(self.open_env)
            map_envs(self.env, partial(single_env.set_observation_moments, self.moments))
        env = copying.whole_copy(self.env) if self.is_sent else self.env
        return self._job([target for target, _ in situation.found], situation, env, resets_late(self.env))


def _moments(env: VecEnv) -> list[RunningMeanStd]:
    """Give the statistics of Gymnasium's NormalizeObservation wrappers, which are really part of the policy."""
    return next(iter(map_envs(env, single_env.observation_moments)), [])


class OneCopy(EvalEnv):
    """A single copy of the user's own env, for ``eval_env="auto"``. Several copies might repeat one another.

    The env may change, so each job has a new copy.
    """

    def __init__(self, training_env: VecEnv, n_steps: int) -> None:
        super().__init__(training_env, n_steps)
        self.make = copying.copy_of(_AUTO, training_env)

    def job(self, situation: Situation) -> Playing | None:
        if not (targets := _lacking(situation, max(int(self.n_steps / situation.lengths.mean), 2))):
            return None
        if self.open_env is not None:
            self.make = copying.copy_of(_AUTO, self.open_env, tried=False)
        return self._job(targets, situation, self.make, False)


class ManyCopies(EvalEnv):
    """Copies of an env that is safe to copy, which play side by side.

    :param budget: None for ``eval_env="auto"``, which plays for about ``n_steps`` at every report
    """

    def __init__(self, training_env: VecEnv, n_steps: int, budget: Budget | None) -> None:
        super().__init__(training_env, n_steps)
        self.budget = budget
        self.copies = copying.Copies.of(_AUTO, training_env, [0], tried=True)

    def job(self, situation: Situation) -> Playing | None:
        if not (targets := _lacking(situation, FEWEST_EPISODES)):
            return None
        limits: dict[str, Any] = {}
        if self.budget is not None and situation.occasion is not Occasion.REQUEST:
            policies, guess = {target.name: target.policy for target in targets}, situation.lengths
            if not (n_episodes := self.budget.affordable(policies, guess, situation.occasion is Occasion.LAST_REPORT)):
                return None
            # The episodes may turn out far longer than before.
            length = max(self.budget.lengths.get(name, guess).mean for name in policies)
            limits = {"n_episodes": n_episodes, "n_steps": math.ceil(2 * n_episodes * length)}
        if (env := self.open_env) is not None:
            # The envs may be unlike, so each has the same chance of being copied.
            chosen = np.random.default_rng(situation.seed).permutation(env.num_envs)[:N_COPIES]
            self.copies = copying.Copies.of(_AUTO, env, chosen.tolist())
        return replace(self._job(targets, situation, partial(self.copies.side_by_side, N_COPIES), True), **limits)

    def begin(self, model: Any) -> None:
        if self.budget is not None:
            self.budget.begin(model, model.get_env())

    def earn(self, model: Any) -> None:
        if self.budget is not None:
            self.budget.earn(model)

    def charge(self, job: Playing, outcome: Outcome, situation: Situation) -> None:
        if self.budget is not None:
            self.budget.lengths |= outcome.lengths
            n_episodes = max(outcome.n_episodes.values(), default=job.n_episodes)
            self.budget.credit -= self.budget.work(job.policies, n_episodes, situation.lengths)

    def is_saving_up(self, situation: Situation) -> bool:
        return situation.occasion is Occasion.REPORT and bool(_lacking(situation, FEWEST_EPISODES))


class EvalEnvArguments(NamedTuple):
    """The callback's arguments that say where and how targets play."""

    eval_env: AnyEnv | Literal[False] | None
    eval_steps: int
    background: bool

    def opened(self, training_env: VecEnv, budget: Budget) -> EvalEnv | None:
        """Make the place where targets play, or give None if no episode may be played."""
        given, n_steps = self.eval_env, self.eval_steps
        if given is False:
            return None
        if given is not None and not (isinstance(given, str) and given == "auto"):
            return NamedEnv(given, training_env, n_steps, self.background)
        if not copying.is_safe_to_copy(training_env):
            return None if given is None else OneCopy(training_env, n_steps)
        try:
            return ManyCopies(training_env, n_steps, budget if given is None else None)
        except ValueError:
            # The user has not asked for episodes, so this must not stop their training.
            if given is None:
                return None
            raise
