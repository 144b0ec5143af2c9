"""Tests of whether data bear out an assumption."""

import numpy as np

from sb3_obi.common.arrays import Array

SIGNIFICANT = 4.0
"""Standard errors. These tests run at every report, so they must seldom cry wolf."""


def suffix_sums(values: Array) -> Array:
    return values[::-1].cumsum()[::-1]


def change_point(
    errors: Array, variances: Array, allowances: Array | float = 0.0, scales: Array | None = None
) -> int | None:
    """The index from which episodes' errors have clearly moved from zero to one side, if there is one (Page, 1954).

    The sum of each suffix is set against the largest of three variances. That of independent steps, ``variances``,
    cannot shrink because a stretch lacks a rare outcome. That between neighbours sees steps that go together, but not
    a jump. The suffix's own, with one error of zero added, cannot be outrun by a rare outcome.
    The best of so many suffixes must pass one standard error more than a single test.

    :param allowances: How much of each suffix's sum may have another cause
    :param scales: The episodes' squared weights, lest a few heavy ones set the variance between neighbours for all
    """
    if len(errors) < 2:
        return None
    scales = np.ones(len(errors)) if scales is None else scales
    variances = np.maximum(variances, np.mean(np.diff(errors) ** 2 / (scales[1:] + scales[:-1])))
    sums, expected, squares = map(suffix_sums, (errors, variances, errors**2))
    own = squares - sums**2 / np.arange(len(errors) + 1, 1, -1)
    scores = np.fmax((np.abs(sums) - allowances) / np.sqrt(np.maximum(expected, own) + 1e-300), 0)
    return int(scores.argmax()) if scores.max() > SIGNIFICANT + 1 else None
