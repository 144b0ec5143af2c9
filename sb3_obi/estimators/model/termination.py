"""Learn which states end an episode."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array

_MOST_CURVED_DIMENSIONS, _MOST_ROWS, _NEWTON_STEPS, _RIDGE = 12, 4096, 15, 1e-3
_MOST_LIMITS = 6


@dataclass(frozen=True)
class Termination:
    """An episode ends where a coordinate passes a limit; or where ``curve``, a quadratic score, is positive.

    :param limits: (2, dimensions): the lowest and the highest
    """

    limits: Array
    curve: Array | None = None

    @classmethod
    def fitted(cls, states: Array, ends: Array, rng: np.random.Generator) -> "Termination":
        """Limits are added one by one, each the one that explains most ends and no other state."""
        limits = np.repeat([[-np.inf], [np.inf]], states.shape[1], axis=1)
        if ends.all() or not ends.any():
            return cls(limits[::-1] if ends.any() else limits)
        going_on, left = states[~ends], states[ends]
        edges = np.array([going_on.min(axis=0), going_on.max(axis=0)])
        for _ in range(_MOST_LIMITS):
            beyond = np.stack([edges[0] - left, left - edges[1]])
            side, dimension = np.unravel_index((beyond > 0).sum(axis=1).argmax(), limits.shape)
            if not (explained := beyond[side, :, dimension] > 0).any():
                break
            gap = beyond[side, explained, dimension].min()
            limits[side, dimension] = edges[side, dimension] + (side - 0.5) * gap
            left = left[~explained]
        if len(left) <= 0.1 * ends.sum() or states.shape[1] > _MOST_CURVED_DIMENSIONS:
            return cls(limits)
        return cls(np.repeat([[-np.inf], [np.inf]], states.shape[1], axis=1), _logistic(states, ends, rng))

    def __call__(self, states: Array) -> Array:
        if self.curve is not None:
            return np.asarray(_quadratic(states) @ self.curve > 0)
        return np.asarray(((states < self.limits[0]) | (states > self.limits[1])).any(axis=1))


def _quadratic(states: Array) -> Array:
    with_one = np.pad(states, ((0, 0), (0, 1)), constant_values=1)
    first, second = np.triu_indices(with_one.shape[1])
    return np.asarray(with_one[:, first] * with_one[:, second])


def _logistic(states: Array, ends: Array, rng: np.random.Generator) -> Array:
    """By Newton's method. The states that go on are a sample, which the hardest of all join halfway."""
    every = _quadratic(states)
    rows = np.union1d(np.flatnonzero(ends), rng.integers(len(ends), size=_MOST_ROWS // 2))
    curve = np.zeros(every.shape[1])
    for step in range(2 * _NEWTON_STEPS):
        if step == _NEWTON_STEPS:
            rows = np.union1d(rows, np.argsort(every @ curve)[-_MOST_ROWS // 2 :])
        chances = special.expit(every[rows] @ curve)
        gradient = every[rows].T @ (ends[rows] - chances) - _RIDGE * curve
        hessian = (every[rows].T * (chances * (1 - chances) + 1e-6)) @ every[rows] + _RIDGE * np.eye(len(curve))
        move = np.linalg.solve(hessian, gradient)
        # A full step may overshoot where the data are all but separable.
        curve += move / max(1, np.sqrt(abs(move @ gradient) / ends.sum()))
    return curve
