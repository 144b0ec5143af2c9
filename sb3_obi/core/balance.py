"""Each env of a vector is an equally likely start, though one with short episodes begins more of them."""

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array, compiled, read_only
from sb3_obi.core.transitions import Steps
from sb3_obi.inference.testing import SIGNIFICANT


class LengthsByEnv:
    """``sums`` is (envs, 3): the count, sum and sum of squares of the log lengths of finished episodes."""

    def __init__(self) -> None:
        self.sums = np.zeros((0, 3))

    def add(self, envs: Array, lengths: Array) -> None:
        if (missing := int(envs.max(initial=-1)) + 1 - len(self.sums)) > 0:
            self.sums = np.pad(self.sums, ((0, missing), (0, 0)))
        _add(self.sums, read_only(envs), np.log(lengths))

    @property
    def differ(self) -> bool:
        """By analysis of variance. Where they do not, the episodes are a fair sample as they come."""
        counts, totals, squares = self.sums[self.sums[:, 0] > 0].T
        n_between, n_within = len(counts) - 1, counts.sum() - len(counts)
        if min(n_between, n_within) < 1:
            return False
        explained = (totals**2 / counts).sum()
        between, within = explained - totals.sum() ** 2 / counts.sum(), squares.sum() - explained
        ratio = between / n_between / (max(within, 1e-9 * squares.sum(), 1e-300) / n_within)
        return bool(special.fdtrc(n_between, n_within, max(ratio, 0)) < special.ndtr(-SIGNIFICANT))


@compiled
def _add(sums: Array, envs: Array, logs: Array) -> None:
    for i, env in enumerate(envs):
        sums[env, 0] += 1
        sums[env, 1] += logs[i]
        sums[env, 2] += logs[i] ** 2


def equal_shares(steps: Steps) -> Array:
    """For each step, the weight that gives its env's starts the same total as any other env's. Starts average 1."""
    n_starts = np.bincount(steps.envs, steps.times == 0)
    return np.asarray((n_starts.sum() / max(np.count_nonzero(n_starts), 1) / np.maximum(n_starts, 1))[steps.envs])
