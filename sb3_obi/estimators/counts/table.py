"""The table of counts: sums over the steps of each distinct (state, action, next state), called a *triple*."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.common.spaces import Space
from sb3_obi.core.settings import MAX_HORIZON
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.lsa.ensemble import weighted_sum
from sb3_obi.lsa.weights import Weights, add_in_turn

MAX_BYTES = 2**31
"""The most memory that the replicates' sums may take. A table that would need more stops counting."""
_FIRST_ROWS = 256
"""The room in a new table. It doubles whenever it runs out."""
_COUNT, _FIRST_REWARD, _EXCESS, _SQUARED_EXCESS, _LOG_PROB, _SCRATCH = range(6)
_DONE, _NEEDS_ROWS, _NEEDS_REWARDS = range(3)


class Counts:
    """Sums over the steps of each triple, for the data and for each replicate.

    The steps of a triple differ only in their rewards, so these sums hold all that TD needs of them, for any target.
    An extra state, numbered ``n_states``, comes before each start, and also stands for any unknown successor. A step's
    *excess* is its reward less the first reward of its triple.

    - ``keys``: each row's triple, as one number. Only the first ``n_rows`` rows are in use.
    - ``totals``: each row's count and first reward, and its sums of the excess, of the squared excess and of the
      behaviour's log-probability. The last column is scratch space, and is zero between calls.
    - ``signs``: each row's ``Σ (W − 1)``, with a column for each replicate.
    - ``reward_signs``: likewise ``Σ (W − 1) · excess``. It has no rows until some excess is not zero.
    - ``by_age``: for each age of an episode, the number of steps, their total reward and the number of real ends.

    Compiled loops fill the two tensors on the CPU, in 3 ms for a million steps where ``index_add_`` takes 130 ms.
    ``signed_sums`` combines them on any device.
    """

    def __init__(self, n_states: int, n_actions: int, weights: Weights) -> None:
        self.n_states, self.n_actions, self.weights = n_states, n_actions, weights
        self.n_rows = self.n_skipped = 0
        self.keys = np.zeros(0, np.int64)
        self.totals = np.zeros((0, 6))
        self.signs = torch.zeros(0, weights.n_columns, dtype=torch.int32, device="cpu")
        self.reward_signs = self.signs.double()
        self.by_age = np.zeros((0, 3))
        self.masks: dict[int, Array] = {}
        self.masks_follow_states = True
        self._resize(_FIRST_ROWS, with_rewards=False)

    @property
    def rewards_vary(self) -> bool:
        """Whether some triple has had two different rewards."""
        return len(self.reward_signs) > 0

    def _resize(self, n_rows: int, with_rewards: bool) -> bool:
        """Make room for ``n_rows`` if that fits in ``MAX_BYTES``, and return whether it does."""
        if n_rows * self.weights.n_columns * (12 if with_rewards else 4) > MAX_BYTES:
            return False
        self.keys, self.totals = _resized(self.keys, n_rows), _resized(self.totals, n_rows)
        self.signs = torch.from_numpy(_resized(self.signs, n_rows))
        self.reward_signs = torch.from_numpy(_resized(self.reward_signs, n_rows * with_rewards))
        self.reindex()
        return True

    def reindex(self) -> None:
        """Rebuild the hash table that finds a key's row. It is at most a quarter full."""
        self.slots = _index(self.keys[: self.n_rows], 4 << (len(self.keys) - 1).bit_length())

    def count(self, steps: Steps, observation_space: Space, action_space: Space) -> None:
        """Add these steps. A full table takes no more at all, since counting only known triples would bias the fit."""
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
            tables = (self.slots, self.keys, self.totals)
            done, self.n_rows, need, visits = _add(
                tables, self.n_rows, self.rewards_vary, triples, details, sizes, done
            )
            add_in_turn(self.signs.numpy(), _without_repeats(self.totals, visits), seed)
            if self.rewards_vary:
                add_in_turn(self.reward_signs.numpy(), visits, seed)
            if need != _DONE:
                n_rows = len(self.keys) * (2 if need == _NEEDS_ROWS else 1)
                fits = self._resize(n_rows, need == _NEEDS_REWARDS or self.rewards_vary)
        self.n_skipped += len(steps) - done

    def count_ages(self, steps: Steps) -> None:
        """Add these steps to ``by_age``."""
        n_ages = min(int(steps.times.max()) + 1, MAX_HORIZON)
        if n_ages > len(self.by_age):
            self.by_age = _resized(self.by_age, n_ages)
        _add_by_age(self.by_age, *map(read_only, (steps.times, steps.rewards, steps.terminated)))

    def _note_masks(self, masks: Iterable[tuple[int, Array]]) -> None:
        """Keep each state's first action mask, and note if a later one differs."""
        for state, mask in masks:
            self.masks_follow_states &= bool((self.masks.setdefault(state, mask) == mask).all())

    def trim(self) -> None:
        """Free the rows that are not in use."""
        self._resize(max(self.n_rows, 1), self.rewards_vary)

    def absorb(self, other: "Counts", order: Array) -> None:
        """Add another table's sums, taking its replicates in this ``order``."""
        keys = other.keys[: other.n_rows]
        totals = other.totals[: other.n_rows].copy()
        rows = self.rows(keys)
        new = rows < 0
        n_rows = self.n_rows + int(new.sum())
        # The other table measured each excess from its own first reward.
        shift = np.where(new, 0, totals[:, _FIRST_REWARD] - self.totals[rows, _FIRST_REWARD])
        with_rewards = self.rewards_vary or other.rewards_vary or bool(shift.any())
        fits = n_rows <= len(self.keys) and with_rewards == self.rewards_vary
        if not (fits or self._resize(2 * n_rows, with_rewards) or self._resize(n_rows, with_rewards)):
            raise ValueError("the merged table of counts would pass its limit of 2 GiB; lower n_bootstrap")
        rows[new] = np.arange(self.n_rows, n_rows)
        self.keys[rows], self.n_rows = keys, n_rows
        totals[:, _SQUARED_EXCESS] += shift * (2 * totals[:, _EXCESS] + shift * totals[:, _COUNT])
        totals[:, _EXCESS] += shift * totals[:, _COUNT]
        totals[~new, _FIRST_REWARD] = 0
        self.totals[rows] += totals
        self.reindex()
        signs = other.signs[: len(keys), order]
        self.signs[rows] += signs
        if with_rewards:
            own = other.reward_signs[: len(keys), order] if other.rewards_vary else 0
            self.reward_signs[rows] += own + torch.from_numpy(shift)[:, None] * signs
        self.by_age = _resized(self.by_age, max(len(self.by_age), len(other.by_age)))
        self.by_age[: len(other.by_age)] += other.by_age
        self._note_masks(other.masks.items())
        self.masks_follow_states &= other.masks_follow_states
        self.n_skipped += other.n_skipped

    def rows(self, keys: Array) -> Array:
        """Return the row of each of these ``triple_keys``, or −1 if it has none."""
        return _rows_of(self.slots, self.keys, keys)

    def triples(self) -> tuple[Array, Array, Array, Array]:
        """Return each row's state, action and next state, and whether its steps ended their episodes."""
        rest, terminated = np.divmod(self.keys[: self.n_rows], 2)
        pairs, next_states = np.divmod(rest, self.n_states + 1)
        return *np.divmod(pairs, self.n_actions), next_states, terminated.astype(bool)

    def counts(self) -> Array:
        return self.totals[: self.n_rows, _COUNT]

    def _means(self, column: int) -> Array:
        return np.asarray(self.totals[: self.n_rows, column] / self.counts())

    def mean_rewards(self) -> Array:
        return np.asarray(self.totals[: self.n_rows, _FIRST_REWARD] + self._means(_EXCESS))

    def reward_variances(self) -> Array:
        return np.asarray(np.maximum(self._means(_SQUARED_EXCESS) - self._means(_EXCESS) ** 2, 0))

    def mean_log_probs(self) -> Array:
        return self._means(_LOG_PROB)

    def signed_sums(
        self, groups: Array, n_groups: int, residuals: Array, reward_scale: Array, device: str = "cpu"
    ) -> Array:
        """Return ``Σ (W − 1) (residual + reward_scale · (r − mean r))`` over the steps of each group, (groups, B).

        :param groups: The group of each row. The ``residuals`` and ``reward_scale`` are by row too
        :param device: Where the sums are worked out
        """
        of_signs = residuals - reward_scale * self._means(_EXCESS)
        sums = weighted_sum(of_signs, self.signs, device, groups, n_groups)
        if self.rewards_vary:
            sums += weighted_sum(reward_scale, self.reward_signs, device, groups, n_groups)
        return (sums * self.weights.scale).numpy(force=True)

    def replicates(self) -> Iterator[tuple[Array, Array]]:
        """Yield each replicate's counts and mean rewards. To first order the counts are ``Σ W``, but never zero."""
        counts, rewards, excess = self.counts(), self.mean_rewards(), self._means(_EXCESS)
        for j, signs in enumerate(self.signs.numpy()[: self.n_rows].T):
            change = self.reward_signs.numpy()[: self.n_rows, j] - signs * excess if self.rewards_vary else 0
            yield counts * np.exp((signs - 0.5) / counts), rewards + change / counts


def triple_keys(steps: Steps, observation_space: Space, action_space: Space) -> tuple[Array, Array]:
    """Return a number for each step's triple, and one for its state and action."""
    states, actions, next_states, terminated = steps.indices(observation_space, action_space)
    sizes = int(spaces.size(observation_space)), int(spaces.size(action_space))
    return _key(states, actions, next_states, terminated, sizes), states * sizes[1] + actions


def find(wanted: Array, keys: Array) -> Array:
    """Return the place of each wanted key among the distinct ``keys``, or −1."""
    return _rows_of(_index(keys, 4 << len(keys).bit_length()), keys, wanted)


def _resized(table: Array | torch.Tensor, n_rows: int) -> Array:
    """Return a copy with ``n_rows``. NumPy's zeros take no memory until they are written, unlike torch's."""
    kept = np.asarray(table[:n_rows])
    resized = np.zeros((n_rows, *kept.shape[1:]), kept.dtype)
    resized[: len(kept)] = kept
    return resized


@compiled
def _add_by_age(by_age: Array, times: Array, rewards: Array, terminated: Array) -> None:
    for i, age in enumerate(times):
        if 0 <= age < len(by_age):
            by_age[age, 0] += 1
            by_age[age, 1] += rewards[i]
            by_age[age, 2] += terminated[i]


@compiled
def _key(state: Any, action: Any, next_state: Any, terminated: Any, sizes: tuple[int, int]) -> Any:
    """Return the key of one triple, or given arrays, of each."""
    n_states, n_actions = sizes
    return ((state * n_actions + action) * (n_states + 1) + next_state) * 2 + terminated


@compiled
def _slot(slots: Array, keys: Array, key: int) -> np.uint64:
    """Return the slot that holds the row of ``key``, or the empty one where it belongs.

    This hash table saves a tenth of the time of evaluating a long log under stated assumptions. For a million steps of
    Sepsis, which take 35 ms, it finds the rows in 0.7 ms. A growing ``pandas.Index`` takes 4.1 ms, and 1.1 ms more to
    be given the keys as an array.
    """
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
def _rows_of(slots: Array, keys: Array, wanted: Array) -> Array:
    rows = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        rows[i] = slots[_slot(slots, keys, wanted[i])]
    return rows


@compiled
def _add(
    tables: Arrays, n_rows: int, varied: bool, triples: Arrays, details: Arrays, sizes: tuple[int, int], first: int
) -> tuple[Any, int, int, Arrays]:
    """Add the steps from ``first`` on to the totals, and stop before any that needs a larger table.

    A step *visits* the row of its triple, and if it begins an episode, then the row of that start.

    :return: The steps done, the rows in use, what the table needs, and the visits' rows, excesses and blocks
    """
    slots, keys, totals = tables
    states, actions, next_states, terminated = triples
    rewards, log_probs, times, blocks = details
    room, n = 2 * (len(states) - first), np.uint64(0)
    rows, excesses, visit_blocks = np.empty(room, np.uint32), np.empty(room), np.empty(room, np.int64)
    for i in range(np.uint64(first), np.uint64(len(states))):
        if n_rows + 2 > len(keys):
            return np.int64(i), n_rows, _NEEDS_ROWS, (rows[:n], excesses[:n], visit_blocks[:n])
        key, reward = _key(states[i], actions[i], next_states[i], terminated[i], sizes), rewards[i]
        for _ in range(2 if times[i] == 0 else 1):
            slot = _slot(slots, keys, key)
            if slots[slot] < 0:
                slots[slot], keys[n_rows], totals[n_rows, _FIRST_REWARD] = n_rows, key, reward
                n_rows += 1
            row = np.uint32(slots[slot])
            excess = reward - totals[row, _FIRST_REWARD]
            if excess != 0:
                if not varied:
                    return np.int64(i), n_rows, _NEEDS_REWARDS, (rows[:n], excesses[:n], visit_blocks[:n])
                totals[row, _EXCESS] += excess
                totals[row, _SQUARED_EXCESS] += excess**2
            totals[row, _COUNT] += 1
            totals[row, _LOG_PROB] += log_probs[i]
            rows[n], excesses[n], visit_blocks[n] = row, excess, blocks[i]
            n += np.uint64(1)
            key, reward = _key(sizes[0], 0, states[i], False, sizes), 0.0
    return len(states), n_rows, _DONE, (rows[:n], excesses[:n], visit_blocks[:n])


@compiled
def _without_repeats(totals: Array, visits: Arrays) -> Arrays:
    """Join the visits that one run of a block makes to the same row, and return their rows, counts and blocks.

    Episodes often revisit triples, so on Sepsis this saves a sixth of the time of evaluating a long log.
    """
    rows, _, blocks = visits
    joined, counts, joined_blocks = np.empty_like(rows), np.empty(len(rows), np.int32), np.empty_like(blocks)
    n = n_finished = 0
    for i, row in enumerate(rows):
        joined[np.uint64(n)] = row
        n += totals[row, _SCRATCH] == 0
        totals[row, _SCRATCH] += 1
        if i + 1 == len(rows) or blocks[i + 1] != blocks[i]:
            for k in range(np.uint64(n_finished), np.uint64(n)):
                counts[k], joined_blocks[k] = totals[joined[k], _SCRATCH], blocks[i]
                totals[joined[k], _SCRATCH] = 0
            n_finished = n
    return joined[:n], counts[:n], joined_blocks[:n]
