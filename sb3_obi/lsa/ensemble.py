"""An estimate of θ with its bootstrap replicates."""

from dataclasses import dataclass

import torch

from sb3_obi.common.arrays import Array


@dataclass(frozen=True)
class Ensemble:
    """``theta`` is (d,), and ``deviations`` holds ``θʲ − θ`` as (d, B)."""

    theta: torch.Tensor
    deviations: torch.Tensor

    @classmethod
    def of(cls, theta: Array, deviations: Array) -> "Ensemble":
        return cls(torch.from_numpy(theta), torch.from_numpy(deviations))

    @property
    def replicates(self) -> torch.Tensor:
        """(B, d)"""
        return self.theta + self.deviations.T

    def head(self, dim: int) -> "Ensemble":
        """The first ``dim`` parameters."""
        return Ensemble(self.theta[:dim], self.deviations[:dim])

    def project(self, c: Array) -> tuple[float, Array]:
        """``cᵀθ``, and the replicates' deviations from it."""
        vector = torch.tensor(c, dtype=torch.float64, device="cpu")
        return float(vector @ self.theta), (vector @ self.deviations).numpy()
