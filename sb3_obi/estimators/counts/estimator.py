"""The estimator for finite spaces, which joins the counts, their corrections and their guards."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Fit, Pad
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Estimator, Solution, Start
from sb3_obi.estimators.counts.ages import HIDDEN_PAST, age_pad, behavior_gap
from sb3_obi.estimators.counts.evidence import Evidence, StoredSteps
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.influence import influence
from sb3_obi.estimators.counts.optimal import OptimalSolution
from sb3_obi.estimators.counts.past import PastSums
from sb3_obi.estimators.counts.selection import without_selection_bias
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.estimators.counts.tabular import TabularSolution, target_probabilities

_NO_OPTIMUM = "The best policy is unknown: the observations hide part of the state, or some were not recorded."

_TOO_LARGE = (
    "The states are too many to allow for hidden state within the limit on memory. If the observations hold all that "
    "matters and the env never changes, pass markov=True and stationary=True; or lower n_bootstrap."
)


def _corrected(bare: Fit, past: PastSums, solution: TabularSolution, start: Start | None) -> Fit:
    """Return the fit with each pair's steps weighted for hidden state and for a behaviour that changes."""
    if past.is_full:
        return bare.refusing(_TOO_LARGE)
    if not len(past.keys):
        return bare
    correction = past.correction(solution.model, solution.residuals(start), solution.device)
    deviations = bare.deviations + correction.noise
    worth = min((bare.deviations.var() + 1e-300) / (deviations.var() + 1e-300), 1)
    fit = bare.revised(bare.value + correction.of_chances + correction.of_past, deviations, worth)
    # The terms beyond the first order may add as much again.
    return fit.guarded(Pad.towards(correction.of_past, HIDDEN_PAST))


class CountsEstimator(Counts, Estimator):
    """TD with one feature for each state. One table serves every target, as it holds nothing of any policy."""

    def add(self, target: Target, steps: Steps, window: Window) -> None:
        self.count(steps, target.observation_space, target.action_space)

    def detach(self) -> None:
        self.trim()

    def merged(self, other: "CountsEstimator", order: Array, target: Target) -> "CountsEstimator":
        self.absorb(other, order)
        return self

    @property
    def has_ages(self) -> bool:
        """Whether the sums by age hold every episode that was counted. Those from an older file may not."""
        n_starts = self.counts() @ (self.triples()[0] == self.n_states)
        return bool(n_starts and len(self.by_age) and self.by_age[0, 0] >= n_starts)

    def applies(self, target: Target, data: Data) -> bool:
        """Return whether the counts can be used: the target has probabilities, and all episodes share a time limit."""
        has_one_limit = data.episodes.endings.has_one_limit(data.as_seen(target).settings)
        return has_one_limit and self.values(target, data) is not None

    def solve(self, target: Target, data: Data, past: Callable[[], PastSums] | None = None) -> Solution:
        """Return the target's solution. Call it only if the estimator ``applies``.

        :param past: Returns the sums that correct the counts. None if they need no correction
        """
        solution = self.values(target, data)
        assert solution is not None

        def fit(start: Start | None) -> Fit:
            if target.settings.estimand == "fixed_point":
                return solution.fit(start)
            start = start or (Start.balanced(data.window.last(len(data.window))) if data.unlike_envs else None)
            bare = solution.fit(start)
            if bare.refusal:
                return bare
            result = self._for_the_present(bare, solution, start, data)
            if result is None:
                result = bare if past is None else _corrected(bare, past(), solution, start)
            if not target.settings.markov and self.has_ages:
                gap = data.once(behavior_gap, lambda: behavior_gap(solution.model, solution.target.settings))
                result = result.guarded(age_pad(*gap, solution.model, solution.residuals(start)))
            if not data.trained(target):
                return result
            in_training = target.policy.model is not None and not target.settings.trained_on_data
            return without_selection_bias(result, bare.value, start, solution, in_training)

        return Solution(fit, solution.ensemble, solution.objectives)

    def _for_the_present(self, fit: Fit, solution: TabularSolution, start: Start | None, data: Data) -> Fit | None:
        """Return the fit with an allowance for a change in the env, or None if the data span only one period."""
        if (stored := self._stored_steps(solution.target, data)) is None:
            return None
        periods = data.periods(solution.target, lambda: stored.begins_block, int(solution.model.visits.sum()))
        return (
            None if periods is None else data.for_the_present(fit, periods, partial(influence, solution, stored, start))
        )

    def solve_optimal(self, target: Target, data: Data, evidence: Evidence) -> Solution:
        """Return the solution for the best policy. It has no interval if the ``evidence`` shows hidden state."""
        solution = self.optimum(target, data)

        def fit(start: Start | None) -> Fit:
            best = solution.fit(start)
            if not self.masks_follow_states or self.n_skipped or self.model(data).blind.any() or evidence.hides_state:
                return best.refusing(_NO_OPTIMUM)
            # A change in the env is taken to move the optimum as it does the value of the best policy so far.
            greedy = solution.greedy.fit(start)
            present = None if greedy.refusal else self._for_the_present(greedy, solution.greedy, start, data)
            if present is None:
                return best
            scale = max(present.deviations.std() / (greedy.deviations.std() + 1e-300), 1)
            return best.revised(best.value + present.value - greedy.value, best.deviations * scale, scale**-2)

        return Solution(fit, solution.ensemble)

    def n_unexplained_ends(self) -> float:
        """Return how many episodes ended from a state and action that can also go on."""
        model = FittedModel(self)
        return float(model.count @ (~model.continues & (model.by_pair(model.continues) > 0)[model.pair]))

    def model(self, data: Data) -> FittedModel:
        """Return the fitted model, which all targets share."""
        return data.once(FittedModel, lambda: FittedModel(self))

    def optimum(self, target: Target, data: Data) -> OptimalSolution:
        """Return the optimal values in the fitted model."""
        return data.once(OptimalSolution, lambda: OptimalSolution(self.model(data), target, data.episodes))

    def values(self, target: Target, data: Data) -> TabularSolution | None:
        """Return the target's values in the fitted model, or None if it has no probabilities."""

        def solve() -> TabularSolution | None:
            model = self.model(data)
            chances = target_probabilities(model, target)
            known = np.isfinite(chances).all()
            return TabularSolution(model, chances, data.as_seen(target), data.episodes) if known else None

        return data.once((TabularSolution, target.name), solve)

    def evidence(self, target: Target, data: Data) -> Evidence:
        """Return the sums of the tests for hidden state, from the stored steps."""
        if (stored := self._stored_steps(target, data)) is None:
            return Evidence.none()
        return data.once((Evidence, target.name), lambda: stored.evidence(self.values(target, data)))

    def _stored_steps(self, target: Target, data: Data) -> StoredSteps | None:
        if self.n_skipped or not len(data.window):
            return None
        return data.once(StoredSteps, lambda: StoredSteps(data.window.last(len(data.window)), self.model(data), target))
