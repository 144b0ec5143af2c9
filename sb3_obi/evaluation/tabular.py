"""The estimator for finite spaces: TD's matrix gain on counts, with ratios against observed frequencies."""

from functools import cached_property

import numpy as np

from sb3_obi import spaces
from sb3_obi.arrays import Array
from sb3_obi.evaluation.episodes import Episodes
from sb3_obi.evaluation.fitted_model import Chain, FittedModel
from sb3_obi.evaluation.guards import NO_START, NO_VARIATION, Fit, Guard, Include, Pad, RareOutcomes, Unbounded
from sb3_obi.evaluation.loops import chances_of_surprise
from sb3_obi.evaluation.solution import Start
from sb3_obi.evaluation.target import Target
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.policies.base import Context

_MOSTLY_UNSEEN = 0.9
_LARGEST_STAND_IN_RATIO = 3.0


def target_probabilities(model: FittedModel, target: Target, states: Array, actions: Array) -> Array:
    """π(a|s), under the masks that each state has had."""
    masks, context = model.counts.masks, Context()
    if masks:
        allow_all = np.ones_like(next(iter(masks.values())))
        context = Context(action_masks=np.array([masks.get(state, allow_all) for state in states.tolist()]))
    observations = spaces.from_indices(target.observation_space, states)
    return np.exp(target.log_probs(observations, spaces.from_indices(target.action_space, actions), context))


def _chance_of_being_tried(model: FittedModel, probabilities: Array) -> Array:
    """An action that the behaviour takes about as often as the target is missing only by chance.

    Dividing by this chance lets the rare actions that were tried stand in for those that were not
    (Horvitz and Thompson, 1952). It is 1, for no such credit, where the behaviour is unknown or far off.
    """
    behavior = np.exp(model.by_pair(model.log_prob))
    visits = model.visits[model.pair_state]
    behavior = np.maximum(behavior, (model.pair_count - 1) / (2 * visits))
    near = probabilities <= _LARGEST_STAND_IN_RATIO * behavior
    return np.where(near, np.clip(-np.expm1(visits * np.log1p(-np.minimum(behavior, 1))), 1e-300, 1), 1.0)


def _normalized(model: FittedModel, of_pairs: Array) -> Array:
    totals = model.by_state(of_pairs)
    return np.asarray(of_pairs / np.where(totals > 0, totals, 1)[model.pair_state])


class TabularSolution:
    """A target's values, with its probabilities rescaled over the actions tried in each state."""

    def __init__(self, model: FittedModel, probabilities: Array, target: Target, episodes: Episodes) -> None:
        self.model, self.probabilities, self.target = model, probabilities, target
        self.n_blocks = episodes.n_blocks
        self.may_end = not model.continues.all() or episodes.endings.n_taken_for_limit > 0
        gamma, horizon = target.settings.gamma, target.settings.return_horizon
        self.discount = gamma * model.continues

        self.tried_by_chance = _chance_of_being_tried(model, probabilities)
        self.tried = model.by_state(probabilities)
        self.represented = model.by_state(probabilities / self.tried_by_chance)
        # The actions that were sure to be tried make up what is missing; sharing it with the rest would be biased.
        surest = _normalized(model, probabilities * self.tried_by_chance**2)
        share = probabilities / self.tried_by_chance + surest * (1 - self.represented)[model.pair_state]
        self.share = _normalized(model, np.maximum(share, 0))
        self.chain = Chain(model, self.share, gamma, horizon)
        all_tried = ((self.tried == 0) | (self.tried > 1 - 1e-9)).all()
        self.literal_chain = self.chain if all_tried else Chain(model, probabilities, gamma, horizon)

        # Where the data end, guess the average value of the states that they do cover.
        covered = model.visits @ (1 - self.chain.leaked[0])
        self.guess = float(model.visits @ self.chain.known[0] / covered) if covered > 1e-6 else 0.0
        self.values = self.chain.known + self.guess * self.chain.leaked
        self.next_values = self.values[min(1, len(self.values) - 1)]
        returns = np.concatenate([self.outcomes(self.next_values), self.values[0, self.tried > 0]])
        self.lowest = min(float(returns.min()), episodes.lowest_return)
        self.highest = max(float(returns.max()), episodes.highest_return)

    def outcomes(self, next_values: Array) -> Array:
        """``r + γV(s′)`` for each triple."""
        return np.asarray(self.model.reward + self.discount * self.model.at_successors(next_values))

    @cached_property
    def variances(self) -> Array:
        """Of each pair's outcomes, about their own mean."""
        model, outcomes = self.model, self.outcomes(self.next_values)
        return model.by_pair((outcomes - model.by_pair(outcomes)[model.pair]) ** 2 + model.reward_variance)

    @cached_property
    def _hidden_variances(self) -> Array:
        """A pair's own mean hides one step's worth of its variance. While n is small, its state helps to guess it."""
        model, n = self.model, self.model.pair_count
        pooled = model.by_state(n * self.variances) / np.maximum(model.by_state(n - 1), 1)
        hidden = (n * self.variances + 4 * pooled[model.pair_state]) / (n + 3) * self.tried_by_chance
        # The state's other actions may be far riskier than the target's, so this at most doubles the total.
        visits = self.visits(None) if len(model.start_state) else model.visits
        weights = (visits[model.pair_state] * self.share) ** 2 / n
        return np.asarray(hidden * min(1, weights @ self.variances / max(weights @ (hidden / n), 1e-300)))

    def _noise(self, outcomes: Array, visits: Array, groups: Array, of_starts: Array) -> Array:
        """Each step's part in the error: its outcome against its action's mean, and the luck of a rare action.

        :param outcomes: By triple, summed over the ``visits`` to its state
        """
        model, n = self.model, self.model.pair_count
        q = model.by_pair(outcomes)
        advantage = q - model.by_state(self.share * q)[model.pair_state]
        luck = advantage * np.sqrt((1 - self.tried_by_chance) * n)
        # Scale a pair's residuals up to its whole variance. If it has none, move it away from the typical value.
        varies = self.variances > np.square(1e-9 * (self.highest - self.lowest))
        stretch = np.sqrt(1 + varies * self._hidden_variances / np.where(varies, n * self.variances, 1))[model.pair]
        away = np.where(model.by_pair(self.outcomes(self.next_values)) < self.guess, -1, 1)
        offset = luck + ~varies * away * visits[model.pair_state] * np.sqrt(self._hidden_variances / n)
        weight = (self.share / n)[model.pair]
        residuals = weight * (stretch * (outcomes - q[model.pair]) + offset[model.pair])
        return model.signed_sums(groups, residuals, weight * stretch * visits[model.source], of_starts)

    def fit(self, start: Start | None) -> Fit:
        model, n_starts = self.model, self.model.start_count.sum()
        if start is None and not n_starts:
            return Fit.unbounded(NO_START, self.target.weights.n_columns, self.guess)
        c, never_met = self.start_vector(start)
        value = float(c @ self.values[0] + never_met * self.guess)

        visits, total_outcomes = np.zeros(len(c)), np.zeros(len(model.pair))
        for present, later in self.chain.visits(c, self.values):
            visits += present
            total_outcomes += present[model.source] * self.outcomes(later)
        start_errors = (self.values[0, model.start_state] - value) * (start is None) / max(n_starts, 1)
        deviations = self._noise(total_outcomes, visits, 0 * model.pair, start_errors)[0]

        exposure = np.maximum(visits[model.pair_state], 0) * self.share
        unseen = float(c @ self.literal_chain.leaked[0] + never_met)
        guards = self._untried_guards(value, c, never_met, unseen, visits)
        guards += self._rare_outcomes(value, exposure, model.by_pair(total_outcomes) * self.share)
        guards.append(self._loops(c, float(deviations.std())))
        if start is None:
            met = self.values[0, model.visits > 0]
            guards.append(RareOutcomes.worst(value, n_starts, 1.0, value - met.min(), met.max() - value))
        diagnostics = {
            "effective_sample_size": float(exposure.sum() ** 2 / max((exposure**2 / model.pair_count).sum(), 1e-300)),
            "unseen_mass": unseen,
            **self._objectives(self.values[0], self.next_values),
        }
        # The spread may rest on a few rarely tried pairs (Satterthwaite, 1946).
        parts = exposure**2 / model.pair_count * (self.variances + self._hidden_variances / model.pair_count)
        freedom = max(parts.sum(), deviations.var()) ** 2 / max((parts**2 / model.pair_count).sum(), 1e-300)
        return Fit(value, deviations, min(self.n_blocks, 2 + freedom), tuple(guards), diagnostics)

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

    def visits(self, start: Start | None) -> Array:
        """The discounted number of visits to each state."""
        return np.asarray(sum(present for present, _ in self.chain.visits(self.start_vector(start)[0], self.values)))

    def _untried_guards(self, value: float, c: Array, never_met: float, unseen: float, visits: Array) -> list[Guard]:
        low, high = self.lowest, self.highest
        stranded = float(c @ self.chain.leaked[0] + never_met)
        if stranded > _MOSTLY_UNSEEN:
            return [Unbounded("The target soon reaches states where the data hold none of its actions.")]
        if high - low <= 1e-9 * max(abs(low), abs(high)) or not self.model.reward.any():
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
        return [
            Pad(stranded * (self.guess - low), stranded * (high - self.guess), dead_end),
            Include(Interval(value + part * worst, value + part * best), gaps),
        ]

    def _loops(self, c: Array, std_error: float) -> Guard:
        """A surprise may be as good or as bad as any outcome. Half a standard error of it does no harm."""
        chances = chances_of_surprise(self.model, self.share, c, self.target.settings)
        outcomes, values = self.outcomes(self.next_values), self.values[0, self.model.pair_state]
        losses, gains = chances * (values - outcomes.min()), chances * (outcomes.max() - values)
        note = f"Widened for a {chances.sum():.2%} chance of looping through actions that were seldom tried."
        return Pad(losses.sum() - std_error / 2, gains.sum() - std_error / 2, note)

    def _rare_outcomes(self, value: float, exposure: Array, total_q: Array) -> list[Guard]:
        """A surprise as large as any return, anywhere; or one of the usual size where the data are thinnest."""
        model = self.model
        q = total_q / np.where(exposure > 0, exposure, 1)
        outcomes = self.outcomes(self.next_values)
        surprises = outcomes - model.by_pair(outcomes)[model.pair]
        weight = (exposure / model.pair_count)[model.pair]

        def usual_size(side: int, largest: Array) -> Array:
            effects = weight * np.maximum(side * surprises, 0)
            total = max(model.count @ effects, 1e-150)
            n_seen = total**2 / max(model.count @ effects**2, 1e-300)
            return np.asarray(
                np.clip(model.count @ (effects * side * surprises) / total / 2, largest / n_seen, largest)
            )

        stays = model.by_state(self.share * model.by_pair(self.discount * (model.source == model.successor)))
        repeats = np.minimum(self.share * (1 / np.maximum(1 - stays, 1e-12) - 1)[model.pair_state], exposure)
        n_used = max(model.pair_count @ (self.share > 0), 1)
        sizes = usual_size(-1, q - self.lowest), usual_size(1, self.highest - q)
        return [
            RareOutcomes.worst(value, model.pair_count, exposure, *sizes, repeats),
            RareOutcomes.worst(value, n_used, exposure.sum(), value - self.lowest, self.highest - value),
        ]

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
        theta = np.full(model.counts.n_states + 1, self.guess)
        deviations = np.zeros((len(theta), met.shape[1]))
        theta[model.states], deviations[model.states] = np.where(self.tried > 0, self.values[0], self.guess), met
        return Ensemble.of(theta[:-1], deviations[:-1])

    def objectives(self, theta: Array) -> dict[str, float]:
        values = np.append(theta, self.guess)[self.model.states]
        return self._objectives(values, values)

    def _objectives(self, values: Array, next_values: Array) -> dict[str, float]:
        model, frequencies = self.model, self.model.visits / self.model.visits.sum()
        errors = model.by_state(self.share * (model.by_pair(self.outcomes(next_values)) - values[model.pair_state]))
        return {"mspbe": float(frequencies @ errors**2), "neu": float(frequencies**2 @ errors**2)}
