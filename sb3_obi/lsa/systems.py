"""One factorisation of ``Â``, used for the estimate and for every replicate."""

from functools import cached_property
from typing import cast

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import linalg

from sb3_obi.common.arrays import Array, product

_LARGEST_DIRECT_SOLVE = 1000


class DenseSystem:
    """A pseudo-inverse, so that constant, repeated and never-active features do no harm."""

    def __init__(self, matrix: Array, device: str = "cpu") -> None:
        size = np.sqrt(np.abs(np.diag(matrix)))
        size = np.where(size > 0, size, np.sqrt(np.abs(matrix).max(axis=1)))
        self._size, self._device = np.where(size > 0, size, 1.0), device
        # Without this scaling, a feature in small units would be cut as rounding noise.
        self._scaled = matrix / np.outer(self._size, self._size)
        self._inverse = np.full(matrix.shape, np.nan)
        used = np.ix_(size > 0, size > 0)
        if np.isfinite(self._scaled).all():
            self._inverse[:] = 0
            self._inverse[used] = _pseudo_inverse(torch.from_numpy(self._scaled[used]).to(device)).cpu().numpy()

    def solve(self, right: Array) -> Array:
        return np.asarray(product(self._inverse / np.outer(self._size, self._size), right, self._device))

    def determines(self, c: Array) -> bool:
        """Whether every solution has the same ``cᵀθ``."""
        scaled = c / self._size
        free = scaled - scaled @ self._inverse @ self._scaled
        return bool(np.linalg.norm(free) <= 1e-3 * np.linalg.norm(scaled))


def _pseudo_inverse(matrix: torch.Tensor) -> torch.Tensor:
    """A well-conditioned matrix is spared the singular value decomposition, which takes ten times as long."""
    inverse, singular = torch.linalg.inv_ex(matrix)
    sound = not singular and matrix.norm() * inverse.norm() < 1e10
    return cast(torch.Tensor, inverse if sound else torch.linalg.pinv(matrix, rtol=1e-12))


class SparseSystem:
    """A nonsingular sparse matrix. Large ones are solved iteratively, as their factors can fill in."""

    def __init__(self, matrix: sparse.sparray) -> None:
        self._matrix = sparse.csc_array(matrix)

    @cached_property
    def _factors(self) -> linalg.SuperLU:
        return linalg.splu(self._matrix)

    def solve(self, right: Array, transposed: bool = False) -> Array:
        if len(right) > _LARGEST_DIRECT_SOLVE and right.ndim == 1:
            matrix = self._matrix.T if transposed else self._matrix
            # The first is several times as fast, but can break down.
            for method, most in ((linalg.bicgstab, 1000), (linalg.lgmres, 200)):
                solution = method(matrix, right, rtol=1e-11, maxiter=most)[0]
                if np.linalg.norm(matrix @ solution - right) <= 1e-10 * np.linalg.norm(right):
                    return np.asarray(solution)
        return np.asarray(self._factors.solve(right, "T" if transposed else "N"))
