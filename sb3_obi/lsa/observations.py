"""Observations ``(A_t, b_t)`` of a linear system. Each ``A_t`` is kept as a few outer products, and never formed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sb3_obi.common.arrays import Array, product


@dataclass(frozen=True)
class Rows:
    """One vector of length ``dim`` for each step.

    Dense rows have ``values`` of shape (n, dim) and no ``indices``. Sparse rows have both, of shape
    (n, m); entries with the same index add up.
    """

    values: Array
    indices: Array | None
    dim: int

    @classmethod
    def dense(cls, values: Array) -> "Rows":
        return cls(np.ascontiguousarray(values, dtype=np.float64), None, values.shape[1])

    @classmethod
    def one_hot(cls, indices: Array, dim: int) -> "Rows":
        return cls(np.ones((len(indices), 1)), np.ascontiguousarray(indices, dtype=np.int64)[:, None], dim)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, steps: Array | slice) -> "Rows":
        return Rows(self.values[steps], None if self.indices is None else self.indices[steps], self.dim)

    def __mul__(self, scale: Array | float) -> "Rows":
        """Scale each row by its own number."""
        return Rows(self.values * np.reshape(scale, (-1, 1)), self.indices, self.dim)

    def __add__(self, other: "Rows") -> "Rows":
        if self.indices is None or other.indices is None:
            return Rows(self.values + other.values, None, self.dim)
        return Rows(np.hstack([self.values, other.values]), np.hstack([self.indices, other.indices]), self.dim)

    def __matmul__(self, theta: Array) -> Array:
        if self.indices is None:
            return np.asarray(self.values @ theta.astype(self.values.dtype, copy=False))
        return np.asarray((self.values * theta[self.indices]).sum(axis=1))

    def total(self) -> Array:
        """Return the sum of the rows."""
        if self.indices is None:
            return np.asarray(self.values.sum(axis=0))
        return np.bincount(self.indices.ravel(), self.values.ravel(), self.dim)

    def stacked(self, half: int) -> "Rows":
        """Place the rows in the first (0) or second (1) half of a vector twice as long."""
        if self.indices is None:
            padding = ((0, 0), (half * self.dim, (1 - half) * self.dim))
            return Rows(np.pad(self.values, padding), None, 2 * self.dim)
        return Rows(self.values, self.indices + half * self.dim, 2 * self.dim)

    def matrix(self) -> Any:
        """Return the rows as an (n, dim) NumPy array, or as a SciPy one if they are sparse."""
        if self.indices is None:
            return self.values
        starts = np.arange(len(self) + 1) * self.values.shape[1]
        layout = (self.values.ravel(), self.indices.ravel(), starts)
        return sparse.csr_array(layout, shape=(len(self), self.dim))


@dataclass(frozen=True)
class Observations:
    """Noisy observations of a system ``A θ = b``, one for each step t.

    They are ``A_t = Σ_k u_k v_kᵀ + diag(diagonal)`` and ``b_t = r_t u_1``.
    """

    u: tuple[Rows, ...]
    v: tuple[Rows, ...]
    r: Array
    diagonal: Array | None = None

    def __len__(self) -> int:
        return len(self.r)

    def __getitem__(self, steps: Array | slice) -> "Observations":
        u, v = (tuple(rows[steps] for rows in side) for side in (self.u, self.v))
        return Observations(u, v, self.r[steps], self.diagonal)

    def matrix(self, device: str = "cpu") -> Any:
        """Return the summed matrix of the system, without the diagonal term. It is sparse if the rows are."""
        return sum(product(u.matrix().T, v.matrix(), device) for u, v in zip(self.u, self.v, strict=True))

    def vector(self) -> Array:
        """Return the right side of the system ``A θ = b``, summed over the batch."""
        u = self.u[0]
        return np.asarray(self.r.astype(u.values.dtype) @ u.values) if u.indices is None else (u * self.r).total()

    def errors(self, theta: Array) -> list[Array]:
        """Return the numbers ``e_k`` in ``b_t − A_t θ = Σ_k e_k u_k − diagonal · θ``."""
        return [self.r * (k == 0) - v @ theta for k, v in enumerate(self.v)]
