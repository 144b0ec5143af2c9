"""Coverage of federated TD on a problem small enough for scalar steps, and its width against rounds."""

import argparse

import gymnasium as gym
import numpy as np

from benchmarks.tasks.simulate import Simulator, random_mdp
from sb3_obi import EpsilonGreedy, evaluate_federated, exact_value, optimal_q_table

GAMMA, ENV = 0.7, random_mdp(1, n_states=4, n_actions=2)
Q, SIMULATOR = optimal_q_table(ENV, GAMMA), Simulator(gym.wrappers.TimeLimit(ENV, 50))
TARGET = EpsilonGreedy(Q, 0.3)


def runs(seeds, n_clients, n_rounds, local_steps, growth=0.0):
    """Each client has a behaviour of its own."""
    behaviors = [EpsilonGreedy(Q, epsilon).source.probabilities for epsilon in np.linspace(0.3, 0.9, n_clients)]
    n_steps = int(np.ceil(local_steps * np.arange(1, n_rounds + 1) ** growth).sum())
    for seed in seeds:
        logs = [SIMULATOR.sample(behavior, n_steps, 100 * seed + k) for k, behavior in enumerate(behaviors)]
        yield evaluate_federated(TARGET, logs, n_rounds=n_rounds, local_steps=local_steps, growth=growth, gamma=GAMMA)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    seeds, truth = range(parser.parse_args().runs), exact_value(ENV, TARGET, GAMMA)
    print("| Clients | Local steps | Rounds | Steps of each | Coverage | Unguarded | Bounded | Median width |")
    print("|---" * 8 + "|")
    cases = [(k, 100, *schedule) for k in (4, 16) for schedule in ((200, 0), (30, 0.5))]
    cases += [(4, 25, 200, 0), (4, 400, 200, 0), (4, 25, 800, 0), (4, 400, 50, 0), (4, 100, 2, 0)]
    for n_clients, n_rounds, local_steps, growth in cases:
        estimates = list(runs(seeds, n_clients, n_rounds, local_steps, growth))
        hits = np.mean([(truth in e, truth in e.unguarded(), e.bounded) for e in estimates], axis=0)
        print(
            f"| {n_clients} | {local_steps}{' √m' if growth else ''} | {n_rounds} |",
            f"{estimates[0].n_transitions // n_clients:,} | {hits[0]:.1%} | {hits[1]:.1%} | {hits[2]:.0%} |",
            f"{np.median([e.width for e in estimates]):.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
