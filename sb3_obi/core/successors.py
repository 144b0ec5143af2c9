"""Store a large observation once, though it is both one step's successor and the next step's start."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.episodes import previous_rows
from sb3_obi.core.transitions import Steps

_LARGE_BYTES = 1024


@dataclass(frozen=True)
class _Successors:
    """Stands for ``frames[rows]``, as far as slicing and saving go."""

    frames: Array
    rows: Array

    def __getitem__(self, rows: Array | slice) -> "_Successors":
        return _Successors(self.frames, self.rows[rows])

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.frames[self.rows], dtype)


def compact_copy(steps: Steps) -> Steps:
    """Its ``next_observations`` may be read only once it has been ``expanded``."""
    here, there = steps.observations, steps.next_observations
    if here[:1].nbytes < _LARGE_BYTES:
        return Steps.join([steps])
    rows = np.full(len(steps), -1)
    for row, before in enumerate(previous_rows(np.array(steps.envs), np.ones(len(steps), np.int64)).tolist()):
        if before >= 0 and there[before].tobytes() == here[row].tobytes():
            rows[before] = row
    apart = np.flatnonzero(rows < 0)
    rows[apart] = len(steps) + np.arange(len(apart))
    frames = np.concatenate([here, there[apart]])
    successors = cast(Array, _Successors(frames, rows))
    return replace(
        Steps.join([without_observations(steps)]), observations=frames[: len(steps)], next_observations=successors
    )


def expanded(steps: Steps) -> Steps:
    is_compact = isinstance(steps.next_observations, _Successors)
    return replace(steps, next_observations=np.asarray(steps.next_observations)) if is_compact else steps


def without_observations(steps: Steps) -> Steps:
    nothing = np.empty((len(steps), 0))
    return replace(steps, observations=nothing, next_observations=nothing)
