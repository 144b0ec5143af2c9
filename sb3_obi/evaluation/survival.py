"""How long episodes last, allowing for those that were cut short (Kaplan and Meier, 1958)."""

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.evaluation.settings import Settings


class Survival:
    def __init__(self) -> None:
        self.running: Array = np.zeros(0)
        self.ended: Array = np.zeros(0)

    def add(self, times: Array, ends: Array) -> None:
        self.add_counts(np.bincount(times), np.bincount(times, ends))

    def add_counts(self, running: Array, ended: Array) -> None:
        self.running, self.ended = _sum(self.running, running), _sum(self.ended, ended)

    def _discounted_chances(self, gamma: float) -> Array:
        """``γ^t`` times the chance of lasting t steps, up to the longest time seen."""
        return np.cumprod(np.append(1, gamma * (1 - self.ended / np.maximum(self.running, 1))))

    def length(self, gamma: float) -> float:
        """The mean of ``Σ γ^t`` over the times seen."""
        return float(self._discounted_chances(gamma)[:-1].sum())

    def n_episodes(self, gamma: float) -> float:
        """Unfinished episodes count in part."""
        return float(self.running @ float(gamma) ** np.arange(len(self.running)) / self.length(gamma))

    def beyond(self, settings: Settings) -> float:
        """The most that ``Σ γ^t`` could add after the longest time seen."""
        remaining = settings.time_scale - (len(self.running) if settings.gamma == 1 else 0)
        return float(self._discounted_chances(settings.gamma)[-1] * remaining)


def _sum(first: Array, second: Array) -> Array:
    total = np.zeros(max(len(first), len(second)))
    total[: len(first)] += first
    total[: len(second)] += second
    return total
