"""Fast, seeded transitions from an env's table, for coverage studies that need billions of steps."""

import gymnasium as gym
import numba
import numpy as np
import pandas as pd
from scipy import sparse

from sb3_obi import Transitions
from sb3_obi.envs.tables import TransitionTable
from sb3_obi.sources.live.environments import time_limit, vectorized


class Simulator:
    def __init__(self, env):
        self.table = TransitionTable.of(env)
        self.time_limit = time_limit(vectorized("env", env)) or 10**12

    def sample(self, behavior, n_steps, seed):
        """``behavior`` holds action probabilities by observation, or by full state where some is hidden."""
        table = self.table
        by_state = behavior if len(behavior) == table.n_states else behavior[table.observation_of_state]
        first_row = np.searchsorted(table.pair, np.arange(table.n_states * table.n_actions + 1))
        outcomes = (first_row, table.chance, table.next_state, table.terminated)
        rng = np.random.default_rng([seed, 7])
        rows, truncated = _walk(outcomes, np.cumsum(table.start), by_state, self.time_limit, n_steps, rng)
        states, actions = np.divmod(table.pair[rows], table.n_actions)
        return Transitions(
            observations=table.observation_of_state[states],
            actions=actions,
            rewards=table.reward[rows],
            next_observations=table.observation_of_state[table.next_state[rows]],
            terminated=table.terminated[rows],
            truncated=truncated,
            behavior_log_probs=np.log(by_state[states, actions]),
        )

    def efficiency_bound(self, target, behavior, gamma, n_steps):
        """The width of the narrowest regular 95% interval: the exact asymptotic variance of the fitted model."""
        table, state = self.table, self.table.pair // self.table.n_actions

        def moves(policy):
            flow = policy.ravel()[table.pair] * table.chance * ~table.terminated
            return sparse.csr_array((flow, (table.next_state, state)), (table.n_states,) * 2)

        present, seen, step = table.start, 0, moves(behavior)
        for _ in range(self.time_limit):
            seen, present = seen + present, step @ present
        visits = np.linalg.solve(np.eye(table.n_states) - gamma * moves(target), table.start)
        values = table.values(target, gamma)
        errors = table.reward + gamma * ~table.terminated * values[table.next_state]
        errors -= table.q_values(values, gamma).ravel()[table.pair]
        needed, supplied = visits[state] * target.ravel()[table.pair], seen[state] * behavior.ravel()[table.pair]
        per_episode = (table.chance * errors**2 * needed**2 / np.maximum(supplied, 1e-20)).sum()
        per_episode += table.start @ (values - table.start @ values) ** 2
        return 2 * 1.96 * np.sqrt(per_episode * seen.sum() / n_steps)


@numba.njit(cache=True)
def _pick(chances, draw):
    for i in range(len(chances)):
        draw -= chances[i]
        if draw < 0:
            return i
    return np.argmax(chances)


@numba.njit(cache=True)
def _walk(outcomes, cumulative_start, behavior, time_limit, n_steps, rng):
    first_row, chance, next_state, terminated = outcomes
    rows, truncated = np.empty(n_steps, np.int64), np.zeros(n_steps, np.bool_)
    state, time = 0, 0
    for i in range(n_steps):
        if time == 0:
            state = np.searchsorted(cumulative_start, rng.random() * cumulative_start[-1])
        pair = state * behavior.shape[1] + _pick(behavior[state], rng.random())
        row = first_row[pair] + _pick(chance[first_row[pair] : first_row[pair + 1]], rng.random())
        rows[i], state, time = row, next_state[row], time + 1
        truncated[i] = time == time_limit and not terminated[row]
        if terminated[row] or truncated[i]:
            time = 0
    return rows, truncated


def as_frame(data):
    """One env's transitions as a log."""
    ends = data.terminated | data.truncated
    columns = {
        "episode": np.cumsum(ends) - ends,
        "observation": data.observations,
        "action": data.actions,
        "reward": data.rewards,
        "next_observation": data.next_observations,
        "terminated": data.terminated,
        "truncated": data.truncated,
        "action_prob": np.exp(data.behavior_log_probs),
    }
    return pd.DataFrame(columns)


class TableEnv(gym.Env):
    def __init__(self, table, start):
        self.P, self.initial_state_distrib = table, start
        self.observation_space, self.action_space = gym.spaces.Discrete(len(table)), gym.spaces.Discrete(len(table[0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.choice(len(self.P), p=self.initial_state_distrib))
        return self.state, {}

    def step(self, action):
        outcomes = self.P[self.state][action]
        _, self.state, reward, terminated = outcomes[self.np_random.choice(len(outcomes), p=[o[0] for o in outcomes])]
        return self.state, reward, terminated, False, {}


def random_mdp(seed, n_states, n_actions, tied=False):
    """Four outcomes for each pair, with random chances and normal rewards. It starts in state 0 and never ends."""
    rng = np.random.default_rng([seed, 11])

    def outcomes():
        draws = rng.dirichlet(np.ones(4)), rng.integers(n_states, size=4).tolist(), rng.normal(size=4), [False] * 4
        return list(zip(*draws, strict=True))

    table = [[outcomes()] * n_actions if tied else [outcomes() for _ in range(n_actions)] for _ in range(n_states)]
    return TableEnv(table, np.eye(n_states)[0])


def two_state_chain(seed, n_steps):
    """TD's u, v and r. Stay with chance 0.9; φ = (1, 2); reward 1 for leaving state 0; γ = ½. So θ* = 20/51."""
    states = np.cumsum(np.random.default_rng([seed, 1]).random(n_steps + 1) < 0.1) % 2
    phi = 1.0 + states[:, None]
    return phi[:-1], phi[:-1] - 0.5 * phi[1:], 1.0 - states[:-1]
