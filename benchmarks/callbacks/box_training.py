"""The callback's intervals during training on Box observations, against Monte Carlo runs of the frozen policy.

Some tasks need ``pip install "gymnasium[mujoco,box2d]"``. True values are cached under ``benchmarks/.cache``.
"""

import argparse
import shelve
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.callbacks.watch import COLUMNS, Watcher, summary
from benchmarks.tasks.monte_carlo import monte_carlo_values, parallel_envs

# From the RL Zoo's hyperparams/ppo.yml. The cheetah's rollout is half an episode.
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
LANDER = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}


@dataclass(frozen=True)
class Run:
    """:param n_episodes: For each true value"""

    algorithm: type
    env_id: str
    n_steps: int
    n_episodes: int
    n_seeds: int = 5
    n_envs: int = 1
    options: dict = field(default_factory=dict)

    def model(self, seed):
        env = make_vec_env(self.env_id, self.n_envs, seed=seed)
        env = VecNormalize(env, gamma=0.98) if "Cheetah" in self.env_id else env
        return self.algorithm("MlpPolicy", env, seed=seed, **self.options)

    def __str__(self):
        many = f", {self.n_envs} envs × {self.options['n_steps']:,} steps" if self.n_envs > 1 else ""
        return f"{self.algorithm.__name__}, {self.env_id}{many}"


RUNS = {
    "ppo-lander": Run(PPO, "LunarLander-v3", 300_000, 400, 3, 16, LANDER),
    "ppo-lander-plain": Run(PPO, "LunarLander-v3", 100_000, 200, 3),
    "ppo-hopper": Run(PPO, "Hopper-v5", 81_920, 400, 3),
    "ppo-256": Run(PPO, "CartPole-v1", 8 * 256 * 512, 40_000, 3, 256, {"n_steps": 512, "batch_size": 1024}),
    "ppo-256-short": Run(PPO, "CartPole-v1", 16 * 256 * 128, 20_000, 3, 256, {"n_steps": 128, "batch_size": 1024}),
    "ppo-cartpole": Run(PPO, "CartPole-v1", 40_960, 2000),
    "ppo-pendulum": Run(PPO, "Pendulum-v1", 40_960, 1500),
    "ppo-acrobot": Run(PPO, "Acrobot-v1", 40_960, 1000),
    "ppo-cheetah": Run(PPO, "HalfCheetah-v5", 30_720, 50, 3, options=CHEETAH),
    "a2c-cartpole": Run(A2C, "CartPole-v1", 40_960, 2000),
    "dqn-cartpole": Run(DQN, "CartPole-v1", 40_960, 2000),
    "sac-pendulum": Run(SAC, "Pendulum-v1", 10_240, 1500),
}


def measure(run, cache):
    envs, limit = parallel_envs(run.env_id, run.n_episodes), gym.spec(run.env_id).max_episode_steps

    def truth(policy, gamma):
        key, rng = str(policy.fingerprint()), np.random.default_rng([0, 8])
        if key not in cache:
            cache[key] = monte_carlo_values(envs, lambda states: policy.sample(states, rng), policy.model.gamma, limit)
        return cache[key][gamma == 1]

    many_episodes = run.algorithm is PPO and "Cheetah" not in run.env_id
    settings = {"default": {}} | ({"γ = 1": {"gamma": 1}} if many_episodes else {"`eval_env`": {"eval_env": "auto"}})
    reports = {name: [] for name in settings}
    for seed in range(run.n_seeds):
        watchers = {name: Watcher(truth, seed=seed, **keywords) for name, keywords in settings.items()}
        run.model(seed).learn(run.n_steps, callback=list(watchers.values()))
        for name, watcher in watchers.items():
            reports[name] += watcher.reports
    for name, found in reports.items():
        print(f"| {run} | {name} | {summary(found)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    folder = Path(__file__).parents[1] / ".cache"
    folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="gymnasium")
    print(f"| Run | Settings | {COLUMNS} |\n" + "|---" * 9 + "|")
    for name in parser.parse_args().runs:
        with shelve.open(str(folder / name)) as cache:
            measure(RUNS[name], cache)


if __name__ == "__main__":
    main()
