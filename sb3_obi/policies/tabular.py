"""A policy given as a table."""

import copy
import zlib

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, distributions
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import Categorical


class TabularPolicy(Policy):
    """
    :param probabilities: (n_states, n_actions), each row summing to one. The elements of product spaces
        are numbered in row-major order
    """

    def __init__(self, probabilities: ArrayLike) -> None:
        self.probabilities = distributions("probabilities", probabilities)
        if self.probabilities.ndim != 2:
            raise ValueError(f"probabilities must have shape (n_states, n_actions), got {self.probabilities.shape}")
        self.probabilities.flags.writeable = False
        with np.errstate(divide="ignore"):
            self._log_probabilities = np.log(self.probabilities)
        self._fingerprint = zlib.crc32(self.probabilities.tobytes())
        self._observation_space: Space = Discrete(self.probabilities.shape[0])
        self._action_space: Space = Discrete(self.probabilities.shape[1])

    @property
    def spaces(self) -> tuple[Space, Space]:
        return self._observation_space, self._action_space

    def bind(self, observation_space: Space, action_space: Space) -> "TabularPolicy":
        sizes = (spaces.size(observation_space), spaces.size(action_space))
        if sizes != self.probabilities.shape:
            raise ValueError(
                f"its table has shape {self.probabilities.shape}, but {observation_space} and {action_space} "
                f"need one row per state and one column per action: {sizes}"
            )
        bound = copy.copy(self)
        bound._observation_space, bound._action_space = observation_space, action_space
        return bound

    def states(self, observations: Batch) -> Array:
        space = self._observation_space
        return spaces.to_indices(space, spaces.pack("observations", space, observations))

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        chosen = Categorical([self._rows(observations, context)]).sample(rng)[:, 0]
        return spaces.from_indices(self._action_space, chosen)

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        chosen = spaces.to_indices(self._action_space, spaces.pack("actions", self._action_space, actions))
        if context.action_masks is not None:
            return Categorical([self._rows(observations, context)]).log_prob(chosen[:, None])
        pairs = self.states(observations) * self.probabilities.shape[1] + chosen
        return np.asarray(self._log_probabilities.take(pairs))

    def _rows(self, observations: Batch, context: Context) -> Array:
        rows = self.probabilities[self.states(observations)]
        if context.action_masks is None:
            return np.asarray(rows)
        # Where the mask forbids all that the table would do, every allowed action is as likely.
        allowed = (rows + 1e-300) * context.action_masks
        return np.asarray(allowed / allowed.sum(axis=1, keepdims=True))

    def fingerprint(self) -> int:
        return self._fingerprint
