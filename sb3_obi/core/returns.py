"""Intervals from the returns of whole episodes that the policy itself has played."""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import NO_VARIATION, Binomial, Difference, Fit, Guard, Include, RareOutcome, Unbounded, Within
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.weights import Weights

EPISODES = "episodes"
RATE = Within(Interval(0.0, 1.0))
NEVER_HAPPENED = (
    "This event has not happened yet, so the interval is for the chance that an episode has it at all. "
    "If it can happen several times in one episode, its count may be higher."
)
_TOO_FEW = "Fewer than two episodes have ended; play more."
_PARTING = 0.3
"""The share of the rule of three that a difference gets. At 95%, that is one more episode in which policies part."""
_UNSEEN_PART = 1 / 3
"""A CVaR has no interval until an outcome that makes up this share of its tail would have been seen."""


@dataclass(frozen=True, eq=False)
class Returns:
    """The returns of whole episodes.

    :param seed: Episode k was played from this seed plus k. None if the episodes were not seeded
    :param is_rate: Whether each return is known to lie between 0 and 1, even if none has been above 0
    """

    values: Array
    seed: int | None = None
    is_rate: bool = False

    def __len__(self) -> int:
        return len(self.values)

    def first(self, n_episodes: int) -> "Returns":
        return replace(self, values=self.values[:n_episodes])

    @property
    def is_binary(self) -> bool:
        """Whether every return is 0 or 1. Returns that are all zero count only if they are known to be a rate."""
        return bool(np.isin(self.values, (0, 1)).all() and (self.is_rate or self.values.any()))

    def mean(self, weights: Weights) -> Fit:
        """Returns the mean, with a t interval and the rule of three, or the exact interval if returns are 0 or 1."""
        fit = _mean(self.values, weights)
        if fit.refusal:
            return fit
        if self.is_binary:
            return replace(fit, guards=(Binomial(fit.value, len(self)), RATE))
        return fit.guarded(self._early_end()) if self.values.any() else fit.refusing(NO_VARIATION)

    def _early_end(self) -> RareOutcome:
        """Returns a guard for an episode that ends early, if most returns tie at an extreme, as at a time limit.

        Whole numbers often have fewer ties than that by chance, and the other episodes then show the spread.
        """
        value, n = float(self.values.mean()), len(self)
        if self.is_binary:
            return RareOutcome(value, n, float(value == 1), float(value == 0))
        n_tied = max(np.count_nonzero(self.values == extreme) for extreme in (self.values.min(), self.values.max()))
        return RareOutcome(value, n, value, -value, (2 * n_tied > n) * n_tied / n)

    def less(self, other: "Returns", weights: Weights) -> Fit:
        """Returns the mean difference on the seeds that both have played, with a paired t interval.

        Similar policies act alike in most episodes. A guard allows for a rare episode in which they do not, and their
        returns differ by about a standard deviation.
        """
        n = min(len(self), len(other))
        both = self.first(n), other.first(n)
        fit = _mean(both[0].values - both[1].values, weights)
        if fit.refusal:
            return fit
        if not (self.is_binary or both[0].values.any() or both[1].values.any()):
            return fit.refusing(NO_VARIATION)
        spread = min(float(each.values.std(ddof=1)) for each in both)
        first, second = (Fit(end.value, np.zeros(0), n, (end,)) for end in (each._early_end() for each in both))
        return fit.guarded(RareOutcome(fit.value, n, spread, spread, _PARTING), Difference(first, second))

    def quantile(self, share: float, tail: float, weights: Weights) -> Fit:
        """Returns a quantile, with an interval between two order statistics.

        The interval is valid for any distribution, because the number of returns below a quantile is binomial.

        :param tail: The chance of a miss on each side
        """
        ordered, n = np.sort(self.values), len(self)
        at_most = special.bdtr(np.arange(n), n, share)
        lower, upper = np.count_nonzero(at_most <= tail) - 1, np.count_nonzero(at_most < 1 - tail)
        value = float(np.quantile(ordered, share, method="inverted_cdf"))
        fit = Fit(value, np.zeros(weights.n_columns), n, estimator=EPISODES)
        if lower < 0 or upper >= n:
            return fit.refusing(_too_few_for(min(share, 1 - share), tail))
        return fit.guarded(Include(Interval(float(ordered[lower]), float(ordered[upper])), ""))

    def cvar(self, share: float, tail: float, weights: Weights) -> Fit:
        """Returns the mean of the worst ``share`` of returns G, whose quantile is q (Rockafellar and Uryasev, 2000):

            CVaR = mean(q − max(q − G, 0) / share)

        An error in q has no effect to first order. The t quantile is for the number of episodes in that tail.
        """
        quantile = self.quantile(share, tail, weights)
        terms = quantile.value - np.maximum(quantile.value - self.values, 0) / share
        fit = replace(_mean(terms, weights), n_effective=share * len(self))
        unseen = _UNSEEN_PART * share
        if quantile.refusal or (1 - unseen) ** len(self) > tail:
            return fit.refusing(_too_few_for(min(unseen, 1 - share), tail))
        early_end = self._early_end()
        lowest_tied = np.count_nonzero(self.values == self.values.min()) > 1
        # Few episodes are in the tail, so a rare one may lie a standard deviation below the lowest.
        loss = max(fit.value - float(terms.min() - self.values.std() / share), lowest_tied * early_end.loss / share)
        return fit.guarded(RareOutcome(fit.value, len(self), loss, 0.0))


def _too_few_for(share: float, tail: float) -> str:
    return f"So far into the tail, an interval needs {math.ceil(math.log(tail) / math.log1p(-share)):,} episodes."


def _mean(values: Array, weights: Weights) -> Fit:
    """Returns the mean of the values, with replicates that are scaled to the exact standard error.

    Episode k has the same bootstrap weights for every policy, so that differences between policies are paired.
    """
    n, value = len(values), float(values.mean()) if len(values) else math.nan
    guards: tuple[Guard, ...] = (Unbounded(_TOO_FEW),)
    deviations = np.full(weights.n_columns, np.nan)
    if n >= 2:
        deviations = weights.signed_total(values - value, np.arange(n))
        deviations *= values.std(ddof=1) / math.sqrt(n) / (deviations.std(ddof=1) + 1e-300)
        guards = (RareOutcome(value, n, value - float(values.min()), float(values.max()) - value),)
    origin = zlib.crc32(values.tobytes()), weights.seed
    return Fit(value, deviations, n, guards, {"effective_episodes": n}, origin, EPISODES)
