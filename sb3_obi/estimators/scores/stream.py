"""Scores for a target that stays the same, for which each step is added to running sums as it arrives."""

import copy
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sb3_obi.common.arrays import Array, rows_where
from sb3_obi.core.guards import HOLD_OUT, Fit, clearly_narrower
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Estimator, Solution
from sb3_obi.estimators.features import summarize
from sb3_obi.estimators.scores import distance
from sb3_obi.estimators.scores.baseline import N_FITTED_STEPS, Baseline
from sb3_obi.estimators.scores.distance import FAR, SAME_POLICY
from sb3_obi.estimators.scores.estimator import as_solution, no_solution
from sb3_obi.estimators.scores.guards import guarded_fit, left_out_pad, selection_pad
from sb3_obi.estimators.scores.life_table import LifeTable, usable_steps
from sb3_obi.estimators.scores.order import Order
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.recent import latest_ratios, latest_table
from sb3_obi.estimators.scores.solution import ScoreSolution
from sb3_obi.policies.base import Memory

_REFITS = 4 ** np.arange(4, 31)
"""The stream's lengths at which the baseline is fitted again. They grow fourfold, so fitting is a small cost."""
_SAMPLED_STARTS = 64
"""The most first observations that are summarised from one batch, since they may be images."""
_OTHER_STARTS = (
    "Some episodes lack the chances of their actions, and they start in other states than the rest. "
    "Give those chances (action_prob, in a log), or leave these episodes out."
)


@dataclass
class Stratum:
    """The sums for one kind of episode: those that the target itself is known to have played, or all the others.

    :param divergence: The ``moments`` of their steps' divergences
    :param starts: The ``moments`` of a sample of their first observations
    """

    table: LifeTable
    divergence: Array
    starts: Array
    is_played: bool

    def solved(self, settings: Settings, with_control: bool) -> tuple[ScoreSolution, Fit]:
        solution = ScoreSolution(self.table, settings, with_control)
        return solution, guarded_fit(solution, float(self.divergence[1] / self.divergence[0]))

    def absorb(self, other: "Stratum") -> None:
        self.table.absorb(other.table)
        self.divergence = self.divergence + other.divergence
        self.starts = self.starts + other.starts


class ScoreStream(Estimator):
    """The running sums of the episode scores.

    ``n_left_out`` counts the episodes that began with no ratio, and ``left_out`` holds the ``moments`` of their starts.
    """

    def __init__(self, target: Target) -> None:
        self.stamp = target.stamp()
        self.strata: list[Stratum] = []
        self.running = RunningEpisodes()
        self.baseline: Baseline | None = None
        self.order = Order()
        self.n_steps = 0
        self.n_left_out = 0
        self.left_out = np.zeros((3, 1))
        self.policy_state: Memory = {}

    def add(self, target: Target, steps: Steps, window: Window) -> None:
        """Adds the steps, which must be the window's latest. They are split wherever the baseline is fitted again."""
        refits = _REFITS - self.n_steps
        for first, last in pairwise([0, *refits[(refits > 0) & (refits < len(steps))].tolist(), len(steps)]):
            self._add_part(target, steps[first:last], window, len(steps) - first)

    def _add_part(self, target: Target, steps: Steps, window: Window, steps_ago: int) -> None:
        ratios = target.ratios(steps, self.stamp, self.policy_state)
        known = ~np.isnan(ratios)
        so_far = self.running.follow(steps, ratios, target.settings.gamma, self._labels(target, steps, ratios, known))
        wanted = usable_steps(target, steps, so_far)
        finished = wanted & (steps.terminated | steps.truncated)
        self.order.add(ratios[rows_where(known)], so_far.returns[rows_where(finished)])
        baselines = np.zeros(len(steps))
        if (controlled := wanted & (so_far.weights > 0) & (np.abs(ratios - 1) > SAME_POLICY)).any():
            if self.n_steps in _REFITS:
                # The baseline must be fitted to earlier steps only, or the control variate would not have mean zero.
                self.baseline = Baseline.fitted(target, window.parts(N_FITTED_STEPS + steps_ago, steps_ago))
            if self.baseline is not None:
                rows = rows_where(controlled)
                baselines[rows] = self.baseline(target, steps.observations[rows], steps.times[rows])
        for label, stratum in enumerate(self.strata):
            if (labelled := wanted & (so_far.labels == label)).any():
                stratum.table.add(steps, so_far, ratios, baselines, labelled)
        self.n_steps += len(steps)

    def _labels(self, target: Target, steps: Steps, ratios: Array, known: Array) -> Array:
        """Adds the steps' moments to their strata, and returns the stratum of each first step, with −1 for the rest."""
        starts = np.flatnonzero(steps.times == 0)
        labels = np.full(len(steps), -1)
        if not known.all():
            self.n_left_out += int(np.count_nonzero(~known[starts]))
            self.left_out = self.left_out + _start_moments(target, steps.observations[starts[~known[starts]]])
        # Targets that take turns to act may share a chunk.
        own = steps.actors == self.stamp
        for rows, is_played in ((own, True), (known & ~own, False)):
            if rows.any():
                firsts = starts[rows[starts]]
                divergence = distance.moments(distance.divergences(ratios[rows_where(rows)]))
                moments = _start_moments(target, steps.observations[firsts[:_SAMPLED_STARTS]])
                labels[firsts] = self._place(Stratum(LifeTable(target.weights), divergence, moments, is_played))
        return labels

    def _place(self, new: Stratum) -> int:
        """Adds the new sums to the stratum of their kind, and returns the index of that stratum."""
        for label, stratum in enumerate(self.strata):
            if stratum.is_played == new.is_played:
                stratum.absorb(new)
                return label
        self.strata.append(new)
        return len(self.strata) - 1

    def begins_apart(self, target: Target, steps: Steps) -> bool:
        """Returns whether the episodes among these steps start in other states than those of the whole stream."""
        starts = steps.observations[steps.times == 0]
        sample = _start_moments(target, starts[:: len(starts) // _SAMPLED_STARTS + 1])
        return distance.starts_differ(sum((each.starts for each in self.strata), self.left_out), sample)

    def detach(self) -> None:
        self.running = RunningEpisodes()
        self.baseline = None
        self.n_steps = 0
        self.policy_state = {}
        self.order.last_return = np.nan

    def merged(self, other: "ScoreStream", order: Array, target: Target) -> "ScoreStream":
        for stratum in other.strata:
            stratum.table.signed = stratum.table.signed.take(order, axis=2)
            self._place(stratum)
        self.n_left_out += other.n_left_out
        self.left_out = self.left_out + other.left_out
        self.order.absorb(other.order)
        return self

    def solve(self, target: Target, data: Data) -> Solution:
        strata = [_from_window(target, data.window)] if data.unlike_envs else self.strata
        strata = [each for each in strata if len(each.table.sums)]
        if not strata:
            return no_solution(target, data.window)
        solution, fit, is_played = self._scored(strata, target.settings, data)
        if data.trained(target):
            # Far from the behaviour, a policy that was fitted to the data may even be worse than the behaviour.
            is_far = fit.diagnostics["mismatch"] > FAR
            fit = fit.refusing(HOLD_OUT) if is_far else fit.guarded(selection_pad(solution.shift))
        n_steps = len(data.window) if data.unlike_envs else self.n_steps
        return replace(as_solution(solution, fit, n_steps, target, data), is_played=is_played)

    def _scored(self, strata: list[Stratum], settings: Settings, data: Data) -> tuple[ScoreSolution, Fit, bool]:
        """Scores every episode, or only those that the target itself played if that is clearly narrower.

        The last result says whether the target played enough of the episodes for those to stand on their own.
        """
        pooled = copy.deepcopy(strata[0]) if strata[1:] else strata[0]
        for stratum in strata[1:]:
            pooled.absorb(stratum)
        # In a sorted log, an episode's place, and so its baseline, depends on its actions.
        with_control = not self.order.is_sorted
        solution, fit = pooled.solved(settings, with_control)
        if pooled.is_played and len(strata) == 1:
            return solution, fit, True
        if played := next((each for each in strata if each.is_played), None):
            own, own_fit = played.solved(settings, with_control)
            return (own, own_fit, True) if clearly_narrower(own_fit, fit) else (solution, fit, not own_fit.refusal)
        if distance.starts_differ(pooled.starts, self.left_out):
            fit = fit.refusing(_OTHER_STARTS)
        elif self.n_left_out and not (settings.stationary or data.reports):
            fit = fit.guarded(left_out_pad(solution, self.n_left_out))
        return solution, fit, False


def _from_window(target: Target, window: Window) -> Stratum:
    """Sums the stored steps again with an equal share for each env, which running sums cannot give."""
    n_steps = len(window)
    ratios = latest_ratios(window, target, n_steps)
    table = latest_table(window.outline(n_steps), ratios, n_steps, target, unlike_envs=True)
    divergence = distance.moments(distance.divergences(ratios[~np.isnan(ratios)]))
    return Stratum(table, divergence, np.zeros((3, 1)), is_played=False)


def _start_moments(target: Target, observations: Array) -> Array:
    return distance.moments(summarize(target.observation_space, observations[:_SAMPLED_STARTS]))
