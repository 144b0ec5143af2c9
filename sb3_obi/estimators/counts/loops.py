"""A guard for targets that loop through thinly sampled pairs.

In the fitted model, an episode that comes back to a pair draws from the same few samples again. An exit that they
lack can then never be taken, so the error compounds, while the bootstrap sees no spread at all.
"""

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled
from sb3_obi.core.settings import MAX_HORIZON, Settings
from sb3_obi.estimators.counts.fitted_model import FittedModel

RULE_OF_THREE = 3
"""With 95% confidence, an outcome that n samples lack has a chance of at most about 3 / (n + 3)."""
_STEPS = 20_000
"""The fitted model is played for at least this many steps, to average out the noise of short episodes."""
_FEWEST_EPISODES = 50
"""It is also played for at least this many episodes, since each long episode is only one sample."""


def chances_of_surprise(model: FittedModel, share: Array, start: Array, settings: Settings) -> Array:
    """Return, for each pair, the discounted chance that a return to it would bring an outcome that the data lack.

    It is found by playing episodes in the fitted model, with a generator of fixed seed.

    :param share: The target's chance of each pair
    :param start: The chance of starting in each state
    """
    # Triples and starts are taken in the order first seen, so that renumbering the states changes nothing.
    order = np.argsort(model.source, kind="stable")
    first = np.searchsorted(model.source[order], np.arange(len(model.states) + 1))
    successors = np.where(model.continues, model.successor, -1)
    chain = (first, (share[model.pair] * model.chance)[order], model.pair[order], successors[order])
    starts = np.flatnonzero(start * (model.visits > 0))
    starts = starts[np.argsort(order[first[starts]])]
    if not len(starts):
        return np.zeros(len(share))
    # Five time scales hold over 99% of a discounted sum.
    limits = (float(settings.gamma), settings.return_horizon or int(min(5 * settings.time_scale, MAX_HORIZON)))
    risks = novelty(model) / (model.pair_count + 1)
    played = _play(chain, starts, np.cumsum(start[starts]), model.pair_count, risks, *limits, np.random.default_rng(0))
    return np.asarray(played * start[starts].sum())


def novelty(model: FittedModel) -> float:
    """Return how readily the env's pairs have shown a second outcome, from 0 for a deterministic env to 1."""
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
        # Multiples of the golden ratio spread the episodes over the starts more evenly than random draws do.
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
            # The risk is Laplace's rule of succession. It applies in full once the uses outnumber the samples.
            new = risks[p] * min(1.0, before / counts[p])
            surprises[p] += weight * new
            weight, state = weight * (1 - new) * gamma, successor[row]
            if state < 0:
                break
        n_episodes += 1
    return surprises / n_episodes
