"""The influence of each stored step on the counts' estimate for its own period of training."""

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.change import Influence
from sb3_obi.estimators.counts import past
from sb3_obi.estimators.counts.evidence import StoredSteps
from sb3_obi.estimators.counts.tabular import TabularSolution


def influence(solution: TabularSolution, stored: StoredSteps, start: Start | None, periods: Array) -> Influence:
    """Return what each of the latest steps adds to the estimate from its period alone.

    That estimate weights the period's samples of each pair as ``past`` does, and adds the errors of its starts.
    The pairs that the period tried stand in for those that it did not.

    :param periods: The period of each of the latest steps
    """
    model, residuals = solution.model, solution.residuals(start)
    latest = slice(-len(periods), None)
    steps, triples, pairs = stored.steps[latest], stored.triples[latest], stored.pairs[latest]
    log_probs = np.where(np.isnan(steps.log_probs), np.log(model.frequency)[pairs], steps.log_probs)
    ratios = solution.probabilities[pairs] * np.exp(-log_probs)
    # Within a period, the chances vary only as the agent learns, which tells nothing of the outcomes.
    features = past.features(steps, ratios, np.zeros(len(steps)), solution.target, np.ones(steps.envs.max() + 1))
    cells = pd.factorize(periods * len(model.pair_count) + pairs)[0]
    weights = (past.coefficients(cells, features) * features).sum(axis=0)
    exposure = residuals.of_rewards[triples]
    covered = np.bincount(periods, weights * exposure) / (model.by_pair(residuals.of_rewards).sum() + 1e-300)
    weights /= np.where(covered > 0, covered, 1)[periods]
    errors = weights * (residuals.of_triples[triples] + exposure * (steps.rewards - model.reward[triples]))
    squared_weights = (weights * exposure) ** 2
    if start is None:
        is_start = steps.times == 0
        of_starts = is_start / np.maximum(np.bincount(periods, is_start), 1)[periods]
        errors += of_starts * (solution.values[0, model.source[triples]] - residuals.value)
        squared_weights += of_starts**2
    return Influence(residuals.value, errors, squared_weights, steps.blocks)
