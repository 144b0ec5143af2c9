"""What every estimator is given, does and returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar, cast

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.balance import equal_shares
from sb3_obi.core.episodes import Episodes
from sb3_obi.core.guards import Fit
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import Steps
from sb3_obi.core.window import Window
from sb3_obi.lsa.ensemble import Ensemble

Result = TypeVar("Result")


@dataclass(frozen=True)
class Start:
    """A start distribution other than the data's: packed observations, and the chance of each.

    :param blocks: If they are a sample, that of each one's bootstrap weights
    """

    observations: Array
    probabilities: Array
    blocks: Array | None = None

    @classmethod
    def balanced(cls, steps: Steps) -> "Start | None":
        """The starts among these steps, with an equal share for each env."""
        first = steps.times == 0
        shares = equal_shares(steps)[first]
        return cls(steps.observations[first], shares / shares.sum(), steps.blocks[first]) if first.any() else None


@dataclass(frozen=True)
class Solution:
    """An estimator's answer on the data so far.

    :param fit: The value from a start distribution; from the data's own, given None
    :param objectives: The MSPBE and NEU of any parameters
    :param n_since_change: How many of the latest steps seem to be from another env than the rest, if any do
    :param n_steps: How many of the latest steps it has used, if it chose
    """

    fit: Callable[[Start | None], Fit]
    ensemble: Callable[[], Ensemble]
    objectives: Callable[[Array], dict[str, float]] = lambda theta: {}
    n_since_change: Callable[[], int | None] = lambda: None
    n_steps: int | None = None

    @classmethod
    def unbounded(cls, note: str, n_columns: int, value: float = 0.0, estimator: str = "") -> "Solution":
        fit = replace(Fit.unbounded(note, n_columns, value), estimator=estimator)
        return cls(lambda start: fit, lambda: Ensemble.of(np.zeros(0), np.zeros((0, n_columns))))


@dataclass(frozen=True)
class Data:
    """What an estimator may read, beside its own sums, while it solves.

    :param is_merged: Some steps are known only by their sums
    :param trained: Whether a target has learnt from these steps
    """

    episodes: Episodes
    window: Window
    is_merged: bool
    trained: Callable[[Target], bool]
    results: dict[Hashable, object] = field(default_factory=dict)

    @property
    def unlike_envs(self) -> bool:
        return not self.is_merged and self.once("unlike envs", lambda: self.episodes.endings.by_env.differ)

    def as_seen(self, target: Target) -> Target:
        """Under the time limit that the episodes show."""
        return replace(target, settings=self.episodes.endings.as_seen(target.settings))

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        if key not in self.results:
            self.results[key] = work()
        return cast(Result, self.results[key])


class Estimator(ABC):
    """Sums over steps. ``stamp`` is that of the target which they are for."""

    stamp: int

    @abstractmethod
    def add(self, target: Target, steps: Steps, window: Window) -> None:
        """Continue the stream."""

    @abstractmethod
    def detach(self) -> None:
        """Forget the episodes under way, and keep only sums that may be sent elsewhere."""

    @abstractmethod
    def merged(self, other: Self, order: Array, target: Target) -> Self:
        """Both streams, with the other's replicates put in this order. Either may be changed."""

    @abstractmethod
    def solve(self, target: Target, data: Data) -> Solution: ...
