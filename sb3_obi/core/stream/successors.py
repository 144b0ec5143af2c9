"""Store each large observation once, although it is both one step's successor and the next step's observation."""

import mmap
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.episodes import previous_rows
from sb3_obi.core.stream.transitions import Steps

_LARGE_BYTES = 1024
"""Smaller observations are stored twice, as they take too little memory to repay the search for repeats."""


@dataclass(frozen=True)
class _Successors:
    """A lazy ``frames[rows]``, which supports slicing, ``nbytes`` and ``np.asarray``."""

    frames: Array
    rows: Array

    def __getitem__(self, rows: Array | slice) -> "_Successors":
        return _Successors(self.frames, self.rows[rows])

    @property
    def nbytes(self) -> int:
        """The size of the full array, so that the window holds as many steps whether or not they are compact."""
        return len(self.rows) * self.frames[:1].nbytes

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.frames[self.rows], dtype)


def compact_copy(parts: list[Steps]) -> Steps:
    """Join the parts into a copy that holds each large observation once.

    Call ``np.asarray`` on the result's ``next_observations`` before reading them.
    """
    if parts[0].observations[:1].nbytes < _LARGE_BYTES:
        return Steps.join(parts)
    if len(parts) == 1 and is_compact(parts[0]):
        return parts[0]
    steps = Steps.join([without_observations(part) for part in parts])
    here = [row for part in parts for row in _rows(part.observations)]
    there = [row for part in parts for row in _rows(part.next_observations)]
    rows = np.full(len(steps), -1)
    for row, before in enumerate(previous_rows(steps.envs, np.ones(len(steps), np.int64)).tolist()):
        if before >= 0 and there[before].tobytes() == here[row].tobytes():
            rows[before] = row
    apart = np.flatnonzero(rows < 0)
    rows[apart] = len(steps) + np.arange(len(apart))
    return _viewing(steps, _joined_off_the_heap(here + [there[row] for row in apart]), rows)


def _joined_off_the_heap(frames: list[Array]) -> Array:
    """Concatenate the frames in memory that is mapped for them alone.

    On the heap, these long-lived blocks would fragment the memory that training allocates and frees.
    """
    memory = mmap.mmap(-1, len(frames) * frames[0].nbytes, access=mmap.ACCESS_COPY)
    return np.concatenate(frames, out=np.ndarray((len(frames), *frames[0].shape[1:]), frames[0].dtype, memory))


def _viewing(steps: Steps, frames: Array, rows: Array) -> Steps:
    return replace(steps, observations=frames[: len(steps)], next_observations=cast(Array, _Successors(frames, rows)))


def sharing(steps: Steps, other: Steps) -> Steps:
    """Return ``steps`` with the frames of ``other`` in place of its own, if the two are equal."""
    own, theirs = steps.next_observations, other.next_observations
    if not (isinstance(own, _Successors) and isinstance(theirs, _Successors)) or own.frames is theirs.frames:
        return steps
    # Comparing all frames at once would take as much memory as the frames do.
    equal = len(own.frames) == len(theirs.frames) and all(map(np.array_equal, own.frames, theirs.frames))
    return _viewing(steps, theirs.frames, own.rows) if equal else steps


def _rows(column: Array | _Successors) -> list[Array]:
    """Return a view of each row, as a batch of one."""
    frames, rows = (column.frames, column.rows) if isinstance(column, _Successors) else (column, range(len(column)))
    return [frames[row : row + 1] for row in rows]


def is_compact(steps: Steps) -> bool:
    return isinstance(steps.next_observations, _Successors)


def expanded(steps: Steps) -> Steps:
    """Return the steps with ``next_observations`` as an ordinary array."""
    return replace(steps, next_observations=np.asarray(steps.next_observations)) if is_compact(steps) else steps


def without_observations(steps: Steps) -> Steps:
    nothing = np.empty((len(steps), 0))
    return replace(steps, observations=nothing, next_observations=nothing)
