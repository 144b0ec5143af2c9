"""A policy that was trained on the data which judge it has been fitted to their luck, and looks too good."""

from dataclasses import replace

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import HOLD_OUT, SELECTION, Fit, Pad
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.tabular import TabularSolution


def without_selection_bias(
    fit: Fit, value: float, start: Start | None, solution: TabularSolution, in_training: bool
) -> Fit:
    """Shrink each action's value towards its state's, as empirical Bayes does (Efron and Morris, 1973).

    A posterior mean does not care how the policy was chosen. An action with n samples keeps ``1 − B`` of its own
    value, ``B = 1 / (1 + nλ)``, which is the same as taking another of the state's actions with chance B:

        bias = value(π) − value((1 − B) π + B π̄),    π̄ ∝ n B

    A policy may also know more than these data show, so the interval spans both values.

    :param value: That of the bare counts
    :param in_training: The policy is a model that moves by small steps. Any other may have sought out the luckiest of
        the rarely tried actions, which are often worse than the rest, so it gets an interval only if the bias is small
    """
    if fit.refusal:
        return fit
    model, state = solution.model, solution.model.pair_state
    q = model.by_pair(solution.outcomes(solution.next_values))
    shrinkage = 1 / (1 + model.pair_count * _signal_to_noise(model, q, solution.variances))
    usual = model.normalized(model.pair_count * shrinkage)
    share = solution.share * (1 - shrinkage) + model.by_state(solution.share * shrinkage)[state] * usual
    bias = max(value - solution.value_under(share, start), 0)
    if not in_training and bias > fit.deviations.std():
        return replace(fit, value=fit.value - bias).refusing(HOLD_OUT)
    return replace(fit, value=fit.value - bias / 2).guarded(Pad(bias / 2, bias / 2, SELECTION))


def _signal_to_noise(model: FittedModel, q: Array, variances: Array) -> float:
    """λ: the variance between a state's actions over that within one, by analysis of variance pooled over states."""
    n, visits = model.pair_count, np.maximum(model.visits, 1)
    n_actions = model.by_state(np.ones(len(n)))
    between = model.by_state(n * (q - (model.by_state(n * q) / visits)[model.pair_state]) ** 2)
    within = model.by_state(n * variances)
    noise = within / np.maximum(visits - n_actions, 1)
    # Each state counts in units of its own spread.
    weights = (n_actions > 1) * (visits > n_actions) * (visits - 1) / (between + within + 1e-100)
    signal = weights @ (between - (n_actions - 1) * noise)
    return float(max(signal / (weights @ ((visits - model.by_state(n * n) / visits) * noise) + 1e-100), 0))
