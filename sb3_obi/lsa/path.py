"""The path of an estimate, kept as sums over segments of the stream.

The segments end at fixed counts, however the stream arrives. They grow geometrically, so a fixed number of them serves
a run of any length. About 100 are in use at 50,000 steps.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from sb3_obi.common.arrays import Array

N_COLUMNS = 384
"""The number of segments, or of clusters. It is enough for the segments to span three billion steps."""
_ENDS = np.append(np.round(1024 * (1.04 ** np.arange(1, N_COLUMNS) - 1)), 2**62).astype(np.int64)
"""Where the segments end. The first has 41 steps and each is 4% longer than the last. Saved files depend on this."""


def segment_of(steps: Array | int) -> Array:
    """Return the segment that holds each step. Steps are counted from 0."""
    return np.asarray(np.searchsorted(_ENDS, steps, side="right"))


def segment_lengths(n_steps: int, first: int = 0) -> Array:
    """Return how many of the steps from ``first`` on fall in each segment."""
    return np.diff(np.clip(_ENDS, first, max(n_steps, first)), prepend=first)


def within_segments(n_before: int, n_steps: int) -> Iterator[slice]:
    """Cut a batch of ``n_steps``, which follows ``n_before`` others, wherever a segment ends."""
    inside = _ENDS[(n_before < _ENDS) & (n_before + n_steps > _ENDS)] - n_before
    return (slice(*pair) for pair in pairwise([0, *inside.tolist(), n_steps]))


class IteratePath:
    """Keeps the running total of the iterates as it stood at the end of each segment."""

    def __init__(self, dim: int, burn_in: int) -> None:
        self.totals, self.burn_in = np.zeros((dim, N_COLUMNS)), burn_in

    def note(self, n_steps: int, total: Array) -> None:
        """Record the total of the iterates after ``n_steps``."""
        self.totals[:, segment_of(n_steps - 1)] = total

    def deviations(self, n_steps: int) -> Array:
        """Return each segment's part in the error of the average, (dim, N_COLUMNS), scaled as ``Weights`` describes."""
        lengths = segment_lengths(n_steps, self.burn_in)
        last = segment_of(n_steps - 1)
        n_averaged = max(lengths.sum(), 1)
        sums = np.diff(self.totals, axis=1, prepend=0) * (lengths > 0)
        return np.asarray(
            (sums - np.outer(self.totals[:, last] / n_averaged, lengths)) * np.sqrt(N_COLUMNS) / n_averaged
        )
