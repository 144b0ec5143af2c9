"""Change the import, and everything still works."""

import inspect
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_obi import EvalCallback, StopTrainingOnLowerBound, compare, evaluate, read_history
from tests.helpers import Errand, Game, assert_same, events, quick_ppo, small


class SameStart(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=7)


def stacked(n_envs, **options):
    env = make_vec_env("CartPole-v1", n_envs, wrapper_class=SameStart, **options)
    return VecFrameStack(VecNormalize(env, training=n_envs == 1), 2)


def test_it_takes_sb3s_arguments():
    ours, theirs = (
        list(inspect.signature(kind).parameters.values()) for kind in (EvalCallback, callbacks.EvalCallback)
    )
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    assert issubclass(EvalCallback, callbacks.EvalCallback)


@pytest.mark.parametrize(
    ("make", "algorithm"),
    [
        (stacked, PPO),
        (lambda n: make_vec_env(Errand, n, wrapper_class=SameStart), PPO),
        (lambda n: make_vec_env("CartPole-v1", n, wrapper_class=SameStart), RecurrentPPO),
        (
            lambda n: make_vec_env(lambda: SameStart(Game(gym.spaces.Discrete(2))), n, wrapper_class=EpisodicLifeEnv),
            PPO,
        ),
        pytest.param(lambda n: stacked(n, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}), PPO),
    ],
)
def test_on_the_same_episodes_every_output_is_sb3s(make, algorithm, tmp_path, capsys):
    outputs = []
    for kind in (callbacks.EvalCallback, EvalCallback):
        folder = tmp_path / kind.__module__
        callback = kind(make(2), eval_freq=64, n_eval_episodes=3, log_path=folder, best_model_save_path=folder)
        policy = "MlpPolicy" if algorithm is PPO else "MlpLstmPolicy"
        model = algorithm(policy, make(1), n_steps=64, n_epochs=1, seed=0, tensorboard_log=folder, **small())
        model.learn(128, callback=callback)
        board = events(folder)
        with np.load(folder / "evaluations.npz") as arrays:
            saved = {name: array.tolist() for name, array in arrays.items()}
        tags = [tag for tag in board.Tags()["scalars"] if tag.startswith("eval/") and "reward_" not in tag]
        scalars = {tag: [(point.step, point.value) for point in board.Scalars(tag)] for tag in tags}
        printed = [
            line for line in capsys.readouterr().out.splitlines() if line[:4] in ("Eval", "Epis", "Succ", "New ")
        ]
        best = PPO.load(folder / "best_model").num_timesteps if algorithm is PPO else None
        outputs.append((saved, scalars, printed, best, callback.best_mean_reward, callback.last_mean_reward))
        callback.eval_env.close()
        model.get_env().close()
    assert outputs[0] == outputs[1]


def test_it_adds_the_band(tmp_path):
    callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=128, log_path=tmp_path, verbose=0)
    quick_ppo("CartPole-v1", tensorboard_log=tmp_path).learn(256, callback=callback)
    lower = [(point.step, point.value) for point in events(tmp_path).Scalars("eval/reward_lower")]
    assert lower == [(estimate.timestep, pytest.approx(estimate.lower)) for estimate in callback.history]
    assert b"eval/reward_upper" in events(tmp_path).Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0]
    # The weights are the same at both, and so are the seeds.
    assert_same(*callback.history)
    assert compare(*callback.history).value == 0
    for folder in (tmp_path, tmp_path / "PPO_1"):
        assert [e.value for e in read_history(folder)] == pytest.approx([e.value for e in callback.history])


def test_sampled_actions_leave_training_alone():
    callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=100, deterministic=False, max_eval_episodes=10)
    plain, watched = (quick_ppo("CartPole-v1").learn(512, callback=each).policy for each in (None, callback))
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))


@pytest.mark.parametrize(
    ("children", "n_steps"),
    [
        ({"callback_on_new_best": callbacks.StopTrainingOnRewardThreshold(5)}, 50),
        ({"callback_after_eval": callbacks.StopTrainingOnNoModelImprovement(1)}, 150),
        ({"callback_after_eval": StopTrainingOnLowerBound(1), "n_eval_episodes": 30.0}, 50),
        ({"callback_after_eval": StopTrainingOnLowerBound(490), "n_eval_episodes": 30}, 256),
    ],
)
def test_stopping(children, n_steps):
    callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=50, verbose=0, **children)
    assert quick_ppo("CartPole-v1").learn(256, callback=callback).num_timesteps == n_steps


def test_a_subclass_sees_every_step():
    class Counting(EvalCallback):
        costs = 0

        def _log_success_callback(self, locals_, globals_):
            self.costs += locals_["info"]["cost"] + 1

    callback = Counting(Monitor(Errand()), eval_freq=256, verbose=0)
    quick_ppo(Errand()).learn(256, callback=callback)
    assert callback.costs >= 20


class Lottery(gym.Env):
    """The seed matters far more than the action, which pays only in one episode of four."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = 100 * self.np_random.normal() + action[0] * self.np_random.normal(0.5)
        return np.ones(1, np.float32), reward, True, False, {}


def test_the_paired_test_keeps_the_best_and_spends_only_in_doubt(tmp_path):
    env, model = Monitor(Lottery()), quick_ppo(Lottery())
    callback = EvalCallback(env, eval_freq=1, best_model_save_path=tmp_path, max_eval_episodes=160, verbose=0)
    model.learn(0, callback=callback)
    for bias in (0, 1, 0.5, 1.2, -3, 1.1):
        model.policy.action_net.bias.data.fill_(bias)
        callback.on_step()
    assert PPO.load(tmp_path / "best_model").policy.action_net.bias.item() == pytest.approx(1.2)
    assert 6 * 5 <= env.get_total_steps() < 6 * 80


def test_an_earlier_checkpoint_plays_under_its_own_statistics():
    env, eval_env = (VecNormalize(make_vec_env("CartPole-v1")) for _ in range(2))
    callback = EvalCallback(eval_env, eval_freq=256, n_eval_episodes=4, max_eval_episodes=4, verbose=0)
    quick_ppo(env, learning_rate=0.01).learn(1024, callback=callback)
    eval_env.obs_rms.mean += 5
    again = replace(callback._evaluation(), candidates=[callback._best], env=eval_env).run()
    np.testing.assert_array_equal(again.first.returns, callback._best.returns[:4])


def test_the_best_model_is_saved_with_its_statistics(tmp_path):
    env, eval_env = (VecNormalize(make_vec_env("CartPole-v1")) for _ in range(2))
    callback = EvalCallback(eval_env, eval_freq=256, best_model_save_path=tmp_path, verbose=0)
    quick_ppo(env).learn(512, callback=callback)
    again = evaluate(tmp_path / "best_model.zip", "CartPole-v1", n_episodes=5, gamma=1)
    assert again.value == callback.best_mean_reward


def test_without_a_monitor_it_warns_and_sums_what_it_sees():
    callback = EvalCallback(ClipRewardEnv(Game(gym.spaces.Discrete(2))), eval_freq=256, log_path=None, verbose=0)
    with pytest.warns(UserWarning, match="Monitor"):
        quick_ppo(Game(gym.spaces.Discrete(2))).learn(256, callback=callback)
    assert callback.history[0].value == callback.history[0].n_transitions / 5


def test_the_training_env_is_never_given_the_same_seeds_twice():
    env = make_vec_env("CartPole-v1")
    callback = EvalCallback(env, eval_freq=100, verbose=0)
    quick_ppo(env).learn(256, callback=callback)
    assert callback.history[0].returns.seed != callback.history[1].returns.seed
    with pytest.raises(ValueError, match="must not be the training env"):
        quick_ppo(env).learn(256, callback=EvalCallback(env, max_eval_episodes=9))


def test_a_model_with_no_torch_actor_as_sbxs_is_asked_here_and_refused_elsewhere():
    model = quick_ppo("CartPole-v1")
    model.policy.actor = object()
    callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=256, verbose=0, seed=0)
    model.learn(256, callback=callback)
    twin = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=256, verbose=0, seed=0)
    quick_ppo("CartPole-v1").learn(256, callback=twin)
    assert_same(callback.history[0], twin.history[0])
    with pytest.raises(ValueError, match="such as SBX's"):
        evaluate(model, "CartPole-v1")


def test_a_lower_bound_from_five_episodes_stops_nothing():
    callback = EvalCallback(make_vec_env("CartPole-v1"), callback_after_eval=StopTrainingOnLowerBound(1))
    with pytest.raises(ValueError, match="at least 30"):
        quick_ppo("CartPole-v1").learn(1, callback=callback)
