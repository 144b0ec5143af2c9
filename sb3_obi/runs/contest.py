"""Spend episodes only on comparisons that are still in doubt."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Binomial, RareOutcome
from sb3_obi.core.returns import Returns
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.lsa.weights import Weights

_GROWTH = 1.5
RAREST_OF_WINNER, RAREST_OF_LOSER = 1 / 20, 1 / 7
"""A race plays enough episodes for outcomes this rare to show: a failure of its winner's, and a loser's jackpot."""
FEWEST_TO_TRUST = 30
"""Episodes, in which a mishap that comes one time in ten all but surely shows. No bound can allow for one unseen."""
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

    @property
    def mean(self) -> float:
        return float(self.returns.values.mean())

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


def episodes_to_show(chance: float, error_rate: float) -> int:
    """The number of episodes that lack an outcome with this chance only ``error_rate`` of the time."""
    return math.ceil(math.log(error_rate) / math.log1p(-chance))


def rarest_shown(n_episodes: int, error_rate: float) -> float:
    """The inverse of ``episodes_to_show``."""
    return float(1 - error_rate ** (1 / n_episodes))


def error_rates_of_unseen(error_rate: float, n_policies: int) -> tuple[float, float]:
    """For the winner, and for a loser. Each kind gets half; any policy but the true best could be a lucky winner."""
    return error_rate / 2 / max(n_policies - 1, 1), error_rate / 2


def looks(most_episodes: int, error_rate: float, n_policies: int) -> tuple[list[int], int]:
    """The numbers of episodes at which a race compares policies, and the fewest from which it names a winner."""
    of_winner, of_loser = error_rates_of_unseen(error_rate, n_policies)
    first = episodes_to_show(RAREST_OF_LOSER, of_loser)
    to_win = min(episodes_to_show(RAREST_OF_WINNER, of_winner), most_episodes)
    # The sizes grow evenly, and one of them is the winner's.
    powers = range(
        -int(math.log(max(to_win / first, 1), _GROWTH)) + 1, math.ceil(math.log(most_episodes / to_win, _GROWTH))
    )
    sizes = {first, to_win, most_episodes, *(round(to_win * _GROWTH**k) for k in powers)}
    return sorted(size for size in sizes if size <= most_episodes), to_win


def race(contestants: Mapping[str, Contestant], tolerance: float, error_rate: float, most_episodes: int) -> Outcome:
    """Play until the leader is shown to be within ``tolerance`` of every other.

    A rival plays on while the lower bound of the leader less it is at most ``−tolerance``, and otherwise sits out.
    The winner can be too bad only if, at some look, the lower bound of some policy less the true best was too
    high. So the error rate is shared among the looks and the other policies (Bonferroni).
    """
    sizes, fewest_to_win = looks(most_episodes, error_rate, len(contestants))
    each_rival = error_rate / max(len(contestants) - 1, 1)
    rules = IntervalRule("se", 1 - each_rival / len(sizes), "greater"), IntervalRule("se", 1 - each_rival, "greater")
    to_play = list(contestants)
    while to_play:
        for name in to_play:
            contestants[name].play_up_to(next(size for size in sizes if size > len(contestants[name])))
        n_most = max(map(len, contestants.values()))
        leader = max(
            (name for name, each in contestants.items() if len(each) == n_most), key=lambda name: contestants[name].mean
        )
        bounds = {
            name: _lead(contestants[leader], each, *rules) for name, each in contestants.items() if name != leader
        }
        rivals = [name for name, bound in bounds.items() if not bound > -tolerance]
        # More episodes of a rival that is level at its ceiling could only show it to be worse.
        open_to_doubt = [name for name in rivals if _ceiling(contestants[name]) > contestants[leader].mean]
        behind = [name for name in open_to_doubt if len(contestants[name]) < n_most]
        goes_on = (rivals or n_most < fewest_to_win) and n_most < most_episodes
        to_play = behind or ([leader, *open_to_doubt] if goes_on else [])
    return Outcome(leader, rivals, [name for name in contestants if not bounds.get(name, 0) > 0])


def _ceiling(contestant: Contestant) -> float:
    """Its return, if it has always succeeded, or has always earned 1 a step for one length, as a balanced pole does."""
    values = contestant.returns.values
    is_full = values == (1 if contestant.returns.is_binary else contestant.lengths)
    return float(values[0]) if is_full.all() and not np.ptp(values) else math.inf


def _lead(leader: Contestant, rival: Contestant, at_each_look: IntervalRule, at_all_looks: IntervalRule) -> float:
    """A lower bound. A rare outcome that one look lacks, all before it lacked too, so its chance need not be shared.

    Against a constant, pairing gains nothing, so all of the leader's episodes count.
    """
    ceiling = _ceiling(rival)
    fit = leader.returns.less(rival.returns, _WEIGHTS) if math.isinf(ceiling) else leader.returns.mean(_WEIGHTS)
    if fit.refusal:
        return -math.inf
    if math.isinf(ceiling):
        # The leader's later episodes may show a mishap that the shared ones lack.
        shared = leader.returns.values[: len(rival)]
        fit = fit.guarded(RareOutcome(fit.value, len(shared), float(shared.min() - leader.returns.values.min()), 0))
    central = at_each_look(fit.value, fit.deviations, fit.n_effective)
    exact = (guard.reach(at_all_looks) for guard in fit.guards if isinstance(guard, Binomial))
    return fit.reached(central | next(exact, central), at_all_looks).lower - (0 if math.isinf(ceiling) else ceiling)
