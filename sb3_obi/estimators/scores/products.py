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
    for i in range(len(envs)):
        e = np.uint64(envs[i])
        # Within a run of one env, no step waits for memory.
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
        # Denormal numbers are slow.
        weight *= 0.0 if weight < 1e-100 else ratios[i]
        discount *= 0.0 if discount < 1e-100 else gamma
        numbers[e, _WEIGHT], numbers[e, _RETURN], numbers[e, _DISCOUNT] = weight, total, discount
    return earlier, returns, first_blocks, first_labels
