"""The weights with which residuals are summed, into one column for each replicate, cluster or segment.

Bootstrap weights are ``W = 1 + sign``: 0 or 2 with equal odds, so they have mean 1 and variance 1. All steps of a
*block* share their weights. A block's signs are a hash of the seed and the block's number, so they need no storage and
do not depend on how the stream was cut into batches.

Intervals without an ensemble use the same sums, but add each block to just one column: that of its cluster, or of the
segment of the stream in which it began. ``scale`` then makes the standard deviation of the columns a standard error, as
it is for the bootstrap.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy import sparse

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.path import N_COLUMNS, segment_of

NO_SEED = -1
"""Tells a compiled loop that there is no ensemble, and that each block is the number of its one column."""
_TOGETHER = 4
"""How many terms ``_scatter`` adds to a row in one pass over it."""
_CACHED_BLOCKS = 256
"""How many blocks' signs ``add_in_turn`` keeps at hand. Interleaved envs keep returning to the same few blocks."""


@compiled
def mix(state: np.uint64) -> np.uint64:
    """Return one output of the generator SplitMix64 (Steele, Lea and Flood, 2014)."""
    state += np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compiled
def _first_word(seed: int, block: int) -> np.uint64:
    """Return the word whose bits are a block's first 64 signs. Each later word is the ``mix`` of the one before."""
    return mix(mix(np.uint64(seed)) ^ np.uint64(block))


@compiled
def _signed(value: float, word: np.uint64, bit: int) -> float:
    return value if word & (np.uint64(1) << np.uint64(bit)) else -value


@compiled
def fill_signs(seed: int, block: int, signs: Array) -> None:
    """Write a block's ``W − 1`` for each replicate into ``signs``."""
    word = _first_word(seed, block)
    for first in range(0, len(signs), 64):
        for bit in range(np.uint64(min(64, len(signs) - first))):
            signs[np.uint64(first) + bit] = _signed(1, word, bit)
        word = mix(word)


@compiled
def _fill_table(seed: int, blocks: Array, table: Array) -> None:
    for i in range(len(blocks)):
        if seed == NO_SEED:
            table[i, blocks[i]] = 1
        else:
            fill_signs(seed, blocks[i], table[i])


@compiled
def add_in_turn(total: Array, terms: Arrays, seed: int) -> None:
    """Add ``(W − 1) · value`` to each term's row in time order, so that no rounding depends on where a batch ends.

    :param terms: The rows, values and blocks
    """
    rows, values, blocks = terms
    # Block b is cached at place b mod _CACHED_BLOCKS, so every place starts with a block that cannot match.
    held = np.arange(_CACHED_BLOCKS) + 1
    signs = np.empty((_CACHED_BLOCKS, total.shape[1]), np.int8)
    for i in range(len(rows)):
        row, value, place = np.uint64(rows[i]), values[i], np.uint64(blocks[i]) % np.uint64(_CACHED_BLOCKS)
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
    """Sort the terms by row into groups of ``_TOGETHER``, and return each group's row, values and first words."""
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
    """Add each group of terms to its row in one pass, since loading and storing the row cost more than the sums.

    With ``add_in_turn`` in its place, evaluating a log of 300,000 one-step episodes takes 16% longer.
    """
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
    """The bootstrap's weights, with a column for each replicate."""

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
        """Return the seed and the blocks in the form that the compiled loops take."""
        return self.seed, blocks

    def signs(self, blocks: Array) -> Array:
        """Return ``W − 1`` for each block and column, without the factor ``scale``."""
        return self._table(*self.for_loop(blocks))

    def _table(self, seed: int, places: Array) -> Array:
        table = np.zeros((len(places), self.n_columns))
        _fill_table(seed, read_only(places), table)
        return table

    def add_signed(self, total: Array, rows: Array, values: Array, blocks: Array) -> None:
        """Add ``(W_t − 1) values_t`` to ``total[rows_t]`` for each t, without the factor ``scale``."""
        _scatter(total, *_by_row(len(total), read_only(rows), read_only(values), self.seed, read_only(blocks)))

    def signed_sum(self, rows: Rows, scale: Array, blocks: Array, device: str) -> torch.Tensor:
        """Return ``Σ_t (W_t − 1) scale_t row_t`` as (dim, n_columns), worked out on ``device``."""
        seed, places = self.for_loop(blocks)
        distinct, position = np.unique(places, return_inverse=True)
        layout = (scale * self.scale, position, np.arange(len(rows) + 1))
        by_block = sparse.csc_array(layout, shape=(len(distinct), len(rows))) @ rows.matrix()
        signs = torch.from_numpy(self._table(seed, distinct)).to(device)
        return signs.new_tensor(by_block if rows.indices is None else by_block.toarray()).T @ signs

    def add_signed_rows(self, total: Array, rows: Rows, scale: Array, blocks: Array, device: str = "cpu") -> None:
        """Add the ``signed_sum`` to ``total``. Sparse rows touch only their own entries, however large it is."""
        if rows.indices is None:
            total += self.signed_sum(rows, scale, blocks, device).numpy(force=True)
        else:
            values = (rows * (scale * self.scale)).values
            self.add_signed(total, rows.indices.ravel(), values.ravel(), blocks.repeat(values.shape[1]))

    def signed_total(self, scale: Array, blocks: Array) -> Array:
        """Return ``Σ_t (W_t − 1) scale_t`` for each column."""
        firsts = _run_starts(blocks)
        total = np.zeros((1, self.n_columns))
        self.add_signed(total, 0 * firsts, np.add.reduceat(scale, firsts, dtype=np.float64), blocks[firsts])
        return total.ravel() * self.scale


class Clusters(Weights):
    """Weights for the plug-in interval, which deal the blocks to the columns in turn."""

    scheme = "clusters"
    has_ensemble = False
    scale = math.sqrt(N_COLUMNS)

    def columns(self, blocks: Array) -> Array:
        return blocks % self.n_columns

    def for_loop(self, blocks: Array) -> tuple[int, Array]:
        return NO_SEED, self.columns(blocks)

    def add_signed(self, total: Array, rows: Array, values: Array, blocks: Array) -> None:
        add_in_turn(total, tuple(map(read_only, (rows, values, self.columns(blocks)))), NO_SEED)


class Segments(Clusters):
    """Weights for intervals that read the path, which give each block to the segment where it began.

    A block's number must be the position of its first step in the stream.
    """

    scheme = "segments"
    is_path = True

    def columns(self, blocks: Array) -> Array:
        # The search is made once for each run of steps with the same block.
        edges = _run_starts(blocks)
        return np.repeat(segment_of(blocks[edges]), np.diff(edges, append=len(blocks)))


def _run_starts(blocks: Array) -> Array:
    return np.flatnonzero(np.diff(blocks, prepend=blocks[:1] - 1))
