"""Notice a time limit that was logged as a real end, as an old ``done`` column logs it.

Such data are those of a task of fixed length, so only the flags can tell the two apart.
"""

from dataclasses import dataclass

from sb3_obi.arrays import Array
from sb3_obi.evaluation.guards import Guard, Pad
from sb3_obi.inference.intervals import Interval

# Many tasks really do end within a few steps.
_SHORTEST_LIMIT = 20
_MANY_EPISODES, _FEWEST_EPISODES = 10, 3


@dataclass(frozen=True)
class LongestEpisodes:
    """How many reached the greatest length, how many of those terminated there, and how many were truncated too."""

    length: int = 0
    count: int = 0
    n_terminated: int = 0
    n_doubtful: int = 0

    @classmethod
    def of(cls, times: Array, terminated: Array, truncated: Array) -> "LongestEpisodes":
        last = int(times.max())
        rows = (times == last).nonzero()[0]
        ends = rows[terminated[rows]]
        return cls(last + 1, len(rows), len(ends), len(ends[truncated[ends]]))

    def __add__(self, other: "LongestEpisodes") -> "LongestEpisodes":
        if self.length != other.length:
            return self if self.length > other.length else other
        ends = self.n_terminated + other.n_terminated, self.n_doubtful + other.n_doubtful
        return LongestEpisodes(self.length, self.count + other.count, *ends)

    def _all_end_together(self, n_steps: int) -> bool:
        enough = _FEWEST_EPISODES if 2 * self.count * self.length > n_steps else _MANY_EPISODES
        return self.length >= _SHORTEST_LIMIT and self.n_terminated == self.count >= enough

    @property
    def _finding(self) -> str:
        return f"all {self.count:,} episodes that reach step {self.length:,} are marked terminated there"

    def guards(self, n_steps: int, time_scale: float, value: float, returns: Interval) -> list[Guard]:
        """Where the flags leave it open, allow for another episode's return after each of these ends."""
        if not (self.n_doubtful and self._all_end_together(n_steps)):
            return []
        # Counts spread the ends over all times, which costs more than the discounted tail alone.
        lost = time_scale * self.n_doubtful / n_steps
        note = (
            f"Widened because {self._finding}, which may be a time limit. "
            "Mark those rows as either terminated or truncated, with a column for each."
        )
        # The returns are the behaviour's. The target's are taken to spread as widely about its own value.
        returns |= Interval(value - returns.width / 2, value + returns.width / 2)
        return [Pad(-lost * returns.lower, lost * returns.upper, note)]

    def caveat(self, n_steps: int) -> str | None:
        """Where the flags say that the ends are real, they are believed."""
        if self.n_doubtful or not self._all_end_together(n_steps):
            return None
        return (
            f"Nothing later counts, as {self._finding}. "
            "If that is a time limit, as in an old `done` column, mark those rows truncated instead."
        )
