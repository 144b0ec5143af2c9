"""The Markov model that the counts describe, and a policy's values in it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_obi.common.arrays import Array, Arrays, compiled
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.lsa.systems import SparseSystem


class Links(NamedTuple):
    """The distinct moves from state to state, in order, with one from each state to itself."""

    source: Array
    successor: Array
    of_triples: Array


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

    @cached_property
    def links(self) -> Links:
        n = len(self.states)
        keys, places = np.unique(
            np.append(np.arange(n) * (n + 1), self.source * n + self.successor), return_inverse=True
        )
        # Unsigned indices spare the compiled loops a test of their sign.
        return Links((keys // n).astype(np.uint32), (keys % n).astype(np.uint32), places[n:])

    @cached_property
    def triples_by_state(self) -> tuple[Array, Array]:
        """And where each state's begin. They are in the order first seen, so the states' numbers make no difference."""
        order = np.argsort(self.source, kind="stable")
        return order, np.searchsorted(self.source[order], np.arange(len(self.states) + 1))

    def triples_of(self, keys: Array) -> Array:
        """The place among the triples of each of these ``triple_keys``, which must all have been counted."""
        return np.asarray((np.cumsum(self.is_move) - 1)[self.counts.rows(keys)])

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
        self.model, self.horizon = model, horizon
        links, taken = model.links, model.by_state(share)
        leak = np.where(1 - taken < 1e-9, 0, 1 - taken)
        # Each triple is one TD observation, weighted by its count times its importance ratio.
        weight = share[model.pair] * model.chance
        entries = np.bincount(links.of_triples, -gamma * weight * model.continues * model.weight, len(links.source))
        entries[links.source == links.successor] += taken + leak
        used = entries != 0
        firsts = np.searchsorted(links.source[used], np.arange(len(leak) + 1)).astype(np.uint32)
        self._rows = entries[used], links.successor[used], firsts
        self.known = self.values(np.bincount(model.source, weight * model.reward, len(leak)))
        self.leaked = self.values(leak)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """``I − γP``"""
        return sparse.csr_array(self._rows, shape=(len(self.model.states),) * 2)

    @cached_property
    def system(self) -> SparseSystem:
        return SparseSystem(self.matrix)

    def values(self, rewards: Array) -> Array:
        if self.horizon is None:
            return self.system.solve(rewards)[None] if rewards.any() else np.zeros((1, len(rewards)))
        values = np.zeros((self.horizon + 1, len(rewards)))
        if rewards.any():
            _step_back(self._rows, rewards, values)
        return values

    def occupancy(self, start: Array) -> Array:
        """Discounted visits to each state: one row in all, or a row for each time until next to none are left."""
        if self.horizon is None:
            return self.system.solve(start, transposed=True)[None]
        return _step_on(self._rows, start, self.horizon)

    def values_ahead(self, occupancy: Array, values: Array) -> Array:
        """For each triple, its successor's value one step later, summed over the visits to its state."""
        links = self.model.links
        later = values if self.horizon is None else values[1:]
        sums = _sum_by_link(links.source, links.successor, occupancy, later)
        return self.model.completed(sums[links.of_triples])


@compiled
def _step_back(rows: Arrays, rewards: Array, values: Array) -> None:
    entries, columns, firsts = rows
    for t in range(len(values) - 2, -1, -1):
        later = values[t + 1]
        for state in range(len(rewards)):
            total = 0.0
            for k in range(firsts[state], firsts[state + 1]):
                total += entries[k] * later[columns[k]]
            values[t, state] = rewards[state] + later[state] - total


@compiled
def _step_on(rows: Arrays, start: Array, horizon: int) -> Array:
    entries, columns, firsts = rows
    occupancy = np.empty((horizon, len(start)))
    occupancy[0] = start
    for t in range(1, horizon):
        before, present = occupancy[t - 1], occupancy[t]
        present[:] = before
        for state in range(len(start)):
            visits = before[state]
            for k in range(firsts[state], firsts[state + 1]):
                present[columns[k]] -= entries[k] * visits
        if present.sum() < 1e-12:
            return occupancy[:t]
    return occupancy


@compiled
def _sum_by_link(sources: Array, successors: Array, occupancy: Array, later: Array) -> Array:
    sums = np.zeros(len(sources))
    for t in range(len(occupancy)):
        present, values = occupancy[t], later[t]
        for k in range(len(sums)):
            sums[k] += present[sources[k]] * values[successors[k]]
    return sums
