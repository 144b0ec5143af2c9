"""Error rates of comparisons, of logs with a confounder, and of repeated looks."""

import argparse
from dataclasses import replace

import gymnasium as gym
import numpy as np
from scipy.optimize import brentq

from benchmarks.estimators.finite_coverage import LAKE, SEPSIS
from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, Evaluator, compare, evaluate, evaluate_policies, exact_value, optimal_q_table, rank
from sb3_obi.callbacks.decisions import over_all_looks

Q, SIMULATOR = optimal_q_table(LAKE), Simulator(gym.make(LAKE))


def lake_log(seed, n_steps=50_000):
    return SIMULATOR.sample(EpsilonGreedy(Q, 0.2).source.probabilities, n_steps, seed)


def show(name, figure):
    print(f"| {name} | {figure} |", flush=True)


def equal_in_value(gamma):
    """An ε-greedy policy for another discount, with ε set so that its value equals that of ε = 0.2."""
    q, goal = optimal_q_table(LAKE, gamma), exact_value(LAKE, EpsilonGreedy(Q, 0.2))
    return EpsilonGreedy(q, brentq(lambda epsilon: exact_value(LAKE, EpsilonGreedy(q, epsilon)) - goal, 0, 1))


def comparisons(seeds):
    equals = {str(gamma): equal_in_value(gamma) for gamma in (0.99, 0.9, 0.95, 0.999)}
    policies = equals | {"ε = 0.1": EpsilonGreedy(Q, 0.1), "best": Q, "hasty": optimal_q_table(LAKE, 0.9)}
    runs = [evaluate_policies(policies, lake_log(seed), seed=seed) for seed in seeds]
    others = runs[1:] + runs[:1]

    def differences(a, b, seconds=runs):
        truth = exact_value(LAKE, policies[a]) - exact_value(LAKE, policies[b])
        found = [compare(first[a], second[b]) for first, second in zip(runs, seconds, strict=True)]
        return np.mean([truth in difference for difference in found]), np.median([d.width for d in found])

    show("Equal values, same log: a difference is declared", f"{1 - differences('0.99', '0.9')[0]:.1%}")
    show("Equal values, separate logs: a difference is declared", f"{1 - differences('0.99', '0.9', others)[0]:.1%}")
    any_claim = np.mean([len(rank({name: run[name] for name in equals}).contenders) < len(equals) for run in runs])
    show("Four equal values: the ranking makes any claim", f"{any_claim:.1%}")
    (coverage, paired), (_, independent) = differences("ε = 0.1", "0.99"), differences("ε = 0.1", "0.99", others)
    show("ε = 0.1 less ε = 0.2: coverage", f"{coverage:.1%}")
    show("ε = 0.1 less ε = 0.2: paired and independent width", f"{paired:.4f}, {independent:.4f}")
    show(
        "Greedy for γ = 0.99 less greedy for γ = 0.9: coverage, width",
        "{:.1%}, {:.4f}".format(*differences("best", "hasty")),
    )


def looks(seeds):
    """Fifty looks, 2,048 steps apart, with the threshold a hair above the true value."""
    env, policy = gym.make(LAKE), EpsilonGreedy(Q, 0.2)
    truth, plain, anytime, stops, precise = exact_value(LAKE, policy), [], [], [], []
    for seed in seeds:
        evaluator, data, history = (
            Evaluator(env.observation_space, env.action_space, policy, seed=seed),
            lake_log(seed, 102_400),
            [],
        )
        for first in range(0, len(data), 2048):
            evaluator.update(data[first : first + 2048])
            history.append(evaluator.estimate())
        plain.append(any(truth not in estimate for estimate in history))
        anytime.append(any(truth not in estimate.restated(interval="anytime") for estimate in history))
        bounds = [over_all_looks(e.restated(alternative="greater"), look).lower for look, e in enumerate(history, 1)]
        stops.append(max(bounds) > truth + 1e-9)
        precise.append(truth in next(estimate for estimate in history if estimate.width <= 0.04))
    show("Fifty looks: the default interval ever misses", f"{np.mean(plain):.1%}")
    show("Fifty looks: the anytime interval ever misses", f"{np.mean(anytime):.1%}")
    show("Fifty looks: the stopping rule ever passes a threshold just above the truth", f"{np.mean(stops):.1%}")
    show("Stopping at a precision of ±0.02: coverage", f"{np.mean(precise):.1%}")


def confounded(seeds):
    """The behaviour sees diabetes and the log does not. The target is the behaviour for patients without it."""
    env, full = gym.make(SEPSIS, p_diabetes=0.2), gym.make(SEPSIS, p_diabetes=0.2, observe_diabetes=True)
    behavior = EpsilonGreedy(optimal_q_table(full), 0.25).source.probabilities
    target, simulator = EpsilonGreedy(optimal_q_table(SEPSIS), 0.25), Simulator(env)
    truth = exact_value(env, target)
    for n_steps in (5000, 50_000):
        logs = [simulator.sample(behavior, n_steps, seed) for seed in seeds]
        for name, known in (("with", True), ("without", False)):
            found = [evaluate(target, log if known else replace(log, behavior_log_probs=None)) for log in logs]
            bounded = [estimate.width for estimate in found if estimate.bounded]
            show(
                f"Confounded sepsis, {n_steps:,} steps, {name} `action_prob`: coverage, bounded, width",
                f"{np.mean([truth in estimate for estimate in found]):.1%}, {len(bounded) / len(found):.0%}"
                + (f", {np.median(bounded):.2f}" if bounded else ""),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    seeds = range(parser.parse_args().runs)
    print("| Measure | Result |\n|---|---|")
    for study in (comparisons, confounded, looks):
        study(seeds)


if __name__ == "__main__":
    main()
