"""Every kind of interval on the same data: coverage, width, time and memory."""

import argparse
import tracemalloc

import gymnasium as gym
import numpy as np
import torch

from benchmarks.estimators.finite_coverage import CASES
from benchmarks.speed.evaluator import seconds, sepsis
from benchmarks.tasks.simulate import Simulator, random_mdp, two_state_chain
from sb3_obi import Constant, EpsilonGreedy, Evaluator, LinearSolver, Polynomial, evaluate, exact_value, optimal_q_table

KINDS = ("auto", "quantile", "se", "plugin", "batch_means", "random_scaling", "anytime")


def default_gain(kind):
    cells = []
    for case in list(CASES.values())[:3]:
        truth, estimates = case.run(N_RUNS, interval=kind)
        width = np.median([estimate.width for estimate in estimates]) / case.efficiency_bound()
        cells.append(f"{np.mean([truth in estimate for estimate in estimates]):.1%}, {width:.2f}")
    return " | ".join(cells)


def cost(kind, problem, data):
    def work(**settings):
        evaluator = Evaluator(*problem, interval=kind, seed=0, **settings)
        evaluator.update(data)
        evaluator.estimate()
        return evaluator

    times = seconds(work), seconds(lambda: work(step_size=Polynomial()))
    tracemalloc.start()
    kept = work()
    megabytes = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    del kept
    return f"{1000 * times[0]:.0f}, {1000 * times[1]:.0f} | {megabytes:.0f}"


def scalar_steps(kind):
    """Without the guard that holds the matrix gain's interval, which would cover by itself."""
    env = random_mdp(0, n_states=4, n_actions=2)
    q, simulator = optimal_q_table(env, 0.7), Simulator(gym.wrappers.TimeLimit(env, 50))
    target, behavior = EpsilonGreedy(q, 0.3), EpsilonGreedy(q, 0.6).source.probabilities
    settings = {"gamma": 0.7, "step_size": Polynomial(2, 0.55, t0=100, burn_in=10_000), "interval": kind}
    truth, logs = exact_value(env, target, 0.7), (simulator.sample(behavior, 100_000, seed) for seed in range(N_RUNS))
    estimates = [evaluate(target, log, seed=seed, **settings) for seed, log in enumerate(logs)]
    return f"{np.mean([truth in e.unguarded() for e in estimates]):.1%}, {np.mean([truth in e for e in estimates]):.1%}"


def chain(n_steps=50_000, **settings):
    estimates = []
    for seed in range(N_RUNS):
        solver = LinearSolver(1, seed=seed, **settings)
        solver.update(*two_state_chain(seed, n_steps))
        estimates.append(solver.estimate([1]))
    coverage = np.mean([estimate.lower <= 20 / 51 <= estimate.upper for estimate in estimates])
    return f"{coverage:.1%} | {np.mean([estimate.value for estimate in estimates]) - 20 / 51:+.4f}"


def main():
    torch.set_num_threads(1)
    problem, data = sepsis(1_000_000)
    print("| `interval` | Lake, on-policy | Lake, greedy | Sepsis | Scalar steps | ms | MiB |\n" + "|---" * 7 + "|")
    for kind in KINDS:
        print(f"| `{kind}` | {default_gain(kind)} | {scalar_steps(kind)} | {cost(kind, problem, data)} |", flush=True)

    print("\n| Gain | Interval | Coverage | Bias |\n|---|---|---|---|")
    polynomial = Polynomial(0.5, burn_in=5000)
    for gain, step_size in (("Matrix", None), ("0.5 t^(−2/3)", polynomial)):
        print(f"| {gain} | Bootstrap, weights by step | {chain(step_size=step_size, weights='step')} |")
        for kind in ("auto", "plugin", "batch_means", "random_scaling"):
            print(f"| {gain} | `{kind}` | {chain(step_size=step_size, interval=kind)} |", flush=True)
    for gain, extrapolate in (("0.02", False), ("0.02, extrapolated", True)):
        step_size = Constant(0.02, burn_in=1000, extrapolate=extrapolate)
        print(f"| {gain} | `random_scaling` | {chain(step_size=step_size, interval='random_scaling')} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    N_RUNS = parser.parse_args().runs
    main()
