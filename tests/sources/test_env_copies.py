"""Policies are rolled out in the env that the user means."""

import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from gymnasium.wrappers import NormalizeObservation, RecordVideo, TransformReward
from sb3_contrib import MaskablePPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_obi import PolicyEvaluationCallback, evaluate
from sb3_obi.sources.live.copies import freezing
from tests.helpers import Bandit, Coin, Hook, Noise, assert_all_hold, quick_ppo

LINE = gym.spaces.Box(-1, 1, (1,))


def in_a_worker(policy, env, **keywords):
    with ThreadPoolExecutor(1) as executor:
        return evaluate(policy, env, executor=executor, **keywords)


def with_auto(env, n_steps=64, **keywords):
    """A greedy policy's continuous actions have no ratios, so its estimates come from rollouts."""
    callback = PolicyEvaluationCallback("greedy", eval_env="auto", eval_steps=400, seed=0, **keywords)
    return quick_ppo(env, n_steps=n_steps, batch_size=n_steps), callback


class Steady(Bandit):
    def __init__(self):
        super().__init__(LINE)
        self.level, self.reward = 0, lambda action: self.level


class Viewing(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.views = [env.unwrapped.data.qpos[1:2], env.unwrapped.model.opt.gravity]

    def step(self, action):
        observation, _, *rest = super().step(action)
        self.views[1][2] *= 0.99
        return observation, float(self.views[0][0]), *rest


def test_a_mujoco_copy_keeps_settings_and_views():
    env = Viewing(gym.make("InvertedPendulum-v5"))
    env.unwrapped.model.opt.gravity[2], env.unwrapped.frame_skip = -1, 3
    copy = freezing.thawed(freezing.frozen(env))
    for each in (env, copy):
        each.reset(seed=0)
    ours, theirs = ([each.step([0.1])[1] for _ in range(10)] for each in (copy, env))
    assert ours == theirs
    assert len(set(ours)) == 10


def test_workers_keep_what_was_set_on_an_env():
    env = Noise()
    env.mean = 10
    assert_all_hold(10, [in_a_worker(np.zeros((100, 4)), env, n_steps=500)])


@pytest.mark.parametrize("as_function", [False, True])
def test_workers_do_not_repeat_an_envs_own_generator(as_function):
    class Own(Bandit):
        def __init__(self):
            super().__init__(reward=lambda action: self.rng.normal())
            self.rng = np.random.default_rng(1)

    values = [in_a_worker(Coin(), Own if as_function else Own(), n_steps=500, seed=seed).value for seed in range(8)]
    assert 0.02 < np.std(values) < 0.1


def test_a_class_from_the_running_script_is_left_as_it_is(monkeypatch):
    kind = type("Scripted", (Steady,), {"__module__": "__main__", "method": lambda self: 0})
    monkeypatch.setattr(sys.modules["__main__"], "Scripted", kind, raising=False)
    method = kind.method
    assert type(pickle.loads(pickle.dumps(freezing.frozen(kind()))).thawed()) is kind
    assert kind.method is method


def test_training_without_masks_is_judged_without_them():
    def make():
        env = Bandit()
        env.action_masks = lambda: np.array([False, True])
        return env

    callback = PolicyEvaluationCallback(eval_env=make(), eval_steps=400, seed=0)
    MaskablePPO("MlpPolicy", make(), n_steps=64, learning_rate=0).learn(64, callback, use_masking=False)
    assert callback.history[-1].value == pytest.approx(0.5, abs=0.1)


def test_a_copy_that_cannot_be_trusted_is_refused():
    class Locked(Noise):
        def __init__(self):
            super().__init__()
            self.handle = {"lock": threading.Lock(), "mean": 0}

        def step(self, action):
            self.mean = self.handle["mean"]
            return super().step(action)

    env, named = Locked(), InvertedPendulumEnv()
    assert_all_hold(0, [in_a_worker(np.zeros((100, 4)), env, n_steps=500)])
    env.handle["mean"], env.mean, named.pole = 10, 0, named.data.body("pole")
    with pytest.raises(ValueError, match="steps otherwise"):
        in_a_worker(np.zeros((100, 4)), env)
    model, callback = with_auto(named)
    with pytest.raises(ValueError, match="point into the original"):
        model.learn(10, callback=callback)


def test_auto_reaches_envs_in_other_processes():
    def make():
        env = Steady()
        env.level = 3
        return TransformReward(env, lambda reward: 2 * reward)

    model, callback = with_auto(env := SubprocVecEnv([make], "fork"))
    model.learn(64, callback=callback)
    env.close()
    assert_all_hold(6, callback.history)


@pytest.mark.parametrize("wrap", [lambda env: env, Monitor])
def test_a_worker_whose_env_cannot_be_copied_lives_on(wrap):
    def make():
        env = Steady()
        env.lock = threading.Lock()
        return wrap(env)

    model, callback = with_auto(env := SubprocVecEnv([make], "fork"))
    with pytest.raises(ValueError, match="pass a function"):
        model.learn(10, callback=callback)
    assert env.reset().shape == (1, 1)
    env.close()


def test_auto_follows_the_env_as_it_changes():
    model = quick_ppo(env := Steady(), n_steps=64, batch_size=64)
    callback = PolicyEvaluationCallback(quick_ppo(Steady()), 64, eval_env="auto", eval_steps=400, seed=0)
    model.learn(128, callback=[callback, Hook(lambda timestep: setattr(env, "level", 5 * (timestep > 64)))])
    assert [round(estimate.value) for estimate in callback.history] == [0, 5]


def test_a_copy_writes_no_files(tmp_path):
    class Filmed(Steady):
        metadata, render_mode = {"render_modes": ["rgb_array"], "render_fps": 5}, "rgb_array"

        def render(self):
            return self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8)

    def files(folder, attach):
        env = Monitor(RecordVideo(Filmed(), str(folder), lambda episode: episode in (1, 300)), str(folder / "log"))
        model, callback = with_auto(env)
        model.learn(64, callback=callback if attach else None)
        env.close()
        assert not attach or callback.history[-1].bounded
        return {
            file.name: len(file.read_text().splitlines()) if file.suffix == ".csv" else file.read_bytes()
            for file in folder.iterdir()
        }

    alone = files(tmp_path / "alone", False)
    assert len(alone) == 2
    assert files(tmp_path / "watched", True) == alone


class Drifting(Bandit):
    """Its one observation grows, so a policy that pays out the scaled observation shows whose statistics it has."""

    def __init__(self):
        super().__init__(gym.spaces.Box(-9, 9, (1,)), lambda action: float(action[0]), gym.spaces.Box(-99, 99, (1,)))
        self.level = 0

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + np.float32(self.level), {}


@pytest.mark.parametrize("named", [False, True])
def test_rollouts_have_the_training_envs_present_statistics(named):
    env, other = NormalizeObservation(Drifting()), NormalizeObservation(Drifting())
    other.unwrapped.level = 1
    callback = PolicyEvaluationCallback("greedy", eval_env=other if named else "auto", eval_steps=400, seed=0)
    model = quick_ppo(env, learning_rate=0, policy_kwargs={"net_arch": []})
    model.policy.action_net.weight.data[:] = 1
    model.learn(256, callback=[callback, Hook(lambda timestep: setattr(env.unwrapped, "level", timestep > 128))])
    count = env.obs_rms.count
    assert_all_hold(
        env.obs_rms.var[0] ** -0.5 * (1 - env.obs_rms.mean[0]),
        [callback.history[-1], evaluate(model, env, n_steps=400)],
    )
    assert (env.obs_rms.count, env.update_running_mean) == (count, True)


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (lambda: NormalizeObservation(gym.make("CartPole-v1")), {"eval_env": "CartPole-v1"}, "NormalizeObservation"),
        (lambda: VecNormalize(VecNormalize(DummyVecEnv([Steady]))), {"eval_env": "auto"}, "cannot add a VecNormalize"),
        (Noise, {"target": "optimal", "eval_env": Noise()}, "cannot be rolled out"),
    ],
)
def test_an_eval_env_that_would_mislead_is_refused(make, keywords, message):
    with pytest.raises(ValueError, match=message):
        quick_ppo(make()).learn(10, callback=PolicyEvaluationCallback(**keywords))


def test_a_named_env_is_used_for_every_target_and_report():
    held_out = gym.wrappers.TimeLimit(Bandit(reward=lambda action: -1), 1)
    targets = {"current": "current", "fixed": Coin()}
    callback = PolicyEvaluationCallback(targets, 256, eval_env=held_out, eval_steps=300, gamma=1, seed=0)
    change = Hook(lambda timestep: setattr(held_out.unwrapped, "reward", lambda action: -1 - (timestep > 256)))
    quick_ppo(Bandit()).learn(512, callback=[callback, change])
    assert [round(estimate.value, 1) for estimate in callback.history] == [-1, -1, -2, -2]


@pytest.mark.parametrize("env_id", ["Lake9x9-v0", "Lake10x10-v0"])
def test_a_changed_task_is_noticed_whatever_its_id_and_arguments(env_id, tmp_path):
    def model(slippery):
        spec = gym.envs.registration.EnvSpec(env_id, "gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps=50)
        return quick_ppo(TransformReward(gym.make(spec, is_slippery=slippery), lambda reward: reward))

    model(True).learn(256, callback=(callback := PolicyEvaluationCallback()))
    callback.save(tmp_path / "callback")
    model(True).learn(256, callback=(resumed := PolicyEvaluationCallback.load(tmp_path / "callback")))
    assert resumed.evaluator.n_transitions == 512
    with pytest.raises(ValueError, match="start a new callback"):
        model(False).learn(256, callback=PolicyEvaluationCallback.load(tmp_path / "callback"))
    # Two functions of one name may differ, so with a new env the data are not kept.
    model(True).learn(256, callback=callback)
    assert callback.evaluator.n_transitions == 256
