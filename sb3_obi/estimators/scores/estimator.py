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
from sb3_obi.estimators.scores.influence import influence
from sb3_obi.estimators.scores.life_table import LifeTable, n_ages_kept
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.recent import latest_ratios, recent_scores
from sb3_obi.estimators.scores.solution import SCORES, TOO_FEW, Scored, ScoreSolution

_CHOSEN_STATE = (
    "A chosen state's value has an interval only on finite spaces, or with estimator='model'. "
    "estimand='fixed_point' gives one for TD's approximation."
)


def recent_solution(target: Target, data: Data) -> Solution:
    """For a target that has changed since any sums began."""
    if not len(data.window):
        return as_solution(None, target, data)
    scored, ratios = recent_scores(data.window, target, data.episodes.endings.longest, data.unlike_envs)
    return as_solution(scored, target, data, ratios)


def as_solution(scored: Scored | None, target: Target, data: Data, ratios: Array | None = None) -> Solution:
    """:param ratios: Of the latest steps, at least as many as were scored"""
    window = data.window
    if scored is None:
        return Solution.unbounded(*_excuse(window, target), estimator=SCORES)

    n_stored = min(scored.n_steps, len(window))
    periods = data.periods(target, lambda: window.outline(n_stored).times == 0, scored.n_steps)
    present = scored.fit
    if periods is not None:
        present = data.for_the_present(present, periods, partial(influence, scored.solution, data, target, ratios))

    def fit(start: Start | None) -> Fit:
        if start is None:
            return present
        return replace(present, value=present.value + _advantage(start, window, target)).refusing(_CHOSEN_STATE)

    return Solution(fit, scored.solution.ensemble, n_steps=scored.n_steps, is_played=scored.is_played)


def _excuse(window: Window, target: Target) -> tuple[str, int, float]:
    """With no usable episode, the best guess left is the value of whatever acted last."""
    n_columns, gamma = target.weights.n_columns, target.settings.gamma
    if not len(window):
        return NO_RATIO, n_columns, math.nan
    steps = window.outline(window.chunk_length)
    note = NO_RATIO if np.isnan(latest_ratios(window, target, len(steps))[-1]) else TOO_FEW
    if not (steps.times == 0).any():
        length = min(1 / (1 - gamma * (1 - steps.terminated.mean()) + 1e-300), target.settings.time_scale)
        return note, n_columns, float(steps.rewards.mean() * length)
    ones, table = np.ones(len(steps)), LifeTable(target.weights)
    carried = RunningEpisodes().follow(steps, ones, gamma)
    table.add(steps, carried, ones, 0 * ones, ~np.isnan(carried.weights) & (steps.times < n_ages_kept(target)))
    return note, n_columns, ScoreSolution(table, target.settings).value


def _advantage(start: Start, window: Window, target: Target) -> float:
    """A guess at how much better these starts are than the data's."""
    baseline = Baseline.fitted(target, window.parts(N_FITTED_STEPS))
    ages = np.zeros(len(start.observations), np.int64)
    return float(start.probabilities @ baseline(target, start.observations, ages)) if baseline else 0.0
