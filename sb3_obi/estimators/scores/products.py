"""Keeps each running episode's product of importance ratios, and its return, from step to step."""

from typing import NamedTuple

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.core.stream.transitions import Steps

_WEIGHT, _RETURN, _DISCOUNT = range(3)
_BLOCK, _LABEL = range(2)


class EpisodeSoFar(NamedTuple):
    """The state of each step's episode, with an entry for each step.

    :param weights: The product of the earlier steps' ratios. It is NaN from any step whose ratio or age is unknown
    :param returns: The discounted rewards so far, this step's included. It is NaN if the start was not seen
    :param blocks: The bootstrap block of the episode's first step, since a whole episode must share one weight
    :param labels: The label of the episode's first step
    """

    weights: Array
    returns: Array
    blocks: Array
    labels: Array


class RunningEpisodes:
    """The state of each env's current episode.

    ``numbers`` is (envs, 3): the product of ratios, the return and ``γ^t``. ``names`` is (envs, 2): block and label.
    """

    def __init__(self) -> None:
        self.numbers = np.zeros((0, 3))
        self.names = np.zeros((0, 2), np.int64)

    def follow(self, steps: Steps, ratios: Array, gamma: float, labels: Array | None = None) -> EpisodeSoFar:
        """Advances the episodes by these steps, and returns their state at each step."""
        if (missing := int(steps.envs.max()) + 1 - len(self.numbers)) > 0:
            self.numbers = np.concatenate([self.numbers, np.full((missing, 3), np.nan)])
            self.names = np.concatenate([self.names, np.full((missing, 2), -1)])
        columns = steps.envs, steps.times, steps.blocks, steps.envs if labels is None else labels, steps.rewards, ratios
        return EpisodeSoFar(*_follow(self.numbers, self.names, tuple(map(read_only, columns)), float(gamma)))


@compiled
def _follow(numbers: Array, names: Array, columns: Arrays, gamma: float) -> Arrays:
    envs, times, blocks, labels, rewards, ratios = columns
    earlier, returns = np.empty(len(envs)), np.empty(len(envs))
    first_blocks, first_labels = np.empty(len(envs), np.int64), np.empty(len(envs), np.int64)
    for i in range(len(envs)):
        e = np.uint64(envs[i])
        # While the env stays the same, its state is kept in registers.
        if i == 0 or envs[i] != envs[i - 1]:
            weight, total, discount = numbers[e, _WEIGHT], numbers[e, _RETURN], numbers[e, _DISCOUNT]
            block, label = names[e, _BLOCK], names[e, _LABEL]
        if times[i] == 0:
            weight, total, discount, block, label = 1.0, 0.0, 1.0, blocks[i], labels[i]
            names[e, _BLOCK], names[e, _LABEL] = block, label
        if times[i] < 0:
            weight = total = np.nan
        if np.isnan(ratios[i]):
            weight = np.nan
        total += discount * rewards[i]
        earlier[i], returns[i], first_blocks[i], first_labels[i] = weight, total, block, label
        # Tiny products are set to zero, because denormal numbers are slow.
        weight *= 0.0 if weight < 1e-100 else ratios[i]
        discount *= 0.0 if discount < 1e-100 else gamma
        numbers[e, _WEIGHT], numbers[e, _RETURN], numbers[e, _DISCOUNT] = weight, total, discount
    return earlier, returns, first_blocks, first_labels
