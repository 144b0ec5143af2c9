"""Eligibility traces, and the objectives of the fitted system."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_obi import (
    Constant,
    EpsilonGreedy,
    Evaluator,
    Polynomial,
    TabularPolicy,
    Transitions,
    evaluate,
    exact_value,
    optimal_q_table,
)
from tests.helpers import LAKE, RUNS, assert_covers, drift_data, drift_evaluator, fed, lake_data, lake_evaluator

Q = optimal_q_table(LAKE)


@pytest.mark.parametrize("step_size", [None, Constant(0.05)])
@pytest.mark.parametrize("one_hot", [True, False])
def test_traces_match_a_dense_loop(step_size, one_hot):
    rng, n = np.random.default_rng(0), 600
    table = np.eye(3) if one_hot else rng.random((3, 2))
    path, actions, rewards = rng.integers(3, size=n + 2), rng.integers(2, size=n), rng.normal(size=n)
    terminated, truncated = rng.random((2, n)) < 0.1
    data = Transitions(
        path[:-2], actions, rewards, path[2:], terminated, truncated, np.full(n, np.log(0.5)), np.arange(n) % 2
    )

    traces, theta, iterates, a, b = np.zeros((2, table.shape[1])), np.zeros(table.shape[1]), [], 0, 0
    for t in range(n):
        z = [0.6, 1.4][actions[t]] * (0.9 * 0.8 * traces[t % 2] + table[path[t]])
        difference = table[path[t]] - 0.9 * ~terminated[t] * table[path[t + 2]]
        a, b, traces[t % 2] = a + np.outer(z, difference), b + rewards[t] * z, z * ~(terminated[t] | truncated[t])
        theta = theta + 0.05 * (rewards[t] - difference @ theta) * z
        iterates.append(theta)
    expected = np.linalg.solve(a, b) if step_size is None else np.mean(iterates, axis=0)

    settings = {
        "gamma": 0.9,
        "trace_decay": 0.8,
        "step_size": step_size,
        "features": None if one_hot else table.__getitem__,
    }
    evaluator = fed(
        Evaluator(spaces.Discrete(3), spaces.Discrete(2), TabularPolicy([[0.3, 0.7]] * 3), **settings), data
    )
    np.testing.assert_allclose([estimate.value for estimate in evaluator.state_values([0, 1, 2])], table @ expected)


@pytest.mark.slow
def test_traces_cover_off_policy():
    policy = EpsilonGreedy(Q, 0.2)
    estimates = (evaluate(policy, lake_data(10_000, seed=seed), trace_decay=0.7, seed=seed) for seed in range(RUNS))
    assert_covers(exact_value(LAKE, policy), (estimate.unguarded() for estimate in estimates))


@pytest.mark.parametrize("method", ["td", "tdc", "gtd1", "gtd2"])
def test_the_objectives_are_those_of_the_fitted_system(method):
    data, settings = drift_data(100, 0.5, 0), {"features": np.cos, "estimand": "fixed_point", "method": method}
    estimate = fed(drift_evaluator(step_size=Polynomial(0.01), **settings), data).estimate(start_states=[[0]])
    phi, next_phi = np.cos(data.observations[:, 0]), np.cos(data.next_observations[:, 0])
    update = np.mean(phi * (data.rewards + (0.99 * ~data.terminated * next_phi - phi) * estimate.value))
    assert estimate.diagnostics["neu"] == pytest.approx(update**2, rel=1e-4)
    assert estimate.diagnostics["mspbe"] == pytest.approx(update**2 / np.mean(phi**2), rel=1e-4)
    for default in (fed(drift_evaluator(method=method), data), fed(lake_evaluator(method=method), lake_data(500))):
        assert 0 <= default.estimate().diagnostics["neu"] < 1e-2
