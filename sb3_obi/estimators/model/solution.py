"""Turn simulated episodes into a value, its replicates and its guards."""

import math

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Cover, Fit, Guard, Pad, RareOutcome
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.model import checks
from sb3_obi.estimators.model.networks import N_PAIRS
from sb3_obi.estimators.model.simulation import STARTS_PER_MEMBER, Simulation

MODEL = "model"
SMOOTH = (
    "This is from a learned model of the env. It assumes that the observations hold all that matters, and that the "
    "dynamics are smooth, nearly deterministic and never change."
)
_MOST_STEPS = 2000
"""The longest simulated episode. It bounds a report's time where gamma is near 1 or the horizon is long."""
_UNSIMULATED_WEIGHT = 2e-3
"""The discount at which a simulation stops. The rest takes the worst and the best reward, which adds little width."""
_N_CHECKED = 256
"""The simulated inputs that the checks look at. That measures a share of a tenth to within about two points."""
_FIRST_PAIR_BLOCK = 2**61
"""The pairs of members need bootstrap weights of their own, and no episode's block has a number this high."""


def with_own_bias(plain: Fit, corrected: Fit) -> Fit:
    """Return the plain fit, widened for the error that all the members share and their spread therefore hides.

    :param corrected: From episodes in which each prediction is corrected by the error on the nearest real step
    """
    bias = abs(corrected.value - plain.value)
    note = "Widened for the learned model's own errors on real steps."
    return plain.guarded(Cover(corrected, note), Pad(bias, bias, note))


def simulated_fit(simulation: Simulation, target: Target, start: Start) -> Fit:
    """Run the simulation, and return its mean return as a fit.

    With Ḡ_i the mean return from start i, and d_k the gap between the values of pair k, replicate j deviates by

        Σ_i (Wʲ_i − 1) p_i (Ḡ_i − value)  +  Σ_k (Wʲ_k − 1) d_k / √(2 N_PAIRS)

    So the members' spread counts in full, and not as that of their mean, since they share their data and their design.
    An episode that goes beyond the data, or outlasts the simulation, takes the worst and the best return from there on.
    """
    settings, dynamics = target.settings, simulation.dynamics
    gamma = settings.gamma
    horizon = settings.return_horizon or math.inf
    n_steps = int(
        min(horizon if gamma == 1 else 1 + math.log(_UNSIMULATED_WEIGHT) / math.log(gamma + 1e-9), _MOST_STEPS)
    )
    simulation.run(n_steps)
    rewards, running = np.array(simulation.rewards[:n_steps]), np.array(simulation.was_running[:n_steps])
    decay = gamma ** np.arange(len(rewards))
    survives = running.sum(axis=0) == n_steps
    left_at = np.where(survives, n_steps, simulation.left_at)
    with np.errstate(invalid="ignore"):
        remaining = np.where(left_at <= n_steps, horizon - left_at if gamma == 1 else gamma**left_at / (1 - gamma), 0)
    lowest = dynamics.sample.steps.rewards.min(initial=0)
    highest = dynamics.sample.steps.rewards.max(initial=0)
    mean_reward = np.clip(rewards.sum() / max(running.sum(), 1), lowest, highest)
    returns = np.tensordot(decay, rewards, 1) + mean_reward * remaining

    def by_start(values: Array) -> Array:
        return np.bincount(simulation.starts.ravel(), values.ravel()) / np.bincount(simulation.starts.ravel())

    def unknown_steps(n: float, note: str) -> Pad:
        return Pad(n * (mean_reward - lowest), n * (highest - mean_reward), note)

    values, unknown = by_start(returns), by_start(remaining)
    chances = start.probabilities
    value = float(chances @ values)
    n_starts = len(values)
    gaps = np.average(returns[:N_PAIRS] - returns[N_PAIRS:], 1, chances[simulation.starts[:N_PAIRS]])
    of_members = target.weights.signed_total(gaps / math.sqrt(2 * N_PAIRS), _FIRST_PAIR_BLOCK + np.arange(N_PAIRS))
    of_starts = np.zeros_like(of_members)
    guards: list[Guard] = []
    n_unknown = float(chances @ unknown)
    unseen = n_unknown / settings.time_scale
    if start.blocks is not None:
        of_starts = target.weights.signed_total(chances * (values - value), start.blocks) * math.sqrt(1 + 1 / n_starts)
        guards.append(RareOutcome(value, n_starts, value - values.min(), values.max() - value))
        n_unknown += 2 * unknown.std() / math.sqrt(n_starts)
    guards.append(unknown_steps(n_unknown, f"Widened because {unseen:.1%} of the simulated steps go beyond the data."))

    # The checks look at inputs from each step as often as that step counts towards the value.
    step_weights = decay * running.mean(axis=(1, 2))
    cumulative = np.cumsum(np.repeat(step_weights + 1e-12, STARTS_PER_MEMBER))
    picks = np.searchsorted(cumulative, np.linspace(0, cumulative[-1], _N_CHECKED, endpoint=False))
    visited = np.concatenate(simulation.visited)[picks]
    novelty = checks.novel_share(dynamics, visited)
    note = f"Widened because {novelty:.1%} of the simulated steps are like none in the data."
    guards.append(unknown_steps(novelty * step_weights.sum(), note))
    if hazard := checks.hazard_at(dynamics, visited):
        lost = (decay * (1 - max(1 - 2 * hazard, 0) ** np.arange(len(decay)))) @ rewards.mean(axis=(1, 2))
        guards.append(Pad(lost, -lost, "Widened for ends that the learned model cannot explain."))
    if dynamics.sample.ends.any():
        # As for the scores, an episode that has shown no end might meet one at any step.
        n_chances = simulation.starts.size / 2 * n_steps / decay.sum()
        guards.append(RareOutcome(value, n_chances, value, -value, survives.mean()))

    # These are Welch and Satterthwaite's degrees of freedom.
    variances = np.array([of_members.var(), of_starts.var()]) + 1e-100
    freedom = variances.sum() ** 2 / (variances**2 @ [1 / N_PAIRS, 1 / max(n_starts - 1, 1)])
    diagnostics = {"model_error": checks.error_at(dynamics, visited), "novel_share": novelty, "unseen_mass": unseen}
    return Fit(
        value, of_members + of_starts, freedom + 1, tuple(guards), diagnostics, estimator=MODEL, assumption=SMOOTH
    )
