"""Bootstrap intervals."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from sb3_obi.arrays import Array, check_choice, check_real

KINDS = ("auto", "quantile", "se")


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


@dataclass(frozen=True)
class IntervalRule:
    kind: str = "auto"
    confidence_level: float = 0.95

    def __post_init__(self) -> None:
        check_choice("interval", self.kind, KINDS)
        check_real("confidence_level", self.confidence_level, lambda x: 0 < x < 1, "between 0 and 1")

    @property
    def tail(self) -> float:
        """The chance of a miss on each side."""
        return (1 - self.confidence_level) / 2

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
        return {"quantile": quantile, "se": se, "auto": quantile | se}[self.kind]
