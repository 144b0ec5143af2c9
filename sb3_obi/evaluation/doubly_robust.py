"""The fitted model's value plus its residuals, under products of ratios (Thomas and Brunskill, 2016).

It needs no Markov assumption, but the behaviour's true probabilities and whole episodes.
"""

from dataclasses import dataclass, replace

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.evaluation.counts import Counts
from sb3_obi.evaluation.episodes import episode_numbers, sums_before
from sb3_obi.evaluation.guards import Fit, RareOutcomes
from sb3_obi.evaluation.tabular import TabularSolution
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.transitions import Steps


@dataclass(frozen=True)
class _Products:
    """Of the ratios so far, for the steps of episodes whose start was seen.

    :param last: For each episode, the place of its last step among ``rows``
    :param own: Whether the target itself took these steps
    """

    rows: Array
    episodes: Array
    products: Array
    last: Array
    own: bool

    @classmethod
    def of(cls, steps: Steps, ratios: Array, target: Target) -> "_Products | None":
        settings = target.settings
        # Other targets that took turns to act need not cover this one's actions.
        own = steps.actors == target.stamp()
        usable = steps.times < (settings.return_horizon or 20 * settings.time_scale)
        rows = np.flatnonzero(usable & own if own.any() else usable)
        if not (steps.times[rows] == 0).any():
            return None
        episodes = episode_numbers(steps.envs[rows], steps.times[rows])
        rows, episodes = rows[episodes >= 0], episodes[episodes >= 0]
        with np.errstate(divide="ignore"):
            log_ratios = np.log(ratios[rows])
        products = np.exp(np.minimum(sums_before(log_ratios, episodes) + log_ratios, 300))
        last = np.zeros(episodes.max() + 1, np.int64)
        last[episodes] = np.arange(len(rows))
        return cls(rows, episodes, products, last, bool(own.any()))

    @property
    def moments(self) -> Array:
        """The sum of the episodes' whole products, and of their squares."""
        return np.array([self.products[self.last].sum(), (self.products[self.last] ** 2).sum()])


def _fit(value: float, deviations: Array, moments: Array, solution: TabularSolution) -> Fit:
    n_effective = max(moments[0] ** 2 / max(moments[1], 1e-300), 2.0)
    rare = RareOutcomes.worst(value, n_effective, 1.0, value - solution.lowest, solution.highest - value)
    return Fit(value, deviations, n_effective, (rare,))


def from_steps(solution: TabularSolution, steps: Steps, triples: Array, ratios: Array) -> Fit | None:
    """With the products normalised at each time. ``triples`` places each step in the model."""
    model, settings, found = solution.model, solution.target.settings, _Products.of(steps, ratios, solution.target)
    if found is None:
        return None
    rows, episodes, products, last = found.rows, found.episodes, found.products, found.last
    times, triples = steps.times[rows], triples[rows]
    first = times == 0
    # An episode that has ended keeps its last product in the totals of later times.
    ended = np.cumsum(np.bincount(times[last] + 1, products[last]))
    totals = np.maximum(np.bincount(times, products, len(ended)) + ended, 1e-300)

    if settings.gamma == 1:
        q = np.array([model.by_pair(solution.outcomes(later)) for later in solution.values[1 : len(totals)]])
        now, after = times, times + 1
    else:
        q, now, after = model.by_pair(solution.outcomes(solution.values[0]))[None], 0 * times, 0 * times
    outcomes = steps.rewards[rows] + solution.discount[triples] * solution.values[after, model.successor[triples]]
    weights = products / totals[times]
    corrections = (settings.gamma ** np.arange(len(totals)))[times] * weights * (outcomes - q[now, model.pair[triples]])
    by_time = np.bincount(times, corrections, len(totals))
    start_values = solution.values[0, model.source[triples[first]]]
    value = float(start_values.mean() + by_time.sum())

    influence = (start_values - start_values.mean()) / len(last)
    influence += np.bincount(episodes, corrections - weights * by_time[times])
    influence -= products[last] * np.cumsum((by_time / totals)[::-1])[::-1][times[last] + 1]
    deviations = solution.target.weights.signed_total(influence, steps.blocks[rows[first]])
    return _fit(value, deviations, found.moments, solution)


@dataclass
class WeightedCounts:
    """What the estimate needs of steps that cannot be kept. It is linear in the model, which can then come later.

    :param counts: Of the steps, with ``γ^t`` times the product of ratios in the place of the reward
    :param reward: The sum of the rewards under those weights, and ``reward_noise`` its replicates' deviations
    """

    counts: Counts
    reward: float
    reward_noise: Array
    moments: Array
    own: bool
    on_policy: bool

    @classmethod
    def of(cls, steps: Steps, like: Counts, target: Target) -> "WeightedCounts | None":
        ratios = target.ratios(steps, target.stamp(), {})
        found = None if np.isnan(ratios).any() else _Products.of(steps, ratios, target)
        if found is None:
            return None
        steps = steps[found.rows]
        weights = float(target.settings.gamma) ** steps.times * found.products
        reward, noise = weights @ steps.rewards, target.weights.signed_total(weights * steps.rewards, steps.blocks)
        weighted = replace(steps, rewards=weights, terminated=target.discounts(steps) == 0, masks=None)
        counts = Counts(like.n_states, like.n_actions, target.weights)
        counts.add(weighted[(weights > 0) | (steps.times == 0)], target.observation_space, target.action_space)
        counts.trim()
        return cls(counts, float(reward), noise, found.moments, found.own, bool(np.ptp(ratios[found.rows]) < 1e-4))

    def reorder(self, order: Array) -> None:
        self.counts.reorder(order)
        self.reward_noise = self.reward_noise[order]

    def merged(self, other: "WeightedCounts") -> "WeightedCounts":
        """Both, or the one that is the target's own. This one may be changed."""
        if self.own != other.own:
            return self if self.own else other
        self.counts.absorb(other.counts)
        sums = self.reward + other.reward, self.reward_noise + other.reward_noise, self.moments + other.moments
        return WeightedCounts(self.counts, *sums, self.own, self.on_policy and other.on_policy)

    def fit(self, solution: TabularSolution) -> Fit:
        model, counts = solution.model, self.counts
        states, actions, next_states, terminated = counts.triples()
        is_start, last_pair = states == counts.n_states, len(model.pair_state) - 1
        pairs = model.states[model.pair_state] * counts.n_actions + model.pair_action
        q = model.by_pair(solution.outcomes(solution.next_values))
        q = q[np.minimum(np.searchsorted(pairs, states * counts.n_actions + actions), last_pair)]
        reached = solution.values[0, np.minimum(np.searchsorted(model.states, next_states), len(model.states) - 1)]
        errors = ~is_start * (solution.target.settings.gamma * ~terminated * reached - q)
        by_row, n_episodes = errors * counts.mean_rewards() + is_start * reached, counts.counts() @ is_start
        value = float((counts.counts() @ by_row + self.reward) / n_episodes)
        noise = counts.signed_sums(0 * states, 1, by_row - is_start * value, errors)[0] + self.reward_noise
        return _fit(value, noise / n_episodes, self.moments, solution)
