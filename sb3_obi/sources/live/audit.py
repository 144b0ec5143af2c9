"""Check, as a model trains, that it acts as we take it to."""

import numpy as np
from gymnasium.spaces import Box

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.policies.base import Context, Memory
from sb3_obi.policies.distributions import Bounds, Distribution
from sb3_obi.policies.sb3 import networks
from sb3_obi.policies.sb3.acting import ActingPolicy

_FIRST_STEPS, _EVERY, _EVERY_TIMESTEPS = 8, 256, 1024
_FIRST_BATCHES, _EVERY_BATCHES = 64, 64
_BEYOND_DOUBT = 6.0
"""Standard errors, for a sum that is looked at after every step."""


def next_after(n_steps: int, n_envs: int) -> int:
    """The step at which an on-policy algorithm is next checked."""
    every = max(_EVERY, _EVERY_TIMESTEPS // n_envs)
    return n_steps + 1 if n_steps < _FIRST_STEPS else n_steps + every - n_steps % every


def is_spot_check(n_batches: int) -> bool:
    """Whether to run a Q-network on this batch of steps even if the model has not been seen to explore in it."""
    return n_batches <= _FIRST_BATCHES or n_batches % _EVERY_BATCHES == 0


def log_probs_agree(acting: ActingPolicy, step: sb3_internals.EnvStep, handed: Array) -> bool:
    """For an on-policy algorithm: whether ours are those that SB3 has handed us, where clipping changes neither."""
    model, n_envs, memory = acting.model, len(handed), Memory()
    if model.use_sde:
        return True
    if networks.is_recurrent(model.policy):
        memory = sb3_internals.last_lstm_states(model)
    context = Context(step.action_masks, np.arange(n_envs), sb3_internals.last_episode_starts(model), memory)
    actions = np.reshape(step.actions, (n_envs, -1))
    ours = acting.distribution(sb3_internals.last_observations(model), context).log_prob(actions)
    compared = ~np.isnan(ours)
    if isinstance(model.action_space, Box):
        compared &= (np.abs(Bounds.of(model.action_space).to_unit(actions)) < 0.999).all(axis=1)
    return bool((np.abs(ours - handed) <= 1e-3 * (1 + np.abs(handed)))[compared].all())


class Typicality:
    """An off-policy algorithm hands us no probabilities, but its actions should be as likely as draws from ours."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        # A few events are no evidence.
        self.total, self.variance = 0.0, 4.0

    def add_draws(self, distribution: Distribution, log_probs: Array, wanted: Array) -> None:
        """Each step counts by the sign of its difference from a draw, which has even odds."""
        signs = np.nan_to_num(np.sign(log_probs - distribution.log_prob(distribution.sample(self.rng))))[wanted]
        self.total += signs.sum()
        self.variance += signs @ signs

    def add_choices(self, off_greedy: Array, chances: Array) -> None:
        """By step. All envs explore on one coin, and rounding breaks a tie the other way once in a while."""
        self.total += off_greedy.sum() - chances.sum()
        self.variance += chances @ (1 - chances) + 1e-4 * len(chances)

    @property
    def fails(self) -> bool:
        return bool(abs(self.total) > _BEYOND_DOUBT * self.variance**0.5)
