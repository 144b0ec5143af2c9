"""Bootstrap intervals."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from sb3_obi.arrays import Array, check_choice, check_real

KINDS = ("auto", "quantile", "se", "anytime")
ANYTIME_STEPS = 20_000
"""Where an anytime interval is tightest. From a tenth to a hundred times as many, it is at most 26% wider."""
ALTERNATIVES = ("two-sided", "greater", "less")


@dataclass(frozen=True)
class Interval:
    lower: float
    upper: float

    @property
    def width(self) -> float:
        return self.upper - self.lower

    def __contains__(self, value: float) -> bool:
        return self.lower <= value <= self.upper

    def __or__(self, other: "Interval") -> "Interval":
        return Interval(min(self.lower, other.lower), max(self.upper, other.upper))


UNBOUNDED = Interval(-math.inf, math.inf)


def anytime_multiplier(error_rate: float, progress: float) -> float:
    """Standard errors that hold at every look at once (Waudby-Smith et al., arXiv:2103.06476)."""
    u = max(progress, 1e-12) * (-special.lambertw(-(error_rate**2) / math.e, -1).real - 1)
    return math.sqrt((1 + 1 / u) * math.log((1 + u) / error_rate**2))


def level_for_look(confidence_level: float, look: int) -> float:
    """A level for each of any number of looks, counted from 1, whose error rates add up to the given one.

    It assumes nothing about how the looks are related, so it holds for a policy that changes between them.
    """
    return 1 - (1 - confidence_level) * 20 / ((look + 19) * (look + 20))


@dataclass(frozen=True)
class IntervalRule:
    """
    :param alternative: "greater" keeps only the lower end, and "less" only the upper
    :param progress: For "anytime": the data so far, over the amount at which the interval should be tightest
    """

    kind: str = "auto"
    confidence_level: float = 0.95
    alternative: str = "two-sided"
    progress: float = 1.0

    def __post_init__(self) -> None:
        check_choice("interval", self.kind, KINDS)
        check_choice("alternative", self.alternative, ALTERNATIVES)
        least = 0 if self.alternative == "two-sided" else 0.5
        check_real("confidence_level", self.confidence_level, lambda x: least < x < 1, f"between {least} and 1")

    @property
    def tail(self) -> float:
        """The chance of a miss on one side, at this one look."""
        tail = (1 - self.confidence_level) / (2 if self.alternative == "two-sided" else 1)
        if self.kind != "anytime":
            return tail
        return max(float(special.ndtr(-anytime_multiplier(2 * tail, self.progress))), 1e-100)

    def opened(self, interval: Interval) -> Interval:
        """Without the end that was not asked for."""
        lower = -math.inf if self.alternative == "less" else interval.lower
        return Interval(lower, math.inf if self.alternative == "greater" else interval.upper)

    def __call__(self, value: float, deviations: Array, n_blocks: float) -> Interval:
        """
        :param deviations: Each replicate less ``value``
        :param n_blocks: The number of independent blocks behind the spread
        """
        if n_blocks < 2 or not (math.isfinite(value) and np.isfinite(deviations).all()):
            return UNBOUNDED
        low, high = np.quantile(deviations, [self.tail, 1 - self.tail])
        quantile = Interval(value + float(low), value + float(high))
        # The spread is itself an estimate, from finitely many blocks and replicates.
        freedom = 1 / (1 / (n_blocks - 1) + 1 / (len(deviations) - 1))
        half_width = float(special.stdtrit(freedom, 1 - self.tail) * deviations.std(ddof=1))
        se = Interval(value - half_width, value + half_width)
        return {"quantile": quantile, "se": se, "anytime": se, "auto": quantile | se}[self.kind]
