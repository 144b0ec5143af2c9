"""``θ̂ = Â⁻¹b̂`` and ``θʲ = θ̂ + Â⁻¹ Σ (Wʲ − 1)(b_t − A_t θ̂)``: the limit of every averaged scalar step."""

from collections.abc import Callable

import numpy as np
import torch

from sb3_obi.common.arrays import Array
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Observations
from sb3_obi.lsa.systems import DenseSystem
from sb3_obi.lsa.weights import Weights

_PART = 4096


class MatrixGain:
    """Running sums. Residuals are taken once, so feed it chunks of thousands of steps, at fixed places.

    The sums stay on the CPU, where they can be saved and merged. A ``device`` does the products and the solves.
    """

    def __init__(self, dim: int, weights: Weights) -> None:
        self.weights = weights
        self.matrix, self.vector, self.theta = np.zeros((dim, dim)), np.zeros(dim), np.zeros(dim)
        self.noise = torch.zeros(dim, weights.n_columns, dtype=torch.float64, device="cpu")
        self.n_steps = self.solved_at = 0
        # For a path: the θ at which each segment's residuals were taken, to move them all to the last.
        self.anchors = np.zeros((dim, weights.n_columns if weights.is_path else 1))
        self.lengths = np.zeros(self.anchors.shape[1])

    def update(self, observations: Observations, blocks: Array, device: str = "cpu") -> None:
        self.update_in_parts(observations.__getitem__, blocks, device)

    def update_in_parts(self, observations: Callable[[slice], Observations], blocks: Array, device: str) -> None:
        """A long batch is made part by part, and twice: that is quicker than the fresh memory to hold it."""
        parts = [slice(first, min(first + _PART, len(blocks))) for first in range(0, len(blocks), _PART)]
        for rows in parts:
            latest = observations(rows)
            self.matrix = np.asarray(self.matrix + latest.matrix(device))
            self.vector += latest.vector()
        self.n_steps += len(blocks)
        # Residuals at a stale θ inflate the interval, but a tenth more data barely moves θ.
        if self.n_steps > 1.1 * self.solved_at:
            self.theta = self.system(device).solve(self.vector)
            self.solved_at = self.n_steps
        for rows in parts:
            self._add_noise(latest if len(parts) == 1 else observations(rows), blocks[rows], device)

    def _add_noise(self, observations: Observations, blocks: Array, device: str) -> None:
        noise = self.noise.numpy()
        for u, errors in zip(observations.u, observations.errors(self.theta), strict=True):
            self.weights.add_signed_rows(noise, u, errors, blocks, device)
        if observations.diagonal is None and not self.weights.is_path:
            return
        signs = self.weights.signed_total(np.ones(len(blocks)), blocks)
        if observations.diagonal is not None:
            noise -= np.outer(observations.diagonal * self.theta, signs)
        if self.weights.is_path:
            self.anchors, self.lengths = self.anchors + np.outer(self.theta, signs), self.lengths + signs

    def absorb(self, other: "MatrixGain", basis: Array | None) -> None:
        """Add another stream's sums. ``basis`` turns its features into these, if they are not the same."""
        matrix = other.matrix
        vector = other.vector
        noise = other.noise.numpy()
        if basis is not None:
            matrix, vector, noise = basis @ matrix @ basis.T, basis @ vector, basis @ noise
        self.matrix, self.vector = self.matrix + matrix, self.vector + vector
        self.noise += torch.from_numpy(noise)
        self.n_steps += other.n_steps

    def system(self, device: str = "cpu") -> DenseSystem:
        return DenseSystem(self.matrix, device)

    def ensemble(self, system: DenseSystem) -> Ensemble:
        """The ``system`` is passed in, as callers have other uses for its factorisation."""
        theta = system.solve(self.vector)
        moved = (self.anchors - theta[:, None] * self.lengths) / max(self.n_steps, 1)
        return Ensemble.of(theta, system.solve(self.noise.numpy()) + moved)
