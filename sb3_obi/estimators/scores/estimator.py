"""Wraps the episode scores as a ``Solution``, and says why there is none where the data give no usable episode."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import NO_RATIO, Fit
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Solution, Start
from sb3_obi.estimators.scores.baseline import N_FITTED_STEPS, Baseline
from sb3_obi.estimators.scores.distance import SAME_POLICY, divergences
from sb3_obi.estimators.scores.guards import TOO_FEW, guarded_fit, selection_pad
from sb3_obi.estimators.scores.influence import influence
from sb3_obi.estimators.scores.recent import best_stretch, latest_ratios, latest_table
from sb3_obi.estimators.scores.solution import SCORES, TINY, ScoreSolution

_CHOSEN_STATE = (
    "A chosen state's value has an interval only on finite spaces, or with estimator='model'. "
    "estimand='fixed_point' gives one for TD's approximation."
)


def recent_solution(target: Target, data: Data) -> Solution:
    """Returns the scores of the latest steps, for a target that has changed since its running sums began."""
    if not len(data.window):
        return no_solution(target, data.window)
    n_used, ratios = best_stretch(data.window, target, data.episodes.endings.longest)
    if not n_used:
        return no_solution(target, data.window)
    steps = data.window.outline(len(ratios))
    solution = ScoreSolution(latest_table(steps, ratios, n_used, target, data.unlike_envs), target.settings)
    fit = guarded_fit(solution, float(divergences(ratios[-n_used:]).mean()))
    if fit.diagnostics["mismatch"] > SAME_POLICY:
        as_played = np.append(ratios[:-n_used], np.ones(n_used))
        unweighted = ScoreSolution(latest_table(steps, as_played, n_used, target, data.unlike_envs), target.settings)
        fit = fit.guarded(selection_pad(solution.value - unweighted.value))
    return as_solution(solution, fit, n_used, target, data, ratios)


def as_solution(
    solution: ScoreSolution, fit: Fit, n_steps: int, target: Target, data: Data, ratios: Array | None = None
) -> Solution:
    """Returns the fit as a ``Solution``, widened in training for an env that may have changed.

    :param n_steps: How far back in the stream the scored steps reach
    :param ratios: The ratios of at least those steps, if they have been worked out already
    """
    window = data.window
    periods = data.periods(target, lambda: window.outline(min(n_steps, len(window))).times == 0, n_steps)
    if periods is not None:
        fit = data.for_the_present(fit, periods, partial(influence, solution, data, target, ratios))

    def from_start(start: Start | None) -> Fit:
        if start is None:
            return fit
        return replace(fit, value=fit.value + _advantage(start, window, target)).refusing(_CHOSEN_STATE)

    return Solution(from_start, solution.ensemble, n_steps=n_steps)


def no_solution(target: Target, window: Window) -> Solution:
    """Returns an unbounded solution for data with no usable episode. Its value is that of whatever acted last."""
    if not len(window):
        return Solution.unbounded(NO_RATIO, target.weights.n_columns, math.nan, SCORES)
    steps = window.outline(window.chunk_length)
    note = NO_RATIO if np.isnan(latest_ratios(window, target, len(steps))[-1]) else TOO_FEW
    if (steps.times == 0).any():
        table = latest_table(steps, np.ones(len(steps)), len(steps), target, unlike_envs=False)
        value = ScoreSolution(table, target.settings).value
    else:
        stopping = 1 - target.settings.gamma * (1 - steps.terminated.mean())
        value = float(steps.rewards.mean() * min(1 / (stopping + TINY), target.settings.time_scale))
    return Solution.unbounded(note, target.weights.n_columns, value, SCORES)


def _advantage(start: Start, window: Window, target: Target) -> float:
    """Returns the baseline's estimate of how much better these starts are than the data's own."""
    baseline = Baseline.fitted(target, window.parts(N_FITTED_STEPS))
    ages = np.zeros(len(start.observations), np.int64)
    return float(start.probabilities @ baseline(target, start.observations, ages)) if baseline else 0.0
