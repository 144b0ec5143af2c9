"""The matrix gain, which is the limit that averaged scalar steps approach:

θ̂ = Â⁻¹ b̂,    θʲ = θ̂ + Â⁻¹ Σ_t (Wʲ_t − 1) (b_t − A_t θ̂)
"""

import numpy as np
import torch

from sb3_obi.common.arrays import Array
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Observations
from sb3_obi.lsa.systems import DenseSystem
from sb3_obi.lsa.weights import Weights

_GROWTH_BETWEEN_SOLVES = 1.1
"""Residuals at an outdated θ widen the interval, but a tenth more data barely moves θ."""


class MatrixGain:
    """Keeps ``Â`` as ``matrix``, ``b̂`` as ``vector``, and each replicate's weighted residuals as a column of ``noise``.

    A batch's residuals are taken once, at the θ of that moment. Feed it batches of thousands of steps, cut at fixed
    places in the stream, so that the result does not depend on how the data arrived.
    """

    def __init__(self, dim: int, weights: Weights) -> None:
        self.weights = weights
        self.matrix = np.zeros((dim, dim))
        self.vector, self.theta = np.zeros((2, dim))
        self.noise = torch.zeros(dim, weights.n_columns, dtype=torch.float64, device="cpu")
        self.n_steps = self.solved_at = 0
        # For an interval that reads the path: each segment's sum of the θ at which its residuals were taken, and its
        # length. They let ``ensemble`` move every residual to the final θ.
        self.anchors = np.zeros((dim, weights.n_columns if weights.is_path else 1))
        self.lengths = np.zeros(self.anchors.shape[1])

    def update(self, observations: Observations, blocks: Array, device: str = "cpu") -> None:
        """Add a batch of observations, which must have no diagonal term. ``noise`` moves to ``device``."""
        self.matrix = np.asarray(self.matrix + observations.matrix(device))
        self.vector += observations.vector()
        self.n_steps += len(blocks)
        if self.n_steps > _GROWTH_BETWEEN_SOLVES * self.solved_at:
            self.theta = self.system(device).solve(self.vector)
            self.solved_at = self.n_steps
        for u, errors in zip(observations.u, observations.errors(self.theta), strict=True):
            self.noise = self.noise.to(device) + self.weights.signed_sum(u, errors, blocks, device)
        if self.weights.is_path:
            lengths = self.weights.signed_total(np.ones(len(blocks)), blocks)
            self.anchors += np.outer(self.theta, lengths)
            self.lengths += lengths

    def change_basis(self, basis: Array) -> None:
        """Turn the sums into those that the features ``basis @ φ`` would have given."""
        self.matrix = basis @ self.matrix @ basis.T
        self.vector = basis @ self.vector
        self.noise = self.noise.new_tensor(basis) @ self.noise

    def absorb(self, other: "MatrixGain") -> None:
        """Add the sums of another stream with the same features."""
        self.matrix += other.matrix
        self.vector += other.vector
        self.noise += other.noise.to(self.noise)
        self.n_steps += other.n_steps

    def system(self, device: str = "cpu") -> DenseSystem:
        """Return ``Â``, inverted on ``device``."""
        return DenseSystem(self.matrix, device)

    def ensemble(self, system: DenseSystem) -> Ensemble:
        """Return θ̂ and its replicates, on the device of ``system``."""
        inverse = system.inverse
        theta = system.solve(self.vector)
        moved = (self.anchors - theta[:, None] * self.lengths) / max(self.n_steps, 1)
        return Ensemble(inverse.new_tensor(theta), inverse @ self.noise.to(inverse) + inverse.new_tensor(moved))
