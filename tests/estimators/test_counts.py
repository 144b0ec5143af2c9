"""When the counts are used, and their guards."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete

from benchmarks.estimators import other_envs
from benchmarks.tasks.simulate import Simulator, as_frame, random_mdp
from sb3_obi import (
    EpsilonGreedy,
    Evaluator,
    TabularPolicy,
    Transitions,
    compare,
    evaluate,
    evaluate_policies,
    exact_value,
    optimal_q_table,
)
from tests.helpers import LAKE, RUNS, SEPSIS, Coin, assert_covers, episodes, fed, lake_data, lake_evaluator

Q = optimal_q_table(LAKE)


def estimate(data, target, n_states, **settings):
    return fed(Evaluator(Discrete(n_states), Discrete(2), target, **{"seed": 0} | settings), data).estimate()


def counted(data, table, **settings):
    """Without probabilities, only the counts can speak."""
    return estimate(replace(data, behavior_log_probs=None), TabularPolicy(table), len(table), **settings)


def test_the_counts_are_td_with_one_feature_for_each_state():
    """The published matrix gain gets one-hot features, and the actions' frequencies as the behaviour."""
    data = lake_data(16_000)
    tries = np.zeros((16, 4))
    np.add.at(tries, (data.observations, data.actions), 1)
    frequencies = tries[data.observations, data.actions] / tries.sum(axis=1)[data.observations]
    data = replace(data, behavior_log_probs=np.log(frequencies))
    counts, td = (
        fed(lake_evaluator(estimand="fixed_point", features=features), data).estimate()
        for features in (None, lambda states: np.eye(16)[states])
    )
    assert (counts.estimator, td.estimator) == ("counts", "fixed point")
    assert counts.value == pytest.approx(td.value, rel=1e-9)
    # The counts stretch the residuals of rarely tried actions a little.
    assert counts.std_error == pytest.approx(td.std_error, rel=0.03)
    assert np.corrcoef(counts.replicates, td.replicates)[0, 1] > 0.99


def test_the_counts_are_used_where_they_are_clearly_narrower():
    off_policy = fed(lake_evaluator(), lake_data(20_000)).estimate()
    assert off_policy.estimator == "counts"
    on_policy = evaluate(EpsilonGreedy(optimal_q_table(SEPSIS), 0.25), SEPSIS, n_steps=5000)
    assert (on_policy.estimator, on_policy.caveat) == ("scores", None)


def test_a_hidden_sum_of_earlier_actions():
    def run(seed):
        actions = (np.random.default_rng(seed).random((200, 20)) < 0.9).astype(int)
        rewards = np.pad((2.0 * actions - 1).sum(axis=1, keepdims=True), ((0, 0), (19, 0)))
        return estimate(episodes(actions, rewards, Coin(0.9)), Coin(1), 21, gamma=1, horizon=20, seed=seed)

    estimates = list(map(run, range(RUNS)))
    assert_covers(20, estimates, widest=5)


def test_a_hidden_clock_is_found_without_probabilities():
    rng = np.random.default_rng(0)
    data = episodes(rng.integers(2, size=(100, 30)), rng.normal(1, 1, size=(100, 30)))
    timeless = replace(data, observations=0 * data.actions, next_observations=0 * data.actions)
    assert "hide part of the state" in counted(timeless, [[0, 1]], gamma=0.9).note


def test_mild_confounding_with_logged_probabilities():
    def run(seed):
        rng = np.random.default_rng(seed)
        sick = rng.random(2000) < 0.5
        chance = np.where(sick, 0.8, 0.2)
        treated = rng.random(2000) < chance
        data = episodes(1 * treated[:, None], 1.0 * (rng.random(2000) < np.where(sick, 0.61, 0.69))[:, None])
        log_probs = np.log(np.where(treated, chance, 1 - chance))
        return estimate(replace(data, behavior_log_probs=log_probs), Coin(1), 2, seed=seed)

    assert_covers(0.65, map(run, range(RUNS)), widest=0.1)


def test_an_early_action_that_pays_late():
    def run(seed):
        # The first action pays at the last step, and no state shows it.
        rng = np.random.default_rng(seed)
        actions = rng.integers(2, size=(400, 4))
        rewards = np.pad(0.6 * actions[:, :1] + rng.normal(size=(400, 1)), ((0, 0), (3, 0)))
        return estimate(episodes(actions, rewards), Coin(1), 5, gamma=1, horizon=4, seed=seed)

    assert_covers(0.6, map(run, range(RUNS)), widest=1)


@pytest.mark.slow
def test_the_scores_catch_a_strong_effect_that_the_first_order_cannot_see():
    def run(seed):
        # The last step pays if the first two actions were alike, which neither shows on its own.
        rng = np.random.default_rng(seed)
        actions = rng.integers(2, size=(1000, 4))
        rewards = np.pad(4.0 * (actions[:, :1] == actions[:, 1:2]) + rng.normal(size=(1000, 1)), ((0, 0), (3, 0)))
        return estimate(episodes(actions, rewards), Coin(1), 5, gamma=1, horizon=4, seed=seed)

    assert_covers(4, map(run, range(RUNS)), widest=1.2)


def test_a_state_that_shows_only_in_the_step_before():
    rng = np.random.default_rng(0)
    states = rng.integers(4, size=3001)
    rewards, ends = (np.roll(states[:-1], 1) == states[:-1]) + rng.normal(size=3000), rng.random(3000) < 0.1
    data = Transitions(states[:-1], 0 * ends, rewards, states[1:], ends, ends & False)
    assert "hide part of the state" in counted(data, [[1, 0]] * 4).note


def test_a_log_cut_at_one_step_is_not_taken_to_hide_state():
    env = other_envs.limited(random_mdp(0, 3, 2), 6)
    for state in env.unwrapped.P:
        state[:] = [[(0.8 * p, *rest) for p, *rest in outcomes] + [(0.2, 0, 1.0, True)] for outcomes in state]
    log = as_frame(Simulator(env).sample(np.full((3, 2), 0.5), 80_000, 0)).drop(columns="next_observation")
    found = evaluate(np.eye(2)[[0, 0, 0]], log.drop(columns="action_prob"), gamma=0.9, confidence_level=0.999)
    assert found.diagnostics["hidden_state_score"] < 3
    assert found.bounded
    assert exact_value(env, np.eye(2)[[0, 0, 0]], 0.9) in found


def test_a_difference_takes_the_counts_where_only_it_gains_by_them():
    q = optimal_q_table(SEPSIS)
    policies = {"acted": EpsilonGreedy(q, 0.05), "greedy": q}
    log = Simulator(other_envs.registered(SEPSIS)).sample(policies["acted"].source.probabilities, 200_000, 0)
    acted, greedy = evaluate_policies(policies, log).values()
    assert (acted.estimator, greedy.estimator, compare(greedy, acted).estimator) == ("scores", "counts", "counts")
    assert compare(greedy, acted).bounded
    assert exact_value(SEPSIS, q) - exact_value(SEPSIS, policies["acted"]) in compare(greedy, acted)


def test_guards_combine_alike_in_any_order():
    found = other_envs.run(other_envs.ENVS["Taxi, rainy"], other_envs.SETTINGS["From uniform"], 0)[1]
    assert found.note.count("Widened") >= 3
    for guards in permutations(found.fit.guards):
        again = found.restated(fit=replace(found.fit, guards=guards))
        assert (again.lower, again.upper) == pytest.approx((found.lower, found.upper))


def test_guard_an_untried_action_may_be_the_best_or_the_worst():
    found = counted(episodes(np.zeros((5000, 1), int), np.linspace(0, 1, 5000)[:, None]), [[0.7, 0.3]] * 2)
    assert (found.lower, found.upper) == pytest.approx((0.35, 0.65))


def test_guard_a_dead_end_is_added_to_the_noise():
    # A fifth of the episodes go on to a state in which the target's action was never tried.
    rewards, dead = np.linspace(0, 1, 100), np.arange(100) % 5 == 0
    rows = [[(0, 1, r, 1, not d), *[(1, 0, 0.0, 0, True)] * int(d)] for r, d in zip(rewards, dead, strict=True)]
    data = Transitions(*zip(*(row for episode in rows for row in episode), strict=True), [False] * 120)
    found = counted(data, [[0, 1]] * 2, gamma=1, horizon=2)
    span = max(1 + found.value - 0.5, 1)
    assert found.unguarded().width + 0.2 * span * 0.95 < found.width < np.inf


def test_guard_actions_missing_by_chance_cost_less_than_their_worst_case():
    rng = np.random.default_rng(0)
    states, actions = rng.integers(400, size=2000), rng.integers(4, size=2000)
    data = Transitions(states, actions, rng.random(2000), states, states >= 0, states < 0, np.full(2000, np.log(0.25)))
    evaluator = fed(Evaluator(Discrete(400), Discrete(4), TabularPolicy(np.full((400, 4), 0.25)), seed=0), data)
    found = evaluator.estimate(start_distribution=np.full(400, 1 / 400))
    assert 0.5 in found
    assert found.width < found.diagnostics["unseen_mass"] / 2


def test_guard_a_pair_tried_once_borrows_its_states_spread():
    def run(seed):
        rng = np.random.default_rng(seed)
        actions = np.tile([0, 0, 0, 0, 1, 1, 2], 40)
        data = Transitions(np.arange(280) // 7, actions, rng.normal(size=280), 0 * actions, actions >= 0, actions < 0)
        evaluator = Evaluator(Discrete(40), Discrete(3), TabularPolicy([[0, 0.6, 0.4]] * 40), seed=seed)
        return fed(evaluator, data).estimate().unguarded()

    assert_covers(0, map(run, range(RUNS)), widest=0.5)


def planned(seed, n_states, gain):
    """The best action by the log's own means. Action 0 is truly better by ``gain``."""
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(n_states, size=4000), rng.integers(5, size=4000)
    log = pd.DataFrame({"observation": states, "action": actions, "terminated": True, "episode": range(4000)})
    log["reward"] = gain * (actions == 0) + rng.normal(size=4000)
    means = log.groupby(["observation", "action"]).reward.mean().unstack(fill_value=-9).to_numpy()
    return gain * np.mean(means.argmax(axis=1) == 0), evaluate(means, log, trained_on_data=True, seed=seed)


@pytest.mark.slow
def test_guard_a_policy_planned_on_the_log_is_covered_or_refused():
    _, lucky = planned(0, 100, gain=0)
    assert not lucky.bounded
    assert "Hold some episodes out" in lucky.note
    assert lucky.value == pytest.approx(0, abs=0.1)
    assert_covers(*zip(*(planned(seed, 5, gain=1) for seed in range(RUNS)), strict=True), widest=0.2)
