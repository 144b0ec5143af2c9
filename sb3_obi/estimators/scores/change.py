"""Find a change in the env from the errors of weighted episodes."""

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data
from sb3_obi.estimators.scores.baseline import N_FITTED_STEPS
from sb3_obi.estimators.scores.life_table import ENDED, REWARD
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.recent import latest_ratios
from sb3_obi.estimators.scores.solution import Scored
from sb3_obi.inference.testing import change_point, suffix_sums


def n_since_change(scored: Scored, data: Data, target: Target, ratios: Array | None) -> int | None:
    """How many of the latest steps hold episodes whose returns, rewards or ends are clearly unlike the rest."""
    n_steps = min(scored.n_steps, N_FITTED_STEPS, len(data.window))
    if scored.fit.refusal or not n_steps:
        return None
    steps = data.once(("outline", n_steps), lambda: data.window.outline(n_steps))
    ratios = latest_ratios(data.window, target, n_steps) if ratios is None else ratios[-n_steps:]
    first = np.flatnonzero(steps.times == 0)
    solution, by_age = scored.solution, scored.solution.target
    ending = by_age.means[:, ENDED]
    expected = np.column_stack([by_age.values[:-1], by_age.means[:, REWARD], ending])
    variances = np.column_stack([solution.variances, solution.reward_variances, ending * (1 - ending)])
    carried = RunningEpisodes().follow(steps, ratios, target.settings.gamma, np.cumsum(steps.times == 0) - 1)
    columns = (steps.times, steps.rewards, steps.terminated, carried.weights, ratios, carried.labels)
    ages = solution.decay, by_age.gamma * by_age.values[1:], expected, variances
    all_errors, spreads, lost, heaviest = _errors_by_episode(tuple(map(read_only, columns)), ages, len(first))
    sizes = np.abs(by_age.values).max(), *np.abs(expected[:, 1:]).max(axis=0)
    deviations = np.sqrt((solution.decay * by_age.occupancy)[:-1] @ variances)
    shifts = _shifts_from_lost_weight(lost)
    places = []
    for errors, spread, size, deviation in zip(all_errors, spreads, sizes, deviations, strict=True):
        if data.unlike_envs:
            envs = steps.envs[first]
            errors -= (np.bincount(envs, errors) / np.maximum(np.bincount(envs), 1))[envs]
        # Rounding is no evidence.
        places.append(change_point(errors, spread + (1e-6 * size) ** 2, deviation * shifts, heaviest**2))
    latest = max((place for place in places if place is not None), default=None)
    return None if latest is None else len(steps) - int(first[latest])


def _shifts_from_lost_weight(lost: Array) -> Array:
    """How far each suffix's errors may add up from zero in the same env, in an episode's standard deviations.

    A behaviour that has left the target behind no longer shows a share m of its episodes. Their absence moves the mean
    error by at most √m (Cauchy and Schwarz). Two standard errors of m are noise, which the test already allows for.
    """
    missing = np.maximum(suffix_sums(lost) - 2 * np.sqrt(suffix_sums(lost**2)), 0)
    return np.asarray(np.sqrt(missing * np.arange(len(lost), 0, -1)))


@compiled
def _errors_by_episode(columns: Arrays, ages: Arrays, n_episodes: int) -> Arrays:
    """The weighted errors of ``r + γ (1 − d) U_{t+1}``, of r and of d, and their variances: each (3, episodes).

    Then the discounted weight that each episode has lost, and the highest that it has had.
    """
    times, rewards, ended, earlier, ratios, episodes = columns
    decay, later, expected, variances = ages
    errors, spreads = np.zeros((3, n_episodes)), np.zeros((3, n_episodes))
    lost, heaviest = np.zeros(n_episodes), np.ones(n_episodes)
    for i, t in enumerate(times):
        if t < len(later) and not np.isnan(earlier[i]):
            weight = earlier[i] * ratios[i] * decay[t]
            lost[episodes[i]] += earlier[i] * decay[t] - weight
            heaviest[episodes[i]] = max(heaviest[episodes[i]], weight)
            for k, seen in enumerate((rewards[i] + (0.0 if ended[i] else later[t]), rewards[i], 1.0 * ended[i])):
                errors[k, episodes[i]] += weight * (seen - expected[t, k])
                spreads[k, episodes[i]] += weight**2 * variances[t, k]
    return errors, spreads, lost, heaviest
