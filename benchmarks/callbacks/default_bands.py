"""What the one line draws on default runs. It needs ``pip install "gymnasium[mujoco,box2d,atari]" opencv-python``."""

import argparse
import warnings

import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_obi import PolicyEvaluationCallback

RUNS = {
    "PPO, LunarLander": (PPO, "LunarLander-v3", 100_000),
    "DQN, LunarLander": (DQN, "LunarLander-v3", 20_480),
    "SAC, Hopper": (SAC, "Hopper-v5", 6144),
    "TD3, Hopper": (TD3, "Hopper-v5", 6144),
    "PPO, SpaceInvaders": (PPO, "ale_py:SpaceInvadersNoFrameskip-v4", 32_768),
}


class Beside(PolicyEvaluationCallback):
    """At each report: the episodes that have ended, whether the recent ones have a band, and its gap to SB3's mean."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def _write_report(self):
        goes_on = super()._write_report()
        # SB3 notes this step's episodes only after its callbacks.
        latest = [info["episode"] for info in self.locals["infos"] if "episode" in info]
        returns = [episode["r"] for episode in [*self.model.ep_info_buffer, *latest]][-100:]
        if len(returns) >= 5:
            self.rows.append((self.return_history[-1].bounded, abs(self.return_history[-1].value - np.mean(returns))))
        return goes_on


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", help="For TensorBoard's files.")
    logdir = parser.parse_args().logdir
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Run | Reports | `return/recent` bounded | Largest gap to `ep_rew_mean` | `return/current` bounded |")
    print("|---" * 5 + "|")
    for name, (algorithm, env_id, n_steps) in RUNS.items():
        is_atari, callback = "ale_py" in env_id, Beside()
        env = VecFrameStack(make_atari_env(env_id, seed=0), 4) if is_atari else env_id
        model = algorithm("CnnPolicy" if is_atari else "MlpPolicy", env, seed=0, tensorboard_log=logdir)
        model.learn(n_steps, callback=callback, tb_log_name=name)
        bounded, gaps = np.array(callback.rows).T
        current = np.mean([estimate.bounded for estimate in callback.return_history if estimate.target == "current"])
        print(f"| {name} | {len(gaps)} | {bounded.mean():.0%} | {gaps.max():.1g} | {current:.0%} |", flush=True)


if __name__ == "__main__":
    main()
