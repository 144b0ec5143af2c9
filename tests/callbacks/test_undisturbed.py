"""Nothing of ours reaches training, and the callback is an ordinary object afterwards."""

import copy
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_obi import PolicyEvaluationCallback, StopTrainingOnLowerBound, compare
from sb3_obi.callbacks.checkpoint import Checkpoint
from sb3_obi.callbacks.decisions import Decisions
from sb3_obi.reporting.tensorboard import TensorBoardReport
from tests.helpers import Coin, assert_all_hold, assert_same, fed, lake_data, lake_evaluator, quick_ppo


def draws():
    return torch.rand(1).item() + random.random() + np.random.random()  # noqa: NPY002


class Restless(FlattenExtractor):
    """It draws from every global generator, and counts its calls, even in eval mode."""

    def __init__(self, space):
        super().__init__(space)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, observations):
        self.calls += 1
        return observations + 0.01 * draws() + 1e-4 * self.calls


class Careless(Coin):
    def log_prob(self, observations, actions, context=None):
        return super().log_prob(observations, actions) + 0 * draws()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no band")
@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_the_users_own_code_may_draw_and_count(algorithm):
    def weights(callback):
        options = {"n_steps": 64} if algorithm is PPO else {"learning_starts": 20, "batch_size": 16, "train_freq": 8}
        network = {"features_extractor_class": Restless, "net_arch": [8]}
        model = algorithm(
            "MlpPolicy", "Pendulum-v1" if algorithm is SAC else "CartPole-v1", seed=0, policy_kwargs=network, **options
        )
        return model.learn(192, callback=callback).policy.parameters_to_vector()

    targets = {"current": "current", "greedy": "greedy"} | ({} if algorithm is SAC else {"own": Careless()})
    callback = PolicyEvaluationCallback(targets, 64, eval_env="auto", eval_steps=100, features="network")
    np.testing.assert_array_equal(weights(callback), weights(None))
    assert len(callback.history) == 3 * len(targets)


@pytest.mark.parametrize(
    ("owner", "name"), [(TensorBoardReport, "write"), (Checkpoint, "save_as_best"), (Decisions, "keep_if_best")]
)
def test_no_error_in_reporting_ends_training(owner, name, monkeypatch, tmp_path):
    def fail(*arguments):
        raise ZeroDivisionError("ours")

    monkeypatch.setattr(owner, name, fail)
    callback = PolicyEvaluationCallback(log_freq=256, best_model_save_path=tmp_path)
    with pytest.warns(UserWarning, match="ours|No checkpoint"):
        model = quick_ppo("CartPole-v1", tensorboard_log=tmp_path).learn(512, callback=callback)
    model.logger.close()
    assert (model.num_timesteps, [estimate.bounded for estimate in callback.history]) == (512, [True, True])


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda callback: pickle.loads(pickle.dumps(callback))])
@pytest.mark.parametrize("eval_env", [None, "auto", "CartPole-v1"])
def test_a_used_callback_can_be_copied(duplicate, eval_env, tmp_path):
    keywords = {"eval_env": eval_env, "eval_steps": 300, "callback_after_eval": StopTrainingOnLowerBound(1e9)}
    callback = PolicyEvaluationCallback({"current": "current", "greedy": "greedy"}, features=lambda x: x, **keywords)
    model = quick_ppo(VecNormalize(make_vec_env("CartPole-v1")), tensorboard_log=tmp_path)
    twin = duplicate(model.learn(512, callback=callback) and callback)
    model.logger.close()
    for name in ("current", "greedy"):
        assert_same(twin.estimate(name), callback.estimate(name))
    model.learn(256, callback=twin, reset_num_timesteps=False).logger.close()
    assert (len(twin.history), twin.evaluator.n_transitions) == (4, 768)
    assert (len(callback.history), callback.evaluator.n_transitions) == (2, 512)
    model.watched_by = twin
    model.save(tmp_path / "model")


class Sampling(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize(
    ("space", "n_frames"),
    [
        (gym.spaces.MultiDiscrete([3, 4], dtype=np.int32), 0),
        (gym.spaces.MultiDiscrete([3, 4], dtype=np.uint8), 0),
        (gym.spaces.Box(0, np.array([1, 3]), dtype=np.int64), 2),
        (gym.spaces.Box(1, 2, (2,), dtype=np.int8), 2),
    ],
)
def test_small_and_stacked_integers_save_and_resume(space, n_frames, tmp_path):
    env, callback = DummyVecEnv([lambda: Sampling(space)]), PolicyEvaluationCallback(seed=0)
    model = quick_ppo(VecFrameStack(env, n_frames) if n_frames else env).learn(256, callback=callback)
    callback.save(tmp_path / "callback")
    resumed = PolicyEvaluationCallback.load(tmp_path / "callback")
    model.learn(256, callback=resumed, reset_num_timesteps=False)
    assert resumed.evaluator.n_transitions == 512
    assert_all_hold(1 / (1 - 0.99 * 0.8), resumed.history)


def test_a_difference_stays_one():
    estimate = fed(lake_evaluator(), lake_data(2000)).estimate()
    assert "difference in value" in str(compare(estimate, estimate).unguarded())
