"""The checkpoint that our EvalCallback keeps, and its time, beside SB3's.

Regret is the best checkpoint's true return less that of the one kept, over the range of the run's true returns. It is
measured on episodes drawn from the tables of real checkpoints, with SB3's rule given as many steps as ours took.
"""

import argparse
import tempfile
import time
from collections import defaultdict

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from benchmarks.runs.few_episodes import by_env
from benchmarks.tasks.checkpoints import DESIGN_RUNS, RUNS, TASKS, checkpoints, contestants, table
from sb3_obi import EvalCallback
from sb3_obi.runs.contest import is_better

N_TRIALS = 50


def ours(returns, lengths, rng, n_episodes, most_episodes):
    field, best = contestants(returns, lengths, rng, most_episodes), 0
    for k, challenger in enumerate(field):
        challenger.play_up_to(n_episodes)
        best = k if k and is_better(challenger, field[best], most_episodes) else best
    return best, sum(each.lengths.sum() for each in field)


def sb3s(returns, rng, n_episodes):
    """Fresh episodes at each evaluation. A fraction of one is a chance of one more."""
    n = int(n_episodes) + (rng.random() < n_episodes % 1)
    return np.argmax([rng.choice(row, max(n, 1)).mean() for row in returns])


def regret(runs):
    print("| Episodes | Envs | SB3's episodes | Our regret | SB3's | Ratio |\n" + "|---" * 6 + "|")
    rng = np.random.default_rng(0)
    for sizes in ((5, 5), (3, 48), (5, 80)):
        rows = defaultdict(list)
        for env_id, seed in runs:
            returns, lengths = table(env_id, seed)
            truths = returns.mean(axis=1)
            regrets = (truths.max() - truths) / np.ptp(truths)
            kept, n_steps = np.array([ours(returns, lengths, rng, *sizes) for _ in range(N_TRIALS)]).T
            n_episodes = n_steps.mean() / lengths.mean(axis=1).sum()
            theirs = [sb3s(returns, rng, n_episodes) for _ in range(4 * N_TRIALS)]
            rows[env_id].append((n_episodes, regrets[kept].mean(), regrets[theirs].mean()))
        for name, found in by_env(rows).items():
            n, own, other = found.mean(axis=0)
            print(f"| {sizes[0]} to {sizes[1]} | {name} | {n:.1f} | {own:.2%} | {other:.2%} | {own / other:.2f} |")


def speed(runs):
    print("| Env | Envs in `eval_env` | Our time for a step, over SB3's |\n|---|---|---|")
    for env_id, n_envs in ((env_id, n_envs) for env_id in TASKS for n_envs in (1, 5)):
        model = PPO.load(checkpoints(env_id, runs[0][1])[-1], make_vec_env(env_id))
        model.set_logger(Logger(None, []))
        seconds = []
        for kind in (EvalCallback, callbacks.EvalCallback):
            env = make_vec_env(env_id, n_envs, seed=0)
            callback = kind(env, n_eval_episodes=10, eval_freq=1, verbose=0)
            callback.init_callback(model)
            callback.on_step()
            callback.evaluations_length, began = [], time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                callback.log_path = f"{folder}/evaluations"
                for _ in range(3):
                    callback.on_step()
            seconds.append((time.perf_counter() - began) / np.sum(callback.evaluations_length))
        print(f"| {env_id} | {n_envs} | {seconds[0] / seconds[1]:.2f} |", flush=True)


def main():
    parts = {"regret": regret, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--design", action="store_true", help="Use the runs that are kept for design.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.parts:
        parts[part](DESIGN_RUNS if arguments.design else RUNS)


if __name__ == "__main__":
    main()
