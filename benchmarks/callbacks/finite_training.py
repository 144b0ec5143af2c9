"""The callback's intervals during training on finite spaces, against the exact value at each report."""

import argparse
from functools import partial

import torch
from stable_baselines3 import DQN, PPO

from benchmarks.callbacks.watch import COLUMNS, Watcher, summary
from sb3_obi import exact_value

TARGETS = {"current": "current", "greedy": "greedy"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=40_960)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| Run | Target | {COLUMNS} |\n" + "|---" * 9 + "|")
    for env_id in ("obi/FrozenLake4x4-v0", "obi/Sepsis-v0"):
        for algorithm in (PPO, DQN):
            reports = []
            for seed in range(arguments.seeds):
                watcher = Watcher(partial(exact_value, env_id), TARGETS, seed=seed)
                algorithm("MlpPolicy", env_id, seed=seed).learn(arguments.steps, callback=watcher)
                reports += watcher.reports
            for name in TARGETS:
                cells = summary([r for r in reports if r.estimate.target == name], with_plain=name == "current")
                print(f"| {algorithm.__name__}, {env_id} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
