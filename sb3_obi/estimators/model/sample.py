"""The stored steps, as the model takes them."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from gymnasium.spaces import Box, Discrete

from sb3_obi.common.arrays import Array
from sb3_obi.core.episodes import episode_numbers
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import Steps
from sb3_obi.estimators.model.networks import N_MEMBERS
from sb3_obi.lsa.weights import Weights

MOST_INPUTS = 64


def can_learn(target: Target) -> bool:
    space = target.observation_space
    is_vector = isinstance(space, Box) and len(space.shape) == 1 and space.dtype.kind == "f"
    actions = target.action_space
    n_actions = (
        actions.n if isinstance(actions, Discrete) else np.prod(actions.shape) if isinstance(actions, Box) else np.inf
    )
    return bool(is_vector and np.prod(space.shape or ()) + n_actions <= MOST_INPUTS)


@dataclass(frozen=True)
class Scale:
    mean: Array
    spread: Array

    @classmethod
    def of(cls, values: Array) -> "Scale":
        mean, spread = values.mean(axis=0), values.std(axis=0)
        return cls(mean, np.where(spread > 1e-7 * np.abs(mean), spread, np.maximum(np.abs(mean), 1)))

    def __call__(self, values: Array) -> Array:
        return np.asarray((values - self.mean) / self.spread, np.float32)


@dataclass(frozen=True)
class Possible:
    """Brings a predicted state back to those that can be, or small errors would add up to one that is like no other.

    :param circles: (2, pairs): the coordinates that are an angle's cosine and sine
    """

    low: Array
    high: Array
    circles: Array

    @classmethod
    def of(cls, states: Array, target: Target) -> "Possible":
        space, squares = cast(Box, target.observation_space), states[:: len(states) // 256 + 1] ** 2
        on_circle = (np.abs(squares[:, :, None] + squares[:, None] - 1) < 1e-4).all(axis=0) & (
            np.ptp(squares, 0) > 0.01
        )
        # Not every env keeps to the bounds that it states.
        low, high = np.minimum(space.low, states.min(axis=0)), np.maximum(space.high, states.max(axis=0))
        return cls(low, high, np.array(np.nonzero(np.triu(on_circle, 1))))

    def __call__(self, states: Array) -> Array:
        if self.circles.size:
            pairs = states[..., self.circles]
            states[..., self.circles] = pairs / np.sqrt((pairs**2).sum(axis=-2, keepdims=True))
        return np.asarray(np.clip(states, self.low, self.high))


def inputs_of(target: Target, states: Array, actions: Array) -> Array:
    space = target.action_space
    codes = np.reshape(actions, (len(states), -1))
    return np.hstack([states, codes == space.start + np.arange(space.n) if isinstance(space, Discrete) else codes])


class Sample:
    """``halves`` is (members, rows): which each member may learn from."""

    def __init__(self, steps: Steps, target: Target) -> None:
        self.steps = steps
        self.states, next_states = (x.astype(np.float64) for x in (steps.observations, steps.next_observations))
        self.inputs = inputs_of(target, self.states, steps.actions)
        self.outputs = np.column_stack([next_states - self.states, steps.rewards])
        self.ends = steps.terminated & ~steps.timed_out & ~steps.next_unknown
        # A last step's reward is often of another kind, and a log may lack its successor.
        self.regular = ~self.ends & ~steps.next_unknown
        episodes = episode_numbers(steps.envs, steps.times) + 1
        # Neighbours go to opposite halves, so that both halves hold the latest episodes.
        numbers = np.arange(episodes.max() + 1)
        halves = (Weights(target.weights.seed, N_MEMBERS // 2).signs(numbers // 2) * (-1.0) ** numbers[:, None] > 0)[
            episodes
        ].T
        self.halves = np.concatenate([halves, ~halves])

    def rows(self, n_rows: int, rng: np.random.Generator, held_out: bool = False) -> Array:
        """(members, n_rows), drawn evenly from each member's half, or from the other."""
        pools = (np.flatnonzero((half != held_out) & self.regular) for half in self.halves)
        return np.array([np.resize(rng.permutation(pool), n_rows) for pool in pools])
