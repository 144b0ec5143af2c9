"""Differences, rankings, one-sided bounds and repeated looks."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi import (
    EpsilonGreedy,
    ModelPolicy,
    PolicyEvaluationCallback,
    Polynomial,
    StopTrainingOnLowerBound,
    TabularPolicy,
    compare,
    evaluate,
    evaluate_policies,
    exact_value,
    optimal_q_table,
    rank,
)
from sb3_obi.inference.intervals import anytime_multiplier, level_for_look
from tests.helpers import (
    LAKE,
    RUNS,
    SEPSIS,
    STATED,
    Coin,
    Drift,
    Hook,
    assert_covers,
    assert_mostly,
    drift_data,
    fed,
    lake_data,
    lake_evaluator,
    quick_ppo,
    small,
)

Q = optimal_q_table(LAKE)
NOISY = {str(epsilon): EpsilonGreedy(Q, epsilon) for epsilon in (0.2, 0.3)}
GAP = exact_value(LAKE, NOISY["0.2"]) - exact_value(LAKE, NOISY["0.3"])


@pytest.mark.slow
def test_pairing_is_found_without_being_told():
    same_data, other_data, other_seed = [], [], []
    for seed in range(RUNS):
        a, b = evaluate_policies(NOISY, lake_data(10_000, seed=seed), seed=seed, **STATED).values()
        same_data.append(compare(a, b))
        other = lake_data(10_000, seed=seed + 1000)
        other_data.append(compare(a, evaluate(NOISY["0.3"], other, seed=seed, **STATED)))
        other_seed.append(compare(a, evaluate(NOISY["0.3"], other, n_bootstrap=150, **STATED)))
    for differences in (same_data, other_data, other_seed):
        assert_covers(GAP, differences)
    paired, independent = (np.median([d.width for d in differences]) for differences in (same_data, other_data))
    assert paired < 0.5 * independent
    assert np.median([d.std_error for d in other_data]) == pytest.approx(np.hypot(a.std_error, b.std_error), rel=0.15)
    assert str(same_data[0]).startswith("0.2 - 0.3: difference in value")


def test_the_same_data_under_other_seeds_is_not_taken_for_independent():
    a, b = (evaluate(NOISY[name], lake_data(5000), seed=seed) for seed, name in enumerate(NOISY))
    difference = compare(a, b)
    # The difference takes both fits from one estimator, which may be an estimate's runner-up.
    fits = (e.fit if e.estimator == difference.estimator else e.fit.runner_up for e in (a, b))
    assert difference.std_error == pytest.approx(sum(fit.deviations.std(ddof=1) for fit in fits))


@pytest.mark.slow
def test_a_ranking_of_equals_holds_its_error_rate():
    # In the start state, down and right lead to the same three squares.
    def mixed(share):
        table = np.eye(4)[Q.argmax(axis=1)]
        table[0] = [0, share, 1 - share, 0]
        return TabularPolicy(table)

    equals = {str(share): mixed(share) for share in (0, 0.25, 0.5, 0.75, 1)}
    assert np.ptp([exact_value(LAKE, policy) for policy in equals.values()]) < 1e-12
    # Without the stated assumptions, the intervals are wider than the range of values, and no ranking could be wrong.
    rankings = [
        rank(evaluate_policies(equals, lake_data(10_000, seed=seed), seed=seed, **STATED)) for seed in range(RUNS)
    ]
    assert all(difference.width < 0.25 for ranking in rankings for difference in ranking)
    assert_mostly(len(ranking.contenders) == 5 for ranking in rankings)
    assert rankings[0].differences[tuple(rankings[0].order[:2])].confidence_level == pytest.approx(0.995)


def test_a_ranking_separates_what_it_can():
    estimates = evaluate_policies({"noisy": NOISY["0.3"], "best": Q, "twin": Q.copy()}, LAKE, n_steps=15_000)
    ranking = rank(estimates)
    assert (ranking.order, ranking.contenders, ranking.beats("twin")) == (
        ["best", "twin", "noisy"],
        ["best", "twin"],
        ["noisy"],
    )
    assert estimates["best"].n_transitions == 15_000
    assert "1. best, better than noisy" in str(estimates)


def test_policies_far_apart_on_box_observations_each_get_their_own_steps():
    estimates = evaluate_policies({"up": Coin(1), "down": Coin(0)}, Drift(), n_steps=10_000, confidence_level=0.999)
    assert Drift.value(1, 0.99) - Drift.value(0, 0.99) in compare(*estimates.values())
    assert compare(*estimates.values()).lower > 0


def test_guards_carry_over_to_differences():
    data = lake_data(20_000, epsilon=0)
    left = evaluate_policies({"best": Q, "noisy": NOISY["0.2"], "down": np.eye(4)[[1] * 16]}, data, **STATED)
    assert exact_value(LAKE, Q) - exact_value(LAKE, NOISY["0.2"]) in compare(left["best"], left["noisy"])
    assert compare(left["best"], left["noisy"]).bounded
    assert compare(left["best"], left["noisy"]).std_error < 0.01
    assert not compare(left["best"], left["down"]).bounded
    assert compare(left["best"], left["down"]).note.startswith("down: ")


@pytest.mark.slow
def test_the_behaviour_is_a_target_that_needs_no_probabilities():
    truth = exact_value(LAKE, Q) - exact_value(LAKE, NOISY["0.3"])
    logs = (replace(lake_data(10_000, seed=seed), behavior_log_probs=None) for seed in range(RUNS))
    differences = [compare(*evaluate_policies({"new": Q, "old": "behavior"}, log).values()) for log in logs]
    assert_covers(truth, differences)
    assert_mostly(difference.lower > 0 for difference in differences)
    spaces = {"observation_space": Drift().observation_space, "action_space": Drift.action_space}
    estimate = evaluate("behavior", replace(drift_data(2000, 0.8, 0), behavior_log_probs=None), **spaces)
    assert estimate.value == pytest.approx(Drift.value(0.8, 0.99), abs=3 * estimate.std_error)


def test_one_sided_bounds():
    estimate = evaluate(Q, lake_data(20_000))
    lower, upper, central = (
        estimate.restated(alternative="greater"),
        estimate.restated(alternative="less"),
        estimate.restated(0.9),
    )
    assert (lower.upper, upper.lower, lower.bounded) == (np.inf, -np.inf, True)
    assert (lower.lower, upper.upper) == pytest.approx((central.lower, central.upper))
    assert evaluate(Q, lake_data(20_000), alternative="greater").lower == lower.lower
    assert compare(estimate, evaluate(NOISY["0.3"], lake_data(20_000)), alternative="greater").upper == np.inf


@pytest.mark.parametrize(
    ("source", "keywords", "update"),
    [
        (lake_data(2000), {}, ("td", "matrix")),
        (lake_data(2000), {"step_size": Polynomial()}, ("tdc", repr(Polynomial()))),
        (LAKE, {"n_episodes": 30, "gamma": 1}, ("monte_carlo", "none")),
    ],
    ids=["matrix gain", "scalar steps", "whole episodes"],
)
def test_an_estimate_names_the_update_that_ran(source, keywords, update):
    estimates = evaluate_policies(NOISY, source, method="tdc", **keywords)
    for estimate in (*estimates.values(), compare(*estimates.values())):
        assert (estimate.method, estimate.gain) == update


def test_only_like_is_compared_with_like():
    with pytest.raises(ValueError, match=r"gamma=0\.9"):
        compare(evaluate(Q, lake_data(500)), evaluate(Q, lake_data(500), gamma=0.9))


def test_anytime_multipliers():
    """From the closed form, whose u* is 8.2120 at 95%."""
    multipliers = [anytime_multiplier(0.05, progress) for progress in (0.01, 0.1, 1, 10, 100)]
    np.testing.assert_allclose(multipliers, [8.944, 3.823, 3.035, 3.246, 3.566], atol=1e-3)
    assert sum(1 - level_for_look(0.95, look) for look in range(1, 10**5)) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.slow
def test_anytime_intervals_hold_at_every_look():
    always, always_if_plain = [], []
    for seed in range(RUNS):
        evaluator, data = lake_evaluator(NOISY["0.3"], interval="anytime", seed=seed), lake_data(30_000, seed=seed)
        looks = [fed(evaluator, data[first : first + 3000]).estimate() for first in range(0, 30_000, 3000)]
        truth = exact_value(LAKE, NOISY["0.3"])
        always.append(all(look.bounded and truth in look for look in looks))
        always_if_plain.append(all(truth in look.restated(interval="se") for look in looks))
    assert looks[0].bounded
    assert_mostly(always)
    assert sum(always_if_plain) < 0.88 * RUNS


def test_precision_stops_early_or_says_that_it_could_not():
    enough, short = (evaluate(Q, LAKE, n_steps=n_steps, precision=0.04) for n_steps in (200_000, 4000))
    assert 0.06 < enough.width <= 0.08
    assert enough.n_transitions < 40_000
    assert (short.n_transitions, short.caveat) == (4000, "The data ran out before the interval was within ±0.04.")


def test_the_checkpoint_kept_is_the_one_that_was_judged(tmp_path):
    env, observations = VecNormalize(make_vec_env("Pendulum-v1", seed=0)), np.ones((1, 3), np.float32)
    model, actions, news = quick_ppo(env, n_steps=1024, learning_rate=1e-3), {}, []

    def note_policy(timestep):
        actions.setdefault(len(callback.history), model.predict(env.normalize_obs(observations), deterministic=True)[0])

    children = {"callback_after_eval": Hook(note_policy), "callback_on_new_best": Hook(news.append)}
    callback = PolicyEvaluationCallback(log_freq=1024, best_model_save_path=tmp_path / "best", seed=0, **children)
    model.learn(6144, callback=callback)
    lowers = [estimate.lower for estimate in callback.history]
    assert callback.best is callback.history[np.argmax(lowers)]
    assert len(news) == len(set(np.maximum.accumulate(lowers)))
    kept = ModelPolicy(tmp_path / "best/best_model.zip", deterministic=True).sample(observations, None)
    matches = [look for look, action in actions.items() if np.allclose(action, kept, atol=1e-7)]
    assert matches == [np.argmax(lowers) + 1]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize(("margin", "stops"), [(-0.15, True), (0.001, False)])
def test_training_stops_only_on_a_threshold_that_is_truly_passed(algorithm, margin, stops):
    uniform = EpsilonGreedy(np.zeros((720, 8)), 1)
    stop = CallbackList([StopTrainingOnLowerBound(exact_value(SEPSIS, uniform) + margin, target="uniform")])
    callback = PolicyEvaluationCallback({"a": "current", "uniform": uniform}, 256, callback_after_eval=stop, seed=0)
    options = {"learning_starts": 10**6} if algorithm is DQN else {"n_epochs": 1}
    model = algorithm("MlpPolicy", gym.make(SEPSIS), seed=0, **small(), **options).learn(8192, callback=callback)
    assert (model.num_timesteps < 8192) == stops


def test_keeping_no_checkpoint_is_said_and_touches_no_other_file(tmp_path):
    (tmp_path / "vecnormalize.pkl").touch()
    with pytest.warns(UserWarning, match="No checkpoint has been kept"):
        quick_ppo("Pendulum-v1").learn(
            256, callback=PolicyEvaluationCallback("greedy", eval_env=False, best_model_save_path=tmp_path)
        )
    quick_ppo(SEPSIS).learn(256, callback=PolicyEvaluationCallback(best_model_save_path=tmp_path))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["best_model.zip", "vecnormalize.pkl"]


def test_a_stop_callback_needs_its_parent():
    with pytest.raises(ValueError, match="callback_after_eval"):
        quick_ppo(LAKE).learn(10, callback=StopTrainingOnLowerBound(0.5))


def test_anytime_in_training_is_stricter_at_each_report():
    callback = PolicyEvaluationCallback(interval="anytime", log_freq=512, seed=0)
    quick_ppo(SEPSIS).learn(2048, callback=callback)
    for look, estimate in enumerate(callback.history, start=1):
        assert estimate.width == estimate.restated(level_for_look(0.95, look), interval="se").width
        assert (estimate.confidence_level, estimate.interval) == (0.95, "anytime")
