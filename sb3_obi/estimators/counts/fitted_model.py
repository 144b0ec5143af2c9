"""The Markov model that the counts describe, and TD's linear system for a policy in it."""

import numpy as np
from scipy import sparse

from sb3_obi.common.arrays import Array, Arrays, compiled
from sb3_obi.core.methods import Sample, td
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.systems import SparseSystem

ROUNDING = 1e-9
"""A relative difference below this is taken for rounding error."""


class FittedModel:
    """The counts as arrays over the *states* met, the (state, action) *pairs* tried, and the *triples* seen.

    By triple:

    - ``source`` and ``successor`` index ``states``, and ``pair`` indexes the pairs.
    - ``count``, ``reward``, ``reward_variance`` and ``log_prob`` summarise its steps.
    - ``chance`` is its share of its pair's steps.
    - ``continues`` is whether the episode went on, and ``blind`` whether the successor is unknown.
    - ``weight`` lets the known successors of a pair stand in for its unknown ones. It is 1 if all are known.

    By pair, there are ``pair_state``, ``pair_action``, ``pair_count`` and ``frequency``, its share of its state's
    ``visits``. By distinct start, there are ``start_state`` and ``start_count``.
    """

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        states, actions, next_states, terminated = counts.triples()
        move = self.is_move = states < counts.n_states
        self.states = np.union1d(states[move], next_states)
        self.source = np.searchsorted(self.states, states[move])
        self.successor = np.searchsorted(self.states, next_states[move])
        self.blind = next_states[move] == counts.n_states
        self.continues = ~terminated[move] | self.blind
        self.reward = counts.mean_rewards()[move]
        self.reward_variance = counts.reward_variances()[move]
        self.log_prob = counts.mean_log_probs()[move]

        pairs, self.pair = np.unique(self.source * counts.n_actions + actions[move], return_inverse=True)
        self.pair_state, self.pair_action = np.divmod(pairs, counts.n_actions)
        # A step that may or may not have ended its episode counts only if its pair has no other.
        has_others = np.bincount(self.pair)[self.pair] > 1
        self.count = np.where(terminated[move] & self.blind & has_others, ROUNDING, counts.counts()[move])
        self.pair_count = np.bincount(self.pair, self.count)
        self.chance = self.count / self.pair_count[self.pair]
        self.visits = self.by_state(self.pair_count)
        self.frequency = self.normalized(self.pair_count)

        # If a pair has no known successor, its steps lead to the extra state, which has never been left.
        known = self.by_pair(self.continues & ~self.blind)[self.pair]
        going_on = self.by_pair(self.continues)[self.pair]
        stands_in = self.continues & (known > 0)
        self.weight = np.where(stands_in, ~self.blind * going_on / np.where(stands_in, known, 1), 1.0)

        self.start_state = np.searchsorted(self.states, next_states[~move])
        self.start_count = counts.counts()[~move]

    @property
    def start_distribution(self) -> Array:
        """The share of the episodes that began in each state."""
        return np.bincount(self.start_state, self.start_count / self.start_count.sum(), len(self.states))

    def triples_of(self, keys: Array) -> Array:
        """Return the index of the triple for each of these ``triple_keys``, which must all have been counted."""
        return np.asarray((np.cumsum(self.is_move) - 1)[self.counts.rows(keys)])

    def by_pair(self, of_triples: Array) -> Array:
        """Return the mean over each pair's steps."""
        return np.bincount(self.pair, self.chance * of_triples)

    def centred(self, of_triples: Array) -> Array:
        """Return each triple's number less the mean of its pair."""
        return np.asarray(of_triples - self.by_pair(of_triples)[self.pair])

    def completed(self, of_triples: Array) -> Array:
        """Fill in numbers that depend on the successor where that is unknown.

        Each pair then has the mean of its known successors, and the larger spread that comes of knowing only those.
        """
        if not self.blind.any():
            return of_triples
        going_on = np.maximum(self.by_pair(self.continues), 1e-300)
        mean = (self.by_pair(self.continues * self.weight * of_triples) / going_on)[self.pair]
        return np.asarray(mean + self.weight * (of_triples - mean))

    def by_state(self, of_pairs: Array) -> Array:
        """Return the sum over each state's pairs."""
        return np.bincount(self.pair_state, of_pairs, len(self.states))

    def normalized(self, of_pairs: Array) -> Array:
        """Scale the numbers to sum to one over each state's pairs, unless they are all zero."""
        totals = self.by_state(of_pairs)
        return np.asarray(of_pairs / np.where(totals > 0, totals, 1)[self.pair_state])

    def noise(
        self,
        device: str,
        residuals: Array | float,
        reward_scale: Array | float,
        of_starts: Array | float = 0,
        by_state: bool = False,
    ) -> Array:
        """Return each replicate's ``Σ (W − 1) (residual + reward_scale · (r − mean r))`` over all steps, (B,).

        :param device: Where the sums are worked out
        :param residuals: By triple, as is ``reward_scale``
        :param of_starts: The residual of each distinct start
        :param by_state: Return a sum for each state's steps, (states, B)
        """
        of_rows, of_rewards = np.zeros((2, len(self.is_move)))
        of_rows[self.is_move], of_rows[~self.is_move] = residuals, of_starts
        of_rewards[self.is_move] = reward_scale
        groups = np.zeros(len(self.is_move), np.int64)
        if not by_state:
            return np.asarray(self.counts.signed_sums(groups, 1, of_rows, of_rewards, device)[0])
        groups[self.is_move] = self.source
        return self.counts.signed_sums(groups, len(self.states), of_rows, of_rewards, device)

    def ensemble(self, values: Array, deviations: Array, elsewhere: float) -> Ensemble:
        """Spread the values and deviations of the states met over the whole space. Other states get ``elsewhere``."""
        theta = np.full(self.counts.n_states + 1, elsewhere)
        spread = np.zeros((len(theta), deviations.shape[1]))
        theta[self.states], spread[self.states] = values, deviations
        return Ensemble.of(theta[:-1], spread[:-1])


class Chain:
    """TD's system ``A θ = b`` for a policy that takes each tried pair with chance ``share``, and its solution.

    The features φ are one-hot over the states, so θ holds the states' values. Each triple is one TD observation. Its
    importance ratio is taken against the observed frequency of its action, and it is weighted by its share of its
    state's steps. The sums are then the Bellman equation of the fitted model:

        A = Σ ρ φ (φ − γ φ′)ᵀ = I − γ P̂,    b = Σ ρ φ r = r̂

    Where a state's shares add up to less than one, the policy *leaks* out of the data. ``known`` is the return up to
    a leak, and ``leaked`` is the discounted chance of one. ``fallback`` is the guess at the return after it, and
    ``values = known + leaked · fallback``. These arrays are (1, states), or with a ``horizon``, (horizon + 1, states).
    """

    def __init__(self, model: FittedModel, share: Array, gamma: float, horizon: int | None) -> None:
        self.model, self.horizon = model, horizon
        phi, next_phi = (Rows.one_hot(states, len(model.states)) for states in (model.source, model.successor))
        discount = gamma * model.continues * model.weight
        observations = td(Sample(phi, next_phi, model.reward, discount, share[model.pair] * model.chance))
        leak = 1 - model.by_state(share)
        leak[leak < ROUNDING] = 0
        # A leak is a step that ends the episode, so it adds only to the diagonal.
        places = np.arange(len(leak) + 1)
        self.matrix = observations.matrix() + sparse.csc_array((leak, places[:-1], places))
        self.system = SparseSystem(self.matrix)
        self.known = self._solve(observations.vector())
        self.leaked = self._solve(leak)
        # Where the data end, guess the average value of the states that they do cover.
        covered = model.visits @ (1 - self.leaked[0])
        self.fallback = (
            float(model.visits @ self.known[0] / covered) if covered > ROUNDING * model.visits.sum() else 0.0
        )
        self.values = self.known + self.fallback * self.leaked

    def _solve(self, rewards: Array) -> Array:
        """Return the states' values under these rewards: by a sparse solve, or with a horizon by backward induction."""
        if not rewards.any():
            return np.zeros(((self.horizon or 0) + 1, len(rewards)))
        if self.horizon is None:
            return self.system.solve(rewards)[None]
        return _iterate(_layout(self.matrix), np.zeros(len(rewards)), rewards, self.horizon + 1)[::-1]

    def occupancy(self, start: Array) -> Array:
        """Return the discounted visits to each state: in one row, or with a horizon, in a row for each time."""
        if self.horizon is None:
            return self.system.solve(start, transposed=True)[None]
        return _iterate(_layout(self.matrix.T), start, np.zeros(len(start)), self.horizon)

    def values_ahead(self, occupancy: Array) -> Array:
        """Return, for each triple, its successor's value one step later, summed over the visits to its state."""
        model = self.model
        later = self.values if self.horizon is None else self.values[1:]
        return model.completed(_sums_over_time(model.source, model.successor, occupancy, later))


def _layout(matrix: sparse.sparray) -> Arrays:
    """Return a matrix's arrays in CSR form. Unsigned indices spare a compiled loop the test of their sign."""
    rows = sparse.csr_array(matrix)
    return rows.data, rows.indices.astype(np.uint32), rows.indptr.astype(np.uint32)


@compiled
def _iterate(matrix: Arrays, first: Array, added: Array, n_times: int) -> Array:
    """Return ``x_0 = first`` and ``x_{t+1} = added + (I − A) x_t``. With nothing added, stop once x has died out."""
    entries, columns, starts = matrix
    x = np.empty((n_times, len(first)))
    x[0] = first
    may_die_out = not added.any()
    for t in range(1, n_times):
        before = x[t - 1]
        for state in range(len(first)):
            total = 0.0
            for k in range(starts[state], starts[state + 1]):
                total += entries[k] * before[columns[k]]
            x[t, state] = added[state] + before[state] - total
        if may_die_out and x[t].sum() * n_times < ROUNDING:
            return x[:t]
    return x


@compiled
def _sums_over_time(sources: Array, successors: Array, occupancy: Array, later: Array) -> Array:
    sums = np.zeros(len(sources))
    for t in range(len(occupancy)):
        present, values = occupancy[t], later[t]
        for k in range(len(sums)):
            sums[k] += present[np.uint64(sources[k])] * values[np.uint64(successors[k])]
    return sums
