"""What ``evaluate`` costs beside SB3's, and the import. ``speed.training`` measures the callback."""

import subprocess
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_obi import evaluate

LAKE, SEPSIS = "obi/FrozenLake4x4-v0", "obi/Sepsis-v0"


def against_evaluate_policy(env_id, n_steps=30_000):
    model, began = PPO("MlpPolicy", env_id, seed=0), time.perf_counter()
    lengths = evaluate_policy(model, make_vec_env(env_id, seed=0), 50, return_episode_rewards=True)[1]
    theirs, began = (time.perf_counter() - began) / sum(lengths), time.perf_counter()
    evaluate(model, env_id, n_steps=n_steps, progress_bar=False)
    return theirs / ((time.perf_counter() - began) / n_steps)


def main():
    torch.set_num_threads(1)
    for env_id in (LAKE, "CartPole-v1"):
        # Load the compiled loops, which happens once in a process.
        evaluate(PPO("MlpPolicy", env_id), env_id, n_steps=4096, progress_bar=False)
    print("| Env | Steps a second, `evaluate` over `evaluate_policy` |\n|---|---|")
    for env_id in (SEPSIS, "CartPole-v1", "Pendulum-v1"):
        print(f"| {env_id} | {against_evaluate_policy(env_id):.1f} |", flush=True)
    for statement in ("import sb3_obi", "from sb3_obi import PolicyEvaluationCallback"):
        script = f"import stable_baselines3, time; t = time.time(); {statement}; print(time.time() - t)"
        runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, check=True) for _ in range(3)]
        print(f"\n`{statement}` after SB3: {min(float(run.stdout) for run in runs):.2f} s")


if __name__ == "__main__":
    main()
