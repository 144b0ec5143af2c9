"""Coverage of ``optimal_value``, against the exact optimum."""

import argparse

import gymnasium as gym
import numpy as np

from benchmarks.tasks.simulate import random_mdp
from sb3_obi import exact_value, optimal_q_table, optimal_value


def without_table(env):
    """Any wrapper might change the dynamics, so this one makes ``optimal_value`` explore."""
    return gym.Wrapper(env)


CASES = {
    "FrozenLake 4x4": (lambda seed: gym.make("obi/FrozenLake4x4-v0"), 0.99, 50_000),
    "FrozenLake 4x4, exploring": (lambda seed: without_table(gym.make("obi/FrozenLake4x4-v0")), 0.99, 20_000),
    "FrozenLake 8x8": (lambda seed: gym.make("obi/FrozenLake8x8-v0"), 0.99, 200_000),
    "Sepsis": (lambda seed: gym.make("obi/Sepsis-v0"), 0.99, 500_000),
    "Random MDPs, 20 × 4": (lambda seed: random_mdp(seed, 20, 4), 0.9, 20_000),
    "Random MDPs, 50 × 8, 10 samples a pair": (lambda seed: random_mdp(seed, 50, 8), 0.9, 4000),
    "Random MDPs, 20 × 4, all actions tied": (lambda seed: random_mdp(seed, 20, 4, tied=True), 0.9, 20_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    n_runs = parser.parse_args().runs
    print("| Env | γ | Steps | Coverage | Bounded | Mean error | Median width | Coverage of Q*(s, a) |")
    print("|---|---|---|---|---|---|---|---|")
    for name, (make, gamma, n_steps) in CASES.items():
        rows = []
        for seed in range(n_runs):
            env = make(seed)
            q, estimate = optimal_q_table(env, gamma), optimal_value(env, gamma, n_steps, seed)
            truth, state, action = exact_value(env, q, gamma), env.reset(seed=seed)[0], seed % q.shape[1]
            entry = q[state, action] in estimate.q_value(int(state), action)
            rows.append((truth in estimate, estimate.bounded, estimate.value - truth, entry, estimate.width))
        coverage, bounded, error, entries, _ = np.mean(rows, axis=0)
        print(
            f"| {name} | {gamma} | {n_steps:,} | {coverage:.0%} | {bounded:.0%} | {error:+.3f} |",
            f"{np.median(rows, axis=0)[-1]:.3f} | {entries:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
