"""Measures of how far the behaviour is from the target, and a test of whether two sets of episodes start alike."""

import numpy as np

from sb3_obi.common.arrays import Array, compiled, read_only
from sb3_obi.inference.testing import SIGNIFICANT

SAME_POLICY = 1e-6
"""A mismatch, or a gap between a ratio and 1, that is smaller than this is put down to rounding."""
FAR = 2.0
"""Beyond this mismatch the behaviour is far from the target: under ``e^−2`` of the episodes, or 14%, are effective."""


def divergences(ratios: Array) -> Array:
    """Returns ``4 (√ρ − 1)²`` for each step. Its mean is close to the policies' χ² divergence, but far less noisy.

    The mean times the discounted length of an episode is the *mismatch* D. A product of ratios has a variance of about
    ``e^D − 1``.
    """
    return _divergences(read_only(ratios))


@compiled
def _divergences(ratios: Array) -> Array:
    """Returns the divergences in one pass. Every step of a stream comes through here, and NumPy would make four."""
    return np.asarray(4 * (np.sqrt(ratios) - 1) ** 2)


def moments(values: Array) -> Array:
    """Returns the count, sum and sum of squares along the first axis, stacked."""
    values = values.astype(np.float64, copy=False)
    count = np.full(values.shape[1:], len(values))
    return np.array([count, values.sum(axis=0), np.einsum("i...,i...->...", values, values)])


def starts_differ(first: Array, second: Array) -> bool:
    """Returns whether two sets of first observations, given by their ``moments``, clearly differ in some mean."""
    if not (first[0].all() and second[0].all()):
        return False
    count, total, squares = first + second
    spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 1e-10 * squares / count))
    std_error = spread * np.sqrt(1 / first[0] + 1 / second[0])
    gap = np.abs(first[1] / first[0] - second[1] / second[0])
    # The mean of a one-hot code that is seldom on is far from normal, so the gap must also be large.
    return bool((gap > SIGNIFICANT * std_error + spread / 2).any())
