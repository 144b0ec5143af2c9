"""Widens an interval for an env that may change during training.

The steps between two reports are a *period*, with its own estimate x and a variance v. From one period to the next the
true value either stays as it is, or jumps by about two of the new period's standard errors. Each possible time of the
last jump gives a normal distribution for the value now, and the data say how likely each is (Adams and MacKay, 2007).
The interval holds the quantiles of their mixture. No change has to be detected, so a small one is allowed for too.

The mixture lags behind a change that is still under way, so the interval is also padded by as much as the last three
periods have moved the estimate.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Fit, Mixture, Pad
from sb3_obi.inference.testing import SIGNIFICANT

_MOST_PERIODS = 16
"""The number of periods that are used. Older ones would narrow the interval by under 3%."""
_FEWEST_STEPS = 1024
"""A period with fewer steps is joined to the one before, so that frequent reports do not widen the interval."""
_FEWEST_EPISODES = 5
"""A period with fewer episodes is joined to the one before, so that each period has a spread to measure."""
_JUMP = 2.0
"""The size of a jump, in standard errors. Smaller jumps do little harm, and larger ones are easy to detect."""
_TREND_PERIODS = 3
"""The periods that the trend spans. A drift of a standard error in each is covered 86% with one, and 92% with three."""
_HAZARDS = np.array([[0.1], [0.9]])
"""The chance of a jump in each period, for an env that changes in stages and an equally likely one that drifts."""

_NOT_STORED = (
    "The stored steps hold too few episodes to show whether the env is still as it was. "
    "If it never changes, pass stationary=True."
)


class Influence(NamedTuple):
    """The first-order effect of each step on the estimate from its own period.

    :param value: The estimate from all periods together
    :param errors: One for each step. Their sum over a period is that period's estimate minus ``value``
    :param squared_weights: One for each step. Their sum over a period is proportional to that estimate's variance
    :param episodes: A label for each step. Steps with different labels are independent
    """

    value: float
    errors: Array
    squared_weights: Array
    episodes: Array


class Change(NamedTuple):
    """A fit for the env as it is now. ``n_since`` counts the steps since a change that is beyond doubt, if any is."""

    fit: Fit
    n_since: int | None = None


def periods_of(is_start: Array, steps_since_reports: Array) -> Array:
    """Returns the period of each of the latest steps, with 0 for the oldest. Steps older than that are left out.

    :param is_start: Whether each step begins an episode
    :param steps_since_reports: The number of steps since each report, in rising order
    """
    n_steps, n_starts = len(is_start), np.append(0, np.cumsum(is_start[::-1]))
    edges = [0]
    for edge in [*steps_since_reports[steps_since_reports < n_steps].tolist(), n_steps]:
        if edge - edges[-1] >= _FEWEST_STEPS and n_starts[edge] - n_starts[edges[-1]] >= _FEWEST_EPISODES:
            edges.append(edge)
    # What is left over joins the oldest period.
    lengths = np.diff([*edges[: max(len(edges) - 1, 1)], n_steps])[:_MOST_PERIODS]
    return np.repeat(np.arange(len(lengths)), lengths[::-1])


def allowing_for_change(fit: Fit, periods: Array, influence_by: Callable[[Array], Influence]) -> Change:
    """Turns a fit that pools all of training into a fit for the latest period.

    :param periods: The result of ``periods_of``
    :param influence_by: A function that takes those periods, and returns the influence of the same steps
    """
    if fit.refusal:
        return Change(fit)
    influence = influence_by(periods)
    sizes = np.bincount(periods, influence.squared_weights)
    n_latest = len(np.unique(influence.episodes[periods == periods[-1]]))
    if n_latest < 2 or not sizes.all():
        return Change(fit.refusing(_NOT_STORED))
    estimates = influence.value + np.bincount(periods, influence.errors)
    noise = _noise(influence, periods, sizes)
    # If nothing has varied, the mixture is still needed to count the episodes that bear on the present.
    posteriors = list(_posteriors(estimates, sizes * (noise or 1)))
    latest = posteriors[-1]
    value, variance = latest.moments
    earlier, earlier_variance = posteriors[-1 - _TREND_PERIODS :][0].moments
    # An earlier estimate that was less precise would have moved even without a trend, so less of that counts.
    trend = (value - earlier) * min(math.sqrt(variance / earlier_variance), 1)
    pooled_variance = (noise or 1) / (1 / sizes).sum()
    worth = min(pooled_variance / variance, 1)
    if not noise:
        return Change(fit.revised(fit.value, fit.deviations, worth))
    # Where most pairs are seen once, the fit has noise that the errors within a period do not show.
    unseen = max(float(fit.deviations.var()) - pooled_variance, 0)
    deviations = fit.deviations * math.sqrt((variance + unseen) / (fit.deviations.var() + 1e-300))
    mixture = Mixture(latest.chances, latest.means, np.sqrt(latest.variances + unseen))
    revised = fit.revised(value, deviations, worth).guarded(mixture, Pad.towards(trend, ""))
    if abs(value - np.average(estimates, weights=1 / sizes)) <= SIGNIFICANT * math.sqrt(variance):
        return Change(revised)
    # Two periods are always kept, as one cannot show whether the change goes on.
    first_kept = min(_latest_jump(estimates, sizes), len(estimates) - 2)
    return Change(revised, int(np.count_nonzero(periods >= first_kept)))


def _noise(influence: Influence, periods: Array, sizes: Array) -> float:
    """Returns the variance of a period's estimate divided by its sum of squared weights, or 0 if nothing has varied.

    All periods share one such number, because a period that met a rare outcome would otherwise count for less. A change
    may have raised it, so it is at least the latest period's own.
    """
    episodes = influence.episodes - influence.episodes.min()
    cells, of_steps = np.unique(periods * (episodes.max() + 1) + episodes, return_inverse=True)
    errors, of_cells = np.bincount(of_steps, influence.errors), cells // (episodes.max() + 1)
    n_episodes = np.bincount(of_cells)
    squares = np.bincount(of_cells, errors**2) - np.bincount(of_cells, errors) ** 2 / n_episodes
    noises = squares * n_episodes / np.maximum(n_episodes - 1, 1) / sizes
    noise = max(float(noises.mean()), float(noises[-1]))
    rounding = (1e-9 * influence.value) ** 2 + 1e-18 * float(errors @ errors)
    # Episodes may all be alike within each period, and yet differ between periods.
    return max(noise, rounding / sizes.min()) if np.abs(errors).max() > 1e-9 * abs(influence.value) else 0.0


class _Posterior(NamedTuple):
    """A mixture of normal distributions for the true value."""

    chances: Array
    means: Array
    variances: Array

    @property
    def moments(self) -> tuple[float, float]:
        """The mixture's mean and variance."""
        mean = self.chances @ self.means
        return float(mean), float(self.chances @ (self.variances + (self.means - mean) ** 2))


def _posteriors(estimates: Array, variances: Array) -> Iterator[_Posterior]:
    """Yields the distribution of the true value after each period.

    Each array below has a row for each hazard, and a column for each possible time of the last jump.
    """
    log_chances = np.zeros((len(_HAZARDS), 1))
    means = log_chances + estimates[0]
    spreads = log_chances + variances[0]
    yield _Posterior(special.softmax(log_chances.ravel()), means.ravel(), spreads.ravel())
    for estimate, variance in zip(estimates[1:], variances[1:], strict=True):
        # A new column stands for a jump just now.
        totals = np.logaddexp.reduce(log_chances, axis=1, keepdims=True)
        chances = np.exp(log_chances - totals)
        before = (chances * means).sum(axis=1, keepdims=True)
        after_jump = (chances * (spreads + (means - before) ** 2)).sum(axis=1, keepdims=True) + _JUMP**2 * variance
        log_chances = np.hstack([log_chances + np.log1p(-_HAZARDS), totals + np.log(_HAZARDS)])
        means = np.hstack([means, before])
        spreads = np.hstack([spreads, after_jump])
        # A Kalman filter updates each column with this period's estimate.
        errors = estimate - means
        expected = spreads + variance
        log_chances -= (errors**2 / expected + np.log(expected)) / 2
        means += errors * spreads / expected
        spreads *= variance / expected
        yield _Posterior(special.softmax(log_chances.ravel()), means.ravel(), spreads.ravel())


def _latest_jump(estimates: Array, sizes: Array) -> int:
    """Returns the first period after the split that best divides the estimates into two levels."""
    weights = 1 / sizes
    before = np.cumsum(weights)[:-1]
    excess = np.cumsum(weights * (estimates - np.average(estimates, weights=weights)))[:-1]
    return 1 + int(np.argmax(excess**2 / (before * (weights.sum() - before) + 1e-300)))
