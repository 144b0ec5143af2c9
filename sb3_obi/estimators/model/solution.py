"""A value and its uncertainty, from simulated episodes."""

import math

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import Cover, Fit, Guard, Pad, RareOutcome
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.model.simulation import N_PAIRS, Simulation

MODEL = "model"
SMOOTH = (
    "This is from a learned model of the env. It assumes that the observations hold all that matters, and that the "
    "dynamics are smooth, nearly deterministic and never change."
)
_MOST_STEPS, _NEGLIGIBLE_TAIL = 2000, 2e-3
_OF_PAIRS = 2**61
"""From here on, the numbers of blocks that no episode has."""


def with_own_bias(plain: Fit, corrected: Fit) -> Fit:
    """All the members share much of their error, so their spread does not show it. Real steps do.

    :param corrected: From episodes in which each prediction is corrected by the error on the nearest real step
    """
    bias = abs(corrected.value - plain.value)
    note = "Widened for the learned model's own errors on real steps."
    return plain.guarded(Cover(corrected, note), Pad(bias, bias, note))


def simulated_fit(simulation: Simulation, target: Target, start: Start) -> Fit:
    """With Ḡ_i the mean return from start i, and d_k the gap between the values of pair k, replicate j deviates by

        Σ_i (Wʲ_i − 1) p_i (Ḡ_i − value)  +  Σ_k (Wʲ_k − 1) d_k / √(2 N_PAIRS)

    So the members' spread counts in full, and not as that of their mean, since they share their data and their design.
    An episode that goes beyond the data, or outlasts the simulation, takes the worst and the best return from there on.
    """
    settings, sample = target.settings, simulation.dynamics.sample
    gamma, horizon = float(settings.gamma), settings.return_horizon or math.inf
    n_steps = int(min(horizon if gamma == 1 else 1 + math.log(_NEGLIGIBLE_TAIL) / math.log(gamma + 1e-9), _MOST_STEPS))
    simulation.run(n_steps)
    rewards, running = np.array(simulation.rewards[:n_steps]), np.array(simulation.was_running[:n_steps])
    decay = gamma ** np.arange(len(rewards))
    survives = running.sum(axis=0) == n_steps
    left_at = np.where(survives, n_steps, simulation.left_at)
    with np.errstate(invalid="ignore"):
        remaining = np.where(left_at <= n_steps, horizon - left_at if gamma == 1 else gamma**left_at / (1 - gamma), 0)
    lowest, highest = min(sample.steps.rewards.min(), 0), max(sample.steps.rewards.max(), 0)
    pace = float(np.clip(rewards.sum() / max(running.sum(), 1), lowest, highest))
    returns = np.tensordot(decay, rewards, 1) + pace * remaining

    def by_start(values: Array) -> Array:
        return np.bincount(simulation.starts.ravel(), values.ravel()) / np.bincount(simulation.starts.ravel())

    values, unknown, chances = by_start(returns), by_start(remaining), start.probabilities
    value, n_starts = float(chances @ values), len(values)
    gaps = np.average(returns[:N_PAIRS] - returns[N_PAIRS:], 1, chances[simulation.starts[:N_PAIRS]])
    of_members = target.weights.signed_total(gaps / math.sqrt(2 * N_PAIRS), _OF_PAIRS + np.arange(N_PAIRS))
    of_starts, guards = 0 * of_members, list[Guard]()
    n_unknown = float(chances @ unknown)
    unseen = n_unknown / settings.time_scale
    if start.blocks is not None:
        of_starts = target.weights.signed_total(chances * (values - value), start.blocks) * math.sqrt(1 + 1 / n_starts)
        guards.append(RareOutcome(value, n_starts, value - float(values.min()), float(values.max()) - value))
        n_unknown += 2 * float(unknown.std()) / math.sqrt(n_starts)
    note = f"Widened because {unseen:.1%} of the simulated steps go beyond the data."
    guards.append(Pad(n_unknown * (pace - lowest), n_unknown * (highest - pace), note))
    # The inputs are drawn as often as they count towards the value.
    visited = np.concatenate(simulation.visited[: len(decay)])
    weights = np.cumsum(np.repeat(decay * running.sum(axis=(1, 2)) + 1e-9, len(visited) // len(decay)))
    visited = visited[np.searchsorted(weights, (np.arange(256) + 0.5) / 256 * weights[-1])]
    error, novelty = simulation.dynamics.error_and_novelty_at(visited)
    n_novel = novelty * float(decay @ running.mean(axis=(1, 2)))
    note = f"Widened because {novelty:.1%} of the simulated steps are like none in the data."
    guards.append(Pad(n_novel * (pace - lowest), n_novel * (highest - pace), note))
    if hazard := simulation.dynamics.hazard_at(visited):
        lost = float((decay * (1 - max(1 - 2 * hazard, 0) ** np.arange(len(decay)))) @ rewards.mean(axis=(1, 2)))
        guards.append(Pad(lost, -lost, "Widened for ends that the learned model cannot explain."))
    if sample.ends.any():
        # As for the scores, an episode that has shown no end might meet one at any step.
        n_chances = simulation.starts.size / 2 * n_steps / decay.sum()
        guards.append(RareOutcome(value, n_chances, value, -value, float(survives.mean())))

    variances = np.array([of_members.var(), of_starts.var()]) + 1e-100
    freedom = variances.sum() ** 2 / (variances**2 @ [1 / N_PAIRS, 1 / max(n_starts - 1, 1)])
    diagnostics = {"model_error": error, "novel_share": novelty, "unseen_mass": unseen}
    return Fit(
        value, of_members + of_starts, freedom + 1, tuple(guards), diagnostics, estimator=MODEL, assumption=SMOOTH
    )
