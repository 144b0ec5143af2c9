"""The target "behavior"."""

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.spaces import Batch


class LoggedBehavior(Policy):
    """Whatever chose the actions in the data. Its ratios are 1, so it needs no probabilities and assumes nothing."""

    @property
    def markov(self) -> bool:
        return False

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        raise ValueError("the target 'behavior' is whatever made the data, so it needs a log, or behavior= to be given")

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        return np.full(len(actions), np.nan)
