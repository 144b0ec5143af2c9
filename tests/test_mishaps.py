"""Wild numbers, useless features, a full disk, a kill and a read-only install."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC

import sb3_obi
from sb3_obi import Evaluator, ModelPolicy, PolicyEvaluationCallback, Polynomial, evaluate, optimal_q_table
from tests.helpers import (
    LAKE,
    Coin,
    Drift,
    assert_covers,
    assert_same,
    drift_data,
    drift_evaluator,
    fed,
    lake_data,
    lake_evaluator,
    recorded,
    small,
)


@pytest.mark.parametrize("size", [1e30, 1e100, 1e160, 1e300])
@pytest.mark.parametrize("finite", [True, False])
def test_huge_rewards_give_the_scaled_interval_or_none(finite, size):
    make, data = (lake_evaluator, lake_data(5000)) if finite else (drift_evaluator, drift_data(200, 0.5, 0))
    plain, huge = (fed(make(), replace(data, rewards=scale * data.rewards)).estimate() for scale in (1, size))
    if huge.bounded:
        assert [huge.lower, huge.upper] == pytest.approx([size * plain.lower, size * plain.upper], rel=1e-4)
    else:
        assert size > 1e30
        assert "overflow" in huge.note


@pytest.mark.parametrize("reward", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("env_id", [LAKE, "CartPole-v1"])
def test_one_wild_reward_neither_stops_training_nor_hides(env_id, reward, recwarn):
    rewards = iter([None] * 700 + [reward] + [None] * 10**4)
    env = gym.wrappers.TransformReward(gym.make(env_id), lambda usual: next(rewards) or usual)
    callback = PolicyEvaluationCallback(log_freq=500, seed=0)
    model = DQN("MlpPolicy", env, learning_starts=10**6, seed=0).learn(2000, callback=callback)
    assert model.num_timesteps == 2000
    assert all(estimate.width > 1e30 for estimate in callback.history[1:])


USELESS = {
    "zero": lambda x: np.zeros((len(x), 2)),
    "constant": lambda x: np.full((len(x), 3), 7.0),
    "repeated": lambda x: np.hstack([x, x, 1e6 * x, np.ones_like(x), np.ones_like(x)]),
}


def test_constant_or_repeated_features_do_no_harm():
    runs = [(features, 100 * k + seed) for k, features in enumerate(USELESS.values()) for seed in range(70)]
    estimates = [fed(drift_evaluator(features=f), drift_data(100, 0.45, seed)).estimate() for f, seed in runs]
    assert max(estimate.width for estimate in estimates) < 20
    assert_covers(Drift.value(0.5, 0.99), estimates)


@contextmanager
def disk_full_after(n_bytes):
    """Any write past this place in a file fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_no_earlier_save(tmp_path):
    evaluator = fed(lake_evaluator(), lake_data(3000))
    evaluator.save(tmp_path / "file")
    before = evaluator.estimate()
    with disk_full_after(2000), pytest.raises(OSError, match="too large"):
        fed(evaluator, lake_data(3000, seed=1)).save(tmp_path / "file")
    assert_same(Evaluator.load(tmp_path / "file").estimate(), before)
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_stops_neither_training_nor_evaluate(tmp_path):
    callback = PolicyEvaluationCallback(log_freq=256, best_model_save_path=tmp_path / "best", seed=0)
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=1, seed=0, **small()).learn(256, callback=callback)
    kept, expected = (tmp_path / "best/best_model.zip").read_bytes(), evaluate(Coin(), "CartPole-v1", n_steps=9000)
    model.tensorboard_log = str(tmp_path)
    with disk_full_after(1500), pytest.warns(UserWarning, match="could not be written"):
        model.learn(4096, callback=callback, log_interval=None)
    assert callback.history[-1].timestep == 4096
    assert (tmp_path / "best/best_model.zip").read_bytes() == kept
    with disk_full_after(1500), pytest.warns(UserWarning, match="could not be written"):
        estimate = evaluate(Coin(), "CartPole-v1", n_steps=9000, tensorboard_log=tmp_path / "alone")
    assert_same(estimate, expected)


def test_a_kill_in_mid_save_loses_no_earlier_save(tmp_path):
    evaluator = fed(lake_evaluator(), lake_data(3000))
    evaluator.save(tmp_path / "file")
    script = (
        "import resource, signal, sys, sb3_obi; evaluator = sb3_obi.Evaluator.load(sys.argv[1]);"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)); evaluator.save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "file"]).returncode == -signal.SIGXFSZ
    assert sorted(file.stat().st_size == 4000 for file in tmp_path.iterdir()) == [False, True]
    assert_same(Evaluator.load(tmp_path / "file").estimate(), evaluator.estimate())


@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install_works(has_home, tmp_path):
    """A file stands where each cache folder would go, since permissions would not stop the superuser."""
    package = shutil.copytree(Path(sb3_obi.__file__).parent, tmp_path / "sb3_obi", ignore=lambda *_: ["__pycache__"])
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    (tmp_path / "cache").mkdir() if has_home else (tmp_path / "cache").touch()
    script = f"import sb3_obi; print(sb3_obi.__file__, sb3_obi.q_learning({LAKE!r}).max())"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    location, best = result.stdout.split()
    assert Path(location).parent == package
    assert float(best) == pytest.approx(optimal_q_table(LAKE).max(), abs=0.05)
    assert any(tmp_path.rglob("*.nbc")) == has_home


@pytest.mark.parametrize(
    ("n_states", "keywords", "advice"),
    [
        (16, {"n_bootstrap": 10_001}, "at most 10,000"),
        (16, {"features": lambda x: np.ones((len(x), 2049))}, "from 1 to 2048"),
        (16, {"gamma": 1, "horizon": 10**9}, "lower it"),
        (10**6, {"gamma": 1, "horizon": 1000}, "lower horizon"),
        (10**6, {"step_size": Polynomial()}, "lower n_bootstrap"),
        (10**4, {"trace_decay": 0.5}, "pass features="),
    ],
    ids=range(6),
)
def test_past_a_limit_the_refusal_comes_before_any_data(n_states, keywords, advice):
    with pytest.raises(ValueError, match=advice):
        Evaluator(gym.spaces.Discrete(n_states), gym.spaces.Discrete(2), Coin(), **keywords)


class Meddling(gym.Env):
    """Pays its action, which it doubles in place. Its bounds are as wide as numbers go."""

    observation_space = gym.spaces.Box(-np.finfo(float).max, np.finfo(float).max, (2,), np.float64)
    action_space = gym.spaces.Box(-2, 3, (1,))

    def __init__(self):
        self.received = []

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        self.received.append(action.copy())
        action *= 2
        return np.zeros(2), action.item(), True, False, {}


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_env_may_change_its_action_in_place(algorithm):
    env, callback = Meddling(), PolicyEvaluationCallback(seed=0)
    model = algorithm("MlpPolicy", env, seed=0, **small(), **{"n_steps": 128} if algorithm is PPO else {})
    model.learn(128, callback=callback)
    np.testing.assert_allclose(recorded(callback)[0].actions, env.received, atol=1e-6)
    policy = ModelPolicy(model)
    own, other = (evaluate(policy, Meddling(), behavior, n_steps=500) for behavior in (None, policy))
    assert (other.value, other.diagnostics["mismatch"]) == pytest.approx((own.value, 0), abs=1e-4)


def test_models_whose_actions_cannot_be_scored_are_refused():
    class Softmax(DQN):
        def predict(self, *arguments, **keywords):
            raise NotImplementedError

    with pytest.raises(ValueError, match="overrides predict"):
        Softmax("MlpPolicy", LAKE).learn(10, callback=PolicyEvaluationCallback())
    env = Meddling()
    env.action_space = gym.spaces.Box(-3, 3, (1,), np.int64)
    with pytest.raises(ValueError, match="declare it as float32"):
        PPO("MlpPolicy", env).learn(10, callback=PolicyEvaluationCallback())
