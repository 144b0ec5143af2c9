"""What an evaluator remembers, and which estimators each target needs."""

import warnings
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from sb3_obi.evaluation.counts import Counts
from sb3_obi.evaluation.doubly_robust import WeightedCounts
from sb3_obi.evaluation.episodes import Episodes
from sb3_obi.evaluation.fixed_point import FixedPointLearner
from sb3_obi.evaluation.hidden_state import Evidence
from sb3_obi.evaluation.probe import Probe
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.transitions import Steps
from sb3_obi.evaluation.weighted import WeightedLearner
from sb3_obi.evaluation.window import Window
from sb3_obi.policies.stand_ins import Optimal

SCALAR, FIXED_POINT, WEIGHTED, TABULAR, OPTIMAL = "scalar", "fixed point", "weighted", "tabular", "optimal"
_PART = 2**15
Learner = FixedPointLearner | WeightedLearner


def estimators_for(target: Target, countable: bool) -> list[str]:
    """The estimator asked for, then those whose intervals it must hold for the promise to be kept."""
    settings = target.settings
    scalar, own_features = settings.step_size is not None, settings.features is not None
    if isinstance(target.policy, Optimal):
        return [OPTIMAL]
    chain = [SCALAR] if scalar else []
    if countable and not (own_features or settings.trace_decay):
        return [*chain, TABULAR]
    if settings.estimand == "fixed_point":
        return [*chain, FIXED_POINT]
    if countable:
        return [*chain, FIXED_POINT, TABULAR] if settings.gamma < 1 else [TABULAR]
    return [*chain, FIXED_POINT, WEIGHTED] if scalar or settings.trace_decay else [WEIGHTED]


def new_learner(kind: str, target: Target) -> Learner:
    if kind == WEIGHTED:
        return WeightedLearner(target, target.settings.trained_on_data)
    return FixedPointLearner(target, scalar=kind == SCALAR)


class Memory:
    """All that an evaluator remembers. It is plain data, and holds no policy.

    Targets share the counts and the window. Each has its own running sums for as long as it stays the same;
    once it changes, the window is read again under the new policy for every estimate.
    """

    def __init__(self, targets: list[Target], counts: Counts | None) -> None:
        self.episodes, self.counts = Episodes(), counts
        # Chunks of dense features should fit in the cache.
        dense = counts is None or targets[0].settings.features is not None or targets[0].settings.trace_decay
        self.window = Window(4096 if dense else 16_384, targets[0].settings.history_bytes)
        self.learners: dict[str, dict[str, Learner]] = {
            target.name: {
                kind: new_learner(kind, target) for kind in self.estimators(target) if kind not in (TABULAR, OPTIMAL)
            }
            for target in targets
        }
        self.first_stamps = {target.name: target.stamp() for target in targets}
        self.lacks_probabilities = False
        self.probes = {target.name: Probe.of(target) for target in targets}
        # For a summary: the digests of its streams, what to do if they hide state, and who had learnt from them.
        self.merged: list[int] = []
        self.evidence: Evidence | None = None
        self.weighted_counts: dict[str, WeightedCounts] = {}
        self.trained_names: list[str] = []

    def trained(self, target: Target) -> bool:
        """A target that has changed is taken to have learnt from these data."""
        known = target.settings.trained_on_data or target.name in self.trained_names
        return known or target.stamp() != self.first_stamps[target.name]

    def estimators(self, target: Target) -> list[str]:
        return estimators_for(
            target, self.counts is not None and self.counts.masks_follow_states and target.policy.markov
        )

    def add(self, steps: Steps, targets: list[Target]) -> None:
        streams: list[tuple[Target, Learner]] | None = None

        def feed(chunk: Steps) -> None:
            nonlocal streams
            if streams is None:
                streams = [(target, learner) for target in targets for learner in self._unchanged(target).values()]
            for target, learner in streams:
                try:
                    if self.learners[target.name]:
                        learner.add(target, chunk)
                except Exception as error:
                    # The user's features or policy failed. The steps are still counted, and in the window.
                    self.learners[target.name].clear()
                    warnings.warn(f"Target {target.name!r} now uses only recent steps: {error!r}", stacklevel=2)

        self.window.add(self._counted(steps, targets[0]), feed)

    def _counted(self, steps: Steps, target: Target) -> Iterator[Steps]:
        """In parts that stay in the cache. They usually end where the window's chunks do, which spares a copy."""
        cuts = range(_PART - self.window.n_pending, len(steps), _PART)
        for first, last in pairwise([0, *cuts, len(steps)]):
            part = self.episodes.follow(steps[first:last] if cuts else steps, target.settings)
            if not len(part):
                continue
            if self.counts is not None:
                self.counts.add(part, target.observation_space, target.action_space)
                self.lacks_probabilities |= bool(part.actors[0] < 0 and np.isnan(part.log_probs.min()))
            yield part

    def _unchanged(self, target: Target) -> dict[str, Learner]:
        learners = self.learners[target.name]
        if learners and next(iter(learners.values())).stamp != target.stamp():
            learners.clear()
        return learners
