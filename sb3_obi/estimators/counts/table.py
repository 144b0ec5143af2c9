"""For finite spaces: counts and reward sums of each distinct (state, action, next state)."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.common.spaces import Space
from sb3_obi.core.settings import MAX_HORIZON
from sb3_obi.core.transitions import Steps
from sb3_obi.lsa.weights import Weights, add_in_turn

MAX_BYTES = 2**31
_COUNT, _FIRST_REWARD, _EXCESS, _SQUARED_EXCESS, _LOG_PROB, _OWED = range(6)
_DONE, _NEEDS_ROWS, _NEEDS_REWARDS = range(3)


class Counts:
    """A hash table of triples. An extra state, ``n_states``, precedes each start and is any unknown successor.

    A row holds a count, the first reward, the sums of later rewards' excess over it and of its square, and the sum
    of the behaviour's log-probabilities; and while steps are being added, the visits that it is still owed. For each
    replicate it holds the sums of ``W − 1`` and of ``(W − 1) · excess``; the second table exists only once a reward has
    varied within a triple.

    ``by_age`` is (ages, 3): the number of steps at each age of an episode, their rewards, and how many were real ends.
    """

    def __init__(self, n_states: int, n_actions: int, weights: Weights) -> None:
        self.n_states, self.n_actions, self.weights = n_states, n_actions, weights
        self.n_rows = self.n_skipped = 0
        self.keys, self.totals = np.zeros(0, np.int64), np.zeros((0, 6))
        self.signs = torch.zeros(0, weights.n_columns, dtype=torch.int32, device="cpu")
        self.reward_signs = torch.zeros(0, weights.n_columns, dtype=torch.float64, device="cpu")
        self.by_age = np.zeros((0, 3))
        self.masks: dict[int, Array] = {}
        self.masks_follow_states = True
        self.slots = np.zeros(0, np.int32)
        self._resize(256, with_rewards=False)

    def _resize(self, n_rows: int, with_rewards: bool) -> bool:
        if n_rows * self.weights.n_columns * (12 if with_rewards else 4) > MAX_BYTES:
            return False
        self.keys, self.totals = _resized(self.keys, n_rows), _resized(self.totals, n_rows)
        self.signs = torch.from_numpy(_resized(self.signs.numpy(), n_rows))
        self.reward_signs = torch.from_numpy(_resized(self.reward_signs.numpy(), n_rows * with_rewards))
        self.reindex()
        return True

    def reindex(self) -> None:
        self.slots = _index(self.keys[: self.n_rows], 2 ** math.ceil(math.log2(4 * len(self.keys))))

    def count(self, steps: Steps, observation_space: Space, action_space: Space) -> None:
        triples = steps.indices(observation_space, action_space)
        sizes = (self.n_states, self.n_actions)
        seed, blocks = self.weights.for_loop(steps.blocks)
        details = tuple(map(read_only, (steps.rewards, steps.log_probs, steps.times, blocks)))
        if steps.masks is not None:
            distinct = np.unique(np.column_stack([triples[0], steps.masks]), axis=0)
            self._note_masks((int(row[0]), row[1:].astype(bool)) for row in distinct)
        self.count_ages(steps)
        done, fits = 0, not self.n_skipped
        while done < len(steps) and fits:
            tables, varied = (self.slots, self.keys, self.totals), len(self.reward_signs) > 0
            done, self.n_rows, need, visits = _add(tables, self.n_rows, varied, triples, details, sizes, done)
            if varied:
                add_in_turn(self.reward_signs.numpy(), visits, seed)
            add_in_turn(self.signs.numpy(), _without_repeats(self.totals, visits), seed)
            if need != _DONE:
                n_rows = len(self.keys) * (2 if need == _NEEDS_ROWS else 1)
                fits = self._resize(n_rows, need == _NEEDS_REWARDS or varied)
        # Once full it takes no more steps at all: to count only the triples it knows would bias the fit.
        self.n_skipped += len(steps) - done

    def count_ages(self, steps: Steps) -> None:
        self.by_age = _resized(self.by_age, n) if (n := _n_ages(steps.times)) > len(self.by_age) else self.by_age
        _add_by_age(self.by_age, *map(read_only, (steps.times, steps.rewards, steps.terminated)))

    def _note_masks(self, masks: Iterable[tuple[int, Array]]) -> None:
        for state, mask in masks:
            self.masks_follow_states &= bool((self.masks.setdefault(state, mask) == mask).all())

    def trim(self) -> None:
        """Give up the room for more rows."""
        self._resize(max(self.n_rows, 1), len(self.reward_signs) > 0)

    def absorb(self, other: "Counts", order: Array) -> None:
        """:param order: Of the other's replicates"""
        keys = other.keys[: other.n_rows]
        totals = other.totals[: other.n_rows].copy()
        rows = _rows_of(self.slots, self.keys, keys)
        new, n_rows = rows < 0, self.n_rows + int((rows < 0).sum())
        # Its excesses are over its own first rewards.
        shift = np.where(new, 0, totals[:, _FIRST_REWARD] - self.totals[rows, _FIRST_REWARD])
        with_rewards = bool(len(self.reward_signs) or len(other.reward_signs) or shift.any())
        fits = n_rows <= len(self.keys) and with_rewards == bool(len(self.reward_signs))
        if not (fits or self._resize(2 * n_rows, with_rewards) or self._resize(n_rows, with_rewards)):
            raise ValueError("the merged table of counts would pass its limit of 2 GiB; lower n_bootstrap")
        rows[new] = np.arange(self.n_rows, n_rows)
        self.keys[rows], self.n_rows = keys, n_rows
        self.reindex()
        totals[:, _SQUARED_EXCESS] += shift * (2 * totals[:, _EXCESS] + shift * totals[:, _COUNT])
        totals[:, _EXCESS] += shift * totals[:, _COUNT]
        totals[~new, _FIRST_REWARD] = 0
        self.totals[rows] += totals
        signs = other.signs.numpy()[: len(keys), order]
        self.signs.numpy()[rows] += signs
        if with_rewards:
            own = other.reward_signs.numpy()[: len(keys), order] if len(other.reward_signs) else 0
            self.reward_signs.numpy()[rows] += own + shift[:, None] * signs
        self.by_age = _resized(self.by_age, max(len(self.by_age), len(other.by_age)))
        self.by_age[: len(other.by_age)] += other.by_age
        self._note_masks(other.masks.items())
        self.masks_follow_states &= other.masks_follow_states
        self.n_skipped += other.n_skipped

    def rows(self, keys: Array) -> Array:
        """The row of each of these ``triple_keys``, or −1."""
        return _rows_of(self.slots, self.keys, keys)

    def triples(self) -> tuple[Array, Array, Array, Array]:
        """State, action, next state and whether the episode ended, by row."""
        rest, terminated = np.divmod(self.keys[: self.n_rows], 2)
        pairs, next_states = np.divmod(rest, self.n_states + 1)
        return *np.divmod(pairs, self.n_actions), next_states, terminated.astype(bool)

    def counts(self) -> Array:
        return self.totals[: self.n_rows, _COUNT]

    def mean_rewards(self) -> Array:
        return np.asarray(self.totals[: self.n_rows, _FIRST_REWARD] + self._mean_excess())

    def reward_variances(self) -> Array:
        mean_square = self.totals[: self.n_rows, _SQUARED_EXCESS] / self.counts()
        return np.asarray(np.maximum(mean_square - self._mean_excess() ** 2, 0))

    def mean_log_probs(self) -> Array:
        return np.asarray(self.totals[: self.n_rows, _LOG_PROB] / self.counts())

    def _mean_excess(self) -> Array:
        return np.asarray(self.totals[: self.n_rows, _EXCESS] / self.counts())

    def signed_sums(self, groups: Array, n_groups: int, residuals: Array, reward_scale: Array) -> Array:
        """``Σ (W − 1)(residual + reward_scale · (r − mean r))`` over the steps of each group of rows."""
        sums = np.zeros((n_groups, self.weights.n_columns))
        _accumulate(sums, groups, residuals - reward_scale * self._mean_excess(), self.signs.numpy())
        if len(self.reward_signs):
            _accumulate(sums, groups, reward_scale, self.reward_signs.numpy())
        return sums * self.weights.scale

    def replicates(self) -> Iterator[tuple[Array, Array]]:
        """Each replicate's counts and mean rewards. To first order the counts are ``Σ W``, but never zero."""
        counts = self.counts()
        for j in range(self.weights.n_columns):
            signs = self.signs.numpy()[: self.n_rows, j]
            rewards = self.mean_rewards()
            if len(self.reward_signs):
                rewards += (self.reward_signs.numpy()[: self.n_rows, j] - signs * self._mean_excess()) / counts
            yield counts * np.exp((signs - 0.5) / counts), rewards


def triple_keys(steps: Steps, observation_space: Space, action_space: Space) -> tuple[Array, Array]:
    """A number for each step's triple, and one for its state and action."""
    columns, n_actions = steps.indices(observation_space, action_space), int(spaces.size(action_space))
    return _keys(columns, (int(spaces.size(observation_space)), n_actions)), columns[0] * n_actions + columns[1]


def _resized(array: Array, n_rows: int) -> Array:
    resized = np.zeros((n_rows, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array[:n_rows]
    return resized


def _n_ages(times: Array) -> int:
    return min(int(times.max()) + 1, MAX_HORIZON)


@compiled
def _add_by_age(by_age: Array, times: Array, rewards: Array, terminated: Array) -> None:
    for i, age in enumerate(times):
        if 0 <= age < len(by_age):
            by_age[age, 0] += 1
            by_age[age, 1] += rewards[i]
            by_age[age, 2] += terminated[i]


@compiled
def _key(state: int, action: int, next_state: int, terminated: bool, sizes: tuple[int, int]) -> int:
    n_states, n_actions = sizes
    return ((state * n_actions + action) * (n_states + 1) + next_state) * 2 + terminated


@compiled
def _slot(slots: Array, keys: Array, key: int) -> np.uint64:
    """Where ``key`` is, or belongs."""
    last = np.uint64(len(slots) - 1)
    slot = ((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & last
    while slots[slot] >= 0 and keys[np.uint32(slots[slot])] != key:
        slot = (slot + np.uint64(1)) & last
    return slot


@compiled
def _index(keys: Array, n_slots: int) -> Array:
    slots = np.full(n_slots, -1, np.int32)
    for row in range(len(keys)):
        slots[_slot(slots, keys, keys[row])] = row
    return slots


@compiled
def _keys(triples: Arrays, sizes: tuple[int, int]) -> Array:
    states, actions, next_states, terminated = triples
    return np.array([_key(states[i], actions[i], next_states[i], terminated[i], sizes) for i in range(len(states))])


@compiled
def _rows_of(slots: Array, keys: Array, wanted: Array) -> Array:
    rows = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        rows[i] = slots[_slot(slots, keys, wanted[i])]
    return rows


@compiled
def _add(
    tables: Arrays, n_rows: int, varied: bool, triples: Arrays, details: Arrays, sizes: tuple[int, int], first: int
) -> tuple[int, int, int, Arrays]:
    """Count the steps from ``first`` on, stopping before one that needs a larger table.

    A step visits its triple, and then its start if it is one. Last in the result are the visits' rows, excesses and
    blocks.
    """
    slots, keys, totals = tables
    states, actions, next_states, terminated = triples
    rewards, log_probs, times, blocks = details
    room, n = 2 * (len(states) - first), np.uint64(0)
    rows, excesses, visit_blocks = np.empty(room, np.uint32), np.empty(room), np.empty(room, np.int64)
    done, is_start, need = first, False, _DONE
    while done < len(states):
        i = np.uint64(done)
        if is_start:
            key, reward = _key(sizes[0], 0, states[i], False, sizes), 0.0
        elif n_rows + 2 > len(keys):
            need = _NEEDS_ROWS
            break
        else:
            key, reward = _key(states[i], actions[i], next_states[i], terminated[i], sizes), rewards[i]
        slot = _slot(slots, keys, key)
        if slots[slot] < 0:
            slots[slot], keys[n_rows], totals[n_rows, _FIRST_REWARD] = n_rows, key, reward
            n_rows += 1
        row = np.uint32(slots[slot])
        excess = reward - totals[row, _FIRST_REWARD]
        if excess != 0:
            if not varied:
                need = _NEEDS_REWARDS
                break
            totals[row, _EXCESS] += excess
            totals[row, _SQUARED_EXCESS] += excess**2
        totals[row, _COUNT] += 1
        totals[row, _LOG_PROB] += log_probs[i]
        rows[n], excesses[n], visit_blocks[n] = row, excess, blocks[i]
        n += np.uint64(1)
        is_start = times[i] == 0 and not is_start
        if not is_start:
            done += 1
    return done, n_rows, need, (rows[:n], excesses[:n], visit_blocks[:n])


@compiled
def _without_repeats(totals: Array, visits: Arrays) -> Arrays:
    """Episodes revisit triples, so a row takes a block's signs once for each run of it: rows, counts and blocks."""
    rows, _, blocks = visits
    owing, counts, owing_blocks = np.empty_like(rows), np.empty(len(rows), np.int32), np.empty_like(blocks)
    n = n_settled = 0
    for i, row in enumerate(rows):
        owing[np.uint64(n)] = row
        n += totals[row, _OWED] == 0
        totals[row, _OWED] += 1
        if i + 1 == len(rows) or blocks[i + 1] != blocks[i]:
            for k in range(np.uint64(n_settled), np.uint64(n)):
                counts[k], owing_blocks[k] = totals[owing[k], _OWED], blocks[i]
                totals[owing[k], _OWED] = 0
            n_settled = n
    return owing[:n], counts[:n], owing_blocks[:n]


@compiled
def _accumulate(sums: Array, groups: Array, scale: Array, table: Array) -> None:
    for row in range(len(scale)):
        if scale[row] != 0:
            group, factor = groups[row], scale[row]
            for j in range(table.shape[1]):
                sums[group, j] += factor * table[row, j]
