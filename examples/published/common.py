"""What the published experiments share: B = 200, η = 2/3, θ₀ = 0, a new weight at each step, and 95% intervals."""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from sb3_obi import Polynomial, Transitions


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="far less data, to check that it runs")
    parser.add_argument("--output", type=Path, default=Path("runs"), help="the folder for the figure")
    return parser.parse_args()


def published(alpha0):
    return {"step_size": Polynomial(alpha0, eta=2 / 3), "weights": "step", "estimand": "fixed_point", "seed": 0}


def batches(env_id, q_table, epsilon, n_steps, n_batches=40):
    """One ε-greedy stream, in pieces, so that every estimator can be fed the same steps."""
    env, rng, n_actions = gym.make(env_id), np.random.default_rng(1), q_table.shape[1]
    (state, _), greedy = env.reset(seed=0), q_table.argmax(axis=1)
    for _ in range(n_batches):
        rows = []
        for explore, random_action in zip(
            rng.random(n_steps // n_batches) < epsilon, rng.integers(n_actions, size=n_steps // n_batches), strict=True
        ):
            action = random_action if explore else greedy[state]
            next_state, reward, terminated, truncated, _ = env.step(action)
            chance = epsilon / n_actions + (1 - epsilon) * (action == greedy[state])
            rows.append((state, action, reward, next_state, terminated, truncated, np.log(chance)))
            state = env.reset()[0] if terminated or truncated else next_state
        yield Transitions(*map(np.array, zip(*rows, strict=True)))


def band(ax, estimates, label, color, filled=True):
    steps, value, lower, upper = np.array([(e.n_transitions, e.value, e.lower, e.upper) for e in estimates]).T
    if filled:
        ax.plot(steps, value, color=color, label=label)
        ax.fill_between(steps, lower, upper, color=color, alpha=0.2, linewidth=0)
    else:
        ax.plot(steps, lower, ":", color=color, label=label)
        ax.plot(steps, upper, ":", color=color)


def figure(n_rows, n_columns, **options):
    return plt.subplots(n_rows, n_columns, figsize=(3.6 * n_columns, 3 * n_rows), layout="constrained", **options)


def save(picture, folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    picture.savefig(folder / f"{name}.png", dpi=80)
    plt.close(picture)
