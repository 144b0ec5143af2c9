"""The interface that every estimator has: the data that it is given, the sums that it keeps, and its solution."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar, cast

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Fit
from sb3_obi.core.stream.balance import equal_shares
from sb3_obi.core.stream.episodes import Episodes
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.change import Influence, allowing_for_change, periods_of
from sb3_obi.lsa.ensemble import Ensemble

Result = TypeVar("Result")


@dataclass(frozen=True)
class Start:
    """A start distribution other than the data's own, given as packed observations and the chance of each.

    :param blocks: If the observations are a sample, the block of bootstrap weights that each belongs to
    """

    observations: Array
    probabilities: Array
    blocks: Array | None = None

    @classmethod
    def balanced(cls, steps: Steps) -> "Start | None":
        """Take the starts among these steps, and give each env an equal share."""
        first = steps.times == 0
        shares = equal_shares(steps)[first]
        return cls(steps.observations[first], shares / shares.sum(), steps.blocks[first]) if first.any() else None


@dataclass(frozen=True)
class Solution:
    """An estimator's answer on the data so far.

    :param fit: Gives the value from a start distribution, or from the data's own if it is given None
    :param ensemble: Gives the parameters θ with their bootstrap replicates
    :param objectives: Gives the two errors that TD methods minimise, MSPBE and NEU, for any parameters
    :param n_steps: How many of the latest steps were used, where the estimator did not use them all
    :param is_played: The target itself played the episodes, so no model of the env may take their place
    """

    fit: Callable[[Start | None], Fit]
    ensemble: Callable[[], Ensemble]
    objectives: Callable[[Array], dict[str, float]] = lambda theta: {}
    n_steps: int | None = None
    is_played: bool = False

    @classmethod
    def unbounded(cls, note: str, n_columns: int, value: float = 0.0, estimator: str = "") -> "Solution":
        """Make a solution that has no interval, for the reason in ``note``."""
        fit = replace(Fit.unbounded(note, n_columns, value), estimator=estimator)
        return cls(lambda start: fit, lambda: Ensemble.of(np.zeros(0), np.zeros((0, n_columns))))


@dataclass(frozen=True)
class Data:
    """What an estimator may read, beside its own sums, while it solves.

    :param is_merged: Some steps are known only by their sums
    :param trained: Says whether a target has learnt from these steps
    :param reports: The stream's length at each of the latest reports, if it is from training
    :param steps_since_changes: For each clear change in the env that an estimate has met, the steps since
    """

    episodes: Episodes
    window: Window
    is_merged: bool
    trained: Callable[[Target], bool]
    reports: list[int]
    steps_since_changes: list[int] = field(default_factory=list)
    results: dict[Hashable, object] = field(default_factory=dict)

    @property
    def unlike_envs(self) -> bool:
        """Whether the envs of a vector clearly differ in the lengths of their episodes."""
        return not self.is_merged and self.once("unlike envs", lambda: self.episodes.endings.by_env.differ)

    def as_seen(self, target: Target) -> Target:
        """Give the target with the time limit that the episodes show, in place of the one that the env states."""
        return replace(target, settings=self.episodes.endings.as_seen(target.settings))

    def periods(self, target: Target, is_start: Callable[[], Array], n_used: int) -> Array | None:
        """Number the latest steps by period, which is the time between two reports.

        It returns None if the estimate need not allow for a change in the env.

        :param is_start: For the stored steps that the estimate has used, whether each begins an episode
        :param n_used: The number of steps that it has used, whether they are still stored or not
        """
        if target.settings.stationary or target.weights.is_path or not (self.reports and len(self.window)):
            return None
        since = self.episodes.n_steps - np.array(self.reports[::-1])
        periods = periods_of(is_start(), since[since > 0])
        spans_reports = ((since > 0) & (since < n_used)).any()
        return periods if periods[-1] or (spans_reports and len(periods) < n_used) else None

    def for_the_present(self, fit: Fit, periods: Array, influence: Callable[[Array], Influence]) -> Fit:
        """Widen a fit to allow for a change in the env. A change that is beyond doubt is noted for the evaluator."""
        change = allowing_for_change(fit, periods, influence)
        if change.n_since and change.n_since < len(self.window):
            self.steps_since_changes.append(change.n_since)
        return change.fit

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Do some work the first time that this key is asked for, and give the same result afterwards."""
        if key not in self.results:
            self.results[key] = work()
        return cast(Result, self.results[key])


class Sums(ABC):
    """An estimator's running sums over steps. ``stamp`` identifies the target, with its weights, that they are for."""

    stamp: int

    @abstractmethod
    def add(self, target: Target, steps: Steps, window: Window) -> None:
        """Add the next steps of the stream. The window ends with them."""

    @abstractmethod
    def detach(self) -> None:
        """Forget the episodes under way, and keep only sums that may be sent elsewhere."""

    @abstractmethod
    def merged(self, other: Self, order: Array, target: Target) -> Self:
        """Give the sums of both streams, with the other's replicates put in this order. Either may be changed."""


class Estimator(Sums):
    """Sums that give an estimate by themselves."""

    @abstractmethod
    def solve(self, target: Target, data: Data) -> Solution:
        """Solve for the target's value from these sums."""
