"""Run a target's estimators on the memory, and combine their answers."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from sb3_obi.evaluation import mismatch
from sb3_obi.evaluation.approximation import TOO_FAR
from sb3_obi.evaluation.doubly_robust import WeightedCounts
from sb3_obi.evaluation.episodes import OUT_OF_ORDER
from sb3_obi.evaluation.fitted_model import FittedModel
from sb3_obi.evaluation.fixed_point import NO_RATIO, FixedPointLearner
from sb3_obi.evaluation.guards import NUMERICAL_TROUBLE, Cover, Fit, Unbounded
from sb3_obi.evaluation.hidden_state import Evidence, RecentSteps, SecondOpinion, guard_hidden_state
from sb3_obi.evaluation.memory import OPTIMAL, SCALAR, TABULAR, WEIGHTED, Learner, Memory, new_learner
from sb3_obi.evaluation.missing import Gaps
from sb3_obi.evaluation.optimal import OptimalSolution
from sb3_obi.evaluation.optimism import guard_optimism
from sb3_obi.evaluation.solution import Solution, Start
from sb3_obi.evaluation.tabular import TabularSolution, target_probabilities
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.weighted import WeightedLearner
from sb3_obi.lsa.weights import CLUSTERS, SEGMENTS

NEEDS_FIXED_TARGET = (
    "Batch means and random scaling read the path of one policy's estimate, so the target must not change; "
    "use interval='plugin' or the default."
)
# A changing target's steps are read again at every report, and more than this would slow training.
_AMPLE_STEPS = 16_384
_TOO_FEW = "Too few episodes have been seen from their start; eval_env= or evaluate() can supply more."
_NONE_NEAR = (
    "None of the merged data can speak for this target: they lack valid importance ratios, or come from policies too "
    "far from it. Roll the target out itself, with evaluate()."
)
_SCALAR_NOTE = "Widened to hold the matrix gain's interval: the scalar steps may not have arrived."
_FEATURES_NOTE = "Widened to hold an interval that does not rely on these features."


class Snapshot:
    """Answers questions about a memory, without changing it. Work that targets share is done once."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.window = memory, memory.window
        self._recent: RecentSteps | None = None
        self._optimal: OptimalSolution | None = None

    @cached_property
    def _model(self) -> FittedModel:
        assert self.memory.counts is not None
        return FittedModel(self.memory.counts)

    def solve(self, target: Target) -> Solution:
        if not self.memory.episodes.has_data:
            return Solution.unbounded("No data yet.", target.weights.n_columns, math.nan)
        if target.weights.scheme == SEGMENTS and target.stamp() != self.memory.first_stamps[target.name]:
            return Solution.unbounded(NEEDS_FIXED_TARGET, target.weights.n_columns, math.nan)
        kinds = self.memory.estimators(target)
        solution, *references = (self._solve(kind, target) for kind in kinds)
        episodes = self.memory.episodes
        ambiguity = episodes.endings.refusal(self.memory.counts, target.settings)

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
            n_blocks = episodes.n_independent
            result = replace(
                result, n_blocks=min(result.n_blocks, n_blocks), origin=(episodes.checksum, target.weights.seed)
            )
            if len(episodes.groups) and n_blocks > 1:
                # The fit absorbs one group's worth of the spread.
                result = replace(result, deviations=result.deviations * math.sqrt(n_blocks / (n_blocks - 1)))
            if ambiguity:
                return replace(result, guards=(Unbounded(ambiguity),))
            if start is None and episodes.out_of_order:
                return result.guarded(Unbounded(OUT_OF_ORDER))
            return result

        return Solution(fit, solution.ensemble)

    def _solve(self, kind: str, target: Target) -> Solution:
        if kind == TABULAR:
            return self._tabular(target)
        if kind == OPTIMAL:
            return self._optimal_unless_hidden(target)
        if kind == WEIGHTED:
            return self._weighted(target)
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
            learner.add(target, steps)
        return learner

    def learner(self, kind: str, target: Target) -> Learner:
        """Sums for the target as it is now, which the caller may keep."""
        if kind == WEIGHTED:
            return self._weighted_sums(target)[0]
        learner = self._stream(kind, target)
        if learner is None:
            learner = new_learner(kind, target)
            if len(self.window):
                learner.add(target, self.window.last(len(self.window)))
        return learner

    def optimal(self, target: Target) -> OptimalSolution:
        self._optimal = self._optimal or OptimalSolution(self._model, target, self.memory.episodes)
        return self._optimal

    def _optimal_unless_hidden(self, target: Target) -> Solution:
        solution, counts = self.optimal(target), self._model.counts
        whole = counts.masks_follow_states and not counts.n_skipped and not self._model.blind.any()
        markov = whole and not self.evidence(target).shows_memory
        note = "The best policy is unknown: the observations hide part of the state, or some were not recorded."
        return Solution(solution.fit if markov else _refusing(solution.fit, note), solution.ensemble)

    def _recent_steps(self, target: Target) -> RecentSteps:
        self._recent = self._recent or RecentSteps(self.window.last(len(self.window)), self._model, target)
        return self._recent

    def evidence(self, target: Target) -> Evidence:
        """Of hidden state, in the window and in any streams that were merged."""
        earlier = self.memory.evidence
        if not len(self.window) or self._model.counts.n_skipped:
            return earlier or Evidence(np.zeros((2, 2)), 0.0, False, 0.0)
        recent = self._recent_steps(target).evidence
        return earlier + recent if earlier else recent

    def weighted_counts(self, target: Target) -> WeightedCounts | None:
        """Likewise; the caller may keep them."""
        earlier = copy.deepcopy(self.memory.weighted_counts.get(target.name))
        if not len(self.window):
            return earlier
        recent = WeightedCounts.of(self.window.last(len(self.window)), self._model.counts, target)
        return earlier.merged(recent) if earlier and recent else earlier or recent

    def gaps(self, target: Target) -> Gaps:
        counted = self.memory.episodes.has_data and TABULAR in self.memory.estimators(target)
        return Gaps.of(solution) if counted and (solution := self._on_counts(target)) else Gaps()

    def _on_counts(self, target: Target) -> TabularSolution | None:
        model = self._model
        probabilities = target_probabilities(model, target, model.states[model.pair_state], model.pair_action)
        usable = np.isfinite(probabilities).all()
        return TabularSolution(model, probabilities, target, self.memory.episodes) if usable else None

    def _tabular(self, target: Target) -> Solution:
        solution = self._on_counts(target)
        if solution is None:
            return Solution.unbounded(NUMERICAL_TROUBLE, target.weights.n_columns, math.nan)
        if target.settings.estimand == "fixed_point":
            return Solution(solution.fit, solution.ensemble, solution.objectives)
        trained = self.memory.trained(target)

        @cache
        def markov() -> Fit:
            return solution.fit(None)

        @cache
        def opinion() -> SecondOpinion:
            if trained:
                # Products of ratios would pick out the lucky episodes.
                return SecondOpinion(lambda: self._weighted(target).fit(None))
            if not self.memory.merged:
                return SecondOpinion.of_window(markov(), solution, self._recent_steps(target))
            sums = self.weighted_counts(target)
            return SecondOpinion.testing(
                sums.fit(solution) if sums else None, markov(), solution, bool(sums and sums.on_policy)
            )

        def fit(start: Start | None) -> Fit:
            result = markov() if start is None else solution.fit(start)
            result = guard_optimism(result, start, solution) if trained else result
            if self._model.counts.n_skipped:
                return result
            evidence = self.evidence(target)
            untested = bool(self.memory.merged) and evidence.is_scant(self._model)
            return guard_hidden_state(result, start, evidence, opinion(), untested)

        return Solution(fit, solution.ensemble, solution.objectives)

    def _weighted_sums(self, target: Target) -> tuple[WeightedLearner, str | None]:
        """The running sums, or a stretch of the window that promises to do better. With a note if neither will do."""
        stream, replay = self._stream(WEIGHTED, target), WeightedLearner(target, self.memory.trained(target))
        assert stream is None or isinstance(stream, WeightedLearner)
        width = math.inf if stream is None else stream.tally.predicted_width(target.settings.gamma)
        if stream is not None and stream.on_policy and math.isfinite(width):
            return stream, None
        if not len(self.window):
            kept = stream or replay
            return kept, None if math.isfinite(width) else _TOO_FEW if kept.tally.n_steps else _NONE_NEAR
        ratios, n_steps = np.zeros(0), 4096
        while True:
            steps = self.window.last(n_steps)
            # A policy with memory has to be run again from further back.
            known = ratios if target.policy.markov else ratios[:0]
            ratios = np.append(target.ratios(steps[: len(steps) - len(known)], replay.stamp, {}), known)
            suffix = mismatch.best_suffix(steps, ratios, target.settings, replay.trained)
            ample = replay.trained and n_steps >= max(_AMPLE_STEPS, 1024 * self.window.n_envs)
            if suffix.out_of_reach or n_steps >= len(self.window) or (ample and math.isfinite(suffix.predicted_width)):
                break
            n_steps += max(n_steps // 3, 4096)
        if stream is not None and 0.9 * width < suffix.predicted_width:
            return stream, None
        if math.isfinite(suffix.predicted_width):
            replay.use(target, steps[suffix.first :], ratios[suffix.first :])
            if stream is not None:
                replay.left_out = stream.used + stream.left_out - replay.used
            return replay, None
        if not (np.isnan(ratios[-1]) or suffix.out_of_reach):
            replay.add(target, steps)
            return stream or replay, _TOO_FEW
        return stream or replay, NO_RATIO if np.isnan(ratios[-1]) else TOO_FAR

    def _weighted(self, target: Target) -> Solution:
        sums, note = self._weighted_sums(target)
        if note is None:
            return sums.solve(target)
        if len(self.window):
            # The best guess left is the value of whatever acted last, nudged towards the target.
            sums, steps = WeightedLearner(target, self.memory.trained(target)), self.window.last(2048)
            sums.use(target, steps, np.clip(np.nan_to_num(target.ratios(steps, sums.stamp, {}), nan=1.0), 0.5, 2))
        if not sums.tally.n_steps:
            return Solution.unbounded(note, target.weights.n_columns, 0.0 if len(self.window) else math.nan)
        guess = sums.solve(target)
        return replace(guess, fit=_refusing(guess.fit, note))


def _refusing(fit: Callable[[Start | None], Fit], note: str) -> Callable[[Start | None], Fit]:
    return lambda start: replace(fit(start), guards=(Unbounded(note),))


def _holding(fit: Fit, others: list[Fit], kinds: list[str]) -> Fit:
    notes = [_SCALAR_NOTE if kind == SCALAR else _FEATURES_NOTE for kind in kinds]
    covers = [Cover(other, note) for other, note in zip(others, notes, strict=False)]
    return replace(fit, diagnostics=others[-1].diagnostics | fit.diagnostics).guarded(*covers)
