"""Intervals without an ensemble, constant steps, traces and joint tests."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from benchmarks.finite_coverage import CASES
from benchmarks.simulate import two_state_chain
from sb3_obi import (
    Constant,
    EpsilonGreedy,
    Evaluator,
    LinearSolver,
    PolicyEvaluationCallback,
    Polynomial,
    TabularPolicy,
    Transitions,
    compare,
    evaluate,
    evaluate_policies,
    exact_value,
    optimal_q_table,
)
from sb3_obi.inference import random_scaling
from sb3_obi.lsa.path import segment_lengths
from tests.helpers import (
    LAKE,
    RUNS,
    Coin,
    Drift,
    assert_covers,
    assert_same,
    drift_data,
    drift_evaluator,
    events,
    fed,
    lake_data,
    lake_evaluator,
    quick_ppo,
)

KINDS, Q = ["plugin", "batch_means", "random_scaling"], optimal_q_table(LAKE)


def test_random_scaling_check_values():
    """The quantiles are those of Abadir and Paruolo; the scale was worked out in fractions."""
    levels = np.array([0.5, 0.8, 0.9, 0.95, 0.99, 0.999])
    found = [random_scaling.critical_value(error_rate) for error_rate in 1 - levels]
    np.testing.assert_allclose(found, [1.8596, 3.8749, 5.3227, 6.7473, 10.0173, 14.6590], atol=1e-4)
    assert np.quantile(random_scaling.joint_statistics(1), 0.95) ** 0.5 == pytest.approx(6.747, rel=0.02)
    for offset in (0, 1e8):
        assert random_scaling.scale_of_segments((np.array([1, 2, 4, 8]) + offset) / 4, np.ones(4)) == pytest.approx(
            367 / 512
        )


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


@pytest.mark.parametrize("kind", KINDS)
def test_coverage_on_finite_spaces(kind):
    truths, pooled = [], []
    for name in (
        "Sepsis, optimal from ε = 0.05",
        "Sepsis, optimal from uniform",
        "Hidden diabetes, on-policy, ε = 0.25",
    ):
        truth, estimates = CASES[name].run(70, interval=kind, n_bootstrap=0)
        assert not np.median([estimate.width for estimate in estimates]) > 1.6 * CASES[name].bound
        truths += [truth] * len(estimates)
        pooled += estimates
    assert_covers(truths, pooled)
    assert len(pooled[0].replicates) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_coverage_on_box_observations(kind):
    estimates = [
        fed(drift_evaluator(Coin(0.6), interval=kind), drift_data(600, 0.5, seed)).estimate() for seed in range(RUNS)
    ]
    assert_covers(Drift.value(0.6, 0.99), estimates, widest=8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step_size", [None, Polynomial(0.5, 0.55, burn_in=2000)])
def test_coverage_under_markov_noise(kind, step_size):
    def estimates():
        for seed in range(RUNS):
            solver = LinearSolver(1, step_size=step_size, interval=kind, n_bootstrap=0)
            solver.update(*two_state_chain(seed, 50_000))
            yield solver.estimate([1])

    assert_covers(20 / 51, estimates())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step_size", [None, Polynomial()])
def test_batching_and_saving_change_nothing_and_the_guards_apply(kind, step_size, tmp_path):
    data, settings = lake_data(20_000), {"interval": kind, "n_bootstrap": 0, "step_size": step_size}
    fed(lake_evaluator(**settings), data[:7], data[7:17_000]).save(tmp_path / "file")
    estimate = fed(Evaluator.load(tmp_path / "file"), data[17_000:]).estimate()
    assert_same(estimate, fed(lake_evaluator(**settings), data).estimate())
    assert 0.542026 in estimate
    assert (0.542026 in estimate.unguarded()) == (step_size is None)


@pytest.mark.parametrize("kind", KINDS)
def test_differences_and_the_callback(kind, tmp_path):
    policies = {"a": EpsilonGreedy(Q, 0.2), "b": EpsilonGreedy(Q, 0.3)}
    truth = exact_value(LAKE, policies["a"]) - exact_value(LAKE, policies["b"])
    pairs = (evaluate_policies(policies, lake_data(10_000, seed=seed), interval=kind) for seed in range(RUNS))
    assert_covers(truth, (compare(*pair.values()) for pair in pairs))
    callback = PolicyEvaluationCallback(EpsilonGreedy(Q, 1), interval=kind, n_bootstrap=0)
    quick_ppo(LAKE, tensorboard_log=str(tmp_path)).learn(2048, callback=callback)
    assert events(tmp_path).Scalars("value/target/upper")[-1].value == pytest.approx(callback.estimate().upper)
    assert callback.estimate().bounded


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PolicyEvaluationCallback(interval="random_scaling"), "must not change"),
        (lambda: lake_evaluator(n_bootstrap=0), "need no ensemble"),
        (lambda: lake_evaluator(interval="plugin").ensemble(), "keeps no ensemble"),
        (lambda: lake_evaluator(interval="batch_means").update(replace(lake_data(5), groups=range(5))), "time order"),
        (lambda: evaluate(Q, lake_data(500)).restated(interval="plugin"), "evaluate again"),
        (lambda: compare(evaluate(Q, lake_data(500)), evaluate(Q, lake_data(500), interval="plugin")), "like kinds"),
        (lambda: lake_evaluator(trace_decay=0.5, method="tdc"), "needs method='td'"),
        (lambda: Polynomial(extrapolate=True), "needs a Constant"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_path_is_unbounded_once_its_target_changes():
    policy = Coin()
    evaluator = fed(drift_evaluator(policy, interval="random_scaling"), drift_data(100, 0.5, 0))
    policy.chance = 0.6
    assert "must not change" in evaluator.estimate().note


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


def test_random_scaling_covers_when_the_behaviour_changes():
    def estimate(seed):
        evaluator = fed(lake_evaluator(interval="random_scaling"), lake_data(10_000, 0, seed))
        evaluator.restart()
        return fed(evaluator, lake_data(30_000, 1, 999 + seed)).estimate()

    truth = exact_value(LAKE, optimal_q_table(LAKE))
    assert_covers(truth, map(estimate, range(RUNS)), level=0.92)
