"""Everything that an evaluator keeps of its stream."""

import bisect
import warnings
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from sb3_obi.core.stream.episodes import Episodes
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Sums
from sb3_obi.estimators.counts.estimator import CountsEstimator
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.model.estimator import LearnedModel
from sb3_obi.estimators.scores.return_recorder import ReturnRecorder
from sb3_obi.evaluator.kinds import Kind, kinds_for, new_sums, sums_for
from sb3_obi.evaluator.sample_outputs import SampleOutputs

_PART = 2**15
"""The steps that are handled at once. So many stay in the processor's cache, and fill a whole number of chunks."""


class Storage:
    """Holds the counts, the latest steps and each target's running sums. It holds no policy, so it can be saved.

    Targets share the counts and the window of latest steps. Each has its own running sums for as long as it stays
    the same. Once it changes, the window is read again under the new policy for every estimate.
    """

    def __init__(self, targets: list[Target], counts: CountsEstimator | None) -> None:
        self.episodes, self.counts = Episodes(), counts
        self.model = LearnedModel()
        # Chunks of dense features should fit in the cache.
        dense = counts is None or targets[0].settings.features is not None or targets[0].settings.trace_decay
        self.window = Window(_PART // (8 if dense else 2), targets[0].settings.history_bytes)
        self.estimators = {target.name: self.new_estimators(target) for target in targets}
        self.first_stamps = {target.name: target.stamp() for target in targets}
        self.lacks_probabilities = False
        # In training: the stream's length at each report, and the steps that were dropped after a change in the env.
        self.reports: list[int] = []
        self.n_forgotten = 0
        self.sample_outputs = {target.name: SampleOutputs.of(target) for target in targets}
        # For a summary: the digests of its streams, what they said of hidden state, and who had learnt from them.
        self.merged: list[int] = []
        self.evidence: dict[str, Evidence] = {}
        self.trained_names: list[str] = []
        # The targets whose scores must still be made from the stored steps, once a file has been loaded.
        self.unscored: list[str] = []

    def trained(self, target: Target) -> bool:
        """Say whether the target has learnt from these data. One that has changed is taken to have done so."""
        known = target.settings.trained_on_data or target.name in self.trained_names
        return known or target.stamp() != self.first_stamps[target.name]

    def kinds(self, target: Target) -> list[Kind]:
        """List the target's estimators, as ``kinds_for`` does."""
        return kinds_for(target, self.counts is not None and self.counts.masks_follow_states and target.policy.markov)

    def needed_sums(self, target: Target) -> list[Kind]:
        """List the running sums that the target's estimators need."""
        return sums_for(target, self.kinds(target))

    def new_estimators(self, target: Target) -> dict[str, Sums]:
        """Make empty running sums for the target."""
        return {kind.value: new_sums(kind, target) for kind in self.needed_sums(target)}

    def add(self, steps: Steps, targets: list[Target], return_recorder: ReturnRecorder | None) -> None:
        """Continue the stream with these steps."""
        self._store(self._followed(steps, targets[0], return_recorder), targets)

    def note_report(self) -> None:
        """Record that a report is made now. Reports from before the window are dropped, except for the last of them."""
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
        self.estimators |= {target.name: self.new_estimators(target) for target in targets if self.running_sums(target)}
        self._store([steps], targets)

    def _followed(self, steps: Steps, target: Target, return_recorder: ReturnRecorder | None) -> Iterator[Steps]:
        """Place the steps in their episodes, a part at a time. A part ends where a chunk does, which spares a copy."""
        cuts = range(_PART - self.window.n_pending, len(steps), _PART)
        for first, last in pairwise([0, *cuts, len(steps)]):
            part = self.episodes.follow(steps[first:last] if cuts else steps, target.settings)
            if len(part) and return_recorder is not None:
                return_recorder.add(part)
            if len(part):
                yield part

    def _store(self, parts: Iterable[Steps], targets: list[Target]) -> None:
        streams: list[tuple[Target, Sums]] | None = None

        def feed(chunk: Steps) -> None:
            nonlocal streams
            if streams is None:
                streams = [
                    (target, estimator) for target in targets for estimator in self.running_sums(target).values()
                ]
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

    def running_sums(self, target: Target) -> dict[str, Sums]:
        """Give the target's running sums. They are dropped for good if it has changed since they began."""
        estimators = self.estimators[target.name]
        if estimators and next(iter(estimators.values())).stamp != target.stamp():
            estimators.clear()
        return estimators
