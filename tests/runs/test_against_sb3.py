"""Under random stacks of wrappers, our on-policy return is that of ``evaluate_policy``, or we refuse."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common import vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_obi import evaluate

N_STACKS = 40


class Cart(gym.Env, gym.utils.EzPickle):
    """The same in every episode, so that any misreading shows in one. ``pull`` is set after it is made."""

    observation_space = gym.spaces.Box(-20, 20, (2,))

    def __init__(self, continuous):
        gym.utils.EzPickle.__init__(self, continuous)
        self.action_space, self.pull = gym.spaces.Box(-1, 2, (1,)) if continuous else gym.spaces.Discrete(3), 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2, np.float32)
        return self.state, {}

    def step(self, action):
        speed = 0.7 * self.state[1] + np.sum(action) - 1 + self.pull
        self.state = np.clip([self.state[0] + 0.3 * speed, speed], -20, 20).astype(np.float32)
        return self.state, float(self.state[0] + np.sum(action)), bool(abs(self.state[0]) > 9), False, {}


class Halving(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset() / 2

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations / 2, *rest


def scaled(env):
    return wrappers.TransformObservation(env, lambda x: x / 2, env.observation_space)


def stacked(env):
    return wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 2))


INNER = [
    lambda env: wrappers.TimeLimit(env, 9),
    lambda env: wrappers.TimeLimit(env, 40),
    lambda env: wrappers.MaxAndSkipObservation(env, 2),
    lambda env: wrappers.TransformReward(env, lambda reward: 3 * reward),
    lambda env: wrappers.ClipReward(env, -2, 2),
    lambda env: wrappers.DelayObservation(env, 1),
    wrappers.NormalizeObservation,
    wrappers.RecordEpisodeStatistics,
    scaled,
    stacked,
]
OUTER = [
    vec_env.VecNormalize,
    vec_env.VecNormalize,
    lambda env: vec_env.VecFrameStack(env, 3),
    vec_env.VecCheckNan,
    Halving,
]


def random_env(rng, continuous):
    inner, pull = rng.permutation(len(INNER))[: rng.integers(4)], rng.normal(0, 0.5)

    def make():
        env = Cart(continuous)
        env.pull, env = pull, wrappers.TimeLimit(env, 24)
        for index in inner:
            env = INNER[index](env)
        return Monitor(env)

    # The statistics of NormalizeObservation are each env's own.
    makers = [make] * (1 if INNER.index(wrappers.NormalizeObservation) in inner else rng.integers(1, 4))
    env = vec_env.SubprocVecEnv(makers, "fork") if rng.random() < 0.25 else vec_env.DummyVecEnv(makers)
    for index in rng.permutation(len(OUTER))[: rng.integers(3)]:
        env = env if OUTER[index] is type(env) else OUTER[index](env)
    return env


def agrees(seed, folder):
    """None for a refusal."""
    rng = np.random.default_rng(seed)
    algorithm = [PPO, A2C, DQN, SAC, TD3][rng.integers(5)]
    env = random_env(rng, algorithm in (SAC, TD3) or (algorithm is not DQN and rng.random() < 0.5))
    normalizer, on_policy = vec_env.unwrap_vec_normalize(env), algorithm in (PPO, A2C)
    if not on_policy and normalizer is not None and normalizer.observation_space != env.observation_space:
        # SB3's replay buffers cannot take a frame stack outside VecNormalize.
        algorithm, on_policy = PPO, True
    options = {"n_steps": 64, "learning_rate": 0} if on_policy else {"learning_starts": 999, "buffer_size": 999}
    model = algorithm("MlpPolicy", env, seed=seed, policy_kwargs={"net_arch": [8]}, **options).learn(100)
    for parameter in model.policy.parameters():
        parameter.data = torch.tensor(rng.normal(0, 0.7, parameter.shape), dtype=torch.float32)
    (folder / str(seed)).mkdir()
    model.save(folder / f"{seed}/model")
    if normalizer is not None:
        normalizer.save(folder / f"{seed}/vecnormalize.pkl")
        normalizer.training = False
    env.env_method("set_wrapper_attr", "update_running_mean", False)
    truth = evaluate_policy(model, env, env.num_envs)[0]
    given = [model, folder / f"{seed}/model.zip", algorithm.load(folder / f"{seed}/model")][rng.integers(3)]
    try:
        with ThreadPoolExecutor(1) if rng.random() < 0.5 else nullcontext() as executor:
            estimate = evaluate(given, env, n_steps=360, gamma=1, executor=executor)
    except ValueError as error:
        assert "Halving" in str(error)  # noqa: PT017
        return None
    finally:
        env.close()
    return bool(estimate.value == pytest.approx(truth, rel=1e-3, abs=1e-3))


@pytest.mark.slow
def test_random_stacks_of_wrappers(tmp_path):
    results = {seed: agrees(seed, tmp_path) for seed in range(N_STACKS)}
    assert [seed for seed, result in results.items() if result is False] == []
    assert list(results.values()).count(None) < N_STACKS / 4
