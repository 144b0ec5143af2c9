"""What an evaluator stores, and which estimators each target needs."""

import bisect
import warnings
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from sb3_obi.core.episodes import Episodes
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import Steps
from sb3_obi.core.window import Window
from sb3_obi.estimators.base import Sums
from sb3_obi.estimators.counts.estimator import CountsEstimator
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.counts.past import PastSums
from sb3_obi.estimators.counts.tabular import COUNTS
from sb3_obi.estimators.fixed_point.learner import FIXED_POINT, FixedPointLearner
from sb3_obi.estimators.model.estimator import LearnedModel
from sb3_obi.estimators.scores.solution import SCORES
from sb3_obi.estimators.scores.stream import ScoreStream
from sb3_obi.estimators.scores.tally import Tally
from sb3_obi.evaluator.probe import Probe
from sb3_obi.policies.stand_ins import Optimal

SCALAR, OPTIMAL, PAST = "scalar", "optimal", "past"
_PART = 2**15


def kinds_for(target: Target, countable: bool) -> list[str]:
    """The estimator asked for, then those whose intervals it must hold for the promise to be kept.

    For the true value, COUNTS stands for the choice between the counts and the scores.
    """
    settings = target.settings
    scalar, own_features = settings.step_size is not None, settings.features is not None
    if isinstance(target.policy, Optimal):
        return [OPTIMAL]
    chain = [SCALAR] if scalar else []
    if countable and not (own_features or settings.trace_decay):
        return [*chain, COUNTS]
    if settings.estimand == "fixed_point":
        return [*chain, FIXED_POINT]
    if countable:
        return [*chain, FIXED_POINT, COUNTS] if settings.gamma < 1 else [COUNTS]
    return [*chain, FIXED_POINT, SCORES] if scalar or settings.trace_decay else [SCORES]


def new_estimator(kind: str, target: Target) -> Sums:
    if kind in (SCALAR, FIXED_POINT):
        return FixedPointLearner(target, scalar=kind == SCALAR)
    return ScoreStream(target) if kind == SCORES else PastSums(target)


class Storage:
    """It is plain data, and holds no policy.

    Targets share the counts and the window. Each has its own running sums for as long as it stays the same;
    once it changes, the window is read again under the new policy for every estimate.
    """

    def __init__(self, targets: list[Target], counts: CountsEstimator | None) -> None:
        self.episodes, self.counts = Episodes(), counts
        self.model = LearnedModel()
        # Chunks of dense features should fit in the cache.
        dense = counts is None or targets[0].settings.features is not None or targets[0].settings.trace_decay
        self.window = Window(4096 if dense else 16_384, targets[0].settings.history_bytes)
        self.estimators = {target.name: self.new_estimators(target) for target in targets}
        self.first_stamps = {target.name: target.stamp() for target in targets}
        self.lacks_probabilities = False
        # In training: the stream's length at each report, and the steps that were dropped after a change in the env.
        self.reports: list[int] = []
        self.n_forgotten = 0
        self.probes = {target.name: Probe.of(target) for target in targets}
        # For a summary: the digests of its streams, what they said of hidden state, and who had learnt from them.
        self.merged: list[int] = []
        self.evidence: dict[str, Evidence] = {}
        self.trained_names: list[str] = []
        # The targets whose scores have yet to take in the window's chunks, as in a file of format 1.
        self.unscored: list[str] = []

    def trained(self, target: Target) -> bool:
        """A target that has changed is taken to have learnt from these data."""
        known = target.settings.trained_on_data or target.name in self.trained_names
        return known or target.stamp() != self.first_stamps[target.name]

    def kinds(self, target: Target) -> list[str]:
        return kinds_for(target, self.counts is not None and self.counts.masks_follow_states and target.policy.markov)

    def kinds_with_sums(self, target: Target) -> list[str]:
        """Those of its estimators that keep sums of their own."""
        kinds = self.kinds(target)
        scored = COUNTS in kinds and target.settings.estimand == "value"
        corrected = scored and not (target.settings.markov and target.settings.stationary)
        return [kind for kind in kinds if kind not in (COUNTS, OPTIMAL)] + [SCORES] * scored + [PAST] * corrected

    def new_estimators(self, target: Target) -> dict[str, Sums]:
        return {kind: new_estimator(kind, target) for kind in self.kinds_with_sums(target)}

    def add(self, steps: Steps, targets: list[Target], tally: Tally | None) -> None:
        self._store(self._followed(steps, targets[0], tally), targets)

    def note_report(self) -> None:
        """Only the reports that the window reaches back to are kept, and one more."""
        n_steps = self.episodes.n_steps
        first = bisect.bisect(self.reports, n_steps - len(self.window))
        self.reports = sorted({*self.reports[max(first - 1, 0) :], n_steps})

    def keep_only(self, n_steps: int, targets: list[Target]) -> None:
        """Forget all but the latest steps. Episodes under way carry on."""
        steps, counts = self.window.from_a_boundary(n_steps), self.counts
        self.n_forgotten = self.episodes.n_steps - len(steps)
        self.episodes.forget_all_but(steps)
        self.model.forget()
        self.counts = counts and CountsEstimator(counts.n_states, counts.n_actions, counts.weights)
        self.window = Window(self.window.chunk_length, self.window.max_bytes)
        self.estimators |= {target.name: self.new_estimators(target) for target in targets if self._unchanged(target)}
        self._store([steps], targets)

    def catch_up(self, targets: list[Target]) -> None:
        """Make the sums that a file from an older release lacks, if every step that was counted is stored."""
        is_whole = len(self.window) == self.episodes.n_steps - self.episodes.endings.n_left_out - self.n_forgotten
        for target in targets:
            own = self._unchanged(target)
            empty = [own[SCORES]] if target.name in self.unscored and SCORES in own else []
            if own and is_whole and PAST in self.kinds_with_sums(target) and PAST not in own:
                empty.append(own.setdefault(PAST, PastSums(target)))
            window = Window(self.window.chunk_length, self.window.max_bytes)
            for chunk in self.window.chunks:
                window.chunks.append(chunk)
                for sums in empty:
                    sums.add(target, chunk, window)
        self.unscored = []
        if self.counts is not None and is_whole and not len(self.counts.by_age):
            for part in self.window.parts(len(self.window)):
                self.counts.count_ages(part)

    def _followed(self, steps: Steps, target: Target, tally: Tally | None) -> Iterator[Steps]:
        """In parts that stay in the cache. They usually end where the window's chunks do, which spares a copy."""
        cuts = range(_PART - self.window.n_pending, len(steps), _PART)
        for first, last in pairwise([0, *cuts, len(steps)]):
            part = self.episodes.follow(steps[first:last] if cuts else steps, target.settings)
            if len(part) and tally is not None:
                tally.add(part)
            if len(part):
                yield part

    def _store(self, parts: Iterable[Steps], targets: list[Target]) -> None:
        streams: list[tuple[Target, Sums]] | None = None

        def feed(chunk: Steps) -> None:
            nonlocal streams
            if streams is None:
                streams = [(target, estimator) for target in targets for estimator in self._unchanged(target).values()]
            for target, estimator in streams:
                try:
                    if self.estimators[target.name]:
                        estimator.add(target, chunk, self.window)
                except Exception as error:
                    # The user's features or policy failed. The steps are still counted, and in the window.
                    self.estimators[target.name].clear()
                    warnings.warn(f"Target {target.name!r} now uses only recent steps: {error!r}", stacklevel=2)

        self.window.add((self._counted(part, targets[0]) for part in parts), feed)

    def _counted(self, steps: Steps, target: Target) -> Steps:
        if self.counts is not None:
            self.counts.add(target, steps, self.window)
            self.lacks_probabilities |= bool(steps.actors[0] < 0 and np.isnan(steps.log_probs.min()))
        return steps

    def _unchanged(self, target: Target) -> dict[str, Sums]:
        estimators = self.estimators[target.name]
        if estimators and next(iter(estimators.values())).stamp != target.stamp():
            estimators.clear()
        return estimators
