import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi import EpsilonGreedy, ModelPolicy, TabularPolicy, evaluate, exact_value, optimal_q_table
from tests.helpers import LAKE, SEPSIS, Coin, Drift, assert_all_hold, assert_same, events, small

Q = optimal_q_table(LAKE)


@pytest.mark.slow
@pytest.mark.parametrize("env", [LAKE, gym.make(LAKE), make_vec_env(LAKE, 3)], ids=["id", "Env", "VecEnv"])
@pytest.mark.parametrize("behavior", [None, EpsilonGreedy(Q, 0.3)], ids=["on-policy", "off-policy"])
def test_it_is_seeded_and_holds_the_exact_value(env, behavior):
    estimate = evaluate(Q, env, behavior, n_steps=10_001, confidence_level=0.999)
    assert 0.542026 in estimate
    assert estimate.width < 0.3
    assert estimate.n_transitions == 10_001
    assert_same(estimate, evaluate(Q, env, behavior, n_steps=10_001, confidence_level=0.999))


@pytest.mark.slow
def test_through_a_real_env():
    policy = EpsilonGreedy(optimal_q_table(SEPSIS), 0.2)
    truth = exact_value(SEPSIS, policy)
    assert_all_hold(truth, (evaluate(policy, SEPSIS, n_steps=3200, seed=seed) for seed in range(30)))


def test_progress_bar_and_tensorboard(tmp_path, capsys):
    estimate = evaluate({"best": Q}, LAKE, n_steps=5000, progress_bar=True, tensorboard_log=tmp_path, log_freq=2000)
    assert "5000/5000" in capsys.readouterr().err
    points = events(tmp_path).Scalars("value/best/upper")
    assert [point.step for point in points] == pytest.approx([2000, 4000, 5000], abs=32)
    assert points[-1].value == pytest.approx(estimate.upper)
    assert_same(estimate, evaluate(Q, LAKE, n_steps=5000))


def test_an_env_that_never_ends_is_restarted():
    estimate = evaluate(Coin(0.7), Drift(ending=0), n_steps=20_000, gamma=0.95)
    assert Drift.value(0.7, 0.95, ending=0) in estimate
    assert estimate.width < 4


@pytest.mark.slow
def test_plain_return_agrees_with_evaluate_policy():
    model, env = PPO("MlpPolicy", "CartPole-v1", seed=0, **small()), make_vec_env("CartPole-v1", 16, seed=0)
    short = gym.make("CartPole-v1", max_episode_steps=20)
    returns = np.array(evaluate_policy(model, env, 4000, deterministic=False, return_episode_rewards=True)[0])
    for where, expected in [("CartPole-v1", returns), (short, np.minimum(returns, 20))]:
        estimate = evaluate(ModelPolicy(model), where, n_steps=10_000, gamma=1)
        assert expected.mean() in estimate
        assert estimate.width < 3


def test_a_time_limit_shorter_than_the_horizon_ends_the_return():
    env = gym.make(LAKE, max_episode_steps=20)
    estimate = evaluate(Q, env, n_steps=20_000, gamma=1, horizon=1000, confidence_level=0.999)
    assert exact_value(env, Q, 1) in estimate
    assert estimate.upper < exact_value(LAKE, Q, 1)


def test_tuple_observations_count_as_finite():
    always_stick = TabularPolicy(np.eye(2)[[0] * (32 * 11 * 2)])
    estimate = evaluate(always_stick, "Blackjack-v1", n_steps=5000, gamma=1, horizon=20)
    # From four million simulated hands.
    assert -0.182 in estimate
    assert estimate.width < 0.07


def test_a_normalized_env_lends_its_statistics_and_is_left_as_it_was(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    PPO("MlpPolicy", env, n_steps=64, **small()).learn(64).save(tmp_path / "model")
    count = env.obs_rms.count
    lent = evaluate(tmp_path / "model.zip", env, n_steps=1000)
    given = evaluate(ModelPolicy(tmp_path / "model.zip", True, env), "Pendulum-v1", n_steps=1000)
    assert lent.value == pytest.approx(given.value, rel=1e-3)
    assert (env.obs_rms.count, env.training) == (count, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "FrozenLak-v1"}, "Did you mean"),
        ({"env": 3}, "env must be an env id"),
        ({"behavior": np.zeros((3, 3))}, "behavior does not fit"),
        ({"n_steps": 0}, "n_steps must be at least 1"),
        ({"n_episodes": 0}, "n_episodes"),
        ({"n_episodes": 5, "n_steps": 5, "n_jobs": 1}, "not both"),
        ({"metric": "return", "gamma": 0.9}, "not discounted"),
        ({"metric": 3}, "metric must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(**{"target": Q, "env": LAKE} | arguments)
