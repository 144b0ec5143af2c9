"""Differences on sparse sepsis logs, for a policy that departs from the behaviour only in well-observed states."""

import argparse
from dataclasses import replace

import gymnasium as gym
import numpy as np
from scipy import stats

from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, TabularPolicy, compare, evaluate_policies, exact_value, optimal_q_table

SEPSIS = "obi/Sepsis-v0"
Q, SIMULATOR = optimal_q_table(SEPSIS), Simulator(gym.make(SEPSIS))


def policies(epsilon, n_states, blur=0.1):
    """The behaviour follows a blurred Q-table. The new policy takes the best action where that is most often tried."""
    behavior = EpsilonGreedy(Q + blur * np.random.default_rng(0).normal(size=Q.shape), epsilon).source.probabilities
    pilot = SIMULATOR.sample(behavior, 200_000, seed=10**6)
    tries = np.bincount(pilot.observations, pilot.actions == Q.argmax(axis=1)[pilot.observations], len(Q))
    new, states = behavior.copy(), np.argsort(-tries)[:n_states]
    new[states] = np.eye(Q.shape[1])[Q.argmax(axis=1)[states]]
    return TabularPolicy(new), TabularPolicy(behavior)


def differences(new, old, n_steps, seed, with_probabilities):
    log = SIMULATOR.sample(old.probabilities, n_steps, seed)
    log = log if with_probabilities else replace(log, behavior_log_probs=None)
    estimates = evaluate_policies({"new": new, "old": old, "behavior": "behavior"}, log, seed=seed)
    return [compare(estimates["new"], estimates[name]) for name in ("old", "behavior")]


def cell(truth, estimates):
    """The noise is the width of a normal interval with the estimates' interquartile range over the runs."""
    noise = 2 * 1.96 * stats.iqr([estimate.value for estimate in estimates], scale="normal")
    width = np.median([estimate.width for estimate in estimates])
    coverage = np.mean([estimate.bounded and truth in estimate for estimate in estimates])
    return f"{coverage:.1%}, {width:.4f}, {width / noise:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    print('| ε | States changed | Steps | `action_prob` | True gain | Less its table | Less `"behavior"` |')
    print("|---" * 7 + "|")
    for epsilon, n_states, n_steps in ((0.2, 3, 20_000), (0.2, 10, 100_000), (0.05, 5, 50_000)):
        new, old = policies(epsilon, n_states)
        truth = exact_value(SEPSIS, new) - exact_value(SEPSIS, old)
        for known in (True, False):
            runs = [differences(new, old, n_steps, seed, known) for seed in seeds]
            cells = " | ".join(cell(truth, each) for each in zip(*runs, strict=True))
            print(
                f"| {epsilon} | {n_states} | {n_steps:,} | {'Yes' if known else 'No'} | {truth:.4f} | {cells} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
