"""What each stored step adds to the episode scores of its own period of training."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.balance import equal_shares
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data
from sb3_obi.estimators.change import Influence
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.recent import latest_ratios
from sb3_obi.estimators.scores.solution import ScoreSolution

_LARGEST_EXPONENT = 100
"""It keeps the variance of a period that says nothing finite."""


def influence(solution: ScoreSolution, data: Data, target: Target, known: Array | None, periods: Array) -> Influence:
    """With N the episodes that begin in a period, its estimate is

        U_0 + Σ γ^t w_t (r + γ (1 − d) U_{t+1} − U_t) / N

    which on whole episodes of the target's own is their mean return, whatever U is.

    :param known: The ratios of the latest steps, if they have been worked out
    """
    n_steps, by_age = len(periods), solution.target
    steps = data.window.outline(n_steps)
    ratios = latest_ratios(data.window, target, n_steps) if known is None else known[-n_steps:]
    carried = RunningEpisodes().follow(steps, ratios, by_age.gamma)
    used = ~np.isnan(carried.weights) & (steps.times < len(by_age.means))
    times, ratios = np.where(used, steps.times, 0), np.where(used, ratios, 1)
    n_starts = np.bincount(periods, used & (steps.times == 0))
    on_policy = used * solution.decay[times] / np.maximum(n_starts, 1)[periods]
    if data.unlike_envs:
        on_policy *= equal_shares(steps)
    weights = on_policy * np.nan_to_num(carried.weights) * ratios
    later = by_age.gamma * ~steps.terminated * by_age.values[times + 1]
    errors = weights * (steps.rewards + later - by_age.values[times])
    # A behaviour that has left the target behind shows only small weights, so the policies' distance counts too.
    chi_squared = np.bincount(periods, (ratios - 1) ** 2) / np.bincount(periods)
    expected = on_policy**2 * np.exp(np.minimum((times + 1) * np.log1p(chi_squared)[periods], _LARGEST_EXPONENT) / 2)
    is_short = np.bincount(periods, weights**2) < np.bincount(periods, expected)
    return Influence(float(by_age.values[0]), errors, np.where(is_short[periods], expected, weights**2), steps.blocks)
