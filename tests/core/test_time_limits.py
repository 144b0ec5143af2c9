"""Logs with one flag for both real ends and time limits."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN

from benchmarks.tasks.simulate import Simulator, TableEnv, as_frame, random_mdp
from sb3_obi import (
    EpsilonGreedy,
    Evaluator,
    evaluate,
    evaluate_federated,
    exact_value,
    merge,
    optimal_q_table,
    read_log,
)
from tests.helpers import STATED, Coin, Drift, assert_same, drift_data, drift_evaluator, fed

MDP = random_mdp(3, 5, 2)
Q = optimal_q_table(MDP)
DRIFT = {"observation_space": Drift().observation_space, "action_space": Drift.action_space}


def limited(limit, env=MDP):
    return gym.wrappers.TimeLimit(env, limit)


def sample(limit, n_steps, seed=0, env=MDP):
    behavior = EpsilonGreedy(optimal_q_table(env), 0.2).source.probabilities
    return Simulator(limited(limit, env)).sample(behavior, n_steps, seed)


def one_flag(data):
    flat = replace(data, observations=data.observations.ravel(), next_observations=data.next_observations.ravel())
    return as_frame(flat).assign(terminated=data.terminated | data.truncated).drop(columns="truncated")


def in_doubt(data):
    done = data.terminated | data.truncated
    return replace(data, terminated=done, truncated=np.zeros_like(done), one_flag=True)


def assert_refused(estimate, limit):
    assert not estimate.bounded
    assert f"marked terminated at step {limit:,}, and one flag cannot tell" in estimate.note


@pytest.mark.parametrize(("gamma", "limit"), [(0.99, 5), (0.99, 100), (0.99, 1000), (1, 100)])
def test_a_known_limit_costs_only_each_episodes_last_step(gamma, limit):
    data = sample(limit, 30_000)
    for assumptions in ({}, STATED):
        estimate = evaluate(Q, one_flag(data), gamma=gamma, horizon=limit, confidence_level=0.999, **assumptions)
        assert estimate.bounded
        assert exact_value(limited(limit), Q, gamma) in estimate
    with_both_flags = evaluate(Q, data, gamma=gamma, horizon=limit, **STATED)
    assert estimate.restated(0.95).width < (1.05 + 1.5 / limit) * with_both_flags.width
    assert_refused(evaluate(Q, one_flag(data), gamma=gamma, horizon=2 * limit), limit)


@pytest.mark.parametrize(("n_episodes", "ending", "limit"), [(2000, 0.02, 30), (5, 0, 100), (200, 0, 200)])
def test_box_observations(n_episodes, ending, limit):
    data = drift_data(n_episodes, 0.5, 0, ending, limit)
    assert_refused(evaluate(Coin(), one_flag(data), **DRIFT), limit)
    assert_refused(evaluate(Coin(), one_flag(data), gamma=1, horizon=300, **DRIFT), limit)
    assert_refused(fed(drift_evaluator(), in_doubt(data)).estimate(), limit)
    estimate = fed(drift_evaluator(horizon=limit), in_doubt(data)).estimate()
    assert Drift.value(0.5, 0.99, ending) in estimate
    assert estimate.bounded
    assert estimate.caveat == f"The {data.truncated.sum():,} ends at the horizon were taken for the time limit."


def coin_toss(chance):
    return TableEnv([[[(1 - chance, 0, 1.0, False), (chance, 0, 1.0, True)]] * 2], np.ones(1))


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0.99, 1])
@pytest.mark.parametrize("derived", [[], ["next_observation"]])
@pytest.mark.parametrize(("chance", "limit"), [(0.1, 10), (0.15, 20), (0.3, 5)])
def test_real_ends_on_the_last_step_are_not_lost(chance, limit, derived, gamma):
    env, q = coin_toss(chance), np.zeros((1, 2))
    data = sample(limit, 300_000, env=env)
    done = one_flag(data).drop(columns=derived)
    assert_refused(evaluate(q, done), limit)
    assert "terminated" not in evaluate(q, data).caveat
    real_ends = done.assign(terminated=data.terminated)
    for log, horizon in ((done, limit), (real_ends, limit), (real_ends, None if gamma < 1 else limit)):
        estimate = evaluate(q, log, gamma=gamma, horizon=horizon, confidence_level=0.999)
        assert exact_value(limited(limit, env), q, gamma) in estimate
        assert estimate.width < 0.07 * estimate.value


def test_files_cut_in_mid_episode():
    def parts(limit):
        log = one_flag(sample(limit, 50_000))
        return [log[first : first + 1024] for first in range(0, len(log), 1024)]

    estimate = evaluate(Q, parts(100), horizon=100, confidence_level=0.999, **STATED)
    assert exact_value(MDP, Q) in estimate
    assert estimate.width < 4
    assert "terminated at step 1,000" in evaluate(Q, parts(1000)).note
    # Without ids, the files are read apart.
    unnamed = [part.drop(columns="episode") for part in parts(1000)]
    assert "terminated at unknown steps" in evaluate(Q, unnamed, columns={"terminated": "terminated"}).note


@pytest.mark.parametrize("gamma", [0.99, 1])
def test_batches_make_no_difference_even_if_all_of_one_is_left_out(gamma):
    data, evaluators = in_doubt(sample(5, 300)), []
    for size in (1, 300):
        evaluators.append(Evaluator(MDP.observation_space, MDP.action_space, Q, gamma=gamma, horizon=5, seed=0))
        evaluators[-1].restart(mid_episode=True)
        assert fed(evaluators[-1], data[2:4]).summary().estimates(with_gaps=True)["target"].note == "No data yet."
        for first in range(4, 300, size):
            evaluators[-1].update(data[first : first + size])
    assert_same(*(evaluator.estimate() for evaluator in evaluators))


def test_a_limit_too_late_to_matter_is_let_pass():
    assert Drift.value(0.5, 0.9, 0) in evaluate(Coin(), one_flag(drift_data(50, 0.5, 0, 0, 100)), gamma=0.9, **DRIFT)


@pytest.mark.parametrize("columns", [{"terminated": "done"}, {"terminated": "done", "truncated": "done"}])
@pytest.mark.parametrize("episodes", [{}, {"episode": 0}])
def test_the_classic_five_columns(columns, episodes):
    frame = one_flag(drift_data(50, 0.5, 0, 0, 40)).rename(columns={"terminated": "done"}).drop(columns="episode")
    assert_refused(evaluate(Coin(), frame.assign(**episodes), columns=columns, **DRIFT), 40)


def test_the_next_episodes_start_is_not_taken_for_a_successor():
    frame = one_flag(sample(5, 30_000))
    reset = frame.assign(next_observation=np.where(frame.terminated, 0, frame.next_observation))
    derived = evaluate(Q, frame.drop(columns="next_observation"), horizon=5)
    assert evaluate(Q, reset, horizon=5).value == pytest.approx(derived.value, abs=0.01)


def test_other_episodes_do_not_hide_a_limit():
    done = one_flag(sample(100, 30_000))
    for others in (sample(100, 100, 1), one_flag(sample(101, 101, 1)), one_flag(sample(200, 20_000, 1))):
        assert_refused(evaluate(Q, [done, others]), 100)
    assert_refused(evaluate(Q, [done, others], horizon=200), 100)
    assert exact_value(MDP, Q) in evaluate(Q, [done, others], horizon=100)


def test_sites_keep_the_doubt(tmp_path):
    spaces = MDP.observation_space, MDP.action_space
    fed(Evaluator(*spaces, Q), in_doubt(sample(100, 5000))).summary().save(tmp_path / "site")
    sites = [Evaluator.load(tmp_path / "site"), fed(Evaluator(*spaces, Q), sample(100, 5000, 1))]
    assert_refused(merge(sites).estimate(), 100)
    with pytest.raises(ValueError, match="client 0: many episodes end at step 100"):
        evaluate_federated(Q, [one_flag(sample(100, 5000))], n_rounds=50, local_steps=10)


@pytest.mark.filterwarnings("ignore:.*optimized memory")
@pytest.mark.parametrize("shared", [False, True])
def test_a_buffer_without_timeouts(shared):
    options = {"optimize_memory_usage": shared, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    buffer = DQN("MlpPolicy", limited(4), learning_starts=10**6, seed=0, **options).learn(20_000).replay_buffer
    assert_refused(evaluate(Q, buffer), 4)
    estimate = evaluate(Q, buffer, horizon=4, confidence_level=0.999)
    assert exact_value(MDP, Q) in estimate
    assert estimate.width < 30


@pytest.mark.parametrize(("gamma", "horizon"), [(0.99, None), (1, 30)])
def test_a_task_of_fixed_length_whose_state_shows_the_time(gamma, horizon):
    table = [[[(0.5, min(s + 1, 23), reward, s == 23) for reward in (0, 1 + a)] for a in range(2)] for s in range(24)]
    day = TableEnv(table, np.eye(24)[0])
    data, q, settings = sample(24, 24_000, env=day), optimal_q_table(day), {"gamma": gamma, "horizon": horizon}
    expected = evaluate(q, data, **settings)
    for log in (one_flag(data), replace(data, truncated=data.terminated)):
        estimate = evaluate(q, log, **settings)
        assert (estimate.lower, estimate.upper) == pytest.approx((expected.lower, expected.upper))
        assert "marked terminated" not in (estimate.caveat or "")
    assert exact_value(limited(24, day), q, gamma) in evaluate(q, one_flag(data), gamma=gamma, horizon=24)


@pytest.mark.parametrize("also_truncated", [False, True])
def test_a_pile_of_ends_under_two_flags_is_believed_only_if_vouched_for(also_truncated):
    data = drift_data(200, 0.5, 0, limit=30)
    log = one_flag(data).assign(truncated=data.truncated & also_truncated)
    finding = f"{data.truncated.sum()} episodes are marked terminated at step 30"
    for estimate in (evaluate(Coin(), log), fed(drift_evaluator(), *read_log(log, *DRIFT.values())).estimate()):
        assert (estimate.bounded, finding in estimate.note, "ends='real'" in estimate.note) == (False, True, True)
    by_hand = replace(in_doubt(data), one_flag=False)
    for estimate in (
        *(evaluate(Coin(), rows, ends="real") for rows in (log, one_flag(data))),
        evaluate(Coin(), log, gamma=1, horizon=300),
        evaluate(Coin(), by_hand),
        fed(drift_evaluator(), by_hand).summary().estimate(),
    ):
        assert finding in estimate.caveat
        assert estimate.width < 6
    assert evaluate(Coin(), data, **DRIFT).caveat is None
