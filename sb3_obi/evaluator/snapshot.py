"""Choose among the estimators, for the data as they are at one moment."""

import copy
import math
from dataclasses import replace

from sb3_obi.core.guards import Fit
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Estimator, Solution, Start
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.counts.tabular import COUNTS
from sb3_obi.estimators.scores.estimator import recent_solution
from sb3_obi.estimators.scores.solution import SCORES
from sb3_obi.estimators.scores.stream import ScoreStream
from sb3_obi.evaluator import choice
from sb3_obi.evaluator.storage import OPTIMAL, Storage, new_estimator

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
        self.data = Data(storage.episodes, storage.window, bool(storage.merged), storage.trained)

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

    def _checked(self, kind: str, target: Target) -> Solution:
        """The counts and the optimum assume Markov observations, which the data must bear out."""
        if self.storage.kinds(target) == [SCORES] and choice.may_use_model(target):
            return self._with_model(target)
        if kind not in (COUNTS, OPTIMAL):
            return self._solve(kind, target)
        assert self.counts is not None
        if kind == OPTIMAL:
            return self.counts.solve_optimal(target, self.data, self.evidence(target))
        if not self.counts.applies(target, self.data):
            return self._solve(SCORES, target)
        counted = self.counts.solve(target, self.data)
        if target.settings.estimand == "fixed_point":
            return counted
        evidence = self.evidence(target)
        lacks_probabilities = self.storage.lacks_probabilities
        finding = choice.finding(evidence, self.counts, self.data)

        def fit(start: Start | None) -> Fit:
            if start is not None:
                return choice.for_chosen_start(counted.fit(start), finding)
            scored = self._solve(SCORES, target)
            return choice.choose(counted.fit(None), scored.fit(None), evidence, finding, lacks_probabilities)

        return replace(counted, fit=fit)

    def _with_model(self, target: Target) -> Solution:
        scored = self._solve(SCORES, target)

        def fit(start: Start | None) -> Fit:
            scores = scored.fit(start)
            if not choice.wants_model(scores, target):
                return scores
            modelled = self.storage.model.fit(self.data.as_seen(target), self.data, start)
            if start is None and not modelled.refusal and self._window_begins_apart(target):
                modelled = modelled.refusing(_OTHER_STARTS)
            return choice.model_or_scores(modelled, scores, target)

        return replace(scored, fit=fit)

    def _window_begins_apart(self, target: Target) -> bool:
        """From the whole stream, as in a long log that is sorted."""
        stream, window = self.storage.estimators[target.name].get(SCORES), self.data.window
        return isinstance(stream, ScoreStream) and stream.begins_apart(target, window.last(len(window)))

    def _solve(self, kind: str, target: Target) -> Solution:
        def solve() -> Solution:
            if kind == SCORES and not self._has_sums(kind, target):
                return recent_solution(self.data.as_seen(target), self.data)
            return self.estimator(kind, target).solve(self.data.as_seen(target), self.data)

        return self.data.once((kind, target.name), solve)

    def _has_sums(self, kind: str, target: Target) -> bool:
        running = self.storage.estimators[target.name].get(kind)
        return running is not None and running.stamp == target.stamp()

    def estimator(self, kind: str, target: Target) -> Estimator:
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

    def n_since_change(self, target: Target) -> int | None:
        """How many of the latest steps seem to come from another env than the earlier ones, if any do."""
        kinds = self.storage.kinds(target)
        if not self.data.episodes.has_data or target.weights.is_path:
            return None
        # Under hidden state, the counts drift with the policy.
        if SCORES in kinds or self.storage.hid_state or self.data.unlike_envs:
            return self._solve(SCORES, target).n_since_change()
        return self.counts.n_since_change(target, self.data) if self.counts and {COUNTS, OPTIMAL} & {*kinds} else None
