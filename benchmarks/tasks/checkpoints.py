"""Real checkpoints, each with the returns and lengths of many seeded episodes. They are cached under ``.cache``.

Drawing episodes from such a table makes its mean the exact truth. Runs with seeds from 100 are for design, and those
from 0 for reports. Two of the envs need ``pip install "gymnasium[mujoco,box2d]"``.
"""

from pathlib import Path

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_obi import ModelPolicy
from sb3_obi.core.settings import Settings
from sb3_obi.runs.contest import Contestant
from sb3_obi.runs.env_runner import returns_and_lengths
from sb3_obi.sources.live.environments import time_limit, vectorized

N_CHECKPOINTS, N_EPISODES, N_ENVS = 12, 400, 8
CACHE = Path(__file__).parents[1] / ".cache" / "checkpoints"
# The steps between checkpoints, and settings that reach a plateau within the run.
TASKS = {
    "CartPole-v1": (4096, {}),
    "Pendulum-v1": (16_384, {"gamma": 0.9}),
    "LunarLander-v3": (32_768, {"gamma": 0.995, "gae_lambda": 0.98, "n_epochs": 6, "ent_coef": 0.01}),
    "Hopper-v5": (10_240, {}),
}
# The lander is by far the slowest to train and to play.
RUNS = [(env_id, seed) for env_id in TASKS for seed in range(2 if "Lander" in env_id else 6)]
DESIGN_RUNS = [(env_id, 100) for env_id in TASKS]


def checkpoints(env_id, seed):
    """The paths of one PPO run's checkpoints, in order."""
    (gap, options), folder = TASKS[env_id], CACHE / f"{env_id}-{seed}"
    paths = [folder / f"rl_model_{gap * k}_steps.zip" for k in range(1, N_CHECKPOINTS + 1)]
    if not paths[-1].exists():
        env = make_vec_env(env_id, N_ENVS, seed=seed)
        model = PPO("MlpPolicy", env, 1e-3, 256, 256, seed=seed, **options)
        model.learn(gap * N_CHECKPOINTS, CheckpointCallback(gap // N_ENVS, str(folder)))
    return paths


def table(env_id, seed):
    """The returns and the lengths of that run's checkpoints, acting deterministically: each (checkpoints, episodes)."""
    path = CACHE / f"{env_id}-{seed}.npy"
    if not path.exists():
        env = vectorized("env", env_id, 50)
        settings, seeds = Settings(1, time_limit=time_limit(env)), range(10**6, 10**6 + N_EPISODES)
        policies = (ModelPolicy(model, True) for model in checkpoints(env_id, seed))
        played = [np.hstack(list(returns_and_lengths(policy, settings, env, seeds))) for policy in policies]
        np.save(path, np.swapaxes(played, 0, 1))
    return np.load(path)


def contestants(returns, lengths, rng, n_episodes):
    """One for each row of a table. They meet the same episodes, drawn from it afresh."""
    drawn = rng.integers(N_EPISODES, size=n_episodes)

    def player(k):
        return lambda episodes: (returns[k, drawn[episodes]], lengths[k, drawn[episodes]])

    return [Contestant(player(k), 0) for k in range(len(returns))]
