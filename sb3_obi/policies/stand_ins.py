"""The targets "behavior" and "optimal", whose values can be estimated although they cannot act."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy


class StandIn(Policy):
    """A target that names a value to estimate, but cannot choose actions."""

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        raise ValueError("the targets 'behavior' and 'optimal' cannot act: they need a log, or behavior= to be given")

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        return np.full(len(actions), np.nan)


class LoggedBehavior(StandIn):
    """The policy that chose the actions in the data. Its importance ratios are 1, so it needs no probabilities."""

    @property
    def markov(self) -> bool:
        return False


class Optimal(StandIn):
    """The policy with the highest value."""


BY_NAME = {"behavior": LoggedBehavior, "optimal": Optimal}
