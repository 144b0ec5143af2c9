"""The Markov model that the counts describe, and a policy's values in it."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from sb3_obi.common.arrays import Array
from sb3_obi.core.methods import Sample, td
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.systems import SparseSystem


class FittedModel:
    """Arrays over the *states* met so far, the (state, action) *pairs* tried, and the *triples* seen.

    ``source``, ``successor`` and ``pair_state`` index ``states``; ``pair`` indexes the pairs.
    """

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        states, actions, next_states, terminated = counts.triples()
        self.is_move = states < counts.n_states
        move = self.is_move
        self.states = np.unique(np.concatenate([states[move], next_states]))
        self.source = np.searchsorted(self.states, states[move])
        self.successor = np.searchsorted(self.states, next_states[move])
        self.blind = next_states[move] == counts.n_states
        self.continues = ~terminated[move] | self.blind
        self.reward = counts.mean_rewards()[move]
        self.reward_variance, self.log_prob = counts.reward_variances()[move], counts.mean_log_probs()[move]

        pairs, self.pair = np.unique(self.source * counts.n_actions + actions[move], return_inverse=True)
        self.pair_state, self.pair_action = np.divmod(pairs, counts.n_actions)
        # A step that may or may not have ended counts only where its pair has no other.
        has_others = np.bincount(self.pair)[self.pair] > 1
        self.count = np.where(terminated[move] & self.blind & has_others, 1e-9, counts.counts()[move])
        self.pair_count = np.bincount(self.pair, self.count)
        self.chance = self.count / self.pair_count[self.pair]
        self.visits = self.by_state(self.pair_count)

        # Where a step's successor is unknown, the known ones of its pair stand in for it: their ``weight`` is above 1,
        # and its own is 0. With none known, it leads to a state that has never been left.
        known, going_on = self.by_pair(self.continues & ~self.blind)[self.pair], self.by_pair(self.continues)[self.pair]
        stands_in = self.continues & (known > 0)
        self.weight = np.where(stands_in, ~self.blind * going_on / np.where(stands_in, known, 1), 1.0)

        self.start_state = np.searchsorted(self.states, next_states[~move])
        self.start_count = counts.counts()[~move]

    def by_pair(self, of_triples: Array) -> Array:
        """The mean over each pair's outcomes."""
        return np.bincount(self.pair, self.chance * of_triples)

    def at_successors(self, values: Array) -> Array:
        return self.completed(values[self.successor])

    def completed(self, of_triples: Array) -> Array:
        """Of what needs the successor: the right mean over each pair, and the spread that unknown ones add."""
        if not self.blind.any():
            return of_triples
        going_on = np.maximum(self.by_pair(self.continues), 1e-300)
        mean = (self.by_pair(self.continues * self.weight * of_triples) / going_on)[self.pair]
        return np.asarray(mean + self.weight * (of_triples - mean))

    def by_state(self, of_pairs: Array) -> Array:
        """The sum over each state's pairs."""
        return np.bincount(self.pair_state, of_pairs, len(self.states))

    def normalized(self, of_pairs: Array) -> Array:
        """Scaled to sum to one over each state's pairs, or left at zero."""
        totals = self.by_state(of_pairs)
        return np.asarray(of_pairs / np.where(totals > 0, totals, 1)[self.pair_state])

    def signed_sums(self, groups: Array, residuals: Array, reward_scale: Array, of_starts: Array) -> Array:
        """Bootstrap noise, (groups, B), from numbers given by triple. The starts go to group 0."""

        def by_row(of_moves: Array, at_starts: Array | int) -> Array:
            rows = np.empty(len(self.is_move), of_moves.dtype)
            rows[self.is_move], rows[~self.is_move] = of_moves, at_starts
            return rows

        columns = (by_row(residuals, of_starts), by_row(reward_scale, 0))
        return self.counts.signed_sums(by_row(groups, 0), int(groups.max()) + 1, *columns)


class Chain:
    """The fitted model under a policy that takes each tried pair with chance ``share``.

    What a state's shares leave short of one leaks out of the data. The values are then
    ``known + leaked · guess``, for any guess at the return after a leak; ``leaked`` is ``E[γ^τ]``.
    Both have one row for ever, or with a ``horizon``, a row for each time up to it.
    """

    def __init__(self, model: FittedModel, share: Array, gamma: float, horizon: int | None) -> None:
        self.horizon = horizon
        n_states = len(model.states)
        leak = 1 - model.by_state(share)
        leak[leak < 1e-9] = 0
        # Each triple is one TD observation, weighted by its count times its importance ratio.
        phi, next_phi = Rows.one_hot(model.source, n_states), Rows.one_hot(model.successor, n_states)
        weight = share[model.pair] * model.chance
        observations = td(Sample(phi, next_phi, model.reward, gamma * model.continues * model.weight, weight))
        self.matrix = sparse.csr_array(observations.matrix() + sparse.diags_array(leak))
        self.system = SparseSystem(self.matrix)
        self.known, self.leaked = self.values(observations.vector()), self.values(leak)

    def values(self, rewards: Array) -> Array:
        if self.horizon is None:
            return self.system.solve(rewards)[None] if rewards.any() else np.zeros((1, len(rewards)))
        values = np.zeros((self.horizon + 1, len(rewards)))
        for t in reversed(range(self.horizon) if rewards.any() else ()):
            values[t] = rewards + values[t + 1] - self.matrix @ values[t + 1]
        return values

    def visits(self, start: Array, values: Array) -> Iterator[tuple[Array, Array]]:
        """Discounted visits to each state, with the values one step later: in all, or time by time."""
        if self.horizon is None:
            yield self.system.solve(start, transposed=True), values[0]
            return
        backward, present = self.matrix.T.tocsr(), start
        for later in values[1:]:
            yield present, later
            present = present - backward @ present
            if present.sum() < 1e-12:
                return
