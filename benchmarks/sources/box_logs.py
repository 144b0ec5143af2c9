"""Ten policies of mixed quality from one log of 50,000 steps with no probabilities, beside d3rlpy's FQE.

See ``benchmarks.sources.offline`` for ``--fqe-python``.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from scipy import stats

from benchmarks.tasks.checkpoints import checkpoints
from benchmarks.tasks.monte_carlo import monte_carlo_values, parallel_envs
from sb3_obi import ModelPolicy, Transitions, evaluate_policies

N_STEPS, GAMMA = 50_000, 0.99


def log_of(env_id, behaviors, rng):
    """The policies take turns by episode, and sample their actions."""
    env, rows = gym.make(env_id), []
    while len(rows) < N_STEPS:
        behavior, done = behaviors[rng.integers(len(behaviors))], False
        state, _ = env.reset(seed=int(rng.integers(2**31)))
        while not done:
            action = behavior.sample(state[None], rng)[0]
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, reward, following, terminated, truncated))
            state, done = following, terminated or truncated
    return Transitions(*map(np.array, zip(*rows, strict=True)))


def fqe(python, log, policy, folder):
    network = policy.model.policy
    layers = [network.mlp_extractor.policy_net[0], network.mlp_extractor.policy_net[2], network.action_net]
    weights = {
        f"{name}_{k}": getattr(layer, name).detach() for k, layer in enumerate(layers) for name in ("weight", "bias")
    }
    columns = {"observation": log.observations, "action": log.actions, "reward": log.rewards}
    np.savez(folder / "log.npz", terminated=log.terminated, truncated=log.truncated, **columns, **weights)
    command = [python, Path(__file__).with_name("d3rlpy_fqe.py"), folder / "log.npz"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])


def show(env_id, method, truths, values, seconds, intervals=" | | "):
    error, rank = np.sqrt(np.nanmean((values - truths) ** 2)), stats.spearmanr(values, truths).statistic
    print(f"| {env_id} | {method} | {error:.3g} | {rank:.2f} | {intervals} | {seconds:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fqe-python")
    python, rng = parser.parse_args().fqe_python, np.random.default_rng(0)
    torch.set_num_threads(1)
    print(
        "| Env | Method | RMS error | Rank correlation | Bounded | Coverage | Median width | Seconds |\n"
        + "|---" * 8
        + "|"
    )
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        # The first five checkpoints of two runs, and the log of a third run's.
        policies = {f"{seed}/{k}": ModelPolicy(checkpoints(env_id, seed)[k], True) for seed in (0, 1) for k in range(5)}
        log = log_of(env_id, [ModelPolicy(path) for path in checkpoints(env_id, 2)[:6]], rng)
        envs = parallel_envs(env_id, 4000)
        truths = np.array(
            [monte_carlo_values(envs, lambda x, p=p: p.sample(x, rng), GAMMA)[0] for p in policies.values()]
        )
        began = time.perf_counter()
        estimates = list(evaluate_policies(policies, log, gamma=GAMMA, estimator="model").values())
        seconds, bounded = (
            time.perf_counter() - began,
            [(e, t) for e, t in zip(estimates, truths, strict=True) if e.bounded],
        )
        coverage, width = np.mean([t in e for e, t in bounded]), np.median([e.width for e, _ in bounded])
        intervals = f"{len(bounded) / len(estimates):.0%} | {coverage:.0%} | {width:.3g}"
        show(env_id, "sb3_obi", truths, np.array([e.value for e in estimates]), seconds, intervals)
        if python:
            with tempfile.TemporaryDirectory() as folder:
                values, seconds = np.array([fqe(python, log, each, Path(folder)) for each in policies.values()]).T
            show(env_id, "d3rlpy FQE", truths, values, seconds.sum())


if __name__ == "__main__":
    main()
