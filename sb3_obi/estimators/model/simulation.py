"""A target's episodes in the members of the model."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.target import Target
from sb3_obi.estimators.model.dynamics import Dynamics
from sb3_obi.estimators.model.networks import N_MEMBERS
from sb3_obi.estimators.model.sample import inputs_of
from sb3_obi.policies.base import Context, Memory

N_PAIRS = N_MEMBERS // 2
"""Members m and m + N_PAIRS have learnt from opposite halves of the data. They get the same starts."""
STARTS_PER_MEMBER = 64


class Simulation:
    """It can be run further, so that the value and the return share it. Arrays are (members, starts, ...).

    ``left_at`` is the step at which each episode went beyond the data, if it did. ``visited`` samples the inputs, and
    ``starts`` says which start each episode has.

    :param is_corrected: Take off each prediction the error that the model makes on the nearest real step
    """

    def __init__(self, dynamics: Dynamics, target: Target, starts: Array, is_corrected: bool = False) -> None:
        self.is_corrected = is_corrected
        self.dynamics = dynamics
        self.target = target
        n_each = min(len(starts), max(STARTS_PER_MEMBER, -(-len(starts) // N_PAIRS)))
        self.starts = np.tile(np.resize(np.arange(len(starts)), (N_PAIRS, n_each)), (2, 1))
        self.states = starts[self.starts].astype(np.float64)
        self.inputs = np.zeros((*self.states.shape[:2], dynamics.sample.inputs.shape[1]))
        self.running = np.ones(self.states.shape[:2], bool)
        self.left_at = np.full(self.running.shape, np.inf)
        self.rewards: list[Array] = []
        self.was_running: list[Array] = []
        self.visited: list[Array] = []
        # Every target draws the same numbers.
        self.rng, self.picks, self.noise = (np.random.default_rng([target.weights.seed, k]) for k in (5, 6, 7))
        self.memory: Memory = {}

    def run(self, n_steps: int) -> None:
        space, (low, high) = self.target.observation_space, self.dynamics.box
        while len(self.rewards) < n_steps and self.running.any():
            age, rows = len(self.rewards), np.flatnonzero(self.running)
            states = self.states[self.running]
            context = Context(None, rows, np.full(len(rows), not age), self.memory, np.full(len(rows), age))
            inputs = inputs_of(
                self.target, states, self.target.policy.sample(states.astype(space.dtype), self.rng, context)
            )
            self.inputs[self.running] = inputs
            self.visited.append(inputs[self.picks.integers(len(inputs), size=32)])
            beyond = rows[~((inputs >= low) & (inputs <= high)).all(axis=1)]
            self.left_at.flat[beyond], self.running.flat[beyond] = age, False
            self.was_running.append(self.running.copy())
            self.states, rewards, ends = self.dynamics.step(
                self.inputs[..., : states.shape[1]],
                self.inputs,
                self.noise,
                self.dynamics.errors_near(self.inputs) if self.is_corrected else 0.0,
            )
            self.rewards.append(np.where(self.running, rewards, 0))
            self.running &= ~ends
