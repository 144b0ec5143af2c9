"""Solve envs that have a transition table, to get exact answers that estimates can be judged by."""

import numpy as np

from sb3_obi.common.arrays import Array, check_count, check_real
from sb3_obi.core.settings import Settings
from sb3_obi.envs.tables import TransitionTable
from sb3_obi.policies import conversion
from sb3_obi.policies.base import action_probabilities
from sb3_obi.policies.conversion import PolicyLike
from sb3_obi.policies.tabular import check_acts
from sb3_obi.sources.live import environments
from sb3_obi.sources.live.single_env import Env


def exact_value(env: str | Env, policy: PolicyLike, gamma: float = 0.99, horizon: int | None = None) -> float:
    """Return the value that ``evaluate`` estimates, from the env's table ``P``.

    Wrappers that change the rewards are not seen.

    >>> round(exact_value(LAKE, optimal_q_table(LAKE)), 3)
    0.542

    :param horizon: The number of steps that count if ``gamma`` is 1. By default it is the env's time limit
    """
    env = _made(env)
    table = TransitionTable.of(env)
    settings = Settings(gamma, horizon or environments.time_limit(environments.vectorized("env", env)))
    spaces = env.observation_space, env.action_space
    policy = conversion.bound("policy", policy, *spaces)
    if not policy.markov:
        raise ValueError("policy has memory, so it has no table of probabilities")
    probabilities = action_probabilities(policy, *spaces, table.observation_of_state)
    check_acts(probabilities[table.reached(probabilities)])
    return float(table.start @ table.values(probabilities, gamma, settings.return_horizon))


def optimal_q_table(env: str | Env, gamma: float = 0.99) -> Array:
    """Return the optimal Q-table, of shape (n_states, n_actions), found by policy iteration on the env's table."""
    return _observed_table(env, gamma).optimal_q(gamma)


def q_learning(
    env: str | Env, gamma: float = 0.99, n_steps: int = 5_000_000, epsilon: float = 0.3, seed: int | None = 0
) -> Array:
    """Return a Q-table learnt by ε-greedy tabular Q-learning, on episodes sampled from the env's table."""
    check_count("n_steps", n_steps, 1)
    check_real("epsilon", epsilon, lambda x: 0 <= x <= 1, "from 0 to 1")
    return _observed_table(env, gamma).q_learning(float(gamma), n_steps, float(epsilon), np.random.default_rng(seed))


def _made(env: str | Env) -> Env:
    return environments.make(env) if isinstance(env, str) else env


def _observed_table(env: str | Env, gamma: float) -> TransitionTable:
    check_real("gamma", gamma, lambda x: 0 <= x < 1, "at least 0 and below 1")
    table = TransitionTable.of(_made(env))
    if table.hides_state:
        raise ValueError("env hides part of its state, so no Q-table over its observations is optimal")
    return table
