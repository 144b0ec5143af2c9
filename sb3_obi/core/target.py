"""A policy under evaluation, with what every estimator needs to know about the job."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Steps
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies.base import Context, Memory, Policy
from sb3_obi.policies.stand_ins import LoggedBehavior

MAX_STATES, MAX_PRODUCT_STATES, MAX_ACTIONS = 1_000_000, 20_000, 4096


def can_count(observation_space: Space, action_space: Space) -> bool:
    """Whether the spaces are finite, and small enough for states to recur."""
    most_states = MAX_PRODUCT_STATES if observation_space.shape != () else MAX_STATES
    return spaces.size(observation_space) <= most_states and spaces.size(action_space) <= MAX_ACTIONS


@dataclass(frozen=True)
class Target:
    name: str
    policy: Policy
    observation_space: Space
    action_space: Space
    settings: Settings
    weights: Weights

    @cached_property
    def countable(self) -> bool:
        return can_count(self.observation_space, self.action_space)

    def stamp(self) -> int:
        """Stands for this target as it is now."""
        return zlib.crc32(f"{self.name}/{self.policy.fingerprint()}".encode())

    def log_probs(self, observations: Array, actions: Array, context: Context) -> Array:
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

    def discounts(self, steps: Steps) -> Array:
        """γ, or 0 where no reward that counts can follow."""
        if self.settings.gamma == 1:
            return np.asarray(~steps.terminated & (steps.times + 1 < self.settings.time_scale), dtype=float)
        return np.asarray(float(self.settings.gamma) * ~steps.terminated)
