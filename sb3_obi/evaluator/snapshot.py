"""Choose among the estimators, for the data as they are at one moment."""

import copy
import math
from dataclasses import replace
from functools import cache
from typing import cast

from sb3_obi.core.guards import Fit
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Estimator, Solution, Start, Sums
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.counts.past import PastSums
from sb3_obi.estimators.counts.tabular import COUNTS
from sb3_obi.estimators.model.solution import MODEL
from sb3_obi.estimators.scores.estimator import recent_solution
from sb3_obi.estimators.scores.solution import SCORES
from sb3_obi.estimators.scores.stream import ScoreStream
from sb3_obi.evaluator import choice
from sb3_obi.evaluator.storage import OPTIMAL, PAST, Storage, new_estimator

NEEDS_FIXED_TARGET = (
    "Batch means and random scaling read the path of one policy's estimate, so the target must not change; "
    "use interval='plugin' or the default."
)
_OTHER_STARTS = (
    "A learned model could not stand in, as the stored episodes start elsewhere than the rest; shuffle them."
)


class Snapshot:
    """It leaves the storage as it is, and does no work twice."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.counts = storage, storage.counts
        self.data = Data(storage.episodes, storage.window, bool(storage.merged), storage.trained, storage.reports)

    def __del__(self) -> None:
        # The results refer to the data that hold them, so their arrays would wait for the garbage collector.
        self.data.results.clear()

    def solve(self, target: Target) -> Solution:
        if not self.data.episodes.has_data:
            return Solution.unbounded("No data yet.", target.weights.n_columns, math.nan)
        if target.weights.is_path and target.stamp() != self.storage.first_stamps[target.name]:
            return Solution.unbounded(NEEDS_FIXED_TARGET, target.weights.n_columns, math.nan)
        kinds = self.storage.kinds(target)
        solution = choice.holding([self._checked(kind, target) for kind in kinds], kinds, target)

        def fit(start: Start | None) -> Fit:
            return choice.for_these_episodes(solution.fit(start), start, target, self.data, self.counts)

        return replace(solution, fit=fit)

    def release(self, target: Target) -> None:
        """Free a target's scores, which hold a copy of its sums."""
        self.data.results.pop((SCORES, target.name), None)

    def _checked(self, kind: str, target: Target) -> Solution:
        """The answer of one kind of estimator. The counts are set against the scores, which assume less."""
        if self.storage.kinds(target) == [SCORES] and target.settings.estimator == MODEL:
            return self._with_model(target)
        if kind not in (COUNTS, OPTIMAL):
            return self._solve(kind, target)
        assert self.counts is not None
        if kind == OPTIMAL:
            return self.counts.solve_optimal(target, self.data, self.evidence(target))
        if not self.counts.applies(target, self.data):
            return self._solve(SCORES, target)
        past = cache(lambda: cast(PastSums, self.estimator(PAST, target)))
        is_corrected = PAST in self.storage.kinds_with_sums(target)
        counted = self.counts.solve(target, self.data, past if is_corrected else None)
        if target.settings.estimand == "fixed_point":
            return counted
        if self.counts.n_skipped and is_corrected:
            return choice.without_counts(self._solve(SCORES, target))
        evidence = self.evidence(target)
        finding = choice.finding(evidence, self.counts, self.data, target.settings)

        def chosen(start: Start | None) -> Fit:
            if start is not None:
                return choice.for_chosen_start(counted.fit(start), finding)
            if finding and self.storage.lacks_probabilities:
                return choice.confounded(counted.fit(None), finding)
            return choice.choose(counted.fit(None), self._solve(SCORES, target), finding, self.data, target.settings)

        def fit(start: Start | None) -> Fit:
            result = chosen(start)
            return replace(result, diagnostics=result.diagnostics | {"hidden_state_score": float(evidence.z.max())})

        return replace(counted, fit=fit)

    def _with_model(self, target: Target) -> Solution:
        scored = self._solve(SCORES, target)

        def fit(start: Start | None) -> Fit:
            modelled = self.storage.model.fit(self.data.as_seen(target), self.data, start)
            if start is None and not modelled.refusal and self._window_begins_apart(target):
                modelled = modelled.refusing(_OTHER_STARTS)
            return choice.checked_model(modelled, scored.fit(start))

        return replace(scored, fit=fit)

    def _window_begins_apart(self, target: Target) -> bool:
        """From the whole stream, as in a long log that is sorted."""
        stream, window = self.storage.estimators[target.name].get(SCORES), self.data.window
        return isinstance(stream, ScoreStream) and stream.begins_apart(target, window.last(len(window)))

    def _solve(self, kind: str, target: Target) -> Solution:
        def solve() -> Solution:
            if kind == SCORES and not self._has_sums(kind, target):
                return recent_solution(self.data.as_seen(target), self.data)
            return cast(Estimator, self.estimator(kind, target)).solve(self.data.as_seen(target), self.data)

        return self.data.once((kind, target.name), solve)

    def _has_sums(self, kind: str, target: Target) -> bool:
        running = self.storage.estimators[target.name].get(kind)
        return running is not None and running.stamp == target.stamp()

    def estimator(self, kind: str, target: Target) -> Sums:
        """With every step so far, for the target as it is now. The caller may keep it."""
        window = self.data.window
        if self._has_sums(kind, target):
            estimator = copy.deepcopy(self.storage.estimators[target.name][kind])
            batches = window.unchunked()
        else:
            n_steps = (kind == SCORES and self._solve(kind, target).n_steps) or len(window)
            estimator = new_estimator(kind, target)
            batches = [window.last(n_steps)] if n_steps else []
        for steps in batches:
            estimator.add(target, steps, window)
        return estimator

    def evidence(self, target: Target) -> Evidence:
        """Against the counts: from the window, and from any streams that were merged."""
        assert self.counts is not None
        return self.storage.evidence.get(target.name, Evidence.none()) + self.counts.evidence(target, self.data)

    def is_counted(self, target: Target) -> bool:
        return self.data.episodes.has_data and COUNTS in self.storage.kinds(target)
