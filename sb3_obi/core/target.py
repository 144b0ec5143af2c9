"""A policy under evaluation, with what every estimator needs to know about the job."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from gymnasium.spaces import Discrete

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.ratio_cache import RatioCache
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies.base import MOST_CHANCES, Context, Memory, Policy
from sb3_obi.policies.stand_ins import LoggedBehavior

MAX_STATES = 1_000_000
"""The counts keep a few arrays with an entry for each state of a Discrete space."""
MAX_PRODUCT_STATES = 20_000
"""A larger product of spaces is usually a vector of readings, whose states seldom recur."""
MAX_ACTIONS = 4096
"""The counts ask the target for the chance of every action in every state that they have met."""


def can_count(observation_space: Space, action_space: Space) -> bool:
    """Say whether the spaces are finite, and small enough for states to recur."""
    most_states = MAX_PRODUCT_STATES if observation_space.shape != () else MAX_STATES
    return spaces.size(observation_space) <= most_states and spaces.size(action_space) <= MAX_ACTIONS


@dataclass(frozen=True)
class Target:
    """A named policy, with the spaces, settings and bootstrap weights of its evaluation.

    :param n_targets: How many targets share the limits on memory
    :param cache: Keeps the ratios of a policy that is dear to run
    """

    name: str
    policy: Policy
    observation_space: Space
    action_space: Space
    settings: Settings
    weights: Weights
    n_targets: int = 1
    cache: RatioCache | None = field(default=None, compare=False)

    @cached_property
    def countable(self) -> bool:
        return can_count(self.observation_space, self.action_space)

    @cached_property
    def n_actions(self) -> int:
        """The number of actions in a finite space."""
        return int(spaces.size(self.action_space))

    @cached_property
    def _most_rows(self) -> int:
        """The rows for one call of the policy, which may work out every action's chance for each of them."""
        return max(MOST_CHANCES // (self.n_actions if isinstance(self.action_space, Discrete) else 1), 1)

    def probabilities(self, observations: Array, masks: Array | None = None) -> Array:
        """Give the chance of every action of a finite space, as (observations, actions)."""
        batch = spaces.unpack(self.observation_space, observations)
        return self.policy.probabilities_of_all(batch, self.action_space, masks)

    def stamp(self) -> int:
        """Give a number that identifies this target as it is now, and that changes when its weights do."""
        return zlib.crc32(f"{self.name}/{self.policy.fingerprint()}".encode())

    def log_probs(self, observations: Array, actions: Array, context: Context) -> Array:
        """Give the policy's log-probability of each action, from packed observations."""
        if self.policy.markov and len(actions) > (most := self._most_rows):
            columns = context.action_masks, context.env_indices, context.episode_starts, context.ages
            parts = []
            for rows in (slice(first, first + most) for first in range(0, len(actions), most)):
                masks, envs, starts, ages = (None if column is None else column[rows] for column in columns)
                parts.append(self.log_probs(observations[rows], actions[rows], Context(masks, envs, starts, {}, ages)))
            return np.concatenate(parts)
        batch = spaces.unpack(self.observation_space, observations)
        log_probs = np.asarray(self.policy.log_prob(batch, actions, context), dtype=np.float64)
        if log_probs.shape != (len(actions),):
            raise ValueError(f"log_prob must return shape ({len(actions)},), got {log_probs.shape}")
        return log_probs

    def ratios(self, steps: Steps, stamp: int, memory: Memory, behavior: Array | None = None) -> Array:
        """Give each step's importance ratio ρ. It is 1 where the target itself acted, and NaN where it is unknown.

        :param memory: The policy's state before these steps, which is updated
        :param behavior: Log-probabilities to use in place of those that the steps hold
        """
        if self.cache is None or behavior is not None or not self.policy.markov:
            return self._ratios(steps, stamp, memory, behavior)
        return self.cache.get(stamp, [steps], False, lambda: self._ratios(steps, stamp, memory, None))

    def _ratios(self, steps: Steps, stamp: int, memory: Memory, behavior: Array | None) -> Array:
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
        """Give the ratios of batches that follow one another. Joining the batches first would copy any images."""
        stamp = self.stamp()

        def work_out() -> Array:
            memory = Memory()
            return np.concatenate([np.zeros(0), *(self.ratios(part, stamp, memory) for part in parts)])

        # The ratios of a policy with memory depend on the earlier batches, so they are cached as a whole.
        return work_out() if self.cache is None or self.policy.markov else self.cache.get(stamp, parts, True, work_out)

    def discounts(self, steps: Steps) -> Array:
        """Give each step's discount. It is γ, or 0 where no reward that counts can follow."""
        if self.settings.gamma == 1:
            return np.asarray(~steps.terminated & (steps.times + 1 < self.settings.time_scale), dtype=float)
        return np.asarray(float(self.settings.gamma) * ~steps.terminated)
