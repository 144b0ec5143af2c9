"""Keep the return of each finished episode, for pairing and for quantiles."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import GROUPED, Steps
from sb3_obi.estimators.scores.products import RunningEpisodes

_NEGLIGIBLE_TAIL = 3e-3
_MOST_CUT = 0.01
"""The share of episodes that may be cut short. Those are the long ones, so the rest are no fair sample."""


class Tally:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.running = RunningEpisodes()
        self.parts: list[tuple[Array, ...]] = []
        self.is_grouped = False

    def add(self, steps: Steps) -> None:
        gamma, horizon = self.settings.gamma, self.settings.horizon or np.inf
        returns = self.running.follow(steps, np.ones(len(steps)), gamma).returns
        at_horizon = (gamma == 1) & (steps.times + 1 == horizon)
        counted = (steps.times >= 0) & ((gamma < 1) | (steps.times < horizon))
        ends = np.flatnonzero(counted & (steps.terminated | steps.truncated | at_horizon))
        tails = np.where((steps.terminated | at_horizon)[ends], 0, float(gamma) ** (steps.times[ends] + 1))
        # A short tail is taken to pay as the rest did. Leaving it out would bias a task that never ends.
        totals = returns[ends] / np.where(tails < _NEGLIGIBLE_TAIL, 1 - tails, np.nan)
        self.parts.append((steps.actors[ends], steps.envs[ends], totals))
        self.is_grouped |= bool(steps.blocks[0] >= GROUPED)

    def returns(self, actor: int | None, n_seeded: int | None) -> Array | None:
        """Each env's first episode, then each one's second, and so on. None if they are no fair sample.

        :param actor: The stamp of the target that played them; None for any
        :param n_seeded: How many were played in whole rounds. Otherwise every env gives as many as the slowest
        """
        if not self.parts or self.is_grouped:
            return None
        actors, envs, values = map(np.concatenate, zip(*self.parts, strict=True))
        envs, values = (envs, values) if actor is None else (envs[actors == actor], values[actors == actor])
        counts, by_env = np.bincount(envs), np.argsort(envs, kind="stable")
        ranks = np.arange(len(envs)) - np.repeat(np.cumsum(counts) - counts, counts)
        n_kept = np.count_nonzero(counts) * counts[counts > 0].min(initial=len(envs)) if n_seeded is None else n_seeded
        values = values[by_env][np.argsort(ranks, kind="stable")][:n_kept]
        cut = np.isnan(values)
        if cut.all() or cut.sum() > (n_seeded is None) * (1 + _MOST_CUT * len(values)):
            return None
        return np.asarray(values[~cut])
