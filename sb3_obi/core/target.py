"""A policy under evaluation, with what every estimator needs to know about the job."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from gymnasium.spaces import Box, Discrete

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.memo import Memo
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Steps
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies.base import MOST_CHANCES, Context, Memory, Policy
from sb3_obi.policies.stand_ins import LoggedBehavior

MAX_STATES, MAX_PRODUCT_STATES, MAX_ACTIONS = 1_000_000, 20_000, 4096


def can_count(observation_space: Space, action_space: Space) -> bool:
    """Whether the spaces are finite, and small enough for states to recur."""
    most_states = MAX_PRODUCT_STATES if observation_space.shape != () else MAX_STATES
    return spaces.size(observation_space) <= most_states and spaces.size(action_space) <= MAX_ACTIONS


@dataclass(frozen=True)
class Target:
    """:param n_targets: How many share the limits on memory"""

    name: str
    policy: Policy
    observation_space: Space
    action_space: Space
    settings: Settings
    weights: Weights
    n_targets: int = 1
    memo: Memo = field(default_factory=Memo, compare=False)

    @cached_property
    def countable(self) -> bool:
        return can_count(self.observation_space, self.action_space)

    @cached_property
    def n_actions(self) -> int:
        """For finite spaces."""
        return int(spaces.size(self.action_space))

    @cached_property
    def _most_rows(self) -> int:
        """For one call of the policy, which may work out every action's chance for each row."""
        return max(MOST_CHANCES // (self.n_actions if isinstance(self.action_space, Discrete) else 1), 1)

    def probabilities(self, observations: Array, masks: Array | None = None) -> Array:
        """The chance of every action of a finite space, as (observations, actions)."""
        batch = spaces.unpack(self.observation_space, observations)
        return self.policy.probabilities_of_all(batch, self.action_space, masks)

    def stamp(self) -> int:
        """Stands for this target as it is now."""
        return self.memo.stamp(self._stamp) if self.memo.is_held else self._stamp()

    def _stamp(self) -> int:
        return zlib.crc32(f"{self.name}/{self.policy.fingerprint()}".encode())

    def log_probs(self, observations: Array, actions: Array, context: Context) -> Array:
        if not (self.memo.is_held and len(actions)):
            return self._log_probs(observations, actions, context)
        # This drops what the memo has from an earlier policy.
        self.stamp()
        of_rows = context.action_masks, context.env_indices, context.episode_starts, context.ages
        masks, envs, starts, ages = of_rows

        def work_out(rows: Array | slice) -> Array:
            masks, envs, starts, ages = (None if column is None else column[rows] for column in of_rows)
            return self._log_probs(
                observations[rows], actions[rows], Context(masks, envs, starts, context.memory, ages)
            )

        def inputs(*columns: Array | None) -> list[Array]:
            return [observations, actions, *(column for column in columns if column is not None)]

        if not self.policy.markov:
            return self.memo.as_a_whole(inputs(masks, envs, starts, ages), context.memory, work_out)
        # Each env may have its own action noise.
        return self.memo.by_row(inputs(envs if isinstance(self.action_space, Box) else masks), work_out)

    def _log_probs(self, observations: Array, actions: Array, context: Context) -> Array:
        if self.policy.markov and len(actions) > (most := self._most_rows):
            columns = context.action_masks, context.env_indices, context.episode_starts, context.ages
            parts = []
            for rows in (slice(first, first + most) for first in range(0, len(actions), most)):
                masks, envs, starts, ages = (None if column is None else column[rows] for column in columns)
                parts.append(self._log_probs(observations[rows], actions[rows], Context(masks, envs, starts, {}, ages)))
            return np.concatenate(parts)
        batch = spaces.unpack(self.observation_space, observations)
        log_probs = np.asarray(self.policy.log_prob(batch, actions, context), dtype=np.float64)
        if log_probs.shape != (len(actions),):
            raise ValueError(f"log_prob must return shape ({len(actions)},), got {log_probs.shape}")
        return log_probs

    def ratios(self, steps: Steps, stamp: int, memory: Memory, behavior: Array | None = None) -> Array:
        """ρ for each step: 1 where the target itself acted, NaN where there is no valid ratio."""
        if isinstance(self.policy, LoggedBehavior):
            return np.ones(len(steps))
        behavior = steps.log_probs if behavior is None else behavior
        own = steps.actors == stamp
        if (own.all() and self.policy.markov) or np.isnan(behavior).all():
            return np.where(own, 1.0, np.nan)
        context = Context(steps.masks, steps.envs, steps.times == 0, memory, steps.times)
        ratios = np.exp(self.log_probs(steps.observations, steps.actions, context) - behavior)
        ratios[own] = 1.0
        return np.asarray(ratios)

    def ratios_of_parts(self, parts: list[Steps]) -> Array:
        """They follow one another. Joining them first would copy any images."""
        stamp, memory = self.stamp(), Memory()
        return np.concatenate([np.zeros(0), *(self.ratios(part, stamp, memory) for part in parts)])

    def discounts(self, steps: Steps) -> Array:
        """γ, or 0 where no reward that counts can follow."""
        if self.settings.gamma == 1:
            return np.asarray(~steps.terminated & (steps.times + 1 < self.settings.time_scale), dtype=float)
        return np.asarray(float(self.settings.gamma) * ~steps.terminated)
