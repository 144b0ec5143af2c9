"""Gymnasium's vector envs, by default, follow each end with a dummy step that only resets the env."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs.table_columns import Columns

_FEWEST_ENDS = 3
_DROPPED = "The row after each episode's end only reset the env, as in Gymnasium's vector envs, and is left out."


def without_reset_rows(columns: Columns, pieces: Iterator[pd.DataFrame], remarks: set[str]) -> Iterator[pd.DataFrame]:
    first = next(pieces, None)
    if first is None:
        return
    if not _has_reset_rows(columns, first):
        yield from chain([first], pieces)
        return
    remarks.add(_DROPPED)
    ended = np.zeros(1, bool)
    for piece in chain([first], pieces):
        ends = columns.ends(piece)
        kept = piece[~np.append(ended, ends[:-1])]
        ended = ends[-1:]
        if len(kept):
            yield kept


def _has_reset_rows(columns: Columns, piece: pd.DataFrame) -> bool:
    """Each such row goes on from the last observation, and pays nothing.

    So does each first step of a sparse task, if its log holds the next start in place of the last observation. What
    tells them apart is a reward that other steps have, or which of the two rows makes the leap to a start.
    """
    if "next_observation" not in columns.positions:
        return False
    ends = columns.ends(piece)
    after = np.flatnonzero(ends[:-1]) + 1
    rewards = columns.numbers(piece, "reward")
    if len(after) < _FEWEST_ENDS or ends[after].any() or rewards[after].any():
        return False
    here = columns.numbers(piece, "observation").reshape(len(piece), -1)
    there = columns.numbers(piece, "next_observation", may_be_blank=True).reshape(len(piece), -1)
    if here.shape != there.shape or (here[after] != there[after - 1]).any():
        return False
    if rewards[0] != 0:
        return True
    if (here == np.round(here)).all():
        really_ended = after[columns.numbers(piece, "terminated")[after - 1] == 1]
        return len(really_ended) > 0 and not _any_among(here[really_ended], np.delete(here, after, axis=0))
    leaps = (np.abs(there - here) / (here.std(axis=0) + 1e-300)).sum(axis=1)
    return bool(np.median(leaps[after]) > np.median(leaps[after - 1]))


def _any_among(states: Array, others: Array) -> bool:
    return not pd.DataFrame(states).drop_duplicates().merge(pd.DataFrame(others)).empty
