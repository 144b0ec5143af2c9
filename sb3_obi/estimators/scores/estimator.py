"""Episode scores for any target, and what to say where there are none."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import NO_RATIO, Fit
from sb3_obi.core.target import Target
from sb3_obi.core.window import Window
from sb3_obi.estimators.base import Data, Solution, Start
from sb3_obi.estimators.scores.baseline import N_FITTED_STEPS, Baseline
from sb3_obi.estimators.scores.life_table import ENDED, REWARD, LifeTable, n_ages_kept
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.recent import recent_scores
from sb3_obi.estimators.scores.solution import SCORES, TOO_FEW, Scored, ScoreSolution
from sb3_obi.inference.testing import change_point

_CHOSEN_STATE = (
    "A chosen state's value has an interval only on finite spaces, or from a learned model. "
    "estimand='fixed_point' gives one for TD's approximation."
)


def recent_solution(target: Target, data: Data) -> Solution:
    """For a target that has changed since any sums began."""
    longest = data.episodes.endings.longest
    return as_solution(
        recent_scores(data.window, target, longest, data.unlike_envs) if len(data.window) else None, target, data
    )


def as_solution(scored: Scored | None, target: Target, data: Data) -> Solution:
    window = data.window
    if scored is None:
        return Solution.unbounded(*_excuse(window, target), estimator=SCORES)

    def fit(start: Start | None) -> Fit:
        if start is None:
            return scored.fit
        return replace(scored.fit, value=scored.fit.value + _advantage(start, window, target)).refusing(_CHOSEN_STATE)

    change = partial(_n_since_change, scored, window, target, data.unlike_envs)
    return Solution(fit, scored.solution.ensemble, n_since_change=change, n_steps=scored.n_steps)


def _excuse(window: Window, target: Target) -> tuple[str, int, float]:
    """With no usable episode, the best guess left is the value of whatever acted last."""
    n_columns, gamma = target.weights.n_columns, target.settings.gamma
    if not len(window):
        return NO_RATIO, n_columns, math.nan
    steps = window.last(window.chunk_length)
    note = NO_RATIO if np.isnan(target.ratios(steps, target.stamp(), {})[-1]) else TOO_FEW
    if not (steps.times == 0).any():
        length = min(1 / (1 - gamma * (1 - steps.terminated.mean()) + 1e-300), target.settings.time_scale)
        return note, n_columns, float(steps.rewards.mean() * length)
    ones, table = np.ones(len(steps)), LifeTable(target.weights)
    carried = RunningEpisodes().follow(steps, ones, gamma)
    table.add(steps, carried, ones, 0 * ones, ~np.isnan(carried.weights) & (steps.times < n_ages_kept(target)))
    return note, n_columns, ScoreSolution(table, target.settings).value


def _advantage(start: Start, window: Window, target: Target) -> float:
    """A guess at how much better these starts are than the data's."""
    if not len(window):
        return 0.0
    steps = window.last(N_FITTED_STEPS)
    baseline = Baseline.fitted(target, steps, target.ratios(steps, target.stamp(), {}))
    ages = np.zeros(len(start.observations), np.int64)
    return float(start.probabilities @ baseline(target, start.observations, ages)) if baseline else 0.0


def _n_since_change(scored: Scored, window: Window, target: Target, unlike_envs: bool) -> int | None:
    """How many of the latest steps hold episodes whose returns, rewards or ends are clearly unlike the rest."""
    if scored.fit.refusal or not len(window):
        return None
    steps = window.last(min(scored.n_steps, N_FITTED_STEPS))
    by_age = scored.solution.target
    ratios = target.ratios(steps, target.stamp(), {})
    first = np.flatnonzero(steps.times == 0)
    carried = RunningEpisodes().follow(steps, ratios, target.settings.gamma, np.cumsum(steps.times == 0) - 1)
    rows = ~np.isnan(carried.weights) & (steps.times < len(by_age.means))
    rewards, ended, times = steps.rewards[rows], steps.terminated[rows], steps.times[rows]
    solution, labels, places = scored.solution, carried.labels[rows], []
    weights = (carried.weights * ratios)[rows] * solution.decay[times]
    ending = by_age.means[:, ENDED]
    for seen, expected, variances in (
        (rewards + by_age.gamma * ~ended * by_age.values[times + 1], by_age.values, solution.variances),
        (rewards, by_age.means[:, REWARD], solution.reward_variances),
        (ended, ending, ending * (1 - ending)),
    ):
        errors: Array = np.bincount(labels, weights * (seen - expected[times]), len(first))
        if unlike_envs:
            envs = steps.envs[first]
            errors = errors - (np.bincount(envs, errors) / np.maximum(np.bincount(envs), 1))[envs]
        rounding = (1e-6 * np.abs(expected).max()) ** 2
        places.append(change_point(errors, np.bincount(labels, weights**2 * variances[times], len(first)) + rounding))
    latest = max((place for place in places if place is not None), default=None)
    return None if latest is None else len(steps) - int(first[latest])
