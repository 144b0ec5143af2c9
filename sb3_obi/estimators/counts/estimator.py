"""The counts as an estimator. One table serves every target, as it holds nothing of any policy."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Fit
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import Steps
from sb3_obi.core.window import Window
from sb3_obi.estimators.base import Data, Estimator, Solution, Start
from sb3_obi.estimators.counts.evidence import Evidence, StoredSteps
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.optimal import OptimalSolution
from sb3_obi.estimators.counts.selection import without_selection_bias
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.estimators.counts.tabular import TabularSolution, target_probabilities

_NO_OPTIMUM = "The best policy is unknown: the observations hide part of the state, or some were not recorded."


class CountsEstimator(Counts, Estimator):
    def add(self, target: Target, steps: Steps, window: Window) -> None:
        self.count(steps, target.observation_space, target.action_space)

    def detach(self) -> None:
        self.trim()

    def merged(self, other: "CountsEstimator", order: Array, target: Target) -> "CountsEstimator":
        self.absorb(other, order)
        return self

    def applies(self, target: Target, data: Data) -> bool:
        """It needs the target's probabilities, and one time limit for all episodes."""
        has_one_limit = data.episodes.endings.has_one_limit(data.as_seen(target).settings)
        return has_one_limit and self.values(target, data) is not None

    def solve(self, target: Target, data: Data) -> Solution:
        solution = self.values(target, data)
        assert solution is not None

        def fit(start: Start | None) -> Fit:
            if target.settings.estimand == "fixed_point":
                return solution.fit(start)
            start = start or (Start.balanced(data.window.last(len(data.window))) if data.unlike_envs else None)
            if not data.trained(target):
                return solution.fit(start)
            in_training = target.policy.model is not None and not target.settings.trained_on_data
            return without_selection_bias(solution.fit(start), start, solution, in_training)

        return Solution(fit, solution.ensemble, solution.objectives)

    def solve_optimal(self, target: Target, data: Data, evidence: Evidence) -> Solution:
        solution = self.optimum(target, data)
        if self.masks_follow_states and not (self.n_skipped or self.model(data).blind.any() or evidence.hides_state):
            return Solution(solution.fit, solution.ensemble)
        return Solution(lambda start: solution.fit(start).refusing(_NO_OPTIMUM), solution.ensemble)

    def n_unexplained_ends(self) -> float:
        model = FittedModel(self)
        return float(model.count @ (~model.continues & (model.by_pair(model.continues) > 0)[model.pair]))

    def model(self, data: Data) -> FittedModel:
        return data.once(FittedModel, lambda: FittedModel(self))

    def optimum(self, target: Target, data: Data) -> OptimalSolution:
        return data.once(OptimalSolution, lambda: OptimalSolution(self.model(data), target, data.episodes))

    def values(self, target: Target, data: Data) -> TabularSolution | None:
        """None if the target has no probabilities."""

        def solve() -> TabularSolution | None:
            model = self.model(data)
            chances = target_probabilities(model, target, model.states[model.pair_state], model.pair_action)
            known = np.isfinite(chances).all()
            return TabularSolution(model, chances, data.as_seen(target), data.episodes) if known else None

        return data.once((TabularSolution, target.name), solve)

    def evidence(self, target: Target, data: Data) -> Evidence:
        if (stored := self._stored_steps(target, data)) is None:
            return Evidence.none()
        return data.once(
            (Evidence, target.name), lambda: stored.evidence(self.values(target, data), data.trained(target))
        )

    def n_since_change(self, target: Target, data: Data) -> int | None:
        stored = self._stored_steps(target, data)
        return None if stored is None else stored.n_since_change(self.values(target, data))

    def _stored_steps(self, target: Target, data: Data) -> StoredSteps | None:
        if self.n_skipped or not len(data.window):
            return None
        return data.once(StoredSteps, lambda: StoredSteps(data.window.last(len(data.window)), self.model(data), target))
