"""A policy that was trained on the data which judge it has been fitted to their luck, and looks too good."""

from dataclasses import replace

import numpy as np

from sb3_obi.evaluation.guards import Fit, Pad, Start
from sb3_obi.evaluation.tabular import TabularSolution

_NOTE = "Extended downwards because the policy was trained on the data that judge it."
_FEWEST_STANDARD_ERRORS, _MOST_STANDARD_ERRORS = 0.5, 2.0


def guard_optimism(fit: Fit, start: Start | None, solution: TabularSolution) -> Fit:
    """Estimate the luck state by state: a gain over past behaviour counts as far as it is within its own noise.

    The estimate is rough, so half of it comes off the value, and the lower end allows for all of it besides.
    """
    if not np.isfinite(fit.deviations).all():
        return fit
    model, c = solution.model, solution.start_vector(start)[0]
    visits = sum(present for present, _ in solution.chain.visits(c, solution.values))
    outcomes = solution.outcomes(solution.next_values)
    q, frequency = model.by_pair(outcomes), model.pair_count / model.visits[model.pair_state]
    # A pair with few outcomes borrows one step's worth of variance from its state.
    around_state = model.by_pair((outcomes - model.by_state(frequency * q)[model.source]) ** 2)
    of_state = model.by_state(model.pair_count * around_state) / np.maximum(model.visits - 1, 1)
    variance = model.by_pair((outcomes - q[model.pair]) ** 2) + of_state[model.pair_state] / model.pair_count

    change = (solution.share - frequency) * (solution.tried > 0)[model.pair_state]
    gain, noise = model.by_state(change * q), model.by_state(change**2 * variance / model.pair_count)
    luck = visits @ (gain * np.exp(-(gain**2) / (4 * noise + 1e-300)))
    std_error = float(fit.deviations.std())
    luck = float(np.clip(luck, 0, _MOST_STANDARD_ERRORS * std_error))
    allowance = Pad(max(luck, _FEWEST_STANDARD_ERRORS * std_error), 0, _NOTE)
    return replace(fit, value=fit.value - luck / 2, guards=(allowance, *fit.guards))
