"""A target's value from the counts: TD's matrix gain with one feature for each state, and its guards."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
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
from sb3_obi.core.stream.episodes import Episodes
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.counts.fitted_model import ROUNDING, Chain, FittedModel
from sb3_obi.estimators.counts.loops import chances_of_surprise
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.policies.base import Context

_LARGEST_STAND_IN_RATIO = 3.0
"""An action with a larger importance ratio than this is not a fair sample of the actions that were not tried."""
_HARMLESS_BIAS = 0.5
"""A bias of this many standard errors costs a 95% interval at most three points of coverage, so it is not padded."""
_PRIOR_SAMPLES = 4
"""How many of a pair's own samples the pooled variance of its state is worth."""


def _masks_of(model: FittedModel, states: Array) -> Array | None:
    masks = model.counts.masks
    allow_all = np.ones_like(next(iter(masks.values()), ()))
    return np.array([masks.get(state, allow_all) for state in states.tolist()]) if masks else None


def target_probabilities(model: FittedModel, target: Target) -> Array:
    """Return π(a|s) for each tried pair, under the action mask of its state."""
    states = model.states[model.pair_state]
    observations = spaces.from_indices(target.observation_space, states)
    actions = spaces.from_indices(target.action_space, model.pair_action)
    return np.exp(target.log_probs(observations, actions, Context(_masks_of(model, states))))


def target_table(model: FittedModel, target: Target, states: Array) -> Array:
    """Return π(a|s) for every action in these states, (states, actions), under their action masks."""
    return target.probabilities(spaces.from_indices(target.observation_space, states), _masks_of(model, states))


def mean_squared_errors(frequencies: Array, errors: Array) -> dict[str, float]:
    """Return the MSPBE and the NEU for one-hot features, from each feature's frequency and mean TD error."""
    return {"mspbe": float(frequencies @ errors**2), "neu": float(frequencies**2 @ errors**2)}


def _inclusion_chances(model: FittedModel, probabilities: Array) -> Array:
    """Return the chance that each pair had of being tried at least once.

    Dividing by it lets the rare actions that were tried stand in for those that were not (Horvitz and Thompson, 1952).
    It is taken as 1, which gives no such credit, where the behaviour is unknown or far from the target.
    """
    behavior = np.exp(model.by_pair(model.log_prob))
    visits = model.visits[model.pair_state]
    behavior = np.maximum(behavior, (model.pair_count - 1) / (2 * visits))
    near = probabilities <= _LARGEST_STAND_IN_RATIO * behavior
    return np.where(near, np.clip(-np.expm1(visits * np.log1p(-np.minimum(behavior, 1))), 1e-300, 1), 1.0)


class Residuals(NamedTuple):
    """The TD errors, each times the target's discounted visits to its pair.

    If each pair's steps get weights that add up to 1, ``value`` moves by the weighted sum over all steps of

        of_triples + of_rewards · (r − the triple's mean reward)

    Both arrays are by triple. ``of_rewards`` is the discounted number of times that the target takes the pair.
    """

    value: float
    of_triples: Array
    of_rewards: Array


class TabularSolution:
    """A target's values in the fitted model P̂, r̂. With ``share`` π̃, which is the target rescaled over tried actions:

        V(s) = Σ_a π̃(a|s) Q(s, a),    Q(s, a) = Σ_s′ P̂(s′|s, a) (r̂ + γ V(s′)),    value = cᵀV

    V is the solution of TD's system ``A θ = b`` (see ``Chain``), and c is the distribution of starts. Under the matrix
    gain, replicate j moves the value by ``cᵀA⁻¹ Σ (Wʲ − 1) (b_t − A_t V)``. Here ``ν = A⁻ᵀc`` is the discounted visits,
    so one more solve serves every replicate. With n a pair's count and N the number of starts, the deviation is

        Σ_steps (Wʲ − 1) ν(s) π̃(a|s) / n(s, a) · (r + γ V(s′) − Q(s, a))  +  Σ_starts (Wʲ − 1) (V(s₀) − value) / N

    ``outcomes`` is ``r̂ + γ V(s′)`` by triple. ``lowest`` and ``highest`` span the observed returns and fitted values.

    :param probabilities: π(a|s), by pair
    """

    def __init__(self, model: FittedModel, probabilities: Array, target: Target, episodes: Episodes) -> None:
        self.model, self.probabilities, self.target = model, probabilities, target
        self.device = target.settings.device
        self.n_blocks = episodes.n_blocks
        self.extreme_returns = episodes.lowest_return, episodes.highest_return
        self.may_end = not model.continues.all() or episodes.endings.n_taken_for_limit > 0
        self.discount = target.settings.gamma * model.continues
        self._latest: tuple[bytes, Array, Array] = b"", np.zeros(0), np.zeros(0)

        self.inclusion_chance = _inclusion_chances(model, probabilities)
        self.tried = model.by_state(probabilities)
        self.represented = model.by_state(probabilities / self.inclusion_chance)
        # What is still missing goes to the actions that were sure to be tried. Any other split would be biased.
        surest = model.normalized(probabilities * self.inclusion_chance**2)
        share = probabilities / self.inclusion_chance + surest * (1 - self.represented)[model.pair_state]
        self.share = model.normalized(np.maximum(share, 0))
        self.chain = self.chain_of(self.share)
        all_tried = ((self.tried == 0) | (self.tried > 1 - ROUNDING)).all()
        self.unscaled_chain = self.chain if all_tried else self.chain_of(probabilities)

        self.values, self.fallback = self.chain.values, self.chain.fallback
        self.outcomes = self.outcomes_under(self.values[min(1, len(self.values) - 1)])
        returns = np.concatenate([self.outcomes, self.values[0, self.tried > 0]])
        self.lowest = min(float(returns.min()), episodes.lowest_return)
        self.highest = max(float(returns.max()), episodes.highest_return)
        self.varies = model.reward.any() and not self.highest - self.lowest <= ROUNDING * np.abs(returns).max()
        if not self.varies and target.settings.finite_range:
            self.lowest, self.highest = target.settings.finite_range
            self.varies = True

    def chain_of(self, share: Array) -> Chain:
        """Return TD's system for a policy that takes each tried pair with chance ``share``."""
        return Chain(self.model, share, self.target.settings.gamma, self.target.settings.return_horizon)

    def outcomes_under(self, next_values: Array) -> Array:
        """Return ``r̂ + γ V(s′)`` for each triple, with these values as V."""
        return np.asarray(self.model.reward + self.discount * self.model.completed(next_values[self.model.successor]))

    @cached_property
    def variances(self) -> Array:
        """The variance of each pair's outcomes about their own mean."""
        return self.model.by_pair(self.model.centred(self.outcomes) ** 2 + self.model.reward_variance)

    @cached_property
    def visits(self) -> Array:
        """The discounted number of visits to each state, from the data's own starts."""
        return np.asarray(self._visited(self.model.start_distribution)[0].sum(axis=0))

    @cached_property
    def _lost_variances(self) -> Array:
        """A guess at the one sample's variance that each pair loses by being centred on its own mean.

        It is the pair's own variance s², shrunk towards the pooled variance s̄² of its state:

            σ² = (n s² + k s̄²) / (n − 1 + k),    k = _PRIOR_SAMPLES
        """
        model, n = self.model, self.model.pair_count
        pooled = model.by_state(n * self.variances) / np.maximum(model.by_state(n - 1), 1)
        lost = (n * self.variances + _PRIOR_SAMPLES * pooled[model.pair_state]) / (n - 1 + _PRIOR_SAMPLES)
        lost *= self.inclusion_chance
        # The state's other actions may be far riskier than the target's, so the guess may at most double the variance.
        visits = self.visits if len(model.start_state) else model.visits
        weights = (visits[model.pair_state] * self.share) ** 2 / n
        return np.asarray(lost * min(1, weights @ self.variances / max(weights @ (lost / n), 1e-300)))

    def _step_terms(self, outcomes: Array, visits: Array) -> tuple[Array, Array]:
        """Return the terms of the sum over steps in the class's formula, as ``FittedModel.noise`` takes them.

        Each residual is stretched by ``√(1 + σ² / (n s²))`` for its pair's lost variance. An action that was tried with
        chance p < 1 also adds the Horvitz-Thompson variance, ``(1 − p) (Q − V)²``.

        :param outcomes: Each triple's outcome, summed over the ``visits`` to its state
        """
        model, n = self.model, self.model.pair_count
        q = model.by_pair(outcomes)
        advantage = q - model.by_state(self.share * q)[model.pair_state]
        inclusion = advantage * np.sqrt((1 - self.inclusion_chance) * n)
        # A pair without spread has no residual to stretch, so it gets one that points away from the average value.
        varies = self.variances > np.square(ROUNDING * (self.highest - self.lowest))
        stretch = np.sqrt(1 + varies * self._lost_variances / np.where(varies, n * self.variances, 1))[model.pair]
        away = np.where(model.by_pair(self.outcomes) < self.fallback, -1, 1)
        offset = inclusion + ~varies * away * visits[model.pair_state] * np.sqrt(self._lost_variances / n)
        weight = (self.share / n)[model.pair]
        residuals = weight * (stretch * (outcomes - q[model.pair]) + offset[model.pair])
        return residuals, weight * stretch * visits[model.source]

    def fit(self, start: Start | None) -> Fit:
        """Return the value from ``start``, or from the data's own starts, with its deviations and guards."""
        model, weights = self.model, self.target.weights
        n_starts = model.start_count.sum()
        if start is None and not n_starts:
            return Fit.unbounded(NO_START, weights.n_columns, self.fallback)
        c, never_met = self.start_vector(start)
        value = self.value_in(self.chain, start)

        occupancy, total_outcomes = self._visited(c)
        visits = occupancy.sum(axis=0)
        if self.target.settings.is_open_ended and occupancy[-1].sum() > MOST_UNENDED:
            return Fit.unbounded(UNENDED, weights.n_columns, value)
        of_starts = (self.values[0, model.start_state] - value) / n_starts if start is None else 0
        deviations = model.noise(self.device, *self._step_terms(total_outcomes, visits), of_starts)
        if start is not None and start.blocks is not None:
            states = np.searchsorted(model.states, spaces.to_indices(self.target.observation_space, start.observations))
            errors = start.probabilities * (self.values[0].take(states, mode="clip") - value)
            deviations = deviations + weights.signed_total(errors, start.blocks)

        exposure = np.maximum(visits[model.pair_state], 0) * self.share
        unseen = float(c @ self.unscaled_chain.leaked[0] + never_met)
        guards = self._untried_guards(value, c, never_met, unseen, visits)
        guards += [self._rare_outcome(value, exposure.sum()), self._loops(c, float(deviations.std()))]
        diagnostics = {
            "effective_sample_size": float(exposure.sum() ** 2 / max((exposure**2 / model.pair_count).sum(), 1e-300)),
            "unseen_mass": unseen,
            **self._objectives(self.values[0], self.outcomes),
        }
        return Fit(value, deviations, self.n_blocks, tuple(guards), diagnostics, estimator=COUNTS)

    def _visited(self, c: Array) -> tuple[Array, Array]:
        """Return the occupancy from the starts c, and each triple's outcome summed over the visits to its state.

        The latest result is cached, as one estimate needs it several times.
        """
        if (key := c.tobytes()) != self._latest[0]:
            occupancy = self.chain.occupancy(c)
            rewards = occupancy.sum(axis=0)[self.model.source] * self.model.reward
            self._latest = key, occupancy, rewards + self.discount * self.chain.values_ahead(occupancy)
        return self._latest[1:]

    def residuals(self, start: Start | None) -> Residuals:
        """Return the weighted TD errors for the value from ``start``."""
        model = self.model
        occupancy, outcomes = self._visited(self.start_vector(start)[0])
        share = self.share[model.pair]
        of_rewards = share * occupancy.sum(axis=0)[model.source]
        return Residuals(self.value_in(self.chain, start), share * model.centred(outcomes), of_rewards)

    def value_in(self, chain: Chain, start: Start | None) -> float:
        """Return the value from ``start`` of the chain's policy, with this target's guess for where the data end."""
        c, never_met = self.start_vector(start)
        return float(c @ chain.known[0] + (c @ chain.leaked[0] + never_met) * self.fallback)

    def start_vector(self, start: Start | None) -> tuple[Array, float]:
        """Return the chance of starting in each state that was met, and the chance of starting in any other."""
        model = self.model
        if start is None:
            return model.start_distribution, 0.0
        states = spaces.to_indices(self.target.observation_space, start.observations)
        met = np.isin(states, model.states)
        c = np.zeros(len(model.states))
        np.add.at(c, np.searchsorted(model.states, states[met]), start.probabilities[met])
        return c, float(start.probabilities[~met].sum())

    def _untried_guards(self, value: float, c: Array, never_met: float, unseen: float, visits: Array) -> list[Guard]:
        """Return the guards for untried actions, and for *dead ends*: states with no tried action of the target's."""
        stranded = float(c @ self.chain.leaked[0] + never_met)
        if stranded > MOSTLY_UNSEEN:
            return [Unbounded(f"The target soon meets states where the data hold none of its actions. {OWN_EPISODES}")]
        if not self.varies:
            return [Unbounded(NO_VARIATION)]
        low, high = (min(self.lowest, 0), max(self.highest, 0)) if self.may_end else (self.lowest, self.highest)
        # Give every untried action the lowest return, then the highest, as far as no tried one stands in for it.
        untried = visits @ (1 - self.tried)
        part = float(np.clip(visits @ (1 - self.represented) / untried, 0, 1)) if untried > ROUNDING else 1.0
        worst, best = (float(c @ self.unscaled_chain.known[0]) + unseen * extreme - value for extreme in (low, high))
        dead_end = (
            f"Widened for a {stranded:.2%} chance of reaching a state where none of the target's actions was tried."
        )
        gaps = f"Widened for a {unseen:.2%} chance of taking an action that was never tried in that state."
        below, above = stranded * (self.fallback - low), stranded * (high - self.fallback)
        # The worst and best cases already include the dead ends, so their pad is taken off the reach.
        reach = Interval(value + part * worst + below, value + part * best - above)
        return [Pad(below, above, dead_end, for_unseen=True), Include(reach, gaps, for_unseen=True)]

    def _loops(self, c: Array, std_error: float) -> Guard:
        """Return the pad for loops: each pair's chance of a new outcome, times the distance to the extreme outcome."""
        chances = chances_of_surprise(self.model, self.share, c, self.target.settings)
        values = self.values[0, self.model.pair_state]
        loss, gain = chances @ (values - self.outcomes.min()), chances @ (self.outcomes.max() - values)
        note = f"Widened for a {chances.sum():.2%} chance of looping through actions that were seldom tried."
        return Pad(loss - _HARMLESS_BIAS * std_error, gain - _HARMLESS_BIAS * std_error, note, for_unseen=True)

    def _rare_outcome(self, value: float, length: float) -> Guard:
        """Return the rule of three over the samples of the target's actions, of which an episode uses ``length``.

        The unseen outcome may be as far off as the extreme returns, or as the largest TD error of any step.
        """
        errors = self.model.centred(self.outcomes)
        loss = max(value - self.extreme_returns[0], -errors.min())
        gain = max(self.extreme_returns[1] - value, errors.max())
        if max(loss, gain) <= ROUNDING * (self.highest - self.lowest):
            loss, gain = value - self.lowest, self.highest - value
        return RareOutcome(value, max(float(self.model.pair_count @ (self.share > 0)), 1), loss, gain, length)

    def ensemble(self) -> Ensemble:
        """Return every state's value at the start of an episode. States that were never left get ``fallback``."""
        model, chain = self.model, self.chain

        def noise(next_values: Array) -> Array:
            terms = self._step_terms(self.outcomes_under(next_values), np.ones(len(model.states)))
            return model.noise(self.device, *terms, by_state=True)

        deviations = np.zeros((len(model.states), self.target.weights.n_columns))
        if chain.horizon is None:
            deviations = chain.system.solve(noise(self.values[0]))
        for later in self.values[:0:-1]:
            deviations = noise(later) + deviations - chain.matrix @ deviations
        return model.ensemble(np.where(self.tried > 0, self.values[0], self.fallback), deviations, self.fallback)

    def objectives(self, theta: Array) -> dict[str, float]:
        """Return the MSPBE and the NEU of θ, which has a value for every state of the space."""
        values = np.append(theta, self.fallback)[self.model.states]
        return self._objectives(values, self.outcomes_under(values))

    def _objectives(self, values: Array, outcomes: Array) -> dict[str, float]:
        model = self.model
        errors = model.by_state(self.share * (model.by_pair(outcomes) - values[model.pair_state]))
        return mean_squared_errors(model.visits / model.visits.sum(), errors)
