"""Number distinct integers in the order in which they first appear."""

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array


class Numbering:
    """Gives each distinct key a number, which it keeps from one call to the next."""

    def __init__(self) -> None:
        self._keys: Array = np.zeros(0, np.int64)

    @property
    def n_keys(self) -> int:
        return len(self._keys)

    def __call__(self, keys: Array) -> tuple[Array, Array]:
        """Return the number of each key, and the rows at which new keys first appear."""
        n_known = self.n_keys
        numbers, self._keys = pd.factorize(np.append(self._keys, keys))
        distinct, firsts = np.unique(numbers[n_known:], return_index=True)
        return numbers[n_known:], firsts[distinct >= n_known]

    def clear(self) -> None:
        self._keys = self._keys[:0]
