"""Scores for a target that changes, for which the latest steps are scored again under the policy as it is now.

At the end of an on-policy rollout, those steps are the rollout itself. Older steps are used too if the policies that
took them are close enough to the target.
"""

import math

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.balance import equal_shares
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.scores.distance import divergences
from sb3_obi.estimators.scores.life_table import LifeTable, n_ages_kept, usable_steps
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.solution import seen_enough

_LENGTHS = np.round(2 ** np.arange(9, 31, 1 / 8)).astype(np.int64)
"""The numbers of steps to choose from. They are long, so that the choice does not depend on a few ratios."""
_FIRST_READ = 4096
"""The search for the best length starts with this many steps and doubles them, since each ratio runs the policy."""
_AMPLE_STEPS = 16_384
"""Once some length gives an interval, the search looks no further back than this, which bounds a report's cost."""
_AMPLE_STEPS_PER_ENV = 1024
"""With many envs, it looks back this far in each, so that it still finds whole episodes."""
_LOOK_BACK = 16
"""An episode that began before the chosen steps is followed back by at most this many times their number, for cost."""


def latest_ratios(window: Window, target: Target, n_steps: int, known: Array | None = None) -> Array:
    """Returns the ratios of the window's latest steps.

    :param known: The ratios of the very latest steps, if those have been worked out already
    """
    # A policy with memory has to be run again from further back.
    known = known if known is not None and target.policy.markov else np.zeros(0)
    return np.append(target.ratios_of_parts(window.parts(n_steps, len(known))), known)


def best_stretch(window: Window, target: Target, longest: int) -> tuple[int, Array]:
    """Returns how many of the latest steps to score, and the ratios of those and of the start of their episodes.

    The number is 0 if the last step has no valid ratio, or if no episode begins after the last step that has none.

    :param longest: The length of the longest episode so far
    """
    ratios = latest_ratios(window, target, max(_FIRST_READ, window.n_envs))
    while True:
        n_read = len(ratios)
        steps = window.outline(n_read)
        n_used, found = _best_length(steps, ratios, target, longest)
        ample = n_read >= max(_AMPLE_STEPS, _AMPLE_STEPS_PER_ENV * window.n_envs)
        if n_read >= len(window) or np.isnan(ratios).any() or (found and (ample or n_used <= n_read / 2)):
            break
        ratios = latest_ratios(window, target, 2 * n_read, ratios)
    times = steps.times[n_read - n_used :]
    if not (times == 0).any():
        return 0, ratios
    entering = times[: window.n_envs]
    n_before = window.n_envs * int(entering[entering < n_ages_kept(target)].max(initial=0))
    n_needed = min(n_used + min(n_before, _LOOK_BACK * n_used), len(window))
    return n_used, latest_ratios(window, target, n_needed, ratios) if n_needed > n_read else ratios


def latest_table(steps: Steps, ratios: Array, n_used: int, target: Target, unlike_envs: bool) -> LifeTable:
    """Returns the life table of the last ``n_used`` of these steps.

    An episode that began before them enters with the product of its ratios so far. That product is noisy, so it is
    damped by ``e^(−D/2)``, with D the mismatch that is expected at the episode's age.

    :param unlike_envs: Whether to give each env an equal share of the weight
    """
    used = np.arange(len(steps)) >= len(steps) - n_used
    before = divergences(ratios[~used & ~np.isnan(ratios)])
    damping = np.where(used, 1.0, math.exp(-before.sum() / max(len(before), 1) / 2))
    so_far = RunningEpisodes().follow(steps, ratios * damping, target.settings.gamma)
    if unlike_envs:
        so_far = so_far._replace(weights=so_far.weights * equal_shares(steps))
    table = LifeTable(target.weights)
    table.add(steps, so_far, ratios, np.zeros(len(steps)), used & usable_steps(target, steps, so_far))
    return table


def _best_length(steps: Steps, ratios: Array, target: Target, longest: int) -> tuple[int, bool]:
    """Returns the number of latest steps with the narrowest predicted interval, and whether that interval is bounded.

    The prediction reads no reward. In standard deviations of a return, for n effective episodes at a mismatch D:

        half-width = t_{n−1} e^(D/2) / √n  +  √D / 2  +  the chance of outliving the ages that those steps hold

    The second term is for selection bias, since the target has learnt from the steps of older policies.
    """
    n_valid = len(steps) - 1 - int(np.flatnonzero(np.isnan(ratios)).max(initial=-1))
    if not n_valid:
        return 0, False
    lengths = np.append(_LENGTHS[n_valid > _LENGTHS], n_valid)
    times = steps.times[::-1][:n_valid]
    ended = steps.terminated[::-1][:n_valid]
    n_ages = min(max(int(times.max()) + 1, longest), n_ages_kept(target))
    # The tables below have a row for each length, and a column for each age.
    rows = np.repeat(np.arange(len(lengths)), np.diff(lengths, prepend=0))
    counted = (times >= 0) & (times < n_ages)
    cells = (rows * n_ages + times)[counted]
    n_steps, n_ended = (
        np.bincount(cells, of_steps, len(lengths) * n_ages).reshape(-1, n_ages).cumsum(axis=0)
        for of_steps in (None, ended[counted])
    )
    alive, seen = seen_enough(n_steps, n_ended)
    occupancy = seen * alive * float(target.settings.gamma) ** np.arange(n_ages)
    n_episodes = occupancy.sum(axis=1) / (occupancy * alive / np.maximum(n_steps, 1)).sum(axis=1)
    mismatch = np.cumsum(divergences(ratios[::-1]))[lengths - 1] / lengths * occupancy.sum(axis=1)
    sampling = special.stdtrit(n_episodes - 1, 0.975) * np.exp(mismatch / 2) / np.sqrt(n_episodes)
    half_widths = sampling + np.sqrt(mismatch) / 2 + (~seen * alive).max(axis=1)
    if not np.isfinite(half_widths).any():
        return n_valid, False
    return int(lengths[np.nanargmin(half_widths)]), True
