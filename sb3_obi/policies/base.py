"""The interface through which an evaluator uses a policy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space

Memory = dict[int, Any]
"""The state that a policy carries from one call to the next, by env."""


@dataclass(frozen=True)
class Context:
    """What a policy may need to know about each row, besides its observation. The rows of one env are in time order.

    :param memory: The policy's state. The caller keeps it between calls, and the policy updates it in place
    :param ages: The steps since each row's episode began, or −1 if that is unknown
    """

    action_masks: Array | None = None
    env_indices: Array | None = None
    episode_starts: Array | None = None
    memory: Memory = field(default_factory=dict)
    ages: Array | None = None


NO_CONTEXT = Context()
MOST_CHANCES = 2**22
"""The most probabilities that one call of a policy is asked for, which limits its memory to 32 MiB."""


class Policy(ABC):
    """A way of choosing actions. Subclass this to evaluate a policy of your own."""

    model: Any = None
    """The SB3 model behind the policy, if there is one."""

    @property
    def spaces(self) -> tuple[Space, Space] | None:
        """The observation and action spaces that the policy was made for, if it knows them."""
        return None if self.model is None else (self.model.observation_space, self.model.action_space)

    @property
    def uses_masks(self) -> bool:
        """Whether rollouts should ask the env for ``action_masks()``."""
        return False

    @property
    def markov(self) -> bool:
        """Whether the action depends on the present observation alone."""
        return True

    @property
    def caveat(self) -> str | None:
        """A remark on how the policy was run, which its estimates show."""
        return None

    @abstractmethod
    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        """Return one action for each observation, drawing from no generator but ``rng``."""

    @abstractmethod
    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        """Return the log-probability or log-density of each action, or NaN where there is no density."""

    def probabilities_of_all(self, observations: Batch, action_space: Space, masks: Array | None = None) -> Array:
        """Return a Markov policy's probability of every action of a finite space, as (observations, actions)."""
        n_actions, n_rows = int(spaces.size(action_space)), spaces.length(observations)
        log_probs = np.empty((n_rows, n_actions))
        # Each observation is repeated for every action, and the policy may work out all probabilities for each repeat.
        per_call = max(MOST_CHANCES // n_actions**2, 1)
        for first in range(0, n_rows, per_call):
            rows = np.arange(first, min(first + per_call, n_rows)).repeat(n_actions)
            actions = spaces.from_indices(action_space, np.arange(len(rows)) % n_actions)
            context = Context(None if masks is None else masks[rows])
            log_probs[rows[::n_actions]] = np.reshape(
                self.log_prob(spaces.take(observations, rows), actions, context), (-1, n_actions)
            )
        return np.exp(log_probs)

    def fingerprint(self) -> int:
        """Return a number that changes when the policy does."""
        return 0

    def bind(self, observation_space: Space, action_space: Space) -> "Policy":
        """Return the policy as it acts in these spaces, or raise ValueError if it does not fit them."""
        return self


def action_probabilities(policy: Policy, observation_space: Space, action_space: Space, states: Array) -> Array:
    """Return a Markov policy's probabilities in the states with these numbers, as (states, actions)."""
    observations = spaces.unpack(observation_space, spaces.from_indices(observation_space, states))
    return policy.probabilities_of_all(observations, action_space)
