"""Allow for time limits that were logged as real ends, as an old ``done`` flag logs them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import LEAST_OPEN_HORIZON, MAX_HORIZON, Settings
from sb3_obi.core.stream.balance import LengthsByEnv
from sb3_obi.core.stream.reset_rows import NOT_DROPPED
from sb3_obi.core.stream.transitions import Steps

CUT, KNOWN, DOUBTFUL, TIMED_OUT = range(4)
_FEWEST_EPISODES = 3
"""Fewer ends at one length than this are never taken for a time limit."""
_MANY_EPISODES = 10
"""Fewer than this many count only if their episodes hold a tenth of all steps."""
_NEARBY = 4
"""The lengths on each side that a pile of ends is compared with."""
_CLEARLY = 4
"""The factor by which one count must exceed another to be clearly larger."""
_NEGLIGIBLE_TAIL = 1e-4
"""A time limit cannot move the value once the discount has fallen to this."""
_OPEN_MARGIN = 4
"""With no time limit, sums are taken to this many times the longest episode, so that none is still running."""
_MARK = "mark those rows only as truncated."
_IF_REAL = "If those ends are real, pass ends='real' or --ends real."


class Explanation(Protocol):
    def n_unexplained_ends(self) -> float:
        """Count the ends that came from a state and action after which other episodes went on."""


class Endings:
    """Counts the episodes of each length by how they ended.

    The four kinds are cut short, known to have terminated, doubtful because one flag stands for both, and timed out.
    An episode whose start was not seen has the length 0. ``oldest`` is the greatest length that any has reached.
    """

    def __init__(self) -> None:
        self.by_kind = np.zeros((4, 1), np.int64)
        self.n_taken_for_limit = self.n_left_out = self.oldest = 0
        self.by_env = LengthsByEnv()
        self.from_a_file = self.has_reset_rows = self.counts_events = False
        self.remarks: list[str] = []

    def note(self, from_a_file: bool, remarks: Iterable[str]) -> None:
        """Record whether a batch came from a file, and any caveats from whatever read it."""
        self.from_a_file |= from_a_file
        self.remarks = sorted({*self.remarks, *remarks})

    def settle(self, steps: Steps, settings: Settings) -> Steps:
        """Count the ends. Where the limit is known, one flag cannot say whether the step that met it also ended."""
        ends = (steps.terminated | steps.truncated).nonzero()[0]
        self.oldest = max(self.oldest, int(steps.times.max()) + 1)
        if len(ends):
            lengths, kinds = steps.times[ends] + 1, steps.terminated[ends] * (KNOWN + steps.one_flag[ends])
            limited = (kinds == DOUBTFUL) & (lengths >= (settings.horizon or np.inf))
            kinds[limited | ((lengths == 0) & (settings.horizon is not None))] = CUT
            kinds[steps.timed_out[ends]] = TIMED_OUT
            self.n_taken_for_limit += int(limited.sum())
            self.by_env.add(steps.envs[ends][lengths > 0], lengths[lengths > 0])
            self._add(kinds, np.minimum(lengths, MAX_HORIZON), 1)
        if settings.horizon is None or not steps.one_flag.any():
            return steps
        # Steps go by their time alone: to go by their flags would miscount the real ends.
        last = settings.horizon - 1
        left_out = steps.one_flag & ((steps.times < 0) | (steps.times > last - (settings.gamma < 1)))
        unknown = steps.one_flag & (steps.times == last)
        self.n_left_out += int(left_out.sum())
        return replace(steps, terminated=steps.terminated | unknown, next_unknown=steps.next_unknown | unknown)[
            ~left_out
        ]

    def _add(self, kinds: Array, lengths: Array, counts: Array | int) -> None:
        if (missing := int(lengths.max(initial=0)) + 1 - self.by_kind.shape[1]) > 0:
            self.by_kind = np.pad(self.by_kind, ((0, 0), (0, missing)))
        np.add.at(self.by_kind, (kinds, lengths), counts)

    def absorb(self, other: "Endings") -> None:
        """Add the counts of another stream."""
        kinds, lengths = other.by_kind.nonzero()
        self._add(kinds, lengths, other.by_kind[kinds, lengths])
        self.n_taken_for_limit += other.n_taken_for_limit
        self.n_left_out += other.n_left_out
        self.oldest = max(self.oldest, other.oldest)
        self.has_reset_rows |= other.has_reset_rows
        self.counts_events |= other.counts_events
        self.note(other.from_a_file, other.remarks)

    def as_seen(self, settings: Settings) -> Settings:
        """Give the settings with the horizon that the episodes show under ``gamma=1``, whatever the env states."""
        if settings.gamma < 1:
            return settings
        limit = settings.time_limit
        if self._limits_met == [self.oldest]:
            limit = self.oldest
            settings = replace(settings, time_limit=settings.time_limit or limit)
        elif settings.is_open_ended:
            limit = max(_OPEN_MARGIN * self.oldest, LEAST_OPEN_HORIZON)
        elif limit is not None and self.oldest > limit:
            limit = 2 * self.oldest
        horizon = min(limit or MAX_HORIZON, settings.last_counted_step)
        return replace(settings, horizon=horizon, counts_events=self.counts_events)

    def has_one_limit(self, seen: Settings) -> bool:
        """Say whether the env has timed out no episode before the horizon."""
        return min(self._limits_met, default=MAX_HORIZON) >= (seen.return_horizon or 0)

    @property
    def _limits_met(self) -> list[int]:
        return list(np.flatnonzero(self.by_kind[TIMED_OUT, 1:]) + 1)

    def refusal(self, counts: Explanation | None, settings: Settings) -> str | None:
        """Say why no interval can be given, if ends may be time limits or the stream has reset rows.

        A task of fixed length gives the same data as a time limit does, but its value may be very different.
        """
        if self.has_reset_rows:
            return NOT_DROPPED
        finding = self._suspected_limit(DOUBTFUL, counts, settings)
        n_unplaced = self.by_kind[DOUBTFUL, 0]
        if n_unplaced >= _FEWEST_EPISODES and 2 * n_unplaced > self.by_kind[DOUBTFUL].sum():
            finding = f"{n_unplaced:,} episodes are marked terminated at unknown steps"
        if finding:
            return (
                f"{finding}, and one flag cannot tell a time limit from a real end. If there is a limit, pass it as "
                f"horizon= or --horizon. {_IF_REAL} In Transitions, leave out one_flag."
            )
        # With gamma=1, a time limit ends the return too.
        finding = self._suspected_limit(KNOWN, counts, settings) if self.from_a_file and settings.gamma < 1 else None
        return finding and f"{finding}, as at a time limit. If there is one, {_MARK} {_IF_REAL}"

    def caveats(self, counts: Explanation | None, settings: Settings) -> list[str]:
        """List the caveats about the ends. Flags from the caller's own code are believed, even if they pile up."""
        believed = not (self.from_a_file and settings.gamma < 1) and settings.time_limit is None
        finding = self._suspected_limit(KNOWN, counts, settings) if believed else None
        return self.remarks + (
            [f"{finding}, so nothing later counts. If that is a time limit, {_MARK}"] if finding else []
        )

    @property
    def n_finished(self) -> int:
        return int(self.by_kind.sum())

    @property
    def longest(self) -> int:
        return int(self.by_kind.shape[1]) - 1

    def piles(self, kind: int) -> Iterator[tuple[int, int]]:
        """Find the lengths at which such ends pile up, as they do at a time limit. Each comes with its count."""
        ends = self.by_kind[kind]
        episodes = ends + self.by_kind[CUT] + self.by_kind[TIMED_OUT]
        chances, n_steps = ends / np.maximum(np.cumsum(episodes[::-1])[::-1], 1), episodes @ np.arange(len(ends))
        for length in (np.flatnonzero(ends[2:] >= _FEWEST_EPISODES) + 2).tolist():
            count = int(ends[length])
            if (
                (count >= _MANY_EPISODES or 10 * length * count > n_steps)
                and chances[length] > 2 * chances[max(length - _NEARBY, 1) : length].max()
                and count > _CLEARLY * ends[length + 1 : length + 1 + _NEARBY].max(initial=0)
            ):
                yield length, count

    def _suspected_limit(self, kind: int, counts: Explanation | None, settings: Settings) -> str | None:
        for length, count in self.piles(kind):
            if _matters(length, count, counts, settings):
                return f"{count:,} episodes are marked terminated at step {length:,}"
        return None


def _matters(length: int, count: int, counts: Explanation | None, settings: Settings) -> bool:
    """Say whether the estimate would change if this pile of ends were a time limit."""
    if counts is None:
        early = length < (settings.return_horizon or np.inf) and settings.gamma**length > _NEGLIGIBLE_TAIL
        return early or settings.estimand == "fixed_point"
    # Counts apply an end at all times, however late it came.
    return _CLEARLY * counts.n_unexplained_ends() > count
