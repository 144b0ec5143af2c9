"""The default callback in real training, in envs of a user's own that stay the same, step or drift."""

import argparse
import warnings

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.estimators.random_coverage import plain_interval
from sb3_obi import PolicyEvaluationCallback

N_ENVS, N_REPORTS, GAP = 16, 16, 2048
SCHEDULES = {
    "steps": lambda timestep: float(timestep > 8.5 * GAP),
    "drifts": lambda timestep: max(timestep / GAP - 8, 0) / 8,
}


class Duel(gym.Env):
    """Five rounds, each won with a chance of ``0.45 + 0.2 a − change``. The round is all that is shown."""

    observation_space, action_space = gym.spaces.Discrete(6), gym.spaces.Discrete(2)

    def __init__(self, change):
        self.change, self.timestep = change, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return 0, {}

    def step(self, action):
        self.round, self.timestep = self.round + 1, self.timestep + N_ENVS
        won = self.np_random.random() < 0.45 + 0.2 * action - self.change(self.timestep)
        return self.round, float(won), self.round == 5, False, {}

    @staticmethod
    def value(policy, change):
        return (0.45 + 0.2 * np.exp(policy.log_prob(np.arange(5), np.ones(5, int))) - change).sum()


class NarrowingPole(CartPoleEnv):
    """A curriculum: the pole may lean by ``change`` less, as a share of the usual limit."""

    def __init__(self, change):
        super().__init__()
        self.change, self.timestep, self.usual = change, 0, self.theta_threshold_radians

    def step(self, action):
        self.timestep += N_ENVS
        self.theta_threshold_radians = self.usual * (1 - self.change(self.timestep))
        return super().step(action)

    @staticmethod
    def value(policy, change):
        envs, rng = gym.make_vec("CartPole-v1", 8000), np.random.default_rng(1)
        envs.unwrapped.theta_threshold_radians *= 1 - change
        observations, running, total = envs.reset(seed=0)[0], np.ones(envs.num_envs, bool), 0.0
        while running.any():
            total += running.mean()
            actions = np.zeros(envs.num_envs, int)
            actions[running] = policy.sample(observations[running], rng)
            observations, _, terminated, truncated, _ = envs.step(actions)
            running &= ~(terminated | truncated)
        return total


def ppo(env, seed, **options):
    return PPO("MlpPolicy", env, n_steps=GAP // N_ENVS, batch_size=512, n_epochs=4, seed=seed, **options)


def dqn(env, seed):
    return DQN("MlpPolicy", env, seed=seed, learning_rate=2e-3, train_freq=8, policy_kwargs={"net_arch": [16]})


RUNS = {
    "PPO, finite": (ppo, Duel, (0.01, 0.03, 0.1, 0.3)),
    "DQN, finite": (dqn, Duel, (0.01, 0.03, 0.1, 0.3)),
    "A frozen policy, Box": (lambda *given: ppo(*given, learning_rate=0), NarrowingPole, (0.05, 0.15, 0.3, 0.6)),
    "PPO, Box": (ppo, NarrowingPole, ()),
}


def run(make_model, kind, schedule, size, seed, **settings):
    """For each report after the eighth: whether the return's band covers, and its width over the plain interval's."""
    rows, returns = [], []

    def change(timestep):
        return size * SCHEDULES[schedule](timestep)

    class Judged(PolicyEvaluationCallback):
        def _on_step(self):
            returns.extend(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
            return super()._on_step()

        def _write_report(self):
            goes_on = super()._write_report()
            if len(self.history) > N_REPORTS // 2:
                estimate = self.return_history[-2]
                truth = kind.value(self.evaluator.targets["current"].policy, change(self.num_timesteps))
                plain = np.ptp(plain_interval(np.array(returns)))
                rows.append((estimate.bounded and truth in estimate, estimate.width / plain))
            returns.clear()
            return goes_on

    env = make_vec_env(lambda: gym.wrappers.TimeLimit(kind(change), 500), N_ENVS, seed=seed)
    make_model(env, seed).learn(N_REPORTS * GAP, callback=Judged(seed=seed, **settings))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=int, default=range(len(RUNS)), help=f"Places in {list(RUNS)}")
    parser.add_argument("--seeds", type=int, default=15)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steady", action="store_true", help="Only the env that stays the same.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Run | The env | By | Coverage | Last band over the plain interval |\n" + "|---" * 5 + "|")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in (list(RUNS)[place] for place in arguments.runs):
        make_model, kind, sizes = RUNS[name]
        cases = [(schedule, size) for schedule in SCHEDULES for size in sizes if not arguments.steady]
        for schedule, size in [("steps", 0), *cases]:
            found = np.array([run(make_model, kind, schedule, size, seed) for seed in seeds])
            cells = f"{size} | {found[..., 0].mean():.1%} | {np.median(found[:, -1, 1]):.2f}"
            print(f"| {name} | {schedule if size else 'stays'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
