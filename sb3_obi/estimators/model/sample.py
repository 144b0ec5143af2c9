"""Turn the stored steps into the inputs and outputs of the learned model."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.episodes import episode_numbers
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.target import Target
from sb3_obi.estimators.model.networks import N_PAIRS
from sb3_obi.lsa.weights import Weights

MOST_INPUTS = 64
"""The most numbers in a state and an action together. The hidden layers are no wider than this."""
N_SAMPLED_ROWS = 2048
"""The rows that are drawn where a fit or a test would take too long on all of them."""


def can_learn(target: Target) -> bool:
    """Return whether the observations are short vectors of real numbers, and the actions are Discrete or Box."""
    space, actions = target.observation_space, target.action_space
    is_vector = isinstance(space, Box) and len(space.shape) == 1 and space.dtype.kind == "f"
    return is_vector and isinstance(actions, Discrete | Box) and bool(flatdim(space) + flatdim(actions) <= MOST_INPUTS)


@dataclass(frozen=True)
class Scale:
    """Standardises each column of an array."""

    mean: Array
    spread: Array

    @classmethod
    def of(cls, values: Array) -> "Scale":
        """Return the scale of these rows. A constant column is divided by its size, or by 1 if that is more."""
        mean, spread = values.mean(axis=0), values.std(axis=0)
        return cls(mean, np.where(spread > 1e-7 * abs(mean), spread, np.maximum(abs(mean), 1)))

    def __call__(self, values: Array) -> Array:
        return np.asarray((values - self.mean) / self.spread, np.float32)


class Projection:
    """Moves predicted states back within the space, and puts each angle's cosine and sine back on their circle.

    Without it, small errors would add up to a state unlike any in the data.
    """

    def __init__(self, states: Array, target: Target) -> None:
        space = cast(Box, target.observation_space)
        # Not every env keeps to the bounds that it states.
        self.low = np.minimum(space.low, states.min(axis=0))
        self.high = np.maximum(space.high, states.max(axis=0))
        # Two coordinates are on a circle if they vary, and the mean of (x² + y² − 1)² is zero but for rounding.
        centred = states**2 - 0.5
        moments = centred.T @ centred / len(states)
        on_circle = moments.diagonal() + moments.diagonal()[:, None] + 2 * moments < 1e-8
        self.circles = np.array(np.nonzero(np.triu(on_circle & (np.ptp(centred, 0) > 0.01), 1)))

    def __call__(self, states: Array) -> Array:
        if self.circles.size:
            pairs = states[..., self.circles]
            states[..., self.circles] = pairs / np.linalg.norm(pairs, axis=-2, keepdims=True)
        return states.clip(self.low, self.high)


def inputs_of(target: Target, states: Array, actions: Array) -> Array:
    """Return the networks' inputs: each state followed by its action, which is one-hot if it is Discrete."""
    space = target.action_space
    codes = np.reshape(actions, (len(states), -1))
    return np.hstack([states, codes == space.start + np.arange(space.n) if isinstance(space, Discrete) else codes])


class Sample:
    """The stored steps as inputs and outputs, split into halves by episode.

    ``outputs`` holds the change in state, then the reward. ``ends`` marks the real ends, and ``regular`` the steps that
    the networks learn from. ``halves`` is (members, rows), and marks the half that each member may learn from.
    """

    def __init__(self, steps: Steps, target: Target) -> None:
        self.steps = steps
        self.states = steps.observations.astype(np.float64)
        self.inputs = inputs_of(target, self.states, steps.actions)
        self.outputs = np.column_stack([steps.next_observations - self.states, steps.rewards])
        self.ends = steps.terminated & ~steps.timed_out & ~steps.next_unknown
        # A last step's reward is often of another kind, and a log may lack its successor.
        self.regular = ~self.ends & ~steps.next_unknown
        episodes = episode_numbers(steps.envs, steps.times) + 1
        # Neighbouring episodes go to opposite halves, so that both halves hold some of the latest.
        couples, sides = np.divmod(episodes, 2)
        signs = Weights(target.weights.seed, N_PAIRS).signs(np.arange(couples.max() + 1))
        halves = (signs[couples].T > 0) != sides
        self.halves = np.concatenate([halves, ~halves])

    def rows(self, n_rows: int, rng: np.random.Generator, held_out: bool = False) -> Array:
        """Draw up to this many regular rows for each member, from its own half or the other: (members, rows)."""
        pools = (np.flatnonzero((half != held_out) & self.regular) for half in self.halves)
        return np.array([np.resize(rng.permutation(pool), min(n_rows, len(self.ends))) for pool in pools])
