"""A correction for selection bias: a policy that was trained on the data has fitted their noise, and looks too good."""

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

    A posterior mean is not biased by how the policy was chosen. An action with n samples keeps ``1 − B`` of
    its own value, where ``B = 1 / (1 + nλ)``. That is as if the policy chose at random with chance B:

        bias = value(π) − value((1 − B) π + B π̄),    π̄ ∝ n B

    A policy may also know more than these data show, so the interval spans both values.

    :param value: The value from the counts, before any correction
    :param in_training: Whether the policy is a model that moves by small steps. Any other policy may have picked the
        rarely tried actions that happened to do best, so it gets an interval only if the bias is small
    """
    if fit.refusal:
        return fit
    model, state = solution.model, solution.model.pair_state
    q = model.by_pair(solution.outcomes)
    shrinkage = 1 / (1 + model.pair_count * _signal_to_noise(model, q, solution.variances))
    usual = model.normalized(model.pair_count * shrinkage)
    share = solution.share * (1 - shrinkage) + model.by_state(solution.share * shrinkage)[state] * usual
    bias = max(value - solution.value_in(solution.chain_of(share), start), 0)
    if not in_training and bias > fit.deviations.std():
        return replace(fit, value=fit.value - bias).refusing(HOLD_OUT)
    return replace(fit, value=fit.value - bias / 2).guarded(Pad(bias / 2, bias / 2, SELECTION))


def _signal_to_noise(model: FittedModel, q: Array, variances: Array) -> float:
    """Return λ, the variance between a state's actions over that within one, by ANOVA pooled over the states."""
    n, visits = model.pair_count, np.maximum(model.visits, 1)
    n_actions = model.by_state(np.ones(len(n)))
    between = model.by_state(n * (q - (model.by_state(n * q) / visits)[model.pair_state]) ** 2)
    within = model.by_state(n * variances)
    noise = within / np.maximum(visits - n_actions, 1)
    # Each state counts in units of its own spread.
    weights = (n_actions > 1) * (visits > n_actions) * (visits - 1) / (between + within + 1e-100)
    signal = weights @ (between - (n_actions - 1) * noise)
    return float(max(signal / (weights @ ((visits - model.by_state(n * n) / visits) * noise) + 1e-100), 0))
