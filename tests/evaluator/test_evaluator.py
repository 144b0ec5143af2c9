from dataclasses import FrozenInstanceError, replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_obi import Constant, EpsilonGreedy, Evaluator, Polynomial, TabularPolicy, Transitions, optimal_q_table
from sb3_obi.estimators.counts import table as counts
from tests.helpers import LAKE, STATED, Coin, assert_same, drift_data, drift_evaluator, fed, lake_data, lake_evaluator
from tests.setups import SETUPS, setup

ONE_ACTION = TabularPolicy(np.ones((2, 1)))


def bandit(actions, rewards, chances=None):
    n = len(actions)
    log_probs = None if chances is None else np.log(chances)
    return Transitions(
        np.zeros(n, int), actions, rewards, np.zeros(n, int), np.ones(n, bool), np.zeros(n, bool), log_probs
    )


def test_a_chain_worked_by_hand():
    # V(1) = (1 + 3) / 2 = 2, and V(0) = 1 + 0.5 · 2.
    data = Transitions([0, 1, 0, 1], [0] * 4, [1, 1, 1, 3], [1, 0, 1, 0], [0, 1, 0, 1], [0] * 4)
    evaluator = fed(Evaluator(spaces.Discrete(2), spaces.Discrete(1), ONE_ACTION, gamma=0.5, seed=0), data)
    assert [estimate.value for estimate in evaluator.state_values([0, 1])] == [2, 2]
    # The two episodes' last rewards miss the mean by ∓1, and each has half the weight. Their own mean hides half
    # of their variance, so the spread is scaled by √2.
    np.testing.assert_allclose(evaluator.ensemble()[:, 1].unique(), [2 - 2**0.5, 2, 2 + 2**0.5])


def test_ratios_on_a_bandit_are_those_on_paper():
    target = TabularPolicy([[0.2, 0.8]])
    data = bandit([0, 1], [1.0, 1.0], [0.8, 0.2])
    evaluator = Evaluator(spaces.Discrete(1), spaces.Discrete(2), target, step_size=Constant(0.1, burn_in=1))
    # ρ = 0.25 then 4: θ goes to 0.025, then to 0.025 + 0.4 · 0.975.
    assert fed(evaluator, data).estimate().value == pytest.approx(0.415)


@pytest.mark.parametrize("name", SETUPS)
def test_batching_and_looking_change_nothing(name):
    make, data = setup(name)
    pieces, cuts = make(), [0, 1, 2, 2, 500, 4096, 4097, 9000, len(data)]
    for first, last in pairwise(cuts):
        fed(pieces, data[first:last]).estimate()
    assert_same(pieces.estimate(), fed(make(), data).estimate())


@pytest.mark.parametrize("name", SETUPS)
def test_the_callers_arrays_are_not_kept(name):
    make, data = setup(name)
    evaluator = fed(make(), data)
    before = evaluator.estimate()
    for column in (data.rewards, data.observations, data.actions):
        column[:] = 0
    assert_same(before, evaluator.estimate())


@pytest.mark.parametrize("name", SETUPS)
def test_scaling_rewards_scales_the_interval(name):
    make, data = setup(name)
    plain, scaled = (fed(make(), replace(data, rewards=k * data.rewards)).estimate() for k in (1, -1e6))
    np.testing.assert_allclose([scaled.upper, scaled.lower], [-1e6 * plain.lower, -1e6 * plain.upper], rtol=1e-6)


def test_default_features_ignore_units():
    data = drift_data(300, 0.5, 0)
    moved = replace(
        data, observations=data.observations * 1e4 + 7e4, next_observations=data.next_observations * 1e4 + 7e4
    )
    plain, other = (fed(drift_evaluator(Coin(0.6)), d).estimate() for d in (data, moved))
    np.testing.assert_allclose([other.lower, other.upper], [plain.lower, plain.upper], rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"gamma": 1, "horizon": 30}])
def test_the_ensemble_gives_the_replicates(settings):
    evaluator = fed(lake_evaluator(EpsilonGreedy(optimal_q_table(LAKE), 0.1), **STATED, **settings), lake_data(5000))
    ensemble = evaluator.ensemble()
    assert ensemble.shape == (200, 16)
    torch.testing.assert_close(ensemble[:, 0], evaluator.estimate().replicates)


def test_interleaved_envs_and_episode_ids_give_the_same_value():
    first, second = lake_data(3000, seed=1), lake_data(3000, seed=2)
    in_turn = lake_evaluator()
    for part in (first, second):
        fed(in_turn, part).restart()
    columns = {k: np.stack([v, vars(second)[k]], axis=1).ravel() for k, v in vars(first).items() if np.ndim(v)}
    mixed = Transitions(**columns, env_indices=np.tile([3, 0], 3000))
    joined = {k: np.concatenate([v, vars(second)[k]]) for k, v in vars(first).items() if np.ndim(v)}
    by_id = Transitions(**joined, episode_ids=["a"] * 3000 + ["b"] * 3000)
    assert fed(lake_evaluator(), mixed).estimate().value == pytest.approx(in_turn.estimate().value)
    assert_same(fed(lake_evaluator(), by_id).estimate(), in_turn.estimate())
    assert "env_indices" in fed(lake_evaluator(), replace(mixed, env_indices=None)).estimate().note


def test_shuffled_rows_give_no_interval_for_the_start():
    shuffled = lake_data(20_000)[np.random.default_rng(0).permutation(20_000)]
    evaluator = fed(lake_evaluator(), shuffled)
    assert not evaluator.estimate().bounded
    assert 0.542026 in evaluator.estimate(start_states=[0])


def test_several_targets_match_separate_evaluators():
    q, data = optimal_q_table(LAKE), lake_data(5000)
    policies = {"greedy one": q, "noisy": EpsilonGreedy(q, 0.3)}
    together = fed(lake_evaluator(policies), data)
    for name, policy in policies.items():
        assert_same(together.estimate(name), fed(lake_evaluator(policy), data).estimate())
    assert together.estimate().target == "greedy one"
    with pytest.raises(ValueError, match="noisy"):
        together.estimate("nosy")


def test_a_target_that_changes_is_read_anew():
    policy, data = Coin(0.5), drift_data(400, 0.5, 0)
    evaluator = fed(drift_evaluator(policy), data)
    before, policy.chance = evaluator.estimate(), 0.6
    after = evaluator.estimate()
    assert after.value > before.value + 3
    assert after.value == pytest.approx(fed(drift_evaluator(Coin(0.6)), data).estimate().value, abs=0.5)


def test_an_estimate_is_frozen_and_names_its_policy_and_discount():
    estimate = fed(lake_evaluator({"best": optimal_q_table(LAKE)}, **STATED), lake_data(50_000)).estimate()
    assert str(estimate) == (
        f"best: value {estimate.value:.4f}, 95% interval [{estimate.lower:.4f}, {estimate.upper:.4f}] "
        "(gamma=0.99, 50,000 transitions)"
    )
    assert estimate.std_error == pytest.approx(float(estimate.replicates.std()))
    with pytest.raises(FrozenInstanceError):
        estimate.value = 1


def test_the_fixed_point_is_labelled_and_is_not_the_value():
    def features(states):
        return 1.0 + states[:, None]

    states = np.cumsum(np.random.default_rng(0).random(50_001) < 0.1) % 2
    states ^= states[0]
    never = np.zeros(50_000, bool)
    data = Transitions(states[:-1], never * 0, 1.0 - states[:-1], states[1:], never, never)
    fixed_point, value = (
        fed(
            Evaluator(
                spaces.Discrete(2), spaces.Discrete(1), ONE_ACTION, gamma=0.5, features=features, estimand=e, seed=0
            ),
            data,
        )
        for e in ("fixed_point", "value")
    )
    # Solved exactly, θ* = 0.392157 and V(0) = 11/6.
    assert 0.392157 in fixed_point.estimate()
    assert fixed_point.estimate().width < 0.05
    assert "TD fixed point" in str(fixed_point.estimate())
    assert 11 / 6 in value.estimate()


def test_scalar_steps_that_have_not_arrived_say_so():
    data = lake_data(20_000)
    estimate = fed(lake_evaluator(step_size=Polynomial()), data).estimate()
    assert estimate.value + estimate.diagnostics["distance_to_go"] == pytest.approx(
        fed(lake_evaluator(), data).estimate().value
    )
    assert estimate.diagnostics["distance_to_go"] > 0.3
    assert estimate.diagnostics["mspbe"] > 1e-6
    assert "converged" in estimate.note


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_td_diverges_on_bairds_counterexample_and_tdc_does_not(reward):
    rng, n = np.random.default_rng(0), 20_000
    solid = rng.random(n) < 1 / 7
    states = np.append(0, np.where(solid, 6, rng.integers(6, size=n)))
    table = np.block([[2 * np.eye(6), np.zeros((6, 1)), np.ones((6, 1))], [np.zeros(6), 1, 2]])
    never, log_probs = np.zeros(n, bool), np.log(np.where(solid, 1 / 7, 6 / 7))
    data = Transitions(states[:-1], solid * 1, reward * rng.random(n), states[1:], never, never, log_probs)
    step_size = Constant(0.005, step_ratio=10, theta0=[1, 1, 1, 1, 1, 1, 10, 1])
    settings = {"features": table.__getitem__, "step_size": step_size, "estimand": "fixed_point", "seed": 0}
    td, tdc = (
        fed(Evaluator(spaces.Discrete(7), spaces.Discrete(2), np.eye(2)[[1] * 7], method=m, **settings), data)
        for m in ("td", "tdc")
    )
    assert not td.estimate().bounded
    assert "diverged" in td.estimate().note
    assert "diverged" not in tdc.estimate().note
    assert tdc.ensemble().mean(dim=0).abs().max() < 100


@pytest.mark.parametrize(
    ("evaluator", "data", "reason"),
    [
        (lake_evaluator, lake_data(0), "No data"),
        (lake_evaluator, replace(lake_data(500), rewards=np.zeros(500)), "No reward has varied"),
        (lambda: lake_evaluator(np.eye(4)[[1] * 16]), lake_data(5000, epsilon=0), "none of its actions"),
        (lake_evaluator, replace(lake_data(500), rewards=lake_data(500).actions * 5e307), "overflowed"),
        (drift_evaluator, replace(drift_data(50, 0.5, 0), behavior_log_probs=None), "No step can be reweighted"),
        (lambda: drift_evaluator(Coin(1)), drift_data(200, 0.5, 0), "eval_env"),
        (lambda: drift_evaluator(Coin(0.9)), drift_data(200, 0, 0), "actions that the data never do"),
        (drift_evaluator, drift_data(1, 0.5, 0, ending=0, limit=5000), "Too few episodes"),
    ],
)
def test_where_the_data_cannot_tell_the_interval_says_why(evaluator, data, reason):
    estimate = fed(evaluator(), data).estimate()
    assert (estimate.lower, estimate.upper) == (-np.inf, np.inf)
    assert reason in estimate.note


def test_an_action_never_tried_may_be_the_best_or_the_worst():
    rewards = np.random.default_rng(0).random(5000)
    evaluator = Evaluator(spaces.Discrete(1), spaces.Discrete(2), TabularPolicy([[0.7, 0.3]]), seed=0)
    estimate = fed(evaluator, bandit(np.zeros(5000, int), rewards, np.ones(5000))).estimate()
    assert estimate.diagnostics["unseen_mass"] == pytest.approx(0.3)
    np.testing.assert_allclose([estimate.lower, estimate.upper], [0.35, 0.65], atol=0.01)
    assert "that the data lack" in estimate.note


def test_a_rare_reward_that_the_target_never_drew_is_allowed_for():
    actions, rewards = np.repeat([0, 1], [5000, 50]), np.append(np.arange(5000) % 100 == 0, np.zeros(50))
    estimate = fed(Evaluator(spaces.Discrete(1), spaces.Discrete(2), [[0, 1]]), bandit(actions, rewards)).estimate()
    assert estimate.value == 0
    assert estimate.upper == pytest.approx(1 - 0.025 ** (1 / 50))


def test_finite_logs_need_no_probabilities_and_say_what_they_assume():
    data = replace(lake_data(20_000), behavior_log_probs=None)
    for settings in ({}, {"step_size": Polynomial()}):
        estimate = fed(lake_evaluator(**settings), data).estimate()
        assert 0.542026 in estimate
        assert "assumes" in str(estimate)


def test_memory_is_flat_and_within_its_cap():
    data = lake_data(100_000)
    evaluator = fed(lake_evaluator(), data)
    rows = evaluator.storage.counts.n_rows
    for _ in range(9):
        fed(evaluator, data).restart()
    assert evaluator.storage.counts.n_rows == rows
    assert len(evaluator.storage.window) < 100_000

    images, flags = (
        np.random.default_rng(0).integers(256, size=(101, 3, 32, 32), dtype=np.uint8),
        np.arange(100) % 10 == 9,
    )
    evaluator = Evaluator(spaces.Box(0, 255, (3, 32, 32), np.uint8), spaces.Discrete(2), Coin(), history_bytes=2**20)
    for _ in range(6):
        evaluator.update(
            Transitions(images[:-1], flags * 1, images[1:, 0, 0, 0], images[1:], flags, flags), on_policy=True
        )
        held = evaluator.storage.window.last(10**9)
        assert 2**19 < len(held) * held.row_bytes <= 2**20
    assert evaluator.estimate().bounded


def test_a_full_table_stops_counting_and_says_so(monkeypatch):
    monkeypatch.setattr(counts, "MAX_BYTES", 256 * 200 * 4)
    states = np.random.default_rng(0).integers(50, size=2001)
    data = Transitions(states[:-1], [0] * 2000, states[1:], states[1:], np.arange(2000) % 5 == 4, [0] * 2000)
    problem = spaces.Discrete(50), spaces.Discrete(1), np.ones((50, 1))
    assert "table of counts is full" in fed(Evaluator(*problem), data).estimate().note
    assert "left out" in fed(Evaluator(*problem, **STATED), data).estimate().caveat


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.full(10, np.nan)}, "rewards has NaN"),
        ({"rewards": np.zeros(9)}, r"rewards must have shape \(10,\)"),
        ({"rewards": ["a"] * 10}, "rewards must hold numbers"),
        ({"observations": np.zeros((10, 2))}, "observations must have shape"),
        ({"next_observations": np.full(10, 16)}, "next_observations must lie between 0 and 15"),
        ({"actions": np.full(10, -1)}, "actions must lie between"),
        ({"actions": np.full(10, 0.5)}, "actions must hold whole numbers"),
        ({"terminated": np.full(10, 2)}, "terminated must lie between"),
        ({"behavior_log_probs": np.full(10, 0.25)}, "logarithms"),
        ({"behavior_log_probs": np.full(10, -np.inf)}, "behavior_log_probs has NaN or infinity"),
        ({"env_indices": np.full(10, -1)}, "env_indices must lie"),
        ({"action_masks": np.ones((10, 3))}, "action_masks must have shape"),
    ],
)
def test_bad_transitions_are_refused_and_change_nothing(change, message):
    data = lake_data(2000)
    evaluator = fed(lake_evaluator(), data[:1000])
    with pytest.raises((ValueError, TypeError), match=message):
        evaluator.update(replace(data[1000:1010], **change))
    assert_same(fed(evaluator, data[1000:]).estimate(), fed(lake_evaluator(), data).estimate())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lake_evaluator(method="sarsa"), "method must be one of 'td'"),
        (lambda: lake_evaluator(gama=0.9), "did you mean 'gamma'"),
        (lambda: lake_evaluator(gamma=1.5), "gamma must be from 0 to 1"),
        (lambda: lake_evaluator(gamma=1), "horizon="),
        (lambda: lake_evaluator(n_bootstrap=1), "n_bootstrap must be at least 2"),
        (lambda: lake_evaluator(confidence_level=95), "confidence_level must be between"),
        (lambda: lake_evaluator(step_size=0.1), "step_size must be None, Polynomial"),
        (lambda: lake_evaluator(step_size=Constant(0.1, theta0=[1])), "theta0 must have one entry per parameter"),
        (lambda: lake_evaluator(features=lambda states: states), "features must map"),
        (lambda: lake_evaluator(np.zeros((15, 4))), r"target 'target' does not fit .* \(16, 4\)"),
        (lambda: lake_evaluator("current"), "only the callback"),
        (lambda: lake_evaluator(3), "target must be a Policy"),
        (lambda: Evaluator(spaces.Text(5), spaces.Discrete(2), Coin()), "observation_space holds an unsupported"),
        (lambda: TabularPolicy([[0.5, 0.4]]), "row 0 sums to 0.9"),
        (lambda: TabularPolicy([[-0.5, 1.5]]), "not be negative"),
        (lambda: EpsilonGreedy([[np.nan, 1]], 0.1), "Q-table has NaN"),
        (lambda: EpsilonGreedy([[0, 1]], 2), "epsilon must be from 0 to 1"),
        (lambda: Polynomial(1, 0.3), "eta must be between"),
        (lambda: lake_evaluator().estimate(start_distribution=[1]), r"start_distribution must have shape \(16,\)"),
    ],
)
def test_bad_arguments_name_the_fix(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_features_must_keep_their_width():
    width = 3
    evaluator = fed(drift_evaluator(features=lambda x: np.repeat(x, width, axis=1)), drift_data(500, 0.45, 0))
    width = 2
    with pytest.raises(ValueError, match="always give 3 columns"):
        evaluator.estimate()


def test_the_ensemble_is_of_the_scores_once_the_table_of_counts_is_full(monkeypatch):
    monkeypatch.setattr(counts, "MAX_BYTES", 256 * 200 * 4)
    states, ends = np.random.default_rng(0).integers(500, size=5001), np.arange(5000) % 2 == 1
    evaluator = Evaluator(spaces.Discrete(500), spaces.Discrete(1), np.zeros(500, int), seed=0)
    evaluator.update(Transitions(states[:-1], 0 * states[1:], states[1:] / 500, states[1:], ends, ends), on_policy=True)
    assert float(evaluator.ensemble()[:, 0].mean()) == pytest.approx(evaluator.estimate().value, abs=0.01)
