"""Keeps the return of each finished episode, for paired differences and for quantiles."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import GROUPED, Steps
from sb3_obi.estimators.scores.products import RunningEpisodes

_DISCOUNT_WHEN_WHOLE = 3e-3
"""A truncated episode counts as whole once ``γ^t`` is below this, as the rest would add little to its return."""
_MOST_CUT = 0.01
"""The share of episodes that may be cut short and left out. They are the long ones, so more would bias the rest."""


class ReturnRecorder:
    """Records each finished episode's return, with the policy that acted and the env. One that was cut has NaN."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.running = RunningEpisodes()
        self.parts: list[tuple[Array, ...]] = []
        self.is_grouped = False

    def add(self, steps: Steps) -> None:
        gamma = float(self.settings.gamma)
        horizon = self.settings.horizon or np.inf
        returns = self.running.follow(steps, np.ones(len(steps)), gamma).returns
        at_horizon = (gamma == 1) & (steps.times + 1 == horizon)
        counted = (steps.times >= 0) & ((gamma < 1) | (steps.times < horizon))
        ends = np.flatnonzero(counted & (steps.terminated | steps.truncated | at_horizon))
        tails = np.where((steps.terminated | at_horizon)[ends], 0, float(gamma) ** (steps.times[ends] + 1))
        # A short tail is taken to pay as the rest did. Leaving it out would bias a task that never ends.
        totals = returns[ends] / np.where(tails < _DISCOUNT_WHEN_WHOLE, 1 - tails, np.nan)
        self.parts.append((steps.actors[ends], steps.envs[ends], totals))
        self.is_grouped |= bool(steps.blocks[0] >= GROUPED)

    def returns(self, actor: int | None, n_seeded: int | None) -> Array | None:
        """Returns each env's first return, then each one's second, and so on, or None if they are not a fair sample.

        :param actor: The stamp of the target whose episodes are wanted, or None for every episode
        :param n_seeded: The number of seeded episodes that were played. If None, each env gives as many as the slowest
        """
        if not self.parts or self.is_grouped:
            return None
        actors, envs, values = map(np.concatenate, zip(*self.parts, strict=True))
        if actor is not None:
            envs, values = envs[actors == actor], values[actors == actor]
        counts = np.bincount(envs)
        counts = counts[counts > 0]
        n_kept = len(counts) * counts.min(initial=len(envs)) if n_seeded is None else n_seeded
        ranks = np.arange(len(envs)) - np.repeat(np.cumsum(counts) - counts, counts)
        values = values[np.argsort(envs, kind="stable")][np.argsort(ranks, kind="stable")][:n_kept]
        cut = np.isnan(values)
        if cut.all() or cut.sum() > (n_seeded is None) * (1 + _MOST_CUT * len(values)):
            return None
        return np.asarray(values[~cut])
