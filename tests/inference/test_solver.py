"""The intervals and tests of ``LinearSolver``."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.tasks.simulate import two_state_chain
from sb3_obi import Constant, LinearSolver, Polynomial
from sb3_obi.lsa.path import segment_lengths
from tests.helpers import RUNS, assert_covers

KINDS = ["plugin", "batch_means", "random_scaling"]


def test_the_path_of_scalar_steps_is_that_of_their_iterates():
    rewards, ones = 1e6 + np.random.default_rng(0).normal(size=30_000), np.ones((30_000, 1))
    solver = LinearSolver(1, step_size=Constant(1.0, burn_in=100), interval="random_scaling", n_bootstrap=0)
    solver.update(ones, ones, rewards)
    # With a step of 1, each iterate is the last reward.
    bridge = np.cumsum(rewards[100:] - rewards[100:].mean())
    estimate = solver.estimate([1])
    assert estimate.upper - estimate.value == pytest.approx(6.747 * np.sqrt(np.mean(bridge**2)) / len(bridge), rel=0.1)
    assert segment_lengths(30_000, 100).sum() == len(bridge)


def test_the_plugin_is_the_clustered_sandwich():
    u, v, r = two_state_chain(0, 2000)
    blocks, solver = np.arange(2000) // 25, LinearSolver(1, interval="plugin", n_bootstrap=0)
    solver.update(u, v, r, blocks)
    theta = (u.T @ r / (u.T @ v)).item()
    sums = np.bincount(blocks, u[:, 0] * (r - v[:, 0] * theta)) / (u.T @ v).item()
    estimate = solver.estimate([1])
    assert estimate.upper - theta == pytest.approx(stats.t.ppf(0.975, 79) * np.sqrt(sums @ sums * 80 / 79))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step_size", [None, Polynomial(0.5, 0.55, burn_in=2000)])
def test_coverage_under_markov_noise(kind, step_size):
    def estimates():
        for seed in range(RUNS):
            solver = LinearSolver(1, step_size=step_size, interval=kind, n_bootstrap=0)
            solver.update(*two_state_chain(seed, 50_000))
            yield solver.estimate([1])

    assert_covers(20 / 51, estimates())


@pytest.mark.slow
@pytest.mark.parametrize(("extrapolate", "bias"), [(False, 0.03686), (True, 0.00416)])
def test_extrapolation_removes_most_of_a_constant_steps_bias(extrapolate, bias):
    """The biases are exact, from the stationary law of the chain and the iterate together."""
    solver = LinearSolver(1, step_size=Constant(0.02, burn_in=1000, extrapolate=extrapolate), interval="random_scaling")
    solver.update(*two_state_chain(0, 2_000_000))
    assert solver.estimate([1]).value == pytest.approx(20 / 51 + bias, abs=0.003)


@pytest.mark.parametrize("kind", ["auto", *KINDS])
def test_joint_hypotheses(kind):
    true, false = [], []
    for seed in range(100):
        rng, solver = np.random.default_rng(seed), LinearSolver(3, interval=kind, seed=seed)
        x = rng.normal(size=(5000, 3)) @ np.triu(np.ones((3, 3)))
        solver.update(x, x, x @ [1, 1, 2] + rng.normal(size=5000))
        true.append(solver.test([[1, -1, 0], [0, 0, 1]], [0, 2]).p_value)
        false.append(solver.test([[1, -1, 0], [0, 0, 1]], [0, 2.1]).p_value)
    assert stats.kstest(true, "uniform").pvalue > 1e-3
    assert np.median(false) < 0.01
    with pytest.raises(ValueError, match="redundant"):
        solver.test([[1, 0, 0], [2, 0, 0]], [1, 2])


def test_blocks_may_have_any_numbers():
    ones, noise = np.ones((5000, 1)), np.random.default_rng(0).normal(size=5000)

    def std_error(blocks, interval="plugin"):
        solver = LinearSolver(1, interval=interval)
        solver.update(ones, ones, noise, blocks)
        return solver.estimate([1]).std_error

    days = np.arange(5000) // 50
    assert std_error(86_400 * days) == std_error(days) == pytest.approx(5000**-0.5, rel=0.25)
    with pytest.raises(ValueError, match="no place in a path"):
        std_error(days, "batch_means")


def test_a_path_of_one_segment_has_no_interval():
    solver = LinearSolver(1, interval="random_scaling")
    solver.update(*two_state_chain(0, 40))
    assert solver.estimate([1]).upper == np.inf
