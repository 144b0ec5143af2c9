"""What an evaluator needs from a policy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space

Memory = dict[int, Any]
"""What a policy remembers between calls, by env."""


@dataclass(frozen=True)
class Context:
    """What a policy may need beyond the observations. Rows of one env are in time order.

    :param memory: The caller owns it
    :param ages: The steps since each row's episode began; −1 if unknown
    """

    action_masks: Array | None = None
    env_indices: Array | None = None
    episode_starts: Array | None = None
    memory: Memory = field(default_factory=dict)
    ages: Array | None = None


NO_CONTEXT = Context()
MOST_CHANCES = 2**22
"""The probabilities that one call of a policy may have to hold: 32 MiB."""


class Policy(ABC):
    """Subclass this to evaluate a policy of your own."""

    model: Any = None
    """The SB3 model behind the policy, if there is one."""

    @property
    def spaces(self) -> tuple[Space, Space] | None:
        """The observation and action spaces that it was made for, if it knows them."""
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
        """What its estimates should say about how it was run."""
        return None

    @abstractmethod
    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        """One action for each observation, drawn with ``rng`` alone."""

    @abstractmethod
    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        """The log-probability, or log-density, of each action. NaN where there is no density."""

    def probabilities_of_all(self, observations: Batch, action_space: Space, masks: Array | None = None) -> Array:
        """The chance of every action of a finite space, as (observations, actions), for a Markov policy."""
        n_actions, n_rows = int(spaces.size(action_space)), spaces.length(observations)
        log_probs = np.empty((n_rows, n_actions))
        # Each call may work out every action's chance for each of its rows.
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
        """A number that changes when the policy does."""
        return 0

    def bind(self, observation_space: Space, action_space: Space) -> "Policy":
        """The policy as it acts in these spaces. Raises ValueError if they do not fit."""
        return self


def action_probabilities(policy: Policy, observation_space: Space, action_space: Space, states: Array) -> Array:
    """The (len(states), n_actions) table of a Markov policy on finite spaces."""
    observations = spaces.unpack(observation_space, spaces.from_indices(observation_space, states))
    return policy.probabilities_of_all(observations, action_space)
