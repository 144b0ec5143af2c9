"""An estimate of θ with its bootstrap replicates, and the arithmetic that gives the replicates from their sums."""

from dataclasses import dataclass

import torch

from sb3_obi.common.arrays import Array

_ROWS_AT_ONCE = 512
"""A table is converted to double precision in parts of this many rows, so that the copy stays in the CPU's cache."""


@dataclass(frozen=True)
class Ensemble:
    """An estimate and its B replicates, as tensors on one device.

    :param theta: The estimate, (d,)
    :param deviations: ``θʲ − θ`` for each replicate j, (d, B)
    """

    theta: torch.Tensor
    deviations: torch.Tensor

    @classmethod
    def of(cls, theta: Array, deviations: Array) -> "Ensemble":
        """Return an ensemble on the CPU that shares the memory of these arrays."""
        return cls(torch.from_numpy(theta), torch.from_numpy(deviations))

    @property
    def replicates(self) -> torch.Tensor:
        """The replicates of θ, (B, d)."""
        return self.theta + self.deviations.T

    def head(self, dim: int) -> "Ensemble":
        """Return the ensemble of the first ``dim`` parameters."""
        return Ensemble(self.theta[:dim], self.deviations[:dim])

    def project(self, c: Array) -> tuple[float, Array]:
        """Return the sum of θ's entries weighted by ``c``, and each replicate's deviation from it."""
        vector = self.theta.new_tensor(c)
        return float(vector @ self.theta), (vector @ self.deviations).numpy(force=True)


def weighted_sum(
    factors: Array, table: torch.Tensor, device: str, groups: Array | None = None, n_groups: int = 1
) -> torch.Tensor:
    """Return ``Σ_i factors[i] · table[i]`` over each group, (n_groups, B), worked out on ``device``.

    :param table: Has a row for each factor, and a column for each of the B replicates. Any further rows are ignored
    :param groups: The group of each row, if there is more than one
    """
    sums = torch.zeros(n_groups, table.shape[1], dtype=torch.float64, device=device)
    for first in range(0, len(factors), _ROWS_AT_ONCE):
        part = slice(first, min(first + _ROWS_AT_ONCE, len(factors)))
        scale = sums.new_tensor(factors[part])
        # The copy is aligned in memory, so rounding does not depend on where the table happens to lie.
        rows = table[part].to(sums, copy=True)
        if groups is None or n_groups == 1:
            sums += scale @ rows
        else:
            sums.index_add_(0, torch.tensor(groups[part], device=device), rows.mul_(scale[:, None]))
    return sums
