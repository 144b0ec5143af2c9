"""Speed through ``Evaluator``, from arrays to an interval, against a NumPy loop timed in the same run."""

import time
import tracemalloc
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch

from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, Evaluator, Policy, Polynomial, Transitions, optimal_q_table

B, GAMMA, BASELINE_STEPS = 200, 0.99, 20_000


def numpy_loop(data, ratios, dim, dense):
    """The baseline: one rank-one TD step at a time, vectorised over replicates, with a lazy average."""
    rng, (theta, lag) = np.random.default_rng(0), np.zeros((2, dim, B))
    discounts, weights = GAMMA * ~data.terminated, 2.0 * rng.integers(2, size=B)
    ends, rates = data.terminated | data.truncated, 0.01 * np.arange(1, len(ratios) + 1) ** (-2 / 3) * ratios
    for t, (here, there) in enumerate(zip(data.observations, data.next_observations, strict=True)):
        if dense:
            change = np.outer(here, rates[t] * weights * (data.rewards[t] + (discounts[t] * there - here) @ theta))
            theta += change
            lag += t * change
        else:
            change = rates[t] * weights * (data.rewards[t] + discounts[t] * theta[there] - theta[here])
            theta[here] += change
            lag[here] += t * change
        if ends[t]:
            weights = 2.0 * rng.integers(2, size=B)
    return theta - lag / len(ratios)


class Coin(Policy):
    def sample(self, observations, rng, context=None):
        return rng.integers(2, size=len(observations))

    def log_prob(self, observations, actions, context=None):
        return np.full(len(actions), np.log(0.5))


def finite(env_id, n_steps, behavior_epsilon, target_epsilon):
    env, q = gym.make(env_id), optimal_q_table(env_id)
    data = Simulator(env).sample(EpsilonGreedy(q, behavior_epsilon).source.probabilities, n_steps, seed=0)
    return (env.observation_space, env.action_space, EpsilonGreedy(q, target_epsilon)), data


def sepsis(n_steps):
    return finite("obi/Sepsis-v0", n_steps, 0.05, 0)


def interleaved(problem, data, n_envs):
    """The steps as a vector would give them, if each env played a stretch."""
    rows = np.arange(len(data)).reshape(n_envs, -1).T.ravel()
    return problem, replace(data[rows], env_indices=np.arange(len(data)) % n_envs)


def dense(n_steps, dim, chance=0.48):
    """The behaviour takes action 1 with this chance. On-policy data would need no features."""
    rng = np.random.default_rng(0)
    path, ends = rng.normal(size=(n_steps + 1, dim)), rng.random(n_steps) < 0.01
    actions = (rng.random(n_steps) < chance).astype(int)
    log_probs = np.log(np.where(actions, chance, 1 - chance))
    data = Transitions(path[:-1], actions, path[:-1, 0] + 1, path[1:], ends, np.zeros(n_steps, bool), log_probs)
    return (gym.spaces.Box(-np.inf, np.inf, (dim,), np.float64), gym.spaces.Discrete(2), Coin()), data


def seconds(work):
    """The best of five, after one run to compile."""
    times = []
    for _ in range(6):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def compare(name, problem, data, **settings):
    def ours():
        evaluator = Evaluator(*problem, seed=0, **settings)
        evaluator.update(data)
        assert evaluator.estimate().bounded

    head, space = data[:BASELINE_STEPS], problem[0]
    ratios = np.exp(problem[2].log_prob(head.observations, head.actions) - head.behavior_log_probs)
    is_dense = isinstance(space, gym.spaces.Box)
    baseline = seconds(lambda: numpy_loop(head, ratios, space.shape[0] if is_dense else space.n, is_dense)) / len(head)
    cost = seconds(ours) / len(data)
    print(f"| {name} | {len(data):,} | {baseline * 1e6:.2f} | {cost * 1e6:.3f} | {baseline / cost:.0f} |", flush=True)


def megabytes_held(problem, data, lengths):
    tracemalloc.start()
    evaluator, held = Evaluator(*problem, seed=0), []
    for length in lengths:
        while evaluator.n_transitions < length:
            evaluator.update(data[evaluator.n_transitions : evaluator.n_transitions + 10_000])
        held.append(f"{tracemalloc.get_traced_memory()[0] / 2**20:.1f}")
    tracemalloc.stop()
    return " | ".join(held)


def main():
    torch.set_num_threads(1)
    print("| Case | Transitions | Baseline, µs | Ours, µs | Ratio |\n|---|---|---|---|---|")
    million = sepsis(1_000_000)
    compare("Sepsis, default", *million)
    compare("Sepsis, both assumptions stated", *million, markov=True, stationary=True)
    compare("Sepsis, short", *sepsis(50_000))
    compare("Sepsis, 16 envs", *interleaved(*million, 16))
    compare("Sepsis, stochastic target", *finite("obi/Sepsis-v0", 1_000_000, 0.05, 0.02))
    compare("FrozenLake 8x8, stochastic target", *finite("obi/FrozenLake8x8-v0", 1_000_000, 0.1, 0.05))
    compare("Sepsis, scalar-step TD", *million, step_size=Polynomial())
    for dim, n_steps in ((8, 300_000), (64, 300_000), (256, 100_000)):
        compare(f"Dense, d = {dim}", *dense(n_steps, dim), features=lambda observations: observations)
    compare("Dense, d = 64, on-policy", *dense(300_000, 64, 0.5), features=lambda observations: observations)
    print("\n| MiB held after | 100,000 steps | 1,000,000 steps |\n|---|---|---|")
    for name, case in (("Sepsis", million), ("Box of 8", dense(1_000_000, 8))):
        print(f"| {name} | {megabytes_held(*case, (100_000, 1_000_000))} |")


if __name__ == "__main__":
    main()
