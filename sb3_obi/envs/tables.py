"""Exact solutions of environments that have a toy-text transition table ``P``."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sb3_obi.common.arrays import Array, compiled
from sb3_obi.lsa.systems import SparseSystem

_STEP_DECAY = 0.6
"""Q-learning's n-th step for a pair has size n to the minus this. It must be over 0.5, and lower learns faster."""


@dataclass(frozen=True)
class TransitionTable:
    """An env's dynamics, with one row for each possible outcome, sorted by ``pair = state · n_actions + action``."""

    pair: Array
    chance: Array
    next_state: Array
    reward: Array
    terminated: Array
    start: Array
    observation_of_state: Array
    n_actions: int

    @classmethod
    def of(cls, env: gym.Env[Any, Any]) -> "TransitionTable":
        """Read the table of a toy-text env."""
        core: Any = env.unwrapped
        if not hasattr(core, "P") or not hasattr(core, "initial_state_distrib"):
            raise TypeError(
                f"env must have a transition table `P` and an `initial_state_distrib`, as Gymnasium's "
                f"toy-text environments do; {type(core).__name__} lacks them"
            )
        n_states, n_actions = len(core.P), len(core.P[0])
        rows = [(s * n_actions + a, *outcome) for s, a in np.ndindex(n_states, n_actions) for outcome in core.P[s][a]]
        pair, chance, next_state, reward, terminated = np.array(rows, dtype=np.float64).T.copy()
        return cls(
            pair.astype(np.int64),
            chance,
            next_state.astype(np.int64),
            reward,
            terminated.astype(bool),
            np.asarray(core.initial_state_distrib, dtype=np.float64),
            getattr(core, "observation_of_state", np.arange(n_states)),
            n_actions,
        )

    @property
    def n_states(self) -> int:
        return len(self.start)

    @property
    def hides_state(self) -> bool:
        """Whether some states look the same to the agent."""
        return len(np.unique(self.observation_of_state)) < self.n_states

    def q_values(self, next_values: Array, gamma: float) -> Array:
        """Return the value of each state and action, given the values of the next states."""
        outcomes = self.reward + gamma * ~self.terminated * next_values[self.next_state]
        return np.bincount(self.pair, self.chance * outcomes).reshape(self.n_states, self.n_actions)

    def reached(self, probabilities: Array) -> Array:
        """Return a mask of the states in which a policy with these probabilities may ever have to act."""
        taken = (probabilities.ravel()[self.pair] * self.chance > 0) & ~self.terminated
        moves = (np.ones(taken.sum()), (self.pair[taken] // self.n_actions, self.next_state[taken]))
        graph = sparse.csr_matrix(moves, (self.n_states,) * 2)
        return np.asarray(np.isfinite(csgraph.dijkstra(graph, indices=np.flatnonzero(self.start), min_only=True)))

    def values(self, policy: Array, gamma: float, horizon: int | None = None) -> Array:
        """Return the value of each state under ``policy`` (states, actions), over ``horizon`` steps or for ever."""
        values = np.zeros(self.n_states)
        if horizon is not None:
            for _ in range(horizon):
                values = (policy * self.q_values(values, gamma)).sum(axis=1)
            return values
        flow = gamma * policy.ravel()[self.pair] * self.chance * ~self.terminated
        moves = sparse.coo_array((flow, (self.pair // self.n_actions, self.next_state)), (self.n_states,) * 2)
        rewards = (policy * self.q_values(values, gamma)).sum(axis=1)
        return SparseSystem(sparse.eye_array(self.n_states) - moves).solve(rewards)

    def optimal_q(self, gamma: float) -> Array:
        """Return the optimal Q-table, by policy iteration."""
        q = self.q_values(np.zeros(self.n_states), gamma)
        while True:
            values = self.values(np.eye(self.n_actions)[q.argmax(axis=1)], gamma)
            q, scale = self.q_values(values, gamma), np.abs(values).max()
            best = q.max(axis=1, keepdims=True)
            if (best[:, 0] - values).max() <= 1e-9 * scale:
                # Rounding must not decide between actions that tie.
                return np.where(best - q <= 1e-11 * scale, best, q)

    def q_learning(self, gamma: float, n_steps: int, epsilon: float, rng: np.random.Generator) -> Array:
        """Return the Q-table that ε-greedy Q-learning finds in this many steps."""
        q = np.zeros((self.n_states, self.n_actions))
        first_row = np.searchsorted(self.pair, np.arange(q.size + 1))
        outcomes = (first_row, self.chance, self.next_state, self.reward, self.terminated)
        _q_learning(q, outcomes, np.cumsum(self.start), gamma, n_steps, epsilon, rng)
        return q


@compiled
def _q_learning(
    q: Array,
    outcomes: tuple[Array, Array, Array, Array, Array],
    cumulative_start: Array,
    gamma: float,
    n_steps: int,
    epsilon: float,
    rng: np.random.Generator,
) -> None:
    first_row, chance, next_state, reward, terminated = outcomes
    visits, n_actions = np.zeros_like(q), q.shape[1]
    state, restart = 0, True
    for _ in range(n_steps):
        if restart:
            state = int(np.searchsorted(cumulative_start, rng.random() * cumulative_start[-1]))
        action = int(np.argmax(q[state]))
        if rng.random() < epsilon or q[state, action] == q[state].min():
            action = int(rng.random() * n_actions)
        pair = state * n_actions + action
        row, draw = first_row[pair], rng.random()
        while row + 1 < first_row[pair + 1] and draw >= chance[row]:
            draw -= chance[row]
            row += 1
        target = reward[row] + (0.0 if terminated[row] else gamma * q[next_state[row]].max())
        visits[state, action] += 1
        q[state, action] += visits[state, action] ** -_STEP_DECAY * (target - q[state, action])
        # A rare restart frees a policy that would never end its episode.
        state = next_state[row]
        restart = terminated[row] or rng.random() < (1 - gamma) / 2
