"""Check, as a model trains, that its actions agree with the probabilities that ``ActingPolicy`` gives them."""

import numpy as np
from gymnasium.spaces import Box

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.policies.base import Context
from sb3_obi.policies.distributions import Bounds, Distribution
from sb3_obi.policies.sb3 import networks
from sb3_obi.policies.sb3.acting import ActingPolicy

LOG_PROB_TOLERANCE = 1e-3
"""SB3 works out log-probabilities in float32, and a small standard deviation magnifies the rounding."""
_STANDARD_ERRORS = 6.0
"""The limit of ``ActionTest``. It is strict because the test is repeated throughout training."""


def log_probs_agree(acting: ActingPolicy, step: sb3_internals.EnvStep, theirs: Array) -> bool:
    """Return whether our log-probabilities of a step's actions equal an on-policy algorithm's own.

    Actions at a bound are skipped, because SB3 ignores clipping and we do not.
    """
    model, n_envs = acting.model, len(theirs)
    if model.use_sde:
        return True
    memory = sb3_internals.last_lstm_states(model) if networks.is_recurrent(model.policy) else {}
    context = Context(step.action_masks, np.arange(n_envs), sb3_internals.last_episode_starts(model), memory)
    actions = np.reshape(step.actions, (n_envs, -1))
    ours = acting.distribution(sb3_internals.last_observations(model), context).log_prob(actions)
    compared = ~np.isnan(ours)
    if isinstance(model.action_space, Box):
        compared &= (np.abs(Bounds.of(model.action_space).to_unit(actions)) < 0.999).all(axis=1)
    return bool((np.abs(ours - theirs) <= LOG_PROB_TOLERANCE * (1 + np.abs(theirs)))[compared].all())


class ActionTest:
    """A running test of whether an off-policy algorithm's actions could be draws from our distributions.

    Such an algorithm gives no probabilities to compare. So each step adds to ``total`` a term whose mean is zero if
    our distribution is right, and adds that term's variance to ``variance``.
    """

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.total = 0.0
        # Starting above zero keeps a few rare events from failing the test.
        self.variance = 4.0

    def add_continuous(self, distribution: Distribution, log_probs: Array) -> None:
        """Add +1 for each action that is likelier than a fresh draw, and −1 for each that is less likely."""
        signs = np.nan_to_num(np.sign(log_probs - distribution.log_prob(distribution.sample(self.rng))))
        self.total += signs.sum()
        self.variance += signs @ signs

    def add_epsilon_greedy(self, off_greedy: Array, chances: Array) -> None:
        """Add the excess of actions that were not the greedy one.

        :param off_greedy: The share of the envs that took such an action, by step. They all explore on the same coin
        :param chances: The probability of such an action, by step
        """
        self.total += off_greedy.sum() - chances.sum()
        # The last term allows for rounding, which breaks a tie the other way once in a while.
        self.variance += chances @ (1 - chances) + 1e-4 * len(chances)

    @property
    def fails(self) -> bool:
        return bool(abs(self.total) > _STANDARD_ERRORS * self.variance**0.5)
