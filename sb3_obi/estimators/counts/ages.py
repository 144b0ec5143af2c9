"""Allow for an episode's age, where it matters and the observations do not show it, as in a task of fixed length.

The counts pool the steps of every age. What that costs can be measured for the behaviour, whose episodes are real. It
is the gap between their value and the behaviour's value in the fitted model.
"""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Pad
from sb3_obi.core.settings import Settings
from sb3_obi.estimators.counts.fitted_model import Chain, FittedModel
from sb3_obi.estimators.counts.tabular import Residuals
from sb3_obi.estimators.scores.by_age import ValuesByAge
from sb3_obi.estimators.scores.solution import seen_enough

_MOST_GAPS = 2.0
"""The best guess at the target's bias is one gap, and it may be wrong by as much again."""
HIDDEN_PAST = (
    "Widened for effects of an episode's past that the observations may not show. "
    "If they hold all that matters, pass markov=True."
)


def behavior_gap(model: FittedModel, settings: Settings) -> tuple[float, float]:
    """The real value of the behaviour less its value in the model; and the discounted sum of its rewards' sizes."""
    n_steps, rewards, n_ended = model.counts.by_age.T
    n_ages = max(int(seen_enough(n_steps, n_ended)[1].sum()), 1)
    sums = np.column_stack([n_steps, rewards, n_steps * 0, n_ended])[: min(n_ages, settings.return_horizon or n_ages)]
    real = ValuesByAge(sums, settings)
    frequencies = model.pair_count / model.visits[model.pair_state]
    chain = Chain(model, frequencies, settings.gamma, settings.return_horizon)
    starts: Array = np.bincount(model.start_state, model.start_count, len(model.states)) / model.start_count.sum()
    # A state that was never left is as good as the average one that was.
    covered = model.visits @ (1 - chain.leaked[0])
    modelled = starts @ (chain.known[0] + chain.leaked[0] * (model.visits @ chain.known[0]) / (covered + 1e-300))
    visits = chain.occupancy(starts).sum(axis=0)[model.pair_state] * frequencies
    return float(real.values[0] - modelled), float(visits @ np.abs(model.by_pair(model.reward)))


def age_pad(gap: float, size: float, model: FittedModel, residuals: Residuals) -> Pad:
    """The gap is scaled up for a target that meets larger rewards than the behaviour, whose ``size`` they have."""
    own_size = float(model.by_pair(residuals.of_rewards) @ np.abs(model.by_pair(model.reward)))
    bias = _MOST_GAPS * gap * max(own_size / (size + 1e-300), 1)
    return Pad.towards(bias, HIDDEN_PAST)
