"""Detects a stream that is sorted by what happened in its episodes, as some logs are."""

import math

import numpy as np

from sb3_obi.common.arrays import Array, compiled, read_only
from sb3_obi.inference.testing import SIGNIFICANT


class Order:
    """Statistics that show whether a stream is sorted by its actions or by its returns.

    ``by_actions`` is true if the ratios of some batch clearly average over 1, which only sorting can bring about.
    ``sums`` holds the count, sum and sum of squares of the returns, and the sum of squared gaps between neighbours.
    """

    def __init__(self) -> None:
        self.by_actions = False
        self.sums = np.zeros(4)
        self.last_return = math.nan

    def add(self, ratios: Array, returns: Array) -> None:
        excess = ratios - 1
        self.by_actions |= bool(excess.sum() > SIGNIFICANT * math.sqrt(excess @ excess) + 1e-4 * len(ratios))
        self.last_return = _add_returns(self.sums, read_only(returns), float(self.last_return))

    def absorb(self, other: "Order") -> None:
        self.by_actions |= other.by_actions
        self.sums += other.sums

    @property
    def is_sorted(self) -> bool:
        """Whether the order depends on the actions, or by von Neumann's ratio (1941), on the returns."""
        n, total, squares, gaps = self.sums
        spread = squares - total**2 / max(n, 1)
        correlation = 1 - gaps / (2 * spread) if spread > 1e-12 * squares else 0.0
        return bool(self.by_actions or correlation * math.sqrt(n) > SIGNIFICANT)


@compiled
def _add_returns(sums: Array, returns: Array, last: float) -> float:
    """Adds the returns to an ``Order``'s sums, and returns the last of them."""
    for value in returns:
        sums[0] += 1
        sums[1] += value
        sums[2] += value**2
        sums[3] += 0.0 if np.isnan(value - last) else (value - last) ** 2
        last = value
    return last
