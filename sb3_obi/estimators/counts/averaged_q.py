"""Polyak-Ruppert averaged Q-learning (Li, Yang, Liang, Zhang and Jordan, 2023)."""

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.path import IteratePath, within_segments
from sb3_obi.lsa.step_sizes import StepSize


class AveragedQ:
    """Q-learning that averages its iterates, and keeps their path for random scaling.

    ``table`` has a column for each action, and then one for their maximum. The step size of a state and action follows
    its own number of visits. ``lag`` gives the average, as in ``ScalarGain``.

    :param round_length: Targets use the table as it was at the start of each round of this many steps: one for each
        pair in the synchronous form, and 1 along a trajectory
    """

    def __init__(self, n_states: int, n_actions: int, gamma: float, step_size: StepSize, round_length: int) -> None:
        self.gamma, self.step_size, self.round_length, self.n_steps = gamma, step_size, round_length, 0
        self.table, self.lag = np.zeros((2, n_states, n_actions + 1))
        self.table[:, :-1] = step_size.first_iterate(n_states * n_actions).reshape(n_states, n_actions)
        self.table[:, -1] = self.table[:, :-1].max(axis=1)
        self.frozen, self.visits = np.zeros(n_states), np.zeros(n_states * n_actions)
        self.path = IteratePath(self.table.size, step_size.burn_in)

    def update(self, states: Array, actions: Array, rewards: Array, next_states: Array, terminated: Array) -> None:
        """Take one step of Q-learning for each transition."""
        pairs = states * (self.table.shape[1] - 1) + actions
        alphas = self.step_size(_visit_numbers(self.visits, read_only(pairs)))
        columns = (states, actions, rewards, next_states, self.gamma * ~terminated, alphas)
        for part in within_segments(self.n_steps, len(states)):
            batch = tuple(read_only(column[part]) for column in columns)
            _learn(self.table, self.lag, self.frozen, batch, self.n_steps, self.round_length, self.step_size.burn_in)
            self.n_steps += part.stop - part.start
            self.path.note(self.n_steps, (self._n_averaged * self.table - self.lag).ravel())

    @property
    def _n_averaged(self) -> int:
        return max(self.n_steps - self.step_size.burn_in, 0)

    def ensemble(self) -> Ensemble:
        """Return the averaged table, flattened, with the segments of its path as the deviations."""
        average = self.table - self.lag / max(self._n_averaged, 1)
        return Ensemble.of(average.ravel(), self.path.deviations(self.n_steps))


@compiled
def _visit_numbers(visits: Array, pairs: Array) -> Array:
    """Add the pairs to ``visits``, and return which visit to its pair each step is, counted from 1."""
    numbers = np.empty(len(pairs))
    for i, pair in enumerate(pairs):
        visits[pair] += 1
        numbers[i] = visits[pair]
    return numbers


@compiled
def _learn(
    table: Array, lag: Array, frozen: Array, batch: Arrays, n_before: int, round_length: int, burn_in: int
) -> None:
    states, actions, rewards, next_states, discounts, alphas = batch
    for i in range(len(states)):
        if round_length > 1 and (n_before + i) % round_length == 0:
            frozen[:] = table[:, -1]
        s, a, age = states[i], actions[i], max(n_before + i - burn_in, 0)
        later = frozen[next_states[i]] if round_length > 1 else table[next_states[i], -1]
        change = alphas[i] * (rewards[i] + discounts[i] * later - table[s, a])
        table[s, a] += change
        lag[s, a] += age * change
        change = table[s, :-1].max() - table[s, -1]
        table[s, -1] += change
        lag[s, -1] += age * change
