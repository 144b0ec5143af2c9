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
from sb3_obi.estimators.scores.life_table import N_STEPS, LifeTable, n_ages_kept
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
    """Episodes whose behaviours are about equally far from the target.

    :param divergence: The ``moments`` of their steps' divergences
    :param starts: Those of a sample of their first observations
    """

    table: LifeTable
    divergence: Array
    starts: Array

    @property
    def mean_divergence(self) -> float:
        return float(self.divergence[1] / self.divergence[0])

    def absorb(self, other: "Stratum") -> None:
        self.table.absorb(other.table)
        self.divergence = self.divergence + other.divergence
        self.starts = self.starts + other.starts


class ScoreStream(Estimator):
    """``left_out`` holds the moments of the starts that had no valid ratio."""

    def __init__(self, target: Target) -> None:
        self.stamp = target.stamp()
        self.strata: list[Stratum] = []
        self.running = RunningEpisodes()
        self.baseline: Baseline | None = None
        self.order = Order()
        self.n_steps = 0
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
            self.left_out = self.left_out + _start_moments(target, steps.observations[starts[~known[starts]]])
        # Targets that take turns to act may share a chunk.
        own = steps.actors == self.stamp
        for rows in filter(np.count_nonzero, (own, known & ~own)):
            firsts = starts[rows[starts]]
            divergence = distance.moments(distance.divergences(ratios[rows_where(rows)]))
            moments = _start_moments(target, steps.observations[firsts[:_SAMPLED_STARTS]])
            labels[firsts] = self._place(Stratum(LifeTable(target.weights), divergence, moments), target)
        return labels

    def _place(self, new: Stratum, target: Target) -> int:
        """Its label: the nearest stratum's, unless their mismatches differ beyond doubt by 1 and by half."""
        if self.strata:
            label = int(np.argmin([abs(each.mean_divergence - new.mean_divergence) for each in self.strata]))
            near = self.strata[label]
            n_by_age = near.table.sums[:, N_STEPS]
            length = n_by_age @ target.settings.gamma ** np.arange(len(n_by_age)) / n_by_age[0] if len(n_by_age) else 1
            if not distance.gap(near.divergence, new.divergence) > max(1 / length, near.mean_divergence / 2):
                near.absorb(new)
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
            self._place(stratum, target)
        self.left_out = self.left_out + other.left_out
        self.order.absorb(other.order)
        return self

    def solve(self, target: Target, data: Data) -> Solution:
        scored = stored_scores(data.window, target) if data.unlike_envs else self._scored(target)
        if scored and data.trained(target):
            scored = scored._replace(fit=fitted_to_the_data(scored.fit, scored.solution.shift))
        return as_solution(scored, target, data)

    def _scored(self, target: Target) -> Scored | None:
        """From every stratum; or from the nearest few, if that is clearly narrower and the rest begin alike.

        In a sorted log, strata are no fair samples, and an episode's baseline depends on its actions through its place.
        """
        strata = sorted((each for each in self.strata if len(each.table.sums)), key=lambda each: each.mean_divergence)
        if not strata:
            return None
        all_starts = sum(each.starts for each in self.strata)
        pooled = strata[0]
        options = []
        for stratum in strata:
            if stratum is not pooled:
                pooled = copy.deepcopy(pooled)
                pooled.absorb(stratum)
            fair = not (self.order.by_actions or distance.begin_apart(pooled.starts, all_starts - pooled.starts))
            if fair or stratum is strata[-1]:
                solution = ScoreSolution(pooled.table, target.settings, with_control=self.order.is_blind)
                options.append((solution, solution.fit(pooled.mean_divergence)))
        nearest = min(options, key=lambda option: option[1].width) if len(options) > 1 else options[0]
        solution, fit = nearest if clearly_narrower(nearest[1], options[-1][1]) else options[-1]
        apart = distance.begin_apart(pooled.starts, self.left_out)
        return Scored(solution, fit.refusing(_OTHER_STARTS) if apart else fit, self.n_steps)


def _start_moments(target: Target, observations: Array) -> Array:
    return distance.moments(summarize(target.observation_space, observations[:_SAMPLED_STARTS]))
