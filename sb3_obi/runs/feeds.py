"""Feed an evaluator from an env."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_obi.common.spaces import Space
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import RETURN
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.estimators.scores.solution import SCORES
from sb3_obi.evaluator.choice import within_range
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Policy
from sb3_obi.policies.conversion import PolicyLike, Targets
from sb3_obi.policies.sb3.zoo import ZooRun
from sb3_obi.policies.stand_ins import LoggedBehavior
from sb3_obi.sources.live import environments, repeats, single_env
from sb3_obi.sources.live.asking import has_attribute
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.gymnasium_vectors import resets_late
from sb3_obi.sources.live.known_tables import table_checksum
from sb3_obi.sources.live.monitored import counts_each_life
from sb3_obi.sources.live.player import needs_masks
from sb3_obi.sources.live.raw import observation_space
from sb3_obi.sources.live.rollout import longest_episode, longest_useful_episode, play_round, roll_out
from sb3_obi.sources.live.rounds import Round, Rounds, first_seed

Actor = tuple[str, Policy]
"""With the name of the target that it is, if any."""

_MOST_ENVS, _EPISODES_PER_ENV = 32, 8
_STEPS_PER_TURN = 50_000
_REPEATS = (
    "The env takes no notice of its seed, so copies of it would repeat one another. One env played every episode."
)


def act(
    evaluator: Evaluator, actor: Actor, env: VecEnv, n_steps: int, rng: np.random.Generator, **options: Any
) -> Generator[None, None, None]:
    """Let one policy act, pausing after each batch. The options are those of ``roll_out``."""
    name, policy = actor
    policies = [policy, *(target.policy for target in evaluator.targets.values())]
    options |= {"scored": not name, "masked": needs_masks(env, policies)}
    evaluator.restart()
    with closing(roll_out(policy, env, n_steps, evaluator.settings, rng, **options)) as batches:
        for transitions in batches:
            evaluator.update(transitions, on_policy=name)
            yield


def tallied(evaluator: Evaluator, name: str, n_seeded: int | None, seed: int | None) -> Returns | None:
    target = evaluator.targets[name]
    actor = None if isinstance(target.policy, LoggedBehavior) else target.stamp()
    values = evaluator.tally.returns(actor, n_seeded) if evaluator.tally else None
    return (
        None
        if values is None
        else Returns(values, seed, evaluator.storage.episodes.endings.as_seen(target.settings).is_rate)
    )


def seeded_returns(evaluator: Evaluator, name: str, env: VecEnv, n_seeded: int | None, seed: int) -> Returns | None:
    """Those of the episodes that a target has played. Where each life is an episode, the lives have no seeds."""
    has_lives = has_attribute(env, single_env.GAME_OVER)
    in_lives = counts_each_life(env) if evaluator.settings.metric == RETURN else has_lives
    return tallied(evaluator, name, *(None, None) if in_lives or n_seeded is None else (n_seeded, seed))


def with_returns(estimate: Estimate, returns: Returns | None, n_episodes: int | None, evaluator: Evaluator) -> Estimate:
    """On just these episodes, the scores are their mean. Taken so, it has no bootstrap noise."""
    if returns is not None and len(estimate.replicates) and estimate.gain == "matrix":
        is_all = len(returns) == n_episodes and returns.seed is not None
        plain = is_all and estimate.estimator == SCORES and estimate.fit.runner_up is None
        if plain or (returns.is_binary and (is_all or not estimate.bounded)):
            fit = returns.mean(estimate.weights)
            if not (fit.refusal and evaluator.settings.finite_range):
                estimate = estimate.restated(fit=within_range(fit, evaluator.settings, evaluator.storage.episodes))
    return replace(estimate, returns=returns)


class EnvFeed:
    """Policies act in turns: those of ``behavior`` if there are any, and otherwise the targets."""

    def __init__(
        self,
        env: AnyEnv,
        behavior: Targets | None,
        n_steps: int,
        seed: int | None,
        batch_size: int,
        n_episodes: int | None = None,
    ) -> None:
        self.given, self.behavior, self.n_rows, self.seed, self.batch_size = env, behavior, n_steps, seed, batch_size
        self.n_episodes = n_episodes
        self.is_seeded = n_episodes is not None
        self.first_seed = first_seed(seed)
        self.n_played: dict[str, int] = {}
        self.n_episodes_done = 0
        self.make: Callable[[int], VecEnv] = partial(environments.vectorized, "env", env)
        self.env: VecEnv | None = None
        self.zoo_run: ZooRun | None = None
        self.behaviors: list[Policy] = []
        self.limits: dict[str, Any] = {}
        self.repeats = False

    def open(self, given: Mapping[str, PolicyLike]) -> dict[str, Policy]:
        """Make the env, and the targets. A model may borrow the env's statistics, or say what an id stands for."""
        if not isinstance(self.given, str):
            self.env = self.make(1)
        statistics = None if self.env is None else unwrap_vec_normalize(self.env)
        policies = {name: conversion.as_policy("target", policy, statistics) for name, policy in given.items()}
        acting = self.behavior.values() if isinstance(self.behavior, Mapping) else [self.behavior]
        self.behaviors = [conversion.as_policy("behavior", each, statistics) for each in acting if each is not None]
        if isinstance(self.given, str):
            self.zoo_run = conversion.zoo_run([*policies.values(), *self.behaviors])
            self.make = partial(self.zoo_run.make_env, self.given) if self.zoo_run else self.make
        self.env = self.env or self.make(1)
        self.limits = {"time_limit": environments.time_limit(self.env) or NO_LIMIT}
        if table_checksum(self.env) is not None:
            self.limits |= {"markov": True, "stationary": True}
        repeats.seed_apart(self.env)
        self.is_seeded |= resets_late(self.env)
        return policies

    def caveat_for(self, evaluator: Evaluator) -> str | None:
        return self.caveat_under(evaluator.settings)

    def caveat_under(self, settings: Settings) -> str | None:
        assert self.env is not None
        of_zoo = self.zoo_run.caveat(str(self.given)) if self.zoo_run else None
        remarks = environments.reward_caveat(self.env, settings.metric), of_zoo, _REPEATS * self.repeats
        return " ".join(filter(None, remarks)) or None

    def returns(self, evaluator: Evaluator, name: str) -> Returns | None:
        """Those of the episodes that this target has played."""
        assert self.env is not None
        return seeded_returns(evaluator, name, self.env, self.n_played.get(name), self.first_seed)

    def spaces(self, policies: Mapping[str, Policy]) -> tuple[Space, Space]:
        assert self.env is not None
        return observation_space(self.env), self.env.action_space

    def close(self) -> None:
        if self.env is not None:
            environments.close_if_made(self.given, self.env)

    def actors(self, evaluator: Evaluator) -> list[Actor]:
        if self.behavior is None:
            return [(name, target.policy) for name, target in evaluator.targets.items()]
        return [("", conversion.bound("behavior", policy, *self.spaces({}))) for policy in self.behaviors]

    def longest_episode(self, evaluator: Evaluator) -> float:
        return min(evaluator.settings.time_limit or math.inf, longest_useful_episode(evaluator.settings))

    def widened(self, n_envs: float) -> VecEnv:
        """About so many copies, if the env was given by its id and they would play episodes of their own."""
        assert self.env is not None
        if isinstance(self.given, str) and (n_copies := int(min(n_envs, _MOST_ENVS))) > self.env.num_envs:
            self.repeats = self.repeats or repeats.copies_repeat(self.env, partial(self.make, 1))
            if not self.repeats:
                self.close()
                self.env = self.make(n_copies)
        return self.env

    def run(self, evaluator: Evaluator) -> Generator[None, None, None]:
        """Pauses after each batch."""
        return self._play_rounds(evaluator) if self.is_seeded else self._take_turns(evaluator)

    def progress(self, evaluator: Evaluator) -> int:
        """In episodes if their number was given, and otherwise in steps."""
        return self.n_episodes_done if self.n_episodes else evaluator.n_transitions

    def _take_turns(self, evaluator: Evaluator) -> Generator[None, None, None]:
        actors = self.actors(evaluator)
        n_turns = 1 if len(actors) == 1 else len(actors) * math.ceil(self.n_rows / len(actors) / _STEPS_PER_TURN)
        # Several envs share each forward pass, but each leaves its last episode unfinished.
        env = self.widened(self.n_rows / n_turns / self.longest_episode(evaluator) / _EPISODES_PER_ENV)
        rng = np.random.default_rng(None if self.seed is None else [self.seed, 1])
        for turn in range(n_turns):
            n_steps = (self.n_rows + turn) // n_turns
            yield from act(evaluator, actors[turn % len(actors)], env, n_steps, rng, batch_size=self.batch_size)

    def _play_rounds(self, evaluator: Evaluator) -> Generator[None, None, None]:
        """Each policy that acts plays whole episodes from the same seeds, until it has met either budget."""
        actors, settings = self.actors(evaluator), evaluator.settings
        share = self.n_rows // len(actors)
        # Few steps should be lost with a round that the budget cuts short.
        env = self.widened(
            min(share / self.longest_episode(evaluator) / _EPISODES_PER_ENV, (self.n_episodes or math.inf) / 2)
        )
        masked = needs_masks(env, [*(policy for _, policy in actors), *(t.policy for t in evaluator.targets.values())])
        n_left = [share] * len(actors)
        with Rounds(env, longest_episode(env, settings)) as rounds:
            for first in range(0, self.n_episodes or share, env.num_envs):
                last = min(first + env.num_envs, self.n_episodes or share)
                for index, (name, policy) in ((i, actor) for i, actor in enumerate(actors) if n_left[i] > 0):
                    round_ = Round(rounds, range(self.first_seed + first, self.first_seed + last))
                    evaluator.restart()
                    options = {"scored": not name, "masked": masked}
                    for transitions in play_round(policy, round_, settings, n_steps=n_left[index], **options):
                        evaluator.update(transitions, on_policy=name)
                        n_left[index] -= len(transitions)
                    self.n_played[name] = last if round_.is_over and n_left[index] > 0 else first
                self.n_episodes_done = last
                yield
                if not any(n_left):
                    return
