"""Play a target's episodes in every member of the learned model."""

import math

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.target import Target
from sb3_obi.estimators.model.dynamics import Dynamics
from sb3_obi.estimators.model.networks import N_PAIRS
from sb3_obi.estimators.model.sample import inputs_of
from sb3_obi.policies.base import Context, Memory

STARTS_PER_MEMBER = 64
"""The episodes that each member plays or replays at once. More would lower the noise, and slow every report."""
_MARGIN = 0.05
"""The share of each coordinate's range by which an episode may pass the data's extremes, since real ones also do."""


class Simulation:
    """Episodes that can be run further, so that the value and the return share them. Arrays are (members, episodes).

    ``starts`` says which start each episode has, and the two members of a pair have the same. ``left_at`` is the step
    at which an episode went beyond the data, if it did. The three lists have an entry for each step, and ``visited``
    holds a sample of that step's inputs.

    :param is_corrected: As for ``Dynamics.step``
    """

    def __init__(self, dynamics: Dynamics, target: Target, starts: Array, is_corrected: bool) -> None:
        self.dynamics = dynamics
        self.target = target
        self.is_corrected = is_corrected
        n_each = min(len(starts), max(STARTS_PER_MEMBER, math.ceil(len(starts) / N_PAIRS)))
        self.starts = np.tile(np.resize(np.arange(len(starts)), (N_PAIRS, n_each)), (2, 1))
        self.states = starts[self.starts].astype(np.float64)
        self.inputs = np.zeros((*self.starts.shape, dynamics.sample.inputs.shape[1]))
        self.running = np.ones(self.starts.shape, bool)
        self.left_at = np.full(self.starts.shape, np.inf)
        self.rewards: list[Array] = []
        self.was_running: list[Array] = []
        self.visited: list[Array] = []
        # Every target draws the same numbers, so that their noise cancels in a difference.
        self.rng, self.picks, self.noise = (np.random.default_rng([target.weights.seed, k]) for k in (5, 6, 7))
        self.memory: Memory = {}

    def run(self, n_steps: int) -> None:
        """Continue the episodes until they have this many steps, or have all stopped."""
        low, high = self.dynamics.sample.inputs.min(axis=0), self.dynamics.sample.inputs.max(axis=0)
        margin = _MARGIN * (high - low) + 1e-6 * abs(high)
        while (age := len(self.rewards)) < n_steps and self.running.any():
            rows = np.flatnonzero(self.running)
            states = self.states[self.running]
            context = Context(None, rows, np.full(len(rows), not age), self.memory, np.full(len(rows), age))
            actions = self.target.policy.sample(states.astype(self.target.observation_space.dtype), self.rng, context)
            self.inputs[self.running] = inputs = inputs_of(self.target, states, actions)
            self.visited.append(self.picks.choice(inputs, STARTS_PER_MEMBER))
            beyond = rows[~((inputs >= low - margin) & (inputs <= high + margin)).all(axis=1)]
            self.left_at.flat[beyond] = age
            self.running.flat[beyond] = False
            self.was_running.append(self.running.copy())
            self.states, rewards, ends = self.dynamics.step(self.inputs, self.noise, self.is_corrected)
            self.rewards.append(np.where(self.running, rewards, 0))
            self.running &= ~ends
