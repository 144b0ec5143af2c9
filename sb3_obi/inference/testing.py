"""Tests of whether data bear out an assumption."""

import numpy as np

from sb3_obi.arrays import Array

SIGNIFICANT = 4.0
"""Standard errors. These tests run at every report, so they must seldom cry wolf."""


def change_point(errors: Array, variances: Array) -> int | None:
    """The index from which errors of mean zero have clearly moved to one side, if there is one (Page, 1954).

    The sum of each suffix is set against the larger of two variances. The sum of ``variances`` cannot shrink because a
    stretch lacks a rare outcome. The suffix's own spread, with a few errors of zero added, cannot be outrun by one.
    The best of so many suffixes must pass one standard error more than a single test.
    """
    sums, expected, squares = (np.cumsum(x[::-1])[::-1] for x in (errors, variances, errors**2))
    spread = squares - sums**2 / (np.arange(len(errors), 0, -1) + SIGNIFICANT)
    scores = np.nan_to_num(np.abs(sums) / np.sqrt(np.maximum(expected, spread) + 1e-300))
    return int(scores.argmax()) if scores.max(initial=0) > SIGNIFICANT + 1 else None
