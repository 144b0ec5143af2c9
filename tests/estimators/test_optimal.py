import gymnasium as gym
import numpy as np
import pytest

from benchmarks.estimators.optimal import CASES
from benchmarks.tasks.simulate import random_mdp
from sb3_obi import (
    Constant,
    Evaluator,
    ModelPolicy,
    PolicyEvaluationCallback,
    Polynomial,
    Transitions,
    exact_value,
    optimal_q_table,
    optimal_value,
)
from sb3_obi.estimators.counts.averaged_q import AveragedQ
from tests.helpers import LAKE, RUNS, SEPSIS, assert_all_hold, assert_covers, events, fed, lake_evaluator, quick_ppo


@pytest.mark.slow
def test_the_default_covers():
    tables, estimates = [], []
    for make, gamma, n_steps in (case for name, case in CASES.items() if "4x4" in name or "Random" in name):
        for seed in range(40):
            tables.append(optimal_q_table(make(seed), gamma))
            estimates.append(estimate := optimal_value(make(seed), gamma, min(n_steps, 10_000), seed))
    assert_covers([q[0].max() for q in tables], estimates)
    assert_covers([q[0, 1] for q in tables], (estimate.q_value(0, 1) for estimate in estimates))
    assert estimate.n_transitions == min(n_steps, 10_000)


def test_sepsis_is_corrected_for_the_bias_of_the_maximum():
    estimate = optimal_value(SEPSIS, n_steps=200_000, n_bootstrap=50, confidence_level=0.99)
    assert estimate.bounded
    assert 0.448630 in estimate
    assert estimate.diagnostics["maximization_bias"] > 0
    assert estimate.unguarded().lower - estimate.lower > 1.49 * estimate.diagnostics["maximization_bias"]
    assert not estimate.q_value(0, 0).bounded


def test_an_untried_action_may_be_the_best():
    estimate = optimal_value(random_mdp(0, 20, 8), 0.9, n_steps=155)
    assert "never tried" in estimate.note
    assert estimate.value + 5 < estimate.upper < np.inf


def test_a_wrapper_that_changes_rewards_is_not_bypassed_by_the_table():
    doubled = gym.wrappers.TransformReward(gym.make(LAKE), lambda reward: 2 * reward)
    assert optimal_value(doubled, n_steps=20_000).value == pytest.approx(2 * 0.542, abs=0.25)


@pytest.mark.slow
def test_hidden_state_leaves_the_optimum_unknown():
    assert not optimal_value(gym.make(SEPSIS, p_diabetes=0.5), n_steps=40_000, n_bootstrap=5).bounded


@pytest.mark.slow
@pytest.mark.parametrize("round_length", [1, 6])
def test_averaged_q_learning_matches_a_plain_loop(round_length):
    rng, n = np.random.default_rng(0), 600
    states, actions = np.divmod(np.arange(n) % 6 if round_length > 1 else rng.integers(6, size=n), 2)
    rewards, successors, ends = rng.normal(size=n), rng.integers(3, size=n), rng.random(n) < 0.1
    learner = AveragedQ(3, 2, 0.7, Polynomial(1, 0.6, burn_in=60), round_length)
    for part in (slice(250), slice(250, None)):
        learner.update(states[part], actions[part], rewards[part], successors[part], ends[part])

    q, visits, tables = np.zeros((3, 2)), np.zeros((3, 2)), []
    for t, pair in enumerate(zip(states, actions, strict=True)):
        if t % round_length == 0:
            old = q.copy()
        visits[pair] += 1
        q[pair] += visits[pair] ** -0.6 * (rewards[t] + 0.7 * ~ends[t] * old[successors[t]].max() - q[pair])
        tables.append(np.column_stack([q, q.max(axis=1)]))
    np.testing.assert_allclose(learner.ensemble().theta, np.mean(tables[60:], axis=0).ravel())


@pytest.mark.slow
@pytest.mark.parametrize(("method", "n_steps"), [("synchronous", 100_000), ("trajectory", 6000)])
def test_averaged_q_learning_covers_where_it_can_arrive(method, n_steps):
    env = random_mdp(2, 3, 2)
    q, step_size = optimal_q_table(env, 0.5), Polynomial(1, 0.6, burn_in=n_steps // 10)
    # The published interval holds only if no actions come close to a tie.
    assert np.ptp(q, axis=1).min() > 0.5
    runs = [
        optimal_value(env, 0.5, n_steps, seed, method=method, step_size=step_size, n_bootstrap=20) for seed in range(20)
    ]
    assert_all_hold(q[0].max(), (run.unguarded() for run in runs))
    assert_all_hold(q[0, 1], (run.q_value(0, 1).unguarded() for run in runs))
    assert (runs[0].interval, runs[0].method) == ("random_scaling", method)


def test_q_learning_that_has_not_arrived_says_so():
    estimate = optimal_value(LAKE, n_steps=5000, method="synchronous")
    assert estimate.bounded
    assert (0.542026 in estimate, 0.542026 in estimate.unguarded(), "converged" in estimate.note) == (True, False, True)


@pytest.mark.slow
def test_the_callback_logs_the_distance_from_optimal(tmp_path):
    callback = PolicyEvaluationCallback({"agent": "current", "best": "optimal"}, log_freq=4096, seed=0)
    model = quick_ppo(LAKE, tensorboard_log=str(tmp_path)).learn(12_288, callback=callback)
    gap = callback.history[-1]
    assert (gap.target, gap.bounded) == ("best - agent", True)
    assert 0.542026 - exact_value(LAKE, ModelPolicy(model)) in gap
    assert events(tmp_path).Scalars("value/best - agent/lower")[-1].value == pytest.approx(gap.lower)
    callback.save(tmp_path / "file")
    assert PolicyEvaluationCallback.load(tmp_path / "file").history[-1].lower == gap.lower


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "CartPole-v1"}, "finite spaces"),
        ({"env": "Blackjack-v1", "method": "synchronous"}, "needs a table"),
        ({"step_size": Constant(0.1)}, "step_size"),
        ({"gamma": 1}, "gamma"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        optimal_value(**{"env": LAKE} | arguments)


def test_few_samples_of_each_pair_give_a_wide_interval():
    estimates = [optimal_value("obi/Sepsis-v0", n_steps=10_000, seed=seed, n_bootstrap=30) for seed in range(5)]
    assert all(estimate.bounded and estimate.value > 0.6 and 0.4486 in estimate for estimate in estimates)


@pytest.mark.parametrize("n_tries", [1, 5])
def test_a_better_action_that_was_seldom_tried_is_not_ruled_out(n_tries):
    def estimate(seed):
        zeros, actions = np.zeros(2000, int), np.arange(2000) < n_tries
        rewards = np.random.default_rng(seed).random(2000) < 0.2 + 0.2 * actions
        evaluator = Evaluator(gym.spaces.Discrete(1), gym.spaces.Discrete(2), "optimal", n_bootstrap=30, seed=seed)
        return fed(evaluator, Transitions(zeros, actions, rewards, zeros, zeros == 0, zeros != 0)).estimate()

    assert_covers(0.4, map(estimate, range(RUNS)))


def test_a_table_that_the_env_does_not_follow_is_not_used():
    assert "table" in optimal_value(gym.make("Taxi-v4"), n_steps=3000, n_bootstrap=2).caveat
    assert optimal_value(gym.make("Taxi-v4", fickle_passenger=True), n_steps=3000, n_bootstrap=2).caveat is None


def test_the_optimal_target_refuses_settings_that_it_would_ignore():
    with pytest.raises(ValueError, match="step_size has no part"):
        lake_evaluator("optimal", step_size=Polynomial())


def test_q_learning_reports_its_own_start_and_error():
    def estimate(**keywords):
        return optimal_value(LAKE, n_steps=5000, method="synchronous", step_size=Polynomial(1, 0.6, **keywords))

    assert estimate(theta0=np.ones(64)).value > 0.8 > 0.3 > estimate().value
    assert estimate().diagnostics["mspbe"] > 1e-6
    with pytest.raises(ValueError, match="burn_in must be below"):
        estimate(burn_in=5000)
