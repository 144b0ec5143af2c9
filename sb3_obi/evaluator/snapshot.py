"""Solve each estimator on the data as they are at one moment."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Self, cast

import numpy as np

from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Estimator, Solution, Sums
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.counts.past import PastSums
from sb3_obi.estimators.scores.estimator import recent_solution
from sb3_obi.evaluator.kinds import Kind, new_sums
from sb3_obi.evaluator.storage import Storage


class Snapshot:
    """Solves estimators on the data as they are now. Results are cached, and the storage is not changed."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.counts = storage.counts
        self.data = Data(storage.episodes, storage.window, bool(storage.merged), storage.trained, storage.reports)

    @classmethod
    @contextmanager
    def of(cls, storage: Storage) -> Iterator[Self]:
        """Open a snapshot for the length of a ``with`` block. Overflow within it shows in an estimate's note."""
        snapshot = cls(storage)
        try:
            with np.errstate(all="ignore"):
                yield snapshot
        finally:
            # The results refer to the cache that holds them, so their arrays would wait for the garbage collector.
            snapshot.data.results.clear()

    def kinds(self, target: Target) -> list[Kind]:
        """List the target's estimators. The scores take the place of counts that cannot be used on these data."""
        kinds = self.storage.kinds(target)
        counts = self.counts if kinds[-1] is Kind.COUNTS else None
        if counts and (self.lacks_later_counts(target) or not counts.applies(target, self.data)):
            kinds[-1] = Kind.SCORES
        return kinds

    def lacks_later_counts(self, target: Target) -> bool:
        """Say whether a full table of counts has left out later steps, which may differ from the rest."""
        return bool(self.counts and self.counts.n_skipped) and Kind.PAST in self.storage.needed_sums(target)

    def solution(self, kind: Kind, target: Target) -> Solution:
        """Give one estimator's own answer for the target."""
        return self.data.once((kind, target.name), lambda: self._solve(kind, target))

    def _solve(self, kind: Kind, target: Target) -> Solution:
        if self.counts and kind is Kind.OPTIMAL:
            return self.counts.solve_optimal(target, self.data, self.evidence(target))
        if self.counts and kind is Kind.COUNTS:
            past = cache(lambda: cast(PastSums, self.sums(Kind.PAST, target)))
            return self.counts.solve(target, self.data, past if Kind.PAST in self.storage.needed_sums(target) else None)
        if kind is Kind.SCORES and not self._has_running_sums(kind, target):
            return recent_solution(self.data.as_seen(target), self.data)
        return cast(Estimator, self.sums(kind, target)).solve(self.data.as_seen(target), self.data)

    def release(self, target: Target) -> None:
        """Drop a target's cached solutions, which hold copies of its sums."""
        for kind in Kind:
            self.data.results.pop((kind, target.name), None)

    def _has_running_sums(self, kind: Kind, target: Target) -> bool:
        running = self.storage.estimators[target.name].get(kind)
        return running is not None and running.stamp == target.stamp()

    def sums(self, kind: Kind, target: Target) -> Sums:
        """Make an up-to-date copy of the target's sums. If the target has changed, they are of stored steps only."""
        window = self.data.window
        if self._has_running_sums(kind, target):
            sums = copy.deepcopy(self.storage.estimators[target.name][kind])
            batches = window.unchunked()
        else:
            n_steps = (kind is Kind.SCORES and self.solution(kind, target).n_steps) or len(window)
            sums = new_sums(kind, target)
            batches = [window.last(n_steps)] if n_steps else []
        for steps in batches:
            sums.add(target, steps, window)
        return sums

    def evidence(self, target: Target) -> Evidence:
        """Give the evidence of hidden state, from the stored steps and from any streams that were merged."""
        assert self.counts is not None
        return self.storage.evidence.get(target.name, Evidence.none()) + self.counts.evidence(target, self.data)

    def is_counted(self, target: Target) -> bool:
        """Say whether there are data, and the counts are among the target's estimators."""
        return self.data.episodes.has_data and Kind.COUNTS in self.storage.kinds(target)
