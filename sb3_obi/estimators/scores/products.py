"""Carry each episode's product of ratios, and its return, from step to step."""

from typing import NamedTuple

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.core.transitions import Steps

_WEIGHT, _RETURN, _DISCOUNT = range(3)
_BLOCK, _LABEL = range(2)


class Carried(NamedTuple):
    """What each step has from its episode.

    :param weights: The product of the earlier ratios. NaN from any step whose ratio or age is unknown
    :param returns: The discounted rewards so far, this step's included. NaN if the start was not seen
    :param blocks: That of the first step, as all of an episode's noise goes together
    :param labels: That of the first step
    """

    weights: Array
    returns: Array
    blocks: Array
    labels: Array


class RunningEpisodes:
    """For each env: the product of its episode's ratios, its return and ``γ^t``; its first block and label."""

    def __init__(self) -> None:
        self.numbers = np.zeros((0, 3))
        self.names = np.zeros((0, 2), np.int64)

    def follow(self, steps: Steps, ratios: Array, gamma: float, labels: Array | None = None) -> Carried:
        if (missing := int(steps.envs.max()) + 1 - len(self.numbers)) > 0:
            self.numbers = np.concatenate([self.numbers, np.full((missing, 3), np.nan)])
            self.names = np.concatenate([self.names, np.full((missing, 2), -1)])
        places = tuple(
            map(read_only, (steps.envs, steps.times, steps.blocks, steps.envs if labels is None else labels))
        )
        rewards = read_only(steps.rewards)
        return Carried(*_follow(self.numbers, self.names, places, rewards, read_only(ratios), float(gamma)))


@compiled
def _follow(numbers: Array, names: Array, places: Arrays, rewards: Array, ratios: Array, gamma: float) -> Arrays:
    envs, times, blocks, labels = places
    earlier, returns = np.empty(len(envs)), np.empty(len(envs))
    first_blocks, first_labels = np.empty(len(envs), np.int64), np.empty(len(envs), np.int64)
    for i, e in enumerate(envs):
        if times[i] == 0:
            numbers[e, _WEIGHT], numbers[e, _RETURN], numbers[e, _DISCOUNT] = 1.0, 0.0, 1.0
            names[e, _BLOCK], names[e, _LABEL] = blocks[i], labels[i]
        if times[i] < 0:
            numbers[e, _WEIGHT] = numbers[e, _RETURN] = np.nan
        if np.isnan(ratios[i]):
            numbers[e, _WEIGHT] = np.nan
        numbers[e, _RETURN] += numbers[e, _DISCOUNT] * rewards[i]
        earlier[i], returns[i] = numbers[e, _WEIGHT], numbers[e, _RETURN]
        first_blocks[i], first_labels[i] = names[e, _BLOCK], names[e, _LABEL]
        # Denormal numbers are slow.
        numbers[e, _WEIGHT] *= 0.0 if numbers[e, _WEIGHT] < 1e-100 else ratios[i]
        numbers[e, _DISCOUNT] *= 0.0 if numbers[e, _DISCOUNT] < 1e-100 else gamma
    return earlier, returns, first_blocks, first_labels
