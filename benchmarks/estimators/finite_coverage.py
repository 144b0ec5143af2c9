"""Coverage and width on finite spaces, against exact values: by default, and with the assumptions stated."""

import argparse
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, Evaluator, exact_value, optimal_q_table

LAKE, SEPSIS = "obi/FrozenLake8x8-v0", "obi/Sepsis-v0"


@dataclass
class Case:
    """The target and the behaviour are ε-greedy in the optimal Q-table of the env's default form."""

    env_id: str
    target_epsilon: float
    behavior_epsilon: float
    n_steps: int
    bound: float = np.nan
    gamma: float = 0.99
    env_options: dict = field(default_factory=dict)

    def efficiency_bound(self):
        """Under the env's own time limit. ``bound`` is for episodes that are never cut."""
        q = optimal_q_table(self.env_id)
        target, behavior = (
            EpsilonGreedy(q, e).source.probabilities for e in (self.target_epsilon, self.behavior_epsilon)
        )
        return Simulator(gym.make(self.env_id)).efficiency_bound(target, behavior, self.gamma, self.n_steps)

    def run(self, n_runs, **settings):
        """The true value, and an estimate for each seed."""
        env, q = gym.make(self.env_id, **self.env_options), optimal_q_table(self.env_id)
        target = EpsilonGreedy(q, self.target_epsilon)
        simulator, behavior = Simulator(env), EpsilonGreedy(q, self.behavior_epsilon).source.probabilities
        settings |= {"gamma": self.gamma, "horizon": env.spec.max_episode_steps}
        estimates = []
        for seed in range(n_runs):
            evaluator = Evaluator(env.observation_space, env.action_space, target, seed=seed, **settings)
            evaluator.update(simulator.sample(behavior, self.n_steps, seed))
            estimates.append(evaluator.estimate())
        return exact_value(env, target, self.gamma), estimates


STATED = {"markov": True, "stationary": True}
HIDDEN = {"p_diabetes": 0.2}
CASES = {
    "FrozenLake 8x8, on-policy, ε = 0.2": Case(LAKE, 0.2, 0.2, 50_000, bound=0.0320),
    "FrozenLake 8x8, greedy from ε = 0.2": Case(LAKE, 0, 0.2, 50_000, bound=0.0422),
    "Sepsis, optimal from ε = 0.05": Case(SEPSIS, 0, 0.05, 50_000, bound=0.0770),
    "FrozenLake 8x8, on-policy, little data": Case(LAKE, 0.2, 0.2, 2048),
    "Sepsis, optimal from uniform": Case(SEPSIS, 0, 1, 20_000),
    "Sepsis, on-policy, ε = 0.25": Case(SEPSIS, 0.25, 0.25, 50_000),
    "Sepsis, on-policy, little data": Case(SEPSIS, 0.25, 0.25, 2048),
    "FrozenLake 8x8, on-policy, γ = 1": Case(LAKE, 0.2, 0.2, 50_000, gamma=1),
    "FrozenLake 8x8, greedy from ε = 0.2, γ = 1": Case(LAKE, 0, 0.2, 50_000, gamma=1),
    "Hidden diabetes, on-policy, ε = 0.25": Case(SEPSIS, 0.25, 0.25, 50_000, env_options=HIDDEN),
    "Hidden diabetes, on-policy, ε = 0.05": Case(SEPSIS, 0.05, 0.05, 50_000, env_options=HIDDEN),
    "Hidden diabetes, greedy from ε = 0.25": Case(SEPSIS, 0, 0.25, 50_000, env_options=HIDDEN),
}


def summary(truth, estimates):
    """The coverage and median width of those that are bounded, and their share if that is not all."""
    bounded = [estimate for estimate in estimates if estimate.bounded]
    coverage, width = np.mean([truth in each for each in bounded]), np.median([each.width for each in bounded])
    share = f" ({len(bounded) / len(estimates):.0%})" * (len(bounded) < len(estimates))
    return f"{coverage:.1%}, {width:.3g}{share}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    n_runs = parser.parse_args().runs
    print("| Case | Steps | True value | By default | With both assumptions stated | Its width over the bound |")
    print("|---" * 6 + "|")
    for name, case in CASES.items():
        truth, by_default = case.run(n_runs)
        cells = [name, f"{case.n_steps:,}", f"{truth:.5f}", summary(truth, by_default), "", ""]
        if not case.env_options:
            stated = case.run(n_runs, **STATED)[1]
            width = np.median([estimate.width for estimate in stated])
            cells[4:] = summary(truth, stated), f"{width / case.efficiency_bound():.2f}" if case.gamma < 1 else ""
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
