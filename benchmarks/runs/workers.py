"""Tasks and merging: the speed-up, what a task costs the coordinator, and coverage from many small summaries."""

import argparse
import pickle
import time
from concurrent.futures import Executor, Future

import gymnasium as gym
import numpy as np
import torch

from benchmarks.tasks.monte_carlo import monte_carlo_values, parallel_envs
from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, Evaluator, Policy, evaluate, exact_value, merge, optimal_q_table

LAKE, SEPSIS = "obi/FrozenLake8x8-v0", "obi/Sepsis-v0"


class Slow(gym.Wrapper):
    def step(self, action):
        done_at = time.process_time() + 1e-3
        while time.process_time() < done_at:
            pass
        return super().step(action)


class Lean(Policy):
    """On CartPole, mostly pushes the way that the pole is falling."""

    def __init__(self, chance):
        self.chance = chance

    def _right(self, observations):
        return np.where(observations[:, 2] + 0.5 * observations[:, 3] > 0, self.chance, 1 - self.chance)

    def sample(self, observations, rng, context=None):
        return (rng.random(len(observations)) < self._right(observations)).astype(int)

    def log_prob(self, observations, actions, context=None):
        return np.log(np.where(actions == 1, self._right(observations), 1 - self._right(observations)))


class Metered(Executor):
    """Runs each task at once, and notes its cost."""

    def __init__(self):
        self.seconds, self.sent, self.returned = 0.0, [], []

    def submit(self, function, *arguments):
        began, future = time.perf_counter(), Future()
        future.set_result(function(*arguments))
        self.sent.append(len(pickle.dumps(arguments)))
        self.returned.append(len(future.result()))
        self.seconds += time.perf_counter() - began
        return future


def seconds(*arguments, **keywords):
    began = time.perf_counter()
    evaluate(*arguments, progress_bar=False, **keywords)
    return time.perf_counter() - began


def speed():
    q = optimal_q_table(SEPSIS)
    print("| Steps of 1 ms | No workers, s | `n_jobs=1`, s | `n_jobs=2`, s | Two against one |\n" + "|---" * 5 + "|")
    for n_steps in (20_000, 50_000):
        none, one, two = (seconds(q, Slow(gym.make(SEPSIS)), n_steps=n_steps, n_jobs=n) for n in (None, 1, 2))
        print(f"| {n_steps:,} | {none:.1f} | {one:.1f} | {two:.1f} | {one / two:.2f} |", flush=True)


def costs():
    print("| Env | Steps a task | KB sent | KB returned | Merge, ms | Workers that saturate it |\n" + "|---" * 6 + "|")
    jobs = {name: (q := optimal_q_table(name), EpsilonGreedy(q, 0.2)) for name in (LAKE, SEPSIS)}
    for env_id, (target, behavior) in (jobs | {"CartPole-v1": (Lean(0.7), None)}).items():
        seconds(target, env_id, behavior, 4096, executor=Metered())
        total = seconds(target, env_id, behavior, 200_000, executor=(meter := Metered()))
        n_tasks = len(meter.sent)
        merging, steps = (total - meter.seconds) / n_tasks, 200_000 / n_tasks
        print(
            f"| {env_id} | {steps:,.0f} | {np.mean(meter.sent) / 1e3:,.0f} | {np.mean(meter.returned) / 1e3:,.0f} |",
            f"{1e3 * merging:.1f} | {steps * 1e-3 / merging:,.0f} |",
            flush=True,
        )


def on_finite(env, target_epsilon, behavior_epsilon):
    q = optimal_q_table(env.spec.id)
    target, behavior = EpsilonGreedy(q, target_epsilon), EpsilonGreedy(q, behavior_epsilon).source.probabilities
    simulator = Simulator(env)

    def estimates(seed):
        sites = [Evaluator(env.observation_space, env.action_space, target, seed=seed) for _ in range(17)]
        for k, site in enumerate(sites[1:]):
            site.update(data := simulator.sample(behavior, 3125, 16 * seed + k))
            sites[0].restart()
            sites[0].update(data)
        return merge(sites[1:]).estimate(), sites[0].estimate()

    return exact_value(env, target), estimates


def on_cartpole(chance):
    target, rng = Lean(chance), np.random.default_rng(0)
    envs = parallel_envs("CartPole-v1", 40_000)
    truth = monte_carlo_values(envs, lambda x: target.sample(x, rng), 0.99)[0]
    job = (target, "CartPole-v1", Lean(0.7), 32_768)
    return truth, lambda seed: (evaluate(*job, seed, executor=Metered()), evaluate(*job, seed))


def coverage(n_runs):
    hidden = gym.make(SEPSIS, p_diabetes=0.2)
    cases = {
        "FrozenLake 8x8, greedy from ε = 0.2": (on_finite(gym.make(LAKE), 0, 0.2), n_runs),
        "Sepsis, optimal from ε = 0.05": (on_finite(gym.make(SEPSIS), 0, 0.05), n_runs),
        "Hidden diabetes, on-policy": (on_finite(hidden, 0.25, 0.25), n_runs),
        "Hidden diabetes, greedy from ε = 0.25": (on_finite(hidden, 0, 0.25), n_runs),
        "CartPole, on-policy": (on_cartpole(0.7), n_runs // 2),
        "CartPole, off-policy": (on_cartpole(0.75), n_runs // 2),
    }
    print("| Case | Runs | Merged: coverage, width | One stream: coverage, width |\n" + "|---" * 4 + "|")
    for name, ((truth, estimates), n) in cases.items():
        columns = zip(*map(estimates, range(n)), strict=True)
        cells = [f"{np.mean([truth in e for e in c]):.1%}, {np.median([e.width for e in c]):.3g}" for c in columns]
        print(f"| {name} | {n} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "costs", "coverage"])
    parser.add_argument("--runs", type=int, default=200)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    {"speed": speed, "costs": costs, "coverage": lambda: coverage(arguments.runs)}[arguments.part]()


if __name__ == "__main__":
    main()
