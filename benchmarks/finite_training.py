"""The callback's intervals during training on finite spaces, against the exact value at each report."""

import argparse

import torch
from stable_baselines3 import DQN, PPO

from benchmarks.watch import Watcher
from sb3_obi import exact_value

TARGETS = {"current": "current", "greedy": "greedy"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=40_960)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Run | Target | Bounded | Coverage | Mean error | Median width | Against the last 2,048 steps |")
    print("|---|---|---|---|---|---|---|")
    for env_id in ("obi/FrozenLake4x4-v0", "obi/Sepsis-v0"):
        for algorithm in (PPO, DQN):
            reports = []
            for seed in range(arguments.seeds):
                watcher = Watcher(lambda policy, env_id=env_id: exact_value(env_id, policy), TARGETS, seed=seed)
                algorithm("MlpPolicy", env_id, seed=seed).learn(arguments.steps, callback=watcher)
                reports += watcher.reports
            for name in TARGETS:
                summary = Watcher.summary([report for report in reports if report.estimate.target == name])
                print(f"| {algorithm.__name__}, {env_id} | {name} | {summary} |", flush=True)


if __name__ == "__main__":
    main()
