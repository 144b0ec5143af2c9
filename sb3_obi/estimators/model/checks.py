"""Measure how far the learned model can be trusted, against the real steps."""

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.episodes import previous_rows
from sb3_obi.estimators.model.dynamics import Dynamics
from sb3_obi.estimators.model.networks import N_PAIRS
from sb3_obi.estimators.model.sample import N_SAMPLED_ROWS
from sb3_obi.estimators.model.simulation import STARTS_PER_MEMBER

_N_EXTREMES = 16
"""The steps at each end of each output's range that are always tested, since a sample could miss a rare jump."""
_REPLAYED_STEPS = 20
"""The length of a replay. It lets errors compound, but stops before chaos parts even a good model from the data."""
_N_NEIGHBORS = 32
"""The real steps around each simulated one that give its rate of unexplained ends. Fewer would rarely hold one."""
_SMALL_GAP = 0.05
"""A distance in standard deviations within which smooth dynamics hold no surprise, however dense the data are."""


def rare_error(dynamics: Dynamics) -> float:
    """Return the worst output's error over its spread, as a root mean square so that a rare jump shows."""
    sample, rewards = dynamics.sample, dynamics.sample.steps.rewards
    regular = np.flatnonzero(sample.regular)
    ordered = regular[np.argsort(sample.outputs[regular], axis=0)]
    extremes = np.union1d(ordered[:_N_EXTREMES], ordered[-_N_EXTREMES:])
    of_extremes = (dynamics.residuals_at(extremes) ** 2).mean(axis=0).sum(axis=0) / len(regular)
    squares = np.maximum((dynamics.residuals**2).mean(axis=(0, 1)), of_extremes)
    # The networks do not learn from a step with no known successor, but it may pay a prize.
    missed = dynamics.residuals_at(sample.steps.next_unknown).mean(axis=0)[:, -1]
    squares[-1] += missed @ missed / len(regular)
    worst = (squares / dynamics.spread**2).max()
    if sample.ends.sum() > 1:
        # An end pays as the nearest real end did, so each real end is compared with its nearest neighbour.
        nearest = dynamics.end_tree.query(dynamics.end_tree.data, 2)[1][:, 1]
        gaps = dynamics.end_rewards - dynamics.end_rewards[nearest]
        worst = max(worst, np.mean(gaps**2) / 2 / (np.mean(rewards**2) + 1e-300))
    return float(np.sqrt(worst))


def ending_error(dynamics: Dynamics) -> float:
    """Return the number of held-out steps whose ending is mistaken, over the number of real ends."""
    sample = dynamics.sample
    return float((dynamics.mistaken_ends & ~sample.halves).sum() / max(N_PAIRS * sample.ends.sum(), 1))


def replay_error(dynamics: Dynamics) -> float:
    """Return the error in the summed rewards, per step, when the members replay the actions of held-out stretches.

    It is relative to the rewards' spread, plus their mean where episodes can end.
    """
    sample, steps = dynamics.sample, dynamics.sample.steps
    previous = previous_rows(steps.envs, steps.times)
    following = np.full(len(steps), -1)
    following[previous[previous >= 0]] = np.flatnonzero(previous >= 0)
    rows = dynamics.tested[:, :STARTS_PER_MEMBER]
    states = sample.states[rows]
    real, simulated, counted = np.ones((3, *rows.shape), bool)
    gaps = np.zeros(rows.shape)
    n_counted = 0
    for _ in range(_REPLAYED_STEPS):
        states, rewards, ends = dynamics.step(np.dstack([states, sample.inputs[rows, states.shape[2] :]]))
        gaps += np.where(counted & simulated, rewards, 0) - counted * real * steps.rewards[rows]
        n_counted += counted.sum()
        real &= ~sample.ends[rows]
        simulated &= ~ends
        # After a real end its last action is repeated, to show how much later the model ends.
        goes_on = following[rows] >= 0
        counted &= ~real | goes_on
        rows = np.where(goes_on, following[rows], rows)
    size = steps.rewards.std() + sample.ends.any() * abs(steps.rewards.mean())
    return float(abs(gaps).sum() / n_counted / (size + 1e-300))


def error_at(dynamics: Dynamics, inputs: Array) -> float:
    """Return the median one-step error at these inputs, over the outputs' spread.

    The error at each is that of the nearest held-out step, or the members' disagreement if that is more.
    """
    _, nearest = dynamics.search_tree(dynamics.tested[0]).query(dynamics.learned.inputs(inputs))
    disagreement = np.sqrt((dynamics.predict(inputs) / dynamics.spread).var(axis=0, ddof=1).mean(axis=1))
    return float(np.median(np.maximum(dynamics.errors[0, nearest], disagreement)))


def novel_share(dynamics: Dynamics, inputs: Array) -> float:
    """Return the share of these inputs that are further from half of the episodes than 99% of the other half's are."""
    known, others = (
        np.random.default_rng(0).permutation(np.flatnonzero(half))[:N_SAMPLED_ROWS]
        for half in dynamics.sample.halves[::N_PAIRS]
    )
    tree = dynamics.search_tree(known)
    real, simulated = (
        tree.query(dynamics.learned.inputs(each))[0] for each in (dynamics.sample.inputs[others], inputs)
    )
    return float(np.mean(simulated > max(np.quantile(real, 0.99), _SMALL_GAP)))


def hazard_at(dynamics: Dynamics, inputs: Array) -> float:
    """Return the chance at each step of an end that a member fails to predict, even after learning from it.

    It is the rate in all the data, or among the steps nearest to these inputs if that is more.
    """
    unexplained = (dynamics.mistaken_ends & dynamics.sample.halves & dynamics.sample.ends).sum(axis=0) / N_PAIRS
    if not unexplained.any():
        return 0.0
    _, nearest = dynamics.search_tree(slice(None)).query(dynamics.learned.inputs(inputs), _N_NEIGHBORS)
    return float(max(unexplained.mean(), unexplained[nearest].mean()))
