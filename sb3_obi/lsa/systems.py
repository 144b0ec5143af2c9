"""Dense and sparse linear systems. Each is factorised once, for the estimate and for every replicate."""

from functools import cached_property
from typing import cast

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import linalg

from sb3_obi.common.arrays import Array

_RANK_TOLERANCE = 1e-12
"""A singular value below this share of the largest is taken for rounding error."""
_RESIDUAL_TOLERANCE = 1e-10
"""The relative residual at which an iterative solution is accepted. The methods aim ten times lower."""
_NEGLIGIBLE_SHARE = 1e-3
"""The share of a vector's length that may lie outside the span of the data, to allow for single-precision features."""
_LARGEST_DIRECT_SOLVE = 1000
"""Larger sparse systems are solved iteratively, since their LU factors can become dense."""
_MAX_ITERATIONS = 500
"""An iterative method that has not converged by then gives way to the next method."""


class DenseSystem:
    """Solves with a pseudo-inverse, so that constant, repeated and unused features do no harm.

    ``inverse`` is a tensor on ``device``. It is NaN if the matrix has overflowed.
    """

    def __init__(self, matrix: Array, device: str = "cpu") -> None:
        diagonal = np.abs(np.diag(matrix))
        sizes = np.sqrt(np.where(diagonal > 0, diagonal, np.abs(matrix).max(axis=1)))
        self._sizes = np.where(sizes > 0, sizes, 1.0)
        # Without this scaling, a feature in small units would be dropped as rounding noise.
        scaling = np.outer(self._sizes, self._sizes)
        inverse = np.zeros(matrix.shape)
        used = np.ix_(sizes > 0, sizes > 0)
        scaled = matrix / scaling
        inverse[used] = _pseudo_inverse(scaled[used], device) if np.isfinite(scaled).all() else np.nan
        self.inverse = torch.tensor(inverse / scaling, device=device)
        self._matrix = matrix

    def solve(self, right: Array) -> Array:
        """Return the θ with ``A θ = right``."""
        return (self.inverse @ self.inverse.new_tensor(right)).numpy(force=True)

    def determines(self, c: Array) -> bool:
        """Return whether every solution has the same ``cᵀθ``."""
        spanned = c @ self.inverse.numpy(force=True) @ self._matrix
        return bool(np.linalg.norm((c - spanned) / self._sizes) <= _NEGLIGIBLE_SHARE * np.linalg.norm(c / self._sizes))


def _pseudo_inverse(array: Array, device: str) -> Array:
    """Return the pseudo-inverse. A well-conditioned matrix is simply inverted, which is ten times as fast."""
    matrix = torch.tensor(array, device=device)
    inverse, singular = torch.linalg.inv_ex(matrix)
    is_sound = not singular and matrix.norm() * inverse.norm() < 1 / _RANK_TOLERANCE
    return cast(torch.Tensor, inverse if is_sound else torch.linalg.pinv(matrix, rtol=_RANK_TOLERANCE)).numpy(
        force=True
    )


class SparseSystem:
    """Solves with a nonsingular sparse matrix. It runs in SciPy, as torch has no sparse solver for the CPU."""

    def __init__(self, matrix: sparse.sparray) -> None:
        self._matrix = sparse.csc_array(matrix)

    @cached_property
    def _factors(self) -> linalg.SuperLU:
        return linalg.splu(self._matrix)

    def solve(self, right: Array, transposed: bool = False) -> Array:
        """Return the θ with ``A θ = right``, or with ``Aᵀ θ = right`` if ``transposed``."""
        if len(right) > _LARGEST_DIRECT_SOLVE and right.ndim == 1:
            matrix = self._matrix.T if transposed else self._matrix
            # BiCGSTAB is several times as fast as LGMRES, but it can break down, and even report success wrongly.
            for method in (linalg.bicgstab, linalg.lgmres):
                solution = method(matrix, right, rtol=_RESIDUAL_TOLERANCE / 10, maxiter=_MAX_ITERATIONS)[0]
                if np.linalg.norm(matrix @ solution - right) <= _RESIDUAL_TOLERANCE * np.linalg.norm(right):
                    return np.asarray(solution)
        return np.asarray(self._factors.solve(right, "T" if transposed else "N"))
