"""The callback's returns are in the units of ``ep_rew_mean``."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import DQN, PPO, TD3
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.callbacks import StopTrainingOnNoModelImprovement, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_obi import EpsilonGreedy, PolicyEvaluationCallback, evaluate, exact_value
from sb3_obi.policies.sb3.model import ModelPolicy
from tests.helpers import LAKE, Coin, Drift, Game, assert_all_hold, assert_same, events, quick_ppo, small


def ep_rew_mean(model):
    return np.mean([episode["r"] for episode in model.ep_info_buffer])


def atari_like(space):
    return ClipRewardEnv(EpisodicLifeEnv(Monitor(Game(space))))


def test_the_one_line_draws_the_return_beside_the_value(tmp_path):
    callback = PolicyEvaluationCallback(seed=0)
    model = quick_ppo("obi/Sepsis-v0", n_steps=2048, learning_rate=0, tensorboard_log=tmp_path)
    model.learn(2048, callback=callback)
    (value,), (of_target, recent) = callback.history, callback.return_history
    assert (value.gamma, value.quantity, of_target.quantity, recent.target) == (0.99, "value", "return", "recent")
    assert_all_hold(exact_value("obi/Sepsis-v0", ModelPolicy(model), 1), [of_target, recent])
    assert_same(callback.estimate(gamma=1), of_target)
    assert_same(callback.estimate(gamma=0.99), value)
    assert events(tmp_path).Scalars("return/current/upper")[0].value == pytest.approx(of_target.upper)
    with pytest.raises(ValueError, match="give that gamma to the callback"):
        callback.estimate(gamma=0.5)


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_recent_is_the_mean_that_sb3_logs(wrap):
    callback = PolicyEvaluationCallback(log_freq=300)
    model = quick_ppo(wrap(make_vec_env("CartPole-v1", 3, seed=0)), stats_window_size=20).learn(700, callback=callback)
    model.learn(700, callback=callback, reset_num_timesteps=False)
    assert callback.estimate("recent").value == pytest.approx(ep_rew_mean(model))
    assert len(callback.estimate("recent").returns) == 20


@pytest.mark.parametrize("space", [gym.spaces.Discrete(2), gym.spaces.Box(0, 1, (1,))])
@pytest.mark.parametrize("gamma", [None, 1])
def test_under_atari_wrappers_it_is_the_unclipped_score_of_a_game(space, gamma):
    targets = {"current": "current", "fixed": Coin(0.5)}
    callback = PolicyEvaluationCallback(targets, gamma=gamma, seed=0)
    model = quick_ppo(DummyVecEnv([lambda: atari_like(space)] * 2), n_steps=1024, learning_rate=0)
    model.learn(2048, callback=callback)
    assert_all_hold(Game.score(0.5), callback.return_history)
    assert max(estimate.width for estimate in callback.return_history) < Game.score(0.5) / 2
    assert callback.return_history[-1].value == pytest.approx(ep_rew_mean(model))
    assert "clipped" in callback.history[0].caveat
    assert "clipped" not in (callback.return_history[0].caveat or "")
    assert callback.history[0].upper < Game.score(0.5) / 10


@pytest.mark.parametrize("eval_env", ["auto", atari_like(gym.spaces.Box(0, 1, (1,)))])
def test_so_it_is_in_eval_env(eval_env):
    callback = PolicyEvaluationCallback({"best": Coin(1)}, eval_env=eval_env, eval_steps=1000, seed=0)
    quick_ppo(atari_like(gym.spaces.Box(0, 1, (1,)))).learn(256, callback=callback)
    assert_all_hold(Game.score(1), callback.return_history[:1])
    assert Game.score(0.5) not in callback.return_history[0]


def test_no_horizon_is_needed_where_episodes_end():
    callback = PolicyEvaluationCallback(gamma=1, seed=0)
    quick_ppo(Drift(), n_steps=2048, learning_rate=0).learn(2048, callback=callback)
    estimates = [callback.history[0], evaluate(Coin(), Drift(), n_steps=4000, gamma=1)]
    assert_all_hold(Drift.value(0.5, 1), estimates)
    assert [estimate.horizon for estimate in estimates] == [None, None]


def test_a_target_whose_episodes_may_never_end_needs_one():
    env, into_the_wall = gym.make("FrozenLake-v1", is_slippery=False).unwrapped, np.eye(4)[[0] * 16]
    options = {"behavior": EpsilonGreedy(into_the_wall, 1), "n_steps": 3000, "metric": "length"}
    assert "Pass horizon=" in evaluate(into_the_wall, env, **options).note
    assert evaluate(into_the_wall, env, horizon=7, **options).value == pytest.approx(7)


def test_a_missing_band_is_explained_once_and_recent_is_still_drawn():
    callback = PolicyEvaluationCallback("greedy", log_freq=200, eval_env=False)
    with pytest.warns(UserWarning, match="value/greedy has no band.*eval_env='auto'") as caught:
        quick_ppo("CartPole-v1").learn(1500, callback=callback)
    assert len(caught) == 1
    assert all(estimate.bounded for estimate in callback.return_history if estimate.target == "recent")


def test_a_run_with_bands_says_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quick_ppo("CartPole-v1").learn(512, callback=PolicyEvaluationCallback())


def test_a_policy_with_no_probabilities_has_a_band_after_five_episodes():
    callback, env = PolicyEvaluationCallback(eval_env=False), TimeLimit(gym.make("Pendulum-v1"), 20)
    with pytest.warns(UserWarning, match="eval_env"):
        TD3("MlpPolicy", env, learning_starts=90, batch_size=8, seed=0, **small()).learn(100, callback=callback)
    assert callback.return_history[-1].bounded


def test_a_target_may_be_called_recent():
    callback = PolicyEvaluationCallback({"recent": "current"})
    quick_ppo("CartPole-v1").learn(256, callback=callback)
    assert [estimate.target for estimate in callback.return_history] == ["recent", "recent_"]


def test_without_the_return_only_recent_is_drawn():
    callback = PolicyEvaluationCallback(episode_return=False)
    quick_ppo("CartPole-v1").learn(256, callback=callback)
    assert [estimate.target for estimate in callback.return_history] == ["recent"]


@pytest.mark.parametrize("env", [LAKE, "CartPole-v1"])
def test_returns_are_saved_and_copied(env, tmp_path):
    callback = PolicyEvaluationCallback(log_freq=1000, seed=0)
    model = quick_ppo(env, n_steps=1024, learning_rate=0).learn(2048, callback=callback)
    callback.save(tmp_path / "saved")
    for other in (PolicyEvaluationCallback.load(tmp_path / "saved"), copy.deepcopy(callback)):
        assert other.best_mean_reward == callback.best_mean_reward
        for first, second in zip(other.return_history, callback.return_history, strict=True):
            assert_same(first, second)
        other.init_callback(model)
        assert_same(other.estimate(gamma=1), callback.estimate(gamma=1))
        assert_same(other.estimate("recent").quantile(0.5), callback.estimate("recent").quantile(0.5))


@pytest.mark.parametrize("place", ["callback_on_new_best", "callback_after_eval"])
@pytest.mark.parametrize(("threshold", "n_steps"), [(5, 256), (400, 1024)])
def test_sb3s_threshold_stops_training(place, threshold, n_steps):
    callback = PolicyEvaluationCallback(log_freq=256, **{place: StopTrainingOnRewardThreshold(threshold)})
    assert quick_ppo("CartPole-v1").learn(1024, callback=callback).num_timesteps == n_steps


def test_sb3s_patience_stops_training():
    callback = PolicyEvaluationCallback(log_freq=100, callback_after_eval=StopTrainingOnNoModelImprovement(2), seed=0)
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=10**6, seed=0, **small()).learn(5000, callback=callback)
    returns = [estimate.value for estimate in callback.return_history if estimate.target == "current"]
    assert model.num_timesteps < 5000
    assert max(returns[-3:]) <= callback.best_mean_reward == max(returns)


def test_another_metric_has_its_own_tags(tmp_path):
    callback = PolicyEvaluationCallback(metric="length", seed=0)
    model = PPO("MlpPolicy", Drift(), learning_rate=0, n_epochs=1, seed=0, tensorboard_log=tmp_path)
    model.learn(2048, callback=callback)
    assert_all_hold(20, [*callback.history, *callback.return_history, callback.estimate(gamma=1)])
    assert {"length/current/mean", "length/recent/mean"} <= set(events(tmp_path).Tags()["scalars"])


class SometimesStuck(Drift):
    """One episode in ten lasts 600 steps, and the rest 5, at a cost of 1 a step."""

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        self.left = 600 if self.np_random.random() < 0.1 else 5
        return observation, info

    def step(self, action):
        self.left -= 1
        return self.show(0), -1.0, not self.left, False, {}


def test_the_first_episodes_to_finish_stop_nothing_while_the_rest_run_on():
    callback = PolicyEvaluationCallback(callback_after_eval=StopTrainingOnRewardThreshold(-10))
    with pytest.warns(UserWarning, match="no band"):
        quick_ppo(make_vec_env(SometimesStuck, 16, seed=0), n_steps=128).learn(2048, callback=callback)
    assert callback.best_mean_reward == -np.inf
    assert callback.return_history[-1].lower < -20
    assert "outlasted" in callback.return_history[-1].note
