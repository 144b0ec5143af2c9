"""Gymnasium's vector envs, by default, follow each end with a dummy step that only resets the env."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.transitions import Steps

DROPPED = "The row after each episode's end only reset the env, as in Gymnasium's vector envs, and is left out."
NOT_DROPPED = (
    "The step after each episode's end only reset the env, as in Gymnasium's vector envs, and would be taken for a "
    "start. Leave those steps out, or pass the transitions to evaluate(), which does."
)
_FEWEST_ENDS, _CLEARLY = 3, 2


def reset_rows(here: Array, there: Array, rewards: Array, terminated: Array, ends: Array, firsts: Array) -> Array:
    """Which rows are such steps. Each seems to begin an episode, but goes on from a last observation and pays nothing.

    So does each first step of a sparse task, if its log holds the next start in place of the last observation. What
    tells them apart is a reward that real first steps have, or states in which no other step is taken, or which of the
    two rows makes the leap to a start.

    :param here: From the log's beginning, with the rows of each episode together
    :param firsts: The rows that seem to begin an episode
    """
    here, there = here.reshape(len(here), -1), there.reshape(len(here), -1)
    none, found = np.zeros((2, len(here)), bool)
    later = np.flatnonzero(firsts[1:]) + 1
    found[later] = np.isin(_codes(here[later]), _codes(there[ends]))
    if found.sum() < _FEWEST_ENDS or ends[found].any() or rewards[found].any():
        return none
    real_firsts = (firsts & ~found) | np.append(False, found[:-1])
    if rewards[0] != 0 and np.mean(rewards[real_firsts] != 0) > 0.5:
        return found
    if (here == np.round(here)).all():
        codes = _codes(here)
        final = np.intersect1d(_codes(there[terminated]), codes[found])
        starts_recur = codes[0] in codes[1:][found[:-1]]
        return found if len(final) and starts_recur and not np.isin(final, codes[~found]).any() else none
    leaps = (np.abs(there - here) / (here.std(axis=0) + 1e-300)).sum(axis=1)
    return found if np.quantile(leaps[found], 0.25) > _CLEARLY * np.nanmedian(leaps[ends]) else none


def _codes(observations: Array) -> Array:
    """Equal for equal rows."""
    return np.asarray((observations * np.random.default_rng(0).random(observations.shape[1])).sum(axis=1))


def reset_steps(steps: Steps) -> Array:
    """The same, where envs may be interleaved."""
    found, all_ends = np.zeros(len(steps), bool), steps.terminated | steps.truncated
    if steps.observations.dtype.names or all_ends.sum() < _FEWEST_ENDS:
        return found
    order = np.argsort(steps.envs, kind="stable")
    steps, ends = steps[order] if steps.envs.any() else steps, all_ends[order]
    firsts = np.append(True, ends[:-1] | (np.diff(steps.envs) != 0))
    found[order] = reset_rows(
        steps.observations, steps.next_observations, steps.rewards, steps.terminated, ends, firsts
    )
    return found
