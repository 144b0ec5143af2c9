"""What the one line draws on default runs, and what it costs.

It needs ``pip install "gymnasium[mujoco,box2d,atari]" opencv-python``. Seeds from 100 were used for design.
"""

import argparse
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.speed.training import Clock, warm_up
from benchmarks.tasks.monte_carlo import monte_carlo_values, parallel_envs
from sb3_obi import PolicyEvaluationCallback
from sb3_obi.common import sb3_internals
from sb3_obi.common.frozen import Frozen
from sb3_obi.core.estimate import PLAYED

ATARI = "ale_py:SpaceInvadersNoFrameskip-v4"
# The algorithm, env, steps, and episodes for each true value.
RUNS = {
    "dqn": (DQN, "LunarLander-v3", 61_440, 300),
    "sac": (SAC, "Hopper-v5", 6144, 400),
    "td3": (TD3, "Hopper-v5", 6144, 400),
    "cheetah": (PPO, "HalfCheetah-v5", 102_400, 150),
    "a2c": (A2C, "CartPole-v1", 40_960, 2000),
    "atari": (PPO, ATARI, 16_384, 96),
    "ppo-lander": (PPO, "LunarLander-v3", 61_440, 300),
    "ppo-cartpole": (PPO, "CartPole-v1", 40_960, 2000),
}


class Remembering(PolicyEvaluationCallback):
    """Keeps the acting policy of each report. ``seconds`` is the time that this takes."""

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.policies, self.seconds = {}, 0.0

    def _write_report(self):
        goes_on, began = super()._write_report(), time.process_time()
        if len(self.history) > len(self.policies):
            policy = self.evaluator.targets["current"].policy
            self.policies[self.num_timesteps] = Frozen(policy, sb3_internals.reduced_model)
        self.seconds += time.process_time() - began
        return goes_on


def make_model(algorithm, env_id, seed, logdir=None):
    env = VecFrameStack(make_atari_env(env_id, seed=seed), 4) if env_id == ATARI else env_id
    return algorithm("CnnPolicy" if env_id == ATARI else "MlpPolicy", env, seed=seed, tensorboard_log=logdir)


def atari_values(n_games, act, gamma, n_envs=8):
    """The mean discounted and clipped reward of a life, and the mean score of a game."""
    env = VecFrameStack(make_atari_env(ATARI, n_envs, seed=10**6), 4)
    seen, lives, games = env.reset(), [], [[] for _ in range(n_envs)]
    sums, discounts = np.zeros(n_envs), np.ones(n_envs)
    while min(map(len, games)) < n_games / n_envs:
        seen, rewards, dones, infos = env.step(act(seen))
        sums, discounts = sums + discounts * rewards, discounts * gamma
        for index in np.flatnonzero(dones):
            if len(games[index]) < n_games / n_envs:
                lives.append(sums[index])
                games[index] += [infos[index]["episode"]["r"]] if "episode" in infos[index] else []
            sums[index], discounts[index] = 0, 1
    return np.mean(lives), np.mean(games)


def true_values(policy, env_id, n_episodes):
    act, gamma = partial(policy.sample, rng=np.random.default_rng(8)), policy.model.gamma
    if env_id == ATARI:
        return atari_values(n_episodes, act, gamma)
    return monte_carlo_values(parallel_envs(env_id, n_episodes), act, gamma, gym.spec(env_id).max_episode_steps)


def measure(name, seeds, logdir, with_truth):
    algorithm, env_id, n_steps, n_episodes = RUNS[name]
    reports, shares = [], []
    for seed in seeds:
        model, callback = make_model(algorithm, env_id, seed, logdir), Remembering(seed=seed)
        clock, began = Clock(callback), time.process_time()
        model.learn(n_steps, callback=callback, tb_log_name=name)
        shares.append((clock.seconds - callback.seconds) / (time.process_time() - began - callback.seconds))
        if seed == seeds[0] and with_truth:
            alone = make_model(algorithm, env_id, seed).learn(n_steps)
            assert np.array_equal(alone.policy.parameters_to_vector(), model.policy.parameters_to_vector())
        for value, of_return in zip(callback.history, callback.return_history[::2], strict=True):
            has_band = value.bounded and of_return.bounded
            policy = callback.policies[value.timestep].thawed()
            truths = true_values(policy, env_id, n_episodes) if has_band and with_truth else (np.nan, np.nan)
            covers = truths[0] in value, truths[1] in of_return
            reports.append((has_band, *covers, of_return.diagnostics.get(PLAYED, 0), of_return.width / 2))
    has_band, of_value, of_return, n_played, half_width = np.array(reports).T
    cells = [f"{algorithm.__name__}, {env_id.split(':')[-1]}", f"{n_steps:,}", len(reports), f"{has_band.mean():.0%}"]
    cells += [f"{covers[has_band > 0].mean():.0%}" for covers in (of_value, of_return)]
    cells += [f"{np.median(n_played):.0f}", f"{np.median(half_width):.3g}", f"{np.mean(shares):.1%}, {max(shares):.1%}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--time-only", action="store_true", help="Work out no true values, and train no twin.")
    parser.add_argument("--logdir", help="For TensorBoard's files.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warm_up()
    print(
        "| Run | Steps | Reports | With both bands | Coverage of the value | Of the return | Median episodes "
        "| Median half-width of the return | Time in the callback: mean, most |\n" + "|---" * 9 + "|"
    )
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.runs:
        measure(name, seeds, arguments.logdir, not arguments.time_only)


if __name__ == "__main__":
    main()
