"""A policy that was trained on the data which judge it has been fitted to their luck, and looks too good."""

from dataclasses import replace

import numpy as np

from sb3_obi.evaluation.guards import Fit, Pad
from sb3_obi.evaluation.solution import Start
from sb3_obi.evaluation.tabular import TabularSolution

_NOTE = "Extended downwards because the policy was trained on the data that judge it."
_LEAST_ALLOWANCE, _MOST_LUCK = 0.5, 0.5


def guard_optimism(fit: Fit, start: Start | None, solution: TabularSolution) -> Fit:
    """Estimate the luck state by state: a gain over past behaviour counts as far as it is within its own noise.

    The estimate is rough, so half of it comes off the value, and the lower end allows for all of it besides.
    """
    if not np.isfinite(fit.deviations).all():
        return fit
    model, visits = solution.model, solution.visits(start)
    outcomes = solution.outcomes(solution.next_values)
    q, frequency = model.by_pair(outcomes), model.pair_count / model.visits[model.pair_state]
    within = solution.variances
    between = (q - model.by_state(frequency * q)[model.pair_state]) ** 2
    # A pair with few outcomes borrows one step's worth of variance from its state.
    of_state = model.by_state(model.pair_count * (within + between)) / np.maximum(model.visits - 1, 1)
    variance = within + of_state[model.pair_state] / model.pair_count

    change = (solution.share - frequency) * (solution.tried > 0)[model.pair_state]
    gain, noise = model.by_state(change * q), model.by_state(change**2 * variance / model.pair_count)
    luck = visits @ (gain * np.exp(-(gain**2) / (4 * noise + 1e-300)))
    # Where the policy keeps to one well-tried action, it has had little room to be lucky.
    errors = visits * np.sqrt(model.by_state(solution.share**2 * within / model.pair_count))
    std_error = float(fit.deviations.std())
    luck = float(np.clip(luck, 0, _MOST_LUCK * errors.sum()))
    allowance = Pad(max(luck, _LEAST_ALLOWANCE * std_error), 0, _NOTE)
    return replace(fit, value=fit.value - luck / 2, guards=(allowance, *fit.guards))
