"""The features of episodes' first states. They are data too, so they share their episodes' weights."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.weights import Weights


class Starts:
    def __init__(self, dim: int, weights: Weights) -> None:
        self.weights, self.count = weights, 0
        self.total = np.zeros(dim)
        self.signed_total, self.signed_count = (np.zeros((dim, weights.n_columns)), np.zeros(weights.n_columns))
        # The part of the replicates' sums that comes from merged streams, valued as each of those valued it.
        self.settled = np.zeros(weights.n_columns)

    def add(self, phi: Rows, blocks: Array) -> None:
        ones = np.ones(len(phi))
        self.count += len(phi)
        self.total += phi.total()
        self.weights.add_signed_rows(self.signed_total, phi, ones, blocks)
        self.signed_count += self.weights.signed_total(ones, blocks)

    def settle(self, theta: Array) -> None:
        """Residuals were taken at this θ, and only the start values under it make up for what it overfits.

        This must come before ``reorder`` or ``absorb``.
        """
        self.settled += theta @ self.signed_total
        self.signed_total[:] = 0

    def reorder(self, order: Array) -> None:
        self.settled, self.signed_count = self.settled[order], self.signed_count[order]

    def absorb(self, other: "Starts", basis: Array | None) -> None:
        self.count += other.count
        self.total += other.total if basis is None else basis @ other.total
        self.settled += other.settled
        self.signed_count += other.signed_count

    @property
    def mean(self) -> Array:
        return self.total / max(self.count, 1)

    def value(self, ensemble: Ensemble) -> tuple[float, Array]:
        """The mean value of the starts, and its replicates' deviations."""
        value, deviations = ensemble.project(self.mean)
        resampled = ensemble.theta.numpy() @ self.signed_total + self.settled - value * self.signed_count
        return value, deviations + resampled / max(self.count, 1)
