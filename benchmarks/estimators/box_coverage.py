"""The scores' coverage and width for fixed policies on Box observations, near the behaviour and far from it."""

import argparse
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from scipy import special

from benchmarks.tasks.monte_carlo import Pendulums, monte_carlo_values
from sb3_obi import Evaluator, Policy, Transitions
from sb3_obi.policies.distributions import Bounds, Categorical, ClippedGaussian


@dataclass
class Controller(Policy):
    """Noisy feedback control, which gets better as ``gain`` grows."""

    gain: float

    def sample(self, observations, rng, context=None):
        actions = self.distribution(observations).sample(rng)
        return actions[:, 0] if actions.dtype.kind == "i" else actions

    def log_prob(self, observations, actions, context=None):
        return self.distribution(observations).log_prob(np.reshape(actions, (-1, 1)))


class Balance(Controller):
    env_id = "CartPole-v1"

    def distribution(self, observations):
        right = special.expit(self.gain * (3 * observations[:, 2] + observations[:, 3]).astype(float))
        return Categorical([np.column_stack([1 - right, right])])

    def envs(self, n):
        return gym.make_vec(self.env_id, n, max_episode_steps=10**9)


class Swing(Controller):
    env_id = "Pendulum-v1"

    def distribution(self, observations):
        cosine, sine, speed = observations.astype(float).T
        pump = np.tanh(speed * (15 * (1 - cosine) - speed**2 / 2))
        mean = self.gain * np.where(cosine > 0.85, np.tanh(-5 * sine - speed), pump)[:, None]
        return ClippedGaussian(mean, np.ones_like(mean), Bounds(np.array([-2.0]), np.array([2.0])))

    def envs(self, n):
        return Pendulums(n)


def episodes(policy, n_episodes, seed):
    """Whole episodes under the env's time limit, one after another."""
    envs, rng = policy.envs(n_episodes), np.random.default_rng([seed, 7])
    limit, running, rows = gym.spec(policy.env_id).max_episode_steps, np.ones(n_episodes, bool), []
    here, _ = envs.reset(seed=seed)
    while running.any() and len(rows) < limit:
        actions = policy.sample(here, rng)
        there, rewards, terminated, _, _ = envs.step(actions)
        truncated = np.full(n_episodes, len(rows) == limit - 1)
        rows.append((running, here, actions, rewards, there, terminated, truncated, policy.log_prob(here, actions)))
        here, running = there, running & ~terminated
    kept, *columns = (np.stack(column, axis=1) for column in zip(*rows, strict=True))
    return Transitions(*(column[kept] for column in columns))


def true_value(policy, n_episodes=40_000):
    rng = np.random.default_rng([0, 8])
    return monte_carlo_values(policy.envs(n_episodes), lambda observations: policy.sample(observations, rng), 0.99)[0]


def run(target, behavior, n_episodes, n_runs):
    env, estimates = gym.make(target.env_id), []
    for seed in range(n_runs):
        evaluator = Evaluator(env.observation_space, env.action_space, target, seed=seed, estimator="scores")
        evaluator.update(episodes(behavior, n_episodes, seed))
        estimates.append(evaluator.estimate())
    return estimates


CASES = [
    *[(Balance(gain), Balance(1)) for gain in (1, 1.3, 2, 4, 1000)],
    (Balance(1), Balance(2)),
    (Balance(1000), Balance(8)),
    *[(Swing(gain), Swing(1)) for gain in (1, 1.1, 1.3, 1.6)],
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    n_runs = parser.parse_args().runs
    print("| Env | Target, behaviour gain | True value | Episodes | Mismatch | Bounded | Coverage | Error | Width |")
    print("|---|---|---|---|---|---|---|---|---|")
    for target, behavior in CASES:
        truth = true_value(target)
        for n_episodes in (30, 1000):
            estimates = run(target, behavior, n_episodes, n_runs)
            bounded = [estimate for estimate in estimates if estimate.bounded]
            row = f"| {target.env_id} | {target.gain}, {behavior.gain} | {truth:.1f} | {n_episodes:,} |"
            if not bounded:
                print(row, "| 0% | | | |", flush=True)
                continue
            print(
                row,
                f"{np.median([e.diagnostics['mismatch'] for e in bounded]):.1f} | {len(bounded) / n_runs:.0%} |",
                f"{np.mean([truth in e for e in bounded]):.0%} | {np.mean([e.value - truth for e in bounded]):+.1f} |",
                f"{np.median([e.width for e in bounded]):.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
