"""Spare a network the steps that it has been run on already.

A report reads the same steps for the value, for the return and for a change in the env; and for a fixed target, so does
the next report. Results are found by a hash of the inputs, and dropped when the policy's stamp changes.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from sb3_obi.common.arrays import Array, compiled, read_only
from sb3_obi.core.numbering import Numbering
from sb3_obi.lsa.weights import mix
from sb3_obi.policies.base import Memory

_MOST_ROWS_CARRIED = 2**17


class Memo:
    """For one policy. It is used only while it is ``held``, during which that policy must not change."""

    def __init__(self) -> None:
        self.is_held = False
        self._stamp: int | None = None
        self._is_checked = False
        self._numbering = Numbering()
        self._values: Array = np.zeros(0)
        self._sequences: dict[tuple[object, ...], tuple[Memory, Array, Memory]] = {}

    @contextmanager
    def held(self, learns: bool = True) -> Iterator[None]:
        """:param learns: If not, it ends as it began. How a result is rounded can depend on the batch that it was in"""
        before = {"is_held": self.is_held} if learns else copy.deepcopy(vars(self))
        self.is_held = True
        try:
            yield
        finally:
            vars(self).update(before)
            if not self.is_held:
                self._is_checked, self._sequences = False, {}

    def clear(self) -> None:
        self._numbering.clear()
        self._values, self._sequences = np.zeros(0), {}

    def stamp(self, work_out: Callable[[], int]) -> int:
        """It is worked out once each time that the memo is held."""
        if not self._is_checked:
            stamp = work_out()
            if stamp != self._stamp or len(self._values) > _MOST_ROWS_CARRIED:
                self.clear()
            self._stamp, self._is_checked = stamp, True
        assert self._stamp is not None
        return self._stamp

    def by_row(self, inputs: list[Array], work_out: Callable[[Array | slice], Array]) -> Array:
        """:param work_out: For some rows, each of whose results depends on its own inputs alone"""
        numbers, new = self._numbering(_hashes(inputs))
        try:
            if len(new):
                self._values = np.append(self._values, work_out(new if len(new) < len(numbers) else slice(None)))
        finally:
            # A failure would leave numbers without values.
            if len(self._values) != self._numbering.n_keys:
                self.clear()
        return self._values.take(numbers)

    def as_a_whole(self, inputs: list[Array], memory: Memory, work_out: Callable[[slice], Array]) -> Array:
        """:param work_out: For a policy with ``memory``, which it updates"""
        key = _hashes(inputs).tobytes(), *memory, *map(id, memory.values())
        if key not in self._sequences:
            # Keeping what it remembered before keeps those ids from being used again.
            self._sequences[key] = dict(memory), work_out(slice(None)), dict(memory)
        _, values, after = self._sequences[key]
        memory.update(after)
        return values.copy()


def _hashes(columns: list[Array]) -> Array:
    """64 bits for each row."""
    hashes = np.full(len(columns[0]), len(columns), np.uint64)
    for column in columns:
        raw = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
        _mix_in(hashes, read_only(raw.view(f"u{np.gcd(raw.shape[1], 8)}")))
    return hashes.view(np.int64)


@compiled
def _mix_in(hashes: Array, words: Array) -> None:
    for i in range(len(hashes)):
        # In a sum, no word waits for the one before.
        total = hashes[i]
        for j in range(words.shape[1]):
            total += mix(np.uint64(words[i, j]) + np.uint64(j + 1) * np.uint64(0x9E3779B97F4A7C15))
        hashes[i] = mix(total)
