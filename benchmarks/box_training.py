"""The callback's intervals during training on Box observations, against Monte Carlo runs of the frozen policy.

The MuJoCo task needs ``pip install "gymnasium[mujoco]"``. True values are cached under ``benchmarks/.cache``.
"""

import argparse
import shelve
import warnings
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.monte_carlo import monte_carlo_value, parallel_envs
from benchmarks.watch import Watcher

# From the RL Zoo's hyperparams/ppo.yml. A rollout is half an episode.
CHEETAH = {
    "batch_size": 64,
    "n_steps": 512,
    "gamma": 0.98,
    "learning_rate": 2.0633e-05,
    "ent_coef": 0.000401762,
    "clip_range": 0.1,
    "n_epochs": 20,
    "gae_lambda": 0.92,
    "max_grad_norm": 0.8,
    "vf_coef": 0.58096,
    "policy_kwargs": {
        "log_std_init": -2,
        "ortho_init": False,
        "activation_fn": torch.nn.ReLU,
        "net_arch": {"pi": [256, 256], "vf": [256, 256]},
    },
}
RUNS = {
    "ppo-cartpole": (PPO, "CartPole-v1", 40_960),
    "ppo-pendulum": (PPO, "Pendulum-v1", 40_960),
    "ppo-acrobot": (PPO, "Acrobot-v1", 40_960),
    "ppo-cheetah": (PPO, "HalfCheetah-v5", 30_720),
    "a2c-cartpole": (A2C, "CartPole-v1", 40_960),
    "dqn-cartpole": (DQN, "CartPole-v1", 40_960),
    "sac-pendulum": (SAC, "Pendulum-v1", 10_240),
}


def make_model(algorithm, env_id, seed):
    if "Cheetah" not in env_id:
        return algorithm("MlpPolicy", env_id, seed=seed)
    return algorithm("MlpPolicy", VecNormalize(make_vec_env(env_id, seed=seed), gamma=0.98), seed=seed, **CHEETAH)


def run(name, n_seeds, cache):
    algorithm, env_id, n_steps = RUNS[name]
    envs = parallel_envs(env_id)

    def truth(policy):
        key, rng = str(policy.fingerprint()), np.random.default_rng([0, 8])
        if key not in cache:
            cache[key] = monte_carlo_value(envs, lambda states: policy.sample(states, rng), policy.model.gamma)[0]
        return cache[key]

    reports = {"training steps": []} | ({} if algorithm is PPO else {'eval_env="auto"': []})
    for seed in range(n_seeds):
        watchers = {data: Watcher(truth, seed=seed, eval_env="auto" if "auto" in data else None) for data in reports}
        make_model(algorithm, env_id, seed).learn(n_steps, callback=list(watchers.values()))
        for data, watcher in watchers.items():
            reports[data] += watcher.reports
    for data, found in reports.items():
        print(f"| {algorithm.__name__}, {env_id} | {data} | {Watcher.summary(found)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments, folder = parser.parse_args(), Path(__file__).parent / ".cache"
    folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="gymnasium")
    print("| Run | Data | Bounded | Coverage | Mean error | Median width | Against the last 2,048 steps |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.runs:
        with shelve.open(str(folder / name)) as cache:
            run(name, arguments.seeds, cache)


if __name__ == "__main__":
    main()
