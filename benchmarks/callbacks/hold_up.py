"""How long an evaluation of 20 episodes holds training up, beside SB3's EvalCallback. It needs two idle cores."""

import tempfile
import time
import warnings

import torch
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.speed.training import Clock
from sb3_obi import EvalCallback

N_STEPS, EVAL_FREQ = 40_960, 10_000


def seconds(env_id, kind, **keywords):
    """For each step that was played, since the callbacks meet different episodes. Training is the same in all."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {"log_path": folder, "best_model_save_path": folder}
        callback = kind(make_vec_env(env_id, seed=1), None, None, 20, EVAL_FREQ, verbose=0, **paths, **keywords)
        clock = Clock(callback, time.perf_counter)
        PPO("MlpPolicy", env_id, seed=0).learn(N_STEPS + EVAL_FREQ // 2, callback=callback)
    return clock.seconds / sum(map(sum, callback.evaluations_length))


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # Load the compiled loops, which happens once in a process.
    PPO("MlpPolicy", "Pendulum-v1").learn(
        1, callback=EvalCallback(make_vec_env("Pendulum-v1"), eval_freq=2048, verbose=0)
    )
    print("| Env | SB3's, µs for each step played | Ours, over that | In the background |\n" + "|---" * 4 + "|")
    for env_id in ("Pendulum-v1", "LunarLander-v3", "Hopper-v5"):
        theirs = seconds(env_id, callbacks.EvalCallback)
        ratios = (seconds(env_id, EvalCallback, background=flag) / theirs for flag in (False, True))
        print(f"| {env_id} | {theirs * 1e6:.0f} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
