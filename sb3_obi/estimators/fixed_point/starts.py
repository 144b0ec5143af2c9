"""Sums of the features of episodes' first states."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.weights import Weights


class Starts:
    """Keeps the sum of the starts' features, for the data and for each replicate.

    The starts are a sample too, so each has the bootstrap weights of its episode.
    """

    def __init__(self, dim: int, weights: Weights) -> None:
        self.weights, self.count = weights, 0
        self.total = np.zeros(dim)
        self.signed_total = np.zeros((dim, weights.n_columns))
        self.signed_count = np.zeros(weights.n_columns)
        # The replicates' sums of the start values of merged streams, each under its own θ.
        self.settled = np.zeros(weights.n_columns)

    def add(self, phi: Rows, blocks: Array) -> None:
        ones = np.ones(len(phi))
        self.count += len(phi)
        self.total += phi.total()
        self.weights.add_signed_rows(self.signed_total, phi, ones, blocks)
        self.signed_count += self.weights.signed_total(ones, blocks)

    def settle(self, theta: Array) -> None:
        """Turn the replicates' sums of features into sums of values under θ. Call it before merging.

        The stream's residuals were taken at this θ, and only start values under the same θ offset what it overfits.
        """
        self.settled += theta @ self.signed_total
        self.signed_total[:] = 0

    def reorder(self, order: Array) -> None:
        """Put the replicates in this order."""
        self.settled, self.signed_count = self.settled[order], self.signed_count[order]

    def absorb(self, other: "Starts") -> None:
        """Add another stream's sums."""
        self.count += other.count
        self.total += other.total
        self.settled += other.settled
        self.signed_count += other.signed_count

    @property
    def mean(self) -> Array:
        return self.total / max(self.count, 1)

    def value(self, ensemble: Ensemble) -> tuple[float, Array]:
        """Return the mean value of the starts, and the replicates' deviations from it."""
        value, deviations = ensemble.project(self.mean)
        resampled = ensemble.theta.numpy(force=True) @ self.signed_total + self.settled - value * self.signed_count
        return value, deviations + resampled / max(self.count, 1)
