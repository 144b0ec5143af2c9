"""Worst cases cancel in a difference as far as the policies act alike, and a stated range bounds them."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import PPO

from benchmarks.estimators import small_gains
from sb3_obi import (
    Column,
    EpsilonGreedy,
    Evaluator,
    TabularPolicy,
    compare,
    evaluate,
    evaluate_policies,
    exact_value,
    optimal_q_table,
)
from tests.helpers import LAKE, RUNS, SEPSIS, Coin, assert_mostly, drift_data, fed, lake_data, lake_evaluator

Q = optimal_q_table(LAKE)
BANDIT = pd.DataFrame({"observation": np.linspace(0, 1, 2000), "action": 0, "action_prob": 1.0}).assign(
    reward=lambda rows: rows.index % 2
)


def is_zero(difference):
    return (difference.value, difference.lower, difference.upper) == (0, 0, 0)


@pytest.mark.parametrize(
    ("policy", "source", "keywords"),
    [
        (optimal_q_table(SEPSIS), SEPSIS, {"behavior": EpsilonGreedy(optimal_q_table(SEPSIS), 0.8), "n_steps": 3000}),
        (EpsilonGreedy(Q, 0.2), lake_data(3000, epsilon=0), {"gamma": 1, "horizon": 100}),
        (Q, LAKE, {"n_episodes": 20}),
        (Coin(0.7), drift_data(50, 0.5, 0), {}),
        (Coin(1), drift_data(50, 0, 0), {}),
        (lambda x: x > 0.7, BANDIT, {"action_space": lake_evaluator().action_space}),
        (Column("advice"), BANDIT.assign(advice=BANDIT.observation > 0.7), {}),
        (PPO("MlpPolicy", "Pendulum-v1", seed=0), "Pendulum-v1", {"n_episodes": 4}),
    ],
    ids=range(8),
)
def test_a_policy_less_its_copy_is_exactly_zero(policy, source, keywords):
    twin = policy if isinstance(policy, PPO) else copy.deepcopy(policy)
    assert is_zero(compare(*evaluate_policies({"a": policy, "b": twin}, source, **keywords).values()))
    assert is_zero(compare(*(evaluate(each, source, **keywords) for each in (policy, twin))))


def test_policies_that_part_only_where_the_data_are_silent_are_no_copies():
    data = lake_data(5000, epsilon=0)
    others = [np.where(np.arange(16) == 9, action, Q.argmax(axis=1)) for action in (0, 3)]
    difference = compare(*(evaluate(policy, data) for policy in others))
    assert exact_value(LAKE, others[0]) - exact_value(LAKE, others[1]) in difference
    assert (difference.value, 0.3 < difference.width < np.inf) == (0, True)
    assert not is_zero(compare(evaluate(Q, data), evaluate(Q, lake_data(5000, seed=1))))


def test_policies_that_agree_on_every_row_are_not_yet_copies():
    difference = compare(*(evaluate(policy, BANDIT) for policy in (lambda x: x > 2, lambda x: x > 3)))
    assert (difference.value, 1e-3 < difference.width < np.inf) == (0, True)


def test_an_action_that_both_take_and_the_data_avoid_may_lead_to_where_they_part():
    """In state 0 only action 0 was tried. Action 1 may lead to state 1, where it pays 1 and action 0 pays nothing."""
    states = np.arange(3000) % 3 > 0
    actions = states & (np.arange(3000) % 2 > 0)
    log = pd.DataFrame({"observation": states, "action": actions, "reward": actions})
    difference = compare(*(evaluate(TabularPolicy([[0.5, 0.5], row]), log) for row in ([0, 1], [1, 0])))
    assert 2 / 3 + 0.5 * 0.99 / 3 in difference
    assert difference.bounded


def test_in_a_bandit_only_the_contexts_where_they_part_count():
    """Both leave the log above 0.7, and they part above 0.95."""
    log = BANDIT.assign(a=1 * (BANDIT.observation > 0.7))
    estimates = evaluate_policies({name: Column(name) for name in "ab"}, log.assign(b=log.a + (log.observation > 0.95)))
    difference = compare(*estimates.values())
    assert 0.3 < estimates["a"].width < np.inf
    assert -0.09 < difference.lower < -0.05 < 0.05 < difference.upper < 0.09


@pytest.mark.slow
@pytest.mark.parametrize("with_probabilities", [True, False])
def test_a_small_gain_on_a_sparse_log(with_probabilities):
    new, old = small_gains.policies(0.2, 3)
    gains = [small_gains.differences(new, old, 20_000, seed, with_probabilities)[0] for seed in range(RUNS)]
    noise = 2 * 1.96 * np.std([gain.value for gain in gains])
    truth = exact_value(SEPSIS, new) - exact_value(SEPSIS, old)
    assert_mostly(gain.bounded and truth in gain for gain in gains)
    assert np.median([gain.width for gain in gains]) < 2 * noise


def test_a_range_bounds_the_interval_and_is_the_last_resort():
    data = lake_data(5000, epsilon=0)
    for policy in (Q, EpsilonGreedy(Q, 0.3), np.eye(4)[[1] * 16]):
        free, held = evaluate(policy, data), evaluate(policy, data, return_range=(0, 1))
        assert (held.lower, held.upper) == pytest.approx((max(free.lower, 0), min(free.upper, 1)))
    assert held.note.startswith(f"Only return_range bounds it. {free.note}")
    difference = compare(held, evaluate(Q, data, return_range=(0, 1)))
    assert -1 <= difference.lower < difference.upper <= 1


@pytest.mark.parametrize("observation", [0, np.linspace(0, 1, 300)])
@pytest.mark.parametrize("reward", [0, 1])
def test_a_range_says_how_large_an_outcome_that_never_came_can_be(observation, reward):
    log = pd.DataFrame({"observation": observation, "action": np.zeros(300), "action_prob": 1, "reward": reward})
    estimate = evaluate(np.zeros_like, log, return_range=(0, 1))
    assert (estimate.value, estimate.width) == pytest.approx((reward, 1 - 0.025 ** (1 / 300)))


def test_a_range_that_the_data_break_is_not_believed(tmp_path):
    assert "outside return_range" in evaluate(Q, lake_data(3000), return_range=(0, 0.5)).note
    with pytest.raises(ValueError, match="lowest, highest"):
        evaluate(Q, lake_data(30), return_range=(1, 0))
    data = lake_data(300)
    fed(lake_evaluator(return_range=[0, np.inf]), replace(data, remarks=("Read oddly.",))).save(tmp_path / "file")
    loaded = Evaluator.load(tmp_path / "file")
    assert (loaded.settings.return_range, "Read oddly." in loaded.estimate().caveat) == ((0, np.inf), True)
