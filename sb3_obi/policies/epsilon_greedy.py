"""The ε-greedy policy of a Q-table or a model."""

import copy
import os
import zlib

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_obi.common.arrays import Array, check_choice, check_real, finite
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import Categorical, epsilon_greedy
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.sb3.model import OPAQUE, ModelPolicy
from sb3_obi.policies.tabular import TabularPolicy


class EpsilonGreedy(Policy):
    """A policy that takes a uniformly random action with probability ``epsilon``, and otherwise the best one.

    >>> np.exp(EpsilonGreedy([[0, 1]], 0.2).log_prob([0, 0], [0, 1]))
    array([0.1, 0.9])

    :param q_table_or_model: An (n_states, n_actions) array, which is copied, or an SB3 model with Discrete
        actions, its path or its ModelPolicy. For a model without Q-values, the likeliest action is the best
    :param ties: "first" takes the lowest-numbered of the best actions, as ``argmax`` does; "uniform" picks
        one of them at random
    """

    source: ModelPolicy | TabularPolicy

    def __init__(
        self, q_table_or_model: ArrayLike | BaseAlgorithm | AnyPath | ModelPolicy, epsilon: float, ties: str = "first"
    ) -> None:
        check_real("epsilon", epsilon, lambda x: 0 <= x <= 1, "from 0 to 1")
        check_choice("ties", ties, ("first", "uniform"))
        self.epsilon, self.ties = float(epsilon), ties
        given = q_table_or_model
        if isinstance(given, BaseAlgorithm | str | os.PathLike | ModelPolicy):
            self.source = given if isinstance(given, ModelPolicy) else ModelPolicy(given, deterministic=True)
            self.model = self.source.model
            if not isinstance(self.source.model.action_space, Discrete):
                raise ValueError(f"EpsilonGreedy needs Discrete actions, got {self.source.model.action_space}")
            return
        self.q_table = finite("the Q-table", given).astype(np.float64)
        if self.q_table.ndim != 2 or not self.q_table.size:
            raise ValueError(f"the Q-table must have shape (n_states, n_actions), got {self.q_table.shape}")
        self.source = TabularPolicy(epsilon_greedy(self.q_table, epsilon, ties))

    @property
    def markov(self) -> bool:
        return self.source.markov

    @property
    def uses_masks(self) -> bool:
        return self.source.uses_masks

    @property
    def spaces(self) -> tuple[Space, Space] | None:
        return self.source.spaces

    def bind(self, observation_space: Space, action_space: Space) -> "EpsilonGreedy":
        bound = copy.copy(self)
        bound.source = self.source.bind(observation_space, action_space)
        if isinstance(self.source, ModelPolicy) and ModelPolicy(self.model, True, False).access == OPAQUE:
            raise ValueError(
                "EpsilonGreedy cannot tell this model's best action, which is random or has its own memory"
            )
        return bound

    def fingerprint(self) -> int:
        return zlib.crc32(repr((self.epsilon, self.ties)).encode(), self.source.fingerprint())

    def _distribution(self, observations: Batch, context: Context) -> Categorical:
        if isinstance(self.source, ModelPolicy):
            scores = self.source.scores(self.source.normalizer()(observations, context.ages), context)
        else:
            scores = self.q_table[self.source.states(observations)]
        return Categorical([epsilon_greedy(scores, self.epsilon, self.ties, context.action_masks)])

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        if isinstance(self.source, TabularPolicy) and context.action_masks is None:
            return self.source.sample(observations, rng)
        return self._distribution(observations, context).sample(rng)[:, 0]

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        if isinstance(self.source, TabularPolicy) and context.action_masks is None:
            return self.source.log_prob(observations, actions)
        return self._distribution(observations, context).log_prob(np.reshape(actions, (-1, 1)))
