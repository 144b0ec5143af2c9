"""What every estimator returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.balance import equal_shares
from sb3_obi.core.guards import Fit
from sb3_obi.core.transitions import Steps
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.systems import DenseSystem


@dataclass(frozen=True)
class Start:
    """A start distribution other than the data's: packed observations, and the chance of each.

    :param blocks: If they are a sample, that of each one's bootstrap weights
    """

    observations: Array
    probabilities: Array
    blocks: Array | None = None

    @classmethod
    def balanced(cls, steps: Steps) -> "Start | None":
        """The starts among these steps, with an equal share for each env."""
        first = steps.times == 0
        shares = equal_shares(steps)[first]
        return cls(steps.observations[first], shares / shares.sum(), steps.blocks[first]) if first.any() else None


@dataclass(frozen=True)
class Solution:
    """An estimator's answer on the data so far.

    :param fit: The value from a start distribution; from the data's own, given None
    :param objectives: The MSPBE and NEU of any parameters
    """

    fit: Callable[[Start | None], Fit]
    ensemble: Callable[[], Ensemble]
    objectives: Callable[[Array], dict[str, float]] = lambda theta: {}

    @classmethod
    def unbounded(cls, note: str, n_columns: int, value: float = 0.0, estimator: str = "") -> "Solution":
        fit = replace(Fit.unbounded(note, n_columns, value), estimator=estimator)
        return cls(lambda start: fit, lambda: Ensemble.of(np.zeros(0), np.zeros((0, n_columns))))


def objectives(update: Array, second_moment: Array) -> dict[str, float]:
    """From the mean TD update ``g = b − Aθ`` and ``C = E φφᵀ``: MSPBE is ``gᵀC⁻¹g``, and NEU ``gᵀg``."""
    return {"mspbe": float(update @ DenseSystem(second_moment).solve(update)), "neu": float(update @ update)}
