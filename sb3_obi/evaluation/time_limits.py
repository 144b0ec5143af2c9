"""Notice a time limit that was logged as a real end, as an old ``done`` flag logs it."""

from collections.abc import Iterator

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.evaluation.counts import Counts
from sb3_obi.evaluation.fitted_model import FittedModel
from sb3_obi.evaluation.settings import Settings

_MANY_EPISODES, _FEWEST_EPISODES, _NEARBY, _CLEARLY = 10, 3, 4, 4
_NEGLIGIBLE_TAIL = 1e-4


class Endings:
    """How many episodes terminated at each length: those known to have, and those that one flag leaves in doubt."""

    def __init__(self) -> None:
        self.known: dict[int, int] = {}
        self.doubtful: dict[int, int] = {}
        self.n_taken_for_limit = 0

    def add(self, lengths: Array, doubtful: Array) -> None:
        for tally, rows in ((self.known, ~doubtful), (self.doubtful, doubtful)):
            counts = np.bincount(lengths[rows])
            seen = counts.nonzero()[0]
            _add(tally, dict(zip(seen.tolist(), counts[seen].tolist(), strict=True)))

    def absorb(self, other: "Endings") -> None:
        _add(self.known, other.known)
        _add(self.doubtful, other.doubtful)
        self.n_taken_for_limit += other.n_taken_for_limit

    def refusal(self, counts: Counts | None, settings: Settings) -> str | None:
        """Such data are also those of a task of fixed length, whose value may be quite another."""
        if finding := _suspected_limit(self.doubtful, counts, settings):
            return (
                f"{finding}, and one flag cannot tell a time limit from a real end. If it is a limit, pass it as "
                "horizon= or --horizon. If the task really ends there, give the log a truncated column too."
            )
        return None

    def caveat(self, counts: Counts | None, settings: Settings) -> str | None:
        """Where the flags say that the ends are real, they are believed."""
        if finding := _suspected_limit(self.known, counts, settings):
            return f"{finding}, so nothing later counts. If that is a time limit, mark those rows only as truncated."
        return None


def _add(tally: dict[int, int], more: dict[int, int]) -> None:
    for length, count in more.items():
        tally[length] = tally.get(length, 0) + count


def piles(ends: dict[int, int]) -> Iterator[tuple[int, int]]:
    """Each length at which far more episodes end than at those near it, with their number."""
    n_steps = sum(length * count for length, count in ends.items())
    for length, count in sorted(ends.items()):
        if length > 1 and count >= (_FEWEST_EPISODES if 10 * length * count > n_steps else _MANY_EPISODES):
            nearby = max(ends.get(length + gap, 0) for gap in range(-_NEARBY, _NEARBY + 1) if gap)
            if count > _CLEARLY * nearby:
                yield length, count


def _suspected_limit(ends: dict[int, int], counts: Counts | None, settings: Settings) -> str | None:
    for length, count in piles(ends):
        if _matters(length, count, counts, settings):
            return f"{count:,} episodes are marked terminated at step {length:,}"
    return None


def _matters(length: int, count: int, counts: Counts | None, settings: Settings) -> bool:
    if counts is None:
        early = length < (settings.return_horizon or np.inf) and settings.gamma**length > _NEGLIGIBLE_TAIL
        return early or settings.estimand == "fixed_point"
    # Counts apply an end at all times, however late it came. But a limit strikes pairs that at other times go on.
    model = FittedModel(counts)
    unexplained = model.count @ (~model.continues & (model.by_pair(model.continues) > 0)[model.pair])
    return bool(_CLEARLY * unexplained > count)
