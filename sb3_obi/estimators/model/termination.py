"""Learn which states end an episode."""

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.estimators.model.sample import N_SAMPLED_ROWS

_MOST_LIMITS = 6
"""With more limits than this, they could explain a few random ends by chance."""
_MOST_UNEXPLAINED = 0.1
"""The share of the ends that the limits may miss before a quadratic score is fitted in their place."""
_MOST_CURVED_DIMENSIONS = 12
"""A quadratic score's Newton step costs the fourth power of the dimension, so beyond this the limits must do."""
_NEWTON_STEPS = 15
"""The steps in each of the logistic regression's two stages. They are damped, so it takes more than the usual few."""
_RIDGE = 1e-3
"""Keeps the logistic regression's weights finite where the ends can be told apart without error."""


class Termination:
    """Predicts an end where a coordinate passes a limit, or, if limits fit badly, where a quadratic score is positive.

    ``limits`` holds an upper limit for the negative of each coordinate, then one for each coordinate itself.
    """

    def __init__(self, states: Array, ends: Array, rng: np.random.Generator) -> None:
        signed = np.hstack([-states, states])
        edges = signed[~ends].max(axis=0, initial=-np.inf)
        unexplained = signed[ends]
        self.limits = np.full(len(edges), np.inf)
        # Each new limit is the one that explains most ends and no other state. It lies midway across the gap.
        for _ in range(_MOST_LIMITS):
            best = (unexplained > edges).sum(axis=0).argmax()
            explained = unexplained[:, best] > edges[best]
            if not explained.any():
                break
            self.limits[best] = (edges[best] + unexplained[explained, best].min()) / 2
            unexplained = unexplained[~explained]
        is_curved = len(unexplained) > _MOST_UNEXPLAINED * ends.sum() and states.shape[1] <= _MOST_CURVED_DIMENSIONS
        self.curve = _logistic_regression(_quadratic(states), ends, rng) if is_curved else None

    def __call__(self, states: Array) -> Array:
        if self.curve is not None:
            return _quadratic(states) @ self.curve > 0
        return np.asarray((np.vstack([-states.T, states.T]) > self.limits[:, None]).any(axis=0))


def _quadratic(states: Array) -> Array:
    """Return every product of up to two coordinates, for each state."""
    with_one = np.column_stack([states, np.ones(len(states))])
    first, second = np.triu_indices(with_one.shape[1])
    return np.asarray(with_one[:, first] * with_one[:, second])


def _logistic_regression(features: Array, ends: Array, rng: np.random.Generator) -> Array:
    """Return the weights that predict the ends, by Newton's method.

    It first fits the ends and a sample of the other rows, then adds the rows that look most like ends.
    """
    rows = np.union1d(np.flatnonzero(ends), rng.integers(len(ends), size=N_SAMPLED_ROWS))
    weights = np.zeros(features.shape[1])
    for _ in range(2):
        x, y = features[rows], ends[rows]
        for _ in range(_NEWTON_STEPS):
            chances = special.expit(x @ weights)
            gradient = (y - chances) @ x - _RIDGE * weights
            hessian = (x.T * (chances * (1 - chances) + 1e-6)) @ x + _RIDGE * np.eye(len(weights))
            move = np.linalg.solve(hessian, gradient)
            # A full step may overshoot where the data are almost separable.
            weights += move / max(1, np.sqrt(abs(move @ gradient) / y.sum()))
        rows = np.union1d(rows, np.argsort(features @ weights)[-N_SAMPLED_ROWS:])
    return weights
