"""How time grows with states, features, targets and the length of the input, through each interface."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from benchmarks.speed.evaluator import dense, sepsis
from benchmarks.tasks.simulate import as_frame
from sb3_obi import EpsilonGreedy, Evaluator, TabularPolicy, Transitions, evaluate


def ring(n_states, n_steps):
    """A random walk round a ring, which starts anywhere and ends one step in fifty."""
    rng = np.random.default_rng(0)
    ends, actions = rng.random(n_steps) < 0.02, rng.integers(2, size=n_steps)
    moves = 2 * actions - 1 + rng.integers(-1, 2, size=n_steps)
    jumps = np.where(ends, rng.integers(n_states, size=n_steps), moves)
    states = (np.cumsum(jumps) - jumps) % n_states
    columns = (states, actions, states % 3 == 0, (states + moves) % n_states, ends, np.zeros(n_steps, bool))
    problem = (gym.spaces.Discrete(n_states), gym.spaces.Discrete(2), TabularPolicy(np.tile([0.4, 0.6], (n_states, 1))))
    return problem, Transitions(*columns, np.full(n_steps, np.log(0.5)))


def seconds(work):
    """The best of two or three."""
    times = []
    while len(times) < 2 or (len(times) < 3 and sum(times) < 3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def through_evaluator(problem, data, batch=None, **settings):
    batches = [data] if batch is None else [data[first : first + batch] for first in range(0, len(data), batch)]

    def work():
        evaluator = Evaluator(*problem, seed=0, **settings)
        for part in batches:
            evaluator.update(part)
        evaluator.estimates()

    return seconds(work)


def with_ten_targets(n_steps):
    (observation_space, action_space, greedy), data = sepsis(n_steps)
    policies = {str(k): EpsilonGreedy(greedy.q_table, k / 200) for k in range(10)}
    return through_evaluator((observation_space, action_space, policies), data)


def from_file(n_steps, suffix, command_line=False):
    (*_, policy), data = sepsis(n_steps)
    with tempfile.TemporaryDirectory() as folder:
        log, table, frame = Path(folder, f"log.{suffix}"), Path(folder, "q.npy"), as_frame(data)
        frame.to_csv(log, index=False) if suffix == "csv" else frame.to_parquet(log)
        if not command_line:
            return seconds(lambda: evaluate(policy, log, progress_bar=False))
        np.save(table, policy.q_table)
        command = [Path(sys.executable).with_name("sb3-obi"), "evaluate", table, "--log", log]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def in_env(n_steps):
    policy = sepsis(1)[0][2]
    return seconds(lambda: evaluate(policy, "obi/Sepsis-v0", n_steps=n_steps, progress_bar=False))


def features(dim):
    return lambda n: through_evaluator(*dense(n, dim), features=lambda observations: observations)


CASES = {
    **{
        f"`Evaluator`, {n:,} states": (lambda size, n=n: through_evaluator(*ring(n, size)), 10**5)
        for n in (16, 1000, 10**5)
    },
    "`Evaluator`, sepsis": (lambda n: through_evaluator(*sepsis(n)), 10**5),
    "`Evaluator`, sepsis, ten targets": (with_ten_targets, 10**5),
    "`Evaluator`, sepsis, one step an `update`": (lambda n: through_evaluator(*sepsis(n), batch=1), 10**3),
    "`Evaluator`, Box of 8, one step an `update`": (lambda n: through_evaluator(*dense(n, 8), batch=1), 10**3),
    "`Evaluator`, 8 features": (features(8), 10**5),
    "`Evaluator`, 128 features": (features(128), 3 * 10**4),
    "`Evaluator`, 1,024 features": (features(1024), 5 * 10**3),
    "`evaluate`, sepsis env": (in_env, 10**4),
    "`evaluate`, CSV": (lambda n: from_file(n, "csv"), 10**5),
    "`evaluate`, Parquet": (lambda n: from_file(n, "parquet"), 10**5),
    "`sb3-obi evaluate`, CSV": (lambda n: from_file(n, "csv", command_line=True), 10**5),
}


def main():
    torch.set_num_threads(1)
    print("| Case | Steps | Seconds | For ten times the steps |\n|---|---|---|---|")
    for name, (case, n_steps) in CASES.items():
        print(f"| {name} | {n_steps:,} | {case(n_steps):.3g} | {case(10 * n_steps):.3g} |", flush=True)


if __name__ == "__main__":
    main()
