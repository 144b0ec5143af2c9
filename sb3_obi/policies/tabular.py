"""Policies given as tables."""

import copy
import zlib

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, distributions, whole_numbers
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import Categorical


class TabularPolicy(Policy):
    """A policy given by a table of action probabilities.

    :param probabilities: (n_states, n_actions), each row summing to one, or all zeros for a state in
        which no action is taken. The elements of product spaces are numbered in row-major order. For a log, a pandas
        DataFrame is matched to the states and actions by its labels
    """

    def __init__(self, probabilities: ArrayLike) -> None:
        self.probabilities = distributions("probabilities", probabilities, may_be_zero=True)
        self.frame = probabilities if hasattr(probabilities, "columns") else None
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
        """Return the table's row for each observation."""
        space = self._observation_space
        return spaces.to_indices(space, spaces.pack("observations", space, observations))

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        rows = self._rows(observations, context)
        check_acts(rows)
        chosen = Categorical([rows]).sample(rng)[:, 0]
        return spaces.from_indices(self._action_space, chosen)

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        chosen = spaces.to_indices(self._action_space, spaces.pack("actions", self._action_space, actions))
        if context.action_masks is not None:
            return Categorical([self._rows(observations, context)]).log_prob(chosen[:, None])
        pairs = self.states(observations) * self.probabilities.shape[1] + chosen
        return np.asarray(self._log_probabilities.take(pairs))

    def _rows(self, observations: Batch, context: Context) -> Array:
        return allowed(self.probabilities[self.states(observations)], context.action_masks)

    def fingerprint(self) -> int:
        return self._fingerprint


class ActionTable(Policy):
    """A policy given by one action for each state. ``bind`` turns it into a table of probabilities."""

    def __init__(self, actions: ArrayLike) -> None:
        self.actions = whole_numbers("the array of actions", actions, 0, 2**31)

    def bind(self, observation_space: Space, action_space: Space) -> TabularPolicy:
        n_states, n_actions = spaces.size(observation_space), spaces.size(action_space)
        if len(self.actions) != n_states or not self.actions.max() < n_actions < np.inf:
            raise ValueError(
                f"an array of actions needs one of {action_space} for each state of {observation_space}, but it has "
                f"{len(self.actions):,}, up to {self.actions.max()}. For one for each row of a log, use Column"
            )
        return TabularPolicy(self.actions[:, None] == np.arange(n_actions)).bind(observation_space, action_space)

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        return np.asarray(self.actions[observations])

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        return np.where(self.actions[observations] == actions, 0.0, -np.inf)


def allowed(rows: Array, masks: Array | None) -> Array:
    """Return probabilities restricted to the allowed actions, or uniform over them if they all had zero."""
    if masks is None:
        return rows
    rows = (rows + 1e-300) * masks
    return np.asarray(rows / rows.sum(axis=1, keepdims=True))


def check_acts(rows: Array) -> None:
    """Raise if any row of probabilities is all zeros."""
    if not rows.any(axis=1).all():
        raise ValueError("the policy has no action for a state that it has reached: its probabilities there are all 0")
