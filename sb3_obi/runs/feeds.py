"""Feed an evaluator with the steps of policies that act in an env, in this process."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import RETURN
from sb3_obi.core.returns import Returns
from sb3_obi.estimators.scores.return_recorder import ReturnRecorder
from sb3_obi.estimators.scores.solution import SCORES
from sb3_obi.evaluator.choice import within_range
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Policy
from sb3_obi.policies.stand_ins import LoggedBehavior
from sb3_obi.runs.env_runner import EnvRunner
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.env_access import has_attribute
from sb3_obi.sources.live.gymnasium_vectors import resets_late
from sb3_obi.sources.live.monitored import counts_each_life
from sb3_obi.sources.live.rollout import longest_episode, longest_useful_episode, needs_masks, play_round, roll_out
from sb3_obi.sources.live.rounds import Round, Rounds

Actor = tuple[str, Policy]
"""A policy that acts, after the name of the target that it is. The name is empty if it is no target."""
Progress = Generator[Any, None, None]
"""Feeds an evaluator as it is iterated. After each batch it yields the number of seeded episodes played, if any."""

_EPISODES_PER_ENV = 8
"""An env gets enough steps for so many of the longest episodes, as its last one is left unfinished."""
LONGEST_TURN = 65_536
"""The most steps in a policy's turn or a worker's task, so that early estimates have data from every policy."""
REFIT_GROWTH = 1.05
"""A fit that steers a run is redone whenever the data have grown by this factor, so fits are few in a long run."""


def _needs_masks(env: VecEnv, evaluator: Evaluator, actors: list[Actor]) -> bool:
    return needs_masks(env, [policy for _, policy in actors] + [t.policy for t in evaluator.targets.values()])


def act(
    evaluator: Evaluator, actor: Actor, env: VecEnv, n_steps: int, rng: np.random.Generator, **options: Any
) -> Progress:
    """Feed the evaluator with ``n_steps`` steps of one policy. The options are those of ``roll_out``."""
    name, policy = actor
    masked = _needs_masks(env, evaluator, [actor])
    evaluator.restart()
    batches = roll_out(policy, env, n_steps, evaluator.settings, rng, scored=not name, masked=masked, **options)
    with closing(batches):
        for transitions in batches:
            evaluator.update(transitions, on_policy=name)
            yield


def play_seeds(
    evaluator: Evaluator, actors: list[Actor], env: VecEnv, seeds: range, n_steps: int, n_played: dict[str, int]
) -> Progress:
    """Feed the evaluator with an episode of each actor from each seed, until the actor has taken ``n_steps``.

    :param n_played: Is updated with the number of episodes that each actor has played in whole rounds
    """
    masked = _needs_masks(env, evaluator, actors)
    n_left = [n_steps] * len(actors)
    with Rounds(env, longest_episode(env, evaluator.settings)) as rounds:
        for first in range(0, len(seeds), env.num_envs):
            last = min(first + env.num_envs, len(seeds))
            for index, (name, policy) in enumerate(actors):
                if not n_left[index]:
                    continue
                round_ = Round(rounds, seeds[first:last])
                evaluator.restart()
                for transitions in play_round(
                    policy, round_, evaluator.settings, n_steps=n_left[index], scored=not name, masked=masked
                ):
                    evaluator.update(transitions, on_policy=name)
                    n_left[index] -= len(transitions)
                n_played[name] = last if round_.is_over and n_left[index] else first
            yield last
            if not any(n_left):
                return


def keep_returns(evaluator: Evaluator, targets_act: bool) -> None:
    """Make the evaluator keep each episode's return, if the data will hold episodes that a target played itself."""
    if targets_act or any(isinstance(target.policy, LoggedBehavior) for target in evaluator.targets.values()):
        evaluator.return_recorder = ReturnRecorder(evaluator.settings)


def recorded_returns(evaluator: Evaluator, name: str, n_seeded: int | None, seed: int | None) -> Returns | None:
    """Return the returns of the episodes that a target played itself, or None if they are no fair sample.

    :param n_seeded: How many were played from ``seed`` and the seeds after it, if they were seeded
    """
    target = evaluator.targets[name]
    actor = None if isinstance(target.policy, LoggedBehavior) else target.stamp()
    values = evaluator.return_recorder.returns(actor, n_seeded) if evaluator.return_recorder else None
    if values is None:
        return None
    return Returns(values, seed, evaluator.storage.episodes.endings.as_seen(target.settings).is_rate)


def seeded_returns(evaluator: Evaluator, name: str, env: VecEnv, n_seeded: int | None, seed: int) -> Returns | None:
    """Return the returns of the episodes that a target played in an env.

    Where each life of a game counts as an episode, the lives have no seeds of their own, and so cannot be paired.
    """
    has_lives = has_attribute(env, single_env.GAME_OVER)
    in_lives = counts_each_life(env) if evaluator.settings.metric == RETURN else has_lives
    if in_lives or n_seeded is None:
        return recorded_returns(evaluator, name, None, None)
    return recorded_returns(evaluator, name, n_seeded, seed)


def with_returns(estimate: Estimate, returns: Returns | None, n_episodes: int | None, evaluator: Evaluator) -> Estimate:
    """Attach the returns of whole episodes to an estimate, and use their own interval where that is the better one.

    If the episodes are all the data, the scores equal their mean, whose t interval has no bootstrap noise. Returns of
    0 and 1 have an exact binomial interval.

    :param n_episodes: How many episodes the data hold, if they hold only whole ones
    """
    if returns is not None and estimate.can_use_returns:
        is_all = len(returns) == n_episodes and returns.seed is not None
        is_mean = is_all and estimate.estimator == SCORES and estimate.fit.runner_up is None
        if is_mean or (returns.is_binary and (is_all or not estimate.bounded)):
            fit = returns.mean(estimate.weights)
            if not (fit.refusal and evaluator.settings.finite_range):
                estimate = estimate.restated(fit=within_range(fit, evaluator.settings, evaluator.storage.episodes))
    return replace(estimate, returns=returns)


@dataclass
class EnvFeed:
    """Feeds an evaluator from an env. The behaviour policies act in turns if there are any, and otherwise the targets.

    :param n_rows: The most steps that they take together
    :param n_episodes: The most episodes that each plays, if that is limited
    :param is_seeded: Whether each plays whole episodes from the same seeds, even without ``n_episodes``
    """

    runner: EnvRunner
    n_rows: int
    n_episodes: int | None
    batch_size: int
    is_seeded: bool = False
    n_played: dict[str, int] = field(default_factory=dict)

    def caveat_for(self, evaluator: Evaluator) -> str:
        return self.runner.caveat(evaluator.settings.metric)

    def returns(self, evaluator: Evaluator, name: str) -> Returns | None:
        """Return the returns of the episodes that this target has played."""
        return seeded_returns(evaluator, name, self.runner.env, self.n_played.get(name), self.runner.first_seed)

    def actors(self, evaluator: Evaluator) -> list[Actor]:
        behaviors = [("", conversion.bound("behavior", each, *self.runner.spaces)) for each in self.runner.behaviors]
        return behaviors or [(name, target.policy) for name, target in evaluator.targets.items()]

    def run(self, evaluator: Evaluator) -> Progress:
        """Feed the evaluator, pausing after each batch."""
        keep_returns(evaluator, targets_act=not self.runner.behaviors)
        actors = self.actors(evaluator)
        share = self.n_rows // len(actors)
        if self.is_seeded or self.n_episodes or resets_late(self.runner.env):
            n_seeds = self.n_episodes or share
            env = self.runner.vectorize(min(share / ample_steps(evaluator), n_seeds / 2))
            seeds = range(self.runner.first_seed, self.runner.first_seed + n_seeds)
            yield from play_seeds(evaluator, actors, env, seeds, share, self.n_played)
            return
        n_turns = 1 if len(actors) == 1 else len(actors) * math.ceil((share + 1) / LONGEST_TURN)
        env = self.runner.vectorize(self.n_rows / n_turns / ample_steps(evaluator))
        seed = evaluator.settings.seed
        rng = np.random.default_rng(None if seed is None else [seed, 1])
        for actor, n_steps in turns(actors, self.n_rows, n_turns):
            yield from act(evaluator, actor, env, n_steps, rng, batch_size=self.batch_size)


def ample_steps(evaluator: Evaluator) -> float:
    """Return the number of steps for one env beside which its last, unfinished episode is a small loss."""
    settings = evaluator.settings
    return _EPISODES_PER_ENV * min(settings.time_limit or math.inf, longest_useful_episode(settings))


def turns(actors: list[Actor], n_steps: int, n_turns: int) -> list[tuple[Actor, int]]:
    """Share the steps evenly among turns, and return each turn's actor and number of steps."""
    return [(actors[turn % len(actors)], (n_steps + turn) // n_turns) for turn in range(n_turns)]
