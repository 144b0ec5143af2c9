"""Policies that act on a value from each row of a log, which they are given as the observation's second part."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, take
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy

_CANNOT_ACT = "this policy reads the rows of a log, so it cannot act anywhere else"


@dataclass(frozen=True)
class Column:
    """A target whose actions are in a column of the log, such as the advice that a model showed at each step.

    :param name: The column of advised actions. For probabilities, give a list of columns, one for each action
    """

    name: str | Sequence[str]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,) if isinstance(self.name, str) else tuple(self.name)


class ReadsRows(Policy):
    """A policy that needs a value from each row of a log, and so cannot act in an env."""

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        raise ValueError(_CANNOT_ACT)


class Advised(ReadsRows):
    """A policy that follows the observation's second part, which is an action or the probabilities of all actions."""

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        advice = observations[1]
        chances = advice == actions if advice.ndim == 1 else advice[np.arange(len(actions)), actions.astype(np.int64)]
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(chances, dtype=np.float64))


class ByFold(ReadsRows):
    """Several policies, of which the observation's second part picks the one that acts."""

    def __init__(self, policies: list[Policy]) -> None:
        self.policies = policies

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        log_probs = np.empty(len(actions))
        for fold in np.unique(observations[1]).tolist():
            rows = observations[1] == fold
            own = Context(None if context.action_masks is None else context.action_masks[rows])
            log_probs[rows] = self.policies[fold].log_prob(take(observations[0], rows), actions[rows], own)
        return log_probs
