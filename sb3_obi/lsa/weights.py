"""The weights under which noise is summed: one column of sums for each replicate, cluster or segment.

Bootstrap weights are ``W = 1 + sign``: 0 or 2 with equal odds, so mean 1 and variance 1. The signs of a block of
steps are a hash of the seed and the block's number. They need no storage, and do not depend on how the stream was cut
into batches.

Intervals without an ensemble use the same sums, with each block added to just one column: that of its cluster, or of
the segment of the stream in which it began. These are scaled so that, in every scheme, the standard deviation of the
columns is a standard error.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse

from sb3_obi.common.arrays import Array, compiled, product, read_only
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.path import N_COLUMNS, segment_of

NO_SEED = -1
"""For compiled loops: there is no ensemble, and a block is the number of its one column."""


@compiled
def _mix(state: np.uint64) -> np.uint64:
    """One output of SplitMix64 (Steele, Lea and Flood, 2014)."""
    state += np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compiled
def fill_signs(seed: int, block: int, signs: Array) -> None:
    bits = _mix(np.uint64(seed)) ^ np.uint64(block)
    for first in range(0, len(signs), 64):
        bits = _mix(bits)
        word = signs[first : first + 64]
        for j in range(len(word)):
            word[j] = 2 * np.int64((bits >> np.uint64(j)) & np.uint64(1)) - 1


@compiled
def _fill_table(seed: int, blocks: Array, table: Array) -> None:
    for i in range(len(blocks)):
        fill_signs(seed, blocks[i], table[i])


@compiled
def _scatter(total: Array, indices: Array, values: Array, seed: int, blocks: Array) -> None:
    signs = np.empty(total.shape[1])
    for t in range(len(blocks)):
        if t == 0 or blocks[t] != blocks[t - 1]:
            fill_signs(seed, blocks[t], signs)
        for m in range(indices.shape[1]):
            row, value = total[indices[t, m]], values[t, m]
            for j in range(len(signs)):
                row[j] += value * signs[j]


@dataclass(frozen=True)
class Weights:
    """The bootstrap's: a column for each replicate."""

    seed: int
    n_columns: int

    scheme: ClassVar[str] = "signs"
    has_ensemble: ClassVar[bool] = True
    is_path: ClassVar[bool] = False
    scale: ClassVar[float] = 1.0

    @classmethod
    def from_seed(cls, seed: int | None, n_bootstrap: int) -> "Weights":
        return cls(int(np.random.default_rng(seed).integers(2**62)), n_bootstrap if cls.has_ensemble else N_COLUMNS)

    def for_loop(self, blocks: Array) -> tuple[int, Array]:
        """The seed and the blocks, as a compiled loop takes them."""
        return self.seed, blocks

    def signs(self, blocks: Array) -> Array:
        """``W − 1`` for each block and replicate: (len(blocks), n_columns)."""
        table = np.empty((len(blocks), self.n_columns))
        _fill_table(self.seed, np.ascontiguousarray(blocks, dtype=np.int64), table)
        return table

    def signed_sum(self, rows: Rows, scale: Array, blocks: Array, device: str = "cpu") -> Array:
        """``Σ_t (W_t − 1) scale_t row_t`` for each column: (dim, n_columns)."""
        if rows.indices is not None:
            total = np.zeros((rows.dim, self.n_columns))
            _scatter(total, rows.indices, (rows * scale).values, self.seed, read_only(blocks))
            return total
        distinct, position = np.unique(blocks, return_inverse=True)
        return np.asarray(product(_sums_by(position, len(distinct), rows, scale), self.signs(distinct), device))

    def signed_total(self, scale: Array, blocks: Array) -> Array:
        """``Σ_t (W_t − 1) scale_t`` for each column."""
        distinct, position = np.unique(blocks, return_inverse=True)
        return self.signed_sum(Rows.one_hot(0 * distinct, 1), np.bincount(position, scale), distinct).ravel()


class Clusters(Weights):
    """Blocks are dealt to the columns in turn."""

    scheme = "clusters"
    has_ensemble = False
    scale = math.sqrt(N_COLUMNS)

    def columns(self, blocks: Array) -> Array:
        return blocks % self.n_columns

    def for_loop(self, blocks: Array) -> tuple[int, Array]:
        return NO_SEED, self.columns(blocks)

    def signed_sum(self, rows: Rows, scale: Array, blocks: Array, device: str = "cpu") -> Array:
        return _sums_by(self.columns(blocks), self.n_columns, rows, scale * self.scale)

    def signed_total(self, scale: Array, blocks: Array) -> Array:
        return np.bincount(self.columns(blocks), scale, self.n_columns) * self.scale


class Segments(Clusters):
    """A block's number must be the position of its first step in the stream."""

    scheme, is_path = "segments", True

    def columns(self, blocks: Array) -> Array:
        # Worked out once for each run of a block.
        edges = np.flatnonzero(np.diff(blocks, prepend=blocks[:1] - 1))
        return np.repeat(segment_of(blocks[edges]), np.diff(edges, append=len(blocks)))


def _sums_by(groups: Array, n_groups: int, rows: Rows, scale: Array) -> Array:
    """``Σ scale_t row_t`` over each group: (dim, n_groups)."""
    if rows.indices is not None:
        places = (rows.indices * n_groups + groups[:, None]).ravel()
        return np.bincount(places, (rows * scale).values.ravel(), n_groups * rows.dim).reshape(rows.dim, n_groups)
    layout = (scale.astype(rows.values.dtype, copy=False), groups, np.arange(len(groups) + 1))
    return np.asarray(sparse.csc_array(layout, shape=(n_groups, len(groups))) @ rows.values, np.float64).T
