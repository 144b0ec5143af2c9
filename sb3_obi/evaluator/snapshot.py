"""Run a target's estimators on the memory, and combine their answers."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from sb3_obi.core.episodes import OUT_OF_ORDER
from sb3_obi.core.guards import Cover, Fit, Unbounded
from sb3_obi.core.target import Target
from sb3_obi.core.window import USUAL_STEPS
from sb3_obi.estimators.base import Solution, Start
from sb3_obi.estimators.counts.evidence import Evidence, StoredSteps
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.missing import Gaps
from sb3_obi.estimators.counts.optimal import OptimalSolution
from sb3_obi.estimators.counts.selection import without_luck
from sb3_obi.estimators.counts.tabular import COUNTS, TabularSolution, target_probabilities
from sb3_obi.estimators.fixed_point.learner import FixedPointLearner
from sb3_obi.estimators.scores import estimator as scores
from sb3_obi.estimators.scores.recent import recent_scores, stored_scores
from sb3_obi.estimators.scores.selection import fitted_to_the_data
from sb3_obi.estimators.scores.solution import SCORES, Scored
from sb3_obi.estimators.scores.stream import ScoreStream
from sb3_obi.evaluator import choice
from sb3_obi.evaluator.storage import OPTIMAL, SCALAR, Learner, Memory, new_learner
from sb3_obi.lsa.weights import CLUSTERS, SEGMENTS

NEEDS_FIXED_TARGET = (
    "Batch means and random scaling read the path of one policy's estimate, so the target must not change; "
    "use interval='plugin' or the default."
)
_SCALAR_NOTE = "Widened to hold the matrix gain's interval: the scalar steps may not have arrived."
_FEATURES_NOTE = "Widened to hold an interval that does not rely on these features."
_NO_OPTIMUM = "The best policy is unknown: the observations hide part of the state, or some were not recorded."


class Snapshot:
    """Answers questions about a memory, without changing it. No work is done twice."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.window = memory, memory.window
        self._stored: StoredSteps | None = None
        self._optimal: OptimalSolution | None = None
        self._counted: dict[str, TabularSolution | None] = {}
        self._scored: dict[str, Scored | None] = {}
        self._evidence: dict[str, Evidence] = {}

    @cached_property
    def _model(self) -> FittedModel:
        assert self.memory.counts is not None
        return FittedModel(self.memory.counts)

    @property
    def n_unexplained_ends(self) -> Callable[[], float] | None:
        """What ``Endings`` needs of the counts, if there are any."""
        return None if self.memory.counts is None else lambda: self._model.n_unexplained_ends()

    def solve(self, target: Target) -> Solution:
        if not self.memory.episodes.has_data:
            return Solution.unbounded("No data yet.", target.weights.n_columns, math.nan)
        if target.weights.scheme == SEGMENTS and target.stamp() != self.memory.first_stamps[target.name]:
            return Solution.unbounded(NEEDS_FIXED_TARGET, target.weights.n_columns, math.nan)
        kinds, target = self.memory.estimators(target), self._as_seen(target)
        solution, *references = (self._solve(kind, target) for kind in kinds)

        def fit(start: Start | None) -> Fit:
            result, others = solution.fit(start), [reference.fit(start) for reference in references]
            if others:
                result = _holding(result, others, kinds)
            if kinds[0] == SCALAR and len(theta := solution.ensemble().theta.numpy()):
                progress = {"distance_to_go": others[0].value - result.value, **references[0].objectives(theta)}
                result = replace(result, diagnostics=result.diagnostics | progress)
                if target.weights.scheme == CLUSTERS:
                    # The sandwich does not depend on the gain.
                    result = replace(result, deviations=others[0].deviations)
            if not math.isfinite(result.value) or (others and any(isinstance(g, Unbounded) for g in result.guards)):
                result = replace(result, value=others[-1].value if others else result.value)
            return self._for_these_episodes(result, start, target)

        return Solution(fit, solution.ensemble)

    def _as_seen(self, target: Target) -> Target:
        settings = self.memory.episodes.endings.as_seen(target.settings)
        return target if settings == target.settings else replace(target, settings=settings)

    @cached_property
    def _unlike_envs(self) -> bool:
        return not self.memory.merged and self.memory.episodes.endings.by_env.differ

    def _for_these_episodes(self, fit: Fit, start: Start | None, target: Target) -> Fit:
        """What holds of the data whatever the estimator."""
        episodes = self.memory.episodes
        n_blocks, origin = episodes.n_independent, (episodes.checksum, target.weights.seed)
        runner_up = fit.runner_up and self._for_these_episodes(fit.runner_up, start, target)
        fit = replace(fit, n_blocks=min(fit.n_blocks, n_blocks), origin=origin, runner_up=runner_up)
        if len(episodes.groups) and n_blocks > 1:
            # The fit absorbs one group's worth of the spread.
            fit = replace(fit, deviations=fit.deviations * math.sqrt(n_blocks / (n_blocks - 1)))
        if ambiguity := episodes.endings.refusal(self.n_unexplained_ends, target.settings):
            return fit.refusing(ambiguity)
        return fit.refusing(OUT_OF_ORDER) if start is None and episodes.out_of_order else fit

    def _solve(self, kind: str, target: Target) -> Solution:
        if kind == COUNTS:
            return self._counts_or_scores(target)
        if kind == OPTIMAL:
            return self._optimal_unless_hidden(target)
        if kind == SCORES:
            return scores.as_solution(self._scores(target), self.window, target)
        learner = self.learner(kind, target)
        assert isinstance(learner, FixedPointLearner)
        return learner.solve(target, self.memory.episodes.n_blocks)

    def _stream(self, kind: str, target: Target) -> Learner | None:
        """A copy of the running sums with every step so far, unless the target has changed since they began."""
        learner = self.memory.learners[target.name].get(kind)
        if learner is None or learner.stamp != target.stamp():
            return None
        learner = copy.deepcopy(learner)
        for steps in self.window.unchunked():
            learner.add(target, steps, self.window)
        return learner

    def learner(self, kind: str, target: Target) -> Learner:
        """Sums for the target as it is now, which the caller may keep."""
        learner = self._stream(kind, target)
        if learner is None:
            learner = new_learner(kind, target)
            recent = self._scores(target) if kind == SCORES else None
            if len(self.window):
                learner.add(target, self.window.last(recent.n_steps if recent else len(self.window)), self.window)
        return learner

    def _scores(self, target: Target) -> Scored | None:
        if target.name not in self._scored:
            target, scored = self._as_seen(target), None
            if isinstance(stream := self._stream(SCORES, target), ScoreStream):
                scored = stored_scores(self.window, target) if self._unlike_envs else stream.solve(target)
                if scored and self.memory.trained(target):
                    scored = scored._replace(fit=fitted_to_the_data(scored.fit, scored.solution.shift))
            elif len(self.window):
                scored = recent_scores(self.window, target, self.memory.episodes.endings.longest, self._unlike_envs)
            self._scored[target.name] = scored
        return self._scored[target.name]

    def _counts(self, target: Target) -> TabularSolution | None:
        """None if the target has no probabilities."""
        if target.name not in self._counted:
            model = self._model
            probabilities = target_probabilities(model, target, model.states[model.pair_state], model.pair_action)
            usable = np.isfinite(probabilities).all()
            self._counted[target.name] = (
                TabularSolution(model, probabilities, self._as_seen(target), self.memory.episodes) if usable else None
            )
        return self._counted[target.name]

    def _counts_or_scores(self, target: Target) -> Solution:
        solution, memory = self._counts(target), self.memory
        if solution is None or not memory.episodes.endings.has_one_limit(target.settings):
            return self._solve(SCORES, target)
        if target.settings.estimand == "fixed_point":
            return Solution(solution.fit, solution.ensemble, solution.objectives)
        evidence = self.evidence(target)
        untested = bool(memory.merged) and evidence.is_scant(self._model, USUAL_STEPS)
        finding = choice.HIDDEN if evidence.hides_state else choice.UNTESTED if untested else None

        def fit(start: Start | None) -> Fit:
            weighted = Start.balanced(self.window.last(len(self.window))) if self._unlike_envs else None
            counts = solution.fit(start or weighted)
            if memory.trained(target):
                in_training = target.policy.model is not None and not target.settings.trained_on_data
                counts = without_luck(counts, start or weighted, solution, in_training)
            if start is not None:
                return choice.for_chosen_start(counts, finding)
            of_episodes = self._solve(SCORES, target).fit(None)
            return choice.choose(counts, of_episodes, evidence, finding, memory.lacks_probabilities)

        return Solution(fit, solution.ensemble, solution.objectives)

    def optimal(self, target: Target) -> OptimalSolution:
        self._optimal = self._optimal or OptimalSolution(self._model, target, self.memory.episodes)
        return self._optimal

    def _optimal_unless_hidden(self, target: Target) -> Solution:
        solution, counts = self.optimal(target), self._model.counts
        whole = counts.masks_follow_states and not counts.n_skipped and not self._model.blind.any()
        if whole and not self.evidence(target).hides_state:
            return Solution(solution.fit, solution.ensemble)
        return Solution(lambda start: solution.fit(start).refusing(_NO_OPTIMUM), solution.ensemble)

    def _stored_steps(self, target: Target) -> StoredSteps | None:
        if self._stored is None and len(self.window) and not self._model.counts.n_skipped:
            self._stored = StoredSteps(self.window.last(len(self.window)), self._model, target)
        return self._stored

    def evidence(self, target: Target) -> Evidence:
        """From the window, and from any streams that were merged."""
        if target.name not in self._evidence:
            evidence, stored = self.memory.evidence.get(target.name, Evidence.none()), self._stored_steps(target)
            if stored:
                evidence += stored.evidence(self._counts(target), self.memory.trained(target))
            self._evidence[target.name] = evidence
        return self._evidence[target.name]

    def n_since_change(self, target: Target) -> int | None:
        """How many of the latest steps seem to come from another env than the earlier ones, if any do."""
        kinds = self.memory.estimators(target)
        if not self.memory.episodes.has_data or target.weights.scheme == SEGMENTS:
            return None
        # Under hidden state, the counts drift with the policy.
        if SCORES in kinds or self.memory.hid_state or self._unlike_envs:
            scored = self._scores(target)
            return scores.n_since_change(scored, self.window, target, self._unlike_envs) if scored else None
        stored = self._stored_steps(target) if {COUNTS, OPTIMAL} & set(kinds) else None
        return stored.n_since_change(self._counts(target)) if stored else None

    def hides_state(self, target: Target) -> bool:
        return (
            self.memory.episodes.has_data
            and COUNTS in self.memory.estimators(target)
            and self.evidence(target).hides_state
        )

    def gaps(self, target: Target) -> Gaps:
        counted = self.memory.episodes.has_data and COUNTS in self.memory.estimators(target)
        return Gaps.of(solution) if counted and (solution := self._counts(target)) else Gaps()


def _holding(fit: Fit, others: list[Fit], kinds: list[str]) -> Fit:
    notes = [_SCALAR_NOTE if kind == SCALAR else _FEATURES_NOTE for kind in kinds]
    covers = [Cover(replace(other, runner_up=None), note) for other, note in zip(others, notes, strict=False)]
    diagnostics = others[-1].diagnostics | fit.diagnostics
    return replace(fit, diagnostics=diagnostics, assumption=others[-1].assumption).guarded(*covers)
