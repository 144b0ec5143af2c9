"""Confidence intervals, and the rule that makes one from an estimate's deviations."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from sb3_obi.common.arrays import Array, check_choice, check_count, check_real
from sb3_obi.inference.spread import SCHEME_OF_KIND, Spread
from sb3_obi.lsa.weights import Weights

MAX_BOOTSTRAP = 10_000
"""The most replicates that may be asked for. Every table of sums has a column for each."""
ANYTIME_STEPS = 20_000
"""The length of stream at which an anytime interval is tightest. From 0.1 to 100 times that, it is within 26%."""
ALTERNATIVES = ("two-sided", "greater", "less")


@dataclass(frozen=True)
class Interval:
    """A closed interval. ``a | b`` is the smallest one that holds both."""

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
    """Return the half-width, in standard errors, that holds at all looks at once (Waudby-Smith et al., 2021).

    :param progress: The length of the stream, over the length at which the interval is to be tightest
    """
    u = max(progress, 1e-12) * (-special.lambertw(-(error_rate**2) / math.e, -1).real - 1)
    return math.sqrt((1 + 1 / u) * math.log((1 + u) / error_rate**2))


def level_for_look(confidence_level: float, look: int) -> float:
    """Return the level for one look, counted from 1, such that the error rates of all looks add up to the given one.

    It assumes nothing about how the looks are related, so it holds for a policy that changes between them.
    """
    return 1 - (1 - confidence_level) * 20 / ((look + 19) * (look + 20))


@dataclass(frozen=True)
class IntervalRule:
    """Turns an estimate and its deviations into an interval of one kind and level.

    :param alternative: "greater" keeps only the lower end, and "less" only the upper
    :param n_steps: The length of the stream so far
    :param local_steps: The number of steps in each round, if the deviations are the rounds of Local SGD
    """

    kind: str = "auto"
    confidence_level: float = 0.95
    alternative: str = "two-sided"
    n_steps: int = 0
    local_steps: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_choice("interval", self.kind, SCHEME_OF_KIND)
        check_choice("alternative", self.alternative, ALTERNATIVES)
        least = 0 if self.alternative == "two-sided" else 0.5
        check_real("confidence_level", self.confidence_level, lambda x: least < x < 1, f"between {least} and 1")

    @property
    def tail(self) -> float:
        """The chance of a miss on one side, at this one look."""
        tail = (1 - self.confidence_level) / (2 if self.alternative == "two-sided" else 1)
        if self.kind != "anytime":
            return tail
        return max(float(special.ndtr(-anytime_multiplier(2 * tail, self.n_steps / ANYTIME_STEPS))), 1e-100)

    @property
    def scheme(self) -> type[Weights]:
        return SCHEME_OF_KIND[self.kind]

    def weights(self, seed: int | None, n_bootstrap: int) -> Weights:
        check_count("n_bootstrap", n_bootstrap, 0, MAX_BOOTSTRAP)
        if self.scheme.has_ensemble and n_bootstrap < 2:
            raise ValueError(
                f"n_bootstrap must be at least 2 for interval={self.kind!r}; "
                "'plugin', 'batch_means' and 'random_scaling' need no ensemble"
            )
        return self.scheme.from_seed(seed, n_bootstrap)

    def spread(self, deviations: Array, n_effective: float) -> Spread:
        if self.local_steps:
            return Spread.of_rounds(np.atleast_2d(deviations), self.local_steps)
        return Spread.of(self.kind, np.atleast_2d(deviations), n_effective, self.n_steps)

    def std_error(self, deviations: Array, n_effective: float) -> float:
        return float(np.sqrt(self.spread(deviations, n_effective).covariance[0, 0]))

    def replicates(self, value: float, deviations: Array) -> torch.Tensor:
        return torch.from_numpy(value + deviations if self.scheme.has_ensemble else np.zeros(0))

    def opened(self, interval: Interval) -> Interval:
        """Return the interval with an infinite end on any side that ``alternative`` does not ask for."""
        lower = -math.inf if self.alternative == "less" else interval.lower
        return Interval(lower, math.inf if self.alternative == "greater" else interval.upper)

    def __call__(self, value: float, deviations: Array, n_effective: float) -> Interval:
        """Return the two-sided interval around ``value``.

        :param deviations: Each replicate less ``value``; without an ensemble, the columns that ``Weights`` describes
        :param n_effective: How many independent samples the data are worth
        """
        if n_effective < 2 or not (math.isfinite(value) and np.isfinite(deviations).all()):
            return UNBOUNDED
        half_width = self.spread(deviations, n_effective).half_width(self.tail)
        central = Interval(value - half_width, value + half_width)
        if self.kind not in ("auto", "quantile"):
            return central
        low, high = np.quantile(deviations, [self.tail, 1 - self.tail])
        quantile = Interval(value + float(low), value + float(high))
        return quantile if self.kind == "quantile" else quantile | central
