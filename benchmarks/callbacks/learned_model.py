"""The callback with ``estimator="model"``, on greedy and far targets, against Monte Carlo runs of each policy.

Some runs need ``pip install "gymnasium[mujoco,box2d]"``. Seeds from 100 were used for design.
"""

import argparse
import shelve
import time
import warnings
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3

from benchmarks.callbacks.eval_callback import timed
from benchmarks.tasks import misleading  # noqa: F401 (it registers its envs)
from benchmarks.tasks.monte_carlo import monte_carlo_returns, parallel_envs
from sb3_obi import PolicyEvaluationCallback

BOTH, GREEDY = ("greedy", "current"), ("greedy",)
# The algorithm, env, steps, targets, and episodes for each true value.
RUNS = {
    "dqn-cartpole": (DQN, "CartPole-v1", 20_480, BOTH, 1000),
    "ppo-cartpole": (PPO, "CartPole-v1", 20_480, GREEDY, 1000),
    "sac-pendulum": (SAC, "Pendulum-v1", 8192, BOTH, 500),
    "td3-pendulum": (TD3, "Pendulum-v1", 8192, BOTH, 500),
    "ppo-acrobot": (PPO, "Acrobot-v1", 40_960, GREEDY, 500),
    "cheetah": (PPO, "HalfCheetah-v5", 10_240, GREEDY, 20),
    "hopper": (PPO, "Hopper-v5", 10_240, GREEDY, 100),
    "lander": (PPO, "LunarLander-v3", 10_240, GREEDY, 100),
    "hidden-length": (PPO, "HiddenLength-v0", 10_240, GREEDY, 300),
    "noisy-sensors": (PPO, "NoisySensors-v0", 10_240, GREEDY, 300),
    "delayed": (PPO, "DelayedActions-v0", 10_240, GREEDY, 300),
    "mountain-car": (PPO, "MountainCar-v0", 10_240, GREEDY, 100),
    "mountain-car-continuous": (PPO, "MountainCarContinuous-v0", 10_240, GREEDY, 100),
}


def measure(name, seeds, cache, verbose):
    algorithm, env_id, n_steps, targets, n_episodes = RUNS[name]
    envs, limit = parallel_envs(env_id, n_episodes), gym.spec(env_id).max_episode_steps
    rows, seconds = defaultdict(list), np.zeros(2)

    class Judged(PolicyEvaluationCallback):
        def _write_report(self):
            goes_on, began = super()._write_report(), time.perf_counter()
            for estimate in self.history[-len(targets) :] + self.return_history[-len(targets) - 1 : -1]:
                covers = self.covers(estimate) if estimate.bounded else np.nan
                rows[estimate.target, estimate.gamma].append((covers, estimate.width, estimate.estimator == "model"))
            seconds[:] -= time.perf_counter() - began
            return goes_on

        def covers(self, estimate):
            """Two standard errors of the truth are allowed for."""
            policy, rng = self.evaluator.targets[estimate.target].policy, np.random.default_rng(8)
            if (key := str(policy.fingerprint())) not in cache:
                returns = monte_carlo_returns(envs, lambda states: policy.sample(states, rng), self.model.gamma, limit)
                cache[key] = [(each.mean(), each.std() / np.sqrt(len(each))) for each in returns]
            truth, error = cache[key][estimate.gamma == 1]
            covers = estimate.lower - 2 * error <= truth <= estimate.upper + 2 * error
            if verbose:
                errors = {k: round(v, 3) for k, v in estimate.diagnostics.items() if k.endswith(("error", "share"))}
                print(" " if covers else "!", repr(estimate), f"{truth:.1f}", errors)
            return covers

    for seed in seeds:
        callback = timed(Judged({target: target for target in targets}, seed=seed, estimator="model", eval_env=False))
        began = time.perf_counter()
        algorithm("MlpPolicy", env_id, seed=seed).learn(n_steps, callback=callback)
        seconds += callback.seconds, time.perf_counter() - began
        if verbose:
            print(
                *(f"{e.timestep} {e.note.split('A learned')[-1]}" for e in callback.history if not e.bounded), sep="\n"
            )
    for (target, gamma), found in rows.items():
        covers, widths, by_model = np.array(found).T
        bounded = np.isfinite(widths)
        quality = f"{covers[bounded].mean():.0%} | {np.median(widths[bounded]):.3g}" if bounded.any() else " | "
        shares = f"{bounded.mean():.0%} | {by_model.mean():.0%} | {quality} | {seconds[0] / seconds[1]:.0%}"
        print(f"| {algorithm.__name__}, {env_id} | {target} | {gamma:g} | {shares} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true")
    arguments, folder = parser.parse_args(), Path(__file__).parents[1] / ".cache"
    folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(
        "| Run | Target | γ | Bounded | By the model | Coverage | Median width | Time in the callback |\n"
        + "|---" * 8
        + "|"
    )
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.runs:
        with shelve.open(str(folder / f"model-{name}")) as cache:
            measure(name, seeds, cache, arguments.verbose)


if __name__ == "__main__":
    main()
