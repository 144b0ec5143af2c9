"""Beside SB3's EvalCallback, in the same PPO runs: both judge the greedy policy's plain return every 2,048 steps."""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor

from sb3_obi import PolicyEvaluationCallback, exact_value


def timed(callback):
    """Make ``callback.seconds`` add up the time spent in its hooks."""

    def clocked(hook):
        def run(*arguments):
            began = time.perf_counter()
            result = hook(*arguments)
            callback.seconds += time.perf_counter() - began
            return result

        return run

    callback.seconds = 0
    for name in (
        "init_callback",
        "on_training_start",
        "on_rollout_start",
        "on_step",
        "on_rollout_end",
        "on_training_end",
    ):
        setattr(callback, name, clocked(getattr(callback, name)))
    return callback


class Judge(BaseCallback):
    def __init__(self, env_id, theirs, ours):
        super().__init__()
        self.env_id, self.theirs, self.ours, self.errors = env_id, theirs, ours, []

    def _on_step(self):
        if self.n_calls % 2048 == 0:
            truth = exact_value(self.env_id, self.model, gamma=1)
            self.errors.append((self.theirs.last_mean_reward - truth, self.ours.history[-1].value - truth))
        return True


def run(env_id, seed, n_steps, folder):
    eval_env = Monitor(gym.make(env_id))
    eval_env.reset(seed=seed + 1000)
    theirs = timed(EvalCallback(eval_env, eval_freq=2048, best_model_save_path=folder / "theirs", verbose=0))
    ours = timed(
        PolicyEvaluationCallback("greedy", gamma=1, best_model_save_path=folder / "ours", seed=seed, eval_env=False)
    )
    judge = Judge(env_id, theirs, ours)
    PPO("MlpPolicy", env_id, seed=seed).learn(n_steps, callback=[theirs, ours, judge])
    kept = [exact_value(env_id, folder / name / "best_model.zip", gamma=1) for name in ("theirs", "ours")]
    return (
        [eval_env.get_total_steps(), 0],
        [theirs.seconds, ours.seconds],
        np.mean(np.square(judge.errors), axis=0),
        kept,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=40_960)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Env | Callback | Extra steps | Seconds | RMS error | True return of the checkpoint kept |")
    print("|---|---|---|---|---|---|")
    for env_id in ("obi/FrozenLake4x4-v0", "obi/Sepsis-v0"):
        with tempfile.TemporaryDirectory() as folder:
            runs = [run(env_id, seed, arguments.steps, Path(folder, str(seed))) for seed in range(arguments.seeds)]
        for name, (steps, seconds, square, kept) in zip(("EvalCallback", "Ours"), np.mean(runs, axis=0).T, strict=True):
            print(f"| {env_id} | {name} | {steps:,.0f} | {seconds:.2f} | {square**0.5:.3f} | {kept:.3f} |", flush=True)


if __name__ == "__main__":
    main()
