"""Spend episodes only on comparisons that are still in doubt."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.returns import Returns
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.lsa.weights import Weights

_FIRST_LOOK, _GROWTH = 6, 1.5
_WEIGHTS = Weights(0, 200)
_WORTH_MORE = IntervalRule("se", 0.8)
"""A wrong choice between near checkpoints costs little, so this is no strict test."""


class Contestant:
    """:param play: From the numbers of some episodes to their returns and their lengths"""

    def __init__(self, play: Callable[[range], tuple[Array, Array]], seed: int, is_rate: bool = False) -> None:
        self.play = play
        self.returns = Returns(np.zeros(0), seed, is_rate)
        self.lengths = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self.returns)

    def play_up_to(self, n_episodes: int) -> None:
        if n_episodes > len(self):
            returns, lengths = self.play(range(len(self), n_episodes))
            self.returns = replace(self.returns, values=np.append(self.returns.values, returns))
            self.lengths = np.append(self.lengths, lengths).astype(np.int64)


def is_better(challenger: Contestant, best: Contestant, most_episodes: int) -> bool:
    """By the paired difference. The challenger's episodes are doubled while its sign is in doubt.

    One that equals the best in every episode that the best has played wins, for having trained longer.
    """
    while True:
        best.play_up_to(len(challenger))
        difference = replace(challenger.returns.less(best.returns, _WEIGHTS), guards=())
        interval = difference.interval(_WORTH_MORE)[0]
        if 0 not in interval or len(challenger) >= (most_episodes if interval.width else len(best)):
            return difference.value >= 0
        challenger.play_up_to(min(2 * len(challenger), most_episodes))


class Outcome(NamedTuple):
    """
    :param rivals: Those that might still beat the leader by more than the tolerance, when the episodes ran out
    :param alive: Those that were not shown to be worse than another
    """

    leader: str
    rivals: list[str]
    alive: list[str]


def looks(most_episodes: int) -> list[int]:
    """The numbers of episodes at which a race compares policies."""
    n_looks = math.ceil(math.log(max(most_episodes / _FIRST_LOOK, 1), _GROWTH))
    return sorted({min(round(_FIRST_LOOK * _GROWTH**k), most_episodes) for k in range(n_looks + 1)} | {most_episodes})


def race(contestants: Mapping[str, Contestant], tolerance: float, error_rate: float, most_episodes: int) -> Outcome:
    """Play until the leader is shown to be within ``tolerance`` of every other.

    A rival plays on while the lower bound of the leader less it is at most ``−tolerance``, and is dropped once that is
    over 0. The winner can be too bad only if, at some look, the lower bound of some policy less the true best was too
    high. So the error rate is shared among the looks and the other policies (Bonferroni).
    """
    sizes, alive = looks(most_episodes), dict(contestants)
    each_rival = error_rate / max(len(alive) - 1, 1)
    rules = IntervalRule("se", 1 - each_rival / len(sizes), "greater"), IntervalRule("se", 1 - each_rival, "greater")
    to_play = list(alive)
    while to_play:
        for name in to_play:
            alive[name].play_up_to(next(size for size in sizes if size > len(alive[name])))
        n_most = max(map(len, alive.values()))
        leader = max(
            (name for name in alive if len(alive[name]) == n_most), key=lambda name: alive[name].returns.values.mean()
        )
        bounds = {name: _lead(alive[leader], rival, *rules) for name, rival in alive.items() if name != leader}
        alive = {name: each for name, each in alive.items() if not bounds.get(name, 0) > 0}
        rivals = [name for name, bound in bounds.items() if not bound > -tolerance]
        # More episodes of a rival that is level at its ceiling could only show it to be worse.
        level = alive[leader].returns.values.mean()
        open_to_doubt = [name for name in rivals if _ceiling(alive[name]) > level]
        behind = [name for name in open_to_doubt if len(alive[name]) < n_most]
        to_play = behind or ([leader, *open_to_doubt] if rivals and n_most < most_episodes else [])
    return Outcome(leader, rivals, list(alive))


def _ceiling(contestant: Contestant) -> float:
    """Its return, if that has always been the same and above 0, as for a pole that is held until the time limit."""
    values = contestant.returns.values
    return float(values[0]) if values[0] > 0 and not np.ptp(values) else math.inf


def _lead(leader: Contestant, rival: Contestant, at_each_look: IntervalRule, at_all_looks: IntervalRule) -> float:
    """A lower bound. A rare outcome that one look lacks, all before it lacked too, so its chance need not be shared.

    Against a constant, pairing gains nothing, so all of the leader's episodes count.
    """
    ceiling = _ceiling(rival)
    fit = leader.returns.less(rival.returns, _WEIGHTS) if math.isinf(ceiling) else leader.returns.mean(_WEIGHTS)
    if fit.refusal:
        return -math.inf
    central = at_each_look(fit.value, fit.deviations, fit.n_effective)
    return fit.reached(central, at_all_looks).lower - (0 if math.isinf(ceiling) else ceiling)
