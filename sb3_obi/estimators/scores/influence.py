"""The first-order effect of each stored step on the episode scores of its own period of training."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.balance import equal_shares
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data
from sb3_obi.estimators.change import Influence
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.recent import latest_ratios
from sb3_obi.estimators.scores.solution import ScoreSolution

_LARGEST_EXPONENT = 100
"""A cap on the logarithm of a weight's predicted variance, which would otherwise overflow far from the target."""


def influence(solution: ScoreSolution, data: Data, target: Target, known: Array | None, periods: Array) -> Influence:
    """Returns the influence of the latest steps. With N the episodes that begin in a period, that period's estimate is

        U_0 + Σ γ^t w_t (r + γ (1 − d) U_{t+1} − U_t) / N

    On whole episodes of the target's own, this is their mean return, whatever U is.

    :param known: The ratios of the latest steps, if they have been worked out already
    :param periods: The period of each of the latest steps
    """
    n_steps = len(periods)
    by_age = solution.target
    steps = data.window.outline(n_steps)
    ratios = latest_ratios(data.window, target, n_steps) if known is None else known[-n_steps:]
    earlier = RunningEpisodes().follow(steps, ratios, by_age.gamma).weights
    used = ~np.isnan(earlier) & (steps.times < len(by_age.means))
    times = np.where(used, steps.times, 0)
    ratios = np.where(used, ratios, 1)
    n_starts = np.bincount(periods, used & (steps.times == 0))
    on_policy = used * solution.decay[times] / np.maximum(n_starts, 1)[periods]
    if data.unlike_envs:
        on_policy *= equal_shares(steps)
    weights = on_policy * np.nan_to_num(earlier) * ratios
    later = by_age.gamma * ~steps.terminated * by_age.values[times + 1]
    errors = weights * (steps.rewards + later - by_age.values[times])
    # Far from the target, the weights seen are all small. Their sum of squares then comes from the policies' distance.
    chi_squared = np.bincount(periods, (ratios - 1) ** 2) / np.bincount(periods)
    expected = on_policy**2 * np.exp(np.minimum((times + 1) * np.log1p(chi_squared)[periods], _LARGEST_EXPONENT) / 2)
    is_short = np.bincount(periods, weights**2) < np.bincount(periods, expected)
    return Influence(float(by_age.values[0]), errors, np.where(is_short[periods], expected, weights**2), steps.blocks)
