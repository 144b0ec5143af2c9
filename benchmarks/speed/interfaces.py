"""What each interface costs: the callback within training, ``evaluate`` beside SB3's, and the import."""

import subprocess
import sys
import time

import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.callbacks.eval_callback import timed
from sb3_obi import PolicyEvaluationCallback, evaluate

LAKE, SEPSIS = "obi/FrozenLake4x4-v0", "obi/Sepsis-v0"
TRAINING = [
    *[(algorithm, env_id, 20_480) for algorithm in (PPO, A2C, DQN) for env_id in (LAKE, SEPSIS, "CartPole-v1")],
    (PPO, "Pendulum-v1", 20_480),
    (SAC, "Pendulum-v1", 4096),
    (PPO, "CartPole-v1", 204_800),
]


def share_of_training(algorithm, env_id, n_steps):
    model, callback = algorithm("MlpPolicy", env_id, seed=0), timed(PolicyEvaluationCallback(seed=0))
    began = time.perf_counter()
    model.learn(n_steps, callback=callback)
    return callback.seconds / (time.perf_counter() - began)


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
        share_of_training(PPO, env_id, 4096)
    print("| Training | Steps | Time in the callback |\n|---|---|---|")
    for algorithm, env_id, n_steps in TRAINING:
        print(
            f"| {algorithm.__name__}, {env_id} | {n_steps:,} | {share_of_training(algorithm, env_id, n_steps):.1%} |",
            flush=True,
        )
    print("\n| Env | Steps a second, `evaluate` over `evaluate_policy` |\n|---|---|")
    for env_id in (SEPSIS, "CartPole-v1", "Pendulum-v1"):
        print(f"| {env_id} | {against_evaluate_policy(env_id):.1f} |", flush=True)
    for statement in ("import sb3_obi", "from sb3_obi import PolicyEvaluationCallback"):
        script = f"import stable_baselines3, time; t = time.time(); {statement}; print(time.time() - t)"
        runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, check=True) for _ in range(3)]
        print(f"\n`{statement}` after SB3: {min(float(run.stdout) for run in runs):.2f} s")


if __name__ == "__main__":
    main()
