"""A guard for tasks where an episode's age matters and the observations do not show it, such as those of fixed length.

The counts pool the steps of every age. The bias that this causes can be measured for the behaviour, whose episodes are
real: it is the gap between their value and the behaviour's value in the fitted model.
"""

import numpy as np

from sb3_obi.core.guards import Pad
from sb3_obi.core.settings import Settings
from sb3_obi.estimators.counts.fitted_model import Chain, FittedModel
from sb3_obi.estimators.counts.tabular import Residuals
from sb3_obi.estimators.scores.by_age import ValuesByAge
from sb3_obi.estimators.scores.solution import seen_enough

_MOST_GAPS = 2.0
"""The pad, in gaps. The best guess at the target's bias is one gap, and that guess may be wrong by as much again."""
HIDDEN_PAST = (
    "Widened for effects of an episode's past that the observations may not show. "
    "If they hold all that matters, pass markov=True."
)


def behavior_gap(model: FittedModel, settings: Settings) -> tuple[float, float]:
    """Return the behaviour's real value less its value in the model, and its discounted sum of absolute rewards."""
    n_steps, rewards, n_ended = model.counts.by_age.T
    n_ages = max(int(seen_enough(n_steps, n_ended)[1].sum()), 1)
    sums = np.column_stack([n_steps, rewards, n_steps * 0, n_ended])[: min(n_ages, settings.return_horizon or n_ages)]
    real = ValuesByAge(sums, settings)
    chain = Chain(model, model.frequency, settings.gamma, settings.return_horizon)
    modelled = model.start_distribution @ chain.values[0]
    visits = chain.occupancy(model.start_distribution).sum(axis=0)[model.pair_state] * model.frequency
    return float(real.values[0] - modelled), float(visits @ np.abs(model.by_pair(model.reward)))


def age_pad(gap: float, size: float, model: FittedModel, residuals: Residuals) -> Pad:
    """Return the pad for the results of ``behavior_gap``. It grows for a target that meets larger rewards."""
    own_size = float(model.by_pair(residuals.of_rewards) @ np.abs(model.by_pair(model.reward)))
    bias = _MOST_GAPS * gap * max(own_size / (size + 1e-300), 1)
    return Pad.towards(bias, HIDDEN_PAST)
