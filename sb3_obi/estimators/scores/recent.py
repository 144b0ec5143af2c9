"""Scores for a target that changes: the latest steps are read again under the policy as it is now.

At the end of an on-policy rollout that is the rollout itself. Older steps come in as far as their policies are near.
"""

import math

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.core.balance import equal_shares
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import Steps
from sb3_obi.core.window import Window
from sb3_obi.estimators.scores.distance import SAME_POLICY, divergences
from sb3_obi.estimators.scores.life_table import LifeTable, n_ages_kept
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.selection import selection_pad
from sb3_obi.estimators.scores.solution import Scored, ScoreSolution, seen_enough

_LENGTHS = np.round(2 ** np.arange(9, 31, 1 / 8)).astype(np.int64)
"""The stretches on offer. Each averages over too many steps to be chosen for the ratios that happened to be drawn."""
_FIRST_READ, _AMPLE_STEPS, _AMPLE_STEPS_PER_ENV = 4096, 16_384, 1024
_LOOK_BACK = 16
"""An episode that was under way when the stretch began is followed back by at most this many stretches."""


def latest_ratios(window: Window, target: Target, n_steps: int, known: Array | None = None) -> Array:
    """:param known: Those of the very latest steps"""
    # A policy with memory has to be run again from further back.
    known = known if known is not None and target.policy.markov else np.zeros(0)
    return np.append(target.ratios_of_parts(window.parts(n_steps, len(known))), known)


class _Reader:
    """The window's latest steps, with each one's ratio worked out once."""

    def __init__(self, window: Window, target: Target) -> None:
        self.window, self.target = window, target
        self.ratios: Array = np.zeros(0)
        self.read(max(_FIRST_READ, window.n_envs))

    def read(self, n_steps: int) -> None:
        if min(n_steps, len(self.window)) > len(self.ratios):
            self.steps = self.window.outline(n_steps)
            self.ratios = latest_ratios(self.window, self.target, n_steps, self.ratios)


def stored_scores(window: Window, target: Target) -> Scored | None:
    """For a fixed target in unlike envs. Running sums cannot give those equal shares, so the window is read again."""
    steps, ratios = window.outline(len(window)), latest_ratios(window, target, len(window))
    table = _table(steps, ratios, np.ones(len(steps), bool), target, True)
    if not len(table.sums):
        return None
    solution = ScoreSolution(table, target.settings)
    return Scored(solution, solution.fit(float(np.nanmean(divergences(ratios)))), len(steps))


def recent_scores(window: Window, target: Target, longest: int, unlike_envs: bool) -> tuple[Scored | None, Array]:
    """With the ratios that it has read.

    None if the last step has no valid ratio, or no episode begins after the last that has none.

    :param longest: The length of the longest episode so far
    """
    reader = _Reader(window, target)
    while True:
        n_read, n_used, found = len(reader.ratios), *_best_stretch(reader.steps, reader.ratios, target, longest)
        ample = n_read >= max(_AMPLE_STEPS, _AMPLE_STEPS_PER_ENV * window.n_envs)
        if n_read >= len(window) or np.isnan(reader.ratios).any() or (found and (ample or n_used <= n_read / 2)):
            break
        reader.read(2 * n_read)
    if not (n_used and (reader.steps.times[-n_used:] == 0).any()):
        return None, reader.ratios

    entering = reader.steps.times[-n_used:][: window.n_envs]
    n_before = window.n_envs * int(entering[entering < n_ages_kept(target)].max(initial=0))
    reader.read(n_used + min(n_before, _LOOK_BACK * n_used))
    steps, ratios = reader.steps, reader.ratios
    used = np.arange(len(steps)) >= len(steps) - n_used
    solution = ScoreSolution(_table(steps, ratios, used, target, unlike_envs), target.settings)
    fit = solution.fit(float(divergences(ratios[used]).mean()))
    if fit.diagnostics["mismatch"] > SAME_POLICY:
        as_played = ScoreSolution(
            _table(steps, np.where(used, 1.0, ratios), used, target, unlike_envs), target.settings
        )
        fit = fit.guarded(selection_pad(solution.value - as_played.value))
    return Scored(solution, fit, n_used), ratios


def _table(steps: Steps, ratios: Array, used: Array, target: Target, unlike_envs: bool) -> LifeTable:
    """An episode that began before the stretch enters with the product of its ratios so far.

    That product is noisy, so the episode counts for ``e^(−D/2)``, with D the mismatch expected at its age of entry.
    """
    before = divergences(ratios[~used & ~np.isnan(ratios)])
    damping = np.where(used, 1.0, math.exp(-before.sum() / max(len(before), 1) / 2))
    carried = RunningEpisodes().follow(steps, ratios * damping, target.settings.gamma)
    table = LifeTable(target.weights)
    if unlike_envs:
        carried = carried._replace(weights=carried.weights * equal_shares(steps))
    table.add(
        steps,
        carried,
        ratios,
        np.zeros(len(steps)),
        used & ~np.isnan(carried.weights) & (steps.times < n_ages_kept(target)),
    )
    return table


def _best_stretch(steps: Steps, ratios: Array, target: Target, longest: int) -> tuple[int, bool]:
    """The number of steps that promises the narrowest interval, and whether any does. It looks at no reward.

    In standard deviations of a return, with n episodes' worth of steps at a mismatch D:

        half-width = t_{n−1} e^(D/2) / √n  +  √D / 2  +  the chance of outliving the ages that the stretch holds

    The second term is for luck, since the target has learnt from the steps of older policies.
    """
    n_valid = len(steps) - 1 - int(np.flatnonzero(np.isnan(ratios)).max(initial=-1))
    if not n_valid:
        return 0, False
    lengths = np.append(_LENGTHS[n_valid > _LENGTHS], n_valid)
    times, ended = steps.times[::-1][:n_valid], steps.terminated[::-1][:n_valid]
    n_ages = min(max(int(times.max()) + 1, longest), n_ages_kept(target))
    stretches = np.repeat(np.arange(len(lengths)), np.diff(lengths, prepend=0))
    counted = (times >= 0) & (times < n_ages)
    cells = (stretches * n_ages + times)[counted]
    n_steps, n_ended = (
        np.bincount(cells, of_steps, len(lengths) * n_ages).reshape(-1, n_ages).cumsum(axis=0)
        for of_steps in (None, ended[counted])
    )
    alive, seen = seen_enough(n_steps, n_ended)
    occupancy = seen * alive * float(target.settings.gamma) ** np.arange(n_ages)
    n_episodes = occupancy.sum(axis=1) / (occupancy * alive / np.maximum(n_steps, 1)).sum(axis=1)
    mismatch = np.cumsum(divergences(ratios[::-1][:n_valid]))[lengths - 1] / lengths * occupancy.sum(axis=1)
    sampling = special.stdtrit(n_episodes - 1, 0.975) * np.exp(mismatch / 2) / np.sqrt(n_episodes)
    half_widths = np.nan_to_num(
        sampling + np.sqrt(mismatch) / 2 + (~seen * alive).max(axis=1), nan=np.inf, posinf=np.inf
    )
    found = bool(np.isfinite(half_widths).any())
    return int(lengths[half_widths.argmin()]) if found else n_valid, found
