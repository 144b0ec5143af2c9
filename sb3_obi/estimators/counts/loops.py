"""A guard for targets that loop through thinly sampled pairs.

In the fitted model, an episode that comes back to a pair draws from the same few samples again. An exit that they
lack can then never be taken, so the error compounds, while the bootstrap sees no spread at all.
"""

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled
from sb3_obi.core.settings import Settings
from sb3_obi.estimators.counts.fitted_model import FittedModel

RULE_OF_THREE = 3
"""An outcome that n samples lack may have a chance of 3 / (n + 3)."""
_STEPS, _FEWEST_EPISODES = 20_000, 50


def chances_of_surprise(model: FittedModel, share: Array, start: Array, settings: Settings) -> Array:
    """For each pair, the discounted chance that a return to it would bring a new outcome. It plays the model."""
    order, first = model.triples_by_state
    successors = np.where(model.continues, model.successor, -1)
    chain = (first, (share[model.pair] * model.chance)[order], model.pair[order], successors[order])
    starts = np.flatnonzero(start * (model.visits > 0))
    starts = starts[np.argsort(order[first[starts]])]
    if not len(starts):
        return np.zeros(len(share))
    limits = (float(settings.gamma), settings.return_horizon or int(min(5 * settings.time_scale, 10 * _STEPS)))
    risks = novelty(model) / (model.pair_count + 1)
    played = _play(chain, starts, np.cumsum(start[starts]), model.pair_count, risks, *limits, np.random.default_rng(0))
    return np.asarray(played * start[starts].sum())


def novelty(model: FittedModel) -> float:
    """From 0 to 1: how readily this env's pairs have shown a second outcome."""
    chances = np.log((1 + model.pair_count) / 2).sum()
    return float(min(1, RULE_OF_THREE * (len(model.pair) - len(model.pair_count) + 1) / (chances + 1)))


@compiled
def _play(
    chain: Arrays,
    starts: Array,
    cumulative: Array,
    counts: Array,
    risks: Array,
    gamma: float,
    limit: int,
    rng: np.random.Generator,
) -> Array:
    first, chance, pair, successor = chain
    uses = np.zeros(len(counts))
    last_episode = np.full(len(counts), -1)
    surprises, n_steps, n_episodes = np.zeros(len(counts)), 0, 0
    while n_steps < _STEPS or n_episodes < _FEWEST_EPISODES:
        state = starts[np.searchsorted(cumulative, (0.5 + n_episodes * 0.6180339887) % 1 * cumulative[-1])]
        weight = 1.0
        for _ in range(limit):
            n_steps, row, draw = n_steps + 1, first[state], rng.random()
            while row < first[state + 1] and draw >= chance[row]:
                draw, row = draw - chance[row], row + 1
            if row == first[state + 1]:
                break
            p = pair[row]
            before = uses[p] if last_episode[p] == n_episodes else 0.0
            uses[p], last_episode[p] = before + 1, n_episodes
            # Laplace's rule of succession, let in as the uses come to outnumber the samples.
            new = risks[p] * min(1.0, before / counts[p])
            surprises[p] += weight * new
            weight, state = weight * (1 - new) * gamma, successor[row]
            if state < 0:
                break
        n_episodes += 1
    return surprises / n_episodes
