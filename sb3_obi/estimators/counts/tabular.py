"""The estimator for finite spaces: TD's matrix gain on counts, with ratios against observed frequencies."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.core.episodes import Episodes
from sb3_obi.core.guards import (
    MOST_UNENDED,
    MOSTLY_UNSEEN,
    NO_START,
    NO_VARIATION,
    OWN_EPISODES,
    UNENDED,
    Fit,
    Guard,
    Include,
    Pad,
    RareOutcome,
    Unbounded,
)
from sb3_obi.core.policy_on_data import COUNTS as COUNTS
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.counts.fitted_model import Chain, FittedModel
from sb3_obi.estimators.counts.loops import chances_of_surprise
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.policies.base import Context

_LARGEST_STAND_IN_RATIO = 3.0
"""Beyond this ratio of target to behaviour, a tried action is no fair sample of the untried ones."""
_HARMLESS_BIAS = 0.5
"""In standard errors. It costs a 95% interval three points of coverage at most."""
_PRIOR_SAMPLES = 4
"""How many of a pair's own samples its state's pooled variance is worth."""


def _masks_of(model: FittedModel, states: Array) -> Array | None:
    masks = model.counts.masks
    allow_all = np.ones_like(next(iter(masks.values()), ()))
    return np.array([masks.get(state, allow_all) for state in states.tolist()]) if masks else None


def target_probabilities(model: FittedModel, target: Target, states: Array, actions: Array) -> Array:
    """π(a|s), under the masks that each state has had."""
    observations, context = spaces.from_indices(target.observation_space, states), Context(_masks_of(model, states))
    return np.exp(target.log_probs(observations, spaces.from_indices(target.action_space, actions), context))


def target_table(model: FittedModel, target: Target, states: Array) -> Array:
    """The same for every action, as (states, actions)."""
    return target.probabilities(spaces.from_indices(target.observation_space, states), _masks_of(model, states))


def _inclusion_chances(model: FittedModel, probabilities: Array) -> Array:
    """An action that the behaviour takes about as often as the target is missing only by chance.

    Dividing by this chance lets the rare actions that were tried stand in for those that were not
    (Horvitz and Thompson, 1952). It is 1, for no such credit, where the behaviour is unknown or far off.
    """
    behavior = np.exp(model.by_pair(model.log_prob))
    visits = model.visits[model.pair_state]
    behavior = np.maximum(behavior, (model.pair_count - 1) / (2 * visits))
    near = probabilities <= _LARGEST_STAND_IN_RATIO * behavior
    return np.where(near, np.clip(-np.expm1(visits * np.log1p(-np.minimum(behavior, 1))), 1e-300, 1), 1.0)


class Residuals(NamedTuple):
    """If the samples of each pair get weights that add up to 1, the value moves by the weighted sum over the steps of

        of_triples + of_rewards · (r − the triple's mean reward)

    Both are by triple. ``of_rewards`` is how often the target takes the triple's pair, discounted.
    """

    value: float
    of_triples: Array
    of_rewards: Array


class TabularSolution:
    """A target's values in the fitted model P̂, r̂. With ``share`` π̃, the target rescaled over the tried actions:

        V(s) = Σ_a π̃(a|s) Q(s, a),    Q(s, a) = Σ_s′ P̂(s′|s, a) (r̂ + γ V(s′)),    value = Σ_s c(s) V(s)

    c is the distribution of starts. With ν the discounted visits and n a pair's count, replicate j deviates by

        Σ_steps (Wʲ − 1) ν(s) π̃(a|s) / n(s, a) · (r + γ V(s′) − Q(s, a))  +  Σ_starts (Wʲ − 1) (V(s₀) − value) / N

    ``values`` is (1, states), or (horizon + 1, states). ``fallback`` is the value of a state with no tried action.

    :param probabilities: π, by pair
    """

    def __init__(self, model: FittedModel, probabilities: Array, target: Target, episodes: Episodes) -> None:
        self.model, self.probabilities, self.target = model, probabilities, target
        self.n_blocks = episodes.n_blocks
        self._latest: tuple[bytes, Array, Array] = b"", np.zeros(0), np.zeros(0)
        self.extreme_returns = episodes.lowest_return, episodes.highest_return
        self.may_end = not model.continues.all() or episodes.endings.n_taken_for_limit > 0
        gamma, horizon = target.settings.gamma, target.settings.return_horizon
        self.discount = gamma * model.continues

        self.inclusion_chance = _inclusion_chances(model, probabilities)
        self.tried = model.by_state(probabilities)
        self.represented = model.by_state(probabilities / self.inclusion_chance)
        # The actions that were sure to be tried make up what is missing; sharing it with the rest would be biased.
        surest = model.normalized(probabilities * self.inclusion_chance**2)
        share = probabilities / self.inclusion_chance + surest * (1 - self.represented)[model.pair_state]
        self.share = model.normalized(np.maximum(share, 0))
        self.chain = Chain(model, self.share, gamma, horizon)
        all_tried = ((self.tried == 0) | (self.tried > 1 - 1e-9)).all()
        self.literal_chain = self.chain if all_tried else Chain(model, probabilities, gamma, horizon)

        # Where the data end, guess the average value of the states that they do cover.
        covered = model.visits @ (1 - self.chain.leaked[0])
        self.fallback = float(model.visits @ self.chain.known[0] / covered) if covered > 1e-6 else 0.0
        self.values = self.chain.known + self.fallback * self.chain.leaked
        self.next_values = self.values[min(1, len(self.values) - 1)]
        returns = np.concatenate([self.outcomes(self.next_values), self.values[0, self.tried > 0]])
        self.lowest = min(float(returns.min()), episodes.lowest_return)
        self.highest = max(float(returns.max()), episodes.highest_return)
        self.varies = model.reward.any() and not self.highest - self.lowest <= 1e-9 * np.abs(returns).max()
        if not self.varies and target.settings.finite_range:
            (self.lowest, self.highest), self.varies = target.settings.finite_range, True

    def outcomes(self, next_values: Array) -> Array:
        """``r + γV(s′)`` for each triple."""
        return np.asarray(self.model.reward + self.discount * self.model.at_successors(next_values))

    @cached_property
    def variances(self) -> Array:
        """Of each pair's outcomes, about their own mean."""
        model, outcomes = self.model, self.outcomes(self.next_values)
        return model.by_pair((outcomes - model.by_pair(outcomes)[model.pair]) ** 2 + model.reward_variance)

    @cached_property
    def _lost_variances(self) -> Array:
        """Centring on a pair's own mean loses one sample's variance. It is shrunk towards its state's, s̄²:

        σ² = (n s² + k s̄²) / (n − 1 + k),    k = _PRIOR_SAMPLES
        """
        model, n = self.model, self.model.pair_count
        pooled = model.by_state(n * self.variances) / np.maximum(model.by_state(n - 1), 1)
        lost = (n * self.variances + _PRIOR_SAMPLES * pooled[model.pair_state]) / (n - 1 + _PRIOR_SAMPLES)
        lost *= self.inclusion_chance
        # The state's other actions may be far riskier than the target's, so this at most doubles the total.
        visits = self.visits if len(model.start_state) else model.visits
        weights = (visits[model.pair_state] * self.share) ** 2 / n
        return np.asarray(lost * min(1, weights @ self.variances / max(weights @ (lost / n), 1e-300)))

    def _noise(self, outcomes: Array, visits: Array, groups: Array, of_starts: Array) -> Array:
        """The first sum of the class's formula, (groups, B), with each residual times ``√(1 + σ² / (n s²))``.

        An action that was tried with chance p < 1 adds the Horvitz-Thompson variance, ``(1 − p) (Q − V)²``.

        :param outcomes: By triple, summed over the ``visits`` to its state
        """
        model, n = self.model, self.model.pair_count
        q = model.by_pair(outcomes)
        advantage = q - model.by_state(self.share * q)[model.pair_state]
        inclusion = advantage * np.sqrt((1 - self.inclusion_chance) * n)
        # Scale a pair's residuals up to its whole variance. If it has none, move it away from the typical value.
        varies = self.variances > np.square(1e-9 * (self.highest - self.lowest))
        inflation = np.sqrt(1 + varies * self._lost_variances / np.where(varies, n * self.variances, 1))[model.pair]
        away = np.where(model.by_pair(self.outcomes(self.next_values)) < self.fallback, -1, 1)
        offset = inclusion + ~varies * away * visits[model.pair_state] * np.sqrt(self._lost_variances / n)
        weight = (self.share / n)[model.pair]
        residuals = weight * (inflation * (outcomes - q[model.pair]) + offset[model.pair])
        return model.signed_sums(groups, residuals, weight * inflation * visits[model.source], of_starts)

    def fit(self, start: Start | None) -> Fit:
        model, n_starts = self.model, self.model.start_count.sum()
        if start is None and not n_starts:
            return Fit.unbounded(NO_START, self.target.weights.n_columns, self.fallback)
        c, never_met = self.start_vector(start)
        value = float(c @ self.values[0] + never_met * self.fallback)

        occupancy, total_outcomes = self._visited(c)
        visits = occupancy.sum(axis=0)
        if self.target.settings.is_open_ended and occupancy[-1].sum() > MOST_UNENDED:
            return Fit.unbounded(UNENDED, self.target.weights.n_columns, value)
        start_errors = (self.values[0, model.start_state] - value) * (start is None) / max(n_starts, 1)
        deviations = self._noise(total_outcomes, visits, 0 * model.pair, start_errors)[0]
        if start is not None and start.blocks is not None:
            states = np.searchsorted(model.states, spaces.to_indices(self.target.observation_space, start.observations))
            errors = start.probabilities * (self.values[0].take(states, mode="clip") - value)
            deviations = deviations + self.target.weights.signed_total(errors, start.blocks)

        exposure = np.maximum(visits[model.pair_state], 0) * self.share
        unseen = float(c @ self.literal_chain.leaked[0] + never_met)
        guards = self._untried_guards(value, c, never_met, unseen, visits)
        n_effective = float(exposure.sum() ** 2 / max((exposure**2 / model.pair_count).sum(), 1e-300))
        guards += [self._rare_outcome(value, exposure.sum()), self._loops(c, float(deviations.std()))]
        diagnostics = {
            "effective_sample_size": n_effective,
            "unseen_mass": unseen,
            **self._objectives(self.values[0], self.next_values),
        }
        return Fit(value, deviations, self.n_blocks, tuple(guards), diagnostics, estimator=COUNTS)

    def _visited(self, c: Array) -> tuple[Array, Array]:
        """From these starts: the occupancy, and each triple's outcome summed over the visits to its state."""
        if (key := c.tobytes()) != self._latest[0]:
            occupancy = self.chain.occupancy(c)
            rewards = occupancy.sum(axis=0)[self.model.source] * self.model.reward
            self._latest = key, occupancy, rewards + self.discount * self.chain.values_ahead(occupancy, self.values)
        return self._latest[1:]

    def residuals(self, start: Start | None) -> Residuals:
        model, (c, never_met) = self.model, self.start_vector(start)
        occupancy, outcomes = self._visited(c)
        share = self.share[model.pair]
        return Residuals(
            float(c @ self.values[0] + never_met * self.fallback),
            share * (outcomes - model.by_pair(outcomes)[model.pair]),
            share * occupancy.sum(axis=0)[model.source],
        )

    def value_under(self, share: Array, start: Start | None) -> float:
        """Of another policy over the tried pairs."""
        c, never_met = self.start_vector(start)
        settings = self.target.settings
        chain = Chain(self.model, share, settings.gamma, settings.return_horizon)
        return float(c @ chain.known[0] + (c @ chain.leaked[0] + never_met) * self.fallback)

    def start_vector(self, start: Start | None) -> tuple[Array, float]:
        """The chance of starting in each state met, and of starting in any other."""
        model, c = self.model, np.zeros(len(self.model.states))
        if start is None:
            c[model.start_state] = model.start_count / model.start_count.sum()
            return c, 0.0
        states = spaces.to_indices(self.target.observation_space, start.observations)
        met = np.isin(states, model.states)
        np.add.at(c, np.searchsorted(model.states, states[met]), start.probabilities[met])
        return c, float(start.probabilities[~met].sum())

    @cached_property
    def visits(self) -> Array:
        """The discounted number of visits to each state, from the data's own starts."""
        return np.asarray(self.chain.occupancy(self.start_vector(None)[0]).sum(axis=0))

    def _untried_guards(self, value: float, c: Array, never_met: float, unseen: float, visits: Array) -> list[Guard]:
        low, high = self.lowest, self.highest
        stranded = float(c @ self.chain.leaked[0] + never_met)
        if stranded > MOSTLY_UNSEEN:
            return [Unbounded(f"The target soon meets states where the data hold none of its actions. {OWN_EPISODES}")]
        if not self.varies:
            return [Unbounded(NO_VARIATION)]
        if self.may_end:
            low, high = min(low, 0), max(high, 0)
        # Give every untried action the lowest return, then the highest, as far as no other stands in for it.
        untried = visits @ (1 - self.tried)
        part = float(np.clip(visits @ (1 - self.represented) / untried, 0, 1)) if untried > 1e-12 else 1.0
        worst, best = (float(c @ self.literal_chain.known[0]) + unseen * extreme - value for extreme in (low, high))
        dead_end = (
            f"Widened for a {stranded:.2%} chance of reaching a state where none of the target's actions was tried."
        )
        gaps = f"Widened for a {unseen:.2%} chance of taking an action that was never tried in that state."
        below, above = stranded * (self.fallback - low), stranded * (high - self.fallback)
        # The worst and best cases hold the dead ends already, so the reach leaves room for their pad.
        reach = Interval(value + part * worst + below, value + part * best - above)
        return [Pad(below, above, dead_end, for_unseen=True), Include(reach, gaps, for_unseen=True)]

    def _loops(self, c: Array, std_error: float) -> Guard:
        """``pad = Σ_pairs chance of a surprise · |extreme outcome − the state's value|``, less a harmless part."""
        chances = chances_of_surprise(self.model, self.share, c, self.target.settings)
        outcomes = self.outcomes(self.next_values)
        values = self.values[0, self.model.pair_state]
        loss, gain = chances @ (values - outcomes.min()), chances @ (outcomes.max() - values)
        note = f"Widened for a {chances.sum():.2%} chance of looping through actions that were seldom tried."
        return Pad(loss - _HARMLESS_BIAS * std_error, gain - _HARMLESS_BIAS * std_error, note, for_unseen=True)

    def _rare_outcome(self, value: float, length: float) -> Guard:
        """The n samples of the target's actions make ``n / length`` of its episodes, and one more may hold a surprise.

        It may be as large as the range of the episodes' returns, or as any one step's surprise.
        """
        model, outcomes = self.model, self.outcomes(self.next_values)
        surprises = outcomes - model.by_pair(outcomes)[model.pair]
        loss = max(value - self.extreme_returns[0], -surprises.min())
        gain = max(self.extreme_returns[1] - value, surprises.max())
        if max(loss, gain) <= 1e-9 * (self.highest - self.lowest):
            loss, gain = value - self.lowest, self.highest - value
        return RareOutcome(value, max(float(model.pair_count @ (self.share > 0)), 1), loss, gain, length)

    def ensemble(self) -> Ensemble:
        """The value of every state at the start of an episode. States never left get the guess."""
        model, chain = self.model, self.chain

        def noise(next_values: Array) -> Array:
            no_starts = np.zeros(len(model.start_state))
            sums = self._noise(self.outcomes(next_values), np.ones(len(model.states)), model.source, no_starts)
            return np.pad(sums, ((0, len(model.states) - len(sums)), (0, 0)))

        met = np.zeros((len(model.states), self.target.weights.n_columns))
        if chain.horizon is None:
            met = chain.system.solve(noise(self.values[0]))
        for later in self.values[:0:-1]:
            met = noise(later) + met - chain.matrix @ met
        theta = np.full(model.counts.n_states + 1, self.fallback)
        deviations = np.zeros((len(theta), met.shape[1]))
        theta[model.states] = np.where(self.tried > 0, self.values[0], self.fallback)
        deviations[model.states] = met
        return Ensemble.of(theta[:-1], deviations[:-1])

    def objectives(self, theta: Array) -> dict[str, float]:
        values = np.append(theta, self.fallback)[self.model.states]
        return self._objectives(values, values)

    def _objectives(self, values: Array, next_values: Array) -> dict[str, float]:
        model = self.model
        frequencies = self.model.visits / self.model.visits.sum()
        errors = model.by_state(self.share * (model.by_pair(self.outcomes(next_values)) - values[model.pair_state]))
        return {"mspbe": float(frequencies @ errors**2), "neu": float(frequencies**2 @ errors**2)}
