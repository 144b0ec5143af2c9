"""Weights that make each env of a vector an equally likely start, and a test of whether they are needed.

An env with short episodes begins more of them in the same number of steps, so it would otherwise count for too much.
"""

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.inference.testing import SIGNIFICANT


class LengthsByEnv:
    """Statistics of the lengths of each env's finished episodes.

    ``sums`` is (envs, 3): the count, sum and sum of squares of the logarithms of the lengths.
    """

    def __init__(self) -> None:
        self.sums = np.zeros((0, 3))

    def add(self, envs: Array, lengths: Array) -> None:
        if (missing := int(envs.max(initial=-1)) + 1 - len(self.sums)) > 0:
            self.sums = np.pad(self.sums, ((0, missing), (0, 0)))
        for power, sums in enumerate(self.sums.T):
            sums += np.bincount(envs, np.log(lengths) ** power, len(sums))

    @property
    def differ(self) -> bool:
        """Whether the envs' episodes clearly differ in length, by an analysis of variance."""
        counts, totals, squares = self.sums[self.sums[:, 0] > 0].T
        n_between, n_within = len(counts) - 1, counts.sum() - len(counts)
        if min(n_between, n_within) < 1:
            return False
        explained = (totals**2 / counts).sum()
        between, within = explained - totals.sum() ** 2 / counts.sum(), squares.sum() - explained
        ratio = between / n_between / (max(within, 1e-9 * squares.sum(), 1e-300) / n_within)
        return bool(special.fdtrc(n_between, n_within, max(ratio, 0)) < special.ndtr(-SIGNIFICANT))


def equal_shares(steps: Steps) -> Array:
    """Returns a weight for each step, such that every env's starts have the same total and the mean start has 1."""
    n_starts = np.bincount(steps.envs, steps.times == 0)
    return np.asarray((n_starts.sum() / max(np.count_nonzero(n_starts), 1) / np.maximum(n_starts, 1))[steps.envs])
