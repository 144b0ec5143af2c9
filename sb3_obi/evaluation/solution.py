"""What every estimator returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.evaluation.guards import Fit
from sb3_obi.lsa.ensemble import Ensemble


@dataclass(frozen=True)
class Start:
    """A start distribution other than the data's: packed observations, and the chance of each."""

    observations: Array
    probabilities: Array


@dataclass(frozen=True)
class Solution:
    """An estimator's answer on the data so far.

    :param fit: The value from a start distribution; from the data's own, given None
    :param mspbe: The mean squared projected Bellman error of any parameters
    """

    fit: Callable[[Start | None], Fit]
    ensemble: Callable[[], Ensemble]
    mspbe: Callable[[Array], float] = lambda theta: math.nan

    @classmethod
    def unbounded(cls, note: str, n_bootstrap: int, value: float = 0.0) -> "Solution":
        fit = Fit.unbounded(note, n_bootstrap, value)
        return cls(lambda start: fit, lambda: Ensemble.of(np.zeros(0), np.zeros((0, n_bootstrap))))
