"""A fit, and the guards that widen its interval for what the bootstrap cannot see."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.inference.intervals import UNBOUNDED, Interval, IntervalRule


class Guard(Protocol):
    @property
    def note(self) -> str: ...

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval: ...


@dataclass(frozen=True)
class Fit:
    """
    :param deviations: Each bootstrap replicate less the value
    :param n_blocks: The number of independent blocks of data behind them
    :param origin: A checksum of the data, and the seed of the weights
    """

    value: float
    deviations: Array
    n_blocks: float
    guards: tuple[Guard, ...] = ()
    diagnostics: dict[str, float] = field(default_factory=dict)
    origin: tuple[int, int] = (0, 0)

    @classmethod
    def unbounded(cls, note: str, n_columns: int, value: float = 0.0) -> "Fit":
        return cls(value, np.full(n_columns, np.nan), 0, (Unbounded(note),))

    def guarded(self, *guards: Guard) -> "Fit":
        return replace(self, guards=self.guards + guards)

    def interval(self, rule: IntervalRule) -> tuple[Interval, str | None]:
        """The guarded interval, and the reasons for any widening."""
        refusal = next((guard for guard in self.guards if isinstance(guard, Unbounded)), None)
        if refusal is not None:
            return UNBOUNDED, refusal.note
        if self.n_blocks < 2:
            return UNBOUNDED, "Too few independent episodes, or groups of like size, to measure the spread."
        interval, notes = rule(self.value, self.deviations, self.n_blocks), []
        for guard in self.guards if math.isfinite(interval.width) else ():
            wider = guard.widen(interval, rule)
            if isinstance(guard, Cover) and not math.isfinite(wider.width):
                return guard.other.interval(rule)
            if isinstance(guard, Remark) or wider.width > 1.02 * interval.width + 1e-12 * abs(self.value):
                notes.append(guard.note)
            interval = wider
        if not math.isfinite(interval.width):
            return UNBOUNDED, NUMERICAL_TROUBLE
        rounding = 1e-9 * max(abs(self.value), interval.width)
        return interval | Interval(self.value - rounding, self.value + rounding), " ".join(dict.fromkeys(notes)) or None


NUMERICAL_TROUBLE = "The numbers overflowed or became NaN; check the rewards, the features and the policy."
NO_VARIATION = "No reward has varied yet, so the data say nothing about how large one can be."
NO_START = "No episode has been seen from its start."


@dataclass(frozen=True)
class Unbounded:
    note: str

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval:
        return UNBOUNDED


@dataclass(frozen=True)
class Remark:
    """Says how the fit was changed, though it widens nothing."""

    note: str

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval:
        return interval


@dataclass(frozen=True)
class Pad:
    """Allow for a bias of up to ``below`` or ``above``."""

    below: float
    above: float
    note: str

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval:
        return Interval(interval.lower - max(self.below, 0), interval.upper + max(self.above, 0))


@dataclass(frozen=True)
class Include:
    """Reach at least to these values."""

    values: Interval
    note: str

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval:
        return self.values | interval


@dataclass(frozen=True)
class Cover:
    """Hold the whole interval of another fit."""

    other: Fit
    note: str

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval:
        return interval | self.other.interval(rule)[0]


@dataclass(frozen=True)
class Reach:
    """For ``first`` less ``second``: go as far as their guards reach from the values themselves.

    Those guards often lie within one fit's own interval, but not within the narrower one of a paired difference.
    """

    first: Fit
    second: Fit
    note: str = "Widened for outcomes or actions that are too rare in the data to have cancelled out."

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval:
        def reach(fit: Fit) -> Interval:
            reached = Interval(fit.value, fit.value)
            for guard in fit.guards:
                reached = reached if isinstance(guard, Pad) else guard.widen(reached, rule)
            return reached

        first, second = reach(self.first), reach(self.second)
        return Interval(first.lower - second.upper, first.upper - second.lower) | interval


@dataclass(frozen=True)
class RareOutcomes:
    """Allow for one outcome too rare to have shown up: the rule of three, at the interval's own level.

    Each entry is a source of chance that was sampled ``counts`` times, that the policy meets ``exposure``
    times an episode, and where a new outcome could lose ``loss`` or gain ``gain``. It can strike only once,
    which matters where a meeting is followed by ``repeats`` more.
    """

    value: float
    sources: Array
    note: str = "Widened for an outcome too rare to have been seen in this much data."

    @classmethod
    def worst(
        cls, value: float, counts: Any, exposure: Any, loss: Any, gain: Any, repeats: Any = 0.0
    ) -> "RareOutcomes":
        """Keep only the sources that matter most at some level, so that a history of estimates stays small."""
        sources = np.column_stack(np.broadcast_arrays(*map(np.atleast_1d, (counts, exposure, repeats, loss, gain))))
        worst = [_effects(sources, tail).argmax(axis=0) for tail in (0.25, 0.025, 1e-4, 1e-9)]
        return cls(value, sources[np.unique(worst)])

    def widen(self, interval: Interval, rule: IntervalRule) -> Interval:
        below, above = _effects(self.sources, rule.tail).max(axis=0, initial=0)
        return Interval(self.value - below, self.value + above) | interval


def _effects(sources: Array, tail: float) -> Array:
    counts, exposure, repeats = sources.T[:3]
    each_time = 1 - tail ** (1 / counts)
    return np.asarray(np.minimum(exposure * each_time / (1 + repeats * each_time), 1)[:, None] * sources[:, 3:])
