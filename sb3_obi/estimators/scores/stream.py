"""Scores for a target that stays the same: each step is scored once, as it comes."""

import copy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sb3_obi.common.arrays import Array, rows_where
from sb3_obi.core.guards import clearly_narrower
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import Steps
from sb3_obi.core.window import Window
from sb3_obi.estimators.base import Data, Estimator, Solution
from sb3_obi.estimators.features import summarize
from sb3_obi.estimators.scores import distance
from sb3_obi.estimators.scores.baseline import N_FITTED_STEPS, Baseline
from sb3_obi.estimators.scores.distance import SAME_POLICY
from sb3_obi.estimators.scores.estimator import as_solution
from sb3_obi.estimators.scores.life_table import LifeTable, n_ages_kept
from sb3_obi.estimators.scores.order import Order
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.recent import stored_scores
from sb3_obi.estimators.scores.selection import fitted_to_the_data
from sb3_obi.estimators.scores.solution import Scored, ScoreSolution
from sb3_obi.policies.base import Memory

_REFITS = 4 ** np.arange(4, 31)
"""The places in the stream at which the baseline is fitted again, to the steps before."""
_SAMPLED_STARTS = 64
_OTHER_STARTS = (
    "Some episodes lack the chances of their actions, and they start in other states than the rest. "
    "Give those chances (action_prob, in a log), or leave these episodes out."
)


@dataclass
class Stratum:
    """The episodes that the target itself is known to have played, or the others.

    :param divergence: The ``moments`` of their steps' divergences
    :param starts: Those of a sample of their first observations
    """

    table: LifeTable
    divergence: Array
    starts: Array
    is_played: bool

    @property
    def mean_divergence(self) -> float:
        return float(self.divergence[1] / self.divergence[0])

    def absorb(self, other: "Stratum") -> None:
        self.table.absorb(other.table)
        self.divergence = self.divergence + other.divergence
        self.starts = self.starts + other.starts


class ScoreStream(Estimator):
    """``n_left_out`` counts the episodes that began with no ratio. ``left_out`` holds their starts' moments."""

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
        """:param window: It ends with these steps"""
        refits = _REFITS - self.n_steps
        for first, last in pairwise([0, *refits[(refits > 0) & (refits < len(steps))].tolist(), len(steps)]):
            self._add_part(target, steps[first:last], window, len(steps) - first)

    def _add_part(self, target: Target, steps: Steps, window: Window, steps_ago: int) -> None:
        ratios = target.ratios(steps, self.stamp, self.policy_state)
        known = ~np.isnan(ratios)
        carried = self.running.follow(steps, ratios, target.settings.gamma, self._labels(target, steps, ratios, known))
        wanted = ~np.isnan(carried.weights) & (steps.times < n_ages_kept(target))
        finished = wanted & (steps.terminated | steps.truncated)
        self.order.add(ratios[rows_where(known)], carried.returns[rows_where(finished)])
        baselines = np.zeros(len(steps))
        if (controlled := wanted & (carried.weights > 0) & (np.abs(ratios - 1) > SAME_POLICY)).any():
            if self.n_steps in _REFITS:
                # It sees only earlier steps, so it cannot know the action that it is set against.
                self.baseline = Baseline.fitted(target, window.parts(N_FITTED_STEPS + steps_ago, steps_ago))
            if self.baseline is not None:
                rows = rows_where(controlled)
                baselines[rows] = self.baseline(target, steps.observations[rows], steps.times[rows])
        for label, stratum in enumerate(self.strata):
            if (labelled := wanted & (carried.labels == label)).any():
                stratum.table.add(steps, carried, ratios, baselines, labelled)
        self.n_steps += len(steps)

    def _labels(self, target: Target, steps: Steps, ratios: Array, known: Array) -> Array:
        """Place the steps in strata. Only the label of an episode's first step counts, so the rest are −1."""
        starts, labels = (steps.times == 0).nonzero()[0], np.full(len(steps), -1)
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
        """Add it to the stratum of its kind, and return that one's label."""
        for label, stratum in enumerate(self.strata):
            if stratum.is_played == new.is_played:
                stratum.absorb(new)
                return label
        self.strata.append(new)
        return len(self.strata) - 1

    def begins_apart(self, target: Target, steps: Steps) -> bool:
        """Whether these of its steps start in other states than it does as a whole."""
        starts = steps.observations[steps.times == 0]
        sample = _start_moments(target, starts[:: len(starts) // _SAMPLED_STARTS + 1])
        return distance.begin_apart(sum((each.starts for each in self.strata), self.left_out), sample)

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
        scored = stored_scores(data.window, target) if data.unlike_envs else self._scored(target, data)
        if scored and data.trained(target):
            scored = scored._replace(fit=fitted_to_the_data(scored.fit, scored.solution.shift))
        return as_solution(scored, target, data)

    def _scored(self, target: Target, data: Data) -> Scored | None:
        """From every episode; or from those that the target itself played, if that is clearly narrower."""
        strata = [each for each in self.strata if len(each.table.sums)]
        if not strata:
            return None
        pooled = copy.deepcopy(strata[0]) if strata[1:] else strata[0]
        for stratum in strata[1:]:
            pooled.absorb(stratum)
        scored = self._solved(pooled, target)
        if played := next((each for each in strata if each.is_played), None):
            own = scored if played is pooled else self._solved(played, target)
            scored = own if clearly_narrower(own.fit, scored.fit) else scored
            return scored._replace(is_played=not own.fit.refusal or own is scored)
        if distance.begin_apart(pooled.starts, self.left_out):
            return scored._replace(fit=scored.fit.refusing(_OTHER_STARTS))
        if self.n_left_out and not (target.settings.stationary or data.reports):
            return scored._replace(fit=scored.fit.guarded(scored.solution.left_out(self.n_left_out)))
        return scored

    def _solved(self, stratum: Stratum, target: Target) -> Scored:
        """In a sorted log an episode's baseline depends on its actions through its place, so none is used there."""
        solution = ScoreSolution(stratum.table, target.settings, with_control=self.order.is_blind)
        return Scored(solution, solution.fit(stratum.mean_divergence), self.n_steps)


def _start_moments(target: Target, observations: Array) -> Array:
    return distance.moments(summarize(target.observation_space, observations[:_SAMPLED_STARTS]))
