"""Find reset rows: the dummy steps with which Gymnasium's vector envs, by default, follow each episode's end."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.transitions import Steps

DROPPED = "The row after each episode's end only reset the env, as in Gymnasium's vector envs, and is left out."
NOT_DROPPED = (
    "The step after each episode's end only reset the env, as in Gymnasium's vector envs, and would be taken for a "
    "start. Leave those steps out, or pass the transitions to evaluate(), which does."
)
_AMBIGUOUS = (
    "every episode but the first begins with a row that pays nothing, and is unlike the log's first row. If those rows "
    "only reset a vector env, drop them. If the log begins in mid-episode, drop that episode"
)
_FEWEST_ENDS = 3
"""With fewer ends, a row could look like a reset row by chance."""
_CLEARLY = 2
"""A reset jumps to a start, so it must move the observation this many times as far as an episode's last step does."""


def reset_rows(
    here: Array, there: Array, rewards: Array, terminated: Array, ends: Array, firsts: Array, is_derived: bool = False
) -> Array:
    """Mark the reset rows. Each seems to begin an episode, but starts from a last observation and pays nothing.

    The first steps of a sparse task look the same, if its log holds the next start in place of the last observation.
    Three signs tell them apart: real first steps that pay, states in which no other step is taken, and which of the
    two rows jumps to a start.

    :param here: The observations, from the log's beginning, with the rows of each episode together
    :param there: The next observations
    :param firsts: The rows that seem to begin an episode
    :param is_derived: The next observations are only the next rows', so every row seems to go on
    """
    here, there = here.reshape(len(here), -1), there.reshape(len(here), -1)
    none, found = np.zeros((2, len(here)), bool)
    later = np.flatnonzero(firsts[1:]) + 1
    found[later] = np.isin(_codes(here[later]), _codes(there[ends]))
    if found.sum() < _FEWEST_ENDS or ends[found].any() or rewards[found].any():
        return none
    leaps = (np.abs(there - here) / (here.std(axis=0) + 1e-300)).sum(axis=1)
    codes, are_whole = _codes(here), (here == np.round(here)).all()
    if not are_whole and np.quantile(leaps[found], 0.25) > _CLEARLY * np.nanmedian(leaps[ends]):
        return found
    real_firsts = (firsts & ~found) | np.append(False, found[:-1])
    others_pay = rewards[0] != 0 and np.mean(rewards[real_firsts] != 0) > 0.5
    final = np.intersect1d(_codes(there[terminated]), codes[found])
    set_apart = len(final) and not np.isin(final, codes[~found]).any() and codes[0] in codes[1:][found[:-1]]
    if not (others_pay or (are_whole and set_apart)):
        return none
    # Both signs rest on the first row's being a start.
    if is_derived and not _go_together(codes[:-1][found[1:]], codes[found]):
        raise ValueError(_AMBIGUOUS)
    return found


def _go_together(first: Array, second: Array) -> bool:
    """Say whether two pairs that agree in their first codes are unusually likely to agree in their second."""

    def n_agreeing(*codes: Array) -> float:
        counts = np.unique(np.column_stack(codes), axis=0, return_counts=True)[1]
        return float(counts @ (counts - 1))

    given_first = n_agreeing(first, second) / max(n_agreeing(first), 10 * len(first) ** 0.5)
    return 1 - given_first < 0.8 * (1 - n_agreeing(second) / n_agreeing(0 * second))


def _codes(observations: Array) -> Array:
    """Give each row a number that is equal for equal rows."""
    return np.asarray((observations * np.random.default_rng(0).random(observations.shape[1])).sum(axis=1))


def reset_steps(steps: Steps) -> Array:
    """Mark the reset rows among steps in which several envs may be interleaved."""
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
