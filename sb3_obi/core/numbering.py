"""Number distinct integers in the order in which they come, without the sort that ``np.unique`` takes."""

import numpy as np

from sb3_obi.common.arrays import Array, compiled

_FIRST_KEYS = 2**10


class Numbering:
    def __init__(self) -> None:
        self.n_keys = 0
        self._keys, self._slots = np.empty(_FIRST_KEYS, np.int64), np.zeros(2 * _FIRST_KEYS, np.uint32)

    def __call__(self, keys: Array) -> tuple[Array, Array]:
        """The number of each key, and the rows at which new ones first come."""
        if (most := self.n_keys + len(keys)) > len(self._keys):
            known, size = self._keys[: self.n_keys], 2 ** (most - 1).bit_length()
            self._keys, self._slots = np.empty(size, np.int64), np.zeros(2 * size, np.uint32)
            _number(self._slots, self._keys, 0, known)
        numbers, new = _number(self._slots, self._keys, self.n_keys, keys)
        self.n_keys += len(new)
        return numbers, new

    def clear(self) -> None:
        self._slots[:] = self.n_keys = 0


@compiled
def _number(slots: Array, known: Array, n_known: int, keys: Array) -> tuple[Array, Array]:
    """A slot holds one more than a key's number, or 0."""
    numbers, new, n_new = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64), 0
    for i, key in enumerate(keys):
        slot = np.int64((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & (len(slots) - 1)
        while slots[slot] and known[slots[slot] - 1] != key:
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:
            known[n_known + n_new], new[n_new] = key, i
            n_new += 1
            slots[slot] = n_known + n_new
        numbers[i] = slots[slot] - 1
    return numbers, new[:n_new]
