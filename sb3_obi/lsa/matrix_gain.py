"""``θ̂ = Â⁻¹b̂`` and ``θʲ = θ̂ + Â⁻¹ Σ (Wʲ − 1)(b_t − A_t θ̂)``: the limit of every averaged scalar step."""

import numpy as np
import torch

from sb3_obi.arrays import Array
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Observations, Rows
from sb3_obi.lsa.systems import DenseSystem
from sb3_obi.lsa.weights import Weights

MAX_DIM = 4096


class MatrixGain:
    """Running sums. Residuals are taken once, so feed it chunks of thousands of steps, at fixed places."""

    def __init__(self, dim: int, weights: Weights) -> None:
        self.weights = weights
        self.matrix, self.vector, self.theta = np.zeros((dim, dim)), np.zeros(dim), np.zeros(dim)
        self.noise = torch.zeros(dim, weights.n_bootstrap, dtype=torch.float64)
        self.n_steps = self.solved_at = 0

    def update(self, observations: Observations, blocks: Array) -> None:
        self.matrix = np.asarray(self.matrix + observations.matrix())
        self.vector += observations.vector()
        self.n_steps += len(observations)
        # Residuals at a stale θ inflate the interval, but a tenth more data barely moves θ.
        if self.n_steps > 1.1 * self.solved_at:
            self.theta, self.solved_at = self.system().solve(self.vector), self.n_steps
        noise = self.noise.numpy()
        for u, errors in zip(observations.u, observations.errors(self.theta), strict=True):
            noise += self.weights.signed_sum(u, errors, blocks)
        if observations.diagonal is not None:
            ones = np.ones(len(blocks))
            signs = self.weights.signed_sum(Rows.dense(ones[:, None]), ones, blocks)
            noise -= np.outer(observations.diagonal * self.theta, signs)

    def system(self) -> DenseSystem:
        return DenseSystem(self.matrix)

    def ensemble(self) -> Ensemble:
        system = self.system()
        return Ensemble.of(system.solve(self.vector), system.solve(self.noise.numpy()))
