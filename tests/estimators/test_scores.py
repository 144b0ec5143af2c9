"""Episode scores: cases worked by hand, their equality with TD, then each guard on data that need it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

from benchmarks.estimators import box_coverage
from sb3_obi import Evaluator, Policy, Transitions, merge
from sb3_obi.estimators.scores.by_age import ValuesByAge
from sb3_obi.estimators.scores.life_table import N_SIGNED, REWARD
from tests.helpers import RUNS, Coin, Drift, assert_covers, drift_data, drift_evaluator, episodes, fed


class ByAge(Policy):
    """Takes action 1 with a chance that depends on the age, which the observation shows."""

    sample = None

    def __init__(self, chance):
        self.chance = chance

    def log_prob(self, observations, actions, context=None):
        chance = self.chance(observations[:, 0])
        with np.errstate(divide="ignore"):
            return np.log(np.where(actions == 1, chance, 1 - chance))


def estimate(data, target=None, **settings):
    horizon = int(data.next_observations.max())
    evaluator = drift_evaluator(target, **{"gamma": 1, "horizon": horizon} | settings)
    return fed(evaluator, data).estimate()


def test_a_life_table_worked_by_hand():
    # Rewards by age: (1, 2), (3), (5, 6) and (7, cut short). So U_1 = 4, and U_0 = 4 + ¾ · 4.
    ages, ended = np.array([[0], [1], [0], [0], [1], [0]]), np.array([0, 1, 1, 0, 1, 0], bool)
    data = Transitions(ages, [0] * 6, [1, 2, 3, 5, 6, 7], ages + 1, ended, ages[:, 0] < 0, np.full(6, np.log(0.5)))
    evaluator = fed(drift_evaluator(gamma=1, horizon=2), data)
    assert (evaluator.estimate().value, evaluator.estimate().estimator) == (7, "scores")
    np.testing.assert_allclose(evaluator.ensemble()[:, 0], evaluator.estimate().replicates)
    assert evaluator.ensemble().mean(dim=0).tolist() == pytest.approx([7, 4, 0], abs=0.3)


def test_ratios_worked_by_hand():
    # The ratios are 1.6, 0.4 and 1.6.
    data = episodes(np.array([[1], [0], [1]]), np.array([[1.0], [10.0], [4.0]]))
    assert estimate(data, Coin(0.8)).value == pytest.approx((1.6 + 4 + 6.4) / 3.6)


def test_the_scores_and_their_replicates_are_td_with_a_feature_for_each_age():
    """The reference forms each step's A and b in full, and solves the dense system."""
    data, n_ages, gamma = drift_data(12, 0.5, seed=0, ending=0.1, limit=11), 11, 0.9
    data = replace(data, terminated=data.terminated | data.truncated, truncated=np.zeros(len(data), bool))
    evaluator = fed(drift_evaluator(Coin(0.6), gamma=gamma), data)
    steps = evaluator.storage.window.last(len(data))
    ratios = np.split(np.where(data.actions, 1.2, 0.8), np.flatnonzero(steps.times == 0)[1:])
    weights = np.concatenate([np.cumprod(each) for each in ratios])
    phi, next_phi = np.eye(n_ages)[steps.times], np.eye(n_ages, k=1)[steps.times]
    difference = phi - gamma * ~data.terminated[:, None] * next_phi
    matrix = (weights * phi.T) @ difference
    theta = np.linalg.solve(matrix, (weights * phi.T) @ data.rewards)
    signs = evaluator.targets["target"].weights.signs(steps.blocks)
    deviations = np.linalg.solve(matrix, (weights * (data.rewards - difference @ theta) * phi.T) @ signs)

    found = evaluator.estimate()
    n = found.diagnostics["effective_episodes"]
    replicates = theta + np.sqrt(n / (n - 1)) * deviations.T
    assert found.value == pytest.approx(theta[0])
    np.testing.assert_allclose(found.replicates, replicates[:, 0])
    np.testing.assert_allclose(evaluator.ensemble()[:, :n_ages], replicates)


def test_the_replicates_are_solved_on_the_device_of_their_sums():
    """A tensor on torch's meta device has no values, so it cannot be turned into an array or mixed with the CPU's."""
    system = ValuesByAge(np.tile([4.0, 2, 0, 1], (5, 1)), drift_evaluator().settings)
    signed = torch.empty(5, N_SIGNED, 3, dtype=torch.float64, device="meta")
    deviations = system.solve(system.signed_errors(signed, system.values, REWARD))
    assert (deviations.device, deviations.shape) == (signed.device, (6, 3))


def test_on_whole_episodes_of_its_own_it_is_the_plain_interval():
    data = drift_data(40, 0.5, seed=0)
    first = np.flatnonzero(np.append(True, data.terminated[:-1]))
    returns = np.add.reduceat(data.rewards, first)
    found = fed(drift_evaluator(gamma=1, horizon=300, interval="plugin"), data).estimate().unguarded()
    plain = stats.t.interval(0.95, 39, returns.mean(), stats.sem(returns))
    assert (found.lower, found.upper) == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize("space", [spaces.Box(0, 9, (1,)), spaces.Discrete(9)], ids=["Box", "finite"])
@pytest.mark.parametrize(("chance", "gamma"), [(0.5, 1), (0.7, 1), (1, 1), (0.7, 0.9)])
def test_a_constant_added_to_every_reward_leaves_the_width_alone(chance, gamma, space):
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(2000, 4))
    rewards = actions + rng.normal(size=actions.shape)
    plain, moved = (
        fed(Evaluator(space, spaces.Discrete(2), Coin(chance), gamma=gamma, horizon=4, seed=0), episodes(actions, r))
        for r in (rewards, rewards + 1000)
    )
    assert plain.estimate().bounded
    assert moved.estimate().width == pytest.approx(plain.estimate().width, rel=1e-3)


def test_envs_stopped_in_mid_episode_have_no_pull_towards_short_episodes():
    def run(seed):
        # Half of the episodes last 4 steps and half 40, which nothing shows until the end. Each step pays 1.
        rng, age, rows = np.random.default_rng(seed), np.zeros(64, int), []
        length = rng.choice([4, 40], 64)
        for _ in range(70):
            ended = age + 1 == length
            rows.append((age, ended))
            age, length = np.where(ended, 0, age + 1), np.where(ended, rng.choice([4, 40], 64), length)
        ages, ended = map(np.concatenate, zip(*rows, strict=True))
        data = Transitions(ages[:, None], 0 * ages, 1 + 0 * ages, ages[:, None] + 1, ended, ages < 0)
        evaluator = drift_evaluator(gamma=1, horizon=40, seed=seed)
        return fed(evaluator, replace(data, env_indices=np.arange(len(ages)) % 64), on_policy=True).estimate()

    assert_covers(22, map(run, range(RUNS)), widest=6)


def test_a_reward_at_the_end_is_as_narrow_as_monte_carlo():
    def run(seed):
        rewards = np.zeros((100, 50))
        rewards[:, -1] = 1 + np.random.default_rng(seed).normal(size=100) / 10
        return estimate(episodes(0 * rewards.astype(int), rewards), gamma=0.9, seed=seed)

    assert_covers(0.9**49, map(run, range(RUNS)), widest=1.1 * 3.97 * 0.9**49 / 100)


def test_the_baseline_narrows_the_interval():
    def width(features):
        rng = np.random.default_rng(0)
        contexts, actions = rng.normal(size=(4000, 1)), rng.integers(2, size=(4000, 1))
        data = replace(episodes(actions, 5 * contexts + actions), observations=contexts)
        return estimate(data, Coin(1), features=features).unguarded().width

    assert width(None) < 0.8 * width(np.zeros_like)


def test_many_features_and_few_episodes_do_not_pull_towards_the_behaviour():
    class Pick(Coin):
        def log_prob(self, observations, actions, context=None):
            return np.log(np.where(actions == (observations[:, 0] > 0), 0.8, 0.2))

    def run(seed):
        rng = np.random.default_rng(seed)
        contexts, actions = rng.normal(size=(600, 8)), rng.integers(2, size=(600, 1))
        data = episodes(actions, (actions == (contexts[:, :1] > 0)) + 0.1 * rng.normal(size=(600, 1)))
        evaluator = Evaluator(spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(2), Pick(), seed=seed)
        return fed(evaluator, replace(data, observations=contexts, next_observations=contexts)).estimate()

    assert_covers(0.8, map(run, range(RUNS)), widest=0.08)


@pytest.mark.slow
def test_a_rare_first_action_that_pays_at_the_end():
    target, behavior = (ByAge(lambda age, p=p: np.where(age == 0, p, 0.5)) for p in (0.3, 0.02))

    def run(seed):
        rng = np.random.default_rng(seed)
        actions = (rng.random((1000, 10)) < [0.02, *[0.5] * 9]).astype(int)
        rewards = np.pad(5 * actions[:, :1] + rng.normal(size=(1000, 1)), ((0, 0), (9, 0)))
        return estimate(episodes(actions, rewards, behavior), target, seed=seed)

    assert_covers(1.5, map(run, range(RUNS)), widest=1.6)


def test_guard_a_rare_outcome_reaches_by_the_rule_of_three():
    rewards = np.append(-20.0, np.ones(199))[:, None]
    found = estimate(episodes(np.zeros((200, 1), int), rewards))
    assert found.lower == pytest.approx(found.value - (1 - 0.025 ** (1 / 200)) * (found.value + 20))
    assert "too rare" in found.note


def test_guard_one_heavy_episode_stands_for_two_more_that_were_not_seen():
    # One of 1,000 episodes has a ratio of 50, which is a twentieth of the weight. The returns lie between -1 and 1.
    actions, rewards = np.eye(1000, 1, dtype=int), np.append(0, np.tile([-1.0, 0, 1], 333))[:, None]
    found = estimate(episodes(actions, rewards, Coin(0.001)), Coin(0.05), features=np.zeros_like)
    reach = (1 - 0.025 ** (1 / 20)) / 2
    assert (found.lower, found.upper) == pytest.approx((-reach, reach), rel=0.01)
    assert "leans on a few episodes" in found.note


def test_guard_returns_that_never_vary_may_yet_be_cut_short():
    found = estimate(episodes(np.zeros((30, 10), int), np.ones((30, 10))))
    assert (found.lower, found.upper) == pytest.approx((10 * 0.025 ** (1 / 30), 10))


def test_guard_episodes_that_nearly_all_survive_may_yet_fall_early():
    data = episodes(np.zeros((5, 300), int), np.ones((5, 300)))
    fell = np.arange(1500) == 1489
    data = replace(data, terminated=fell, truncated=data.terminated)[:1490]
    assert 0 < estimate(data).lower < 200


def test_guard_an_action_never_tried_may_be_the_best_or_the_worst():
    found = estimate(episodes(np.ones((5000, 1), int), np.linspace(0, 1, 5000)[:, None], Coin(1)), Coin(0.7))
    assert (found.lower, found.upper) == pytest.approx((0.35, 0.65), abs=0.02)
    assert found.diagnostics["unseen_mass"] == pytest.approx(0.3)


def test_guard_a_shortfall_within_the_weights_own_noise_is_mostly_waived():
    # The target always takes action 1, which came up 2,450 times where 2,500 were expected.
    actions = (np.random.default_rng(0).permutation(5000) < 2450).astype(int)[:, None]
    found = estimate(episodes(actions, np.random.default_rng(1).normal(size=(5000, 1))), Coin(1))
    assert found.diagnostics["unseen_mass"] == pytest.approx(0.02)
    assert found.width < 1.1 * found.unguarded().width < 0.1


def test_guard_weight_lost_late_matters_as_much_as_the_rewards_to_come():
    target, noise = ByAge(lambda age: np.where(age == 40, 0.5, 1)), np.random.default_rng(0).normal(size=(200, 1))
    early, late = (
        estimate(episodes(np.ones((200, 50), int), noise * (np.arange(50) == age), Coin(1)), target, gamma=0.9)
        for age in (10, 49)
    )
    assert (early.diagnostics["unseen_mass"], late.diagnostics["unseen_mass"]) == pytest.approx((0, 0.5))


def test_guard_a_far_target_may_earn_more_than_any_episode_seen():
    estimates = [
        fed(drift_evaluator(Coin(0.8), seed=s, estimator="scores"), drift_data(100, 0.5, s)).estimate()
        for s in range(RUNS)
    ]
    assert_covers(Drift.value(0.8, 0.99), estimates, widest=70)


@pytest.mark.slow
def test_guard_a_target_that_outlasts_the_behaviour():
    estimates = box_coverage.run(box_coverage.Balance(2), box_coverage.Balance(1), 30, RUNS)
    # From 40,000 simulated episodes.
    assert_covers(81.5, estimates, widest=80)


def test_guard_large_weights_that_have_not_come_up_count_against_the_effective_size():
    # Each episode takes the rare action, whose ratio is 5, exactly once. So all the weights are equal by chance.
    actions = np.tile(np.eye(5, dtype=int), (20, 1))
    rewards = np.pad(np.random.default_rng(0).normal(size=(100, 1)), ((0, 0), (4, 0)))
    found = estimate(episodes(actions, rewards, Coin(0.1)), Coin(0.5))
    assert found.diagnostics["effective_episodes"] < 20


@pytest.mark.slow
@pytest.mark.parametrize("key", ["return", "first action"])
@pytest.mark.parametrize("space", [spaces.Box(0, 9, (1,)), spaces.Discrete(9)], ids=["Box", "finite"])
def test_a_sorted_log(key, space):
    def run(seed):
        rng = np.random.default_rng(seed)
        actions = rng.integers(2, size=(3000, 3))
        rewards = actions + rng.normal(size=actions.shape) / 3
        order = np.argsort(rewards.sum(axis=1) if key == "return" else actions[:, 0], kind="stable")
        evaluator = Evaluator(space, spaces.Discrete(2), Coin(0.8), gamma=1, horizon=3, seed=seed)
        return fed(evaluator, episodes(actions[order], rewards[order])).estimate()

    assert_covers(2.4, map(run, range(RUNS)), widest=0.1)


def test_guard_too_few_episodes_for_the_distance_give_no_interval():
    estimates = (
        fed(drift_evaluator(Coin(0.9), estimator="scores"), drift_data(100, 0.3, seed)).estimate() for seed in range(20)
    )
    assert all("too far" in estimate.note and not estimate.bounded for estimate in estimates)


def test_guard_a_tail_whose_pace_still_drifts():
    def run(seed):
        return fed(drift_evaluator(Coin(0.9), seed=seed), drift_data(1000, 0.9, seed, ending=0, limit=8)).estimate()

    assert_covers(Drift.value(0.9, 0.99, ending=0), map(run, range(RUNS)), widest=2500)
    rising = np.arange(200) / 100 + np.random.default_rng(0).normal(size=(50, 200)) / 10
    data = episodes(np.zeros((50, 200), int), rising)
    found = estimate(replace(data, terminated=data.truncated, truncated=data.terminated), gamma=0.99)
    assert 50 < found.lower < 99 < found.upper < 150


def test_guard_episodes_that_have_all_just_begun_say_nothing():
    ages = np.arange(20).repeat(50)[:, None]
    rewards, never = np.random.default_rng(0).normal(size=1000), np.zeros(1000, bool)
    data = Transitions(ages, 0 * never, rewards, ages + 1, never, never, env_indices=np.arange(1000) % 50)
    assert "Too few episodes" in fed(drift_evaluator(), data, on_policy=True).estimate().note


def test_guard_a_policy_fitted_to_the_rewards():
    """It leans to the logged action where that paid, and so looks good. Every policy is worth 0."""

    class Memoriser(Coin):
        def log_prob(self, observations, actions, context=None):
            paid = (observations[:, 0] > 0) == (actions == 1)
            return np.log(np.where(paid, self.chance, 1 - self.chance))

    def run(seed, chance):
        rng = np.random.default_rng(seed)
        actions, rewards = rng.integers(2, size=(500, 1)), rng.normal(size=(500, 1))
        data = replace(episodes(actions, rewards), observations=(2 * actions - 1) * rewards)
        return estimate(data, Memoriser(chance), trained_on_data=True, seed=seed)

    assert_covers(0, (run(seed, 0.7) for seed in range(RUNS)), widest=0.7)
    assert "Hold some episodes out" in run(0, 1.0).note


def test_a_far_behaviour_does_not_spoil_the_targets_own_episodes():
    near = fed(drift_evaluator(Coin(0.9)), drift_data(500, 0.9, 0), on_policy=True)
    before = near.estimate()
    near.restart()
    assert fed(near, drift_data(2000, 0.2, 1)).estimate().width < 1.3 * before.width


def test_episodes_without_probabilities_are_not_dropped_if_they_begin_elsewhere():
    def site(shift):
        data = drift_data(100, 0.5, shift + 1)
        moved = replace(data, observations=data.observations + shift, next_observations=data.next_observations + shift)
        return fed(drift_evaluator(), replace(moved, behavior_log_probs=None))

    home = fed(drift_evaluator(), drift_data(100, 0.5, 0))
    assert merge([home, site(0)]).estimate().bounded
    assert "start in other states" in merge([home, site(5)]).estimate().note
