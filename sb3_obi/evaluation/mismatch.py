"""How far the behaviour is from the target, and so which data can speak for it.

The *mismatch* is ``mean((ρ − 1)²) · H``, with H the discounted length of an episode: to first order, the
χ² divergence between the two policies' episodes. The constants here are empirical; ``docs/method.md``
gives the measurements.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from sb3_obi.arrays import Array
from sb3_obi.evaluation.episodes import episode_numbers
from sb3_obi.evaluation.settings import Settings
from sb3_obi.evaluation.transitions import Steps

HOPELESS = 60.0
FEWEST_EPISODES = 2.5
_FEWEST_STEPS = 1024


def divergences(ratios: Array) -> tuple[Array, Array]:
    """Each step's share of χ², and of twice the reverse KL, which weighs actions the target shuns."""
    return (ratios - 1) ** 2, 2 * (ratios - 1 - np.log(np.maximum(ratios, 1e-5)))


def forgetting(mismatch: Any, n_episodes: Any, length: float, trained: bool) -> Any:
    """The rate at which a step's weight forgets earlier ratios.

    Whole products of ratios remove the bias. Away from the behaviour their variance is large, so they are let in as
    episodes accumulate, and no further than keeps it finite. For a policy that has learnt from these episodes, they
    would pick out the lucky ones.
    """
    while_few = (30 / np.maximum(n_episodes, 1)) ** 2
    rate = np.maximum(while_few, 0.1) if trained else while_few * np.clip(mismatch - 1, 0, 1)
    return np.clip(np.maximum(rate, (mismatch - 1) / length), 0, 1)


def uncorrected(mismatch: Any, n_episodes: Any, length: float, trained: bool) -> Any:
    """The share of the shift in visited states that the weights leave for the features to correct."""
    rate = forgetting(mismatch, n_episodes, length, trained)
    # First states are not shifted at all, but a trained policy may have been fitted to their rewards.
    return rate / (rate + (1 - rate) / length) * (1 if trained else 1 - 1 / length)


def bias_allowance(mismatch: Any) -> Any:
    """In standard deviations of an episode's return, if the weights correct nothing."""
    return 0.4 * mismatch / np.sqrt(mismatch + 5)


def predicted_width(mismatch: Any, n_episodes: Any, share_uncorrected: Any) -> Any:
    """In standard deviations of an episode's return."""
    n = np.maximum(n_episodes, FEWEST_EPISODES)
    width = special.stdtrit(n - 1, 0.975) / np.sqrt(n) + share_uncorrected * bias_allowance(mismatch)
    return np.where(n_episodes >= FEWEST_EPISODES, width, np.inf)


@dataclass(frozen=True)
class Suffix:
    """The steps from ``first`` on. ``out_of_reach`` says that older steps could not help."""

    first: int
    predicted_width: float
    out_of_reach: bool


def best_suffix(steps: Steps, ratios: Array, settings: Settings, trained: bool) -> Suffix:
    """The stretch of recent data that promises the narrowest interval. It looks at no reward."""
    whole = episode_numbers(steps.envs, steps.times)
    candidates = np.flatnonzero(steps.times == 0)
    if not len(candidates):
        return Suffix(0, np.inf, False)
    masses = np.bincount(whole[whole >= 0], float(settings.gamma) ** steps.times[whole >= 0])
    finished = np.bincount(whole[whole >= 0], (steps.terminated | steps.truncated)[whole >= 0]) > 0
    lengths = masses[finished] if finished.any() else masses.max(keepdims=True)
    length = float(lengths[-max(5, len(lengths) // 4) :].mean())
    n_episodes = _sums_from(np.where(finished, 1, np.minimum(masses / length, 1)))

    # A few steps that happen to suit the target say little about the policy that took them.
    judged_from = np.minimum(candidates, max(len(steps) - _FEWEST_STEPS, 0))
    last_invalid = np.flatnonzero(np.isnan(ratios)).max(initial=-1)
    judged_from = np.maximum(judged_from, np.minimum(last_invalid + 1, len(steps) - 1))
    chi_squared, shunned = (
        _sums_from(d)[judged_from] * length / (len(steps) - judged_from) for d in divergences(ratios)
    )
    usable = (candidates > last_invalid) & (np.maximum(chi_squared, shunned) < HOPELESS)
    widths = predicted_width(chi_squared, n_episodes, uncorrected(chi_squared, n_episodes, length, trained))
    widths = np.where(usable, widths, np.inf)
    # Noise in the mismatch should not decide: take the longest stretch that is about as good as the best.
    best = int(np.argmax(widths <= 1.03 * widths.min()))
    past_best = np.isfinite(widths[best]) and widths[0] > 1.1 * widths[best]
    return Suffix(int(candidates[best]), float(widths[best]), bool(past_best or not usable[0]))


def _sums_from(values: Array) -> Array:
    return np.cumsum(values[::-1])[::-1]
