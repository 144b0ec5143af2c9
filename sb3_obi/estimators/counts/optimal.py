"""The optimal value of the fitted model, with guards for the upward bias of a maximum."""

import math
from functools import cached_property

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, Arrays, compiled
from sb3_obi.core.guards import Fit, Include, Pad, RareOutcome, Unbounded
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.episodes import Episodes
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.counts.fitted_model import ROUNDING, FittedModel
from sb3_obi.estimators.counts.loops import RULE_OF_THREE, novelty
from sb3_obi.estimators.counts.tabular import COUNTS, TabularSolution, mean_squared_errors
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.ensemble import Ensemble

_MISSED_BIAS = math.sqrt(2)
"""Where actions tie, the bootstrap finds only √2 − 1 of the bias of a maximum, and so misses √2 times what it finds."""
_REPLICATE_TOLERANCE = 1e-4
"""Replicates are solved to this share of the range of returns. They need less precision, and there are many."""
_SWEEPS_PER_IMPROVEMENT = 31
"""One sweep in this many looks at every action. The others follow only the best, which is far cheaper."""
_MAX_SWEEPS = 1_000_000
"""Planning stops here even if it has not converged, as it may not when gamma is very close to 1."""
_MAXIMUM = "Widened because the best of several noisy actions looks better than it is."
_UNTRIED = "Widened because actions that were seldom or never tried may be better, or worse, than they look."


def check_plannable(settings: Settings, countable: bool) -> None:
    """Raise ValueError unless the target "optimal" can be evaluated with these settings."""
    if not (countable and settings.scheme.has_ensemble and settings.gamma < 1):
        raise ValueError("the target 'optimal' needs finite spaces, gamma below 1 and a bootstrap interval")
    for name in ("method", "step_size", "features", "trace_decay", "estimand"):
        if getattr(settings, name) != getattr(Settings, name):
            raise ValueError(f"the target 'optimal' solves the fitted model, where {name} has no part; leave it out")


class Planner:
    """Finds the optimal values of the fitted model, or of one with the same triples but other chances and rewards."""

    def __init__(self, model: FittedModel, gamma: float) -> None:
        self.model = model
        self.order = np.argsort(model.pair, kind="stable")
        self.discount = gamma * model.continues * model.weight
        self.gamma = gamma
        first_pair = np.searchsorted(model.pair_state, np.arange(len(model.states) + 1))
        first_triple = np.searchsorted(model.pair[self.order], np.arange(len(model.pair_state) + 1))
        self.layout = (first_pair, first_triple, model.successor[self.order])

    def best(
        self,
        reward: Array,
        elsewhere: Array,
        chance: Array | None = None,
        guess: Array | None = None,
        tolerance: float | None = None,
    ) -> tuple[Array, Array]:
        """Return Q* by pair and V* by state.

        :param reward: By triple
        :param elsewhere: The value that each state can get without any tried action
        :param chance: By triple; the fitted model's by default
        :param guess: The values to start from; zero by default
        :param tolerance: The error allowed in the values; only rounding by default
        """
        chance = self.model.chance if chance is None else chance
        values = np.zeros(len(elsewhere)) if guess is None else guess.copy()
        tolerance = tolerance or ROUNDING * np.abs(reward).max()
        rewards = np.bincount(self.model.pair, chance * reward)
        flow = (chance * self.discount)[self.order]
        q = np.empty(len(rewards))
        _iterate(self.layout, flow, rewards, elsewhere, tolerance * (1 - self.gamma) + 1e-300, values, q)
        return q, values


class OptimalSolution:
    """The optimal values of the fitted model, less the bootstrap's estimate of their bias, ``mean_j V*ʲ − V*``.

    The interval also reaches the optimal values of two perturbed models. With n a pair's count, s the standard
    deviation of its outcomes, and m the count of its state's most-tried action, the pair gets:

        optimistic:   the highest return with chance 3/(n + 3) − 3/(m + 3), and a bonus of 2s (1/√n − 1/√m)
        pessimistic:  the lowest return with chance novelty / (3n + 3)
    """

    def __init__(self, model: FittedModel, target: Target, episodes: Episodes) -> None:
        self.model = model
        self.planner = Planner(model, target.settings.gamma)
        self.dead_ends = np.where(model.visits > 0, -np.inf, 0.0)
        self.q, self.values = self.planner.best(model.reward, self.dead_ends)
        greedy = np.zeros(len(self.q))
        by_value = np.lexsort((-self.q, model.pair_state))
        greedy[by_value[np.unique(model.pair_state[by_value], return_index=True)[1]]] = 1
        self.greedy = TabularSolution(model, greedy, target, episodes)
        low, high = self.greedy.lowest, self.greedy.highest

        allowed = [
            model.counts.masks[s].sum() if s in model.counts.masks else model.counts.n_actions for s in model.states
        ]
        untried = model.by_state(np.ones(len(self.q))) < allowed
        # The bootstrap allows for the uncertainty of each state's most-tried action. Others get the excess.
        n, most = model.pair_count, np.zeros(len(model.states))
        np.maximum.at(most, model.pair_state, n)
        most = most[model.pair_state]
        unseen = RULE_OF_THREE / (n + RULE_OF_THREE) - RULE_OF_THREE / (most + RULE_OF_THREE)
        noise = 2 * np.sqrt(self.greedy.variances) * (n**-0.5 - most**-0.5)
        # An untried action may lead to more than was ever seen, so it gets the highest return plus the range again.
        self.ceiling = 2 * high - low
        self.optimistic = self._perturbed(unseen, high, noise, np.where(untried, self.ceiling, -np.inf))
        # Among thinly sampled pairs, the best are those that have shown no bad outcome, and so no spread either.
        self.pessimistic = self._perturbed(novelty(model) / (RULE_OF_THREE * (n + 1)), low, 0, self.dead_ends + low)

    def _perturbed(self, unseen: Array, extreme: float, bonus: Array | float, elsewhere: Array) -> tuple[Array, Array]:
        """Return Q* and V* if each pair has an ``unseen`` chance of an ``extreme`` return, and a ``bonus`` besides."""
        model, seen = self.model, (1 - unseen)[self.model.pair]
        reward = model.reward + (unseen * extreme + bonus)[model.pair] / seen
        return self.planner.best(reward, elsewhere, model.chance * seen, self.values)

    @cached_property
    def _replicates(self) -> tuple[Array, Array]:
        """Q* and V* of each replicate's model. Each is solved in full, so that it chooses its own best actions."""
        model = self.model
        tolerance = _REPLICATE_TOLERANCE * (self.greedy.highest - self.greedy.lowest)
        solutions = []
        for counts, rewards in model.counts.replicates():
            count = counts[model.is_move]
            chance = count / np.bincount(model.pair, count)[model.pair]
            solutions.append(self.planner.best(rewards[model.is_move], self.dead_ends, chance, self.values, tolerance))
        q, values = map(np.array, zip(*solutions, strict=True))
        return q, values

    def fit(self, start: Start | None) -> Fit:
        """Return the optimal value from ``start``, or from the data's own starts."""
        fixed = self.greedy.fit(start)
        if not np.isfinite(fixed.deviations).all():
            return fixed
        c, never_met = self.greedy.start_vector(start)
        replicates = self._replicates[1] @ c
        if start is None:
            errors = (self.values[self.model.start_state] - c @ self.values) / self.model.start_count.sum()
            replicates += self.model.noise(self.greedy.device, 0, 0, errors)
        guards = tuple(guard for guard in fixed.guards if isinstance(guard, RareOutcome | Unbounded))
        extremes = (
            c @ self.pessimistic[1] + never_met * self.greedy.lowest,
            c @ self.optimistic[1] + never_met * self.ceiling,
        )
        return self._guarded(float(c @ self.values), replicates, extremes, fixed).guarded(*guards)

    def q_fit(self, state: int, action: int) -> Fit:
        """Return the fit of ``Q*(state, action)``."""
        model, n_columns = self.model, self.model.counts.weights.n_columns
        pairs = np.flatnonzero((model.states[model.pair_state] == state) & (model.pair_action == action))
        if not len(pairs):
            return Fit.unbounded("This action was never tried in this state.", n_columns)
        pair, low, high = pairs[0], self.greedy.lowest, self.greedy.highest
        value = float(self.q[pair])
        extremes = tuple(q[pair] for q, _ in (self.pessimistic, self.optimistic))
        after = self.greedy.fit(
            Start(spaces.from_indices(self.greedy.target.observation_space, np.array([state])), np.ones(1))
        )
        fit = self._guarded(value, self._replicates[0][:, pair], extremes, after)
        refusals = (guard for guard in after.guards if isinstance(guard, Unbounded))
        return fit.guarded(*refusals, RareOutcome(value, model.pair_count[pair], value - low, high - value))

    @staticmethod
    def _guarded(value: float, replicates: Array, extremes: tuple[float, ...], fixed: Fit) -> Fit:
        """Return a fit without the bias of the maximum, which reaches the pessimistic and optimistic ``extremes``.

        :param fixed: The fit of the greedy policy, taken as fixed. It gives the diagnostics
        """
        bias = max(float(replicates.mean()) - value, 0)
        pessimistic, optimistic = extremes
        # The ends reach `pessimistic` and `optimistic` once the pads have been added.
        guards = (
            Pad(_MISSED_BIAS * bias, bias, _MAXIMUM),
            Include(Interval(pessimistic + _MISSED_BIAS * bias, optimistic - bias), _UNTRIED),
        )
        diagnostics = fixed.diagnostics | {"maximization_bias": bias}
        return Fit(
            value - bias, replicates - replicates.mean(), fixed.n_effective, guards, diagnostics, estimator=COUNTS
        )

    def objectives(self, table: Array) -> dict[str, float]:
        """Return the MSPBE and the NEU of a flat Q-table whose rows end with their maximum."""
        model, rows = self.model, table.reshape(self.model.counts.n_states, -1)[self.model.states]
        errors = model.by_pair(self.greedy.outcomes_under(rows[:, -1])) - rows[model.pair_state, model.pair_action]
        return mean_squared_errors(model.pair_count / model.pair_count.sum(), errors)

    def ensemble(self) -> Ensemble:
        """Return the optimal value of every state. States that were never met get 0."""
        return self.model.ensemble(self.values, (self._replicates[1] - self.values).T, 0.0)


@compiled
def _iterate(
    layout: Arrays, flow: Array, rewards: Array, elsewhere: Array, tolerance: float, values: Array, q: Array
) -> None:
    """Run modified policy iteration (Puterman and Shin, 1978), updating ``values`` and ``q`` in place."""
    first_pair, first_triple, successor = layout
    choice = np.zeros(len(values), np.int64)
    for sweep in range(_MAX_SWEEPS):
        improving, change = sweep % _SWEEPS_PER_IMPROVEMENT == 0, 0.0
        for state in range(len(values)):
            first, last = (
                (first_pair[state], first_pair[state + 1]) if improving else (choice[state], choice[state] + 1)
            )
            best = elsewhere[state]
            choice[state] = -1 if improving else choice[state]
            for pair in range(max(first, 0), last):
                q[pair] = rewards[pair]
                for triple in range(first_triple[pair], first_triple[pair + 1]):
                    q[pair] += flow[triple] * values[successor[triple]]
                if q[pair] > best:
                    best, choice[state] = q[pair], pair
            change = max(change, abs(best - values[state]))
            values[state] = best
        if improving and not change > tolerance:
            return
