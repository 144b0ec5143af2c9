"""Compare policies sequentially on shared seeds, and play more episodes only while a comparison is in doubt."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Binomial, RareOutcome
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import Settings
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.lsa.weights import Weights

_GROWTH = 1.5
"""Each look of a race has so many times the episodes of the last. More looks waste fewer, but each must be stricter."""
_RAREST_OF_WINNER = 1 / 20
"""A race's winner plays enough episodes to show a failure with this chance, since no bound allows for an unseen one."""
_RAREST_OF_LOSER = 1 / 7
"""Every other policy plays enough to show a jackpot with this chance. Losers are many, so they get fewer episodes."""
FEWEST_TO_TRUST = 30
"""So many episodes show a failure that comes one time in ten with a chance of 96%."""
_WORTH_MORE = IntervalRule("se", 0.8)
"""``is_better`` plays on while this interval holds 0. It is not strict, as confusing near checkpoints costs little."""
_WEIGHTS = Weights(0, Settings.n_bootstrap)


class Contestant:
    """A policy in a comparison, with the returns and lengths of the episodes that it has played so far.

    :param play: Takes the numbers of some episodes, plays them, and returns their returns and their lengths
    :param seed: The seed of episode 0
    """

    def __init__(self, play: Callable[[range], tuple[Array, Array]], seed: int, is_rate: bool = False) -> None:
        self.play = play
        self.returns = Returns(np.zeros(0), seed, is_rate)
        self.lengths = np.zeros(0)

    def __len__(self) -> int:
        return len(self.returns)

    @property
    def mean(self) -> float:
        return float(self.returns.values.mean())

    def play_up_to(self, n_episodes: int) -> None:
        """Play those of the first ``n_episodes`` that have not been played yet."""
        if n_episodes > len(self):
            returns, lengths = self.play(range(len(self), n_episodes))
            self.returns = replace(self.returns, values=np.append(self.returns.values, returns))
            self.lengths = np.append(self.lengths, lengths)


def is_better(challenger: Contestant, best: Contestant, most_episodes: int) -> bool:
    """Return whether the challenger beats the best so far on the same seeds.

    The episodes are doubled while the sign of the difference is in doubt. A challenger that ties in every episode that
    the best has played wins, because it has trained longer.
    """
    while True:
        best.play_up_to(len(challenger))
        difference = replace(challenger.returns.less(best.returns, _WEIGHTS), guards=())
        interval = difference.interval(_WORTH_MORE)[0]
        if 0 not in interval or len(challenger) >= (most_episodes if interval.width else len(best)):
            return difference.value >= 0
        challenger.play_up_to(min(2 * len(challenger), most_episodes))


class Outcome(NamedTuple):
    """The result of a race.

    :param rivals: The policies that might still beat the leader by more than the tolerance when the episodes ran out
    :param alive: The policies that were not shown to be worse than another
    """

    leader: str
    rivals: list[str]
    alive: list[str]


def episodes_to_show(chance: float, error_rate: float) -> int:
    """Return the number of episodes from which an outcome with this chance is absent only at the error rate."""
    return math.ceil(math.log(error_rate) / math.log1p(-chance))


def rarest_shown(n_episodes: int, error_rate: float) -> float:
    """Return the chance of an outcome that is absent from so many episodes at the error rate."""
    return float(1 - error_rate ** (1 / n_episodes))


def error_rates_of_unseen(error_rate: float, n_policies: int) -> tuple[float, float]:
    """Return the error rates allowed for missing a rare failure of the winner, and a rare jackpot of a loser.

    Each gets half. The first is shared further, as any policy but the true best could win by missing its failures.
    """
    return error_rate / 2 / max(n_policies - 1, 1), error_rate / 2


def looks(most_episodes: int, error_rate: float, n_policies: int) -> tuple[list[int], int]:
    """Return the numbers of episodes at which a race compares policies, and the fewest from which it names a winner."""
    of_winner, of_loser = error_rates_of_unseen(error_rate, n_policies)
    first = episodes_to_show(_RAREST_OF_LOSER, of_loser)
    to_win = min(episodes_to_show(_RAREST_OF_WINNER, of_winner), most_episodes)
    # The sizes grow geometrically, and one of them is the winner's.
    powers = range(
        -int(math.log(max(to_win / first, 1), _GROWTH)) + 1, math.ceil(math.log(most_episodes / to_win, _GROWTH))
    )
    sizes = {first, to_win, most_episodes, *(round(to_win * _GROWTH**k) for k in powers)}
    return sorted(size for size in sizes if size <= most_episodes), to_win


def race(contestants: Mapping[str, Contestant], tolerance: float, error_rate: float, most_episodes: int) -> Outcome:
    """Play until the leader is shown to be within ``tolerance`` of every other.

    A rival plays on while the lower bound of the leader minus it is at most ``−tolerance``, and otherwise sits out.
    The winner can be too bad only if, at some look, the lower bound of some policy minus the true best was too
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
    """Return the highest return possible if the contestant has earned it in every episode, and otherwise infinity.

    That is known for a success rate, and for a reward of 1 at every step up to one time limit, as in CartPole.
    """
    values = contestant.returns.values
    is_full = values == (1 if contestant.returns.is_binary else contestant.lengths)
    return float(values[0]) if is_full.all() and not np.ptp(values) else math.inf


def _lead(leader: Contestant, rival: Contestant, at_each_look: IntervalRule, at_all_looks: IntervalRule) -> float:
    """Return a lower bound on the leader's value minus the rival's.

    A rare outcome that one look lacks was absent at all earlier looks too, so its error rate is not shared among them.
    """
    ceiling = _ceiling(rival)
    if math.isfinite(ceiling):
        # Pairing with a constant gains nothing, so all of the leader's episodes count.
        fit = leader.returns.mean(_WEIGHTS)
    else:
        ceiling = 0
        fit = leader.returns.less(rival.returns, _WEIGHTS)
        # The leader's later episodes may show a failure that the shared ones lack.
        shared = leader.returns.values[: len(rival)]
        fit = fit.guarded(RareOutcome(fit.value, len(shared), shared.min() - leader.returns.values.min(), 0))
    if fit.refusal:
        return -math.inf
    central = at_each_look(fit.value, fit.deviations, fit.n_effective)
    exact = (guard.reach(at_all_looks) for guard in fit.guards if isinstance(guard, Binomial))
    return fit.reached(central | next(exact, central), at_all_looks).lower - ceiling
