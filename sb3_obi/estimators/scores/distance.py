"""How far the behaviour is from the target, and whether two sets of episodes begin alike."""

import numpy as np

from sb3_obi.common.arrays import Array, compiled, read_only
from sb3_obi.inference.testing import SIGNIFICANT

SAME_POLICY = 1e-6
"""A mismatch, or a gap between a ratio and 1, that is only rounding."""
FAR = 2.0
"""The mismatch beyond which the products of ratios lose most of the data."""


def divergences(ratios: Array) -> Array:
    """``4 (√ρ − 1)²``, whose mean is close to the policies' χ² divergence at a step, but far less noisy.

    Summed over the discounted length of an episode it is the *mismatch* D, and a product of ratios has a variance of
    about ``e^D − 1``.
    """
    return _divergences(read_only(ratios))


@compiled
def _divergences(ratios: Array) -> Array:
    return np.asarray(4 * (np.sqrt(ratios) - 1) ** 2)


def moments(values: Array) -> Array:
    """The count, sum and sum of squares along the first axis."""
    values = values.astype(np.float64, copy=False)
    result = np.empty((3, *values.shape[1:]))
    result[0], result[1], result[2] = len(values), values.sum(axis=0), np.einsum("i...,i...->...", values, values)
    return result


def _gap(first: Array, second: Array) -> Array:
    """From two sets of ``moments``, how far apart their means are beyond doubt."""
    count, total, squares = first + second
    variance = np.maximum(squares / count - (total / count) ** 2, 1e-10 * squares / count)
    noise = np.sqrt(variance * (1 / first[0] + 1 / second[0]))
    return np.asarray(np.abs(first[1] / first[0] - second[1] / second[0]) - SIGNIFICANT * noise)


def begin_apart(first: Array, second: Array) -> bool:
    """From the ``moments`` of two sets of first observations, whether they clearly differ."""
    if not (first[0].all() and second[0].all()):
        return False
    count, total, squares = first + second
    # A code that is seldom on is far from normal, so a small gap is no evidence.
    return bool((_gap(first, second) > np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / 2).any())
