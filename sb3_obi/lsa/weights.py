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

from sb3_obi.common.arrays import Array, Arrays, compiled, product, read_only
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.path import N_COLUMNS, segment_of

NO_SEED = -1
"""For compiled loops: there is no ensemble, and a block is the number of its one column."""
_TOGETHER = 4
"""Terms that are added to a row in one pass over it. ``_scatter`` spells them out."""
_HELD_BLOCKS = 256


@compiled
def mix(state: np.uint64) -> np.uint64:
    """One output of SplitMix64 (Steele, Lea and Flood, 2014)."""
    state += np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compiled
def _first_word(seed: int, block: int) -> np.uint64:
    """Its bits are the block's first 64 signs. Each later word is a ``mix`` of the one before."""
    return mix(mix(np.uint64(seed)) ^ np.uint64(block))


@compiled
def _signed(value: float, word: np.uint64, bit: int) -> float:
    return value if word & (np.uint64(1) << np.uint64(bit)) else -value


@compiled
def fill_signs(seed: int, block: int, signs: Array) -> None:
    word = _first_word(seed, block)
    for first in range(0, len(signs), 64):
        for bit in range(np.uint64(min(64, len(signs) - first))):
            signs[np.uint64(first) + bit] = _signed(1, word, bit)
        word = mix(word)


@compiled
def _fill_table(seed: int, blocks: Array, table: Array) -> None:
    for i in range(len(blocks)):
        fill_signs(seed, blocks[i], table[i])


@compiled
def add_in_turn(total: Array, terms: Arrays, seed: int) -> None:
    """As ``Weights.add_signed``, but in time order, so that not even rounding depends on where a batch ends."""
    rows, values, blocks = terms
    # Interleaved envs keep coming back to the same few blocks. At first, no place holds a block that belongs there.
    held, signs = np.arange(_HELD_BLOCKS) + 1, np.empty((_HELD_BLOCKS, total.shape[1]), np.int8)
    for i in range(len(rows)):
        row, value, place = np.uint64(rows[i]), values[i], np.uint64(blocks[i]) % np.uint64(_HELD_BLOCKS)
        if seed == NO_SEED:
            total[row, blocks[i]] += value
        elif value != 0:
            if held[place] != blocks[i]:
                held[place] = blocks[i]
                fill_signs(seed, blocks[i], signs[place])
            for j in range(total.shape[1]):
                total[row, j] += value * signs[place, j]


@compiled
def _by_row(n_rows: int, rows: Array, values: Array, seed: int, blocks: Array) -> Arrays:
    """A counting sort into groups of ``_TOGETHER``, padded with zeros: each group's row, values and first words."""
    free = np.zeros(n_rows + 1, np.int64)
    for row in rows:
        free[np.uint64(row + 1)] += 1
    free = np.cumsum((free + _TOGETHER - 1) // _TOGETHER * _TOGETHER)
    group_rows = np.empty(free[-1] // _TOGETHER, np.uint64)
    sorted_values, words = np.zeros(free[-1]), np.zeros(free[-1], np.uint64)
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        place = np.uint64(free[row])
        free[row] += 1
        group_rows[place // np.uint64(_TOGETHER)] = row
        sorted_values[place], words[place] = values[i], _first_word(seed, blocks[i])
    return group_rows, sorted_values.reshape(-1, _TOGETHER), words.reshape(-1, _TOGETHER)


@compiled
def _scatter(total: Array, rows: Array, values: Array, words: Array) -> None:
    """Loading and storing a row cost more than the sums, hence the groups."""
    for i, row in enumerate(rows):
        a, b, c, d = values[i, 0], values[i, 1], values[i, 2], values[i, 3]
        p, q, r, s = words[i, 0], words[i, 1], words[i, 2], words[i, 3]
        for first in range(0, total.shape[1], 64):
            for bit in range(np.uint64(min(64, total.shape[1] - first))):
                term = (_signed(a, p, bit) + _signed(b, q, bit)) + (_signed(c, r, bit) + _signed(d, s, bit))
                total[row, np.uint64(first) + bit] += term
            p, q, r, s = mix(p), mix(q), mix(r), mix(s)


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

    def add_signed(self, total: Array, rows: Array, values: Array, blocks: Array) -> None:
        """``total[rows_t] += (W_t − 1) values_t``, but for the factor ``scale``."""
        _scatter(total, *_by_row(len(total), read_only(rows), read_only(values), self.seed, read_only(blocks)))

    def add_signed_rows(self, total: Array, rows: Rows, scale: Array, blocks: Array, device: str = "cpu") -> None:
        """Add ``Σ_t (W_t − 1) scale_t row_t`` to ``total``, which is (dim, n_columns)."""
        if rows.indices is None:
            total += self._dense_sum(rows, scale, blocks, device)
        else:
            values = (rows * (scale * self.scale)).values
            self.add_signed(total, rows.indices.ravel(), values.ravel(), blocks.repeat(values.shape[1]))

    def _dense_sum(self, rows: Rows, scale: Array, blocks: Array, device: str) -> Array:
        distinct, position = np.unique(blocks, return_inverse=True)
        return np.asarray(product(_sums_by(position, len(distinct), rows, scale), self.signs(distinct), device))

    def signed_total(self, scale: Array, blocks: Array) -> Array:
        """``Σ_t (W_t − 1) scale_t`` for each column."""
        firsts, total = _run_starts(blocks), np.zeros((1, self.n_columns))
        self.add_signed(total, 0 * firsts, np.add.reduceat(scale, firsts, dtype=np.float64), blocks[firsts])
        return total.ravel()


class Clusters(Weights):
    """Blocks are dealt to the columns in turn."""

    scheme = "clusters"
    has_ensemble = False
    scale = math.sqrt(N_COLUMNS)

    def columns(self, blocks: Array) -> Array:
        return blocks % self.n_columns

    def for_loop(self, blocks: Array) -> tuple[int, Array]:
        return NO_SEED, self.columns(blocks)

    def add_signed(self, total: Array, rows: Array, values: Array, blocks: Array) -> None:
        add_in_turn(total, tuple(map(read_only, (rows, values, self.columns(blocks)))), NO_SEED)

    def _dense_sum(self, rows: Rows, scale: Array, blocks: Array, device: str) -> Array:
        return _sums_by(self.columns(blocks), self.n_columns, rows, scale * self.scale)

    def signed_total(self, scale: Array, blocks: Array) -> Array:
        return np.bincount(self.columns(blocks), scale, self.n_columns) * self.scale


class Segments(Clusters):
    """A block's number must be the position of its first step in the stream."""

    scheme, is_path = "segments", True

    def columns(self, blocks: Array) -> Array:
        # Worked out once for each run of a block.
        edges = _run_starts(blocks)
        return np.repeat(segment_of(blocks[edges]), np.diff(edges, append=len(blocks)))


def _run_starts(blocks: Array) -> Array:
    return np.flatnonzero(np.diff(blocks, prepend=blocks[:1] - 1))


def _sums_by(groups: Array, n_groups: int, rows: Rows, scale: Array) -> Array:
    """``Σ scale_t row_t`` over each group of dense rows: (dim, n_groups)."""
    layout = (scale.astype(rows.values.dtype, copy=False), groups, np.arange(len(groups) + 1))
    return np.asarray(sparse.csc_array(layout, shape=(n_groups, len(groups))) @ rows.values, np.float64).T
