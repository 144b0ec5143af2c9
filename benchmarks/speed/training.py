"""What the callback costs in training: its share of the time, and the memory for images.

Times are those of the processor, on one thread. The callback has ``eval_env=False``, so it plays no episodes.
"""

import argparse
import gc
import multiprocessing
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

import sb3_obi

LAKE, SEPSIS, CARTPOLE, PENDULUM = "obi/FrozenLake4x4-v0", "obi/Sepsis-v0", "CartPole-v1", "Pendulum-v1"
HOOKS = ("init_callback", "on_training_start", "on_rollout_start", "on_step", "on_rollout_end", "on_training_end")


class Ring(gym.Env):
    """A noisy walk round a ring, which starts anywhere and ends one step in fifty."""

    action_space = Discrete(2)

    def __init__(self, n_states=100_000):
        self.n_states, self.observation_space = n_states, Discrete(n_states)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(self.n_states))
        return self.state, {}

    def step(self, action):
        self.state = int(self.state + 2 * action + self.np_random.integers(-2, 1)) % self.n_states
        return self.state, float(self.state % 3 == 0), self.np_random.random() < 0.02, False, {}


def ring():
    return gym.wrappers.TimeLimit(Ring(), 200)


def images():
    """Stacks of four Atari frames, from an env that takes far less time than an emulator."""
    space = Box(0, 255, (4, 84, 84), np.uint8)
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(30, *space.shape), dtype=np.uint8)

    def seen(state):
        # No image comes twice, as the callback would gain from that.
        return frames[state] + rng.integers(2, size=84, dtype=np.uint8)

    return gym.wrappers.TransformObservation(gym.wrappers.TimeLimit(Ring(30), 200), seen, space)


def in_parts():
    space = Dict({name: Box(-np.inf, np.inf, (2,)) for name in ("cart", "pole")})
    return gym.wrappers.TransformObservation(gym.make(CARTPOLE), lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def ten_targets(env_id):
    others = {str(seed): sb3_obi.EpsilonGreedy(PPO("MlpPolicy", env_id, seed=seed), 0.9) for seed in range(9)}
    return {"current": "current"} | others


@dataclass
class Workload:
    """:param keywords: Where the algorithm's differ from its defaults"""

    algorithm: type
    env: str | Callable[[], gym.Env]
    n_steps: int
    n_envs: int = 1
    keywords: dict = field(default_factory=dict)
    policy: str = "MlpPolicy"
    targets: Callable = lambda env: "current"
    estimator: str = "auto"

    def model(self):
        return self.algorithm(self.policy, make_vec_env(self.env, self.n_envs, seed=0), seed=0, **self.keywords)

    def callback(self):
        return sb3_obi.PolicyEvaluationCallback(
            self.targets(self.env), seed=0, estimator=self.estimator, eval_env=False
        )


# Runs on images last as long as the gap between their reports.
ATARI = {"n_steps": 128, "n_epochs": 4, "batch_size": 256}
WORKLOADS = {
    **{f"PPO, {env}": Workload(PPO, env, 16_384) for env in (LAKE, SEPSIS, CARTPOLE, PENDULUM)},
    **{f"{a.__name__}, {env}": Workload(a, env, 12_288) for a in (A2C, DQN) for env in (LAKE, SEPSIS, CARTPOLE)},
    f"SAC, {PENDULUM}": Workload(SAC, PENDULUM, 2048),
    **{
        f"PPO, {env}, {n:,} envs": Workload(PPO, env, n_steps, n, {"n_steps": length})
        for env in (SEPSIS, CARTPOLE)
        for n, length, n_steps in ((16, 128, 16_384), (1024, 16, 32_768))
    },
    "PPO, Dict observations": Workload(PPO, in_parts, 8192, policy="MultiInputPolicy"),
    f"RecurrentPPO, {CARTPOLE}": Workload(RecurrentPPO, CARTPOLE, 8192, 8, {"n_epochs": 4}, "MlpLstmPolicy"),
    "PPO, images, 8 envs": Workload(PPO, images, 16_384, 8, ATARI, "CnnPolicy"),
    "DQN, images": Workload(DQN, images, 16_384, 1, {"buffer_size": 4096}, "CnnPolicy"),
    "PPO, 100,000 states, 16 envs": Workload(PPO, ring, 6144, 16, {"n_steps": 128, "n_epochs": 1, "batch_size": 256}),
    **{f"PPO, {env}, ten targets": Workload(PPO, env, 16_384, targets=ten_targets) for env in (SEPSIS, CARTPOLE)},
    f"PPO, {CARTPOLE}, 256 envs, long": Workload(PPO, CARTPOLE, 2**21, 256, {"n_epochs": 1, "n_steps": 128}),
    **{
        f"{a.__name__}, {CARTPOLE}, learned model": Workload(a, CARTPOLE, 20_480, estimator="model") for a in (A2C, DQN)
    },
}


class Clock:
    """``seconds`` adds up the time in a callback's hooks, and ``reports`` lists that of each of its reports."""

    def __init__(self, callback, now=time.process_time):
        self.callback, self.now, self.seconds, self.reports = callback, now, 0.0, []
        for name in HOOKS:
            setattr(callback, name, partial(self._run, getattr(callback, name)))

    def _run(self, hook, *arguments):
        n_reports = len(getattr(self.callback, "history", ()))
        began = self.now()
        result = hook(*arguments)
        seconds = self.now() - began
        self.seconds += seconds
        if len(getattr(self.callback, "history", ())) > n_reports:
            self.reports.append(seconds)
        return result


def warm_up():
    """Load the compiled loops, which happens once in a process."""
    for env in (LAKE, CARTPOLE):
        callback = sb3_obi.PolicyEvaluationCallback(ten_targets(env) | {"greedy": "greedy"})
        PPO("MlpPolicy", env, n_epochs=1).learn(4096, callback=callback)


def time_row(name, workload):
    model, clock = workload.model(), Clock(workload.callback())
    # A full collection takes longer than many reports, and falls to whoever happens to set it off.
    gc.collect()
    began = time.process_time()
    model.learn(workload.n_steps, callback=clock.callback)
    share = clock.seconds / (time.process_time() - began)
    n = len(clock.reports)
    halves = " | ".join(f"{1000 * np.median(x):.1f}" for x in (clock.reports[: -(-n // 2)], clock.reports[n // 2 :]))
    changed = ", ".join(f"{key}={value}" for key, value in workload.keywords.items())
    return f"| {name} | {changed} | {workload.n_steps:,} | {share:.1%} | {halves} |"


def peak_megabytes(with_callback):
    """Of this process, on Linux, over a run that is long enough to fill the window."""
    torch.set_num_threads(1)
    workload = Workload(PPO, images, 8192, 8, ATARI | {"n_epochs": 1}, "CnnPolicy")
    workload.model().learn(workload.n_steps, callback=workload.callback() if with_callback else None)
    # The peak that ``resource`` gives starts from the parent's.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def memory_row():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        without, with_ours = pool.map(peak_megabytes, (False, True), chunksize=1)
    return f"| PPO, images, 8 envs | {without:,.0f} | {with_ours:,.0f} | {with_ours - without:,.0f} |"


TABLES = {
    "| Training | Settings | Steps | Time in the callback | ms a report, first half | second half |": {
        name: partial(time_row, name, workload) for name, workload in WORKLOADS.items()
    },
    "| Peak memory, MB | Without the callback | With it | Added |": {"memory": memory_row},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[""], help="parts of names, such as DQN or memory")
    wanted = parser.parse_args().rows
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warm_up()
    for header, rows in TABLES.items():
        if chosen := [row for name, row in rows.items() if any(part in name for part in wanted)]:
            print(f"\n{header}\n{'|---' * (header.count('|') - 1)}|")
        for row in chosen:
            print(row(), flush=True)


if __name__ == "__main__":
    main()
